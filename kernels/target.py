"""What the kernels run on: a CUDA device, or Triton's interpreter where there is none."""

import os
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

INTERPRETED = os.environ.get("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1") == "1"
if INTERPRETED:
    from kvbench.kernels import interpreter

    interpreter.install()

# Kernels take `jit` from here, so that the choice above is made before any of them is defined.
jit = triton.jit


class Chip(NamedTuple):
    arch: int  # 90 for sm_90; 0 for the interpreter
    processors: int
    shared_bytes: int


@cache
def chip(device: torch.device) -> Chip:
    """The meta device, on which kernels are only compiled, has the properties of the current GPU."""
    if INTERPRETED:
        return Chip(0, 8, 1 << 30)
    gpu: Any = torch.cuda.get_device_properties(None if device.type == "meta" else device)
    return Chip(gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def cdiv(count: int, size: int) -> int:
    """Triton's own helpers also work inside kernels, which costs microseconds at each call outside them."""
    return -(-count // size)


def power_of_2(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def rows_per_program(rows: int, width: int, elements: int) -> int:
    """How many rows of `width` one program of a row-wise kernel takes. The interpreter pays by the program."""
    if INTERPRETED:
        return min(power_of_2(rows), max(1, (1 << 17) // width))
    return max(1, elements // width)
