"""Matmuls, norms and activations give a row the same bits in any company."""

import pytest
import torch
from helpers import DEVICE, assert_accurate, assert_same, noise

from kvbench.backends import backend


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(("depth", "columns"), [(1024, 512), (200, 77)])
def test_matmul_rows(impl, dtype, depth, columns):
    x, weight, linear = noise(0, dtype)(129, depth), noise(1, dtype)(columns, depth), backend(impl).linear
    full = linear(x, weight)
    assert_accurate(full, x.double() @ weight.double().T)
    for start, end in [(128, 129), (0, 1), (5, 22), (31, 100)]:
        assert_same(linear(x[start:end], weight), full[start:end])


@pytest.mark.gpu
def test_matmul_rows_across_tile_shapes(impl):
    x, weight, linear = noise()(8192, 4096), noise(1)(4096, 4096), backend(impl).linear
    full = linear(x, weight)
    assert_accurate(full, x.double() @ weight.double().T)
    for rows in (1, 64, 65, 333, 1024):
        assert_same(linear(x[-rows:], weight), full[-rows:])


def test_fp32_is_never_computed_in_less(impl):
    x = torch.full((16, 16), 1 + 2**-12, device=DEVICE)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = backend(impl).linear(x, torch.eye(16, device=DEVICE))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_same(out, x)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_norm_rows(impl, dtype):
    (stream, update), gain, norm = noise(0, dtype)(2, 4096, 72), noise(1, dtype)(72), backend(impl).add_norm
    added = stream.clone()
    full = norm(added, update, gain, 1e-5)
    assert_same(added, stream + update)
    assert_accurate(full, torch.rms_norm(added.double(), [72], gain.double(), 1e-5))
    for rows in (1, 255, 256, 257):
        assert_same(norm(stream[-rows:].clone(), update[-rows:], gain, 1e-5), full[-rows:])
        assert_same(norm(added[:rows], None, gain, 1e-5), full[:rows])


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_swiglu_rows(impl, dtype):
    x, swiglu = noise(0, dtype)(67, 2 * 1031, std=4), backend(impl).gated
    x[0, :2] = torch.tensor([-200, 200])
    full, (gate, up) = swiglu(x), x.double().chunk(2, 1)
    assert_accurate(full, torch.nn.functional.silu(gate) * up)
    assert_same(torch.cat([swiglu(rows) for rows in x.split([1, 1, 3, 17, 45])]), full)
