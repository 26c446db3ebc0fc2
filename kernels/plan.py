"""Cuts a batch into attention work, on the host. No choice made here changes a bit of the result.

A row is one query head of one token, within one KV head's group. An item is a tile of rows and a range of keys, and
runs once for each KV head. A `whole` item covers all of its rows' keys and writes their output. A `partial` item covers
one segment and writes a softmax state for the merge; its rows may come from many requests that share that segment.

Planning takes as long as NumPy's calls do, whatever their size. So it makes few, and makes them by the shortest route.
"""

from typing import Any, NamedTuple

import numpy as np

from kvbench.cache.batch import Batch, offsets, spread

ITEM_FIELDS = 8  # first row, end row, page-table row, first key, end key, lowest position, live keys, highest position
QUERY_FIELDS = 4  # index into q, position, softmax state of segment 0, unused
NO_ITEMS = np.empty((0, ITEM_FIELDS), np.int32)


class Work(NamedTuple):
    queries: np.ndarray  # those of split requests come first
    whole: np.ndarray
    partial: np.ndarray
    split_tokens: int
    states: int


def plan_work(
    batch: Batch, group: int, tile_rows: int, segment: int, lanes: float, window: int = 0, split: bool | None = None
) -> Work:
    """`lanes` is how many items the chip runs at once. `split` forces all requests, or none, through the merge."""
    new, lens = batch.new_lens.astype(np.int64), batch.seq_lens.astype(np.int64)
    order, common, count = _arrange(batch, new, lens, group, tile_rows, segment, lanes, window, split)
    new, lens, starts = new[order], lens[order], offsets(new[order])
    cached, (request, place) = lens - new, spread(new)
    positions, rows, split_tokens, states = cached[request] + place, starts * group, int(starts[count]), 0
    queries = np.zeros((len(request), QUERY_FIELDS), np.int32)
    queries[:, 0], queries[:, 1] = batch.cu_seqlens_q[order[request]] + place, positions

    def items(first: np.ndarray, end: np.ndarray, first_key: np.ndarray, span: int) -> np.ndarray:
        """Tile the rows of requests first..end, over at most `span` keys from `first_key`. Longest first."""
        first_row, end_row = rows[first], rows[end]
        run, tile = spread((end_row - first_row + (tile_rows - 1)) // tile_rows)
        first, first_key, first_row = first[run], first_key[run], first_row[run] + tile * tile_rows
        end_row = np.minimum(first_row + tile_rows, end_row[run])
        # Rows of several requests all see the whole segment, so any one's position serves as the lowest or highest.
        lowest, highest = positions[first_row // group], positions[(end_row - 1) // group]
        end_key = np.minimum(first_key + span, highest + 1)
        if window:
            first_key = np.maximum(first_key, lowest + (1 - window))
        table = np.array([first_row, end_row, order[first], first_key, end_key, lowest, lens[first], highest], np.int32)
        return table.T.take((first_key - end_key).argsort(kind="stable")[: np.count_nonzero(end_key > first_key)], 0)

    whole = partial = NO_ITEMS
    if count < len(order):
        alone = np.arange(count, len(order))
        whole = items(alone, alone + 1, np.zeros(len(alone), np.int64), 2**31)
    if count:
        segments, owner = np.zeros(count + 1, np.int64), request[:split_tokens]
        np.floor_divide(lens[:count] + (segment - 1), segment, out=segments[:count])
        # In a [segment, request] grid, a run of requests starts wherever one does not share with the one before. The
        # last column ends each row's last run.
        index, first = (np.arange(segments[segments.argmax()])[:, None] >= common).nonzero()
        skipped: Any = np.maximum(cached[owner] + (1 - window), 0) // segment if window else 0  # before every window
        own = offsets(segments[owner] - skipped)
        states, queries[:split_tokens, 2] = int(own[-1]), own[:-1] - skipped
        real = (index < segments[first]).nonzero()[0]
        partial = items(first[real], first[real + 1], index[real] * segment, segment)
    return Work(queries, whole, partial, split_tokens, states)


def _arrange(
    batch: Batch, new: np.ndarray, lens: np.ndarray, group: int, tile_rows: int, segment: int, lanes: float,
    window: int, split: bool | None,
) -> tuple[np.ndarray, np.ndarray, int]:  # fmt: skip
    """An order of requests with the split ones first, what those share, and their number."""
    rows = new * group
    order, common = _shared_segments(
        batch, (lens - new + 1) // segment * ((rows > 0) & (rows < tile_rows * (not window))), segment
    )
    if split is None:
        # One item walks all of a request's keys. Split it if it would outlast a third of a lane's fair share.
        keys = np.minimum(lens, window) if window else lens
        fair = int(((rows + (tile_rows - 1)) // tile_rows).dot(keys)) / lanes
        apart = ((keys > max(segment, int(fair / 3))) & (new + new <= keys))[order]
        apart |= np.logical_or(common[:-1], common[1:])
    else:
        apart = np.full(len(order), split)
    count = int(np.count_nonzero(apart))
    if 0 < count < len(order):
        order, common = np.concatenate([order[apart], order[~apart]]), np.append(common[:-1][apart], 0)
    return order, common, count


def _shared_segments(batch: Batch, seen: np.ndarray, segment: int) -> tuple[np.ndarray, np.ndarray]:
    """An order of requests that puts common prefixes together, and how many segments each shares with the one before.

    A segment is shared if it lies in the same pages and is among those `seen` whole by every query of both requests.
    """
    common, size = np.zeros(len(seen) + 1, np.int64), batch.page_size
    if np.count_nonzero(seen) < 2:
        return np.arange(len(seen)), common
    firsts = batch.page_table[:, 0].copy()
    firsts.sort()
    if not np.count_nonzero(firsts[1:] == firsts[:-1]):
        return np.arange(len(seen)), common
    # The order needs only the last page of each segment. What is shared is then checked on all pages.
    lasts = np.arange(segment - 1, seen[seen.argmax()] * segment, segment) // size
    marks = batch.page_table.take(lasts, 1)
    if np.count_nonzero(seen == len(lasts)) < len(seen):
        marks[np.arange(len(lasts)) >= seen[:, None]] = -1
    order = marks.view(f"V{marks.strides[0]}").ravel().argsort(kind="stable")
    table, seen = batch.page_table.take(order, 0), seen[order]
    differs = table[1:] != table[:-1]
    same = differs.argmax(1)
    same[~differs[np.arange(len(same)), same]] = table.shape[1]
    # Named operands: mypy takes minutes to resolve NumPy's overloads for the nested expression.
    equal_segments = same * size // segment
    visible_segments = np.minimum(seen[1:], seen[:-1])
    np.minimum(equal_segments, visible_segments, out=common[1:-1])
    return order, common
