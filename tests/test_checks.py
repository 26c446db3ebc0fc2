"""Each operation's check passes sound code and catches planted faults."""

from dataclasses import replace

import pytest
import torch
from helpers import DEVICE, NAN

from kvbench.backends import backend
from kvbench.bench import controls
from kvbench.bench.cases import IMPLEMENTATIONS, OURS, Case
from kvbench.bench.checks import Verdict, differing
from kvbench.bench.measure import measure
from kvbench.cache.block_hash import BlockHashIndex
from kvbench.cache.radix import RadixIndex
from kvbench.model.config import from_config, load_model
from kvbench.plugins import loader
from kvbench.tensors import Plan

TINY = load_model("tiny")
GOOD = backend("reference")


def case(op, **changes):
    plain = Case(op, TINY, "bf16", 2, 40, 1 if op == "decode" else 9, 0, 16, 0, changes.get("dtype", "bf16"))
    return replace(plain, **changes)


def row(op, impl="reference", **changes):
    return measure(case(op, **changes), [impl], 0, 0.01, lambda *progress: None)[impl]


@pytest.fixture
def plant(monkeypatch):
    def use(**functions):
        for module in (loader, controls):
            monkeypatch.setattr(module, "backend", lambda name: replace(GOOD, **functions))

    return use


def flip(x):
    x.view(torch.int16).view(-1)[-1] ^= 1
    return x


def after_attention(change):
    def plan(batch, *rest):
        return Plan(lambda q, k, v: change(GOOD.plan_attention(batch, *rest)(q, k, v), batch, v))

    return plan


def test_bytes_not_values():
    a, b = torch.tensor([0.0, NAN, 1.0]), torch.tensor([-0.0, NAN, 1.0])
    assert differing(a, b).tolist() == [True, False, False]
    assert Verdict(1.0).judge() == ("error", "nothing was compared")


@pytest.mark.parametrize("op", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    "changes",
    [
        dict(shared_len=35, dtype="fp16"),
        dict(prefix_len=0, batch=1, new_len=1, page_size=1, dtype="fp32"),
        dict(prefix_len=14, shared_len=14, page_size=7, batch=3),
        dict(kv_dtype="fp8", changed_at=20),
    ],
)
def test_our_implementations_pass(op, changes):
    impls = [impl for impl in IMPLEMENTATIONS[op] if impl in OURS and impl != "triton-portable"]
    for impl, found in measure(case(op, **changes), impls, 0, 0.01, lambda *progress: None).items():
        assert (found["status"], found["mismatches"]) == ("exact", 0), (impl, found)
        assert ("median_us" in found) != (impl == "triton" and backend(impl).interpreted)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2", "gemma3_text"])
def test_variants_are_checked_and_a_kernel_that_drops_them_is_wrong(family, plant):
    keys = dict(model_type=family, num_attention_heads=4, num_key_value_heads=2, sliding_window=8)
    changes = dict(model=from_config(keys, family), window=8, kv_dtype="fp8")
    assert {row(op, impl, **changes)["status"] for op in ("prefill", "rope") for impl in ("reference", "triton")} == {
        "exact"
    }
    plant(plan_attention=lambda *args: GOOD.plan_attention(*args[:3], replace(args[3], window=0)))
    assert row("prefill", **changes)["status"] == "wrong"


def test_a_changed_token_ends_the_hit_and_a_shared_prefix_is_held_once():
    assert [row("request", changed_at=at)["hit_rate"] * 49 for at in (0, 15, 16, 39)] == pytest.approx([0, 0, 16, 32])
    page = 16 * TINY.token_bytes("bf16")
    assert [row("request", shared_len=shared)["pool_bytes"] / page for shared in (0, 32)] == [6, 4]


def test_one_flipped_bit_after_a_hit_is_inexact_and_still_timed(plant):
    plant(plan_attention=after_attention(lambda out, batch, v: flip(out) if len(batch.new_lens) > 1 else out))
    found = row("prefill")
    assert (found["status"], found["mismatches"]) == ("inexact", 1) and found["median_us"] > 0
    assert found["reason"] == "request 1 first differs at [8, 3, 63]"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda out, batch, v: out * 1.05, "against fp64"),
        (lambda out, batch, v: out.zero_(), "against fp64"),
        (lambda out, batch, v: out.fill_(NAN), "not finite"),
        (lambda out, batch, v: (flip(v), out)[1], "changed its inputs"),
    ],
)
def test_equal_but_wrong_attention_is_wrong_and_not_timed(plant, change, reason):
    plant(plan_attention=after_attention(change))
    found = row("decode")
    assert found["status"] == "wrong" and reason in found["reason"] and "median_us" not in found


@pytest.mark.parametrize(
    "fault",
    [
        dict(store=lambda k, v, k_pages, *rest: GOOD.store(k, v, flip(k_pages), *rest)),
        dict(gather=lambda *args: tuple(map(flip, GOOD.gather(*args)))),
        dict(copy_pages=lambda *args: None),
    ],
)
def test_faulty_stores(plant, fault):
    plant(**fault)
    assert row("store")["status"] == "wrong"


def test_rope_that_restarts_at_the_hit(plant):
    plant(rope_store=lambda *args: GOOD.rope_store(*args[:5], args[5] - args[5].min(), *args[6:]))
    assert row("rope")["status"] == "wrong"


def test_a_matmul_that_follows_the_batch(plant):
    plant(linear=lambda x, *rest: flip(GOOD.linear(x, *rest)) if len(x) == 2 else GOOD.linear(x, *rest))
    assert row("request")["status"] == "inexact"


def test_a_cache_that_always_misses(monkeypatch):
    match = RadixIndex.match
    monkeypatch.setattr(RadixIndex, "match", lambda *args: match(*args)[:0])
    assert row("lookup", "radix")["status"] == row("request")["status"] == "wrong"


def test_a_hash_table_that_trusts_its_keys(monkeypatch):
    def trusting(self, scope, tokens):
        keys = self._walk(scope, tokens)[1] if scope in self.roots else []
        held = [key in self._buckets for key in keys] + [False]
        return torch.tensor([self._buckets[key][0].page for key in keys[: held.index(False)]], dtype=torch.int32)

    monkeypatch.setattr(BlockHashIndex, "match", trusting)
    assert row("lookup", "block-hash")["status"] == "wrong"


def test_a_larger_budget_hits_more_and_evicts_less():
    page = 16 * TINY.token_bytes("bf16")
    small, large = (row("request", budget_bytes=pages * page) for pages in (8, 1000))
    assert small["status"] == large["status"] == "exact"
    assert (
        small["hit_rate"] < large["hit_rate"] == pytest.approx(32 / 49) and small["evictions"] > large["evictions"] == 0
    )


def test_a_batch_fits_a_budget_that_holds_its_shared_prefix_once():
    assert row("request", batch=4, shared_len=32, budget_bytes=10 * 16 * TINY.token_bytes("bf16"))["status"] == "exact"


def test_more_than_the_machine_holds_is_a_row():
    assert row("decode", model=load_model("llama-3.1-8b"), batch=256, prefix_len=2**20 - 1)["status"] == "oom"


def test_controls_differ_and_fail_when_tokens_do_not_mix(plant):
    rows = controls.controls(TINY, "bf16", ["reference"], 0)
    assert [row["result"] for row in rows[:3]] == ["differs"] * 3
    assert [row["differing"] > 0 for row in rows[3:]] == [False, False, True, True, False]
    plant(plan_attention=after_attention(lambda out, batch, v: out.zero_()))
    assert controls.controls(TINY, "bf16", ["reference"], 0)[0]["result"] == "FAILED"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_differences_count_steps_and_say_where(dtype):
    expected, verdict = torch.ones(64, dtype=dtype, device=DEVICE), Verdict(1.0)
    got, step = expected.clone(), torch.finfo(dtype).eps
    got[0], got[1], got[62] = 1 + step, 1 + 5 * step, 1 - step  # steps are half as large below 1
    got[63], expected[63] = -0.0, 0.0
    verdict.equal("x", got, expected)
    verdict.equal("y", expected, expected)
    spread = {"ulps": [2, 1, 1], "where": [0.5, *[0] * 30, 0.5]}
    assert verdict.differences.columns() == {"max_ulps": 5, "differences": spread}
