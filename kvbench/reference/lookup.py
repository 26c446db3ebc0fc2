"""Longest cached prefix by a plain scan."""

from collections.abc import Iterable

import torch

from kvbench.cache.index import Scope


def scan(
    cached: Iterable[tuple[Scope, torch.Tensor, torch.Tensor]], scope: Scope, tokens: torch.Tensor, page_size: int
) -> torch.Tensor:
    """Compare `tokens` with every cached (scope, tokens, pages), and return the pages of the longest match."""
    best = torch.empty(0, dtype=torch.int32)
    for its_scope, its_tokens, its_pages in cached:
        if its_scope == scope:
            length = min(len(tokens), len(its_tokens))
            differences = (tokens[:length] != its_tokens[:length]).nonzero()
            whole = (int(differences[0]) if len(differences) else length) // page_size
            if whole > len(best):
                best = its_pages[:whole]
    return best
