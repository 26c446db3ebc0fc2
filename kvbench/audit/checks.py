"""The properties that an audit judges, and the places where it looks for each one to fail."""

import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields, replace
from typing import NamedTuple, Self

from kvbench.errors import BadInput

PROPERTIES = {
    "repeat": "repeatable",
    "cut": "cached = cold at any cut",
    "chunk": "chunking",
    "decode": "decode = prefill",
    "batch": "batch company and order",
    "pages": "page size and placement",
    "stale": "stale slots",
    "shared": "shared prefixes",
    "inputs": "inputs left unchanged",
    "accuracy": "accuracy against fp64",
}
BLOCK = 300  # texts are drawn in blocks, and a row at the end of one shows the smallest change in rounding
Span = tuple[int, int, int]  # a request: which seeded text, its first query, and its length


class Shape(NamedTuple):
    dtype: str
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    seed: int


class Outcome(NamedTuple):
    """What went wrong, by property; nothing if all is well. `declined` is the reason why the check could not run."""

    faults: dict[str, str]
    declined: str = ""


@dataclass(frozen=True)
class Call:
    """One call of a kernel. By default pages are private, in order and of the usual size, and unused slots hold 0."""

    spans: tuple[Span, ...]
    page_size: int = 0  # pages of this size, shuffled
    stale: str = "0"
    common: int = 0  # every text starts with this many tokens of text 0
    share: bool = False  # and they lie in the same pages
    window: int = 0
    softcap: float = 0.0

    @property
    def work(self) -> int:
        return sum((end - start) * (end + 256) for _, start, end in self.spans)


@dataclass(frozen=True)
class Check:
    """A call whose rows must equal those of baselines that differ from it in one property alone."""

    property: str
    call: Call
    length: int = 0  # of the cold prefill, where there is one

    def baselines(self) -> list[Call]:
        """Each request's own. A baseline with several requests has them in the same order as the call."""
        call, count = self.call, len(self.call.spans)
        if self.property in ("cut", "chunk", "decode"):
            return [replace(call, spans=((text, 0, self.length),)) for text, _, _ in call.spans]
        if self.property == "batch":
            return [replace(call, spans=(span,)) for span in call.spans]
        return [replace(call, page_size=0, stale="0", share=False)] * count

    def dumps(self) -> str:
        own = {f.name: value for f in fields(Call) if (value := getattr(self.call, f.name)) != f.default}
        return json.dumps({"property": self.property, **own, **({"length": self.length} if self.length else {})})

    @classmethod
    def loads(cls, text: str) -> Self:
        try:
            given = json.loads(text)
            name, length = given.pop("property"), int(given.pop("length", 0))
            spans = tuple((int(text), int(start), int(end)) for text, start, end in given.pop("spans"))
            kinds = {f.name: type(f.default) for f in fields(Call) if f.default is not MISSING}
            call = Call(spans, **{key: kinds[key](value) for key, value in given.items()})
            float(call.stale)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
            raise BadInput(f"case {text!r} is not one that verify printed: {error!r}") from None
        numbers = length, call.page_size, call.common, call.window, *itertools.chain(*spans)
        cold = name in ("cut", "chunk", "decode")
        ordered = spans and all(start < end <= (length if cold else end) for _, start, end in spans)
        if name not in PROPERTIES or not ordered or not 0 <= min(numbers) <= max(numbers) <= 2**18:
            raise BadInput(f"case {text!r} has an unknown property or impossible sizes")
        return cls(name, call, length)

    def smaller(self) -> Iterator["Check"]:
        """Simpler checks of the same property, the boldest first."""
        spans = self.call.spans
        for size in _halves(len(spans)):
            for at in range(0, len(spans), size):
                yield self._with(spans[:at] + spans[at + size :])
        if self.length > (longest := max(end for *_, end in spans)):
            yield from (replace(self, length=self.length - step) for step in _halves(2 * (self.length - longest)))
        for step in _halves(longest):
            yield self._with(
                tuple((text, max(start - step, 0), max(end - step, 1)) for text, start, end in spans), step
            )
        for step in _halves(max(end - start for _, start, end in spans)):
            yield self._with(tuple((text, min(start + step, end - 1), end) for text, start, end in spans))
            if self.property != "cut":
                yield self._with(tuple((text, start, max(end - step, start + 1)) for text, start, end in spans))

    def _with(self, spans: tuple[Span, ...], shorter: int = 0) -> "Check":
        length = max(self.length - shorter, *(end for *_, end in spans)) if self.length else 0
        return Check(self.property, replace(self.call, spans=spans), length)


def _halves(count: int) -> Iterator[int]:
    return (count >> shift for shift in range(1, count.bit_length()))


def checks(on_gpu: bool, page_sizes: list[int], seed: int) -> list[Check]:
    """Kernels change strategy at the edges of pages, tiles and splits, in long contexts and in large batches."""
    draw, short, long = random.Random(seed), BLOCK, BLOCK * (110 if on_gpu else 14)
    edges = [size + step for size in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]
    far = [size + step for size in (512 << i for i in range(7)) for step in (-1, 0, 1) if size < long]

    def one(start: int, end: int, **more: int | float) -> Call:
        return Call(((0, start, end),), **more)  # type: ignore[arg-type]

    def decodes(*ends: int) -> tuple[Span, ...]:
        return tuple((i % 4, end - 1, end) for i, end in enumerate(ends))

    ragged = (
        (0, 0, 1),
        (1, 0, 17),
        (2, 30, 31),
        (3, 100, 165),
        (0, 127, 128),
        (1, 248, 257),
        (2, 0, 70),
        (3, 299, 300),
    )
    mixed = (*decodes(long, 2100, 5), (3, 1167, 1200))
    calls = [one(0, 33), one(37, 100), one(299, 300), Call(ragged), one(long - 1, long), Call(mixed)]
    found = [Check("repeat", call) for call in calls]
    found += [Check("cut", one(cut, short), short) for cut in (1, 15, 16, 17, 48, 63, 64, 65, 128, 129, 256, 298)]
    found += [Check("cut", one(long - new, long), long) for new in (2, 7, 64, 105, 129, *[1000, 9000] * on_gpu)]
    found += [Check("cut", one(at, end), end) for at, end in [(512, 600), (1024, 1200), (2048, 2100)]]
    chunks = [(at, min(at + size, short)) for size in (7, 64, 100) for at in range(0, short, size)[:12]]
    chunks += (
        [(0, end) for end in (2, 63, 65)] + [(at - 3, at + 5) for at in far[1::3]] + [(at, at + 32) for at in far[1::3]]
    )
    found += [Check("chunk", one(*span), short if span[1] <= short else long) for span in chunks]
    tender = sorted({*range(BLOCK - 1, long, BLOCK)[:14], *range(long - 1, 0, -8 * BLOCK)})
    found += [Check("chunk", one(at - 19, at + 1), long) for at in tender]
    places = [0, 1, *edges, *far, *tender, *draw.sample(range(long), 8)]
    found += [Check("decode", one(at, at + 1), short if at < short else long) for at in places]

    batches = [
        ragged,
        ragged[::-1],
        mixed,
        mixed[::-1],
        ((0, 20, 40), (1, 20, 40)),
        decodes(*[long] * (16 if on_gpu else 3)),
    ]
    batches += [decodes(*[end] * count) for count, end in [(2, 40), (3, 1200), (9, 300)]]
    batches += [decodes(*draw.choices([1, 17, 64, 300, *[5100] * on_gpu], k=count)) for count in (33, 130, 260)]
    found += [Check("batch", Call(spans)) for spans in batches]
    found += [Check("pages", replace(call, page_size=size)) for size in page_sizes for call in calls[1:5]]
    ends = [one(0, 1), one(0, 17), one(30, 31), one(64, 128), Call(ragged), one(long - 2, long - 1)]
    found += [Check("stale", replace(call, stale=stale)) for stale in ("nan", "inf", "1e4") for call in ends]
    for common, count in [(64, 2), (BLOCK, 5), (7 * BLOCK, 3), (long - BLOCK, 64 if on_gpu else 4)]:
        for spans in (decodes(*[common + BLOCK] * count), ((0, common, common + 9), (1, common + 30, common + 31))):
            found.append(Check("shared", Call(spans, common=common, share=True)))
    for variant in (dict(window=50), dict(softcap=2.0)):
        found += [Check("cut", one(cut, short, **variant), short) for cut in (40, 177)]
        found += [Check("decode", one(at, at + 1, **variant), short) for at in (49, 50, 177)]
    # Small calls go first: they show how slow the kernel is, and so how long a large one may take.
    return sorted(found, key=lambda check: max(call.work for call in (check.call, *check.baselines())))
