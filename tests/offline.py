"""Compiles kernels for a GPU that is not there: the launchers run on CPU tensors, and each launch only compiles.

    python tests/offline.py 90

prints a line of JSON for each kernel variant. It needs its own process, because the tests' one has the interpreter on.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import warnings

os.environ["TRITON_INTERPRET"] = "0"

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from kvbench.backends import backend
from kvbench.bench import sweep
from kvbench.bench.cases import Case
from kvbench.bench.expand import expand
from kvbench.bench.measure import measure
from kvbench.bench.precompile import precompile_cases
from kvbench.cache.batch import Batch
from kvbench.cache.block_hash import BlockHashIndex
from kvbench.cache.index import Scope
from kvbench.kernels import probe, target
from kvbench.kernels.lookup import DeviceIndex
from kvbench.model.config import load_model
from kvbench.model.variant import PLAIN, Variant
from kvbench.tensors import FP8, KV_DTYPES

SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Driver:
    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


def compile_only(arch):
    """Turn launches into compiles, and return the dict that collects them."""
    kernels, run = {}, triton.JITFunction.run

    def collect_kernel(*, fn, key, **details):
        kernel = fn.jit_function.device_caches[0][0][key]
        kernels[kernel.hash] = fn.module.rpartition(".")[2], kernel

    def warm_up(self, *args, grid, warmup, **kwargs):
        run(self, *args, grid=grid, warmup=True, **kwargs)

    triton.runtime.driver.set_active(Driver(arch))
    triton.JITFunction.run = warm_up
    triton.knobs.runtime.jit_post_compile_hook = collect_kernel
    target.chip = lambda device: target.Chip(arch, 132, SHARED_BYTES[arch])
    return kernels


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return dict(
        shared=kernel.metadata.shared,
        registers=int(registers),
        stack=int(stack),
        products=sorted(set(re.findall(r"\b(wgmma|tcgen05|mma)\.(?:mma|sync)", ptx))),
        tf32="tf32" in ptx,
        # ptxas may fuse a multiply or an add unless it names its rounding.
        fusable=len(re.findall(r"\b(?:mul|add|sub)\.f32", ptx)),
        fma=len(re.findall(r"\bfma\.rn\.f32", ptx)),
    )


def attention(impl, dtype, dim, new, split, page=16, heads=(8, 2), length=4096, width=0, kv=None, variant=PLAIN):
    """A variant brings sinks with it."""
    pages, q = torch.empty(1, page, heads[1], dim, dtype=kv or dtype), torch.empty(new, heads[0], dim, dtype=dtype)
    batch = Batch.of([np.zeros(width or -(-length // page))], [new], [length], page)
    backend(impl).plan_attention(batch, heads[0], pages, variant, dtype, split=split)(
        q, pages, pages, None if variant == PLAIN else q.new_empty(heads[0])
    )


def rest(dtype):
    ops, rows = backend("triton"), torch.empty(5, 2, 80, dtype=dtype)
    pages, index = rows.new_empty(4, 16, 2, 80), torch.zeros(5, dtype=torch.int64)
    ops.store(rows, rows, pages, pages, index)
    ops.gather(pages, pages, index)
    ops.copy_pages(pages, pages, index, index)
    ops.rotate(rows, index, torch.empty(9, 2, 16), True)
    ops.rope_store(rows, rows, pages, pages, index, index, torch.empty(9, 2, 40), False)
    for count in (1, 300, 2048, 8192):
        ops.linear(rows.new_empty(count, 1024), rows.new_empty(2048, 1024))
    stream = rows.new_empty(5, 4096)
    ops.add_norm(stream, None, stream[0], 1e-5)
    ops.add_norm(stream, stream, stream[0], 1e-5)
    ops.gated(stream)
    probe.elementwise(torch.empty(3, 4096))
    ops.gated(stream, gelu=True)
    ops.linear(stream, stream, stream[0])
    ops.store(rows, rows, pages.to(FP8), pages.to(FP8), index)
    ops.gather(pages.to(FP8), pages.to(FP8), index)
    ops.rope_store(rows, rows, pages.to(FP8), pages.to(FP8), index, index, torch.empty(9, 2, 16), False)


def everything(arch):
    """The largest tile of each schedule, and each awkward shape once."""
    for dtype, dim, new, split in [
        (BF16, 128, 512, False), (BF16, 128, 1, True), (FP16, 64, 512, True), (BF16, 80, 1, False),
        (FP16, 256, 512, False), (FP32, 128, 1, True), (FP32, 256, 512, False),
    ]:  # fmt: skip
        yield f"{dtype} dim {dim} new {new}", lambda a=(dtype, dim, new, split): attention("triton-portable", *a)
    fancy = Variant(window=512, softcap=50.0)
    yield "variants in fp8", lambda: attention("triton-portable", BF16, 256, 1, True, kv=FP8, variant=fancy)
    yield "fp8", lambda: attention("triton-portable", BF16, 128, 512, False, kv=FP8)
    yield "variants", lambda: attention("triton-portable", BF16, 128, 512, False, variant=fancy)
    if arch == 90:
        yield "variants", lambda: attention("triton", BF16, 128, 512, False, variant=fancy)
        for dtype, dim, split, page in [
            (BF16, 128, False, 64), (BF16, 128, True, 64), (FP16, 64, False, 256), (BF16, 96, True, 48),
        ]:  # fmt: skip
            yield f"{dtype} dim {dim} page {page}", lambda a=(dtype, dim, 1, split, page): attention("triton", *a)
        yield "all ones", lambda: attention("triton", BF16, 64, 1, None, page=1, heads=(1, 1), length=1)
        yield "one page", lambda: attention("triton", BF16, 64, 1, None, heads=(1, 1), length=1)
        yield "fp32", lambda: rest(FP32)
    yield "bf16", lambda: rest(BF16)
    for page in (1, 48):
        yield f"page {page}", lambda p=page: DeviceIndex(BlockHashIndex(p), "cpu").match([Scope("m")], [[1] * 99])


def ragged(arch):
    """Batches that differ in everything that must not cause a compile."""
    for width in range(1, 41):
        for length in (1, 15, 16, 17):
            shape = dict(length=length, width=max(width, -(-length // 16)))
            yield "ragged", lambda s=shape: attention("triton", BF16, 128, min(s["length"], 16), None, **s)


def breadth(arch):
    def launch(case):
        spans, spec = case.spans, case.model
        new, lens = [span.new for span in spans], [span.cached + span.new for span in spans]
        batch = Batch.of([np.arange(case.request_pages)] * case.batch, new, lens, case.page_size)
        pages = torch.empty(1, case.page_size, spec.kv_heads, spec.head_dim, dtype=KV_DTYPES[case.kv_dtype])
        q = torch.empty(batch.tokens, spec.heads, spec.head_dim, dtype=KV_DTYPES[case.dtype])
        backend("triton").plan_attention(batch, spec.heads, pages, case.layer.variant, q.dtype)(q, pages, pages)

    for case in expand(sweep.resolve(sweep.read_sweep("breadth"), {}, "cuda"), []):
        yield case.model.name, lambda case=case: launch(case)


def precompile(arch):
    """After precompilation, the checks of the same cases must compile nothing."""
    model = load_model("tiny")
    decode = Case("decode", model, "bf16", 2, 2100, 1, 0, 16, 0, "bf16")
    request = Case("request", model, "bf16", 1, 40, 3, 0, 16, 2**20, "bf16")
    yield "precompiled", lambda: precompile_cases({decode: ["triton"], request: ["triton", "reference"]}, 0)
    # Kernels do not run here, so logits are arbitrary and every verdict is ignored.
    for case in (decode, request):
        yield "missed", lambda case=case: measure(case, ["triton"], 0, 0, lambda *progress: None)


SUITES = {"ragged": ragged, "breadth": breadth, "precompile": precompile}

if __name__ == "__main__":
    arch = int(sys.argv[1])
    kernels = compile_only(arch)
    warnings.filterwarnings("error", "the Hopper kernel does not compile")
    for label, launch in SUITES.get("".join(sys.argv[2:]), everything)(arch):
        known = len(kernels)
        launch()
        for file, kernel in list(kernels.values())[known:]:
            print(json.dumps(dict(file=file, label=label, **describe(kernel))), flush=True)
