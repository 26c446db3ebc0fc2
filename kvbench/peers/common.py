"""What the adapters share."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from kvbench.cache.batch import Batch
from kvbench.errors import Unsupported
from kvbench.tensors import indices


def library(name: str) -> Any:
    try:
        return import_module(name)
    except Exception as error:  # a build for another torch or CUDA fails in many ways
        raise Unsupported(f"cannot import {name}: {error}") from error


def capability(device: torch.device) -> int:
    """The GPU's generation: 9 for Hopper."""
    if device.type != "cuda":
        raise Unsupported("needs a CUDA GPU")
    return torch.cuda.get_device_capability(device)[0]


def require_16_bits(pages: torch.Tensor) -> None:
    if pages.element_size() != 2 or pages.shape[3] % 8:
        raise Unsupported("is run only on bf16 or fp16 pages, with a head dim that is a multiple of 8")


def int32(values: Any, device: torch.device) -> torch.Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.int32, device=device)


class Unpaged(NamedTuple):
    """The plan of a kernel that knows no pages. Its keys are gathered outside the timed call."""

    batch: Batch
    prepare: Callable  # takes q, k and v as [requests, tokens, heads, dim], and returns the call

    def bind(self, q: torch.Tensor, k_pages: torch.Tensor, v_pages: torch.Tensor) -> Callable[[], torch.Tensor]:
        if np.ptp(self.batch.new_lens) or np.ptp(self.batch.seq_lens):
            raise Unsupported("needs requests of one length")
        requests = np.arange(len(self.batch.seq_lens))[:, None]
        slots = indices(self.batch.slots(requests, np.arange(self.batch.seq_lens[0])), q.device)
        k, v = (pages.flatten(0, 1)[slots] for pages in (k_pages, v_pages))
        return self.prepare(q.unflatten(0, (len(requests), -1)), k, v)
