import copy

import numpy as np
import pytest

from kvbench import BlockHashIndex, DoesNotFit, RadixIndex, Scope
from kvbench.cache.pool import PagePool

HOME = Scope("model")
X, Y, Z = (np.arange(start, start + 100) for start in (0, 100, 200))


@pytest.fixture(params=[RadixIndex, BlockHashIndex])
def index(request):
    return request.param


def serve(pool, tokens):
    (lease,) = pool.admit([HOME], [tokens])
    pool.publish(lease, tokens)
    pool.release(lease)
    return lease.hit


def assert_pages_add_up(pool, leases):
    held = [page for lease in leases for page in lease.pages]
    assert pool.holders == {page: held.count(page) for page in held}
    assert sorted([*pool.free, *pool.idle, *pool.holders]) == list(range(pool.size))


@pytest.mark.parametrize(("length", "hit"), [(1, 0), (16, 0), (32, 16), (33, 32)])
def test_the_last_token_is_always_recomputed(index, length, hit):
    pool = PagePool(8, index(16))
    assert [serve(pool, X[:length]) for _ in range(3)] == [0, hit, hit]


def test_idle_pages_that_hit_are_not_also_spare(index):
    pool = PagePool(4, index(16))
    serve(pool, X[:48])
    before = copy.deepcopy((pool.free, list(pool.idle), pool.holders, pool.evictions))
    for prompts in ([X[:80]], [X[:49], Y[:1]]):
        with pytest.raises(DoesNotFit, match="needs 2 more pages; 1 of"):
            pool.admit([HOME] * len(prompts), prompts)
        assert (pool.free, list(pool.idle), pool.holders, pool.evictions) == before
    assert serve(pool, X[:64]) == 48


def test_an_evicted_page_no_longer_hits(index):
    pool = PagePool(3, index(16))
    assert [serve(pool, text[:33]) for text in (X, Y, X)] == [0, 0, 0]


def test_eviction_takes_the_least_recent_prefix_from_its_end(index):
    pool = PagePool(5, index(16))
    for text in (X[:33], Y[:33], X[:33], Z[:17]):
        serve(pool, text)
    assert pool.evictions == 1
    assert [len(pool.index.match(HOME, text)) for text in (X, Y, Z)] == [2, 1, 1]


def test_pages_hit_only_once_they_are_written(index):
    pool = PagePool(9, index(16))
    first, second = pool.admit([HOME] * 2, [X[:40], X[:40]])
    assert (first.hit, second.hit) == (0, 0)
    pool.publish(first, X[:20])
    pool.release(first)
    pool.release(second)
    assert serve(pool, X[:40]) == 16


@pytest.mark.parametrize("order", [1, -1])
def test_two_writers_of_one_prefix_end_on_one_copy(index, order):
    pool = PagePool(6, index(16))
    leases = pool.admit([HOME] * 2, [X[:33], X[:33]])
    for step in (lambda lease: pool.publish(lease, X[:33]), pool.release):
        for lease in leases[::order]:
            step(lease)
            assert_pages_add_up(pool, leases)
    assert len(pool.idle) == 2 and serve(pool, X[:33]) == 32


@pytest.mark.parametrize("seed", range(10))
def test_random_traffic_keeps_the_books_and_never_serves_other_tokens(index, seed):
    random, pool, live, written, hits = np.random.default_rng(seed), PagePool(14, index(2)), {}, {}, 0
    for _ in range(600):
        action = random.choice(["admit", "write", "write", "release"]) if live else "admit"
        if action == "admit":
            tokens, scope = random.integers(2, size=random.integers(1, 11)), Scope("model", random.choice(["a", "b"]))
            try:
                (lease,) = pool.admit([scope], [tokens])
            except DoesNotFit:
                assert live
                continue
            live[lease], hits = [tokens, lease.hit], hits + lease.hit
            for page in lease.pages[lease.hit // 2 :]:
                written[page] = None
        else:
            lease = list(live)[random.integers(len(live))]
            tokens, done = live[lease]
            if action == "release":
                pool.release(lease)
                del live[lease]
            else:
                live[lease][1] = end = random.integers(done, len(tokens) + 1)
                for i in range(done // 2, end // 2):
                    assert pool.holders[lease.pages[i]] == 1
                    written[lease.pages[i]] = lease.scope, tokens[: 2 * i + 2].tolist()
                pool.publish(lease, tokens[:end])
        assert_pages_add_up(pool, live)
        for lease, (tokens, done) in live.items():
            for i in range(done // 2):
                assert written[lease.pages[i]] == (lease.scope, tokens[: 2 * i + 2].tolist())
    assert hits and pool.evictions
