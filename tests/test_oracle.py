import pytest
import torch

from kvbench.audit import against_oracle, oracle
from kvbench.audit.checks import Shape
from kvbench.audit.oracle import AMPERE, HOPPER
from kvbench.kernels import target


def dot(core, products, c=0.0):
    """Each product is a 16-bit number times one."""
    a = torch.tensor([products], dtype=torch.bfloat16)
    return core.dot(a, torch.ones_like(a).T, torch.tensor([[c]])).item()


def test_terms_are_cut_before_they_are_added():
    assert [dot(core, [2**-24] * 2, 1.0) for core in (AMPERE, HOPPER)] == [1 + 2**-23] * 2
    assert [dot(core, [2**-25] * 4, 1.0) for core in (AMPERE, HOPPER)] == [1, 1 + 2**-23]
    assert dot(HOPPER, [2**-26] * 8, 1.0) == 1


def test_the_sum_is_cut_toward_zero():
    assert [dot(HOPPER, [sign * 2**-24, sign * 2**-25], sign) for sign in (1.0, -1.0)] == [1, -1]


def test_a_generation_adds_its_own_number_of_products_at_once():
    products = [2**-24, *[0] * 7, 2**-24]
    assert [dot(core, products, 1.0) for core in (AMPERE, HOPPER)] == [1, 1 + 2**-23]


@pytest.mark.parametrize(("dtype", "dim", "core"), [("bf16", 64, AMPERE), ("fp16", 80, HOPPER), ("bf16", 256, HOPPER)])
def test_our_kernels_equal_the_oracle(dtype, dim, core, short_segments):
    assert against_oracle.examine("triton", Shape(dtype, 2, 1, dim, 16, 0), core) == ({}, "")


@pytest.mark.parametrize(
    ("name", "fault", "culprit"),
    [
        ("_tree_sum", lambda x: x.sum(-1, keepdim=True) * (1 + 2**-10), "their order"),
        ("fma", lambda a, b, c: a * b + c, "on its own: fma"),
    ],
)
def test_other_arithmetic_is_caught_and_named(monkeypatch, name, fault, culprit, short_segments):
    monkeypatch.setattr(oracle, name, fault)
    assert culprit in against_oracle.examine("triton", Shape("bf16", 2, 1, 64, 16, 0)).faults["oracle"]


@pytest.mark.skipif(not target.INTERPRETED, reason="a GPU has its own tensor cores")
def test_another_generation_s_rounding_is_caught(monkeypatch, short_segments):
    linear = oracle.linear
    monkeypatch.setattr(oracle, "linear", lambda core, *args: linear(AMPERE, *args))
    assert "tensor cores' product" in against_oracle.examine("triton", Shape("bf16", 2, 1, 64, 16, 0)).faults["oracle"]
