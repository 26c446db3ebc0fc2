import math

import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_accurate, assert_same, noise

import kvbench
from kvbench import Rope
from kvbench.backends import backend
from kvbench.bench import truth
from kvbench.bench.checks import differing

ROPES = [
    (64, Rope(64)),
    (80, Rope(80, interleaved=True)),
    (80, Rope(32)),
    (80, Rope(32, interleaved=True)),
    (96, Rope(96, kind="linear", factor=2)),
    (128, Rope(128, 5e5, "llama3", factor=8)),
    (256, Rope(256, kind="yarn", factor=4)),
]


@pytest.mark.parametrize(("dim", "rope"), ROPES)
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_stored_keys_equal_one_pass_from_zero_by_the_reference(impl, dim, rope, dtype):
    k, v = noise(dtype=dtype)(2, 100, 3, dim)
    expected = kvbench.rotate(k, range(100), rope, impl="reference")
    assert_accurate(expected, truth.rotate(k, torch.arange(100, device=DEVICE), rope))
    assert_same(kvbench.rotate(k, range(100), rope, impl=impl), expected)
    assert not differing(expected[..., rope.dim :], k[..., rope.dim :]).any()

    pool, slots = noise(1, dtype)(2, 8, 16, 3, dim), np.random.default_rng(0).permutation(128)[:100]
    slots[50] = -1
    wanted = pool.clone()
    kvbench.store(expected, v, *wanted, slots, impl="reference")
    for start, end in [(0, 1), (1, 37), (37, 100)]:
        kvbench.rope_store(k[start:end], v[start:end], *pool, slots[start:end], range(start, end), rope, impl=impl)
    assert_same(pool, wanted)


@pytest.mark.parametrize(("interleaved", "partner"), [(False, 40), (True, 1)])
def test_which_lanes_are_paired(impl, interleaved, partner):
    x = torch.zeros(1, 1, 80, device=DEVICE)
    x[..., 0] = 1
    out = kvbench.rotate(x, [1], Rope(80, interleaved=interleaved), impl=impl).flatten()
    assert out.nonzero().flatten().tolist() == [0, partner]
    assert out[[0, partner]].tolist() == [np.float32(math.cos(1)), np.float32(math.sin(1))]


def test_products_are_rounded_before_they_are_added(impl):
    a, c = 1 + 2**-12, 1 + 2**-11
    x, table = torch.tensor([[[a, c]], [[c, a]]], device=DEVICE), torch.tensor([[[a], [1]], [[1], [a]]], device=DEVICE)
    assert backend(impl).rotate(x, torch.arange(2, device=DEVICE), table, False)[:, 0, 0].tolist() == [0, 0]


def test_large_positions_stay_distinct_and_accurate_under_autocast(impl):
    positions = torch.tensor([256, 257, 8191, 8192, 8193, 131_071], device=DEVICE)
    x = noise(dtype="fp32")(1, 1, 64).repeat(6, 1, 1)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = kvbench.rotate(x, positions, Rope(64), impl=impl)
    assert len(out.unique(dim=0)) == 6
    assert_accurate(out, truth.rotate(x, positions, Rope(64)))


def test_rotating_twice_is_not_rotating_once(impl):
    k, rope = noise()(64, 8, 64), Rope(64)
    twice = kvbench.rotate(kvbench.rotate(k, range(64), rope, impl=impl), [100] * 64, rope, impl=impl)
    assert 0.2 < differing(twice, kvbench.rotate(k, range(100, 164), rope, impl=impl)).float().mean() < 0.4


def test_a_longer_table_starts_with_the_shorter_one():
    for _, rope in ROPES:
        assert rope.table(5000)[:61].tobytes() == rope.table(61).tobytes()


def test_linear_scaling_stretches_positions():
    assert Rope(64, kind="linear", factor=2).table(11)[10].tobytes() == Rope(64).table(6)[5].tobytes()


def test_llama3_keeps_short_waves_and_slows_long_ones():
    plain, scaled = Rope(128, 5e5).frequencies(), Rope(128, 5e5, "llama3", factor=8).frequencies()
    waves = 2 * math.pi / plain
    assert (scaled == plain)[waves < 2048].all() and (scaled == plain / 8)[waves > 8192].all()
    blend = (8192 / waves[30] - 1) / 3
    assert 0 < blend < 1 and scaled[30] == pytest.approx(plain[30] * (blend + (1 - blend) / 8), rel=1e-12)


def test_yarn_ramps_between_its_two_pairs_and_scales_once():
    rope = Rope(64, kind="yarn", factor=4, original_max_position_embeddings=4096)
    ratio = rope.frequencies() / Rope(64).frequencies()
    # 4,096 positions make 32 turns at pair 10.5 and one turn at pair 22.5.
    assert ratio[[0, 10, 11, 22, 23, 31]] == pytest.approx([1, 1, 1 - 0.75 / 13, 0.25 + 0.75 / 13, 0.25, 0.25])
    assert rope.table(1)[0, 0, 0] == np.float32(1 + 0.1 * math.log(4))
    k = noise()(4, 1, 64)
    assert_same(kvbench.rotate(k, [0] * 4, Rope(64, kind="yarn", factor=4, attention_factor=1.0)), k)
