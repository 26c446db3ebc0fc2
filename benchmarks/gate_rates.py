"""Measures the gate on real repeated runs: how often it fails unchanged code, and how often it catches a slowdown.

    python benchmarks/gate_rates.py FOLDER RUNS SECONDS

Each run is a new process that times this file's three plug-ins on four cases. Paired reports compare two of them within
a run. Unpaired reports compare them across every ordered pair of runs, so those are not independent of each other.
"""

import itertools
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import kvbench
from kvbench.gate.compare import compare, sides
from kvbench.results.folder import read_run

SLOWED_LENGTH = 1024


def plug_in(slowdown):
    """The reference kernel, which then spins for a share of its own time on one case."""

    def attention(q, k_pages, v_pages, page_table, cu_seqlens_q, seq_lens, plan):
        start, (attend, share) = time.perf_counter(), plan
        out = attend(q, k_pages, v_pages)
        if q.is_cuda:
            out[0, 0, 0].item()
        end = start + (time.perf_counter() - start) * (1 + share)
        while time.perf_counter() < end:
            pass
        return out

    def plan(q, k_pages, v_pages, *tables):
        share = slowdown * (tables[2].tolist() == [SLOWED_LENGTH])
        return kvbench.plan_attention(q.shape[1], k_pages, *tables, impl="reference"), share

    attention.plan = plan
    return attention


same, also_same, slower = plug_in(0), plug_in(0), plug_in(0.1)


def main(folder, count, seconds):
    names = same_name, again_name, slower_name = [f"{sys.argv[0]}:{name}" for name in ("same", "also_same", "slower")]
    sweep = f"--op decode --model smollm2-135m --prefix 255,{SLOWED_LENGTH - 1} --batch 1,2 --seconds {seconds}".split()
    paths = [Path(folder) / str(i) for i in range(int(count))]
    for path in paths:
        if not (path / "report.html").exists():
            command = [sys.executable, "-m", "kvbench", "run", *sweep, "--impl", ",".join(names), "--out", path]
            subprocess.run(command, check=True, capture_output=True)
    runs = [read_run(path, samples=True) for path in paths]
    changes = {
        "unchanged": [(same_name, again_name), (again_name, same_name)],
        "one case 10% slower": [(same_name, slower_name), (again_name, slower_name)],
    }
    for paired, (title, pairs) in itertools.product((True, False), changes.items()):
        verdicts = Counter(
            compare(sides(base, *pair)[0], sides(new, *pair)[1], 0.05, set(), paired).verdict
            for base, new in itertools.product(runs, runs)
            if (base is new) == paired
            for pair in pairs[: 2 if paired else 1]
        )
        print("paired" if paired else "unpaired", title, dict(verdicts), sep=" | ")


if __name__ == "__main__":
    main(*sys.argv[1:])
