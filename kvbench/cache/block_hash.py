"""A hash table of pages, keyed by a chained hash. A key only finds candidates: tokens and parent decide a hit."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from kvbench.cache.batch import integers
from kvbench.cache.index import Scope, unrecorded
from kvbench.errors import BadInput

# Odd 63-bit constants. Keys are int64 with wrapping arithmetic, which NumPy and Triton compute alike.
STEP, MIX = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D


def mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 31)) * MIX
    return x ^ (x >> 29)


@cache
def lane_weights(page_size: int) -> np.ndarray:
    return mix(np.arange(1, page_size + 1, dtype=np.int64) * STEP) | 1


def scope_seed(scope: Scope) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(scope).encode(), digest_size=8).digest(), "little", signed=True)


def chain(seed: int, tokens: np.ndarray, page_size: int) -> np.ndarray:
    """A key for each whole page. It is a running sum, so it covers all earlier pages yet needs no loop over them."""
    whole = len(tokens) // page_size
    sums = tokens[: whole * page_size].reshape(whole, page_size) @ lane_weights(page_size)
    return mix(sums + np.arange(whole, dtype=np.int64) * STEP).cumsum() + seed


@dataclass(eq=False, slots=True)
class Entry:
    key: int
    parent: int
    tokens: bytes
    page: int
    children: int = 0


class BlockHashIndex:
    """`key_mask` shortens the keys, which lets tests force collisions."""

    def __init__(self, page_size: int, key_mask: int = -1) -> None:
        self.page_size, self.key_mask = page_size, key_mask
        self.entries: dict[int, Entry] = {}
        # A scope's seed, and the negative number that stands as the parent of its first pages.
        self.roots: dict[Scope, tuple[int, int]] = {}
        self._buckets: dict[int, list[Entry]] = {}

    def match(self, scope: Scope, tokens: Any) -> np.ndarray:
        tokens = integers(tokens, "tokens", 1)
        return np.array(self._walk(scope, tokens)[0] if scope in self.roots else [], np.int32)

    def insert(self, scope: Scope, tokens: Any, pages: Any) -> np.ndarray:
        tokens, pages = integers(tokens, "tokens", 1), integers(pages, "pages", 1)
        if scope not in self.roots:
            self.roots[scope] = scope_seed(scope), -1 - len(self.roots)
        found, keys = self._walk(scope, tokens)
        for page in unrecorded(pages, len(found), len(keys), self.entries):
            i = len(found)
            parent = found[-1] if found else self.roots[scope][1]
            entry = Entry(keys[i], parent, tokens[i * self.page_size : (i + 1) * self.page_size].tobytes(), page)
            self.entries[page] = entry
            self._buckets.setdefault(entry.key, []).append(entry)
            if parent >= 0:
                self.entries[parent].children += 1
            found.append(page)
        return np.array(found, np.int32)

    def remove(self, page: int) -> None:
        entry = self.entries.get(page)
        if entry is None or entry.children:
            raise BadInput(f"page {page} is not the last page of a cached prefix")
        del self.entries[page]
        self._buckets[entry.key].remove(entry)
        if not self._buckets[entry.key]:
            del self._buckets[entry.key]
        if entry.parent >= 0:
            self.entries[entry.parent].children -= 1

    def _walk(self, scope: Scope, tokens: np.ndarray) -> tuple[list[int], list[int]]:
        """The matching pages, and the keys of all whole pages."""
        seed, parent = self.roots[scope]
        keys = (chain(seed, tokens, self.page_size) & self.key_mask).tolist()
        data, found = tokens.tobytes(), []
        for at, key in zip(range(0, len(data), 4 * self.page_size), keys, strict=False):
            for entry in self._buckets.get(key, ()):
                if entry.parent == parent and data.startswith(entry.tokens, at):
                    parent = entry.page
                    found.append(parent)
                    break
            else:
                break
        return found, keys
