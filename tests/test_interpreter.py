"""Instructions that Triton's interpreter must compute as a GPU does. With a GPU, these tests run on it."""

import pytest
import torch
import triton.language as tl
from helpers import DEVICE, assert_same

from kvbench.kernels import probe
from kvbench.kernels.target import jit
from kvbench.reference.precision import fused_multiply_add

# (1 + 2**-12) ** 2 is halfway between two fp32 values, and the addend is too small to survive an fp64 sum.
FACTOR = 1 + 2**-12
DOUBLE_ROUNDING_CASES = [(2**-80, 1 + 2**-11 + 2**-23), (-(2**-80), 1 + 2**-11), (0.0, 1 + 2**-11)]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("addend", "expected"), DOUBLE_ROUNDING_CASES)
def test_fma_rounds_once(sign, addend, expected):
    operands = torch.tensor([[sign * FACTOR], [FACTOR], [sign * addend]], device=DEVICE)
    assert probe.elementwise(operands)[1].item() == sign * expected
    assert fused_multiply_add(*operands).item() == sign * expected


def test_fma_keeps_infinities():
    operands = torch.tensor([[-torch.inf, 3e38], [2.0, 3e38], [1.0, 0.0]], device=DEVICE)
    assert fused_multiply_add(*operands).tolist() == [-torch.inf, torch.inf]


@jit
def copy_if_positive(source, target, count):
    index = tl.arange(0, 4)
    tl.store(target + index, tl.load(source + index, (index < 3) & (count > 0), 0.0))


@pytest.mark.parametrize(("count", "expected"), [(2, [1.0, 1.0, 1.0, 0.0]), (0, [0.0] * 4)])
def test_a_scalar_comparison_is_a_mask(count, expected):
    source, target = torch.ones(2, 4, device=DEVICE)
    copy_if_positive[(1,)](source, target, count)
    assert_same(target, torch.tensor(expected, device=DEVICE))
