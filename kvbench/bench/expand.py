"""The cases that a sweep's tables multiply out to."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from kvbench.bench.cases import IMPLEMENTATIONS, Case
from kvbench.bench.draw import draw
from kvbench.bench.sweep import Table
from kvbench.errors import BadInput
from kvbench.model.prompts import tokenise

MAX_TOKENS, MAX_CASES = 2**28, 100_000
AXES = ("op", "model", "dtype", "batch", "prefix", "new", "shared", "page_size", "budget", "kv_dtype", "changed")


def expand(tables: list[Table], available: list[str]) -> dict[Case, list[str]]:
    """Each case once, with its implementations: those that its tables name, or else the `available` ones."""
    if (total := sum(math.prod(len(table.get(key, [None])) for key in AXES) for table in tables)) > MAX_CASES:
        raise BadInput(f"the sweep has {total} cases, and the limit is {MAX_CASES}")
    models = {model for table in tables for model in table["model"]}
    for a, b in itertools.combinations(models, 2):
        if a.name == b.name:
            raise BadInput(f"two different models are named {a.name!r}; rename one's file or folder")
    cases: dict[Case, list[str]] = {}
    for table in tables:
        for case in _cases(table):
            named = table.get("impl") or [impl for impl in IMPLEMENTATIONS[case.op] if impl in available]
            included = [impl for impl in named if impl not in table.get("exclude", [])]
            if named and not included:
                raise BadInput(f"exclude leaves no implementation of {case.op}; it had {', '.join(named)}")
            cases[case] = list(dict.fromkeys(cases.get(case, []) + included))
    refusals = [case.refusal() for case in cases]
    if all(refusals):
        raise BadInput(refusals[0] if refusals else "none of the random cases is of that op")
    return cases


def _cases(table: Table) -> Iterator[Case]:
    if "random" in table:
        if not {"prefill", "decode"} & set(table["op"]):
            raise BadInput("random cases are for the ops prefill and decode")
        yield from (case for case in draw(table) if case.op in table["op"])
        return
    if len(table.get("prompts", [])) > 1:
        raise BadInput("prompts must be one file")
    prompts = table["prompts"][0].prompts if "prompts" in table else []
    if prompts and ("request" not in table["op"] or any(table["shared"])):
        raise BadInput("prompts are for the op request, and what they share is up to their text")
    texts = {model: tokenise(prompts, model) for model in table["model"] if prompts and not model.missing()}
    for op, model, dtype, batch, prefix, new, shared, page, budget, kv_dtype, changed in itertools.product(
        *(table.get(key, [None]) for key in AXES)
    ):
        if kv_dtype not in ("auto", "fp8", dtype):
            raise BadInput(f"kv dtype {kv_dtype!r} must be fp8 or the same as dtype {dtype!r}")
        case = Case(op, model, dtype, batch, prefix, new, shared, page, 0, dtype if kv_dtype == "auto" else kv_dtype)
        if op == "request":
            case = replace(case, changed_at=changed)
        if op == "decode":
            case = replace(case, new_len=1)
        if op == "request" and model in texts:
            starts = range(0, len(prompts), batch)
            cases = [_with_texts(case, prompts[i].line, texts[model][i : i + batch]) for i in starts]
        else:
            cases = [replace(case, window=window) for window in _windows(case)]
        for case in cases:
            yield _budgeted(case, budget)


def _windows(case: Case) -> list[int]:
    """An operation on one layer runs once for each kind of layer that it can tell apart."""
    windows = sorted({kind.variant.window for kind in case.model.kinds})
    ropes = {kind.rope for kind in case.model.kinds}
    return windows if case.op in ("prefill", "decode") or (case.op == "rope" and len(ropes) > 1) else [0]


def _with_texts(case: Case, line: int, texts: list[tuple[int, ...]]) -> Case:
    """All but `new` tokens of each prompt are cached, and at least half, up to `prefix`. The row shows the longest."""
    cuts = [(text, min(case.prefix_len, max(len(text) - case.new_len, len(text) // 2))) for text in texts]
    longest, cached = max(cuts, key=lambda cut: len(cut[0]))
    return replace(
        case, batch=len(cuts), prefix_len=cached, new_len=len(longest) - cached, prompt=line, texts=tuple(cuts)
    )


def _budgeted(case: Case, budget: int | Fraction) -> Case:
    if case.batch * case.context > MAX_TOKENS:
        raise BadInput(f"batch {case.batch} of {case.context} tokens each is over the limit of {MAX_TOKENS} tokens")
    if isinstance(budget, Fraction):
        budget = math.ceil(budget * case.workload_pages) * case.page_size * case.model.token_bytes(case.kv_dtype)
    if budget:
        case.model.pool_pages(budget, case.page_size, case.kv_dtype)
    return replace(case, budget_bytes=budget)
