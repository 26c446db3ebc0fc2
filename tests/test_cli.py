"""The command line, end to end."""

import csv
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from kvbench.arguments import parser
from kvbench.bench.cases import IMPLEMENTATIONS
from kvbench.bench.worker import Worker
from kvbench.cli import main
from kvbench.kernels.target import INTERPRETED
from kvbench.peers import PEERS

ROOT = Path(__file__).parents[1]
STORES = ["--op", "store", "--impl", "reference", "--new", ",".join(map(str, range(1, 13)))]
GPU_DEFAULTS = """
import os
if os.environ.get("KVBENCH_TEST_DEFAULTS") == "cuda":
    import kvbench.bench.sweep as sweep
    resolve = sweep.resolve
    sweep.resolve = lambda given, flags, device: resolve(given, flags, "cuda")
"""


@pytest.fixture(autouse=True, params=["native", pytest.param("cuda", marks=pytest.mark.slow)])
def sweep_defaults(request, monkeypatch):
    """make test-slow repeats these tests with a GPU's default sizes, on any device."""
    monkeypatch.setenv("KVBENCH_TEST_DEFAULTS", request.param)


def start(folder, *args, planted="", **options):
    """`planted` is code that runs first in each worker process."""
    (folder / "sitecustomize.py").write_text(
        f"import sys\nif 'kvbench.bench.worker' in str(sys.orig_argv):\n exec({planted!r})" + GPU_DEFAULTS
    )
    command = [sys.executable, "-m", "kvbench", "run", "--model", "tiny", "--out", "out", *args]
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    return subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes, **options)


def run(folder, *args, **options):
    process = start(folder, *args, **options)
    out, err = process.communicate()
    assert "Traceback" not in err, err
    return process.returncode, out, err


def restore_sigint():
    """A shell starts background jobs with SIGINT ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def rows(folder, name="results.csv"):
    return list(csv.DictReader((folder / "out" / name).read_text().splitlines()))


def test_every_operation(tmp_path):
    code, out, _ = run(tmp_path, "--prefix", "20", "--new", "3", "--batch", "2")
    assert code == 0 and "report.html" in out
    for impl in ("reference", "triton"):
        own = [row for row in rows(tmp_path) if row["impl"] == impl]
        assert [row["op"] for row in own] == list(IMPLEMENTATIONS)
        for row in own:
            assert [row[key] for key in ("status", "mismatches", "prefix_len", "shared_len")] == [
                "exact",
                "0",
                "20",
                "0",
            ]
            untimed = impl == "triton" and INTERPRETED
            assert (row["median_us"] == "") == untimed == ("interpreter" in row["reason"])
    about = json.loads((tmp_path / "out/run.json").read_text())
    assert about["format"] == 1 and about["versions"]["triton"] and min(about["ceilings"].values()) > 0
    samples = [json.loads(line) for line in (tmp_path / "out/samples.jsonl").read_text().splitlines()]
    assert [len(line["median_us"]) for line in samples] == [
        int(row["samples"]) for row in rows(tmp_path) if row["samples"]
    ]
    assert {row["result"] for row in rows(tmp_path, "controls.csv")} == {"differs", "measured"}
    assert "<img" in (tmp_path / "out/report.html").read_text()

    before = {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    code, _, err = run(tmp_path, "--prefix", "21", "--new", "3", "--batch", "2")
    assert code == 2 and "different run" in err
    assert before == {file: file.read_bytes() for file in (tmp_path / "out").iterdir()}


def test_a_dry_run_lists_cases_and_memory_and_writes_nothing(tmp_path):
    code, out, _ = run(tmp_path, "--op", "decode", "--prefix", "1023,4095", "--budget", "2MiB", "--dry-run")
    assert code == 0 and "2 cases" in out and not (tmp_path / "out").exists()
    fits, too_large = (line for line in out.splitlines() if line.startswith("decode"))
    assert "  1 MiB" in fits and "reference, triton" in fits and "  4 MiB" in too_large and "oom" in too_large


def test_doctor_names_the_kernel_and_every_peer(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in out and ("interpreter" in out) == INTERPRETED
    lines = {line.split()[0]: line for line in out.splitlines() if line}
    assert all(re.search("ready$|pip install|with torch|as for", lines[peer]) for peer in PEERS)


def test_each_help_has_an_example_and_imports_nothing_heavy():
    (commands,) = (action.choices for action in parser()._actions if action.dest == "command")
    for name, command in commands.items():
        examples = re.findall(r"^  kvbench (.*)", command.format_help(), re.MULTILINE)
        assert {parser().parse_args(example.split()).command for example in examples} == {name}
    program = "import sys, kvbench.cli; assert not {'numpy', 'torch', 'pandas', 'matplotlib'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_a_worker_that_is_killed_from_outside_gets_one_more_try(tmp_path):
    planted = """if True:
        import os, kvbench.bench.measure as m
        measure = m.measure
        m.measure = lambda *a: measure(*a) if os.path.exists("once") else os.mkdir("once") or os.kill(os.getpid(), 9)
    """
    assert run(tmp_path, "--op", "store", "--impl", "reference", "--new", "1", planted=planted)[0] == 0
    assert (tmp_path / "once").exists() and rows(tmp_path)[0]["status"] == "exact"


@pytest.mark.parametrize(
    "fault", ["sys.modules['kvbench.kernels.hopper'] = None", "import kvbench.kernels.hopper as h; h.attend = None"]
)
def test_if_the_hopper_kernel_fails_the_portable_one_runs_and_the_row_says_so(tmp_path, fault):
    planted = f"""if True:
        import sys, kvbench.kernels.target as target
        chip = target.chip
        target.chip = lambda device: chip(device)._replace(arch=90)
        {fault}
    """
    assert run(tmp_path, "--op", "decode", "--impl", "triton", "--prefix", "40", planted=planted)[0] == 0
    (row,) = rows(tmp_path)
    assert (row["status"], row["kernel"]) == ("exact", "portable") and "Hopper kernel does not compile" in row["reason"]


def test_what_cannot_run_is_a_row(tmp_path):
    flags = "--op decode --impl reference,radix --prefix 8,40 --shared 16 --budget 16KiB,1MiB --page-size 16"
    assert run(tmp_path, *flags.split())[0] == 0
    assert [row["status"] for row in rows(tmp_path)] == [*["skipped"] * 4, "oom", "skipped", "exact", "skipped"]


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (["--prefix", "1000000k"], "1000000k"),
        (["--budget", "12"], "12 bytes"),
        (["missing.toml"], "missing.toml"),
        (["--colour", "red"], "--colour"),
        (["--op", "store", "--impl", "fa3"], "'fa3' has no store"),
        (["--impl", "nowhere.py:f"], "nowhere.py"),
        (["--op", "two\nlines"], "two"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, args, named):
    code, out, err = run(tmp_path, *args)
    assert (code, out, err.count("\n")) == (2, "", 1) and named in err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("stop", ["interrupt", "kill", "full disk"])
def test_a_stopped_run_keeps_its_rows_and_resumes(tmp_path, stop):
    if stop == "full disk":
        code, _, err = run(
            tmp_path, *STORES, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        )
        assert code == 2 and "samples.jsonl" in err
    else:
        stall = """if True:
            import time, kvbench.bench.measure as m
            measure = m.measure
            m.measure = lambda case, *rest: time.sleep(600) if case.new_len == 3 else measure(case, *rest)
        """
        process = start(tmp_path, *STORES, planted=stall, preexec_fn=restore_sigint)
        while process.poll() is None and not ((tmp_path / "out/results.csv").exists() and len(rows(tmp_path)) == 2):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGINT) if stop == "interrupt" else process.kill()
        # The pipes close only once the worker has gone too.
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == (130 if stop == "interrupt" else -signal.SIGKILL)
    kept = rows(tmp_path)
    assert 0 < len(kept) < 12 and run(tmp_path, *STORES)[0] == 0
    assert rows(tmp_path)[: len(kept)] == kept
    assert [int(row["new_len"]) for row in rows(tmp_path)] == list(range(1, 13))


@pytest.mark.parametrize(("fault", "reason"), [("os.abort()", "Aborted"), ("poison()", "illegal memory access")])
def test_a_fault_is_one_row_and_poisons_no_other(tmp_path, fault, reason):
    planted = f"""if True:
        import os, resource, torch, kvbench.kernels.store as kernel
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def poison(*args):
            torch.Tensor.clone = poison
            raise RuntimeError("CUDA error: an illegal memory access")
        store = kernel.store
        kernel.store = lambda k, *rest: {fault} if len(k) == 1 else store(k, *rest)
    """
    code, out, _ = run(tmp_path, "--op", "store", "--impl", "triton,reference", "--new", "1,2", planted=planted)
    assert code == 1 and reason in out
    assert [row["status"] for row in rows(tmp_path)] == ["error", "exact", "exact", "exact"]


def test_a_hung_kernel_is_one_error_row(tmp_path):
    planted = """if True:
        import time, kvbench.kernels.store as kernel
        store = kernel.store
        kernel.store = lambda k, *rest: time.sleep(600) if len(k) == 1 else store(k, *rest)
    """
    flags = "--op store --impl triton,reference --new 1 --timeout 15"
    code, out, _ = run(tmp_path, *flags.split(), planted=planted)
    assert code == 1 and "no answer in 15 s" in out
    assert [row["status"] for row in rows(tmp_path)] == ["error", "exact"]


def test_a_timeout_estimate_beyond_the_range_of_poll_is_accepted():
    with Worker() as worker:
        assert worker.call("errors.summary", ValueError("x"), timeout=1e12) == "ValueError: x"


def test_compile_only_writes_no_results(tmp_path):
    assert run(tmp_path, "--op", "decode", "--prefix", "9", "--compile-only")[0] == 0
    assert not (tmp_path / "out").exists()


def test_a_wrong_peer_does_not_fail_the_run_but_a_control_does(tmp_path):
    planted = "import kvbench.peers.sdpa as s; s._public = s._flash = lambda *a: lambda: a[-3].flatten(0, 1)"
    flags = ["--op", "decode", "--impl", "sdpa-flash", "--prefix", "9"]
    assert run(tmp_path, *flags, planted=planted)[0] == 0 and rows(tmp_path)[0]["status"] == "wrong"
    (tmp_path / "out/controls.csv").unlink()
    code, out, _ = run(
        tmp_path, *flags, planted="import kvbench.reference.rope as r; r.rotate = lambda x, *a: x.clone()"
    )
    assert code == 1 and "one position later" in out
