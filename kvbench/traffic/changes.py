"""Text that was sent before and missed only because something ahead of it changed, and what that was."""

import operator
import os
import re
from collections import Counter
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np

from kvbench.cache.batch import common
from kvbench.cache.block_hash import STEP
from kvbench.traffic.bodies import Body
from kvbench.traffic.trace import CHAINED, Trace
from kvbench.traffic.tree import Visits

RUN = 16  # tokens that must recur in a row
CANDIDATES, ANCHOR_EVERY, CONTEXT = 3, 64, 40
DATE = re.compile(
    r"\b\d{4}[-/]\d\d?[-/]\d\d?(T[\d:.]+)?|\b\d\d?[/.]\d\d?[/.]\d{2,4}\b|\b\d\d?:\d\d(:[\d.]+)?|\b1\d{9}(\d{3})?\b"
    r"|\b(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
    r"|\b(\d\d? )?(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.? \d\d?(,? ?\d{2,4})?\b"
)
IDENTIFIER = re.compile(r"[\w-]*\d[\w-]*")


class Change(NamedTuple):
    request: int
    other: int  # the earlier request that it most resembles
    tokens: int


def changes(trace: Trace, visits: Visits, scopes: np.ndarray, seen: np.ndarray) -> list[Change]:
    """Counts the tokens past `seen` that a similar earlier request also had, after the two parted."""
    if trace.format in CHAINED:
        return []  # there, a changed block changes every later id
    found, width = [], max(RUN // trace.block, 1)
    keys, known = visits.key.tolist(), visits.repeated.tolist()
    latest: dict[int, int] = {}  # by a visit's key
    holders: dict[int, dict[int, int]] = {}  # by scope and run: the last key of the request that brought it
    for request, (start, end) in enumerate(pairwise(visits.starts.tolist())):
        ids, own = trace.ids(request), holders.setdefault(int(scopes[request]), {})
        runs = _runs(ids[known[request] :], width)
        anchors = (runs if width == 1 else _lowest(runs)).tolist()
        votes = Counter(latest[key] for key in map(own.get, anchors) if key is not None)
        similar = [(other, _after(trace, other, ids, width)) for other, _ in votes.most_common(CANDIDATES)]
        if similar := [(other, theirs) for other, theirs in similar if len(theirs)]:
            starts = known[request] + _recurring(runs, np.concatenate([theirs for _, theirs in similar]))
            # Each run counts up to the start of the next.
            spans = starts, np.minimum(starts + width, np.append(starts[1:], len(ids)))
            first, last = (np.clip(each * trace.block, seen[request], trace.lengths[request]) for each in spans)
            if tokens := int((last - first).sum()):
                found.append(Change(request, similar[0][0], tokens))
        own.update(dict.fromkeys(anchors, keys[end - 1]) if anchors else {})
        latest.update(dict.fromkeys(keys[start:end], request))
    return found


def _runs(ids: np.ndarray, width: int) -> np.ndarray:
    """A hash of each run of `width` ids, by doubling."""
    runs, step = ids.astype(np.int64), 1
    while 2 * step <= width:
        runs, step = runs[:-step] * pow(STEP, step, 2**63) + runs[step:], 2 * step
    return runs * STEP


def _lowest(runs: np.ndarray) -> np.ndarray:
    """A text's lowest hashes are the same wherever it stands, so they are enough to find it again."""
    ordered = np.sort(runs)
    return ordered[np.diff(ordered, prepend=0) != 0][: len(runs) // ANCHOR_EVERY + RUN]


def _recurring(runs: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The places of the runs that are among the others. A search in sorted order stays in the cache."""
    order, others = np.argsort(runs), np.sort(others)
    ordered = runs[order]
    return np.sort(order[others.take(np.searchsorted(others, ordered), mode="clip") == ordered])


def _after(trace: Trace, other: int, ids: np.ndarray, width: int) -> np.ndarray:
    theirs = trace.ids(other)
    return _runs(theirs[common(ids, theirs) :], width)


def findings(trace: Trace, found: list[Change], show_text: bool) -> list[dict[str, Any]]:
    """For request bodies: each first differing block and likely cause, by the tokens that mending it would save."""
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    for change in found:
        mine, theirs = trace.requests[change.request], trace.requests[change.other]
        if mine.body and theirs.body:
            block, cause, texts = _diagnose(mine.body, theirs.body)
            lines = [os.path.basename(request.where) for request in (mine, theirs)]
            example = {"example": lines[0], "against": lines[1]} | (
                {"now": texts[0], "before": texts[1]} if show_text else {}
            )
            group = groups.setdefault(
                (block, cause), {"block": block, "cause": cause, "requests": 0, "tokens": 0} | example
            )
            group["requests"] += 1
            group["tokens"] += change.tokens
    return sorted(groups.values(), key=lambda group: -group["tokens"])


def _diagnose(mine: Body, theirs: Body) -> tuple[str, str, list[str]]:
    pairs = list(zip(mine.blocks, theirs.blocks, strict=False))
    at = next((i for i, (a, b) in enumerate(pairs) if a.ids != b.ids), len(pairs) - 1)
    a, b = pairs[at]
    split = sum(takewhile(bool, map(operator.eq, a.text, b.text)))  # the length of their common prefix
    start = max(split - CONTEXT, 0)
    texts = [block.text[start : split + CONTEXT] for block in (a, b)]
    tools = [sorted(block.text for block in body.blocks if block.role == "tools") for body in (mine, theirs)]

    def both_within(pattern: re.Pattern) -> bool:
        return all(any(m.start() <= split - start <= m.end() for m in pattern.finditer(text)) for text in texts)

    if a.role == "tools" and tools[0] == tools[1]:
        cause = "reordered tools"
    elif a.role == b.role and "{" in a.text and sorted(a.text) == sorted(b.text) and not both_within(IDENTIFIER):
        cause = "reordered keys"
    elif "tools" in (a.role, b.role) and not both_within(DATE):
        cause = "changed tools"
    elif both_within(DATE):
        cause = "a date or time"
    elif b.role != "system" and any(block.role == "assistant" for block in theirs.blocks[at:]):
        cause = "rewritten history"
    elif both_within(IDENTIFIER):
        cause = "an id or a number"
    else:
        cause = "a changed system prompt" if "system" in (a.role, b.role) else "new text ahead of shared text"
    return mine.place(at), cause, texts
