"""What the timer does, not how fast anything is."""

import itertools
import statistics

import pytest
import torch
from helpers import DEVICE

from kvbench import load_model
from kvbench.bench import timer
from kvbench.bench.cases import Case
from kvbench.bench.request import Request
from kvbench.gate import timing
from kvbench.model.decoder import Decoder
from kvbench.plugins.loader import load


def test_samples_are_interleaved_and_the_first_is_dropped():
    clock = itertools.count()
    samples = timer.sample({name: timer.warm_up(lambda: {"us": next(clock)}) for name in "ab"}, seed=0)
    a, b = samples["a"]["us"], samples["b"]["us"]
    assert sorted(a + b) == list(range(2, 2 + len(a) + len(b)))
    assert min(a) < max(b) and min(b) < max(a)


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(("work", "verdict"), [(1.0, "pass"), (1.2, "regression")])
def test_a_card_that_heats_up_slows_both_sides_alike(order, work, verdict):
    """The made-up card is 10% slower at the end than at the start."""
    clock = itertools.count()
    probes = {name: [lambda w=w: {"us": w * (1 + next(clock) / 2400)}] * 120 for name, w in dict(a=1.0, b=work).items()}
    samples = timer.sample({name: probes[name] for name in order}, seed=0)
    assert (
        timing.verdict(timing.change(samples["a"]["us"], samples["b"]["us"]), timing.PAIRED_DRIFT, 0.05, 1)[0]
        == verdict
    )


@pytest.mark.parametrize("budget_pages", [0, 8])
def test_every_repeat_of_a_request_computes_the_same_tokens(monkeypatch, budget_pages):
    tiny, computed, forward = load_model("tiny"), [], Decoder.forward
    case = Case("request", tiny, "bf16", 2, 40, 9, 0, 16, budget_pages * 16 * tiny.token_bytes("bf16"), "bf16")
    probes = Request(case, DEVICE, 0).check(load("reference")).probes()
    monkeypatch.setattr(
        Decoder, "forward", lambda self, ids, *rest: computed.append(ids.tolist()) or forward(self, ids, *rest)
    )
    for probe in probes:
        probe()
        once = computed[:]
        probe()
        assert computed == once + once
        computed.clear()
    assert len(once[0]) == 2 * 49  # the cold one finds nothing cached


@pytest.mark.gpu
@pytest.mark.parametrize("graph", [True, False])
def test_work_is_inside_the_measurement_on_any_stream(graph):
    """No card moves 20 TB/s. A timer on the wrong stream would say that this one does."""
    source, copy = torch.ones(2, 1 << 28, device=DEVICE)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            probe = timer.device_probe("us", lambda: copy.copy_(source), DEVICE, graph)
            assert 2 * source.nbytes / statistics.median(probe()["us"] for _ in range(5)) < 20e6
