"""Check this checkout on the GPU, or with small cases on the CPU, and write one archive."""

import signal
import sys
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.archive import create_summary, write_archive, write_summary
from benchmarks.gpu_check.executor import GRACE_SECONDS, Executor, Status, StepResult, get_log_path
from benchmarks.gpu_check.steps import GROUPS, Step, create_steps, select_steps
from kvbench.arguments import Parser
from kvbench.bench import values
from kvbench.bench.worker import Crash, Worker
from kvbench.errors import BadInput
from kvbench.report import render
from kvbench.report.blocks import table

SHUTDOWN_SECONDS = GRACE_SECONDS + 2  # reserved for stopping the last step and writing the archive
MAX_LISTED_FAILURES = 8


def create_parser() -> Parser:
    parser = Parser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--time-limit", default="9m", metavar="TIME", help="such as 300s or 20m (default: 9m)")
    parser.add_argument("--only", default=",".join(GROUPS), metavar="STEPS", help="a subset of %(default)s")
    parser.add_argument("--seed", default="1", help="selects the cases of breadth (default: 1)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: gpu-check-<UTC time>.tar.gz")
    return parser


def run_check(
    executor: Executor, steps: list[Step], time_limit: float, machine: dict[str, Any], archive_path: Path
) -> list[StepResult]:
    """Run the steps that fit `time_limit` seconds. The archive is rewritten after each one."""
    selected_steps = select_steps(steps, time_limit)
    results = {
        step.name: StepResult(step.group, step.name, Status.INTERRUPTED if step in selected_steps else Status.DROPPED)
        for step in steps
    }

    def save_results() -> None:
        directory = executor.output_directory
        write_summary(directory, create_summary(directory, machine, list(results.values())))
        write_archive(archive_path, directory)

    save_results()
    for result in executor.run_steps(selected_steps):
        results[result.name] = result
        print(f"{result.name}: {result.status} in {result.seconds:.0f} s", file=sys.stderr)
        save_results()
    return list(results.values())


def format_results(results: list[StepResult], output_directory: Path) -> str:
    rows = []
    for group in dict.fromkeys(result.group for result in results):
        group_results = [result for result in results if result.group == group]
        counts = Counter(result.status for result in group_results)
        statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
        rows.append([group, statuses, round(max(result.seconds for result in group_results))])
    failures = [
        [result.name, result.status, read_last_line(output_directory, result.name)[:90]]
        for result in results
        if result.status in (Status.FAILED, Status.TIMED_OUT)
    ]
    sections = {
        "Steps": table(["step", "processes", "longest, s"], rows),
        "Failures": table(["process", "status", "last output"], failures[:MAX_LISTED_FAILURES]),
    }
    return render.text(sections)


def read_last_line(output_directory: Path, step_name: str) -> str:
    for stream in ("stdout", "stderr"):
        text = get_log_path(output_directory, step_name, stream).read_text(errors="replace")
        failure_lines = [line for line in text.splitlines() if line.startswith("FAILED") or '"FAIL"' in line]
        if lines := failure_lines or text.strip().splitlines():
            return lines[-1].strip()
    return ""


def main() -> int:
    start_time = time.monotonic()
    arguments = create_parser().parse_args()
    time_limit = values.duration("time limit", arguments.time_limit) / 1e6
    groups = [values.choice("step", name, GROUPS) for name in values.listed("--only", arguments.only)]
    seed = values.count("seed", arguments.seed, 0, 2**32 - 1)
    archive_path = (arguments.out or Path(f"gpu-check-{datetime.now(UTC):%Y%m%d-%H%M%S}.tar.gz")).expanduser()
    if archive_path.exists() or not archive_path.parent.is_dir():
        raise BadInput(f"--out {archive_path} must be a new file in a directory that exists")

    with Worker() as worker:
        machine, impls = worker.call("bench.machine.describe", timeout=time_limit)
    steps = [step for step in create_steps(machine["device"] == "cuda", impls, seed) if step.group in groups]
    with tempfile.TemporaryDirectory() as directory:
        executor = Executor(Path(directory), start_time + time_limit - SHUTDOWN_SECONDS)
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: executor.interrupted.set())
        results = run_check(executor, steps, time_limit, machine, archive_path)
        print(format_results(results, Path(directory)))
    device = machine["gpu"] or "a CPU, with small cases"
    print(f"\nRan on {device} in {time.monotonic() - start_time:.0f} s. Archive: {archive_path}")
    if executor.interrupted.is_set():
        return 130
    statuses = {result.status for result in results}
    if statuses & {Status.FAILED, Status.TIMED_OUT}:
        return 1
    return 3 if Status.DROPPED in statuses else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BadInput, Crash, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(2)
