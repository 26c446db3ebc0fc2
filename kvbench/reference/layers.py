"""The decoder's row-wise steps, from operations that round an element alike wherever it lies in a tensor."""

import torch
from torch.nn.functional import pad


def add_norm(
    stream: torch.Tensor, update: torch.Tensor | None, weight: torch.Tensor, eps: float, offset: float = 0.0
) -> torch.Tensor:
    """Add `update` to the residual stream in place, and return the stream's RMS norm times `weight + offset`."""
    if update is not None:
        stream += update
    wide, length = stream.float(), stream.shape[1]
    # torch.sum orders its additions by the tensor's shape, so the tree is written out.
    squares = pad(wide * wide, (0, (1 << (length - 1).bit_length()) - length))
    while squares.shape[1] > 1:
        squares = torch.add(*squares.chunk(2, 1))
    return (wide / (squares / length + eps).sqrt() * (weight.float() + offset)).to(stream.dtype)


def gated(gate_up: torch.Tensor, gelu: bool = False) -> torch.Tensor:
    """silu(gate) * up, or the tanh form of gelu. On a CPU, torch's own round a vector's tail differently."""
    gate, up = gate_up.float().chunk(2, 1)
    odds = gate * (1.5957691216 + 0.0713548163 * gate * gate) if gelu else gate
    return (gate / (1 + (-odds).exp()) * up).to(gate_up.dtype)
