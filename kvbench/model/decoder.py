"""The forward pass of a Llama-style decoder over a paged cache, on any backend."""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch

from kvbench.backends import Backend
from kvbench.cache.batch import Batch
from kvbench.model.graphs import MOST_TOKENS, Graphs
from kvbench.model.rope import Rope
from kvbench.model.weights import Weights
from kvbench.tensors import FP8, Plan, indices


@lru_cache(maxsize=8)
def _table(rope: Rope, length: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(rope.table(length)).to(device)


def rope_table(rope: Rope, length: int, device: torch.device) -> torch.Tensor:
    """A table of at least `length` positions. Few are ever made, because lengths are rounded up."""
    return _table(rope, max(1 << (length - 1).bit_length(), 1024), device)


class Decoder:
    """With `fp8_scales`, the cache is fp8 and holds keys and values divided by those two numbers."""

    def __init__(self, weights: Weights, ops: Backend, fp8_scales: tuple[float, float] | None = None) -> None:
        self.weights, self.spec, self.ops = weights, weights.spec, ops
        self.device, self.dtype = weights.outer["embedding"].device, weights.outer["embedding"].dtype
        self.kv_dtype, (k_scale, v_scale) = (FP8, fp8_scales) if fp8_scales else (self.dtype, (1.0, 1.0))
        self.variants = [replace(kind.variant, k_scale=k_scale, v_scale=v_scale) for kind in self.spec.kinds]
        # Layers of one kind share a plan and a table. This is the first layer of each one's kind.
        self._leaders = [self.spec.kinds.index(kind) for kind in self.spec.kinds]
        self._ropes = {i: self.spec.kinds[i].rope for i in self._leaders}

    def identity(self, length: int) -> str:
        """All that shapes the keys and values of a request of this total length, besides its tokens."""
        frequencies = [rope.at(length) for rope in self._ropes.values() if rope.follows_length]
        return f"{self.ops.name} {self.kv_dtype} {self.variants[0].scales} {frequencies} {self.weights.identity}"

    def new_cache(self, pages: int, page_size: int) -> torch.Tensor:
        """[layers, K and V, pages, page_size, kv_heads, dim]. It is not cleared: stale slots change nothing."""
        shape = self.spec.layers, 2, pages, page_size, self.spec.kv_heads, self.spec.head_dim
        return torch.empty(shape, dtype=self.kv_dtype, device=self.device)

    def forward(
        self, tokens: np.ndarray, batch: Batch, lengths: np.ndarray, cache: torch.Tensor, wanted: np.ndarray,
        graphs: Graphs | None = None,
    ) -> torch.Tensor:  # fmt: skip
        """Store the new tokens' keys and values, and return the logits of the `wanted` ones among them.

        `lengths` are the totals that the requests were admitted with. `graphs` must always come with the same cache.
        """
        request, places = batch.queries()
        packed = indices(np.concatenate([batch.slots(request, places), tokens, places, wanted]), self.device)
        slots, ids, positions, rows = packed.split([len(tokens)] * 3 + [len(wanted)])
        plan = partial(self.ops.plan_attention, batch, self.spec.heads, cache[0, 0])
        plans = {i: plan(self.variants[i], self.dtype) for i in self._ropes}
        angles = {i: self._angles(rope, batch, lengths, positions) for i, rope in self._ropes.items()}
        run = partial(self._run, ids, slots, rows, plans, angles, cache)
        shapes = [plan.shape for plan in plans.values()]
        if graphs is None or len(tokens) > MOST_TOKENS or None in shapes:
            return run()
        inputs = [packed, *angles.values(), *(table for plan in plans.values() for table in plan.tables)]
        return graphs((len(tokens), len(wanted), *shapes), inputs, run)

    def cold(self, tokens: np.ndarray, wanted: np.ndarray, rope_length: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """One pass over a whole sequence with nothing cached: the wanted logits, and [layers, 2, tokens, ...]."""
        page_size, lengths = 64, np.array([rope_length or len(tokens)])
        pages = -(-len(tokens) // page_size)
        cache, batch = (
            self.new_cache(pages, page_size),
            Batch.of([range(pages)], [len(tokens)], [len(tokens)], page_size),
        )
        return self.forward(tokens, batch, lengths, cache, wanted), cache.flatten(2, 3)[:, :, : len(tokens)]

    def _angles(self, rope: Rope, batch: Batch, lengths: np.ndarray, positions: torch.Tensor) -> torch.Tensor:
        """A table with a row for each new token."""
        if not rope.follows_length:
            return rope_table(rope, int(batch.seq_lens.max()), self.device)[positions]
        spans = zip(lengths.tolist(), batch.seq_lens.tolist(), batch.new_lens.tolist(), strict=True)
        rows = [rope.at(length).table(end, end - new) for length, end, new in spans]
        return torch.from_numpy(np.concatenate(rows)).to(self.device)

    def _run(
        self, ids: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor, plans: dict[int, Plan],
        angles: dict[int, torch.Tensor], cache: torch.Tensor,
    ) -> torch.Tensor:  # fmt: skip
        """The device's part of a pass. It never waits for the device, so it can be captured."""
        spec, ops, outer = self.spec, self.ops, self.weights.outer
        add_norm = partial(ops.add_norm, eps=spec.eps, offset=float(spec.gemma))
        order = torch.arange(len(ids), device=self.device)

        def linear(x: torch.Tensor, layer: dict, name: str) -> torch.Tensor:
            return norm(ops.linear(x, layer[name], layer.get(f"{name}_bias")), layer, name)

        def norm(x: torch.Tensor, layer: dict, name: str) -> torch.Tensor:
            """Only some families norm `name`."""
            gain = layer.get(f"{name}_norm")
            return x if gain is None else add_norm(x.contiguous().view(-1, len(gain)), None, gain).view(x.shape)

        stream, update = outer["embedding"][ids], None
        if spec.gemma:
            stream *= torch.tensor(spec.hidden**0.5, dtype=self.dtype).item()
        for layer, i, (k_pages, v_pages) in zip(self.weights.layers, self._leaders, cache, strict=True):
            qkv = linear(add_norm(stream, update, layer["attention_norm"]), layer, "qkv")
            q, k, v = qkv.view(len(ids), -1, spec.head_dim).split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
            rotation = order, angles[i], self._ropes[i].interleaved
            ops.rope_store(norm(k, layer, "k"), v, k_pages, v_pages, slots, *rotation, self.variants[i].scales)
            mixed = plans[i](ops.rotate(norm(q, layer, "q"), *rotation), k_pages, v_pages)
            x = add_norm(stream, linear(mixed.flatten(1), layer, "out"), layer["mlp_norm"])
            update = linear(ops.gated(linear(x, layer, "gate_up"), spec.gelu), layer, "down")
        if update is None or not len(rows):
            return stream.new_empty(0, spec.vocab)
        logits = ops.linear(add_norm(stream[rows], update[rows], outer["final_norm"]), outer["unembedding"], None)
        return ((logits.float() / spec.logit_cap).tanh() * spec.logit_cap).to(self.dtype) if spec.logit_cap else logits
