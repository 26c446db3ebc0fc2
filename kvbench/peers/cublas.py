"""Our own decoder with exactness given up: cuBLAS for its matmuls and, if asked, FlashAttention-3 for its attention."""

from dataclasses import replace

import torch

from kvbench.backends import Backend, backend
from kvbench.peers import flash
from kvbench.peers.common import capability


def load(device: torch.device, fa3: bool) -> Backend:
    capability(device)
    ops = replace(backend("triton"), name="cublas", linear=torch.nn.functional.linear)
    return replace(ops, name="cublas-fa3", plan_attention=flash.load(device, version=3)) if fa3 else ops
