"""Runs checks on a kernel, on the device's side."""

import time
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
import torch

from kvbench.audit.checks import BLOCK, Call, Check, Outcome, Shape
from kvbench.bench import truth
from kvbench.bench.checks import ERROR_LIMITS, differing, relative_error
from kvbench.cache.batch import Batch, offsets
from kvbench.errors import Unsupported
from kvbench.model.variant import Variant
from kvbench.plugins.loader import Implementation, load
from kvbench.tensors import DTYPES, bits, default_device, indices

MOST_SCORES = 20_000_000  # for a head; past this, fp64 checks a sample of a request's rows
Watch = Callable[[str, float], None]


def ulps(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """How many representable values apart. -0 is one below +0."""
    top = 2 ** (8 * a.element_size() - 1)
    x, y = (torch.where(n < 0, -top - 1 - n, n) for n in (bits(a).long(), bits(b).long()))
    return (x - y).abs()


def difference(got: torch.Tensor, expected: torch.Tensor, name: Callable[[list[int]], str]) -> str:
    differs = differing(got, expected)
    if not differs.any():
        return ""
    first, apart = differs.nonzero()[0].tolist(), ulps(got, expected)
    return (
        f"{int(differs.sum())} of {differs.numel()} elements differ, by up to {int(apart.max())} ULPs. The first is "
        f"{name(first)}: {float(got[*first])!r} in place of {float(expected[*first])!r}, {int(apart[*first])} ULPs"
    )


class Examiner:
    def __init__(self, impl: Implementation, shape: Shape) -> None:
        self.impl, self.shape, self.device = impl, shape, default_device()
        self._block, self._baseline = lru_cache(1024)(self._draw), lru_cache(48)(self.run)
        self._timings: list[tuple[int, float]] = []
        self._watch: Watch = lambda doing, seconds: None

    def examine(self, check: Check, watch: Watch | None = None) -> Outcome:
        """`watch` hears how long each call may take before it counts as hung."""
        self._watch = watch or self._watch
        try:
            expected, faults = [], dict[str, str]()
            for i, (baseline, span) in enumerate(zip(check.baselines(), check.call.spans, strict=True)):
                outputs, own = self._baseline(baseline)
                j = i if len(baseline.spans) > 1 else 0
                expected.append(outputs[j][span[1] - baseline.spans[j][1] : span[2] - baseline.spans[j][1]])
                faults |= own
            outputs, own = self.run(check.call)
            faults |= own
        except Unsupported as error:
            return Outcome({}, str(error))
        places = [(i, at) for i, (_, start, end) in enumerate(check.call.spans) for at in range(start, end)]

        def name(index: list[int]) -> str:
            return "request {}, position {}, head {}, lane {}".format(*places[index[0]], *index[1:])

        found = difference(torch.cat(outputs), torch.cat(expected), name)
        return Outcome(faults | ({check.property: found} if found else {}))

    def run(self, call: Call) -> tuple[tuple[torch.Tensor, ...], dict[str, str]]:
        """Each request's output, and what is wrong with this call taken alone."""
        texts = [self.text(text, end, call.common) for text, _, end in call.spans]
        q = torch.cat([text[0][start:] for text, (_, start, _) in zip(texts, call.spans, strict=True)])
        (pool, batch), variant = self._paged(call, texts), Variant(call.window, call.softcap)
        self._watch("the kernel", self._patience(call.work))
        with self.impl.active():
            plan = self.impl.backend(self.device).plan_attention(batch, self.shape.heads, pool[0], variant, q.dtype)
            inputs = [q, *pool, *(getattr(plan, "tables", ()) if self.impl.plugin else ())]
            before, start = [x.clone() for x in inputs], time.perf_counter()
            out = plan.bind(q, *pool)()
        if not isinstance(out, torch.Tensor) or (out.shape, out.dtype, out.device) != (q.shape, q.dtype, q.device):
            raise TypeError(f"it must return a tensor like q, {list(q.shape)} of {q.dtype}")
        outputs = out.detach().clone(memory_format=torch.contiguous_format).split(batch.new_lens.tolist())
        names = "q", "k_pages", "v_pages", "page_table", "cu_seqlens_q", "seq_lens"
        changed = [name for name, a, b in zip(names, inputs, before, strict=False) if differing(a, b).any()]
        self._timings.append((call.work, time.perf_counter() - start))
        self._watch("", 0)
        faults = {"inputs": f"it changed {', '.join(changed)}"} if changed else {}
        # Over other stale values, a wrong result is that property's failure and is reported there.
        return outputs, faults | (self._accuracy(call, texts, outputs, variant) if call.stale == "0" else {})

    def text(self, text: int, length: int, common: int = 0) -> tuple[torch.Tensor, ...]:
        """Its q, k and v."""
        own, first = (torch.cat([self._block(i, at) for at in range(0, length, BLOCK)])[:length] for i in (text, 0))
        own[:common] = first[:common]
        return own.split([self.shape.heads, self.shape.kv_heads, self.shape.kv_heads], 1)

    def _draw(self, text: int, at: int) -> torch.Tensor:
        """A block's second half repeats its first half's keys, with some lanes of their values negated.

        At the end of a block those lanes of the output cancel, and what is left is rounding error. A change in the
        order of fp32 sums, which seldom reaches a 16-bit result, shows there every time.
        """
        shape = self.shape
        size = BLOCK, shape.heads + 2 * shape.kv_heads, shape.dim
        values = np.random.default_rng([shape.seed, text, at]).standard_normal(size, np.float32)
        first, second = values[: BLOCK // 2, shape.heads :], values[BLOCK // 2 :, shape.heads :]
        second[:, : shape.kv_heads] = first[:, : shape.kv_heads]
        second[:, shape.kv_heads :, ::4] = -first[:, shape.kv_heads :, ::4]
        return torch.from_numpy(values).to(self.device, DTYPES[shape.dtype])

    def _paged(self, call: Call, texts: list) -> tuple[torch.Tensor, Batch]:
        """Page 0, which pads the page table, is stale, and so is the last one."""
        size, lens = call.page_size or self.shape.page_size, np.array([end for *_, end in call.spans])
        starts = offsets(-(-lens // size))
        pages = 1 + (np.random.default_rng(size).permutation(starts[-1]) if call.page_size else np.arange(starts[-1]))
        rows = np.split(pages, starts[1:-1])
        shared = min(call.common, *(start for _, start, _ in call.spans)) // size * call.share
        batch = Batch.of(
            [[*rows[0][:shared], *row[shared:]] for row in rows], lens - [s[1] for s in call.spans], lens, size
        )
        pool = texts[0][1].new_full((2, len(pages) + 2, size, *texts[0][1].shape[1:]), float(call.stale))
        for i, (_, k, v) in enumerate(texts):
            pool.flatten(1, 2)[:, indices(batch.slots(i, np.arange(len(k))), self.device)] = torch.stack([k, v])
        return pool, batch

    def _accuracy(self, call: Call, texts: list, outputs: tuple, variant: Variant) -> dict[str, str]:
        limit = ERROR_LIMITS[self.shape.dtype]
        for i, ((q, k, v), (_, start, end), out) in enumerate(zip(texts, call.spans, outputs, strict=True)):
            rows = torch.arange(end - 1, start - 1, -max(1, (end - start) * end // MOST_SCORES), device=self.device)
            error = relative_error(out[rows - start], truth.attention(q[rows], rows, k, v, variant))
            if error > limit or not out.isfinite().all():
                how = (
                    f"is off by {error:.3g}, and the limit is {limit:.3g}" if out.isfinite().all() else "is not finite"
                )
                return {"accuracy": f"request {i}, with positions {start} to {end - 1}, {how}"}
        return {}

    def _patience(self, work: int) -> float:
        """Ten times what the largest calls so far suggest, and enough for a compile."""
        floor = 300 if self.device.type == "cuda" else 30
        if not self._timings:
            return 2 * floor
        largest = max(done for done, _ in self._timings)
        rate = min(seconds / done for done, seconds in self._timings if 4 * done >= largest)
        return floor + min(10 * rate * work, 1800)


@cache
def _examiner(impl: str, shape: Shape) -> Examiner:
    return Examiner(load(impl), shape)


def examine(impl: str, shape: Shape, check: Check, watch: Watch) -> Outcome:
    """The same, by name, for a worker process."""
    return _examiner(impl, shape).examine(check, watch)
