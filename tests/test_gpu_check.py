"""`make gpu-check` and `make gpu-import`, without a GPU."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import stored

from benchmarks.gpu_check import archive, publish, smoke
from benchmarks.gpu_check.__main__ import format_results, run_check
from benchmarks.gpu_check.executor import Executor, Status, StepResult
from benchmarks.gpu_check.steps import GROUPS, ROOT, SMOKE_TESTS, Step, create_steps, select_steps
from kvbench.arguments import parser
from kvbench.errors import BadInput
from kvbench.peers import PEERS
from kvbench.results.folder import read_run

MACHINE = {"gpu": "NVIDIA H100 80GB HBM3"}
CPU_ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def create_step(name, program, timeout_seconds=60, **options):
    return Step(name, name, (sys.executable, "-c", program), 1, timeout_seconds, **options)


def run_steps(tmp_path, steps, time_limit=600):
    executor = Executor(tmp_path / "output", time.monotonic() + time_limit)
    return run_check(executor, steps, 600, MACHINE, tmp_path / "check.tar.gz")


def read_statuses(archive_path):
    directory = archive_path.with_name("extracted")
    archive.extract_archive(archive_path, directory)
    return {name: step["status"] for name, step in archive.read_summary(directory)["steps"].items()}


def call_make(target, arguments):
    command = ["make", target, f"ARGS={arguments}", f"INSTALLED_PYTHON={sys.executable}"]
    return subprocess.run(command, cwd=ROOT, env=CPU_ENVIRONMENT, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    root = tmp_path / "checkout"
    (root / "docs").mkdir(parents=True)
    for name in ("README.md", "docs/measurements.md"):
        (root / name).write_text(f"before\n{publish.START_MARKER}\nstale\n{publish.END_MARKER}\nafter\n")
    return root


def test_the_check_and_the_import_run_on_a_cpu(tmp_path, checkout):
    process = call_make("gpu-check", f"--out {tmp_path}/check.tar.gz --time-limit 20m")
    assert process.returncode == 0, process.stdout + process.stderr
    assert len(process.stdout.splitlines()) <= 24
    statuses = read_statuses(tmp_path / "check.tar.gz")
    assert set(statuses.values()) == {"passed"}
    assert {name.partition("-")[0] for name in statuses} == set(GROUPS)

    process = call_make("gpu-import", f"{tmp_path}/check.tar.gz --root {checkout}")
    assert process.returncode == 0, process.stderr
    for name in ("headline", "models", "breadth"):
        run = read_run(checkout / "results/cpu-check" / name)
        assert "exact" in {row["status"] for row in run.rows if row["impl"] == "triton"}
        assert f"`{run.about['command']}`" in (checkout / "docs/measurements.md").read_text()
    assert "stale" in (checkout / "README.md").read_text()  # a CPU has no headline


def test_the_gpu_steps_are_valid_commands():
    steps = create_steps(True, ["triton", "triton-portable", *PEERS], 1)
    for step in steps:
        if step.command[2] == "kvbench":
            assert parser().parse_args(step.command[3:]).command in ("run", "verify")
    assert [step.name for step in steps if step.exclusive] == ["headline", "models", "breadth"]
    assert set(SMOKE_TESTS) == set(smoke.CHECKS)


def test_a_smoke_test_fails_on_a_wrong_result():
    with pytest.raises(SystemExit, match="relative error"):
        smoke.check_kernel(lambda ops, noise: noise(4, 64) * (2 if ops.name == "triton" else 1))


@pytest.mark.parametrize(("time_limit", "group_count"), [(540, 6), (400, 5), (200, 3), (1, 1)])
def test_the_least_important_steps_are_dropped_first(time_limit, group_count):
    steps = select_steps(create_steps(True, ["triton"], 1), time_limit)
    assert list(dict.fromkeys(step.group for step in steps)) == list(GROUPS[:group_count])


def test_a_failure_or_a_hang_does_not_stop_other_steps(tmp_path):
    hang = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    steps = [
        create_step("hangs", hang, timeout_seconds=1),
        create_step("fails", "raise SystemExit('wrong barrier')"),
        create_step("inexact", 'print(\'[{"impl": "fa3"}]\'); raise SystemExit(1)', baseline="fa3"),
        create_step("crashes", "raise SystemExit(1)", baseline="fa2"),
        create_step("passes", "import sys; assert sys.argv[1:] == ['--exclude', 'fa2']", exclusive=True),
    ]
    results = run_steps(tmp_path, steps)
    assert list(read_statuses(tmp_path / "check.tar.gz").values()) == [
        "timed out",
        "failed",
        "passed",
        "failed",
        "passed",
    ]
    assert "wrong barrier" in format_results(results, tmp_path / "output")


def test_exclusive_steps_start_after_all_others_have_ended(tmp_path):
    steps = [
        create_step("timed", "import os; os.rmdir('done')", exclusive=True),
        create_step("concurrent", "import os, time; time.sleep(0.5); os.mkdir('done')"),
    ]
    assert [result.status for result in run_steps(tmp_path, steps)] == [Status.PASSED] * 2


def test_the_deadline_stops_one_step_and_drops_the_next(tmp_path):
    steps = [create_step(name, "import time; time.sleep(600)", exclusive=True) for name in ("first", "second")]
    results = run_steps(tmp_path, steps, time_limit=3)
    assert read_statuses(tmp_path / "check.tar.gz") == {"first": "timed out", "second": "dropped"}
    assert "1 dropped" in format_results(results, tmp_path / "output")


def test_a_terminated_check_leaves_an_archive(tmp_path):
    archive_path = tmp_path / "check.tar.gz"
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--only", "models", "--out", archive_path]
    process = subprocess.Popen(command, cwd=ROOT, env=CPU_ENVIRONMENT)
    while process.poll() is None and not archive_path.exists():
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 130
    assert read_statuses(archive_path) == {"models": "interrupted"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--only smok", "'smok'"), ("--time-limit 0", "time limit"), ("--out README.md", "must be a new file")],
)
def test_bad_arguments_are_named(arguments, message):
    process = call_make("gpu-check", arguments)
    assert process.returncode and message in process.stderr and "Traceback" not in process.stderr


def create_archive(tmp_path, sweep_name, status=Status.PASSED, time_us=10.0, machine=MACHINE):
    """A synthetic sweep in which fa3 takes 5 us and is inexact, and fa3-one-split takes 40 us and is exact."""
    directory = tmp_path / "source"
    shutil.rmtree(directory, ignore_errors=True)
    rows = [
        stored.row(64, time=time_us),
        stored.row(64, time=5.0, impl="fa3", status="inexact"),
        stored.row(64, time=40.0, impl="fa3-one-split"),
    ]
    (stored.write(directory / sweep_name, rows) / "report.html").touch()
    results = [StepResult(sweep_name, sweep_name, status)]
    archive.write_summary(directory, archive.create_summary(directory, machine, results))
    archive.write_archive(tmp_path / "check.tar.gz", directory)
    return tmp_path / "check.tar.gz"


def test_generated_tables_report_wins_and_losses(tmp_path, checkout):
    for name in ("breadth", "headline"):
        directory = publish.import_archive(create_archive(tmp_path, name), checkout / "results")
    publish.regenerate_docs(checkout, directory)
    assert directory == checkout / "results/h100"
    for name in ("README.md", "docs/measurements.md"):
        text = (checkout / name).read_text()
        assert "| exact | 10 | fa3-one-split | 4.00x | fa3 | 0.50x |" in text
        assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "0.50x over the fastest baseline (1 cases)" in text
    assert "0.50x fa3" in (checkout / "docs/headline.svg").read_text()


def test_an_import_never_replaces_results_with_incomplete_or_foreign_ones(tmp_path, checkout):
    results_root = checkout / "results"
    directory = publish.import_archive(create_archive(tmp_path, "headline"), results_root)
    publish.import_archive(create_archive(tmp_path, "headline", Status.TIMED_OUT, time_us=99.0), results_root)
    archive_path = create_archive(tmp_path, "headline", time_us=99.0, machine={"gpu": "NVIDIA H100 PCIe"})
    with pytest.raises(BadInput, match="H100 PCIe"):
        publish.import_archive(archive_path, results_root)
    archive_path.write_bytes(archive_path.read_bytes()[:300])
    with pytest.raises(BadInput, match="not a complete gpu-check archive"):
        publish.import_archive(archive_path, results_root)
    assert read_run(directory / "headline").rows[0]["median_us"] == 10


def test_the_committed_tables_match_the_stored_results(checkout):
    for name in ("README.md", "docs/measurements.md"):
        shutil.copy(ROOT / name, checkout / name)
    (checkout / "results").symlink_to(ROOT / "results")
    publish.regenerate_docs(checkout, checkout / "results/none")
    assert (checkout / "docs/measurements.md").read_text() == (ROOT / "docs/measurements.md").read_text()
