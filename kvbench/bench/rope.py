"""`rope`: rotate and store the new keys, against keys rotated in one pass from position 0."""

from functools import partial

import torch

from kvbench.backends import Backend, backend
from kvbench.bench import truth
from kvbench.bench.cases import Case
from kvbench.bench.checks import ERROR_LIMITS
from kvbench.bench.operation import Trial
from kvbench.bench.store import Writes
from kvbench.plugins.loader import Implementation


class Rope(Writes):
    def __init__(self, case: Case, device: torch.device, seed: int) -> None:
        super().__init__(case, device, seed)
        self.rope = case.layer.rope.at(case.context)
        self.angles = torch.from_numpy(self.rope.table(case.context)).to(device), self.rope.interleaved

    def check(self, impl: Implementation) -> Trial:
        ops, verdict, pool = impl.backend(self.device), self.verdict(ERROR_LIMITS[self.case.dtype]), self.blank.clone()
        k, v = self.rows
        call = partial(ops.rope_store, k, v, *pool, self.slots, self.positions, *self.angles, self.variant.scales)
        call()
        verdict.equal("the pool", pool, self.pool_with(torch.stack([self._from_zero(ops), v])))
        stored = pool[0].flatten(0, 1).index_select(0, self.slots)
        if impl.is_triton:
            expected = self.as_stored(torch.stack([self._from_zero(backend("reference")), v]))[0]
            verdict.equal("against the reference, a key", stored, expected)
        for keys, source, positions in zip(*(x.split(4096) for x in (stored, k, self.positions)), strict=True):
            verdict.near(keys, truth.rotate(source, positions, self.rope) / self.variant.k_scale)
        probes = partial(self.timed, call)
        return Trial(verdict, ops.interpreted, probes, call, traffic={"median_us": self.moved})

    def _from_zero(self, ops: Backend) -> torch.Tensor:
        """The new keys, each request's rotated at the end of one pass over its whole sequence."""
        case, k = self.case, self.rows[0]
        prefix, positions = k.new_ones(case.prefix_len, *k.shape[1:]), torch.arange(case.context, device=self.device)
        passes = (ops.rotate(torch.cat([prefix, own]), positions, *self.angles) for own in k.split(case.new_len))
        return torch.cat([rotated[case.prefix_len :].clone() for rotated in passes])
