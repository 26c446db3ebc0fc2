"""A user's function, fitted to the calls that kvbench makes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kvbench.cache.batch import Batch
from kvbench.errors import BadInput, Unsupported
from kvbench.model.variant import PLAIN, Variant
from kvbench.peers.common import int32
from kvbench.tensors import FP8, KV_DTYPES

KINDS = {6: "attention", 5: "store", 8: "rope", 2: "lookup"}  # by the number of arguments that are passed by position
LIMITS = ("devices", "dtypes", "head_dims", "page_sizes")


class Binder(NamedTuple):
    bind: Callable[..., Callable[[], torch.Tensor]]
    tables: tuple[torch.Tensor, ...]


class Plugin:
    """`function.supports` may hold `op` and lists for LIMITS. `function.plan` may make attention's `plan`."""

    def __init__(self, function: Callable) -> None:
        self.function, self.supports = function, dict(getattr(function, "supports", {}))
        for key in self.supports.keys() - {"op", *LIMITS}:
            raise BadInput(f"`supports` has {key!r}; its keys are op, {', '.join(LIMITS)}")
        names: dict[Any, str] = {dtype: name for name, dtype in KV_DTYPES.items()}
        for key in self.supports.keys() - {"op"}:
            given = self.supports[key]
            self.supports[key] = [
                names.get(x, x) for x in ([given] if isinstance(given, str | int | torch.dtype) else given)
            ]
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # a compiled function may not tell
            parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
        self._keywords = {p.name for p in parameters if p.kind != p.VAR_POSITIONAL} | {p.kind for p in parameters}
        needed = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL and p.name != "plan" for p in parameters)
        self.kind = self.supports.get("op") or KINDS.get(6 if self._takes_any(positional=True) else needed, "")
        if self.kind not in KINDS.values():
            kinds = ", ".join(f"{kind} {count}" for count, kind in KINDS.items())
            raise BadInput(f"it needs {needed} arguments, or declares an unknown op; the signatures have: {kinds}")

    @property
    def ops(self) -> list[str]:
        return ["prefill", "decode"] if self.kind == "attention" else [self.kind]

    def operations(self) -> dict[str, Any]:
        """The fields of a Backend that it provides."""
        if self.kind == "rope":
            return dict(rope_store=self._write, rotate=self._rotate)
        return dict(store=self._write) if self.kind == "store" else dict(plan_attention=self._plan_attention)

    def _takes_any(self, positional: bool = False) -> bool:
        return (inspect.Parameter.VAR_POSITIONAL if positional else inspect.Parameter.VAR_KEYWORD) in self._keywords

    def _admit(self, pages: torch.Tensor, options: dict[str, Any]) -> None:
        dtype = next(name for name, each in KV_DTYPES.items() if each == pages.dtype)
        for key, value in zip(LIMITS, (pages.device.type, dtype, pages.shape[3], pages.shape[1]), strict=True):
            if value not in self.supports.get(key, [value]):
                raise Unsupported(f"{value} is not among the {key} that it supports")
        for key in options:
            if key not in self._keywords and not self._takes_any():
                raise Unsupported(f"it takes no `{key}` keyword")

    def _call(self, function: Callable, *args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except NotImplementedError as error:
            raise Unsupported(f"it declines: {error}") from None

    def _plan_attention(
        self, batch: Batch, heads: int, k_pages: torch.Tensor, variant: Variant = PLAIN, dtype: Any = None
    ) -> Binder:
        options: dict[str, Any] = {key: value for key in ("window", "softcap") if (value := getattr(variant, key))}
        if variant.score_scale(k_pages.shape[3]) != PLAIN.score_scale(k_pages.shape[3]):
            options["scale"] = variant.scale
        if k_pages.dtype == FP8:
            options |= dict(k_scale=variant.k_scale, v_scale=variant.v_scale)
        tables = tuple(int32(x, k_pages.device) for x in (batch.page_table, batch.cu_seqlens_q, batch.seq_lens))

        def bind(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *sinks: torch.Tensor) -> Callable[[], torch.Tensor]:
            keywords = options | ({"sinks": sinks[0]} if sinks else {})
            self._admit(k, keywords)
            if planner := getattr(self.function, "plan", None):
                keywords["plan"] = self._call(planner, q, k, v, *tables, **keywords)
            return lambda: self._call(self.function, q, k, v, *tables, **keywords)

        return Binder(bind, tables)

    def _write(self, k: torch.Tensor, v: torch.Tensor, k_pages: torch.Tensor, *more: Any) -> None:
        *rest, (k_scale, v_scale) = more
        options = dict(k_scale=k_scale, v_scale=v_scale) if k_pages.dtype == FP8 else {}
        self._admit(k_pages, options)
        self._call(self.function, k, v, k_pages, *rest, **options)

    def _rotate(self, x: torch.Tensor, positions: torch.Tensor, *angles: Any) -> torch.Tensor:
        """By storing into a scratch pool, in order."""
        size = min(self.supports.get("page_sizes", [16]))
        pool, slots = x.new_zeros(2, -(-len(x) // size), size, *x.shape[1:]), torch.arange(len(x), device=x.device)
        self._call(self.function, x, x, *pool, slots, positions, *angles)
        return pool[0].flatten(0, 1)[: len(x)]
