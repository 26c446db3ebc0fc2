"""The adapters, against stand-ins that take each library's arguments and answer in fp64."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import DEVICE

from kvbench.bench.cases import Case
from kvbench.bench.measure import measure
from kvbench.model.built_in import BUILT_IN
from kvbench.model.config import from_config
from kvbench.peers import ATTENTION_PEERS, cublas, flash, flashinfer, present

MERGE = "vllm.v1.attention.ops.triton_merge_attn_states"


def answer(q, k_pages, v_pages, pages, starts, lens, causal, window_size=(-1, -1), softcap=0.0, softmax_scale=1 / 8):
    outs, sums = [], []
    for own, start, end, total in zip(pages, starts[:-1], starts[1:], lens, strict=True):
        k, v = (x[own].flatten(0, 1)[:total].repeat_interleave(2, 1).double() for x in (k_pages, v_pages))
        scores = torch.einsum("thd,shd->hts", q[start:end].double(), k) * softmax_scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        if window_size[0] >= 0:
            scores += torch.full_like(scores, -torch.inf).tril(int(total - (end - start)) - window_size[0] - 1)
        if causal:
            scores += torch.full_like(scores, -torch.inf).triu(int(total - (end - start)) + 1)
        outs.append(torch.einsum("hts,shd->thd", scores.softmax(-1), v).to(q.dtype))
        sums.append(scores.logsumexp(-1).float())
    return torch.cat(outs), torch.cat(sums, 1)


def schedule(
    batch, max_q, max_k, heads, kv_heads, dim, lens, dtype, *, cu_seqlens_q, page_size, causal, window_size, has_softcap
):
    assert (batch, heads, kv_heads, dim) == (len(lens), 4, 2, 64) and max_k >= lens.max()
    return torch.tensor(causal)


def varlen(
    q, k, v, max_q, starts, max_k, *, seqused_k, block_table, causal, num_splits, return_softmax_lse=False, **more
):
    assert starts.dtype == seqused_k.dtype == block_table.dtype == torch.int32 and max_q == starts.diff().max()
    assert more.pop("scheduler_metadata", causal) == causal and more.pop("fa_version", 3) in (2, 3)
    results = answer(q, k, v, block_table, starts, seqused_k, causal, **more)
    return results if return_softmax_lse else results[0]


def kvcache_3(q, k, v, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, **more):
    return varlen(q, k, v, max_seqlen_q, cu_seqlens_q, None, seqused_k=cache_seqlens, block_table=page_table, **more)


def kvcache_2(q, k, v, *, causal, **more):
    rows = range(len(q))
    starts = np.arange(len(q) + 1) * q.shape[1]
    return answer(q.flatten(0, 1), k, v, [[i] for i in rows], starts, [k.shape[1]] * len(q), causal, **more)[0].view_as(
        q
    )


class Prefill:
    def __init__(self, workspace, layout, use_tensor_cores=False):
        assert layout == "NHD"

    def plan(
        self,
        starts,
        page_starts,
        pages,
        last,
        heads,
        kv_heads,
        dim,
        size,
        *,
        q_data_type,
        window_left,
        logits_soft_cap,
        sm_scale,
        causal=False,
    ):
        counts = page_starts.diff()
        self.batch = (
            pages.split(counts.tolist()),
            starts,
            (counts - 1) * size + last,
            causal,
            (window_left, 0),
            logits_soft_cap,
            sm_scale,
        )

    def run(self, q, cache):
        return answer(q, *cache, *self.batch)[0]


class Decode(Prefill):
    def plan(self, page_starts, *rest, **options):
        super().plan(range(len(page_starts)), page_starts, *rest, **options)


VLLM = dict(FA2_AVAILABLE=True, FA3_AVAILABLE=True, flash_attn_varlen_func=varlen, get_scheduler_metadata=schedule)
BUILDS = {
    "vllm": {flash.VLLM: VLLM, MERGE: dict(merge_attn_states=flash._merge)},
    "upstream": {
        "flash_attn": dict(flash_attn_with_kvcache=kvcache_2),
        "flash_attn_interface": dict(flash_attn_with_kvcache=kvcache_3, get_scheduler_metadata=schedule),
    },
}
FLASHINFER = dict(BatchPrefillWithPagedKVCacheWrapper=Prefill, BatchDecodeWithPagedKVCacheWrapper=Decode)


@pytest.fixture
def install(monkeypatch):
    def use(modules):
        for adapter in (flash, flashinfer, cublas):
            monkeypatch.setattr(adapter, "capability", lambda device: 9)
        monkeypatch.setattr(flashinfer, "_workspace", lambda device: None)
        monkeypatch.setattr("kvbench.bench.attention.Attention.timed", lambda *args: [lambda: {"median_us": 1.0}])
        monkeypatch.setattr("kvbench.bench.attention.MOST_COLD_TOKENS", 0)
        for name in (flash.VLLM, MERGE, *BUILDS["upstream"], "flashinfer"):
            module = ModuleType(name)
            vars(module).update(modules.get(name, {}))
            monkeypatch.setitem(sys.modules, name, module if name in modules else None)

    return use


def rows(impls, new, shared=32, op="prefill", **keys):
    model = from_config(BUILT_IN["tiny"] | keys, "tiny")
    return measure(Case(op, model, "bf16", 3, 47, new, shared, 16, 0, "bf16"), impls, 0, 0.01, lambda *progress: None)


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("new", [1, 6])
def test_adapters_pass_the_batch_faithfully(install, build, new):
    install(BUILDS[build] | {"flashinfer": FLASHINFER})
    impls = ["fa2", "fa3", "fa3-one-split", "fa3-cascade", "flashinfer"]
    assert set(impls) <= set(present(DEVICE))
    # The cascade rounds its two halves before it merges them.
    expected = dict.fromkeys(impls, "exact") | {"fa3-cascade": "inexact"}
    assert {impl: row["status"] for impl, row in rows(impls, new).items()} == expected
    assert rows(["fa3-cascade"], new, shared=0)["fa3-cascade"]["status"] == "skipped"


@pytest.mark.parametrize("build", BUILDS)
def test_adapters_pass_windows_caps_and_scales(install, build):
    install(BUILDS[build] | {"flashinfer": FLASHINFER})
    keys = dict(
        model_type="gemma2", num_hidden_layers=1, sliding_window=5, attn_logit_softcapping=1.0, query_pre_attn_scalar=16
    )
    assert {row["status"] for row in rows(["fa2", "fa3", "flashinfer"], 6, **keys).values()} == {"exact"}


@pytest.mark.skipif(DEVICE.type == "cuda", reason="the stand-in cannot be captured in a graph")
def test_our_decoder_runs_on_other_kernels(install):
    install(BUILDS["vllm"])
    assert rows(["cublas-fa3"], 6, op="request")["cublas-fa3"]["status"] in ("exact", "inexact")


def test_a_missing_peer_is_skipped_with_the_reason(install):
    install({})
    for impl, row in rows(["fa2", "fa3", "flashinfer"], 1).items():
        assert row["status"] == "skipped" and "cannot import flash" in row["reason"] and impl not in present(DEVICE)


@pytest.mark.parametrize("new", [1, 6])
@pytest.mark.parametrize("window", [None, 5])
def test_the_peers_that_are_installed_are_accurate(new, window):
    found = rows(list(ATTENTION_PEERS), new, model_type="mistral", sliding_window=window)
    assert found["sdpa-flash"]["status"] in ("exact", "inexact")
    assert all(row["status"] in ("exact", "inexact", "skipped") for row in found.values()), found
