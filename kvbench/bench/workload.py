"""The prompts of a `request` case: some to fill the cache, then rounds of questions.

With no budget there is one document for each request of the batch, and one round. Under a budget more documents
compete for the pool, and each round draws from them. A file's prompts make one round.
"""

from typing import NamedTuple

import numpy as np

from kvbench.bench.cases import DOCUMENTS, Case

Prompts = list[np.ndarray]


class Workload(NamedTuple):
    warming: list[Prompts]
    rounds: list[Prompts]
    known: list[int]  # how many leading tokens of each of the first round's prompts were seen while warming


def documents(case: Case, random: np.random.Generator, count: int, vocab: int) -> np.ndarray:
    """Prefixes that agree for `shared_len` tokens and then part."""
    texts = random.integers(vocab, size=(count, case.prefix_len), dtype=np.int32)
    texts[:, : case.shared_len] = texts[0, : case.shared_len]
    texts[:, case.shared_len : case.shared_len + 1] = np.arange(count)[:, None] % vocab
    return texts


def workload(case: Case, random: np.random.Generator, vocab: int) -> Workload:
    if case.texts:
        rounds = [[np.array(tokens, np.int32) for tokens, _ in case.texts]]
        known = [cached for _, cached in case.texts]
        warming = [[prompt[:cached] for prompt, cached in zip(rounds[0], known, strict=True)]]
    else:
        count = case.batch * (DOCUMENTS if case.budget_bytes else 1)
        texts = documents(case, random, count, vocab)
        # The first round asks for the documents that were cached last, so it must hit under any budget.
        picks = [np.arange(count - case.batch, count)]
        if case.budget_bytes:
            picks += [random.choice(count, case.batch, replace=False) for _ in range(max(3, 11 // case.batch))]
        tails = random.integers(vocab, size=(len(picks), case.batch, case.new_len), dtype=np.int32)
        rounds = [list(np.hstack([texts[pick], tail])) for pick, tail in zip(picks, tails, strict=True)]
        known = [case.prefix_len] * case.batch
        warming = [[texts[0, : case.shared_len]], *map(list, np.split(texts, count // case.batch))]
    if (at := case.changed_at) is not None:
        known = [min(cached, at) for cached in known]
        for prompt in (prompt for prompts in rounds for prompt in prompts):
            prompt[at : at + 1] = (prompt[at : at + 1] + vocab // 2) % vocab
    size = case.page_size
    warming = [[text[: len(text) // size * size] for text in texts if len(text) >= size] for texts in warming]
    return Workload(list(filter(None, warming)), rounds, known)
