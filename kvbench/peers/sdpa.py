"""PyTorch's own flash and cuDNN attention, on unpaged keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from kvbench.cache.batch import Batch
from kvbench.errors import Unsupported
from kvbench.model.variant import PLAIN, Variant
from kvbench.peers.common import Unpaged, capability, require_16_bits
from kvbench.tensors import FP8


def load(device: torch.device, cudnn: bool) -> Callable:
    if (cudnn or device.type == "cuda") and capability(device) < 8:
        raise Unsupported("needs an Ampere GPU or a later one")

    def plan(batch: Batch, heads: int, k_pages: torch.Tensor, variant: Variant = PLAIN, dtype: Any = None) -> Unpaged:
        if k_pages.is_cuda or k_pages.dtype == FP8:
            require_16_bits(k_pages)
        if variant.softcap:
            raise Unsupported("has no soft cap")
        direct = k_pages.is_cuda and not cudnn
        return Unpaged(batch, partial(_flash, variant) if direct else partial(_public, variant, cudnn))

    return plan


def _flash(variant: Variant, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Callable:
    """The public function aligns a causal mask at the start. The kernel under it aligns it at the end."""
    args = q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False
    window = dict(window_size_left=variant.window - 1, window_size_right=0) if variant.window else {}
    return lambda: torch.ops.aten._flash_attention_forward(*args, scale=variant.scale, **window)[0].flatten(0, 1)


def _public(variant: Variant, cudnn: bool, *tensors: torch.Tensor) -> Callable:
    q, k, v = (x.transpose(1, 2) for x in tensors)
    new, total, mask = q.shape[2], k.shape[2], None
    window = variant.window or total
    if 1 < new < total or window < total:
        if cudnn:
            raise Unsupported("has no window, and cannot align a causal mask at the end")
        if new * total > 2**28:
            raise Unsupported("would need a mask as large as the scores")
        hidden = q.new_full((new, total), -torch.inf)
        mask = hidden.triu(total - new + 1) + hidden.tril(total - new - window)
    causal = new > 1 and mask is None
    if cudnn and not torch.backends.cuda.can_use_cudnn_attention(
        torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    ):
        raise Unsupported("cuDNN has no kernel for this shape")

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if cudnn else SDPBackend.FLASH_ATTENTION):
            out = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=variant.scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    return call
