"""Holds our cached, paged and split attention, and our matmul, to the oracle's bytes."""

from contextlib import nullcontext

import torch

from kvbench.audit import oracle
from kvbench.audit.checks import BLOCK, Call, Outcome, Shape
from kvbench.audit.examiner import Examiner, difference
from kvbench.bench.checks import differing
from kvbench.kernels import arithmetic, probe, target
from kvbench.plugins.loader import load
from kvbench.tensors import DTYPES, Noise, default_device


def examine(impl: str, shape: Shape, core: oracle.TensorCore | None = None) -> Outcome:
    """The interpreter has no tensor cores, so there it borrows those of `core`, which is Hopper's by default."""
    device, arch = default_device(), target.chip(default_device()).arch
    core = (core or oracle.HOPPER) if target.INTERPRETED else oracle.CORES.get(arch)
    if core is None or shape.dtype == "fp32":
        return Outcome({}, "the oracle models 16-bit products on sm_80, 86, 89, 90 and 100")
    hardware = nullcontext()
    if target.INTERPRETED:
        from kvbench.kernels.interpreter import borrowing

        def exp2(x: torch.Tensor) -> torch.Tensor:
            return oracle.exp2(x.to(device)).cpu()

        hardware = borrowing(core.dot, exp2)  # type: ignore[assignment]
    with hardware:
        matmul = _matmul(impl, shape, core, device)
        culprits = ["the tensor cores' product"] * bool(matmul) + _instructions(device)
        fault = _attention(impl, shape, core) or matmul or "the sampled rows are equal" * bool(culprits)
        if fault:
            fault += f". What differs on its own: {', '.join(culprits) or 'no instruction, so it is their order'}"
    return Outcome({"oracle": fault} if fault else {})


def _attention(impl: str, shape: Shape, core: oracle.TensorCore) -> str:
    """Sampled rows of a short cold prefill, a tail after a hit, a split decode, and decodes over a shared prefix."""
    examiner, segment = Examiner(load(impl), shape), arithmetic.SEGMENT
    end = (segment // BLOCK + 1) * BLOCK
    tile, shared = (
        arithmetic.key_tile(shape.dim, DTYPES[shape.dtype]),
        ((0, end - 1, end), (1, segment, segment + 1)),
    )
    for call in (
        Call(((0, 0, 20), (1, BLOCK - 10, BLOCK)), page_size=16, stale="nan"),
        Call(((2, 2 * end - 1, 2 * end),), page_size=64),
        Call(shared, common=end, share=True),
    ):
        for (text, start, stop), out in zip(call.spans, examiner.run(call)[0], strict=True):
            q, k, v = examiner.text(text, stop, call.common)
            for at in range(stop - 1, start - 1, -2):
                expected = oracle.attention(core, q[at].contiguous(), k[: at + 1], v[: at + 1], tile, segment)
                if found := difference(out[at - start], expected, "head {0[0]}, lane {0[1]}".format):
                    return f"attention at position {at}: {found}"
    return ""


def _matmul(impl: str, shape: Shape, core: oracle.TensorCore, device: torch.device) -> str:
    """Two parts of the product nearly cancel, which brings the accumulator's last bits into the 16-bit result."""
    noise, found = Noise(shape.seed, DTYPES[shape.dtype], device), load(impl)
    x, weight = noise(300 if device.type == "cuda" else 5, 200), noise(96, 200)
    x, weight = torch.cat([x, x, x / 512], 1), torch.cat([weight, -weight, weight], 1)
    with found.active():
        out = found.backend(device).linear(x, weight)[-5:]
    fault = difference(out, oracle.linear(core, x[-5:], weight), "row {0[0]}, column {0[1]}".format)
    return fault and f"matmul: {fault}"


def _instructions(device: torch.device) -> list[str]:
    a, b, c = x = Noise(0, torch.float32, device)(3, 4096, std=8)
    expected = {"exp2": oracle.exp2(a), "fma": oracle.fma(a, b, c), "division": (1 / a.double()).float()}
    return [
        name for name, got in zip(expected, probe.elementwise(x), strict=True) if differing(got, expected[name]).any()
    ]
