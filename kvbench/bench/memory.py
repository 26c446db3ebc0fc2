"""What a call allocates at its peak, beyond what was there before it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Tally(TorchDispatchMode):
    """The CPU's allocator keeps no count, so this adds up the tensors that operations make while those live."""

    held = peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and importing dynamo takes seconds

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        given, made = (
            {id(x.untyped_storage()): x.untyped_storage() for x in tree_leaves(tree) if type(x) in TENSORS}
            for tree in ((args, kwargs), result)
        )
        for storage in (made[key] for key in made.keys() - given.keys()):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


TENSORS = torch.Tensor, torch.nn.Parameter


def peak_bytes(call: Callable[[], Any], device: torch.device) -> int:
    if device.type != "cuda":
        with _Tally() as tally:
            call()
        return tally.peak
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
