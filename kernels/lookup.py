"""Longest cached prefix for a batch of prompts, against a copy of a block-hash index on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl

from kvbench.cache import block_hash
from kvbench.cache.batch import integers, offsets
from kvbench.cache.index import Scope
from kvbench.kernels.target import jit, power_of_2

STEP, MIX = tl.constexpr(block_hash.STEP), tl.constexpr(block_hash.MIX)


@jit
def _mix(x):
    x = (x ^ (x >> 31)) * MIX
    return x ^ (x >> 29)


@jit(do_not_specialize=["width", "last_bucket", "key_mask"])
def _match(
    tokens, prompts, weights, bucket_starts, entries, entry_tokens, out, width, last_bucket, key_mask,
    PAGE: tl.constexpr, LANES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One program for each prompt. It probes for CHUNK pages at once and keeps them as far as they form a chain."""
    prompt = prompts + 4 * tl.program_id(0)
    first, whole, seed, parent = tl.load(prompt), tl.load(prompt + 1), tl.load(prompt + 2), tl.load(prompt + 3)
    step, lane = tl.arange(0, CHUNK), tl.arange(0, LANES)[None, :]
    weight = tl.load(weights + lane, lane < PAGE, 0)
    done = tl.zeros([], tl.int64)
    going = whole > 0
    while going:
        index = done + step
        text = tl.load(tokens + first + index[:, None] * PAGE + lane, (index < whole)[:, None] & (lane < PAGE), 0)
        terms = _mix(tl.sum(text.to(tl.int64) * weight, 1) + index * STEP)
        key = (seed + tl.cumsum(terms, 0)) & key_mask
        entry = tl.load(bucket_starts + (key & last_bucket), index < whole, 0)
        end = tl.load(bucket_starts + (key & last_bucket) + 1, index < whole, 0)
        page, follows = tl.full([CHUNK], -1, tl.int64), tl.zeros([CHUNK], tl.int64)
        while tl.max(end - entry, 0) > 0:
            looking = entry < end
            its_parent = tl.load(entries + 3 * entry + 1, looking, 0)
            # Only the first page's parent is known yet. A wrong guess for another breaks the chain below, and the
            # next round starts there.
            likely = looking & (tl.load(entries + 3 * entry, looking, 0) == key) & ((step > 0) | (its_parent == parent))
            held = tl.load(entry_tokens + entry[:, None] * PAGE + lane, likely[:, None] & (lane < PAGE), 0)
            same = likely & (tl.max((held != text).to(tl.int32), 1) == 0)
            page = tl.where(same, tl.load(entries + 3 * entry + 2, same, 0), page)
            follows = tl.where(same, its_parent, follows)
            entry = tl.where(same, end, entry + 1)
        before = tl.gather(page, tl.maximum(step - 1, 0), 0)
        kept = tl.min(tl.where((page >= 0) & ((step == 0) | (follows == before)), CHUNK, step), 0)
        tl.store(out + tl.program_id(0).to(tl.int64) * width + index, page.to(tl.int32), step < kept)
        seed += tl.sum(tl.where(step < kept, terms, 0), 0)
        parent = tl.sum(tl.where(step == kept - 1, page, 0), 0)
        done += kept
        going = (kept > 0) & (done < whole)


class DeviceIndex:
    """A snapshot of a block-hash index. Later changes to the index do not reach it."""

    def __init__(self, index: block_hash.BlockHashIndex, device: torch.device | str) -> None:
        self._device, self._roots = device, dict(index.roots)
        self._page_size, self._key_mask = index.page_size, index.key_mask
        entries = list(index.entries.values())
        self._buckets = power_of_2(4 * len(entries) + 1)
        table = np.array([(entry.key, entry.parent, entry.page) for entry in entries], np.int64).reshape(-1, 3)
        text = np.frombuffer(b"".join(entry.tokens for entry in entries), np.int32).reshape(-1, index.page_size)
        bucket = table[:, 0] & (self._buckets - 1)
        order, starts = bucket.argsort(kind="stable"), offsets(np.bincount(bucket, minlength=self._buckets))
        arrays = block_hash.lane_weights(index.page_size), starts, table[order], text[order]
        self._tables = [torch.from_numpy(array).to(device) for array in arrays]

    def plan(self, scopes: Sequence[Scope], prompts: Sequence[Any]) -> Callable[[], torch.Tensor]:
        """Send prompts to the device, and return the call that matches them."""
        arrays = [integers(prompt, "tokens", 1) for prompt in prompts]
        starts = offsets([len(array) for array in arrays])
        rows = [
            (start, len(array) // self._page_size, *self._roots[scope]) if scope in self._roots else (0, 0, 0, 0)
            for scope, array, start in zip(scopes, arrays, starts[:-1].tolist(), strict=True)
        ]
        tokens = torch.from_numpy(np.concatenate([*arrays, np.zeros(1, np.int32)])).to(self._device)
        table = torch.tensor(rows, dtype=torch.int64, device=self._device)
        width = max(map(len, arrays), default=0) // self._page_size
        lanes = power_of_2(self._page_size)

        def match() -> torch.Tensor:
            out = tokens.new_full((len(rows), width), -1)
            _match[(len(rows),)](
                tokens, table, *self._tables, out, width, self._buckets - 1, self._key_mask,
                self._page_size, lanes, max(2, min(128, 4096 // lanes)), num_warps=8, enable_fp_fusion=False,
            )  # fmt: skip
            return out

        return match

    def match(self, scopes: Sequence[Scope], prompts: Sequence[Any]) -> torch.Tensor:
        """For each prompt, the pages of its longest cached prefix, then -1 to the end of the row."""
        return self.plan(scopes, prompts)()
