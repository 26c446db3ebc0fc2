"""Launch one kernel on a small input and compare it with the reference: python -m benchmarks.gpu_check.smoke NAME."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

import kvbench
from kvbench.backends import Backend, backend
from kvbench.bench.checks import ERROR_LIMITS, relative_error
from kvbench.cache.batch import Batch
from kvbench.kernels.attention import hopper_failures
from kvbench.tensors import Noise, default_device

PAGE_SIZE = 64


def run_attention(ops: Backend, noise: Noise, new_len: int, seq_len: int) -> torch.Tensor:
    page_count = -(-seq_len // PAGE_SIZE)
    k_pages, v_pages = noise(2, page_count, PAGE_SIZE, 2, 128)
    batch = Batch.of([range(page_count)], [new_len], [seq_len], PAGE_SIZE)
    return ops.plan_attention(batch, 8, k_pages)(noise(new_len, 8, 128), k_pages, v_pages)


def run_store(ops: Backend, noise: Noise) -> torch.Tensor:
    pages = noise(2, 2, PAGE_SIZE, 2, 128)
    ops.store(*noise(2, 70, 2, 128), *pages, torch.arange(70, device=noise.device))
    return pages


def run_rope(ops: Backend, noise: Noise) -> torch.Tensor:
    return ops.rotate(noise(70, 2, 128), torch.arange(70, device=noise.device), noise(70, 2, 64).float(), False)


def run_matmul(ops: Backend, noise: Noise) -> torch.Tensor:
    return ops.linear(noise(70, 256), noise(192, 256))


def run_layers(ops: Backend, noise: Noise) -> torch.Tensor:
    return ops.gated(ops.add_norm(noise(70, 256), noise(70, 256), noise(256), 1e-5))


def check_kernel(run_kernel: Callable[[Backend, Noise], torch.Tensor], impl: str = "triton") -> None:
    actual, expected = (
        run_kernel(backend(name), Noise(0, torch.bfloat16, default_device())) for name in (impl, "reference")
    )
    error = relative_error(actual, expected.double())
    if error > ERROR_LIMITS["bf16"]:
        sys.exit(f"relative error {error:.3g} against the reference exceeds {ERROR_LIMITS['bf16']:.3g}")
    if hopper_failures:
        sys.exit(hopper_failures[0])


def check_lookup() -> None:
    index, scope, tokens = kvbench.BlockHashIndex(16), kvbench.Scope("model"), np.arange(48, dtype=np.int32)
    index.insert(scope, tokens[:32], [7, 3])
    pages = kvbench.DeviceIndex(index, default_device()).match([scope], [tokens]).tolist()
    if pages != [[7, 3, -1]]:
        sys.exit(f"the lookup returned pages {pages}; expected [[7, 3, -1]]")


CHECKS: dict[str, Callable[[], None]] = {
    "attention": partial(check_kernel, partial(run_attention, new_len=200, seq_len=300)),
    "attention-portable": partial(check_kernel, partial(run_attention, new_len=200, seq_len=300), "triton-portable"),
    "merge": partial(check_kernel, partial(run_attention, new_len=1, seq_len=2100)),
    "store": partial(check_kernel, run_store),
    "rope": partial(check_kernel, run_rope),
    "matmul": partial(check_kernel, run_matmul),
    "layers": partial(check_kernel, run_layers),
    "lookup": check_lookup,
}

if __name__ == "__main__":
    CHECKS[sys.argv[1]]()
