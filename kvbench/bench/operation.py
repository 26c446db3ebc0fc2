"""What every operation's benchmark is made of."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from kvbench.backends import Backend
from kvbench.bench.cases import Case
from kvbench.bench.checks import Verdict
from kvbench.bench.timer import Probe, capturable, device_probe, wall_probe
from kvbench.cache.batch import Batch
from kvbench.errors import DoesNotFit
from kvbench.plugins.loader import Implementation
from kvbench.tensors import DTYPES, KV_DTYPES, Noise

# Multiply-adds that two cores do in about a minute: in PyTorch, and in Triton's interpreter.
CPU_MINUTE = {False: 5e11, True: 3e10}


@dataclass
class Trial:
    """An implementation that has been checked on a case and is ready to be timed."""

    verdict: Verdict
    interpreted: bool
    probes: Callable[[], list[Probe]]  # the first one measures median_us
    call: Callable[[], Any]  # the work of one sample, for its peak memory
    flops: int = 0
    traffic: dict[str, int] = field(default_factory=dict)  # bytes that must move, by the column that times them
    facts: dict[str, Any] = field(default_factory=dict)  # further columns
    note: str = ""


class Operation:
    """Holds one case's seeded inputs, which all implementations share."""

    def __init__(self, case: Case, device: torch.device, seed: int) -> None:
        self.case, self.spec, self.device, self.seed = case, case.spec_on(device.type), device, seed
        # A GPU refuses what it cannot hold. The host promises it anyway, and kills the process later.
        size, total = case.footprint(device.type), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if device.type == "cpu" and size > 0.8 * total:
            raise DoesNotFit(f"needs about {size / 2**30:.1f} GiB, and the machine has {total / 2**30:.1f} GiB")
        self.random, self.noise = np.random.default_rng(seed), Noise(seed, DTYPES[case.dtype], device)
        self.slot_bytes = case.model.token_bytes(case.kv_dtype) // case.model.layers
        # Scales other than 1, so that a kernel which dropped them would be caught.
        self.variant = (
            replace(case.layer.variant, k_scale=0.5, v_scale=2.0) if case.kv_dtype == "fp8" else case.layer.variant
        )

    def check(self, impl: Implementation) -> Trial:
        raise NotImplementedError

    def trace_kernels(self, ops: Backend) -> None:
        """Issue the launches of `check` and its probes on meta tensors. Operations with quick compiles issue none."""

    def shuffled_batch(self) -> Batch:
        """The case's requests on `batch_pages` pages in random order, with the shared ones in every row."""
        case, rows = self.case, list[np.ndarray]()
        free = self.random.permutation(case.batch_pages)
        for span in case.spans:
            shared, own = case.pages_of(span)
            rows.append(np.concatenate([rows[span.parent][:shared] if shared else free[:0], free[:own]]))
            free = free[own:]
        cached, new, *_ = np.array(case.spans).T
        return Batch.of(rows, new, cached + new, case.page_size)

    def noisy_pages(self, count: int) -> torch.Tensor:
        """[K and V, pages, page_size, kv_heads, dim] for one layer. Unused slots hold noise too."""
        return self.noise(2, count, self.case.page_size, self.spec.kv_heads, self.spec.head_dim).to(
            KV_DTYPES[self.case.kv_dtype]
        )

    def timed(self, call: Callable[[], Any], column: str = "median_us", graph: bool = True) -> list[Probe]:
        """Probes for a call's time on the device and, on a GPU, for the main call's time as Python sees it."""
        gpu = self.device.type == "cuda"
        eager = [wall_probe("eager_us", call, self.device)] if gpu and column == "median_us" else []
        return [device_probe(column, call, self.device, graph and capturable(call, self.device)), *eager]
