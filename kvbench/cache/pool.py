"""Who holds which page: reference counts, publication and LRU eviction."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from kvbench.cache.index import PrefixIndex, Scope
from kvbench.errors import DoesNotFit


@dataclass(eq=False)
class Lease:
    """A request's hold on its pages. The first `hit` tokens were found in the cache."""

    scope: Scope
    pages: list[int]
    hit: int


class PagePool:
    """Each page is free, in use by leases, or idle: cached, held by no one and next in line for eviction.

    Whoever holds a cached page holds all pages before it, and lets go from the end. So a page always goes idle before
    the one that it follows, and the oldest idle page is always the end of a prefix.
    """

    def __init__(self, pages: int, index: PrefixIndex) -> None:
        self.size, self.index = pages, index
        self.free = list(range(pages - 1, -1, -1))
        self.idle: OrderedDict[int, None] = OrderedDict()
        self.holders: dict[int, int] = {}
        self.evictions = 0
        self._cached: set[int] = set()

    def admit(self, scopes: Sequence[Scope], prompts: Sequence[np.ndarray], growth: int = 0) -> list[Lease]:
        """Hold pages for a batch of prompts that will each grow by `growth` tokens. A refusal changes nothing."""
        size = self.index.page_size
        # The last token is always computed, because its logits are not cached.
        hits = [self.index.match(scope, prompt[:-1]).tolist() for scope, prompt in zip(scopes, prompts, strict=True)]
        needs = [-(-(len(prompt) + growth) // size) - len(hit) for prompt, hit in zip(prompts, hits, strict=True)]
        held = list(chain.from_iterable(hits))
        spare = len(self.free) + len(self.idle) - len(self.idle.keys() & held)
        if sum(needs) > spare:
            raise DoesNotFit(f"the batch needs {sum(needs)} more pages; {spare} of the pool's {self.size} can be had")
        for page in held:
            self._hold(page)
        return [
            Lease(scope, hit + [self._take() for _ in range(need)], len(hit) * size)
            for scope, hit, need in zip(scopes, hits, needs, strict=True)
        ]

    def publish(self, lease: Lease, written: np.ndarray) -> None:
        """Offer the whole pages of these tokens for reuse, once their keys and values are stored in every layer.

        Where another request got there first, the lease moves to that one's pages, which hold the same bytes.
        """
        for i, page in enumerate(self.index.insert(lease.scope, written, lease.pages).tolist()):
            self._cached.add(page)
            if page != lease.pages[i]:
                self._hold(page)
                self._drop(lease.pages[i])
                lease.pages[i] = page

    def release(self, lease: Lease) -> None:
        while lease.pages:
            self._drop(lease.pages.pop())

    def _take(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.idle.popitem(last=False)
            self.index.remove(page)
            self._cached.remove(page)
            self.evictions += 1
        self.holders[page] = 1
        return page

    def _hold(self, page: int) -> None:
        self.idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def _drop(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            del self.holders[page]
            if page in self._cached:
                self.idle[page] = None
            else:
                self.free.append(page)
