"""The steps of a check, and which of them fit a time limit."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from kvbench.peers import ATTENTION_PEERS

ROOT = Path(__file__).resolve().parents[2]
KVBENCH = (sys.executable, "-m", "kvbench")
SMOKE_TESTS = ("attention", "attention-portable", "merge", "store", "rope", "matmul", "layers", "lookup")
# Estimated seconds alone on an H100, with compiled kernels.
SWEEP_SECONDS = {"headline": 90, "models": 90, "breadth": 120}
GROUPS = ("smoke", "tests", "verify", *SWEEP_SECONDS)  # in order of importance
FLASHINFER_MODELS = {"headline": "llama-3.1-8b", "models": "mistral-7b"}  # by sweep
CPU_SWEEP_FLAGS = "--model tiny --prefix 40 --new 3 --batch 2 --shared 0 --budget 0 --page-size 16 --seconds 0.01"
CPU_VERIFY_CASE = '{"property": "cut", "spans": [[0, 17, 40]], "length": 40}'


@dataclass(frozen=True)
class Step:
    """A command that runs in the output directory. Exclusive steps run one at a time, after all the others."""

    group: str
    name: str
    command: tuple[str, ...]
    estimated_seconds: float
    timeout_seconds: float
    exclusive: bool = False
    baseline: str = ""  # the baseline that it audits or compiles; the sweeps exclude it unless this step passes


def create_steps(on_gpu: bool, impls: list[str], seed: int) -> list[Step]:
    """All steps in order of importance, for the available `impls`. `seed` selects the cases of `breadth`."""
    steps = [
        Step("smoke", f"smoke-{name}", (sys.executable, "-m", "benchmarks.gpu_check.smoke", name), 30, 90)
        for name in SMOKE_TESTS
    ]
    steps.append(_create_test_step(on_gpu))
    attention_impls = [impl for impl in ("triton", "triton-portable", *ATTENTION_PEERS) if impl in impls]
    for impl in attention_impls:
        command = (*KVBENCH, "verify", "--impl", impl, "--json", *(() if on_gpu else ("--case", CPU_VERIFY_CASE)))
        steps.append(
            Step("verify", f"verify-{impl}", command, 150, 240, baseline=impl if impl in ATTENTION_PEERS else "")
        )
    for name, seconds in SWEEP_SECONDS.items():
        flags = ["--seconds", "0.05"] if on_gpu else CPU_SWEEP_FLAGS.split()
        if name == "breadth":
            # FlashInfer would compile for most of a minute at each new shape, and the other two are no baselines.
            flags += ["--seed", str(seed), "--exclude", "reference,triton-portable,flashinfer"]
            flags += [] if on_gpu else ["--random", "3"]
        command = (*KVBENCH, "run", name, *flags)
        if on_gpu:
            steps.append(Step(name, f"compile-{name}", (*command, "--compile-only"), 120, 240))
        if name in FLASHINFER_MODELS and "flashinfer" in impls:
            steps += [_create_flashinfer_step(name, op) for op in ("prefill", "decode")]
        command += ("--timeout", "120", "--out", name)
        steps.append(Step(name, name, command, seconds, 3 * seconds, exclusive=True))
    return steps


def _create_flashinfer_step(sweep_name: str, op: str) -> Step:
    """FlashInfer compiles on first use, so one small case keeps that out of the exclusive phase."""
    name = f"compile-{sweep_name}-flashinfer-{op}"
    flags = f"--impl flashinfer --model {FLASHINFER_MODELS[sweep_name]} --op {op} --prefix 8k --seconds 0.01"
    return Step(
        sweep_name, name, (*KVBENCH, "run", *flags.split(), "--out", f"logs/{name}"), 150, 240, baseline="flashinfer"
    )


def _create_test_step(on_gpu: bool) -> Step:
    command = [sys.executable, "-m", "pytest", "-v", "--durations=20", "--tb=short", "-p", "no:cacheprovider"]
    if on_gpu:
        worker_count = max(2, len(os.sched_getaffinity(0)) // 2)
        command += [str(ROOT / "tests"), "-m", "not slow and not host", "-n", str(worker_count), "--dist=worksteal"]
    else:
        command.append(str(ROOT / "tests/test_store.py"))
    return Step("tests", "tests", tuple(command), 180, 270)


def estimate_seconds(steps: list[Step]) -> float:
    concurrent_seconds = max((step.estimated_seconds for step in steps if not step.exclusive), default=0)
    return concurrent_seconds + sum(step.estimated_seconds for step in steps if step.exclusive)


def select_steps(steps: list[Step], time_limit: float) -> list[Step]:
    """Drop the least important groups until the estimate fits `time_limit` seconds. The first group always stays."""
    while estimate_seconds(steps) > time_limit and steps[-1].group != steps[0].group:
        steps = [step for step in steps if step.group != steps[-1].group]
    return steps
