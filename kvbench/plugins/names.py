"""The names of implementations that do not come with kvbench."""

import re
import subprocess
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

from kvbench.errors import BadInput

GROUP = "kvbench.impls"
AGAIN = " (again)"  # tells the two sides apart when something is paired with itself


class Name(NamedTuple):
    target: str  # a built-in name, module:function, file.py:function or an entry point
    commit: str  # empty for the working tree


class About(NamedTuple):
    ops: list[str]
    supports: dict[str, Any]
    triton: bool
    digest: str  # of a plug-in's source files


def parse(name: str) -> Name:
    match = re.fullmatch(r"(.*?)(?:@([0-9a-f]{12}))?", name.removesuffix(AGAIN), re.DOTALL)
    assert match
    return Name(match[1], match[2] or "")


@cache
def entry_points() -> dict[str, str]:
    return {point.name: f"{point.module}:{point.attr}" for point in metadata.entry_points(group=GROUP)}


def git(*args: str) -> bytes:
    done = subprocess.run(["git", *args], capture_output=True, check=False)
    if done.returncode:
        raise BadInput(f"git {args[0]} {args[-1]}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def at_revision(impl: str, revision: str) -> str:
    """The name of `impl` as it is at a revision of the repository here. "." is the working tree."""
    if revision == ".":
        return impl
    return f"{impl}@{git('rev-parse', '--verify', '--end-of-options', f'{revision}^{{commit}}').decode()[:12]}"
