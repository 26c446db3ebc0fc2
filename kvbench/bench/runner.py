"""Runs a sweep into a folder, a case at a time, and skips what the folder already holds."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

import kvbench
from kvbench.bench.cases import BASE_TIMEOUT_SECONDS, OURS, TWINS, Case
from kvbench.bench.cluster import Cluster
from kvbench.bench.expand import expand
from kvbench.bench.station import Job, Station
from kvbench.bench.sweep import Sweep, Table, resolve
from kvbench.bench.worker import Crash
from kvbench.errors import BadInput
from kvbench.peers import PEERS
from kvbench.plugins.names import About
from kvbench.results.folder import RunFolder
from kvbench.results.table import Row

PACKAGE = Path(kvbench.__file__).parent
HARDWARE = ("gpu", "driver", "cpu")
Cases = dict[Case, list[str]]


def planned(crew: Station | Cluster, sweep: Sweep | None, flags: Table) -> tuple[dict[str, Any], list[Table], Cases]:
    """The machine, and the sweep's complete tables and cases there."""
    machine, available = crew.call("bench.machine.describe")
    tables = resolve(sweep, flags, machine["device"])
    return machine, tables, expand(tables, available)


def precompile(crew: Station | Cluster, machine: dict[str, Any], cases: Cases, seed: int) -> None:
    """Compile the Triton kernels of `cases` in parallel. A failure recurs in its case, which reports it in a row."""
    if cases and not machine["interpreted"]:
        with suppress(Crash):
            crew.call("bench.precompile.precompile_cases", cases, seed)


def run(
    sweep: Sweep | None, flags: Table, out: Path | None, command: str, controls: bool = True, ray: str | None = None,
    timeout: float | None = None,
) -> Path:  # fmt: skip
    """Run what is left of the sweep, here or on the Ray cluster at an address, and return its folder.

    `timeout` replaces the seconds that each case estimates for one implementation.
    """
    crew: Station | Cluster = Station(timeout) if ray is None else Cluster(ray, timeout)
    with crew:
        machine, tables, cases = planned(crew, sweep, flags)
        (seed,), (seconds,) = tables[0]["seed"], tables[0]["seconds"]
        named = dict.fromkeys(impl for impls in cases.values() for impl in impls)
        abouts = {impl: crew.call("plugins.loader.describe", impl) for impl in named}
        if not any(case.op in abouts[impl].ops for case, impls in cases.items() for impl in impls):
            impl = next(iter(named))
            raise BadInput(f"impl {impl!r} has no {next(iter(cases)).op}, only {', '.join(abouts[impl].ops)}")

        # A cluster's cards may differ, and may come and go.
        alike = {key: value for key, value in machine.items() if ray is None or key not in HARDWARE}
        identity = alike | {"ray": ray is not None, "seed": seed, "seconds": seconds} | _work(cases, abouts)
        path = out or Path("results") / f"run-{_digest(json.dumps(identity, sort_keys=True).encode())[:8]}"
        with RunFolder(path, identity) as folder:
            if not folder.started:
                card, ceilings = crew.call("bench.machine.card_and_ceilings")
                folder.start(
                    kvbench=kvbench.__version__,
                    commit=_commit(),
                    started=datetime.now(UTC).isoformat(timespec="seconds"),
                    command=command,
                    config=[_plain(table) for table in tables],
                    **{key: machine[key] for key in HARDWARE},
                    ceilings=ceilings,
                    cards={card: ceilings},
                )
            left = _left(cases, folder)
            precompile(crew, machine, left, seed)
            jobs = [Job(case, [i for i in left[case] if case.op in abouts[i].ops], seed, seconds) for case in left]
            with tqdm(total=len(jobs), unit="case", smoothing=0, disable=not jobs) as progress:
                for (case, *_), card, rows in crew.each(jobs, partial(_admit, folder, alike, abouts)):
                    lacking = {impl: {"status": "skipped", "reason": f"{impl} has no {case.op}"} for impl in left[case]}
                    folder.append([case.columns() | card | {"impl": i} | row for i, row in (lacking | rows).items()])
                    progress.set_description(f"{case.op:>7} {case.batch} x ({case.prefix_len} + {case.new_len})", False)
                    progress.update()
            if controls and not folder.has_controls:
                first, twins = next(iter(cases)), [impl for impl in TWINS if impl in named] or ["reference"]
                arguments = first.model, first.dtype, twins, seed
                folder.write_controls(crew.call("bench.controls.controls", *arguments, timeout=BASE_TIMEOUT_SECONDS))
    return path


def _admit(folder: RunFolder, alike: dict[str, Any], abouts: dict[str, About], call: Callable) -> Row:
    """Before its first case, a station must show that it has the same code. A new card gets its ceilings."""
    machine, card = call("bench.machine.describe")[0], call("bench.machine.card")
    other = [key for key in alike if machine[key] != alike[key]] + ["kvbench"] * (call("bench.runner.code") != code())
    other += [impl for impl in abouts if call("plugins.loader.describe", impl) != abouts[impl]]
    if other:
        raise BadInput(f"the worker on {card['card']} has other {', '.join(other)}; every node needs the same")
    if card["card"] not in folder.cards:
        folder.add_card(*call("bench.machine.card_and_ceilings"))
    return card


def code() -> str:
    return _digest(b"".join(map(Path.read_bytes, sorted([*PACKAGE.glob("*.py"), *PACKAGE.glob("*/*.py")]))))


def _work(cases: Cases, abouts: dict[str, About]) -> dict[str, Any]:
    """What is run, and by which code."""
    models = dict.fromkeys(case.model for case in cases)
    listing = sorted(repr((case.columns(), case.texts, case.drawn, sorted(impls))) for case, impls in cases.items())
    return {
        "code": code(),
        "plugins": {impl: about.digest for impl, about in abouts.items() if impl not in (*OURS, *PEERS)},
        "models": {m.name: {"config": json.loads(m.config), "weights": m.stamp or "seeded"} for m in models},
        "cases": _digest(repr(listing).encode()),
    }


def _left(cases: Cases, folder: RunFolder) -> Cases:
    """The rows that the folder lacks."""
    lacking = {case: [i for i in cases[case] if not folder.has(case.columns() | {"impl": i})] for case in cases}
    left = {case: impls for case, impls in lacking.items() if impls}
    if done := len(cases) - len(left):
        print(f"{folder.path} holds {done} of {len(cases)} cases already; a new --out starts afresh", file=sys.stderr)
    return left


def failures(rows: list[Row], controls: list[Row]) -> list[Row]:
    """What makes a run fail: our own implementations, and controls that did not differ. Peers never do."""
    ours = [row for row in rows if row["impl"] in OURS and row["status"] in ("inexact", "wrong", "error")]
    return ours + [control for control in controls if control["result"] == "FAILED"]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _commit() -> str | None:
    """The checkout's commit, if kvbench runs from one."""
    if not (PACKAGE.parent / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(PACKAGE.parent), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    except OSError:
        return None


def _plain(table: Table) -> dict[str, Any]:
    """A table as it would be written in TOML."""
    budgets = [budget if isinstance(budget, int) else f"{float(budget * 100):g}%" for budget in table["budget"]]
    names = {key: [item.name for item in table[key]] for key in ("model", "prompts") if key in table}
    return table | names | {"budget": budgets}
