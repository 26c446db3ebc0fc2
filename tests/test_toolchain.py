"""The pinned versions agree with the declared dependencies."""

import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [Requirement(line) for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]]
CONSTRAINTS = (ROOT / "constraints.txt").read_text().splitlines()
PINS = dict(line.partition("==")[::2] for line in CONSTRAINTS)


def test_constraints_hold_only_names_and_versions():
    assert [line for line in CONSTRAINTS if not re.fullmatch(r"[a-z0-9-]+==[\w.]+", line)] == []


def test_every_dependency_is_pinned_within_its_range():
    for requirement in REQUIREMENTS:
        assert PINS[requirement.name] in requirement.specifier, requirement


def test_triton_is_capped_at_the_pinned_minor_version():
    (triton,) = (requirement for requirement in REQUIREMENTS if requirement.name == "triton")
    pinned = Version(PINS["triton"])
    assert f"{pinned.major}.{pinned.minor + 1}" not in triton.specifier
