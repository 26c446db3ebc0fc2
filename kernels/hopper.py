"""The portable kernel's arithmetic, scheduled by hand for Hopper in Gluon.

Each program stays on its processor and takes item after item. One warp copies K and V tiles by TMA into two rings of
buffers; two warpgroups of 64 rows consume them, each running one tile's softmax under the last tile's PV product.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvbench.kernels.arithmetic import EMPTY, add_sink, fold, mask, normalise, row_sum, soft_cap, softmax_step
from kvbench.kernels.compat import reinterpret, sync_partition, tma_load
from kvbench.kernels.items import (
    head_row,
    position,
    read_keys,
    read_rows,
    seen_by_all,
    state_row,
    store_rows,
    store_state,
)
from kvbench.kernels.portable import padded

STAGES = gl.constexpr(2)
ROWS = gl.constexpr(64)  # of one warpgroup
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


@gluon.jit
def _ring(dtype: gl.constexpr, TILE: gl.constexpr, WIDTH: gl.constexpr):
    """Buffers, with a barrier that the copy completes and one that both warpgroups arrive at, for each."""
    buffers = gl.allocate_shared_memory(dtype, [STAGES, TILE, WIDTH], SWIZZLED)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    return buffers, full, free


@gluon.jit
def _box(ring, tile, strip, index, BOX: gl.constexpr):
    """In memory a buffer is strips of 64 lanes, one after another. A box is BOX slots of one strip."""
    STRIPS: gl.constexpr = ring[0].shape[2] // 64
    BOXES: gl.constexpr = ring[0].shape[1] // BOX
    boxes = reinterpret(ring[0], ring[0].dtype, [STAGES * STRIPS * BOXES, BOX, 64], SWIZZLED)
    return boxes.index((tile % STAGES * STRIPS + strip) * BOXES + index)


@gluon.jit
def _fill(ring, tile, source, slots, lane):
    buffers, full, free = ring
    mbarrier.wait(free.index(tile % STAGES), (tile // STAGES & 1) ^ 1)
    mbarrier.expect(full.index(tile % STAGES), 2 * buffers.shape[1] * buffers.shape[2])
    for index in gl.static_range(len(slots)):
        for strip in gl.static_range(buffers.shape[2] // 64):
            box = _box(ring, tile, strip, index, buffers.shape[1] // len(slots))
            tma_load(source, [slots[index], lane + 64 * strip], full.index(tile % STAGES), box)


@gluon.jit
def _await(ring, tile):
    mbarrier.wait(ring[1].index(tile % STAGES), tile // STAGES & 1)
    return ring[0].index(tile % STAGES)


@gluon.jit
def _release(ring, tile):
    sync_partition()
    mbarrier.arrive(ring[2].index(tile % STAGES))


@gluon.jit
def _clear_stale(ring, tile, first, end, live_first, live_end):
    """Zero the stale slots near first..end of a V tile: TMA copies whole boxes, and a zero weight times NaN is NaN.

    Both warpgroups do this to the same buffer, at either end of it. Every store writes a slot's final value, so their
    order does not matter.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    for index in range(first // 16, (end + 15) // 16):
        slot = 16 * index + gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
        keep = ((slot >= live_first) & (slot < live_end))[:, None]
        for strip in gl.static_range(ring[0].shape[2] // 64):
            box = _box(ring, tile, strip, index, 16)
            values = box.load(LAYOUT)
            box.store(gl.where(keep, values, gl.zeros([16, 64], values.dtype, LAYOUT)))
    fence_async_shared()
    sync_partition()


@gluon.jit
def _next_job(job):
    """Jobs are sorted longest first and dealt to programs back and forth, which evens the load."""
    programs = gl.num_programs(0)
    return job + 2 * (programs - job % programs) - 1


@gluon.jit
def _produce(sources, rings, tables, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr, BOX: gl.constexpr):
    items, _, page_table, table_width, jobs = tables
    TILE: gl.constexpr = rings[0][0].shape[1]
    tile = 0
    job = gl.program_id(0)
    while job < jobs:
        pages, first, end, live = read_keys(items, job // KV_HEADS, page_table, table_width)
        for start in range(first // TILE * TILE, end, TILE):
            slots = ()  # type: tuple
            for index in gl.static_range(TILE // BOX):
                key = gl.minimum(start + index * BOX, (live - 1) // BOX * BOX)
                slots = slots + (gl.load(pages + key // PAGE) * PAGE + key % PAGE,)
            _fill(rings[0], tile, sources[0], slots, job % KV_HEADS * DIM)
            _fill(rings[1], tile, sources[1], slots, job % KV_HEADS * DIM)
            tile += 1
        job = _next_job(job)


@gluon.jit
def _weigh(scores, top, total, start, rows, WINDOW: gl.constexpr, CAPPED: gl.constexpr):
    positions, clear, scale, cap = rows
    if CAPPED:
        scores = soft_cap(scores, cap)
    if (start < clear[0]) | (start >= clear[1]):
        key = start + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = mask(scores, key, positions, WINDOW)
    weights, shrink, top = softmax_step(scores, top, scale)
    return weights, shrink, top, gl.fma(total, shrink, gl.convert_layout(row_sum(weights), total.type.layout))


@gluon.jit
def _segment(
    q, rings, rows, tile, keys, SCORES: gl.constexpr, ACC: gl.constexpr, WINDOW: gl.constexpr, CAPPED: gl.constexpr
):
    """One segment's state, and the number of the tile after it."""
    k_ring, v_ring = rings
    lowest_key, end, live = keys
    TILE: gl.constexpr = k_ring[0].shape[1]
    WIDTH: gl.constexpr = q.shape[1]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, ACC, 2)
    first = lowest_key // TILE * TILE
    unused = gl.zeros([ROWS, TILE], gl.float32, SCORES)
    top = gl.full([ROWS], EMPTY, gl.float32, gl.SliceLayout(1, SCORES))
    total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
    acc = gl.zeros([ROWS, WIDTH], gl.float32, ACC)

    qk = warpgroup_mma(q, _await(k_ring, tile).permute((1, 0)), unused, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, [qk])
    _release(k_ring, tile)
    weights, shrink, top, total = _weigh(scores, top, total, first, rows, WINDOW, CAPPED)
    p = gl.convert_layout(weights.to(q.dtype), OPERAND)
    if WINDOW > 0 and lowest_key > first:
        _await(v_ring, tile)
        _clear_stale(v_ring, tile, 0, lowest_key - first, lowest_key - first, live - first)
    for start in range(first + TILE, end, TILE):
        qk = warpgroup_mma(q, _await(k_ring, tile + 1).permute((1, 0)), unused, use_acc=False, is_async=True)
        pv = warpgroup_mma(p, _await(v_ring, tile), acc, is_async=True)
        scores = warpgroup_mma_wait(1, [qk])
        _release(k_ring, tile + 1)
        weights, shrink, top, total = _weigh(scores, top, total, start, rows, WINDOW, CAPPED)
        # These two end the basic block. Otherwise ptxas moves the exponentials below the wait, and nothing overlaps.
        total = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], gl.float32, False, 1)
        _await(v_ring, tile)
        acc, p = warpgroup_mma_wait(0, [pv, p])
        _release(v_ring, tile)
        acc = acc * gl.convert_layout(shrink, gl.SliceLayout(1, ACC))[:, None]
        p = gl.convert_layout(weights.to(q.dtype), OPERAND)
        tile += 1
    v = _await(v_ring, tile)
    last = (end - 1) // TILE * TILE
    if live - last < TILE:
        _clear_stale(v_ring, tile, live - last, TILE, lowest_key - last, live - last)
    acc, p = warpgroup_mma_wait(0, [warpgroup_mma(p, v, acc, is_async=True), p])
    _release(v_ring, tile)
    return (
        acc,
        gl.convert_layout(top, gl.SliceLayout(1, ACC)),
        gl.convert_layout(total, gl.SliceLayout(1, ACC)),
        tile + 1,
    )


@gluon.jit
def _consume(
    tensors, own, rings, tables, factors, FIRST_LANE: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr,
    DIM: gl.constexpr, SEGMENT: gl.constexpr, WINDOW: gl.constexpr, CAPPED: gl.constexpr, PARTIAL: gl.constexpr,
    SINKS: gl.constexpr,
):  # fmt: skip
    q, sinks, out, state_acc, state_stats = tensors
    scale, cap, v_scale = factors
    staged, parked = own
    items, queries, page_table, table_width, jobs = tables
    HEADS: gl.constexpr = KV_HEADS * GROUP
    WIDTH: gl.constexpr = staged.shape[1]
    TILE: gl.constexpr = rings[0][0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE, 16])
    ACC: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    tile = 0
    job = gl.program_id(0)
    while job < jobs:
        item, first_head = job // KV_HEADS, job % KV_HEADS * GROUP
        _, first, end, live = read_keys(items, item, page_table, table_width)
        query, member, real = read_rows(items, item, queries, _lanes(FIRST_LANE, MEMORY), GROUP)
        column = gl.arange(0, WIDTH, gl.SliceLayout(0, MEMORY))
        at = head_row(query, first_head + member, HEADS)[:, None] * DIM + column[None, :]
        staged.store(gl.load(q + at, (column < DIM)[None, :], 0.0))
        fence_async_shared()
        sync_partition()
        positions = position(read_rows(items, item, queries, _lanes(FIRST_LANE, SCORES), GROUP)[0])
        rows = positions, seen_by_all(items, item, TILE, WINDOW), scale, cap

        acc = gl.zeros([ROWS, WIDTH], gl.float32, ACC)
        top = gl.full([ROWS], EMPTY, gl.float32, gl.SliceLayout(1, ACC))
        total = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, ACC))
        for start in range(first // SEGMENT * SEGMENT, end, SEGMENT):
            keys = gl.maximum(start, first), gl.minimum(start + SEGMENT, end), live
            acc, next_top, next_total, tile = _segment(staged, rings, rows, tile, keys, SCORES, ACC, WINDOW, CAPPED)
            if start > first:
                acc, top, total = fold(parked.load(ACC), top, total, acc, next_top, next_total)
            else:
                top, total = next_top, next_total
            # The folded state waits in shared memory, because the next segment needs the registers.
            if start + SEGMENT < end:
                parked.store(acc)

        owner, place, kept = read_rows(items, item, queries, _lanes(FIRST_LANE, ACC), GROUP)
        if PARTIAL:
            slot = state_row(owner, first_head + place, first // SEGMENT, HEADS)
            lanes = gl.arange(0, WIDTH, gl.SliceLayout(0, ACC))
            store_state(state_acc, state_stats, slot, kept, lanes, acc, top, total, DIM)
        else:
            if SINKS:
                acc, total = add_sink(acc, top, total, gl.load(sinks + first_head + place))
            staged.store(normalise(acc, total, v_scale).to(staged.dtype))
            query, member, real = read_rows(items, item, queries, _lanes(FIRST_LANE, MEMORY), GROUP)
            store_rows(out, head_row(query, first_head + member, HEADS), real, column, staged.load(MEMORY), DIM)
            sync_partition()
        job = _next_job(job)


@gluon.jit
def _lanes(FIRST: gl.constexpr, LAYOUT: gl.constexpr):
    return FIRST + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _own_buffers(dtype: gl.constexpr, WIDTH: gl.constexpr):
    staged = gl.allocate_shared_memory(dtype, [ROWS, WIDTH], SWIZZLED)
    return staged, gl.allocate_shared_memory(gl.float32, [ROWS, WIDTH], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))


@gluon.jit(do_not_specialize=["table_width", "jobs"])
def attend(
    q, k_pages, v_pages, sinks, out, state_acc, state_stats, items, queries, page_table, table_width, scale, cap,
    v_scale, jobs, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
    TILE: gl.constexpr, SEGMENT: gl.constexpr, WINDOW: gl.constexpr, CAPPED: gl.constexpr, PARTIAL: gl.constexpr,
    SINKS: gl.constexpr, WIDTH: gl.constexpr, BOX: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = q.dtype.element_ty
    rings = _ring(dtype, TILE, WIDTH), _ring(dtype, TILE, WIDTH)
    upper, lower = _own_buffers(dtype, WIDTH), _own_buffers(dtype, WIDTH)
    fence_async_shared()
    tensors, tables = (q, sinks, out, state_acc, state_stats), (items, queries, page_table, table_width, jobs)
    factors = scale, cap, v_scale
    # The producer holds one slot index for each box of a tile, and with 8 boxes it can spill at 40 registers.
    PRODUCER_REGISTERS: gl.constexpr = 48 if TILE // BOX == 8 else 40
    gl.warp_specialize(
        [
            (_consume, (tensors, upper, rings, tables, factors, gl.constexpr(0),
                        KV_HEADS, GROUP, DIM, SEGMENT, WINDOW, CAPPED, PARTIAL, SINKS)),
            (_consume, (tensors, lower, rings, tables, factors, ROWS,
                        KV_HEADS, GROUP, DIM, SEGMENT, WINDOW, CAPPED, PARTIAL, SINKS)),
            (_produce, ((k_pages, v_pages), rings, tables, KV_HEADS, DIM, PAGE, BOX)),
        ],
        [4, 1],
        [232, PRODUCER_REGISTERS],
    )  # fmt: skip


def launch(tensors: tuple, count: int, sizes: dict, processors: int) -> None:
    q, k_pages, v_pages, *rest = tensors
    jobs, box = count * sizes["KV_HEADS"], math.gcd(sizes["PAGE"], sizes["TILE"])
    # A padded head reads on into the next head. Those keys meet zeros in q, and those values are not stored.
    k, v = (
        TensorDescriptor.from_tensor(pages.view(-1, sizes["KV_HEADS"] * sizes["DIM"]), [box, 64], SWIZZLED.value)
        for pages in (k_pages, v_pages)
    )
    attend[(min(jobs, processors),)](
        q, k, v, *rest, jobs, **sizes, WIDTH=padded(sizes["DIM"]), BOX=box,
        num_warps=4, maxnreg=168, enable_fp_fusion=False,
    )  # fmt: skip
