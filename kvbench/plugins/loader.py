"""Turns the name of an implementation into the code behind it."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, reduce
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch

from kvbench.backends import Backend, backend, portable
from kvbench.bench.cases import IMPLEMENTATIONS, OURS
from kvbench.errors import BadInput
from kvbench.peers import PEERS, load_peer
from kvbench.plugins import names
from kvbench.plugins.adapter import Plugin
from kvbench.plugins.sandbox import Sandbox, checkout


@dataclass(frozen=True)
class Implementation:
    """One of ours, a peer or a plug-in. Its code must run inside `active()`."""

    name: str  # with no revision
    sandbox: Sandbox | None = None
    plugin: Plugin | None = None
    revised: Backend | None = None

    @property
    def ops(self) -> list[str]:
        return self.plugin.ops if self.plugin else [op for op, impls in IMPLEMENTATIONS.items() if self.name in impls]

    @property
    def supports(self) -> dict[str, Any]:
        return self.plugin.supports if self.plugin else {}

    @property
    def is_triton(self) -> bool:
        return self.name in ("triton", "triton-portable")

    def active(self) -> AbstractContextManager:
        return self.sandbox.active() if self.sandbox else nullcontext()

    def backend(self, device: torch.device) -> Backend:
        """Its tensor operations. What a plug-in or an attention peer lacks is filled in from the reference."""
        if self.plugin:
            return replace(backend("reference"), name=self.name, **self.plugin.operations())
        if self.name not in PEERS:
            return self.revised or backend(self.name)
        peer = load_peer(self.name, device)
        return peer if isinstance(peer, Backend) else replace(backend("reference"), name=self.name, plan_attention=peer)


def from_function(function: Callable) -> Implementation:
    name = getattr(function, "__name__", "plug-in")
    return Implementation(f"{getattr(function, '__module__', '')}:{name}", plugin=Plugin(function))


@cache
def load(name: str) -> Implementation:
    target, commit = names.parse(name)
    if target in (*OURS, *PEERS):
        if not commit:
            return Implementation(target)
        if not Implementation(target).is_triton:
            raise BadInput(f"impl {target!r} has no revisions; triton and plug-ins do")
        backend("triton")
        box = Sandbox.of_kernels(commit)
        with box.active():
            best = backend.__wrapped__("triton")
        return Implementation(target, box, revised=best if target == "triton" else portable(best))

    import_module("kvbench.kernels.target")  # without a GPU, a plug-in's Triton kernels run in the interpreter too
    where, _, attribute = names.entry_points().get(target, target).rpartition(":")
    root, here = checkout(commit) if commit else (Path.cwd(), Path.cwd())
    file = (here / Path(where).expanduser()).resolve() if where.endswith(".py") else None
    if file and not file.is_relative_to(root.resolve()):
        if commit:
            raise BadInput(f"impl {target!r} must be a relative path in this repository to be read at a revision")
        root = file.parent
    box = Sandbox(root, [*([file.parent] if file else []), here.resolve(), here.resolve() / "src"])
    try:
        with box.active():
            function: Any = reduce(getattr, attribute.split("."), _from_file(file) if file else import_module(where))
            return Implementation(target, box, Plugin(function))
    except (Exception, SystemExit) as error:  # whatever the user's module raises
        raise BadInput(f"impl {name!r} does not load: {type(error).__name__}: {error}") from None


def _from_file(path: Path) -> Any:
    spec = util.spec_from_file_location(path.stem if path.stem not in sys.modules else f"{path.stem}_plugin", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe(name: str) -> names.About:
    found = load(name)
    sources = b"".join(Path(file).read_bytes() for file in found.sandbox.sources()) if found.sandbox else b""
    return names.About(found.ops, found.supports, found.is_triton, hashlib.sha256(sources).hexdigest()[:16])
