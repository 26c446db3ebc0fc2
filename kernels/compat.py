"""Every difference between the supported Triton releases, 3.6 to 3.9."""

from typing import Any

import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])

# Before 3.9, the interpreter's fma rounds twice and its tensor.__index__ fails under NumPy 2.4 and later.
INTERPRETER_NEEDS_BACKPORTS = TRITON_VERSION < (3, 9)


def _get_renamed(namespace: Any, name: str, previous_name: str) -> Any:
    return getattr(namespace, name if hasattr(namespace, name) else previous_name)


sync_partition = _get_renamed(gl, "barrier", "thread_barrier")
tma_load = _get_renamed(tma, "async_load", "async_copy_global_to_shared")
reinterpret = _get_renamed(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")
