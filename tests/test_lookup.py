import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import DEVICE

from kvbench import BadInput, BlockHashIndex, DeviceIndex, RadixIndex, Scope
from kvbench.reference.lookup import scan

HOME = Scope("model")
A, B, C, D = (list(range(start, start + 16)) for start in (0, 16, 32, 48))
KINDS = ["radix", "block-hash", "block-hash, colliding", "triton", "triton, colliding"]


def make(kind, page=16):
    return RadixIndex(page) if kind == "radix" else BlockHashIndex(page, 1 if "colliding" in kind else -1)


def match(kind, index, prompts):
    if not kind.startswith("triton"):
        return [index.match(*prompt).tolist() for prompt in prompts]
    rows = DeviceIndex(index, DEVICE).match(*zip(*prompts, strict=True)).tolist()
    assert all(row == sorted(row, key=lambda page: page < 0) for row in rows)
    return [[page for page in row if page >= 0] for row in rows]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("page", [1, 3, 16])
def test_random_inserts_and_removals_agree_with_a_scan(kind, page):
    random, index, cached = np.random.default_rng(page), make(kind, page), []
    scopes, blocks = [HOME, Scope("model", "tenant"), Scope("other")], random.permutation(99)[: 2 * page].reshape(2, -1)

    def prompt():
        """Two kinds of page only, so that equal pages follow unequal ones."""
        tokens = blocks[random.integers(2, size=random.integers(8))].ravel()
        return scopes[random.integers(3)], np.append(tokens, blocks[0, : random.integers(page)])

    for step in range(120):
        scope, tokens = prompt()
        pages = index.insert(scope, tokens, range(8 * step, 8 * step + 8))
        cached.append((scope, torch.from_numpy(tokens[: len(pages) * page]), torch.from_numpy(pages)))
        if step % 2 and len(pages) and not any(pages[-1] in other[:-1] for *_, other in cached):
            index.remove(pages[-1])
            cached = [(s, t[:-page], p[:-1]) if pages[-1] in p else (s, t, p) for s, t, p in cached]
        if step % 30 == 29:
            prompts = [prompt() for _ in range(12)]
            expected = [scan(cached, scope, torch.from_numpy(tokens), page).tolist() for scope, tokens in prompts]
            assert any(expected) and match(kind, index, prompts) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_no_hit_skips_a_gap_or_crosses_a_scope(kind):
    index = make(kind)
    assert match(kind, index, [(HOME, A), (HOME, [])]) == [[], []]
    index.insert(HOME, A + B, [0, 1])
    index.insert(HOME, C + D, [2, 3])
    index.insert(Scope("a", "bc"), A, [4])
    others = [Scope("model", "tenant"), Scope("other"), Scope("ab", "c")]
    prompts = [(HOME, A + D), (HOME, A + B + C), (HOME, B), (HOME, A + B[:15]), *((scope, A + B) for scope in others)]
    assert match(kind, index, prompts) == [[0], [0, 1], [], [0], [], [], []]


@pytest.mark.parametrize("kind", ["radix", "block-hash", "triton"])
def test_a_long_prompt_stops_at_its_one_changed_token(kind):
    index, tokens = make(kind), np.random.default_rng(0).integers(2**31 - 1, size=6000)
    index.insert(HOME, tokens, range(375))
    depths = [0, 15, 16, 2047, 2048, 4100, 5999, 6000]
    prompts = [(HOME, np.where(np.arange(6000) == depth, 7, tokens)) for depth in depths]
    assert match(kind, index, prompts) == [list(range(depth // 16)) for depth in depths]


@pytest.mark.parametrize("kind", ["radix", "block-hash"])
def test_misuse_is_refused_and_changes_nothing(kind):
    index = make(kind)
    index.insert(HOME, A + B, [0, 1])
    for call, message in [
        (lambda: index.remove(0), "not the last page"),
        (lambda: index.remove(9), "not the last page"),
        (lambda: index.insert(HOME, A + C + D, [0, 2, 1]), "page 1 already holds"),
        (lambda: index.insert(HOME, C + D, [2]), "2 pages but 1"),
        (lambda: index.match(HOME, [2**32, *A[1:]]), "beyond 32 bits"),
        (lambda: index.match(HOME, [0.5] * 16), "needs integers"),
    ]:
        with pytest.raises(BadInput, match=message):
            call()
    assert match(kind, index, [(HOME, A + B), (HOME, A + C), (HOME, C)]) == [[0, 1], [0], []]


def test_a_key_is_the_same_in_every_process_and_needs_no_torch():
    script = """if True:
        import sys, numpy as np, kvbench
        for tokens in list(range(16)), np.arange(16, dtype=np.int32), np.arange(16, dtype=np.int64):
            index = kvbench.BlockHashIndex(16)
            index.insert(kvbench.Scope("model", "tenant"), tokens, [0])
            print(index.entries[0].key)
        assert "torch" not in sys.modules
    """
    keys = []
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(Path(__file__).parents[1])}
        keys += subprocess.check_output([sys.executable, "-c", script], env=environment).split()
    assert len(keys) == 6 and len(set(keys)) == 1
