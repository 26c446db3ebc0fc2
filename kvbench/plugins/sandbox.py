"""Keeps one implementation's modules apart, so that two versions of the same files can run in one process."""

import io
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from kvbench.errors import BadInput
from kvbench.plugins.names import git

KERNELS = "kvbench.kernels"
SHARED = (f"{KERNELS}.target", f"{KERNELS}.interpreter")  # they set up the process, so there is one of each
scratch: str | None = None  # a folder for checkouts, which the parent of a worker removes


@cache
def checkout(commit: str) -> tuple[Path, Path]:
    """A copy of the repository here at a commit, and the folder in it that stands for the current one."""
    root, top = Path(tempfile.mkdtemp(dir=scratch)), git("rev-parse", "--show-toplevel").decode().strip()
    with tarfile.open(fileobj=io.BytesIO(git("-C", top, "archive", commit))) as archive:
        archive.extractall(root, filter="tar")
    return root, root / git("rev-parse", "--show-prefix").decode().strip()


class Sandbox:
    """While it is active, `paths` are searched first. What is imported from under `root` is seen only then."""

    def __init__(self, root: Path, paths: list[Path]) -> None:
        self._root, self._paths = root.resolve(), [str(path) for path in paths]
        self._own: dict[str, ModuleType] = {}

    @classmethod
    def of_kernels(cls, commit: str) -> "Sandbox":
        """kvbench's kernels/ at a commit, under today's harness."""
        root, _ = checkout(commit)
        if not (root / "kernels/attention.py").exists():
            raise BadInput(f"commit {commit} has no kvbench kernels; name your own with --impl")
        box = cls(root, [])
        box._own[KERNELS] = ModuleType(KERNELS)
        box._own[KERNELS].__path__ = [str(root / "kernels")]
        return box

    @contextmanager
    def active(self) -> Iterator[None]:
        kernels = [n for n in sys.modules if n.startswith(KERNELS) and n not in SHARED] if KERNELS in self._own else []
        hidden = {name: sys.modules.pop(name) for name in {*kernels, *self._own} if name in sys.modules}
        before, path = set(sys.modules), sys.path[:]
        sys.modules.update(self._own)
        sys.path[:0] = self._paths
        try:
            yield
        finally:
            for name in sys.modules.keys() - before:
                if name in self._own or self._holds(name):
                    self._own[name] = sys.modules.pop(name)
            sys.modules.update(hidden)
            sys.path[:] = path

    def sources(self) -> list[str]:
        return sorted(file for module in self._own.values() if (file := vars(module).get("__file__")))

    def _holds(self, name: str) -> bool:
        if name.partition(".")[0] == "kvbench":
            return KERNELS in self._own and name.startswith(KERNELS) and name not in SHARED
        attributes = getattr(sys.modules[name], "__dict__", {})
        place = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
        # A virtual environment often lies inside the project. Its libraries are everyone's.
        library = "-packages" in str(place) or name.partition(".")[0] in sys.stdlib_module_names
        return bool(place) and not library and Path(str(place)).is_relative_to(self._root)
