"""Patches Triton's CPU interpreter where it differs from a GPU. The kernels do not depend on these patches."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

from kvbench.kernels.compat import INTERPRETER_NEEDS_BACKPORTS
from kvbench.reference.precision import fused_multiply_add

_cast = InterpreterBuilder.cast_impl
_binary_op = InterpreterBuilder.binary_op
_patch_lang = interpreter._patch_lang


def _decode(handle: TensorHandle) -> np.ndarray:
    """The interpreter keeps bf16 as raw 16-bit integers."""
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32, copy=False)


def _rounding_cast(builder, source: TensorHandle, target: tl.dtype) -> TensorHandle:
    """Casts to bf16 round to nearest even; the interpreter's own truncate."""
    if target.scalar == tl.bfloat16:
        values = _decode(source)
        bits = values.view(np.uint32)
        rounded = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_decode(source), tl.float32)
    return _cast(builder, source, target)


def _dot(builder, a: TensorHandle, b: TensorHandle, c: TensorHandle, *precision) -> TensorHandle:
    """BLAS rounds a row by its place in the tile; einsum's own loop treats all rows alike."""
    rows, columns = np.ascontiguousarray(_decode(a)), np.ascontiguousarray(_decode(b).T)
    return TensorHandle(np.einsum("ik,jk->ij", rows, columns) + c.data, tl.float32)


def _fma(builder, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
    operands = (torch.tensor(handle.data) for handle in (a, b, c))
    return TensorHandle(fused_multiply_add(*operands).numpy(), tl.float32)


def _apply_binary_op(builder, left: TensorHandle, right: TensorHandle, operation: Callable) -> TensorHandle:
    """Type a comparison as int1. The interpreter gives it its operands' type, which a broadcast then converts to."""
    result = _binary_op(builder, left, right, operation)
    if result.data.dtype == np.bool_:
        result.dtype = tl.int1
    return result


@cache
def _patch_language() -> None:
    """Triton patches its language anew at every call of a jit function, which takes longer than the call."""
    _patch_lang(_patched)  # patches `tl` and `core`, which it finds among that function's globals
    if INTERPRETER_NEEDS_BACKPORTS:
        core.tensor.__index__ = lambda self: int(self.handle.data.item())


def _patched(fn):
    _patch_language()
    return interpreter._LangPatchScope()


@contextmanager
def borrowing(dot: Callable, exp2: Callable) -> Iterator[None]:
    """Use these functions on tensors, which model a GPU's instructions, for 16-bit products and for exp2."""

    def tensor(handle: TensorHandle) -> torch.Tensor:
        dtype = {tl.bfloat16: torch.bfloat16, tl.float16: torch.float16}.get(handle.dtype.scalar, torch.float32)
        return torch.tensor(_decode(handle), dtype=dtype)

    def on_handles(function: Callable, count: int) -> Callable:
        return lambda builder, *args: TensorHandle(function(*map(tensor, args[:count])).numpy(), tl.float32)

    with patch.multiple(InterpreterBuilder, create_dot=on_handles(dot, 3), create_exp2=on_handles(exp2, 1)):
        yield


def install() -> None:
    triton.knobs.runtime.interpret = True
    # tl.sum and its kin were defined for compilation when Triton was imported.
    interpreted = cache(InterpretedFunction)
    triton.JITFunction.__call__ = lambda self, *args, **kwargs: interpreted(self.fn)(*args, **kwargs)
    interpreter._patch_lang = _patched
    InterpreterBuilder.cast_impl = _rounding_cast
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.binary_op = _apply_binary_op
    if INTERPRETER_NEEDS_BACKPORTS:
        InterpreterBuilder.create_fma = _fma
    # Padding lanes divide by zero, as they do in silence on a GPU.
    GridExecutor.__call__ = np.errstate(all="ignore")(GridExecutor.__call__)
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
