import numpy as np
import pytest
import torch
from helpers import DEVICE, assert_same, noise

import kvbench
from kvbench.bench.checks import differing


@pytest.mark.parametrize(
    ("dtype", "page", "heads", "dim"), [("bf16", 16, 8, 128), ("fp16", 1, 1, 80), ("fp32", 48, 28, 96)]
)
def test_store_gather_and_copy_move_bytes_and_touch_nothing_else(impl, dtype, page, heads, dim):
    draw = noise(dtype=dtype)
    pool, rows = draw(2, 40, page, heads, dim), draw(2, 33, heads, dim)
    slots, expected = np.random.default_rng(0).permutation(40 * page)[:33], pool.clone()
    for row, slot in enumerate(slots):
        expected[:, slot // page, slot % page] = rows[:, row]
    kvbench.store(*rows, *pool, slots, impl=impl)
    assert_same(pool, expected)
    assert_same(torch.stack(kvbench.gather(*pool, slots, impl=impl)), rows)
    kvbench.copy_pages(*pool, [3, 3, 39], [0, 7, 1], impl=impl)
    expected[:, [0, 7, 1]] = expected[:, [3, 3, 39]]
    assert_same(pool, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_bit_pattern_survives(impl, dtype):
    rows = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype).view(2, 512, 1, 64)
    pool = rows.new_zeros(2, 32, 16, 1, 64)
    kvbench.store(*rows, *pool, range(512), impl=impl)
    assert not differing(torch.stack(kvbench.gather(*pool, range(512), impl=impl)), rows).any()


def test_padding_is_skipped_and_reads_as_zeros(impl):
    pool, rows = noise()(2, 2, 16, 2, 64), noise(1)(2, 3, 2, 64)
    before = pool.clone()
    kvbench.store(*rows, *pool, [0, -1, 5], impl=impl)
    assert differing(pool, before).flatten(1, 2).any(0).flatten(1).any(1).nonzero().flatten().tolist() == [0, 5]
    rows[:, 1] = 0
    assert_same(torch.stack(kvbench.gather(*pool, [0, -1, 5], impl=impl)), rows)


def test_rows_may_be_slices_of_a_wider_tensor_or_transposed(impl):
    k, v = noise()(5, 6, 64)[:, 2:4], noise(1)(64, 2, 5).permute(2, 1, 0)
    pool = k.new_zeros(2, 1, 16, 2, 64)
    kvbench.store(k, v, *pool, range(5), impl=impl)
    assert_same(pool[:, 0, :5], torch.stack([k, v]))


def test_nothing_to_do(impl):
    pool = noise()(2, 1, 16, 2, 64)
    before = pool.clone()
    k, v = kvbench.gather(*pool, [], impl=impl)
    kvbench.store(k, v, *pool, [], impl=impl)
    kvbench.rope_store(k, v, *pool, [], [], kvbench.Rope(64), impl=impl)
    kvbench.copy_pages(*pool, [], [], impl=impl)
    assert k.shape == (0, 2, 64)
    assert_same(pool, before)
