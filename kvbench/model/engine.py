"""Serves requests: look up, reuse pages, prefill the rest, publish, decode."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kvbench.cache.batch import Batch, integers
from kvbench.cache.index import Scope
from kvbench.cache.pool import Lease, PagePool
from kvbench.cache.radix import RadixIndex
from kvbench.errors import BadInput
from kvbench.model.decoder import Decoder
from kvbench.model.graphs import Graphs
from kvbench.tensors import indices


@dataclass(frozen=True)
class Generation:
    tokens: np.ndarray  # [requests, steps], chosen greedily
    logits: torch.Tensor  # [requests, steps, vocab]
    hits: list[int]  # prompt tokens that each request found in the cache
    seconds: list[float]  # wall time of each step; the first is the time to the first token
    kv: list[torch.Tensor]  # if asked for: each request's [layers, 2, tokens, kv_heads, dim]


class Engine:
    """A decoder and a pool of `pages`. No forward pass takes more than `chunk` prompt tokens."""

    def __init__(self, decoder: Decoder, pages: int, page_size: int, chunk: int = 8192) -> None:
        for name, value in dict(pages=pages, page_size=page_size, chunk=chunk).items():
            if value < 1:
                raise BadInput(f"{name} is {value} and must be at least 1")
        self.decoder, self.page_size, self.chunk = decoder, page_size, chunk
        self.cache = decoder.new_cache(pages, page_size)
        self.pool = PagePool(pages, RadixIndex(page_size))
        self.graphs = (
            Graphs() if self.cache.is_cuda and decoder.ops.name != "reference" and not decoder.ops.interpreted else None
        )

    def clear(self) -> None:
        """Forget every cached prefix."""
        self.pool = PagePool(self.pool.size, RadixIndex(self.page_size))

    def generate(
        self, prompts: Sequence[Any], steps: int = 1, tenant: str = "", keep_kv: bool = False, rope_length: int = 0
    ) -> Generation:
        """Generate `steps` tokens for each prompt, as one batch. Raises DoesNotFit if the pool cannot hold it.

        Where RoPE's frequencies follow total length, they are fixed now: for `rope_length`, or else for the length
        that each request will reach. Prefixes that were cached under other frequencies miss.
        """
        clock = [time.perf_counter()]
        texts = [self._checked(prompt) for prompt in prompts]
        if steps < 1 or not texts:
            raise BadInput(f"there is nothing to generate from {len(texts)} prompts in {steps} steps")
        totals = np.array([rope_length or len(text) + steps - 1 for text in texts])
        scopes = {total: Scope(self.decoder.identity(total), tenant) for total in set(totals.tolist())}
        leases = self.pool.admit([scopes[total] for total in totals.tolist()], texts, steps - 1)
        try:
            logits, chosen = [self._prefill(texts, leases, totals)], []
            lens = np.array([len(text) for text in texts])
            table = Batch.of([lease.pages for lease in leases], lens, lens, self.page_size).page_table
            while True:
                chosen.append(logits[-1].argmax(1).cpu().numpy())
                clock.append(time.perf_counter())
                if len(chosen) == steps:
                    break
                lens = lens + 1
                batch = Batch(table, np.ones_like(lens), lens, self.page_size)
                logits.append(
                    self.decoder.forward(chosen[-1], batch, totals, self.cache, np.arange(len(lens)), self.graphs)
                )
            tokens = np.stack(chosen, 1)
            kv = [self._read(lease, n) for lease, n in zip(leases, lens.tolist(), strict=True)] if keep_kv else []
            for lease, text, reply in zip(leases, texts, tokens, strict=True):
                self.pool.publish(lease, np.concatenate([text, reply[:-1]]))
        finally:
            for lease in leases:
                self.pool.release(lease)
        return Generation(tokens, torch.stack(logits, 1), [lease.hit for lease in leases], np.diff(clock).tolist(), kv)

    def _prefill(self, texts: list[np.ndarray], leases: list[Lease], totals: np.ndarray) -> torch.Tensor:
        """Compute what was not cached, in order and in chunks, and return each prompt's last logits."""
        lens, done = np.array([len(text) for text in texts]), np.array([lease.hit for lease in leases])
        logits = []
        while (left := lens - done).any():
            take = np.clip(self.chunk - (left.cumsum() - left), 0, left)
            active = np.flatnonzero(take)
            done += take
            batch = Batch.of([leases[i].pages for i in active], take[active], done[active], self.page_size)
            tokens = np.concatenate([texts[i][done[i] - take[i] : done[i]] for i in active])
            finished = batch.cu_seqlens_q[1:][(done == lens)[active]] - 1
            logits.append(self.decoder.forward(tokens, batch, totals[active], self.cache, finished, self.graphs))
            for i in active:
                self.pool.publish(leases[i], texts[i][: done[i]])
        return torch.cat(logits)

    def _checked(self, prompt: Any) -> np.ndarray:
        tokens, vocab = integers(prompt, "a prompt", 1), self.decoder.spec.vocab
        if not len(tokens):
            raise BadInput("a prompt needs at least one token")
        for token in tokens[(tokens < 0) | (tokens >= vocab)][:1]:
            raise BadInput(f"token {token} is outside the vocabulary of {vocab}")
        return tokens

    def _read(self, lease: Lease, length: int) -> torch.Tensor:
        return self.cache.index_select(2, indices(lease.pages, self.cache.device)).flatten(2, 3)[:, :, :length]
