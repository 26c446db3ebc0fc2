"""The planner covers each row's keys exactly once, and finds what is shared."""

from collections import Counter

import numpy as np
import pytest

from kvbench.cache.batch import Batch
from kvbench.kernels.plan import plan_work


def decodes(count, length, shared, page=64):
    pages = -(-length // page)
    table = np.arange(count * pages, dtype=np.int32).reshape(count, pages)
    table[:, : shared // page] = table[0, : shared // page]
    return Batch(table, np.ones(count, np.int32), np.full(count, length, np.int32), page)


def plan(batch):
    return plan_work(batch, group=4, tile_rows=128, segment=2048, lanes=132 / 8)


@pytest.mark.parametrize("seed", range(60))
def test_every_row_meets_each_of_its_keys_once_in_its_own_pages(seed):
    random = np.random.default_rng(seed)
    count, page, group, segment = random.integers(1, 12), int(random.choice([1, 3, 8, 40])), random.integers(1, 6), 16
    lens = random.integers(0, 100, count)
    new = np.minimum(lens, random.choice([0, 1, 1, 2, 30, 100], count))
    table = random.integers(1000, size=(count, -(-100 // page)), dtype=np.int32)
    for i in range(1, count):
        copied = random.integers(table.shape[1] + 1)
        table[i, :copied] = table[random.integers(i), :copied]
    batch = Batch(table, new, lens, page)
    window = int(random.integers(1, 60)) * (seed % 2)
    work = plan_work(batch, group, 16, segment, random.choice([1, 50]), window, split=[None, None, True][seed % 3])
    reach = window or 100

    request, positions = batch.queries()
    met, states = Counter(), set()
    for partial, items in enumerate([work.whole, work.partial]):
        for first_row, end_row, table_row, first, end, lowest, live, _ in items:
            assert 0 < end_row - first_row <= 16 and first < end <= live == lens[table_row]
            for row in range(first_row, end_row):
                token, position, state, _ = work.queries[row // group]
                keys = np.arange(max(first, position - reach + 1), min(end, position + 1))
                assert position == positions[token] and min(lowest, end - 1) <= position
                assert (row // group < work.split_tokens) == partial
                assert (batch.slots(table_row, keys) == batch.slots(request[token], keys)).all()
                met.update((token, row % group, key) for key in keys)
                if partial:
                    slot = state + first // segment, row % group
                    assert slot not in states and 0 <= slot[0] < work.states
                    states.add(slot)
    assert met == Counter(
        (t, g, key) for t, p in enumerate(positions) for g in range(group) for key in range(p + 1)[-reach:]
    )


def test_a_shared_prefix_is_read_once_for_each_tile_of_rows():
    work = plan(decodes(64, 16512, shared=16384))
    keys = work.partial[:, 4] - work.partial[:, 3]
    assert Counter(keys.tolist()) == {2048: 8 * 2, 128: 64} and not len(work.whole)


def test_sharing_is_found_between_requests_that_are_not_neighbours():
    batch = decodes(40, 5000, shared=0)
    batch.page_table[::2, :70], batch.page_table[1::2, :40] = batch.page_table[0, :70], batch.page_table[1, :40]
    work = plan(batch)
    assert sorted(work.partial[work.partial[:, 1] - work.partial[:, 0] == 80, 3]) == [0, 0, 2048]


def test_work_follows_the_window_and_not_the_context():
    for length in (8192, 32768):
        work = plan_work(decodes(4, length, 0), 4, 128, 2048, 132 / 8, window=4096)
        assert (work.partial[:, 4] - work.partial[:, 3]).sum() == 4 * 4096 and work.states == 4 * 2


def test_only_what_would_leave_the_chip_idle_is_split():
    assert len(plan(decodes(1, 32768, 0)).partial) == 16
    assert len(plan(decodes(64, 4096, 0)).partial) == 0
    assert plan(Batch.of([range(2048)], [2**17], [2**17], 64)).states == 0
