"""Judges times from raw samples. All figures here are natural logarithms of ratios, new over base."""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

FALSE_ALARMS = 0.005  # for a whole report
MISSES = 0.025  # for a case that is slower by twice the threshold
# The standard deviation of drift that nothing shows: within one run, and between two.
PAIRED_DRIFT, RUN_DRIFT = 0.005, {"cuda": 0.01, "cpu": 0.02}
DRIFT_FREEDOM = 4  # it has heavy tails
SENSITIVITY = 5  # a kernel may move this many times as far as the drift that does show


class Change(NamedTuple):
    size: float
    variance: float  # from the samples alone
    freedom: float


def change(base: list[float], new: list[float]) -> Change:
    """The difference of 25% trimmed means, with Yuen's variance."""
    sides = [np.log(np.maximum(samples, 1e-9)) for samples in (base, new)]
    kept = [len(side) - 2 * int(0.25 * len(side)) for side in sides]
    size = stats.trim_mean(sides[1], 0.25) - stats.trim_mean(sides[0], 0.25)
    if min(kept) < 2:
        return Change(size, math.inf, 1)
    parts = [
        float(stats.mstats.winsorize(side, (0.25, 0.25)).var()) * len(side) / (count * (count - 1)) + 1e-12
        for side, count in zip(sides, kept, strict=True)
    ]
    return Change(size, sum(parts), sum(parts) ** 2 / sum(p**2 / (n - 1) for p, n in zip(parts, kept, strict=True)))


def visible_drifts(changes: list[Change], yardsticks: list[float]) -> list[float]:
    """How far the machine is seen to have moved between two runs, for each case.

    The yardstick is fixed work that was timed among each case's samples, so its change is the machine's. What differs
    by case and process shows in how the cases scatter, which a few real regressions do not widen.
    """
    machine = math.sqrt(np.mean(np.square(yardsticks)))
    scatter = stats.median_abs_deviation([c.size for c in changes], scale="normal") if len(changes) >= 5 else 0
    return [max(machine, scatter, abs(own)) for own in yardsticks]


def verdict(change: Change, drift: float, threshold: float, tests: int, visible: float = 0) -> tuple[str, float]:
    """A regression is past the threshold and beyond noise. A pass is within it, with twice as much ruled out.

    Also returns the margin of error. The number of `tests` is corrected for by Bonferroni's rule.
    """
    variance = change.variance + drift**2
    if math.isinf(variance):
        return "cannot tell", math.inf
    freedom = variance**2 / (change.variance**2 / change.freedom + drift**4 / DRIFT_FREEDOM)
    alarm, margin = stats.t.isf([FALSE_ALARMS / tests, MISSES], freedom) * math.sqrt(variance)
    alarm, margin = alarm + SENSITIVITY * visible, margin + visible
    if change.size > math.log1p(threshold):
        return "regression" if change.size > alarm else "cannot tell", margin
    return "pass" if change.size + margin < math.log1p(2 * threshold) else "cannot tell", margin
