"""Random cases: what they cover, and that each is checked like any other."""

from dataclasses import replace

import pytest
from helpers import DEVICE

from kvbench import BadInput
from kvbench.backends import backend
from kvbench.bench import sweep
from kvbench.bench.attention import Attention
from kvbench.bench.cases import Span
from kvbench.bench.expand import expand
from kvbench.bench.measure import measure
from kvbench.plugins import loader

SMALL = dict(batch=5, prefix=400, new=12, random=9)


def drawn(**flags):
    return list(expand(sweep.resolve(sweep.read_sweep("breadth"), sweep.read_table(flags), "cuda"), ["triton"]))


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_breadth_config_covers_what_it_should_and_fits_a_gpu(seed):
    cases = drawn(seed=seed)
    assert len(cases) == 60 and cases == drawn(seed=seed) != drawn(seed=seed + 1)
    assert {case.model.head_dim for case in cases} >= {64, 256} and {case.page_size for case in cases} >= {16, 256}
    assert {case.kv_dtype for case in cases} == {"bf16", "fp16", "fp8"}
    assert len({case.model.heads // case.model.kv_heads for case in cases}) > 12
    assert any(case.window and case.layer.variant.window == case.window for case in cases)
    assert any(case.new_len > 1 and min(span.new for span in case.spans) == 1 for case in cases)
    assert any(len({span.parent for span in case.spans if span.shared > 2048}) > 2 for case in cases)
    assert max(case.footprint("cuda") for case in cases) < 40 * 2**30 and not any(case.declined() for case in cases)


@pytest.mark.parametrize("number", range(9))
def test_drawn_cases_are_exact(short_segments, number):
    rows = measure(drawn(**SMALL)[number], ["reference", "triton"], 0, 0, lambda *progress: None)
    assert {row["status"] for row in rows.values()} == {"exact"}, rows


RAGGED = (Span(40, 3), Span(20, 1, 0, 17), Span(50, 2, 1, 20))


def ragged():
    case = next(case for case in drawn(**SMALL) if not case.window and case.kv_dtype != "fp8")
    return replace(case, op="prefill", batch=3, prefix_len=50, new_len=3, shared_len=20, page_size=16, drawn=RAGGED)


def test_work_is_counted_for_each_request_and_shared_pages_once():
    operation = Attention(ragged(), DEVICE, 0)
    table = operation.batch.page_table
    assert len(set(table[:, 0])) == 1 and len(set(table[operation.batch.in_use])) == ragged().batch_pages == 7
    assert operation._needs() == (41 + 42 + 43 + 21 + 51 + 52, 43 + 5 + 36)
    operation.variant = replace(operation.variant, window=10)
    assert operation._needs() == (60, 12 + 10 + 11)


def test_a_kernel_that_takes_every_request_for_the_longest_is_caught(monkeypatch):
    def plan(batch, *rest):
        return backend("reference").plan_attention(
            replace(batch, seq_lens=batch.seq_lens * 0 + batch.seq_lens.max()), *rest
        )

    monkeypatch.setattr(loader, "backend", lambda name: replace(backend("reference"), plan_attention=plan))
    assert measure(ragged(), ["reference"], 0, 0, lambda *progress: None)["reference"]["status"] == "wrong"


def test_only_attention_is_drawn():
    assert {case.op for case in drawn(op="decode")} == {"decode"}
    with pytest.raises(BadInput, match="prefill and decode"):
        drawn(op="store")
