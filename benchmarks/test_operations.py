"""kvbench checks and times a case, and pytest-benchmark records those samples: on a GPU, the GPU's time."""

import pytest

from kvbench.bench.cases import OURS
from kvbench.bench.measure import measure
from kvbench.plugins.loader import load
from kvbench.report import words

seconds = [0.0]


def clock():
    """Moves only by what kvbench's own timer measured."""
    return seconds[0]


@pytest.mark.benchmark(timer=clock)
def test_operation(benchmark, case, impl, settings):
    found = load(impl)
    if case.refusal() or case.op not in found.ops:
        pytest.skip(case.refusal() or f"{impl} has no {case.op}")
    if found.is_triton and found.backend(None).interpreted:
        pytest.skip("Triton's interpreter is not timed")
    row = measure(case, [impl], *settings, lambda *progress: None)[impl]
    if row["status"] in ("skipped", "oom"):
        pytest.skip(row["reason"])
    assert row["status"] == "exact" or (row["status"] == "inexact" and impl not in OURS), row["reason"]

    samples = row.pop("timings")["median_us"]

    def next_sample():
        seconds[0] += samples.pop() / 1e6

    benchmark.group, seconds[0] = words.describe(case.columns(), words.CASE), 0.0
    benchmark.extra_info.update(row)
    benchmark.pedantic(next_sample, rounds=len(samples))
