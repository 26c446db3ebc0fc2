"""Our implementations of the tensor operations, as one table of twins. The reference documents each signature."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module

import torch

from kvbench.errors import BadInput
from kvbench.tensors import Plan


@dataclass(frozen=True)
class Backend:
    name: str
    interpreted: bool
    plan_attention: Callable[..., Plan]
    store: Callable[..., None]
    gather: Callable[..., tuple[torch.Tensor, torch.Tensor]]
    copy_pages: Callable[..., None]
    rotate: Callable[..., torch.Tensor]
    rope_store: Callable[..., None]
    linear: Callable[..., torch.Tensor]
    add_norm: Callable[..., torch.Tensor]
    gated: Callable[..., torch.Tensor]


FILES = {
    "attention": ["plan_attention"],
    "store": ["store", "gather", "copy_pages"],
    "rope": ["rotate", "rope_store"],
    "matmul": ["linear"],
    "layers": ["add_norm", "gated"],
}


def _twins(package: str) -> dict[str, Callable]:
    return {name: getattr(import_module(f"{package}.{file}"), name) for file in FILES for name in FILES[file]}


def portable(best: Backend) -> Backend:
    return replace(best, name="triton-portable", plan_attention=partial(best.plan_attention, portable_only=True))


@cache
def backend(name: str) -> Backend:
    if name == "reference":
        return Backend(name, False, **_twins("kvbench.reference"))
    if name == "triton":
        from kvbench.kernels.target import INTERPRETED

        return Backend(name, INTERPRETED, **_twins("kvbench.kernels"))
    if name == "triton-portable":
        return portable(backend("triton"))
    raise BadInput(f"impl {name!r} is not one of reference, triton, triton-portable")
