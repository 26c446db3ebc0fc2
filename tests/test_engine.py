"""The contract for whole requests: logits, keys and values against one cold pass."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import DEVICE, NAN, assert_same, served_exactly

import kvbench
from kvbench.backends import backend
from kvbench.bench import truth
from kvbench.bench.checks import ERROR_LIMITS, relative_error
from kvbench.model import graphs
from kvbench.model.built_in import BUILT_IN
from kvbench.model.config import from_config, load_model
from kvbench.model.decoder import Decoder
from kvbench.model.engine import Engine
from kvbench.model.weights import load_weights

TINY = load_model("tiny")
X, Y = np.random.default_rng(0).integers(TINY.vocab, size=(2, 300))


def decoder(impl, spec=TINY, dtype="bf16", seed=0):
    return Decoder(load_weights(spec, dtype, DEVICE, seed), backend(impl))


def engine(impl, pages=64, page=16, chunk=8192, **model):
    made = Engine(decoder(impl, **model), pages, page, chunk)
    made.cache.fill_(NAN)
    return made


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_cold_warm_warm_and_fp64(impl, dtype):
    served = engine(impl, dtype=dtype)
    replies = [served_exactly(served, [X[:200]], 2) for _ in range(3)]
    assert [reply.hits for reply in replies] == [[0], [192], [192]]
    expected = truth.logits(served.decoder.weights, torch.tensor(X[:200], device=DEVICE), 1, 200)
    assert relative_error(replies[2].logits[0, :1], expected) < 2 * ERROR_LIMITS[dtype]


@pytest.mark.parametrize("seed", range(4))
def test_random_chunks_batches_and_pages_under_eviction(impl, seed, short_segments):
    random, page = np.random.default_rng(seed), [1, 7, 16, 48][seed]
    served, hits = engine(impl, 3 * -(-303 // page) // 2 + 3, page, chunk=int(random.integers(60, 200))), 0
    for _ in range(3):
        cuts = random.integers(1, [300, 80, 60])
        prompts = [np.append(X[: cut - 1], random.integers(TINY.vocab)) for cut in cuts]
        hits += sum(served_exactly(served, prompts, 2).hits)
        served.generate([random.integers(TINY.vocab, size=300)])
    assert hits and served.pool.evictions


@pytest.mark.parametrize("length", [1, 16, 32, 33])
def test_a_repeated_prompt_leaves_shared_pages_alone(impl, length):
    served = engine(impl)
    served_exactly(served, [X[:length]])
    cached = list(served.pool.idle)
    before = served.cache[:, :, cached].clone()
    assert served_exactly(served, [X[:length]], 2).hits == [(length - 1) // 16 * 16]
    assert torch.equal(served.cache[:, :, cached], before)


def test_prompts_that_share_a_prefix_within_one_batch(impl):
    served = engine(impl, chunk=16)
    assert served_exactly(served, [X[:40], np.append(X[:32], Y[:5])], 2).hits == [0, 0]
    assert len(served.pool.idle) == 2


def test_a_reply_is_cached_for_the_next_turn(impl):
    served = engine(impl, page=4)
    reply = served.generate([X[:6]], 7)
    assert served_exactly(served, [np.concatenate([X[:6], reply.tokens[0], Y[:3]])]).hits == [12]


def test_an_aborted_request_leaves_only_what_it_wrote(impl, monkeypatch):
    served = engine(impl, chunk=16)
    steps = [served.decoder.forward]
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(served.decoder, "forward", lambda *args: steps.pop()(*args))
        served.generate([X[:50]])
    assert served_exactly(served, [X[:50]]).hits == [16]


def test_an_evicted_prefix_is_recomputed(impl):
    served = engine(impl, pages=3)
    assert [served_exactly(served, [text[:33]]).hits for text in (X, Y, X)] == [[0]] * 3


@pytest.mark.parametrize(
    "other", [dict(seed=1), dict(dtype="fp16"), dict(spec=from_config(BUILT_IN["tiny"] | {"rope_theta": 5e5}, "tiny"))]
)
def test_no_hit_crosses_weights_or_tenants(other):
    served, stranger = engine("reference"), engine("reference", **other)
    stranger.pool = served.pool
    served.generate([X[:33]])
    assert stranger.generate([X[:33]]).hits == served.generate([X[:33]], tenant="other").hits == [0]
    assert served.generate([X[:33]]).hits == [32]


def test_the_rope_table_grows(impl):
    served = engine(impl, page=4)
    served.generate([X[:60]])
    assert_same(served.generate([X[:68]]).logits[0], decoder(impl).cold(X[:68], np.array([67]))[0])


def test_bad_requests_are_refused_and_hold_nothing():
    served = kvbench.engine("tiny", 3 * 16 * TINY.token_bytes("bf16"), impl="reference")
    for prompts, steps, error, message in [
        ([[1, 512]], 1, kvbench.BadInput, "token 512"),
        ([[-1]], 1, kvbench.BadInput, "token -1"),
        ([[]], 1, kvbench.BadInput, "at least one token"),
        ([[1]], 0, kvbench.BadInput, "0 steps"),
        ([X[:48]], 2, kvbench.DoesNotFit, "needs 4 more pages"),
    ]:
        with pytest.raises(error, match=message):
            served.generate(prompts, steps)
    assert len(served.pool.free) == 3


def test_graph_replays_equal_cold_passes(monkeypatch, short_segments):
    """Without a GPU, a replay runs the captured closure again on the tensors that it captured."""
    served, replays = engine("triton", page=64), []
    if not served.graphs:

        def capture(run, sibling):
            output = run()
            return SimpleNamespace(replay=lambda: replays.append(output.copy_(run()))), output

        monkeypatch.setattr(graphs, "capture", capture)
        served.graphs = graphs.Graphs()
    for text in (X, Y, X[::-1], X):
        served_exactly(served, [text[:254], text[100:103]], 5)
    assert served.cache.is_cuda or len(replays) > 10
