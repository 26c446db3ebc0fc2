"""Windows, soft caps, sinks and fp8 pages, under the same contract as plain attention."""

import numpy as np
import pytest
import torch
from helpers import DEVICE, NAN, Text, assert_same, attend, cold, family, noise, random_spans

from kvbench.backends import backend
from kvbench.bench.checks import differing
from kvbench.model.rope import Rope
from kvbench.model.variant import Variant
from kvbench.reference.store import narrow
from kvbench.tensors import FP8, indices

SCALED = Variant(k_scale=0.5, v_scale=2.0)


def in_fp8(text):
    return Text(text.q, narrow(text.k, FP8, SCALED.k_scale), narrow(text.v, FP8, SCALED.v_scale))


@pytest.mark.parametrize(
    ("variant", "sinks", "dtype"),
    [
        (Variant(window=1), False, "bf16"),
        (Variant(window=128), True, "bf16"),
        (Variant(window=300, softcap=50.0), False, "fp32"),
        (Variant(window=600, scale=0.3), False, "fp16"),
        (Variant(softcap=1.5), True, "bf16"),
        (Variant(window=70, k_scale=0.5, v_scale=2.0), True, "bf16"),
        (SCALED, False, "fp16"),
    ],
)
def test_random_batches(impl, variant, sinks, dtype, short_segments):
    random, texts = np.random.default_rng(variant.window), family(700, heads=3, kv_heads=1, dtype=dtype)
    texts = list(map(in_fp8, texts)) if variant.k_scale != 1 else texts
    kind = dict(variant=variant, sinks=noise(9, dtype)(3, mean=4, std=3) if sinks else None)
    full, spans = {id(text): cold(impl, text, **kind) for text in texts}, random_spans(random, texts, 6)
    for group in (spans, [(texts[0], 10, 40)]):
        expected = torch.cat([full[id(text)][start:end] for text, start, end in group])
        for options in [{}] if impl == "reference" else [{}, {"split": True}]:
            assert_same(attend(impl, group, int(random.choice([5, 16, 256])), **kind, **options), expected)


@pytest.mark.parametrize(("window", "mean"), [(4, 7.5), (0, 4.5), (9, 5.0), (10, 4.5)])
def test_a_window_counts_the_token_itself(impl, window, mean):
    text = Text.random(10)
    text.q.zero_()
    text.v[:] = torch.arange(10)[:, None, None]
    assert attend(impl, [(text, 0, 10)], variant=Variant(window))[-1].unique().tolist() == [mean]


def test_what_lies_before_the_window_is_never_used(impl):
    text, variant = Text.random(170), Variant(window=8)
    full = cold(impl, text, variant=variant)
    text.k[:93] = text.v[:93] = NAN
    assert_same(attend(impl, [(text, 100, 170)], page=256, variant=variant), full[100:])


def test_a_sink_takes_weight_and_gives_no_value(impl):
    text = Text.random(3, heads=2, kv_heads=1)
    text.q.zero_()
    text.v[:] = 1
    sinks = torch.tensor([0.0, -1e4], device=DEVICE)
    assert attend(impl, [(text, 2, 3)], sinks=sinks)[0, :, 0].tolist() == [0.75, 1.0]


def test_fp8_hits_equal_a_cold_run_on_quantised_values(impl):
    text = in_fp8(Text.random(40))
    full = cold(impl, text, variant=SCALED)
    for cached in (0, 16, 32):
        assert_same(attend(impl, [(text, cached, 40)], variant=SCALED), full[cached:])


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_every_fp8_value_is_read_exactly(impl, dtype):
    text = in_fp8(Text.random(1, heads=4, kv_heads=4, dtype=dtype))
    text.q.zero_()
    text.v = torch.arange(256, device=DEVICE).byte().view(FP8).float().nan_to_num(0).to(FP8).view(1, 4, 64)
    assert_same(attend(impl, [(text, 0, 1)]), text.v.to(text.q.dtype) + 0.0)


def stored(impl, rows, scales):
    pool = torch.zeros(2, len(rows), 1, *rows.shape[1:], device=DEVICE).to(FP8)
    slots = torch.arange(len(rows), device=DEVICE)
    backend(impl).store(rows, rows, *pool, slots, scales)
    return torch.stack(backend(impl).gather(*pool, slots))


def test_fp8_saturates(impl):
    rows = torch.tensor([448, 500, -1000, float("inf"), NAN], device=DEVICE).bfloat16().view(1, 1, 5)
    values = stored(impl, rows, (1.0, 1.0))[0].float().flatten()
    assert values[:4].tolist() == [448, 448, -448, 448] and values[4].isnan()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_quantised_alike(dtype):
    rows = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype).view(512, 2, 64).nan_to_num(0)
    assert_same(stored("triton", rows, (1.0, 0.3)), stored("reference", rows, (1.0, 0.3)))


@pytest.mark.parametrize("rope", [Rope(80), Rope(32, interleaved=True)])
def test_rope_into_fp8_pages(impl, rope):
    (k, v), slots, table = (
        noise()(2, 9, 2, 80),
        indices(range(3, 12), DEVICE),
        torch.tensor(rope.table(12), device=DEVICE),
    )
    pool, ops = torch.zeros(2, 2, 16, 2, 80, device=DEVICE).to(FP8), backend(impl)
    ops.rope_store(k, v, *pool, slots, slots, table, rope.interleaved, SCALED.scales)
    ops.copy_pages(*pool, indices([0], DEVICE), indices([1], DEVICE))
    expected = in_fp8(Text(k, backend("reference").rotate(k, slots, table, rope.interleaved), v))
    assert_same(pool[:, 1, 3:12], torch.stack([expected.k, expected.v]))
    assert not differing(pool[:, 0], pool[:, 1]).any()
