"""What every prefix index offers."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from kvbench.errors import BadInput


class Scope(NamedTuple):
    """Everything besides the tokens that decides whether pages may be reused. No hit crosses scopes."""

    model: str
    tenant: str = ""


class PrefixIndex(Protocol):
    """Maps whole pages of tokens, and all that came before them, to the pages that hold their keys and values."""

    page_size: int

    def match(self, scope: Scope, tokens: Any) -> np.ndarray:
        """The pages of the longest cached prefix of `tokens`."""

    def insert(self, scope: Scope, tokens: Any, pages: Any) -> np.ndarray:
        """Record the whole pages of `tokens`. Returns the pages that now stand for them: the first writer's."""

    def remove(self, page: int) -> None:
        """Forget a page that no cached page follows."""


def unrecorded(pages: np.ndarray, known: int, whole: int, recorded: dict[int, Any]) -> list[int]:
    """The pages that an insert adds after `known` matched ones, refusing any that would stand for two things."""
    if len(pages) < whole:
        raise BadInput(f"the tokens fill {whole} pages but {len(pages)} are given")
    fresh = pages[known:whole].tolist()
    seen: set[int] = set()
    for page in fresh:
        if page < 0:
            raise BadInput(f"page {page} is negative")
        if page in recorded or page in seen:
            raise BadInput(f"page {page} already holds other tokens")
        seen.add(page)
    return fresh
