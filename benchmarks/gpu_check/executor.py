"""Runs steps in subprocesses, each under its own timeout and a common deadline."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from benchmarks.gpu_check.steps import ROOT, Step

POLL_SECONDS = 0.1
GRACE_SECONDS = 3  # between SIGINT and SIGKILL


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    INTERRUPTED = "interrupted"
    DROPPED = "dropped"


@dataclass(frozen=True)
class StepResult:
    group: str
    name: str
    status: Status
    seconds: float = 0.0


def get_log_path(output_directory: Path, step_name: str, stream: str) -> Path:
    return output_directory / "logs" / f"{step_name}.{stream}"


def read_audit(output_directory: Path, step_name: str) -> dict | None:
    """The audit that a verify step printed, or None if it did not finish."""
    try:
        return json.loads(get_log_path(output_directory, step_name, "stdout").read_bytes())[0]
    except (FileNotFoundError, ValueError):
        return None


class Executor:
    """`deadline` is a value of time.monotonic. Setting `interrupted` stops the running steps and starts no others."""

    def __init__(self, output_directory: Path, deadline: float) -> None:
        self.output_directory = output_directory
        self.deadline = deadline
        self.interrupted = threading.Event()
        (output_directory / "logs").mkdir(parents=True, exist_ok=True)

    def run_steps(self, steps: list[Step]) -> Iterator[StepResult]:
        """Yield each step's result when it finishes."""
        exclusion_flags: list[str] = []
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            futures = {pool.submit(self._run_step, step): step for step in steps if not step.exclusive}
            for future in as_completed(futures):
                result, baseline = future.result(), futures[future].baseline
                if baseline and result.status != Status.PASSED and baseline not in exclusion_flags:
                    exclusion_flags += ["--exclude", baseline]
                yield result
        for step in steps:
            if step.exclusive:
                yield self._run_step(replace(step, command=(*step.command, *exclusion_flags)))

    def _run_step(self, step: Step) -> StepResult:
        start_time = time.monotonic()
        if self.interrupted.is_set():
            return StepResult(step.group, step.name, Status.INTERRUPTED)
        if start_time >= self.deadline:
            return StepResult(step.group, step.name, Status.DROPPED)
        process = self._start_process(step)
        deadline = min(start_time + step.timeout_seconds, self.deadline)
        while process.poll() is None and time.monotonic() < deadline and not self.interrupted.is_set():
            time.sleep(POLL_SECONDS)
        if process.returncode is None:
            status = Status.INTERRUPTED if self.interrupted.is_set() else Status.TIMED_OUT
        elif process.returncode == 0 or self._is_finished_baseline_audit(step):
            status = Status.PASSED
        else:
            status = Status.FAILED
        _stop_process_group(process)
        return StepResult(step.group, step.name, status, round(time.monotonic() - start_time, 1))

    def _is_finished_baseline_audit(self, step: Step) -> bool:
        """An inexact baseline makes verify exit 1. That is a result, not a failure."""
        return bool(step.baseline) and read_audit(self.output_directory, step.name) is not None

    def _start_process(self, step: Step) -> subprocess.Popen:
        # The step has another working directory, so relative entries are resolved here.
        inherited_paths = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *inherited_paths])}
        environment["PYTHONUNBUFFERED"] = "1"
        if not step.exclusive:
            environment["OMP_NUM_THREADS"] = "1"
        with (
            get_log_path(self.output_directory, step.name, "stdout").open("wb") as stdout,
            get_log_path(self.output_directory, step.name, "stderr").open("wb") as stderr,
        ):
            return subprocess.Popen(
                step.command,
                cwd=self.output_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                process_group=0,
            )


def _stop_process_group(process: subprocess.Popen) -> None:
    """SIGINT lets pytest print its failures. SIGKILL then leaves no descendant on the GPU."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(GRACE_SECONDS)
