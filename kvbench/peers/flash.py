"""FlashAttention 2 and 3, from vLLM's build or from flash-attn itself."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kvbench.cache.batch import Batch
from kvbench.errors import Unsupported
from kvbench.model.variant import PLAIN, Variant
from kvbench.peers.common import Unpaged, capability, int32, library, require_16_bits
from kvbench.tensors import Plan

VLLM = "vllm.vllm_flash_attn.flash_attn_interface"


def load(device: torch.device, version: int, splits: int = 0, cascade: bool = False) -> Callable:
    generation = capability(device)
    if generation < 8 or (version == 3 and generation != 9):
        raise Unsupported("needs a Hopper GPU" if version == 3 else "needs an Ampere GPU or a later one")
    flash = _find(version)

    def plan(batch: Batch, heads: int, k_pages: torch.Tensor, variant: Variant = PLAIN, dtype: Any = None) -> Any:
        require_16_bits(k_pages)
        if version == 2 and flash.__name__ != VLLM:
            # Its pages must be multiples of 256, so it gets unpaged keys, which are also its fastest.
            options = _options(variant, k_pages.shape[3])
            return Unpaged(
                batch, lambda q, k, v: lambda: flash.flash_attn_with_kvcache(q, k, v, **options).flatten(0, 1)
            )
        if version == 2 and batch.page_size % 16:
            raise Unsupported("needs a page size that is a multiple of 16")
        if cascade and variant.window:
            raise Unsupported("cannot cascade with a window")
        if cascade and (shared := _common_pages(batch)):
            return _cascade(flash, batch, heads, k_pages, variant, shared)
        return _paged(flash, batch, heads, k_pages, variant, version, num_splits=splits)

    return plan


def _find(version: int) -> Any:
    try:
        vllm = library(VLLM)
        if getattr(vllm, f"FA{version}_AVAILABLE"):
            return vllm
        reason = f"vLLM's build lacks it: {getattr(vllm, f'FA{version}_UNAVAILABLE_REASON')}"
    except Unsupported as error:
        reason = str(error)
    try:
        return library("flash_attn" if version == 2 else "flash_attn_interface")
    except Unsupported as error:
        raise Unsupported(f"{error}; {reason}") from error


def _options(variant: Variant, dim: int) -> dict[str, Any]:
    window = (variant.window - 1, 0) if variant.window else (-1, -1)
    return dict(causal=True, softmax_scale=variant.score_scale(dim), softcap=variant.softcap, window_size=window)


def _paged(
    flash: Any, batch: Batch, heads: int, k_pages: torch.Tensor, variant: Variant, version: int = 3, **more: Any
) -> Plan:
    tables = table, starts, lens = tuple(
        int32(x, k_pages.device) for x in (batch.page_table, batch.cu_seqlens_q, batch.seq_lens)
    )
    _, page_size, kv_heads, dim = k_pages.shape
    new, room = int(batch.new_lens.max()), table.shape[1] * page_size
    options = _options(variant, dim) | {"num_splits": 0} | more
    if version == 3 and options["num_splits"] != 1:
        schedule = options["scheduler_metadata"] = flash.get_scheduler_metadata(
            len(lens), new, room, heads, kv_heads, dim, lens, k_pages.dtype, cu_seqlens_q=starts, page_size=page_size,
            causal=options["causal"], window_size=options["window_size"], has_softcap=bool(variant.softcap),
        )  # fmt: skip
        tables = (*tables, schedule)

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
        if flash.__name__ == VLLM:
            pages = dict(seqused_k=lens, block_table=table, fa_version=version)
            return flash.flash_attn_varlen_func(q, k, v, new, starts, room, **pages, **options)
        pages = dict(cache_seqlens=lens, page_table=table, cu_seqlens_q=starts, max_seqlen_q=new)
        return flash.flash_attn_with_kvcache(q, k, v, **pages, **options)

    return Plan(attend, tables, (new, *(x.shape for x in tables)))


def _common_pages(batch: Batch) -> int:
    """How many leading pages, all of them cached, the whole batch has in common."""
    table = batch.page_table[:, : (batch.seq_lens - batch.new_lens).min() // batch.page_size]
    return int(np.cumprod((table == table[0]).all(0)).sum()) if len(table) > 1 else 0


def _cascade(flash: Any, batch: Batch, heads: int, k_pages: torch.Tensor, variant: Variant, pages: int) -> Plan:
    """All queries against the common prefix in one pass, each request against the rest in another, then a merge."""
    size, table = batch.page_size, batch.page_table
    prefix = Batch.of([table[0, :pages]], [batch.tokens], [pages * size], size)
    rest = Batch(table[:, pages:], batch.new_lens, batch.seq_lens - pages * size, size)
    common: Any = _paged(flash, prefix, heads, k_pages, variant, causal=False, return_softmax_lse=True)
    own: Any = _paged(flash, rest, heads, k_pages, variant, return_softmax_lse=True)
    merge = _merge
    if flash.__name__ == VLLM:
        merge = library("vllm.v1.attention.ops.triton_merge_attn_states").merge_attn_states

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(q)
        merge(out, *common(q, k, v)[:2], *own(q, k, v)[:2])
        return out

    return Plan(attend)


def _merge(out: torch.Tensor, a: torch.Tensor, a_lse: torch.Tensor, b: torch.Tensor, b_lse: torch.Tensor) -> None:
    """flash-attn has no merge for this layout. The log sums are [heads, tokens]."""
    out.copy_(torch.lerp(a.float(), b.float(), (b_lse - a_lse).sigmoid().T[..., None]))
