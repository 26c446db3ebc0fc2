"""Every kernel compiles for every supported chip, with or without one at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Bytes that one block may use, from the table of compute capabilities in NVIDIA's CUDA programming guide.
LIMITS = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
PRODUCTS = {80: "mma", 86: "mma", 89: "mma", 90: "wgmma", 100: "tcgen05"}
HERE = Path(__file__).parent


def compiled(*args, python=sys.executable):
    environment = os.environ | {"PYTHONPATH": str(HERE.parent)}
    done = subprocess.run([python, HERE / "offline.py", *args], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module", params=["installed", pytest.param("3.6.0", marks=pytest.mark.slow)])
def python(request, tmp_path_factory):
    """An interpreter with the installed Triton, or with the oldest supported one. That has no build for Python 3.15."""
    if request.param == "installed":
        return sys.executable
    if sys.version_info >= (3, 15):
        pytest.skip(f"Triton {request.param} needs Python 3.14 or earlier")
    directory = tmp_path_factory.mktemp("triton")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory]
    subprocess.run([*install, f"triton=={request.param}"], check=True)
    wrapper = directory / "python"
    wrapper.write_text(f'#!/bin/sh\nPYTHONPATH="{directory}:$PYTHONPATH" exec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    version = subprocess.check_output([wrapper, "-c", "import triton; print(triton.__version__)"], text=True)
    assert version.strip() == request.param
    return wrapper


@pytest.mark.parametrize("arch", [86, 90, 100, *(pytest.param(arch, marks=pytest.mark.slow) for arch in (80, 89))])
def test_kernels_fit_the_chip_and_keep_their_arithmetic(arch, python):
    kernels = compiled(str(arch), python=python)
    files = {"portable", "merge", "store", "rope", "matmul", "layers", "lookup", "probe"}
    assert {kernel["file"] for kernel in kernels} == files | ({"hopper"} if arch == 90 else set())
    for kernel in kernels:
        assert kernel["shared"] <= LIMITS[arch], kernel
        assert not kernel["tf32"] and not kernel["fusable"], kernel
        if kernel["file"] in ("portable", "hopper", "matmul") and "32" not in kernel["label"].split()[0]:
            assert kernel["products"] == [PRODUCTS[arch]], kernel
        if kernel["file"] == "rope":
            assert not kernel["fma"], kernel
        if kernel["file"] == "hopper":
            assert not kernel["stack"], kernel
        if kernel["file"] == "portable" and arch < 89 and kernel["label"].endswith(("fp8", "new 1")):
            assert kernel["stack"] < 256, kernel


@pytest.mark.parametrize("arch", [80, 90])
def test_table_widths_and_lengths_cause_no_further_compiles(arch, python):
    assert len(compiled(str(arch), "ragged", python=python)) == 1


def test_precompilation_covers_the_kernels_that_a_check_launches(python):
    kernels = compiled("90", "precompile", python=python)
    assert {kernel["label"] for kernel in kernels} == {"precompiled"}
    assert {kernel["file"] for kernel in kernels} == {"hopper", "merge", "matmul", "layers", "rope"}
