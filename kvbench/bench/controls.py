"""Shows that the byte comparison can fail, and what it takes to reuse text that has moved."""

from dataclasses import replace

import numpy as np
import torch

from kvbench.backends import Backend, backend
from kvbench.bench import timer
from kvbench.bench.checks import differing, relative_error
from kvbench.model.config import load_model
from kvbench.model.decoder import Decoder
from kvbench.model.spec import LayerKind, ModelSpec
from kvbench.model.variant import PLAIN
from kvbench.model.weights import load_weights
from kvbench.results.table import Row
from kvbench.tensors import DTYPES, Noise, default_device

TOKENS, CHANGED, MOVE = 40, 3, 100


def controls(spec: ModelSpec, dtype: str, impls: list[str], seed: int) -> list[Row]:
    rope, rows = spec.rope.at(2 * TOKENS), []
    # A narrow, three-layer model with this one's head dim, group and RoPE.
    kinds, group = (LayerKind(PLAIN, rope),) * 3, spec.heads // spec.kv_heads
    narrow = replace(load_model("tiny"), heads=group, kv_heads=1, head_dim=spec.head_dim, kinds=kinds)
    for impl in impls:
        ops = backend(impl)
        found = _through_a_model(narrow, dtype, ops, seed) + _moved_keys(replace(spec, kinds=kinds), dtype, ops, seed)
        rows += [{"impl": impl, "model": spec.name, "dtype": dtype, **row} for row in found]
    return rows


def _row(name: str, differs: torch.Tensor, unit: str, must_differ: bool = False, **more: float) -> Row:
    count = int(differs.count_nonzero())
    result = "measured" if not must_differ else "differs" if count == differs.numel() else "FAILED"
    return {"name": name, "result": result, "differing": count, "total": differs.numel(), "unit": unit, **more}


def _through_a_model(spec: ModelSpec, dtype: str, ops: Backend, seed: int) -> list[Row]:
    text, other = np.random.default_rng(seed).permutation(spec.vocab)[: 2 * TOKENS].reshape(2, -1)
    changed = np.where(np.arange(TOKENS) == CHANGED, other, text)

    def run(tokens: np.ndarray, seed: int = seed) -> torch.Tensor:
        decoder = Decoder(load_weights(spec, dtype, default_device(), seed), ops)
        return decoder.cold(tokens, np.arange(0))[1][:, :, -TOKENS:]

    plain = run(text)
    # Each is [layer, K or V, token]: whether any byte of that vector differs.
    edited, later, reseeded, moved = (
        differing(kv, plain).flatten(3).any(3)
        for kv in (run(changed), run(np.append(other[0], text)), run(text, seed + 1), run(np.append(other, text)))
    )
    return [
        _row("One early token changed: later keys past the first layer", edited[1:, 0, CHANGED + 1 :], "keys", True),
        _row("The same text one position later: all keys", later[:, 0], "keys", True),
        _row("Other weights: all keys", reseeded[:, 0], "keys", True),
        _row("One early token changed: later keys in the first layer", edited[0, 0, CHANGED + 1 :], "keys"),
        _row("Text moved behind other text: values, never rotated, in the first layer", moved[0, 1], "values"),
        _row("Text moved behind other text: values, never rotated, in deeper layers", moved[1:, 1], "values"),
    ]


def _moved_keys(spec: ModelSpec, dtype: str, ops: Backend, seed: int) -> list[Row]:
    """Two ways to read cached keys at other positions, against keys that were rotated there in the first place."""
    device = default_device()
    count = 32768 if device.type == "cuda" else 2048
    k, v = Noise(seed, DTYPES[dtype], device)(2, count, spec.kv_heads, spec.head_dim)
    slots = torch.arange(count, device=device)
    moved, step = slots + MOVE, torch.full_like(slots, MOVE)
    # Stored keys already carry YaRN's amplitude, so a further turn must not apply it again.
    table, unit = (
        torch.from_numpy(rope.table(count + MOVE)).to(device)
        for rope in (spec.rope, replace(spec.rope, attention_factor=1.0))
    )
    rotated, raw = k.new_empty(2, 2, count // 16, 16, *k.shape[1:])
    ops.rope_store(k, v, *rotated, slots, slots, table, spec.rope.interleaved)
    ops.store(k, v, *raw, slots)
    reads = {
        "in place": lambda: ops.gather(*rotated, slots)[0],
        "re-rotated": lambda: ops.rotate(ops.gather(*rotated, slots)[0], step, unit, spec.rope.interleaved),
        "stored unrotated": lambda: ops.rotate(ops.gather(*raw, slots)[0], moved, table, spec.rope.interleaved),
    }
    us = {} if ops.interpreted else timer.medians(reads, device, seed)
    fresh, rows = ops.rotate(k, moved, table, spec.rope.interleaved), []
    for way in ("re-rotated", "stored unrotated"):
        keys, cost = reads[way](), {"read_us": us[way], "plain_read_us": us["in place"]} if us else {}
        name, error = f"{count} keys moved by {MOVE}, {way}", relative_error(keys, fresh.double())
        rows.append(_row(name, differing(keys, fresh), "elements", False, max_error=error, **cost))
    return rows
