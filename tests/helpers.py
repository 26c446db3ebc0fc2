from dataclasses import dataclass

import numpy as np
import torch

from kvbench.backends import backend
from kvbench.bench import truth
from kvbench.bench.checks import ERROR_LIMITS, differing, relative_error
from kvbench.cache.batch import Batch
from kvbench.model.variant import PLAIN
from kvbench.tensors import DTYPES, Noise, default_device

DEVICE = default_device()
NAN = float("nan")


def noise(seed=0, dtype="bf16"):
    return Noise(seed, DTYPES[dtype], DEVICE)


def assert_same(a, b):
    count = int(differing(a, b).sum())
    assert count == 0, f"{count} of {a.numel()} elements differ"
    assert a.numel() and a.float().isfinite().all()


def assert_accurate(values, expected):
    name = {dtype: name for name, dtype in DTYPES.items()}[values.dtype]
    assert relative_error(values, expected) <= ERROR_LIMITS[name]


@dataclass
class Text:
    """One sequence's queries, keys and values."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    @classmethod
    def random(cls, length, heads=4, kv_heads=2, dim=64, dtype="bf16", seed=0):
        draw = noise(seed, dtype)
        return cls(draw(length, heads, dim), draw(length, kv_heads, dim), draw(length, kv_heads, dim))

    def after(self, other, length):
        """This text with its first tokens replaced by the other's."""
        return Text(
            *(
                torch.cat([a[:length], b[length:]])
                for a, b in zip(vars(other).values(), vars(self).values(), strict=True)
            )
        )

    def truth(self, **kind):
        return truth.attention(self.q, torch.arange(len(self.q), device=DEVICE), self.k, self.v, **kind)


def paged(spans, page=16, stale=NAN, seed=0):
    """q, k_pages, v_pages and the batch for (text, first query, end) spans.

    Pages are shuffled, unused slots hold `stale`, and whole pages that follow equal pages with equal keys are shared.
    """
    contents, rows, known = [], [], {}
    for text, _, end in spans:
        rows.append([])
        for at in range(0, end, page):
            k, v = text.k[at : min(at + page, end)], text.v[at : min(at + page, end)]
            key = tuple(rows[-1][-1:]), k.view(torch.uint8).cpu().numpy().tobytes()
            if key not in known:
                known[key] = len(contents)
                contents.append(torch.stack([k, v]))
            rows[-1].append(known[key])
    places = np.random.default_rng(seed).permutation(len(contents)) + 1  # page 0 stays stale
    text = spans[0][0]
    pool = text.q.new_full((2, len(contents) + 2, page, *text.k.shape[1:]), stale).to(text.k.dtype)
    for place, content in zip(places, contents, strict=True):
        pool[:, place, : content.shape[1]] = content
    batch = Batch.of([places[row] for row in rows], [e - s for _, s, e in spans], [e for *_, e in spans], page)
    return torch.cat([text.q[start:end] for text, start, end in spans]), *pool, batch


def attend(impl, spans, page=16, stale=NAN, seed=0, variant=PLAIN, sinks=None, **options):
    q, k_pages, v_pages, batch = paged(spans, page, stale, seed)
    plan = backend(impl).plan_attention(batch, q.shape[1], k_pages, variant, q.dtype, **options)
    return plan(q, k_pages, v_pages, sinks)


def cold(impl, text, **kind):
    """One full prefill, checked against fp64."""
    out = attend(impl, [(text, 0, len(text.q))], stale=0.0, **kind)
    assert_accurate(out, text.truth(**kind))
    return out


def random_spans(random, texts, count):
    """Decodes, short tails, long chunks and requests with no queries, mixed."""
    spans = []
    for _ in range(count):
        text = texts[random.integers(len(texts))]
        end = int(random.integers(1, len(text.q) + 1))
        spans.append((text, max(0, end - int(random.choice([0, 1, 1, 1, 3, 17, 150]))), end))
    return [*spans, (texts[0], len(texts[0].q) - 1, len(texts[0].q)), (texts[1], len(texts[1].q) - 2, len(texts[1].q))]


def family(length, **shape):
    """Three texts whose prefixes form a tree, and part off any page or segment."""
    root = Text.random(length, **shape)
    near, far = (Text.random(length, **shape, seed=seed) for seed in (1, 2))
    return [root, near.after(root, length * 5 // 6), far.after(root, length * 4 // 9)]


def served_exactly(served, prompts, steps=1):
    """An engine's reply, with its logits, keys and values checked against one cold pass."""
    reply = served.generate(prompts, steps, keep_kv=True)
    for i, prompt in enumerate(prompts):
        tokens = np.concatenate([prompt, reply.tokens[i, :-1]])
        logits, kv = served.decoder.cold(tokens, np.arange(len(prompt) - 1, len(tokens)))
        assert_same(reply.logits[i], logits)
        assert_same(reply.kv[i], kv)
    assert not served.pool.holders
    return reply
