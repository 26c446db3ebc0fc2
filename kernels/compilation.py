"""Compiles kernels ahead of their first launch, in parallel."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import triton


@contextmanager
def compile_without_launching() -> Iterator[None]:
    """Turn each kernel launch into a background compilation, and wait for all of them on exit.

    Arguments may be meta tensors. A compilation error is raised by the kernel's first real launch, not here.
    """
    run = triton.JITFunction.run

    def compile_kernel(kernel, *args, warmup, **kwargs):
        return run(kernel, *args, warmup=True, **kwargs)

    with (
        ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor,
        triton.AsyncCompileMode(executor, ignore_errors=True),
        patch.object(triton.JITFunction, "run", compile_kernel),
    ):
        yield
