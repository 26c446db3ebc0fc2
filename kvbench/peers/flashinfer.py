"""FlashInfer's paged prefill and decode wrappers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from kvbench.cache.batch import Batch, offsets
from kvbench.errors import Unsupported
from kvbench.model.variant import PLAIN, Variant
from kvbench.peers.common import capability, int32, library, require_16_bits
from kvbench.tensors import Plan

HOST = torch.device("cpu")


@cache
def _workspace(device: torch.device) -> torch.Tensor:
    return torch.zeros(512 << 20, dtype=torch.uint8, device=device)


def load(device: torch.device) -> Callable:
    capability(device)
    flashinfer = library("flashinfer")

    def plan(batch: Batch, heads: int, k_pages: torch.Tensor, variant: Variant = PLAIN, dtype: Any = None) -> Plan:
        require_16_bits(k_pages)
        if k_pages.shape[3] not in (64, 128, 256):
            raise Unsupported("needs a head dim of 64, 128 or 256")
        used, size = batch.in_use, batch.page_size
        # It plans on the host, so only the list of pages goes to the device.
        pages = int32(offsets(used.sum(1)), HOST), int32(batch.page_table[used], device)
        layout = *pages, int32((batch.seq_lens - 1) % size + 1, HOST), heads, *k_pages.shape[2:], size
        options = dict(window_left=variant.window - 1, logits_soft_cap=variant.softcap, sm_scale=variant.scale)
        if (batch.new_lens == 1).all():
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(device), "NHD", use_tensor_cores=True)
            wrapper.plan(*layout, q_data_type=k_pages.dtype, **options)
        else:
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(device), "NHD")
            wrapper.plan(int32(batch.cu_seqlens_q, HOST), *layout, causal=True, q_data_type=k_pages.dtype, **options)
        return Plan(lambda q, k, v: wrapper.run(q, (k, v)))

    return plan
