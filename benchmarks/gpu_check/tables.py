"""Markdown tables and the headline plot of a stored check."""

from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.gpu_check.archive import read_summary
from benchmarks.gpu_check.steps import SWEEP_SECONDS
from kvbench.peers import ATTENTION_PEERS
from kvbench.report import answer, render, words
from kvbench.report.blocks import Bar, Bars, Block, Scale, Table, shown, table
from kvbench.results.folder import Run, read_run
from kvbench.results.table import Row

ATTENTION_OPS = ("prefill", "decode")
WORST_CASE_COUNT = 5
OTHER_COLUMNS = {
    "status": "Status",
    "median_us": "µs",
    "cold_us": "Cold, µs",
    "decode_us": "Decoded token, µs",
    "gbps": "GB/s",
    "hit_rate": "Hit rate",
}


class Comparison(NamedTuple):
    """The `triton` row of one attention case, and the fastest rows among its baselines."""

    label: str
    ours: Row
    fastest: Row
    fastest_exact: Row | None

    def get_speedup(self, baseline: Row | None) -> float | None:
        return None if baseline is None else baseline["median_us"] / self.ours["median_us"]


def compare_attention(run: Run) -> list[Comparison]:
    """A baseline counts as exact if it has no mismatch in any prefill or decode case of `run`."""
    rows = [row for row in run.rows if row["op"] in ATTENTION_OPS]
    exact_impls = answer.verdicts(rows)["exact"]
    label_columns = [name for name in words.telling(rows) if name != "op"]
    comparisons = []
    for case_rows in words.grouped((row for row in rows if row["median_us"]), words.CASE).values():
        case_rows.sort(key=lambda row: row["median_us"])
        ours = next((row for row in case_rows if row["impl"] == "triton"), None)
        baselines = [row for row in case_rows if row["impl"] in ATTENTION_PEERS]
        if ours and baselines:
            fastest_exact = next((row for row in baselines if row["impl"] in exact_impls), None)
            comparisons.append(Comparison(words.describe(ours, label_columns), ours, baselines[0], fastest_exact))
    return comparisons


def _create_comparison_table(comparisons: list[Comparison]) -> list[Block]:
    rows = []
    for comparison in comparisons:
        row = [comparison.label, comparison.ours["status"], comparison.ours["median_us"]]
        for baseline in (comparison.fastest_exact, comparison.fastest):
            row += [baseline and baseline["impl"], shown(comparison.get_speedup(baseline), words.ratio)]
        rows.append(row)
    return table(["Case", "triton", "µs", "Fastest exact baseline", "Speedup", "Fastest baseline", "Speedup"], rows)


def _create_rows_table(rows: list[Row]) -> list[Block]:
    label_columns = words.telling(rows)
    lines = ([words.describe(row, label_columns), row["impl"], *map(row.get, OTHER_COLUMNS)] for row in rows)
    return table(["Case", "Implementation", *OTHER_COLUMNS.values()], lines)


def _create_audit_table(audits: dict[str, Any]) -> list[Block]:
    rows = []
    for impl, audit in audits.items():
        by_verdict = words.grouped(
            ({"name": name, **value} for name, value in audit["properties"].items()), ["verdict"]
        )
        names = [", ".join(item["name"] for item in by_verdict.get((key,), [])) for key in ("FAIL", "not checked")]
        rows.append([impl, "yes" if audit["exact"] else "no", len(by_verdict.get(("pass",), [])), *names])
    return table(["Implementation", "Exact in verify", "Properties passed", "Failed", "Not checked"], rows)


def _describe_run(run: Run) -> str:
    versions = run.about["versions"]
    statuses = words.tally(row for row in run.rows if row["impl"] == "triton")
    return (
        f"{words.cards(run.rows)}, torch {versions.get('torch')}, Triton {versions.get('triton')}, "
        f"{run.about['started'][:10]}. Rows of triton: {', '.join(f'{count} {name}' for name, count in statuses)}."
    )


def _summarize_breadth(comparisons: list[Comparison]) -> list[Block]:
    if not comparisons:
        return []
    speedups = [comparison.get_speedup(comparison.fastest) or 0.0 for comparison in comparisons]
    sentences = [f"{words.ratio(geometric_mean(speedups))} over the fastest baseline ({len(speedups)} cases)"]
    if exact := [speedup for item in comparisons if (speedup := item.get_speedup(item.fastest_exact))]:
        sentences.append(f"{words.ratio(geometric_mean(exact))} over the fastest exact one ({len(exact)} cases)")
    ranked = sorted(comparisons, key=lambda item: item.get_speedup(item.fastest) or 0.0)
    text = f"Geometric mean speedup: {', and '.join(sentences)}. The worst cases:"
    return [text, *_create_comparison_table(ranked[:WORST_CASE_COUNT])]


def _format_blocks(blocks: list[Block]) -> str:
    return "\n\n".join(render.markdown_table(block) if isinstance(block, Table) else str(block) for block in blocks)


def format_device_section(directory: Path) -> str:
    summary = read_summary(directory)
    failed_steps = [name for name, step in summary["steps"].items() if step["status"] != "passed"]
    blocks: list[Block] = [
        f"### {render.escape_markdown(summary['machine']['gpu'] or 'CPU')}",
        f"Stored in `results/{directory.name}`. Failed steps: {', '.join(failed_steps) or 'none'}.",
        *_create_audit_table(summary["audits"]),
    ]
    for name in SWEEP_SECONDS:
        if not (directory / name).is_dir():
            continue
        run = read_run(directory / name)
        comparisons = compare_attention(run)
        blocks += [f"#### {name}", f"`{run.about['command']}`", _describe_run(run)]
        if name == "breadth":
            blocks += _summarize_breadth(comparisons)
            continue
        compared_rows = [comparison.ours for comparison in comparisons]
        other_rows = [
            row
            for row in run.rows
            if row["op"] not in ATTENTION_OPS or (row["impl"] == "triton" and row not in compared_rows)
        ]
        blocks += [*_create_comparison_table(comparisons), *_create_rows_table(other_rows)]
    return _format_blocks(blocks)


def format_headline(run: Run) -> str:
    row = run.rows[0]
    introduction = (
        f"Attention at {row['model']} shapes in {row['dtype']}. {_describe_run(run)} "
        "A speedup under 1x is a loss. A baseline is exact here if no case in the table changed its bits."
    )
    figure = "![Speedup over the fastest baseline in each case](docs/headline.svg)"
    return _format_blocks([introduction, *_create_comparison_table(compare_attention(run)), figure])


def create_headline_plot(run: Run, comparisons: list[Comparison]) -> Bars:
    bars = []
    for comparison in comparisons:
        speedup = comparison.get_speedup(comparison.fastest) or 0.0
        text = f"{words.ratio(speedup)} {comparison.fastest['impl']}"
        bars.append(Bar(comparison.label, speedup, text, "triton" if speedup >= 1 else ""))
    title = f"Exact attention against the fastest baseline, exact or not, on {words.cards(run.rows)}"
    return Bars(title, Scale("speedup (grey: a loss)"), bars)
