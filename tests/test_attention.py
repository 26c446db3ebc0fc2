"""The contract for attention: a row's bits depend on its own sequence and on nothing else."""

import numpy as np
import pytest
import torch
from helpers import DEVICE, NAN, Text, assert_accurate, assert_same, attend, cold, family, paged, random_spans
from torch.utils._python_dispatch import TorchDispatchMode

from kvbench.backends import backend
from kvbench.bench import truth
from kvbench.cache.batch import Batch
from kvbench.kernels.arithmetic import SEGMENT


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_hit_at_any_cut_equals_cold(impl, dtype):
    text = Text.random(200, dtype=dtype)
    full = cold(impl, text)
    for cached in (0, 1, 16, 48, 63, 64, 65, 127, 128, 129, 199, 199):
        assert_same(attend(impl, [(text, cached, 200)]), full[cached:])


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_chunks_equal_one_pass(impl, chunk):
    text = Text.random(135, heads=2, kv_heads=1)
    chunks = [attend(impl, [(text, at, min(at + chunk, 135))]) for at in range(0, 135, chunk)]
    assert_same(torch.cat(chunks), cold(impl, text))


def test_cuts_around_a_real_segment_edge(impl):
    text = Text.random(SEGMENT + 70, heads=2, kv_heads=1)
    full = cold(impl, text)
    for start, end in [(-2, -1), (-1, 0), (0, 1), (1, 2), (-7, 7), (-64, 0), (0, 64), (-1, 70), (69, 70)]:
        assert_same(attend(impl, [(text, SEGMENT + start, SEGMENT + end)]), full[SEGMENT + start : SEGMENT + end])


@pytest.mark.parametrize("seed", range(8))
def test_random_batches_over_a_tree_of_prefixes(impl, seed, short_segments):
    random = np.random.default_rng(seed)
    heads, kv_heads = [(4, 2), (3, 1), (7, 1), (2, 2)][seed % 4]
    texts = family(700, heads=heads, kv_heads=kv_heads, dtype=["bf16", "fp16"][seed % 2])
    full = {id(text): cold(impl, text) for text in texts}
    spans = random_spans(random, texts, 7)
    expected = torch.cat([full[id(text)][start:end] for text, start, end in spans])
    for options in [{}] if impl == "reference" else [{}, {"split": True}, {"split": False}]:
        page = int(random.choice([1, 5, 16, 48, 64, 256]))
        assert_same(attend(impl, spans, page, seed=seed, **options), expected)


@pytest.mark.parametrize("stale", [NAN, float("inf"), 1e4])
def test_stale_slots_change_nothing(impl, stale):
    text = Text.random(31)
    spans = [(text, 0, 1), (text, 0, 17), (text, 30, 31)]
    assert_same(attend(impl, spans, stale=stale), attend(impl, spans, stale=0.0))


def test_the_sign_of_a_zero_does_not_depend_on_masked_keys(impl, short_segments):
    text = Text.random(300)
    text.v[:140] = -0.0
    full = attend(impl, [(text, 0, 300)])
    for end in (1, 128, 140):
        assert_same(attend(impl, [(text, end - 1, end)]), full[end - 1 : end])


def test_large_scores_in_a_late_segment(impl, short_segments):
    text = Text.random(600)
    text.k[520:] *= 30
    assert_same(attend(impl, [(text, 599, 600)]), cold(impl, text)[599:])


def test_the_mask_is_aligned_at_the_end(impl):
    text = Text.random(5)
    text.q.zero_()
    text.v[:] = torch.arange(5)[:, None, None]
    assert attend(impl, [(text, 3, 5)]).flatten(1).unique(dim=1).tolist() == [[1.5], [2.0]]


@pytest.mark.parametrize("dim", [64, 80, 96, 128, 192, 256])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_head_dims(impl, dim, dtype, short_segments):
    text = Text.random(270, heads=2, dim=dim, dtype=dtype)
    assert_same(attend(impl, [(text, 265, 270)]), cold(impl, text)[265:])


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (40, 8), (28, 4), (48, 1), (1, 1), (160, 1)])
def test_each_query_head_reads_its_own_group(impl, heads, kv_heads):
    text = Text.random(20, heads, kv_heads)
    text.v[:] = torch.arange(kv_heads)[:, None]
    out = attend(impl, [(text, 0, 20), (text, 19, 20)])
    assert (out.float().round().cpu() == (torch.arange(heads) // (heads // kv_heads))[:, None]).all()


@pytest.mark.parametrize("length", [100, 6144])
def test_page_size_changes_nothing(impl, length):
    text = Text.random(length, heads=2, kv_heads=1)
    first, *others = (attend(impl, [(text, length - 3, length)], page, seed=page) for page in (1, 16, 48, 256))
    assert_accurate(
        first, truth.attention(text.q[-3:], torch.arange(length - 3, length, device=DEVICE), text.k, text.v)
    )
    for other in others:
        assert_same(other, first)


def test_everything_is_one(impl):
    text = Text.random(1, heads=1, kv_heads=1)
    assert_same(attend(impl, [(text, 0, 1)], page=1), text.v)


def test_offsets_beyond_32_bits(impl):
    """The pool is 4 GiB of address space, of which three pages are touched. Keys serve as values too."""
    text, far = Text.random(48, heads=8, kv_heads=8, dim=128), [131_071, 131_072, 131_079]
    text.v = text.k
    ops, pool = backend(impl), text.k.new_empty(131_080, 16, 8, 128)
    batch = Batch.of([far], [48], [48], 16)
    slots = torch.from_numpy(batch.slots(0, np.arange(48))).to(DEVICE)
    ops.store(text.k, text.k, pool, pool, slots)
    assert_same(pool[far].flatten(0, 1), text.k)
    assert_same(ops.gather(pool, pool, slots)[0], text.k)
    assert_same(ops.plan_attention(batch, 8, pool)(text.q, pool, pool), cold(impl, text))


def test_inputs_are_left_as_they_were(impl):
    q, k, v, batch = paged([(Text.random(40), 10, 40)], stale=1.0)
    before = [x.clone() for x in (q, k, v)]
    backend(impl).plan_attention(batch, 4, k)(q, k, v)
    for now, then in zip((q, k, v), before, strict=True):
        assert_same(now, then)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, out.numel() if isinstance(out, torch.Tensor) else 0)
        return out


@pytest.mark.parametrize("run", [lambda text: attend("reference", [(text, 0, len(text.q))]), Text.truth])
def test_no_score_matrix_is_made(run):
    sizes = []
    for length in (512, 2048):
        text = Text.random(length)
        with LargestTensor() as seen:
            run(text)
        sizes.append(seen.elements)
    assert sizes[1] <= 4.1 * sizes[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "page", "dtype"), [(128, 64, "bf16"), (64, 16, "fp16"), (96, 48, "bf16"), (256, 256, "bf16")]
)
def test_long_batches_on_the_best_kernel_equal_the_portable_one(dim, page, dtype):
    texts = family(3 * SEGMENT + 77, heads=32, kv_heads=8, dim=dim, dtype=dtype)
    full = {id(text): cold("triton-portable", text) for text in texts}
    assert_same(cold("triton", texts[0]), full[id(texts[0])])
    spans = random_spans(np.random.default_rng(dim), texts, 24)
    expected = torch.cat([full[id(text)][start:end] for text, start, end in spans])
    for impl in ("triton", "triton-portable"):
        for split in (None, True, False):
            assert_same(attend(impl, spans, page, split=split), expected)
