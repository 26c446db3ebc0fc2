"""Rotary embedding. Each product is rounded to fp32 before the sum: nothing is fused."""

import torch

from kvbench.reference.store import store


def rotate(x: torch.Tensor, positions: torch.Tensor, table: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Rotate `x` [tokens, heads, dim] by `table` [positions, cos and sin, pairs]. Lanes past the pairs are kept."""
    pairs = table.shape[2]
    cos, sin = table.index_select(0, positions)[:, :, None].unbind(1)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    a, b = x[..., first].float(), x[..., second].float()
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., first] = a * cos - b * sin
    out[..., second] = b * cos + a * sin
    return out


def rope_store(
    k: torch.Tensor, v: torch.Tensor, k_pages: torch.Tensor, v_pages: torch.Tensor, slots: torch.Tensor,
    positions: torch.Tensor, table: torch.Tensor, interleaved: bool, scales: tuple[float, float] = (1.0, 1.0),
) -> None:  # fmt: skip
    """Store rotated keys, and values as they are."""
    store(rotate(k, positions, table, interleaved), v, k_pages, v_pages, slots, scales)
