"""Runs the Hopper kernel's own source on a CPU, against a model of Gluon built on Triton's interpreter.

Warps are threads, and barriers, TMA boxes and asynchronous products follow their documented rules. That tests the
kernel's indexing and its protocol. It says nothing of layouts, of the compiler, or of real hardware.
"""

import importlib.util
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

TIMEOUT = 60
changed = threading.Condition()
warp = threading.local()
failures = []


def plain(value):
    return int(value.handle.data.item()) if isinstance(value, tl.tensor) else getattr(value, "value", value)


def tensor(data, dtype):
    return tl.tensor(TensorHandle(np.array(data), dtype), tl.block_type(dtype, list(data.shape)))


class Shared:
    """Shared memory. Swizzled buffers lie as strips of 64 lanes, which is what lets a TMA box be a plain index."""

    def __init__(self, dtype, shape, flat, transposed=False):
        self.dtype, self.shape, self.flat, self.transposed = dtype, [plain(n) for n in shape], flat, transposed

    def index(self, i):
        assert 0 <= plain(i) < self.shape[0]
        return Shared(self.dtype, self.shape[1:], self.flat.reshape(self.shape[0], -1)[plain(i)])

    def reinterpret(self, dtype, shape, layout):
        assert np.prod([plain(n) for n in shape]) == self.flat.size
        return Shared(dtype, shape, self.flat)

    def permute(self, order):
        return Shared(self.dtype, self.shape, self.flat, True)

    def _strips(self):
        return self.flat.reshape(-1, self.shape[0], 64).transpose(1, 0, 2)

    def load(self, layout=None):
        data = self._strips().reshape(self.shape)
        return tensor(data.T if self.transposed else data, self.dtype)

    def store(self, values):
        assert values.dtype == self.dtype
        self._strips()[:] = values.handle.data.reshape(self.shape[0], -1, 64)


def allocate_shared_memory(dtype, shape, layout):
    size = np.prod([plain(n) for n in shape])
    kinds = {tl.bfloat16: (0xFFFF, np.uint16), tl.float16: (np.nan, np.float16), tl.float32: (np.nan, np.float32)}
    return Shared(dtype, shape, np.full(size, *kinds.get(dtype, (None, object))))


def settle(bar, arrivals=0, pending=0):
    with changed:
        state = bar.flat[0]
        state.waiting, state.pending = state.waiting - arrivals, state.pending + pending
        assert state.waiting >= 0 and state.pending >= 0
        if not state.waiting and not state.pending:
            state.waiting, state.phase = state.count, state.phase ^ 1
            changed.notify_all()


def init(bar, count):
    bar.flat[0] = SimpleNamespace(count=count, waiting=count, pending=0, phase=0)


def wait(bar, parity):
    with changed:
        assert changed.wait_for(lambda: failures or bar.flat[0].phase != plain(parity), TIMEOUT), "deadlock"
    assert not failures, "another warp failed"


def copy(source, corner, bar, box):
    """What lies outside the tensor reads as zeros."""
    (row, lane), (rows, lanes) = map(plain, corner), source.block
    assert box.shape == [rows, lanes] and 0 <= row <= len(source.data) - rows and lane * 2 % 16 == 0
    part = source.data[row : row + rows, lane : lane + lanes].view(box.flat.dtype)
    box.flat[:] = np.pad(part, ((0, 0), (0, lanes - part.shape[1]))).ravel()
    settle(bar, pending=-box.flat.nbytes)


def mma(a, b, acc, use_acc=True, is_async=False):
    """Operands are read as late as is allowed, so that a buffer which is released too early gives other bits."""
    product = SimpleNamespace(a=a, b=b, acc=acc if use_acc else None)
    warp.products.append(product)
    return product


def mma_wait(outstanding, results):
    while len(warp.products) > outstanding:
        p = warp.products.pop(0)
        p.value = tl.dot(p.a.load() if isinstance(p.a, Shared) else p.a, p.b.load(), p.acc)
    values = [result.value if isinstance(result, SimpleNamespace) else result for result in results]
    return values if len(values) > 1 else values[0]


def warp_specialize(partitions, warps, registers):
    def run(function, args):
        warp.products = []
        try:
            with np.errstate(all="ignore"):
                function(*args)
        except Exception as error:
            with changed:
                failures.append(error)
                changed.notify_all()

    failures.clear()
    with ThreadPoolExecutor(len(partitions)) as threads:
        for function, args in partitions:
            threads.submit(run, function, args)
    if failures:
        raise failures[0]


def nothing(*args, **kwargs):
    return None


class Language(SimpleNamespace):
    def __getattr__(self, name):
        return nothing if name.endswith("Layout") else getattr(tl, name)


def jit(function=None, **options):
    """The interpreter knows a constant only by the annotation `tl.constexpr`."""
    if function is None:
        return jit
    interpreted = triton.jit(function)
    interpreted.rewrite().__annotations__ = function.__annotations__
    return interpreted


def from_tensor(matrix, block, layout):
    return SimpleNamespace(data=matrix.view(torch.int16).numpy(), block=block)


def load(monkeypatch):
    """A copy of kvbench.kernels.hopper whose Gluon is this model."""
    language = Language(
        allocate_shared_memory=allocate_shared_memory,
        warp_specialize=warp_specialize,
        arange=lambda start, end, layout: tl.arange(start, end),
        zeros=lambda shape, dtype, layout: tensor(np.zeros([plain(n) for n in shape], np.float32), tl.float32).to(
            dtype
        ),
        full=lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        convert_layout=lambda x, layout: x,
        inline_asm_elementwise=lambda code, constraints, args, *rest: args[0],
    )
    barriers = SimpleNamespace(
        MBarrierLayout=nothing,
        init=init,
        wait=wait,
        arrive=lambda bar: settle(bar, 1),
        expect=lambda bar, size: settle(bar, 1, size),
    )
    hopper = SimpleNamespace(
        fence_async_shared=nothing,
        mbarrier=barriers,
        warpgroup_mma=mma,
        warpgroup_mma_wait=mma_wait,
    )
    gluon = SimpleNamespace(jit=jit, language=language)
    modules = {
        "": SimpleNamespace(gluon=gluon),
        ".gluon": gluon,
        ".gluon.language.nvidia.hopper": hopper,
        ".gluon.nvidia.hopper": SimpleNamespace(TensorDescriptor=SimpleNamespace(from_tensor=from_tensor)),
    }
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    spec = importlib.util.find_spec("kvbench.kernels.hopper")
    module = importlib.util.module_from_spec(spec)
    fakes = {f"triton.experimental{name}": fake for name, fake in modules.items()}
    fakes["kvbench.kernels.compat"] = SimpleNamespace(
        reinterpret=Shared.reinterpret, sync_partition=nothing, tma_load=copy
    )
    with mock.patch.dict(sys.modules, fakes):
        spec.loader.exec_module(module)
    return module
