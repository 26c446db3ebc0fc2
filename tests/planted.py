"""Attention plug-ins: exact ones, and ones with a single planted fault each."""

import itertools
import os
import time

import torch

import kvbench

calls = itertools.count()


def exact(q, k, v, table, starts, lens, **variant):
    return kvbench.attention(q, k, v, table, starts, lens, impl="reference", **variant)


def by_row(attend):
    """A kernel from a function of one query [kv_heads, group, dim], its keys and values, and the request's size."""

    def kernel(q, k_pages, v_pages, table, starts, lens):
        out = torch.empty_like(q)
        for pages, start, end, total in zip(table, starts.tolist(), starts[1:].tolist(), lens.tolist(), strict=False):
            k, v = (x[pages].flatten(0, 1).float().transpose(0, 1) for x in (k_pages, v_pages))
            for row in range(start, end):
                query, seen = q[row].float().view(len(k), -1, q.shape[2]) / q.shape[2] ** 0.5, total - end + row + 1
                out[row] = attend(query, k[:, :seen], v[:, :seen], end - start).flatten(0, 1)
        return out

    return kernel


def in_parts(query, k, v, size):
    weights = (query @ k.mT).softmax(-1)
    return sum(w @ part for w, part in zip(weights.split(size, 2), v.split(size, 1), strict=True))


fixed_splits = by_row(lambda query, k, v, new: in_parts(query, k, v, 1024))
splits_long_decodes = by_row(
    lambda query, k, v, new: in_parts(query, k, v, 1024 if new == 1 and k.shape[1] > 3000 else 2**20)
)


def flips(when):
    """One bit of one element, if the condition on the call holds."""

    def kernel(q, k, v, table, starts, lens):
        out = exact(q, k, v, table, starts, lens)
        if when(new=starts.diff(), lens=lens, table=table, page=k.shape[1]):
            out.view(torch.int16)[-1, -1, 5] ^= 1
        return out

    return kernel


racy = flips(lambda **call: next(calls) % 2)
on_a_tile_edge = flips(lambda new, lens, **call: len(new) == 1 and new[0] > 1 and lens[0] - new[0] == 128)
in_short_chunks = flips(lambda new, lens, **call: len(new) == 1 and new[0] == 7 and lens[0] < 100)
past_a_split_edge = flips(lambda new, lens, **call: len(new) == 1 and new[0] == 1 and lens[0] == 4097)
in_large_batches = flips(lambda new, **call: len(new) > 128)
by_order = flips(lambda lens, **call: len(lens) > 1 and lens[0] > lens[-1])
by_page_size = flips(lambda page, **call: page == 48)
cascades = flips(lambda table, **call: len(table) > 1 and table[0, 0] == table[1, 0])


def assumes_pages_in_order(q, k, v, table, starts, lens):
    return exact(q, k, v, (table[:, :1] + torch.arange(table.shape[1]).to(table)) % len(k), starts, lens)


def weighs_stale_values_by_zero(q, k, v, table, starts, lens):
    return exact(q, k, v, table, starts, lens) + 0 * v[table[0, (lens[0] - 1) // k.shape[1]], -1, :1]


def scribbles_on_q(q, *rest):
    out = exact(q, *rest)
    q.zero_()
    return out


def scribbles_on_lengths(*args):
    out = exact(*args)
    args[5].add_(1)
    return out


def wrong_scale(*args):
    return exact(*args, scale=0.1)


def forgets_the_window_on_a_hit(q, k, v, table, starts, lens, window=0):
    return exact(q, k, v, table, starts, lens, window=window if len(q) == lens.sum() else 0)


def raises(q, k, v, table, starts, lens):
    assert k.shape[1] != 48, "odd pages"
    return exact(q, k, v, table, starts, lens)


def aborts(q, k, v, table, starts, lens):
    return os._exit(9) if len(lens) > 200 else exact(q, k, v, table, starts, lens)


def hangs(q, k, v, table, starts, lens):
    time.sleep(600)


def declines(q, k, v, table, starts, lens):
    raise NotImplementedError("not today")


def store(k, v, k_pages, v_pages, slots):
    k_pages.flatten(0, 1)[slots], v_pages.flatten(0, 1)[slots] = k, v


def store_without_values(k, v, k_pages, v_pages, slots):
    store(k, k, k_pages, v_pages, slots)


def rope(k, v, k_pages, v_pages, slots, positions, table, interleaved):
    cos, sin = table[positions, :, None].double().unbind(1)
    a, b = k.double().chunk(2, 2)
    store(torch.cat([a * cos - b * sin, b * cos + a * sin], 2).to(k.dtype), v, k_pages, v_pages, slots)


def lookup(cached, page_size):
    index = kvbench.RadixIndex(page_size)
    for entry in cached:
        index.insert(*entry)
    return lambda scope, tokens: index.match(scope, tokens).tolist()


def lookup_without_tenants(cached, page_size):
    match = lookup(cached[:-1], page_size)
    return lambda scope, tokens: match(cached[0][0], tokens)
