"""Checks one case on each implementation, times those that pass, and makes their rows."""

import gc
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from kvbench.bench import machine, timer
from kvbench.bench.attention import Attention
from kvbench.bench.cases import Case
from kvbench.bench.lookup import Lookup
from kvbench.bench.memory import peak_bytes
from kvbench.bench.operation import Operation, Trial
from kvbench.bench.request import Request, weights_of
from kvbench.bench.rope import Rope
from kvbench.bench.store import Store
from kvbench.errors import Unsupported
from kvbench.kernels.attention import hopper_failures
from kvbench.plugins.loader import Implementation, load
from kvbench.results.table import Row
from kvbench.tensors import default_device

OPERATIONS: dict[str, type[Operation]] = {
    "prefill": Attention,
    "decode": Attention,
    "store": Store,
    "rope": Rope,
    "lookup": Lookup,
    "request": Request,
}
RATES = {"median_us": "gbps", "gather_us": "gather_gbps", "copy_us": "copy_gbps"}


def measure(
    case: Case, impls: list[str], seed: int, seconds: float, blame: Callable[[str | None, float], None]
) -> dict[str, Row]:
    """Each implementation's columns, with raw `timings` unless `seconds` is 0.

    `blame` receives the implementation that runs next, or None for all of them, and its timeout in seconds.
    """
    device = default_device()
    timeout = case.estimate_timeout(device.type)
    _tidy(case)
    try:
        operation = OPERATIONS[case.op](case, device, seed)
    except Exception as error:
        return {impl: _declined(error) for impl in impls}

    rows, trials, turns = {}, {}, dict[str, list[timer.Probe]]()
    for name in impls:
        blame(name, timeout)
        impl = load(name)
        try:
            with impl.active():
                trial = operation.check(impl)
                rows[name] = _judged(trial, impl.name == "triton" and case.op in ("prefill", "decode", "request"))
                if seconds and rows[name]["status"] in ("exact", "inexact") and not trial.interpreted:
                    rows[name]["peak_bytes"] = peak_bytes(trial.call, device)
                    main, *others = trial.probes()
                    probes, brief = timer.warm_up(main, seconds), min(seconds, timer.SECONDS_A_PROBE)
                    probes += [turn for probe in others for turn in timer.warm_up(probe, brief)]
                    turns[name], trials[name] = [partial(_within, impl, probe) for probe in probes], trial
            del trial
            if rows[name]["status"] == "wrong":
                operation = OPERATIONS[case.op](case, device, seed)  # it may have written to the inputs
        except Exception as error:
            rows[name] = _declined(error)
    blame(None, len(impls) * (timeout + 10 * seconds))
    if turns:
        samples = timer.sample(
            {**turns, "": timer.warm_up(timer.yardstick(device), min(seconds, timer.SECONDS_A_PROBE) / 3)}, seed
        )
        clocks = machine.clocks(device)
        for name, trial in trials.items():
            rows[name] |= _timed(trial, samples[name] | samples[""]) | clocks
    return rows


def _within(impl: Implementation, probe: timer.Probe) -> dict[str, float]:
    with impl.active():
        return probe()


def _tidy(case: Case) -> None:
    """Give back what earlier cases held, so that whether this one fits does not depend on them."""
    if case.op != "request":
        weights_of.cache_clear()
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def _declined(error: Exception) -> Row:
    """The row for an expected failure. Any other may have harmed the device, and ends this process."""
    if isinstance(error, Unsupported):
        return {"status": "skipped", "reason": str(error)}
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
        return {"status": "oom", "reason": ". ".join(str(error).split(". ")[:2])}
    raise error


def _judged(trial: Trial, falls_back: bool) -> Row:
    verdict = trial.verdict
    status, reason = verdict.judge()
    notes = [reason, trial.note, "checked in Triton's interpreter, not timed" if trial.interpreted else ""]
    notes += [f"the portable kernel ran, because {failure}" for failure in hopper_failures if falls_back]
    checks = {key: getattr(verdict, key) for key in ("mismatches", "elements", "max_error", "error_limit", "digest")}
    checks |= verdict.differences.columns()
    return {"status": status, "reason": "; ".join(filter(None, notes)), **checks, **trial.facts}


def _timed(trial: Trial, timings: dict[str, list[float]]) -> Row:
    row: Row = {column: float(np.median(samples)) for column, samples in timings.items()}
    row["p10_us"], row["p90_us"] = np.percentile(timings["median_us"], [10, 90]).tolist()
    row |= {RATES[column]: size / row[column] / 1e3 for column, size in trial.traffic.items() if column in row}
    if trial.flops:
        row["tflops"] = trial.flops / row["median_us"] / 1e6
    return row | {"samples": len(timings["median_us"]), "timings": timings}
