"""Makes a pytest-benchmark benchmark of each case and implementation of a sweep."""

from kvbench.bench import machine, sweep
from kvbench.bench.expand import expand
from kvbench.report import words


def pytest_addoption(parser):
    parser.addoption("--kvbench-config", help="a sweep's TOML file or built-in name (default: the quick sweep)")
    parser.addoption("--kvbench-impl", help="implementations, as for kvbench run --impl")


def pytest_generate_tests(metafunc):
    config, impls = (metafunc.config.getoption(f"--kvbench-{name}") for name in ("config", "impl"))
    facts, available = machine.describe()
    flags = sweep.read_table({"impl": impls} if impls else {})
    tables = sweep.resolve(config and sweep.read_sweep(config), flags, facts["device"])
    points = [(case, impl) for case, names in expand(tables, available).items() for impl in names]
    ids = [f"{impl}: {words.describe(case.columns(), words.CASE)}" for case, impl in points]
    metafunc.parametrize(("case", "impl"), points, ids=ids)
    metafunc.parametrize(
        "settings", [(tables[0]["seed"][0], tables[0]["seconds"][0])], ids=[f"seed {tables[0]['seed'][0]}"]
    )
