"""Our kernels' arithmetic in plain PyTorch, with the tensor cores' rounding written out. It gives their very bits.

It knows nothing of pages, batches, caches or splits: each row is computed from its whole sequence.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from kvbench.reference.precision import fused_multiply_add as fma


class TensorCore(NamedTuple):
    """It adds `width` exact products and the accumulator at once.

    Each term is first cut to `kept` bits below the largest exponent among them, and their exact sum is then cut to
    fp32. Every cut is toward zero. A product's exponent is the sum of its factors', not that of its normalised value.
    """

    kept: int
    width: int

    def dot(self, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        """c + a @ b, for 16-bit a [..., m, k] and b [..., k, n], and fp32 c."""
        for at in range(0, a.shape[-1], self.width):
            left, right = a[..., :, at : at + self.width, None], b[..., None, at : at + self.width, :]
            largest = torch.maximum((_exponent(left) + _exponent(right)).amax(-2), _exponent(c))
            step = _power_of_two(largest - self.kept)
            units = (left.double() * right.double() / step.unsqueeze(-2)).trunc().sum(-2) + (c / step).trunc()
            exact = units * step
            c = exact.float()
            c = torch.where(c.abs() > exact.abs(), c.nextafter(torch.zeros_like(c)), c)
        return c


AMPERE, HOPPER = TensorCore(24, 8), TensorCore(25, 16)
CORES = {80: AMPERE, 86: AMPERE, 89: AMPERE, 90: HOPPER, 100: HOPPER}


def _exponent(x: torch.Tensor) -> torch.Tensor:
    """A subnormal has its type's smallest exponent, and a zero has none that could count."""
    field = x.double().view(torch.int64) >> 52 & 0x7FF
    return torch.where(x == 0, -450, (field - 1023).clamp_min(int(math.log2(torch.finfo(x.dtype).tiny))))


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    return ((exponent + 1023) << 52).view(torch.float64)


def exp2(x: torch.Tensor) -> torch.Tensor:
    """On a GPU, its own approximate instruction. On a CPU, rounded once from fp64, so the same in any shape."""
    return x.exp2() if x.is_cuda else x.double().exp2().float()


def linear(core: TensorCore, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return core.dot(x, weight.T, x.new_zeros(len(x), len(weight), dtype=torch.float32)).to(x.dtype)


def attention(
    core: TensorCore, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tile: int, segment: int
) -> torch.Tensor:
    """The output [heads, dim] of the last token, whose query is `q`, of a sequence with these keys and values."""
    (length, kv_heads, dim), rows = k.shape, q.view(k.shape[1], -1, q.shape[1])
    k, v = (pad(x, (0, 0, 0, 0, 0, -length % tile)).transpose(0, 1) for x in (k, v))
    zero = rows.new_zeros(kv_heads, rows.shape[1], 1, dtype=torch.float32)
    scale, empty = zero + dim**-0.5 * math.log2(math.e), (zero.expand_as(rows), zero - 1e30, zero)
    scores = core.dot(rows, k.mT, zero)
    scores[..., length:] = -math.inf

    out, out_top, out_total = empty
    for segment_scores, segment_values in zip(scores.split(segment, 2), v.split(segment, 1), strict=True):
        acc, top, total = empty
        for s, values in zip(segment_scores.split(tile, 2), segment_values.split(tile, 1), strict=True):
            old_top, top = top, top.maximum(s.amax(2, keepdim=True) * scale)
            weights, shrink = exp2(fma(s, scale, -top)), exp2(old_top - top)
            acc, total = core.dot(weights.to(v.dtype), values, acc * shrink), fma(total, shrink, _tree_sum(weights))
        both = out_top.maximum(top)
        old, new = exp2(out_top - both), exp2(top - both)
        out, out_top, out_total = fma(acc, new, out * old), both, fma(total, new, out_total * old)
    return fma(out, (1 / out_total.double()).float(), zero).to(q.dtype).flatten(0, 1)


def _tree_sum(x: torch.Tensor) -> torch.Tensor:
    """Halves are added until eight numbers are left, and then neighbours."""
    while (width := x.shape[-1]) > 1:
        x = x[..., : width // 2] + x[..., width // 2 :] if width > 8 else x[..., 0::2] + x[..., 1::2]
    return x
