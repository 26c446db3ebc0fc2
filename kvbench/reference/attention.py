"""Causal, grouped-query attention over pages.

Queries go in blocks that lie on absolute positions, against all keys that any place in the block could see. A token
therefore meets the same shapes in the same place however it arrives, and that is all that BLAS needs to give the same
bits.
"""

import numpy as np
import torch
from torch.nn.functional import pad

from kvbench.cache.batch import Batch
from kvbench.model.variant import PLAIN, Variant
from kvbench.reference.precision import true_fp32
from kvbench.tensors import Plan

BLOCK = 32


def _first_key(position: int, variant: Variant) -> int:
    return max(position - variant.window + 1, 0) if variant.window else 0


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, total: int, variant: Variant, sinks: torch.Tensor | None
) -> torch.Tensor:
    """`q` is [new, heads, dim], the last of `total` tokens. `k` and `v` start at the first key that it sees."""
    (new, heads, dim), kv_heads = q.shape, k.shape[1]
    before, after = (total - new) % BLOCK, -total % BLOCK
    base = _first_key(total - new - before, variant) // BLOCK * BLOCK
    k, v = (pad(x.float(), (0, 0, 0, 0, total - len(x) - base, after)).transpose(0, 1) for x in (k, v))
    blocks = pad(q.float(), (0, 0, 0, 0, before, after)).view(-1, BLOCK, kv_heads, heads // kv_heads, dim)
    places, out = torch.arange(base, total + after, device=q.device), torch.empty_like(blocks)
    for i, block in enumerate(blocks):
        start = total - new - before + i * BLOCK
        keys = slice(_first_key(start, variant) // BLOCK * BLOCK - base, start + BLOCK - base)
        scores = block.transpose(0, 1).reshape(kv_heads, -1, dim) @ k[:, keys].mT
        scores = scores.view(kv_heads, BLOCK, heads // kv_heads, -1).mul_(variant.score_scale(dim) * variant.k_scale)
        if variant.softcap:
            scores = (scores / variant.softcap).tanh() * variant.softcap
        ago = places[keys][-BLOCK:, None, None] - places[keys]
        scores[..., -BLOCK:].masked_fill_(ago[..., -BLOCK:] < 0, -torch.inf)
        if variant.window:
            scores[..., : 2 * BLOCK].masked_fill_(ago[..., : 2 * BLOCK] >= variant.window, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(kv_heads, 1, -1, 1).expand(-1, BLOCK, -1, -1)], -1)
        weights = scores.softmax(-1)[..., : ago.shape[-1]].flatten(1, 2)
        out[i] = (weights @ v[:, keys]).view(kv_heads, BLOCK, -1, dim).transpose(0, 1)
    # Adding +0 turns -0 into +0: a zero's sign would otherwise depend on the masked values.
    return out.view(-1, heads, dim)[before : before + new] * variant.v_scale + 0.0


def plan_attention(
    batch: Batch, heads: int, k_pages: torch.Tensor, variant: Variant = PLAIN, dtype: torch.dtype | None = None
) -> Plan:
    """`dtype` is that of the queries, where the pages are fp8."""
    table, size = torch.from_numpy(batch.page_table).to(k_pages.device, copy=True), batch.page_size
    starts, lens = batch.cu_seqlens_q.tolist(), batch.seq_lens.tolist()
    active = np.flatnonzero(batch.new_lens).tolist()

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None = None) -> torch.Tensor:
        out = torch.empty_like(q)
        with true_fp32(q.device):
            for i in active:
                own, total = q[starts[i] : starts[i + 1]], lens[i]
                first = _first_key(total - len(own), variant)
                pages = table[i, first // size : -(-total // size)]
                keys, values = (x.index_select(0, pages).flatten(0, 1)[first % size :][: total - first] for x in (k, v))
                out[starts[i] : starts[i + 1]] = _attend(own, keys, values, total, variant, sinks)
        return out

    return Plan(attend)
