"""Reads the planner's tables inside a kernel, and lays out the softmax states that partial items write."""

import triton.language as tl

from kvbench.kernels import plan
from kvbench.kernels.target import jit

ITEM_FIELDS = tl.constexpr(plan.ITEM_FIELDS)
QUERY_FIELDS = tl.constexpr(plan.QUERY_FIELDS)


@jit
def read_keys(items, item, page_table, table_width):
    """An item's row of the page table, its range of keys, and the number of keys that its request has stored."""
    fields = items + item * ITEM_FIELDS
    pages = page_table + tl.load(fields + 2).to(tl.int64) * table_width
    return pages, tl.load(fields + 3), tl.load(fields + 4), tl.load(fields + 6)


@jit
def read_rows(items, item, queries, lane, GROUP: tl.constexpr):
    """For each lane of a tile: its query, its head in the group and whether it is real. Spare lanes repeat a row."""
    fields = items + item * ITEM_FIELDS
    row, end = tl.load(fields) + lane, tl.load(fields + 1)
    real = row < end
    row = tl.minimum(row, end - 1)
    return queries + row // GROUP * QUERY_FIELDS, row % GROUP, real


@jit
def seen_by_all(items, item, TILE: tl.constexpr, WINDOW: tl.constexpr):
    """The range of whole tiles that every row of an item sees."""
    fields = items + item * ITEM_FIELDS
    first = 0
    if WINDOW > 0:
        first = (tl.maximum(tl.load(fields + 7) - WINDOW + 1, 0) + TILE - 1) // TILE * TILE
    return first, (tl.load(fields + 5) + 1) // TILE * TILE


@jit
def position(query):
    return tl.load(query + 1)


@jit
def head_row(query, head, HEADS: tl.constexpr):
    """The row in q or the output, both seen as [tokens * heads, dim]."""
    return tl.load(query).to(tl.int64) * HEADS + head


@jit
def state_row(query, head, segment, HEADS: tl.constexpr):
    """The row in `state_acc` [states * heads, dim] and in `state_stats` [states * heads, 2]."""
    return (tl.load(query + 2) + segment).to(tl.int64) * HEADS + head


@jit
def store_rows(base, row, real, column, values, DIM: tl.constexpr):
    """Store into [rows, DIM] from a tile that is padded to a power of two."""
    keep = real[:, None] & (column < DIM)[None, :]
    tl.store(base + row[:, None] * DIM + column[None, :], values.to(base.dtype.element_ty), keep)


@jit
def store_state(state_acc, state_stats, row, real, column, acc, top, total, DIM: tl.constexpr):
    store_rows(state_acc, row, real, column, acc, DIM)
    tl.store(state_stats + 2 * row, top, real)
    tl.store(state_stats + 2 * row + 1, total, real)
