import json
import shlex
from pathlib import Path

import planted
import pytest
import torch

import kvbench
from kvbench.audit import audit
from kvbench.audit.checks import Check, Shape, checks
from kvbench.audit.examiner import Examiner, ulps
from kvbench.cli import main
from kvbench.plugins.loader import from_function

SHAPE = Shape("bf16", 2, 1, 64, 16, 0)
FAULTS = {
    "racy": "repeat",
    "on_a_tile_edge": "cut",
    "in_short_chunks": "chunk",
    "past_a_split_edge": "decode",
    "splits_long_decodes": "decode",
    "in_large_batches": "batch",
    "by_order": "batch",
    "by_page_size": "pages",
    "assumes_pages_in_order": "pages",
    "weighs_stale_values_by_zero": "stale",
    "cascades": "shared",
    "scribbles_on_q": "inputs",
    "scribbles_on_lengths": "inputs",
    "wrong_scale": "accuracy",
    "forgets_the_window_on_a_hit": "cut",
}
PLANTED = Path(planted.__file__)


def verify(capsys, name, *args):
    code = main(["verify", "--impl", f"{PLANTED}:{name}", "--heads", "2/1", "--head-dim", "64", "--json", *args])
    (report,) = json.loads(capsys.readouterr().out)
    assert code == (0 if report["exact"] else 1)
    return code, report["properties"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_under_its_property(name, monkeypatch):
    monkeypatch.setattr(audit, "SHRINK_SECONDS", 0)
    findings = audit.judge(Examiner(from_function(getattr(planted, name)), SHAPE).examine, checks(False, [16, 48], 0))
    assert findings[FAULTS[name]].verdict == "FAIL"
    if name != "racy":
        assert sum(finding.verdict == "FAIL" for finding in findings.values()) <= 3


@pytest.mark.parametrize(
    "kernel", [planted.exact, planted.fixed_splits, f"{PLANTED.parents[1]}/examples/my_attention.py:attention"]
)
def test_exact_kernels_pass(kernel):
    kvbench.assert_exact(kernel, heads=(2, 1), head_dim=64)


def test_the_assertion_says_what_failed():
    with pytest.raises(
        AssertionError, match=r"FAIL +page size and placement +1 of \d+ elements differ, by up to 1 ULPs"
    ):
        kvbench.assert_exact(planted.by_page_size, heads=(2, 1), head_dim=64)


def test_a_failure_is_shrunk_and_its_command_reproduces_it(capsys, monkeypatch):
    monkeypatch.setattr(audit, "SHRINK_SECONDS", 600)
    code, found = verify(capsys, "cascades")
    assert code == 1 and [name for name in found if found[name]["verdict"] != "pass"] == ["shared"]
    command = shlex.split(found["shared"]["command"])
    spans = Check.loads(command[-1]).call.spans
    assert len(spans) == 2 and min(start for _, start, _ in spans) == 16
    assert main(command[1:]) == 1 and found["shared"]["detail"] in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "where", "detail"), [("raises", "pages", "odd pages"), ("aborts", "batch", "exit code 9")]
)
def test_a_crash_is_a_finding_and_the_audit_goes_on(capsys, name, where, detail):
    code, found = verify(capsys, name)
    assert code == 1 and detail in found.pop(where)["detail"]
    assert {each["verdict"] for each in found.values()} == {"pass"}


def test_a_hang_is_a_finding(capsys):
    code, found = verify(capsys, "hangs", "--timeout", "1")
    assert code == 1 and sum("hung" in each["detail"] for each in found.values()) == 1


def test_a_kernel_that_declines_everything_does_not_pass(capsys):
    code, found = verify(capsys, "declines")
    assert code == 1 and {each["verdict"] for each in found.values()} == {"not checked"}


@pytest.mark.parametrize(("name", "code"), [("rope", 0), ("store_without_values", 1)])
def test_other_operations(capsys, name, code):
    assert verify(capsys, name)[0] == code


@pytest.mark.parametrize(
    "args",
    [["--heads", "10/4"], ["--heads", "4"], ["--case", "{}"], ["--timeout", "0"], ["--impl", f"{PLANTED}:absent"]],
)
def test_bad_input(capsys, args):
    assert main(["verify", *args, *["--impl", "reference"] * ("--impl" not in args)]) == 2
    assert capsys.readouterr().err.count("\n") == 1


def test_ulps_count_across_zero():
    a, b = torch.tensor([[1.0, 1 + 2**-7], [-0.0, 0.0], [-1.0, -1 - 2**-6], [-(2**-133), 2**-133]]).bfloat16().T
    assert ulps(a, b).tolist() == [1, 1, 2, 3]
