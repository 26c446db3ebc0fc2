"""The Hopper kernel's logic gives the portable kernel's bits, on a CPU model of Gluon."""

import gluon_model
import numpy as np
import pytest
from helpers import NAN, Text, assert_same, attend, family, noise, random_spans

import kvbench.kernels
from kvbench.kernels import target
from kvbench.model.variant import Variant

pytestmark = pytest.mark.skipif(not target.INTERPRETED, reason="with a GPU, the real kernel is tested")


@pytest.fixture
def hopper(monkeypatch, short_segments):
    module = gluon_model.load(monkeypatch)
    monkeypatch.setattr(kvbench.kernels, "hopper", module, raising=False)
    monkeypatch.setattr(target, "chip", lambda device: target.Chip(90, 3, 232_448))
    return module


@pytest.mark.parametrize(
    ("dim", "page", "dtype", "heads", "split"),
    [(128, 64, "bf16", 8, None), (64, 16, "fp16", 6, True), (80, 48, "bf16", 2, False), (96, 256, "bf16", 14, True)],
)
def test_ragged_batches_over_stale_nan(hopper, dim, page, dtype, heads, split):
    texts = family(620, heads=heads, dim=dim, dtype=dtype)
    spans = [*random_spans(np.random.default_rng(dim), texts, 3), (texts[2], 230, 290), (texts[2], 511, 512)]
    assert_same(attend("triton", spans, page, split=split), attend("triton-portable", spans, page))


def test_stale_values_would_reach_the_output_if_they_were_not_cleared(hopper, monkeypatch):
    spans = [(Text.random(17), 0, 17)]
    assert_same(attend("triton", spans), attend("triton-portable", spans))
    monkeypatch.setattr(hopper, "_clear_stale", gluon_model.nothing)
    assert attend("triton", spans).isnan().all()


@pytest.mark.parametrize(
    ("variant", "split"), [(Variant(window=8), None), (Variant(300, softcap=2.0), False), (Variant(300), True)]
)
def test_variants_with_nan_before_the_window(hopper, variant, split):
    text, kind = Text.random(700), dict(variant=variant, sinks=noise(1)(4, mean=3))
    text.k[: 411 - variant.window] = text.v[: 411 - variant.window] = NAN
    spans = [(text, 410, 520), (text, 699, 700)]
    assert_same(attend("triton", spans, split=split, **kind), attend("triton-portable", spans, **kind))
