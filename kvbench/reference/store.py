"""Moves keys and values between rows [tokens, kv_heads, dim] and pages [pages, page_size, kv_heads, dim]."""

import torch

from kvbench.tensors import FP8, bits


def narrow(x: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    """`x` as pages of `dtype` hold it. For fp8: times 1 / scale, clamped to +-448 and rounded to nearest even."""
    return (x.float() * (1 / scale)).clamp(-448, 448).to(FP8) if dtype == FP8 else x


def store(
    k: torch.Tensor, v: torch.Tensor, k_pages: torch.Tensor, v_pages: torch.Tensor, slots: torch.Tensor,
    scales: tuple[float, float] = (1.0, 1.0),
) -> None:  # fmt: skip
    """Write row i to slots[i]. A slot of -1 is padding and is skipped."""
    real = slots >= 0
    if not real.all():
        k, v, slots = k[real], v[real], slots[real]
    for rows, pages, scale in zip((k, v), (k_pages, v_pages), scales, strict=True):
        bits(pages).flatten(0, 1).index_copy_(0, slots, bits(narrow(rows, pages.dtype, scale)))


def gather(k_pages: torch.Tensor, v_pages: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Read the rows at `slots` as they are stored. Padding reads as zeros."""
    k, v = (pages.flatten(0, 1).index_select(0, slots.clamp_min(0)) for pages in (k_pages, v_pages))
    padding = slots < 0
    if padding.any():
        bits(k)[padding], bits(v)[padding] = 0, 0
    return k, v


def copy_pages(k_pages: torch.Tensor, v_pages: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor) -> None:
    """Copy whole pages, so that a request can write to its own copy of a shared one."""
    for pages in map(bits, (k_pages, v_pages)):
        pages.index_copy_(0, targets, pages.index_select(0, sources))
