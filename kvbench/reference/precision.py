"""fp32 arithmetic with defined rounding, whatever the caller's precision settings are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def true_fp32(device: torch.device) -> Iterator[None]:
    """Turn off autocast, and TF32 or bf16 inside fp32 products."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul if device.type == "cuda" else backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before


def fused_multiply_add(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    """a * b + c for fp32 tensors, rounded once.

    The product is exact in fp64. The fp64 sum is rounded to odd, so that rounding it to fp32 is not a double rounding.
    """
    product, addend = a.double() * b.double(), c.double()
    total = product + addend
    rounded_addend = total - product
    error = (product - (total - rounded_addend)) + (addend - rounded_addend)  # Knuth's TwoSum
    is_inexact_and_even = (error.abs() > 0) & (total.view(torch.int64) & 1 == 0)
    return torch.where(is_inexact_and_even, total.nextafter(error * torch.inf), total).float()
