"""What each command does with its arguments. Each returns its exit code, and imports only what it needs."""

import json
import re
import tempfile
from argparse import Namespace
from pathlib import Path

from kvbench.bench import runner, sweep, values
from kvbench.bench.cases import BASE_TIMEOUT_SECONDS
from kvbench.bench.cluster import LOCAL, Cluster
from kvbench.bench.station import Station
from kvbench.errors import BadInput
from kvbench.plugins import names
from kvbench.report import render, words
from kvbench.report.blocks import shown, table
from kvbench.results.folder import read_run

PAIRED_SECONDS = 2.0


def _flags(arguments: Namespace) -> sweep.Table:
    return sweep.read_table({k: v for k, v in vars(arguments).items() if k in sweep.READERS and v is not None})


def _config(arguments: Namespace) -> sweep.Sweep | None:
    return None if arguments.config is None else sweep.read_sweep(arguments.config)


def _parse_timeout(arguments: Namespace) -> float | None:
    return None if arguments.timeout is None else values.amount("timeout", arguments.timeout, 86_400)


def run(arguments: Namespace, command: str) -> int:
    if (
        arguments.ray
        and arguments.config is None
        and (arguments.ray.endswith(".toml") or not re.search("[:.]|^(auto|local)$", arguments.ray))
    ):
        raise BadInput(f"--ray takes an address, such as auto or host:6379; put the config {arguments.ray!r} before it")
    if arguments.dry_run:
        return _dry_run(arguments)
    if arguments.compile_only:
        return _compile_sweep(arguments)
    config, flags, timeout = _config(arguments), _flags(arguments), _parse_timeout(arguments)
    folder = runner.run(config, flags, arguments.out, command, ray=arguments.ray, timeout=timeout)

    from kvbench.report.page import write_page
    from kvbench.report.terminal import summary

    done = read_run(folder)
    failures = runner.failures(done.rows, done.controls)
    write_page([folder], folder / "report.html")
    print(summary(done, failures), f"Report: {folder / 'report.html'}", sep="\n")
    return 1 if failures else 0


def _compile_sweep(arguments: Namespace) -> int:
    if arguments.ray:
        raise BadInput("--compile-only fills this host's cache, so it cannot be combined with --ray")
    config, flags = _config(arguments), _flags(arguments)
    with Station() as station:
        machine, tables, cases = runner.planned(station, config, flags)
        runner.precompile(station, machine, cases, tables[0]["seed"][0])
    print("Triton's interpreter compiles nothing." if machine["interpreted"] else f"Traced {len(cases):,} cases.")
    return 0


def _dry_run(arguments: Namespace) -> int:
    config, flags = _config(arguments), _flags(arguments)
    with Station() if arguments.ray in (None, LOCAL) else Cluster(arguments.ray) as crew:
        machine, _, cases = runner.planned(crew, config, flags)
    names, lines = words.telling([case.columns() for case in cases]), []
    needs = {case: case.footprint(machine["device"]) for case in cases if not case.declined()}
    for case, impls in cases.items():
        pool = case.batch_pages * case.page_size * case.model.token_bytes(case.kv_dtype)
        who = ": ".join(declined.values()) if (declined := case.declined()) else ", ".join(impls)
        sizes = (shown(size, words.size) for size in (pool, needs.get(case)))
        lines.append([words.describe(case.columns(), names), *sizes, who])
    most = words.size(max(needs.values(), default=0))
    total = f"{len(cases):,} cases and {sum(map(len, cases.values())):,} rows. The largest needs about {most}."
    header = ["case", "KV, all layers", "needs about", "implementations"]
    print(render.text({f"On {machine['gpu'] or 'a CPU'}": [*table(header, lines), total]}))
    return 0


def report(arguments: Namespace, command: str) -> int:
    from kvbench.report.page import write_page

    out = arguments.out / "report.html" if arguments.out.is_dir() else arguments.out
    if out.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--out {out} must be a file that ends in .html, or a folder that exists")
    if arguments.markdown and arguments.markdown.suffix.lower() not in (".md", ".markdown", ".txt", ""):
        raise BadInput(f"--markdown {arguments.markdown} must end in .md")
    write_page(arguments.folders, out, arguments.figures, arguments.markdown)
    print(f"Report: {out}")
    return 0


def doctor(arguments: Namespace, command: str) -> int:
    with Station() as station:
        print(render.text(station.call("bench.doctor.examine", timeout=BASE_TIMEOUT_SECONDS)))
    return 0


def verify(arguments: Namespace, command: str) -> int:
    from kvbench.audit.checks import Check
    from kvbench.audit.verify import verify

    flags, heads = _flags(arguments), None
    if arguments.heads is not None:
        if arguments.heads.count("/") != 1:
            raise BadInput(f"heads {arguments.heads!r} must be query heads and KV heads, such as 32/8")
        heads = tuple(values.count("heads", part, 1, 256) for part in arguments.heads.split("/"))
    options = dict(
        heads=heads,
        head_dim=None if arguments.head_dim is None else values.count("head dim", arguments.head_dim, 1, 256),
        page_sizes=flags.get("page_size"),
        seed=flags.get("seed", [0])[0],
    )
    case = None if arguments.case is None else Check.loads(arguments.case)
    timeout = _parse_timeout(arguments)
    audits = []
    for impl in flags["impl"]:
        for dtype in flags.get("dtype", [None]):
            audits.append(verify(impl, case, timeout, dtype=dtype, **options))
            if not arguments.json:
                print(audits[-1].text(), flush=True)
    if arguments.json:
        print(json.dumps([audit.plain() for audit in audits], indent=2))
    return 0 if all(audit.exact for audit in audits) else 1


def compare(arguments: Namespace, command: str) -> int:
    from kvbench.gate import output
    from kvbench.gate.compare import EXIT_CODES, compare, sides

    flags, accepted = _flags(arguments), set(values.listed("accept-bits", arguments.accept_bits or "none"))
    threshold = values.percentage("threshold", arguments.threshold)
    files = {name: path for name in output.FORMATS if (path := getattr(arguments, name))}
    for path in files.values():
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise BadInput(f"{path} cannot be written: it is a folder, or its folder does not exist")
    if arguments.paired:
        pair = _pair(arguments.before, arguments.after, flags.get("impl"))
        with tempfile.TemporaryDirectory() as scratch:
            flags = {"seconds": [PAIRED_SECONDS]} | flags | {"impl": pair}
            folder = runner.run(_config(arguments), flags, arguments.out or Path(scratch), command, controls=False)
            runs = sides(read_run(folder, samples=True), *pair)
    elif flags or arguments.config or arguments.out:
        raise BadInput("a sweep's flags need --paired; without it, BASE and NEW are folders that hold results")
    else:
        runs = read_run(Path(arguments.before), samples=True), read_run(Path(arguments.after), samples=True)
    comparison = compare(*runs, threshold, accepted, arguments.paired)
    print(output.terminal(comparison))
    for name, path in files.items():
        path.write_text(output.FORMATS[name](comparison), "utf-8")
    return EXIT_CODES[comparison.verdict]


def _pair(base: str, new: str, impls: list[str] | None) -> list[str]:
    """Two implementations, or one implementation at two revisions."""
    if impls is None and values.is_impl(base) and values.is_impl(new):
        pair = [values.impl(base), values.impl(new)]
    elif impls is not None and len(impls) > 1:
        raise BadInput(f"--paired takes one --impl at two revisions, not {', '.join(impls)}")
    else:
        pair = [names.at_revision((impls or ["triton"])[0], revision) for revision in (base, new)]
    return [pair[0], pair[1] + names.AGAIN * (pair[0] == pair[1])]
