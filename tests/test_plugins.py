import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import planted
import pytest
import torch
from helpers import DEVICE

from kvbench import BadInput, load_model
from kvbench.bench.cases import Case
from kvbench.bench.measure import measure
from kvbench.bench.memory import peak_bytes
from kvbench.model.config import from_config
from kvbench.plugins import loader, names

ROOT = Path(__file__).parents[1]
CASE = Case("prefill", load_model("tiny"), "bf16", 2, 40, 9, 0, 16, 0, "bf16")
KERNEL = """
import kvbench
def attend(q, k, v, table, starts, lens):
    import helper
    return kvbench.attention(q, k, v, table, starts, lens, impl="reference") * helper.FACTOR
"""


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kvbench.plugins.sandbox.scratch", str(tmp_path))
    loader.load.cache_clear()


def rows(*impls, **changes):
    return list(measure(replace(CASE, **changes), list(impls), 0, 0.01, lambda *progress: None).values())


def statuses(*impls, **changes):
    return [row["status"] for row in rows(*impls, **changes)]


def write(folder, factor):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "kernel.py").write_text(KERNEL)
    Path(folder, "helper.py").write_text(f"FACTOR = {factor}")


def commit():
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "change"]):
        subprocess.run(["git", *command], check=True)


@pytest.mark.parametrize(
    ("op", "good", "bad"),
    [
        ("store", "store", "store_without_values"),
        ("lookup", "lookup", "lookup_without_tenants"),
        ("decode", "exact", "wrong_scale"),
    ],
)
def test_each_signature(op, good, bad):
    assert statuses(f"{planted.__file__}:{good}", f"{planted.__file__}:{bad}", op=op) == ["exact", "wrong"]


def test_a_kernel_that_changes_its_inputs_harms_no_other():
    spoiler, after = rows("planted:scribbles_on_q", "reference")
    assert spoiler["status"] == "wrong" and after["digest"] == rows("reference")[0]["digest"]


def test_files_of_one_name_stay_apart():
    write("a", 1)
    write("b", 2)
    assert statuses("a/kernel.py:attend", "b/kernel.py:attend") == ["exact", "wrong"]
    assert "helper" not in sys.modules


def test_a_module_and_an_entry_point(monkeypatch, tmp_path):
    write(".", 1)
    info = tmp_path / "site/mine-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[kvbench.impls]\nmine = kernel:attend\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(names, "entry_points", names.entry_points.__wrapped__)
    assert statuses("kernel:attend", "mine") == ["exact", "exact"]


@pytest.mark.parametrize("impl", ["kernel.py:attend", "kernel:attend"])
def test_a_plug_in_at_a_revision(impl):
    write(".", 1)
    commit()
    write(".", 2)
    assert statuses(names.at_revision(impl, "."), names.at_revision(impl, "HEAD")) == ["wrong", "exact"]
    with pytest.raises(BadInput, match="nowhere"):
        names.at_revision(impl, "nowhere")


def test_our_kernels_at_a_revision():
    shutil.copytree(ROOT / "kernels", "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    source = Path("kernels/arithmetic.py")
    source.write_text(source.read_text().replace("div_rn(v_scale,", "div_rn(2 * v_scale,"))
    commit()
    assert statuses(names.at_revision("triton", "HEAD"), "triton") == ["wrong", "exact"]


def test_variants_reach_only_those_that_take_them_and_plans_stay_outside_the_call():
    Path("mine.py").write_text("""if True:
        from planted import exact
        def windowed(q, k, v, table, starts, lens, window=0, plan=None):
            return exact(q, k, v, *plan, window=window)
        windowed.plan = lambda q, k, v, *tables, window=0: [x.tolist() for x in tables]
        windowed.supports = {"page_sizes": [16], "dtypes": "bf16"}
    """)
    model = from_config(dict(model_type="mistral", hidden_size=512, num_attention_heads=8, sliding_window=5), "m")
    mine, plain = rows("mine.py:windowed", "planted:fixed_splits", model=model, window=5)
    assert (mine["status"], plain["reason"]) == ("exact", "it takes no `window` keyword")
    assert rows("mine.py:windowed", page_size=8)[0]["reason"] == "8 is not among the page_sizes that it supports"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(", "SyntaxError"),
        ("f = 3", "TypeError"),
        ("def f(q): pass", "needs 1 arguments"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_what_does_not_load_is_named(source, message):
    Path("bad.py").write_text(source)
    with pytest.raises(BadInput, match=rf"bad\.py:f.*{message}"):
        loader.load("bad.py:f")


def test_peak_memory_counts_what_lives_at_once():
    def call():
        for _ in range(3):
            torch.zeros(2**20, device=DEVICE).add_(1)[:5].view(-1)

    assert peak_bytes(call, DEVICE) == 2**22


def test_pytest_benchmark_gets_our_samples_and_can_gate_on_them(tmp_path):
    """The plug-in's clock is made up, so nothing here depends on real time."""
    (tmp_path / "one.toml").write_text('op = "store"\nmodel = "tiny"\nimpl = "reference"')
    (tmp_path / "fake.py").write_text("""if True:
        import os
        from kvbench.bench.operation import Operation
        Operation.timed = lambda *args: [lambda: {"median_us": float(os.environ["US"])}]
    """)

    def bench(us, *args):
        command = [
            sys.executable,
            "-m",
            "pytest",
            ROOT / "benchmarks",
            "-p",
            "fake",
            "--kvbench-config=one.toml",
            *args,
        ]
        return subprocess.run(
            command,
            env={key: value for key, value in os.environ.items() if "XDIST" not in key} | {"US": us, "PYTHONPATH": "."},
            capture_output=True,
        ).returncode

    assert bench("250", "--benchmark-autosave", "--benchmark-json=out.json") == 0
    (found,) = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert found["stats"]["median"] == pytest.approx(250e-6) and found["extra_info"]["status"] == "exact"
    assert bench("300", "--benchmark-compare", "--benchmark-compare-fail=median:10%") == 1
