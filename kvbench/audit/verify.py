"""An audit from start to end: in a worker process for a name, and in this one for a function."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kvbench.audit.audit import Audit, Finding, judge
from kvbench.audit.checks import Check, Shape, checks
from kvbench.bench.cases import BASE_TIMEOUT_SECONDS, Case
from kvbench.bench.worker import Crash, Worker
from kvbench.errors import BadInput
from kvbench.model.built_in import BUILT_IN
from kvbench.model.config import from_config
from kvbench.model.spec import DTYPE_NAMES, check_heads

PAGE_SIZES = [16, 1, 32, 48, 64, 256]
# Batch, cached, new and page size, for an implementation of something other than attention.
OTHER_CASES = [(1, 0, 1, 16), (3, 17, 47, 16), (2, 300, 129, 1), (33, 100, 1, 48), (2, 4000, 300, 256)]


def _shape(
    on_gpu: bool, supports: dict, dtype: str | None = None, heads: tuple[int, int] | None = None,
    head_dim: int | None = None, page_sizes: list[int] | None = None, seed: int = 0,
) -> tuple[Shape, list[int]]:  # fmt: skip
    """What was asked for, or else the usual values, or else the first that the kernel supports."""

    def usable(key: str, usual: list) -> list:
        return [value for value in usual if value in supports.get(key, usual)] or list(supports[key])[:3]

    sizes = page_sizes or usable("page_sizes", PAGE_SIZES)
    dtype, dim = (
        dtype or usable("dtypes", list(DTYPE_NAMES))[0],
        head_dim or usable("head_dims", [128 if on_gpu else 64])[0],
    )
    if dtype not in DTYPE_NAMES:
        raise BadInput(f"dtype {dtype!r} is not one of {', '.join(DTYPE_NAMES)}")
    shape = Shape(dtype, *(heads or ((32, 8) if on_gpu else (4, 2))), dim, sizes[0], seed)
    check_heads(shape.heads, shape.kv_heads, dim)
    return shape, sizes


def verify(impl: str, case: Check | None = None, timeout: float | None = None, **options: Any) -> Audit:
    # Threads that spin between small operations crawl on a busy machine, and nothing is timed here.
    with Worker(timeout, OMP_WAIT_POLICY="PASSIVE") as worker:
        device, about = worker.call("bench.machine.device_name"), worker.call("plugins.loader.describe", impl)
        shape, page_sizes = _shape(device != "a CPU", about.supports, **options)
        if "prefill" not in about.ops:
            return Audit(impl, shape, device, {op: _other(worker, impl, op, shape) for op in about.ops})
        examine = partial(worker.call, "audit.examiner.examine", impl, shape, blame=True)
        findings = judge(
            examine, [case] if case else checks(device != "a CPU", page_sizes, shape.seed), shrink=not case
        )
        if about.triton and not case:
            finding = findings["oracle"] = Finding("equal to the oracle")
            try:
                faults, finding.declined = worker.call(
                    "audit.against_oracle.examine", impl, shape, timeout=BASE_TIMEOUT_SECONDS
                )
                finding.fault, finding.checks = faults.get("oracle", ""), 0 if finding.declined else 3
            except Crash as crash:
                finding.fault = str(crash)
    return Audit(impl, shape, device, findings)


def _other(worker: Worker, impl: str, op: str, shape: Shape) -> Finding:
    """The checks of `kvbench run`, on a few awkward cases."""
    keys = dict(num_attention_heads=shape.heads, num_key_value_heads=shape.kv_heads, head_dim=shape.dim)
    model, finding = from_config(BUILT_IN["tiny"] | keys, "tiny"), Finding(op)
    for batch, cached, new, page_size in OTHER_CASES:
        case = Case(op, model, shape.dtype, batch, cached, new, 0, page_size, 0, shape.dtype)
        try:
            row = worker.call("bench.measure.measure", case, [impl], shape.seed, 0, blame=True)[impl]
        except Crash as crash:
            row = {"status": "error", "reason": str(crash)}
        if row["status"] in ("skipped", "oom"):
            finding.declined = row["reason"]
        elif row["status"] != "exact":
            finding.fault = f"batch {batch}, cached {cached}, new {new}, page size {page_size}: {row['reason']}"
            break
        else:
            finding.checks += 1
    return finding


def assert_exact(impl: str | Callable, **options: Any) -> None:
    """Raise AssertionError, with the findings, unless reuse leaves this attention kernel's bits alone.

    A function runs in this process, so its exceptions pass through. A name runs in its own, as in `kvbench verify`.
    The options are dtype, heads=(query, KV), head_dim, page_sizes and seed.
    """
    __tracebackhide__ = True
    if isinstance(impl, str):
        audit = verify(impl, **options)
    else:
        from kvbench.audit.examiner import Examiner
        from kvbench.bench.machine import device_name
        from kvbench.plugins.loader import from_function

        found, device = from_function(impl), device_name()
        if "prefill" not in found.ops:
            raise BadInput(f"{found.name} is not attention; pass its name to audit it")
        shape, page_sizes = _shape(device != "a CPU", found.supports, **options)
        findings = judge(Examiner(found, shape).examine, checks(device != "a CPU", page_sizes, shape.seed))
        audit = Audit(found.name, shape, device, findings)
    if not audit.exact:
        raise AssertionError(audit.text())
