import csv
from pathlib import Path

import pandas as pd
import pytest
from stored import row, write

import kvbench
from kvbench import BadInput
from kvbench.cli import main
from kvbench.results import studies
from kvbench.results.folder import RunFolder, read_run

COMMITTED = Path(__file__).parents[1] / "results"


def test_a_write_that_was_cut_at_any_byte_resumes_to_the_same_files(tmp_path):
    rows, files = [row(1), row(2, reason='two\nlines, "é"')], [tmp_path / "samples.jsonl", tmp_path / "results.csv"]
    write(tmp_path, rows[:1])
    before = [file.read_bytes() for file in files]
    write(tmp_path, rows)
    after = [file.read_bytes() for file in files]
    states = [(after[0][:n], before[1]) for n in range(len(before[0]), len(after[0]), 7)]
    states += [(after[0], after[1][:n]) for n in range(len(before[1]), len(after[1]))]
    for state in states:
        for file, data in zip(files, state, strict=True):
            file.write_bytes(data)
        write(tmp_path, rows)
        assert [file.read_bytes() for file in files] == after


def test_a_file_that_a_spreadsheet_saved_reads_the_same_but_takes_no_more_rows(tmp_path):
    write(tmp_path, [row(1), row(2)])
    before, lines = read_run(tmp_path).rows, list(csv.reader((tmp_path / "results.csv").read_text().splitlines()))
    with (tmp_path / "results.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([*(["note", *line[::-1]] for line in lines), [""] * 5])
    assert read_run(tmp_path).rows == before
    with pytest.raises(BadInput, match="columns changed"):
        write(tmp_path, [row(3)])


@pytest.mark.parametrize("path", sorted(COMMITTED.glob("[!r]*/**/run.json")), ids=lambda path: path.parent.name)
def test_committed_runs_still_open_whole(path):
    run = read_run(path.parent, samples=True)
    assert len(run.rows) == len(path.with_name("results.csv").read_text().splitlines()) - 1
    assert len(run.samples) == sum(row["median_us"] is not None for row in run.rows) > 0
    assert run.controls and len(run.differences) == sum(bool(row["max_ulps"]) for row in run.rows)


@pytest.mark.parametrize("path", sorted(COMMITTED.glob("*/replay.json")), ids=lambda path: path.parent.name)
def test_committed_studies_still_open_whole(path):
    assert len(kvbench.load(path.parent)) == sum(len(result["rows"]) for result in studies.read(path.parent)) > 0


def test_a_folder_is_never_shared_or_overwritten(tmp_path):
    write(tmp_path / "run", [row(1)])
    with RunFolder(tmp_path / "run", {"cases": 1}), pytest.raises(BadInput, match="in use"):
        write(tmp_path / "run", [row(2)])
    with pytest.raises(BadInput, match=r"different run \(other cases\)"), RunFolder(tmp_path / "run", {"cases": 2}):
        pass
    for path, message in [(tmp_path, "not empty"), (tmp_path / "run/run.json", "is a file")]:
        with pytest.raises(BadInput, match=message):
            write(path, [])
    assert len(read_run(tmp_path / "run").rows) == 1


def test_load_gives_typed_columns_and_text_as_it_was(tmp_path):
    write(tmp_path, [row(1, "=1+1", budget_bytes=2**40 + 1), row(2, "NA", time=0, status="oom"), row(3, "007")])
    frame = kvbench.load(str(tmp_path))
    assert frame["model"].tolist() == ["=1+1", "NA", "007"] and frame.attrs["command"] == "kvbench run"
    assert frame["budget_bytes"][0] == 2**40 + 1 and frame["changed_at"].dtype == "Int64"
    assert frame["median_us"].isna().tolist() == [False, True, False]
    with pytest.raises(BadInput, match="holds no kvbench results"):
        kvbench.load(tmp_path / "nothing")


@pytest.mark.parametrize("separator", ",;\t")
def test_a_file_that_pandas_saved_again_reads_the_same(tmp_path, separator):
    before = read_run(write(tmp_path, [row(1, mismatches=3), row(2)])).rows
    pd.read_csv(tmp_path / "results.csv").to_csv(tmp_path / "results.csv", sep=separator)
    assert read_run(tmp_path).rows == before


@pytest.mark.parametrize(
    "damage",
    [
        dict(op="Decode"),
        dict(batch="1,024"),
        dict(batch=None),
        dict(median_us=-1.0),
        dict(p90_us=None),
        dict(gbps=float("inf")),
    ],
)
def test_a_value_that_no_run_writes_is_refused_by_line(tmp_path, damage):
    with pytest.raises(BadInput, match=f"line 3: {next(iter(damage))} .*is"):
        read_run(write(tmp_path, [row(1), row(2) | damage]))


def test_format_1_opens_whole(tmp_path):
    fixtures = Path(__file__).parent / "fixtures/format1"
    run = read_run(fixtures / "run", samples=True)
    assert [(row["impl"], row["status"], row["mismatches"]) for row in run.rows] == [
        ("reference", "exact", 0),
        ("triton", "exact", 0),
        ("transformers", "inexact", 40_738),
    ]
    assert (len(run.controls), len(run.samples), len(run.differences)) == (16, 2, 1)
    assert len(kvbench.load(fixtures / "run")) == 3
    assert main(["report", str(fixtures / "run"), str(fixtures / "traffic"), "--out", str(tmp_path)]) == 0
    assert "mooncake" in (tmp_path / "report.html").read_text().lower()
