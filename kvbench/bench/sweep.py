"""A sweep: tables of values, from a TOML file and from flags."""

import os
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from kvbench.bench import values
from kvbench.bench.cases import IMPLEMENTATIONS, OURS
from kvbench.errors import BadInput
from kvbench.model.built_in import BUILT_IN
from kvbench.model.checkpoint import load_checkpoint
from kvbench.model.config import load_model
from kvbench.model.prompts import read_prompts
from kvbench.model.spec import DTYPE_NAMES, ITEM_BYTES
from kvbench.peers import PEERS

MAX_CONTEXT = 2**22
LONG_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "e4m3": "fp8", "fp8_e4m3": "fp8"}
READERS: dict[str, Callable[[Any], Any]] = {
    "op": lambda value: values.choice("op", value, IMPLEMENTATIONS),
    "impl": values.impl,
    "exclude": lambda value: values.choice("exclude", value, (*OURS, *PEERS)),
    "model": load_model,
    "weights": load_checkpoint,
    "prompts": read_prompts,
    "dtype": lambda value: values.choice("dtype", LONG_DTYPES.get(value, value), DTYPE_NAMES),
    "kv_dtype": lambda value: values.choice("kv dtype", LONG_DTYPES.get(value, value), ("auto", *ITEM_BYTES)),
    "changed": lambda value: values.count("changed", value, 0, MAX_CONTEXT),
    "batch": lambda value: values.count("batch", value, 1, 2**16),
    "prefix": lambda value: values.count("prefix", value, 0, MAX_CONTEXT),
    "new": lambda value: values.count("new", value, 1, MAX_CONTEXT),
    "shared": lambda value: values.count("shared", value, 0, MAX_CONTEXT),
    "page_size": lambda value: values.count("page size", value, 1, 2**16),
    "budget": values.budget,
    "random": lambda value: values.count("random", value, 1, 10_000),
    "seed": lambda value: values.count("seed", value, 0, 2**32 - 1),
    "seconds": lambda value: values.amount("seconds", value, 600),
}
SIZES = {"batch", "prefix", "new", "shared", "budget", "changed", "prompts", "random"}
SINGLE = {"seed", "seconds"}

Table = dict[str, list[Any]]


@dataclass(frozen=True)
class Sweep:
    """Values for every table, and the tables' own."""

    common: Table
    tables: list[Table]


def read_table(raw: dict[str, Any], folder: Path | None = None) -> Table:
    """Check a table's values. Paths start from `folder`."""
    table: Table = {}
    for name, value in raw.items():
        key = name.replace("-", "_")
        if key not in READERS or key in table:
            raise BadInput(f"key {name!r} is repeated or unknown; the keys are {', '.join(READERS)}")
        items = (
            _paths(key, value, folder) if key in ("model", "weights", "prompts", "impl") else values.listed(key, value)
        )
        table[key] = [READERS[key](item) for item in items]
    for key in (SINGLE | {"random"}) & table.keys():
        if len(table[key]) > 1:
            raise BadInput(f"{key} {raw[key]!r} must be one number")
    if "weights" in table:
        if "model" in table:
            raise BadInput("weights bring their own config; give model or weights, not both")
        table["model"] = table.pop("weights")
    return table


def _paths(key: str, value: Any, folder: Path | None) -> list[str]:
    def locate(name: str) -> str:
        path = str((folder or Path()) / os.path.expanduser(name))
        named = name.lower() in BUILT_IN if key == "model" else key == "weights" and not os.path.exists(path)
        return name if named or folder is None or (key == "impl" and ".py:" not in name) else path

    names = []
    for part in value if isinstance(value, list) and value else [value]:
        whole = isinstance(part, str) and "," in part and os.path.exists(locate(part))
        names += [part] if whole else values.listed(key, part)
    return [locate(str(name)) for name in names]


def read_sweep(name: str) -> Sweep:
    """A TOML file, or the name of a built-in one."""
    path, built_in = Path(name), resources.files("kvbench.configs") / f"{Path(name).name}.toml"
    try:
        source = built_in if path.name == name and not path.is_file() and built_in.is_file() else path
        raw = tomllib.loads(source.read_text(encoding="utf-8-sig"))
        if not raw:
            raise BadInput("it is empty")
        tables = raw.pop("sweep", [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise BadInput("each sweep must be a [[sweep]] table")
        if any(SINGLE & table.keys() for table in tables):
            raise BadInput("seed and seconds belong above the first [[sweep]]")
        return Sweep(read_table(raw, path.parent), [read_table(table, path.parent) for table in tables])
    except OSError as error:
        raise BadInput(f"config {name}: {error.strerror}") from None
    except UnicodeError:
        raise BadInput(f"config {name}: TOML must be saved as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"config {name}: {error}") from None


def resolve(given: Sweep | None, flags: Table, device: str) -> list[Table]:
    """Complete tables: flags override a table, a table its file, and the file the quick sweep's common values."""
    quick = read_sweep("quick-gpu" if device == "cuda" else "quick-cpu")
    if given is None:
        sized = SIZES & flags.keys() or any(model.checkpoint for model in flags.get("model", []))
        given = Sweep({}, []) if sized else quick
    tables = []
    for own in given.tables or [{}]:
        # A file's prompts are requests, and have their own lengths.
        texts: Table = {"op": ["request"], "prefix": [MAX_CONTEXT]} if "prompts" in given.common | own | flags else {}
        tables.append(quick.common | texts | given.common | own)
    if "op" not in flags:
        return [table | flags for table in tables]
    # --op picks the tables that have that operation, or all of them where none has.
    return [
        table | flags | {"op": [op]}
        for op in flags["op"]
        for table in [table for table in tables if op in table["op"]] or tables
    ]
