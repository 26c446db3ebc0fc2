"""Compiles the kernel variants of a sweep in parallel, before its first case."""

from kvbench.bench.cases import Case
from kvbench.bench.measure import OPERATIONS
from kvbench.kernels.compilation import compile_without_launching
from kvbench.plugins.loader import load
from kvbench.tensors import META


def precompile_cases(cases: dict[Case, list[str]], seed: int) -> None:
    """Trace each case on meta tensors with each Triton implementation that it lists."""
    with compile_without_launching():
        for case, names in cases.items():
            for impl in map(load, names):
                if impl.is_triton and case.op in impl.ops and not case.declined():
                    with impl.active():
                        OPERATIONS[case.op](case, META, seed).trace_kernels(impl.backend(META))
