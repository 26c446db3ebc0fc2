"""Small helpers that all implementations share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
FP8 = torch.float8_e4m3fn
KV_DTYPES = DTYPES | {"fp8": FP8}
META = torch.device("meta")
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which compare by bytes and which every operation takes."""
    return x.view(INTEGERS[x.element_size()])


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def indices(values: Any, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64)).to(device, non_blocking=True)


class Noise:
    """Seeded normal tensors of one dtype, drawn on their device."""

    def __init__(self, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self._generator = None if device == META else torch.Generator(device).manual_seed(seed)

    def __call__(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(mean, std, generator=self._generator)


@dataclass(frozen=True)
class Plan:
    """Attention for one batch: call it with `q, k_pages, v_pages` and, where a layer has them, `sinks`.

    Two plans of equal `shape` launch the same work and differ only in their `tables`, so one CUDA graph serves both.
    """

    attend: Callable[..., torch.Tensor]
    tables: tuple[torch.Tensor, ...] = ()
    shape: Hashable | None = None

    def __call__(self, *tensors: torch.Tensor | None) -> torch.Tensor:
        return self.attend(*tensors)

    def bind(self, *tensors: torch.Tensor) -> Callable[[], torch.Tensor]:
        return partial(self.attend, *tensors)
