"""Attention's elementwise instructions one at a time, to find which of them departs from the oracle."""

import torch
import triton.language as tl

from kvbench.kernels.target import jit


@jit
def _elementwise(x, out, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    a, b, c = tl.load(x + at), tl.load(x + COUNT + at), tl.load(x + 2 * COUNT + at)
    tl.store(out + at, tl.exp2(a))
    tl.store(out + COUNT + at, tl.fma(a, b, c))
    tl.store(out + 2 * COUNT + at, tl.div_rn(1.0, a))


def elementwise(x: torch.Tensor) -> torch.Tensor:
    """For the rows a, b and c of `x`: exp2(a), fma(a, b, c) and 1 / a."""
    out = torch.empty_like(x)
    _elementwise[(1,)](x, out, x.shape[1], enable_fp_fusion=False)
    return out
