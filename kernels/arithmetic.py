"""Everything that decides attention's bits, shared by the portable kernel, the Hopper kernel and the merge.

Keys are cut into tiles and segments at absolute positions. Each segment runs online softmax from an empty state, and
segment states are folded left to right. Kernels compile with fusion off, so each multiply-add here is as written.
"""

import math

import torch
import triton.language as tl

from kvbench.kernels.target import jit
from kvbench.model.variant import Variant

SEGMENT = 2048
LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a fully masked tile or segment changes nothing: -inf would give exp2(-inf + inf).
EMPTY = tl.constexpr(-1e30)


def key_tile(dim: int, dtype: torch.dtype) -> int:
    """Keys in a tile. It is the largest for which K and V fit in every supported chip's shared memory."""
    wide = 2 if dim > 128 else 1
    return (32 if dtype == torch.float32 else 128) // wide


def factors(variant: Variant, dim: int) -> tuple[float, float]:
    """The `scale` of softmax_step and the `cap` of soft_cap. Both work in powers of two."""
    scale = variant.score_scale(dim) * variant.k_scale * LOG2_E.value
    return (variant.softcap * LOG2_E.value, 2 * scale / variant.softcap) if variant.softcap else (scale, 0.0)


@jit
def soft_cap(scores, cap):
    """tanh. The height of the cap is part of the softmax's scale."""
    return 1.0 - 2.0 / (tl.exp2(scores * cap) + 1.0)


@jit
def mask(scores, key, positions, WINDOW: tl.constexpr):
    seen = key[None, :] <= positions[:, None]
    if WINDOW > 0:
        seen = seen & (key[None, :] > positions[:, None] - WINDOW)
    return tl.where(seen, scores, float("-inf"))


@jit
def row_sum(p):
    """A written-out tree, so that no layout can choose the order. Pairs that one thread holds are added first."""
    ROWS: tl.constexpr = p.shape[0]
    for _ in tl.static_range(4):
        if p.shape[1] > 8:
            p = tl.sum(p.reshape(ROWS, 2, p.shape[1] // 2), 1)
    for _ in tl.static_range(2):
        p = tl.sum(p.reshape(ROWS, p.shape[1] // 2, 2), 2)
    return tl.sum(p, 1)


@jit
def softmax_step(scores, top, scale):
    """A tile's weights, the factor by which all earlier weights shrink, and the new running maximum."""
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    return tl.exp2(tl.fma(scores, scale, -new_top[:, None])), tl.exp2(top - new_top), new_top


@jit
def fold(acc, top, total, next_acc, next_top, next_total):
    """Join the state of the keys so far with that of the next segment."""
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    return tl.fma(next_acc, new[:, None], acc * old[:, None]), new_top, tl.fma(next_total, new, total * old)


@jit
def add_sink(acc, top, total, sink):
    """A sink is a score with no value. It joins once, after the last segment."""
    score = sink.to(tl.float32) * LOG2_E
    new_top = tl.maximum(top, score)
    old = tl.exp2(top - new_top)
    return acc * old[:, None], tl.fma(total, old, tl.exp2(score - new_top))


@jit
def normalise(acc, total, v_scale):
    """Adding +0 turns -0 into +0. A zero's sign would otherwise tell how many masked tiles a row has sat through."""
    return tl.fma(acc, tl.div_rn(v_scale, total)[:, None], 0.0)
