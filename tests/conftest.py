import os

import pytest
import torch
from traces import Commands

from kvbench.kernels import arithmetic, attention

# The tests run in two processes, and so do the ones that they start.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

HOST_MODULES = {"bodies", "compile", "config", "cost", "docs", "gpu_check", "replay", "report", "results", "traces"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in HOST_MODULES:
            item.add_marker(pytest.mark.host)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def hopper_kernel_compiles():
    """On Hopper, the portable kernel must not pass a test in the other's place."""
    yield
    assert not attention.hopper_failures


@pytest.fixture(params=["reference", "triton"])
def impl(request):
    return request.param


@pytest.fixture
def short_segments(monkeypatch):
    """Segments of two tiles, so that a few hundred tokens cross several."""
    monkeypatch.setattr(arithmetic, "SEGMENT", 256)


@pytest.fixture
def traffic(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands(tmp_path, capsys)
