"""A matrix product whose rows do not depend on each other."""

import torch
from torch.nn.functional import pad

from kvbench.reference.precision import true_fp32


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """x @ weight.T + bias in fp32. BLAS picks its method by shape, so every call to it has the same number of rows."""
    rows, elements = (256, 1 << 26) if x.is_cuda else (32, 1 << 21)
    blocks = pad(x.float(), (0, 0, 0, -len(x) % rows)).split(rows)
    out, columns = x.new_empty(len(blocks) * rows, len(weight)), max(elements // weight.shape[1], 1)
    with true_fp32(x.device):
        # The weight is widened a part at a time, so that it is never held twice.
        for start in range(0, len(weight), columns):
            part = slice(start, start + columns)
            wide = weight[part].float().T
            for block, target in zip(blocks, out.split(rows), strict=True):
                target[:, part] = block @ wide if bias is None else block @ wide + bias[part]
    return out[: len(x)]
