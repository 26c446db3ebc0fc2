"""`prefill` and `decode`: attention after a hit, against the same rows of each request's cold prefill."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch

from kvbench.backends import Backend
from kvbench.bench import truth
from kvbench.bench.cases import Case, Span
from kvbench.bench.checks import ERROR_LIMITS, Verdict, fingerprint
from kvbench.bench.operation import CPU_MINUTE, Operation, Trial
from kvbench.bench.timer import Probe, wall_probe
from kvbench.cache.batch import Batch
from kvbench.errors import Unsupported
from kvbench.peers import PEERS
from kvbench.plugins.loader import Implementation
from kvbench.tensors import bits, indices

SAMPLED_ROWS = 16  # of each request, for the fp64 check
MOST_COLD_TOKENS = 2**17  # in a batch whose cold prefill is timed


class Attention(Operation):
    def __init__(self, case: Case, device: torch.device, seed: int) -> None:
        super().__init__(case, device, seed)
        self.head = self.spec.heads, self.spec.head_dim
        self.batch, self.pages = self.shuffled_batch(), self.noisy_pages(case.batch_pages)
        self.q = self.noise(self.batch.tokens, *self.head)
        self.sinks = [self.noise(self.spec.heads, mean=2.0)] if self.spec.sinks else []
        self.sampled = np.array([0, *self.random.integers(case.new_len, size=SAMPLED_ROWS - 2), -1])

    @cached_property
    def _initial_fingerprints(self) -> list[bytes]:
        return self._fingerprint_inputs()

    def _fingerprint_inputs(self) -> list[bytes]:
        return [fingerprint(x) for x in (self.q, self.pages)]

    def _bind_plan(self, ops: Backend, q: torch.Tensor, pages: torch.Tensor, batch: Batch) -> Callable:
        planned = ops.plan_attention(batch, self.spec.heads, pages[0], self.variant, q.dtype)
        return planned.bind(q, *pages, *self.sinks)

    def _create_cold_request(self, span: Span, query_count: int) -> Batch:
        """`span` alone in consecutive pages, with at most `query_count` of its last tokens as queries."""
        length, page_count = span.cached + span.new, sum(self.case.pages_of(span))
        return Batch.of([range(page_count)], [min(query_count, length)], [length], self.case.page_size)

    def _create_cold_batch(self) -> Batch | None:
        """The whole batch with nothing cached, where that is quick enough to time."""
        case, seq_lens = self.case, self.batch.seq_lens
        slow = self.device.type == "cpu" and self._work(case.context) > CPU_MINUTE[False] / 30
        if slow or not case.prefix_len or seq_lens.sum() > MOST_COLD_TOKENS:
            return None
        return Batch(self.batch.page_table, seq_lens, seq_lens, case.page_size)

    def trace_kernels(self, ops: Backend) -> None:
        spans = {span.cached + span.new: span for span in self.case.spans}.values()
        cold_requests = [self._create_cold_request(span, self.case.context) for span in spans]
        for batch in filter(None, [self.batch, self._create_cold_batch(), *cold_requests]):
            self._bind_plan(ops, self.q.new_empty(batch.tokens, *self.head), self.pages, batch)()

    def check(self, impl: Implementation) -> Trial:
        case, ops = self.case, impl.backend(self.device)
        if impl.name in PEERS and self.sinks:
            raise Unsupported("is not run with sinks")
        if impl.name == "fa3-cascade" and (case.batch == 1 or case.shared_len < case.page_size):
            raise Unsupported("needs a prefix that the batch shares")
        redone = self._rows_to_recompute(ops.interpreted)
        initial_fingerprints = self._initial_fingerprints
        prepare = partial(self._bind_plan, ops)
        verdict = Verdict(ERROR_LIMITS[case.dtype])
        plan = partial(prepare, self.q, self.pages, self.batch)
        call = plan()
        news = [span.new for span in case.spans]
        outputs, cold_q = call().clone().split(news), self.q.new_ones(redone, *self.head)
        for i, (span, q, out) in enumerate(zip(case.spans, self.q.split(news), outputs, strict=True)):
            # The cold run has this request alone, in other pages, with zeros in its unused slots.
            length, pages = span.cached + span.new, sum(case.pages_of(span))
            own = self.pages.index_select(1, indices(self.batch.page_table[i, :pages], self.device))
            k, v = own.flatten(1, 2)[:, :length]
            bits(own).flatten(1, 2)[:, length:] = 0
            cold_q[-span.new :] = q
            alone = self._create_cold_request(span, redone)
            verdict.equal(f"request {i}", out, prepare(cold_q[-length:], own, alone)()[-span.new :])
            rows = indices(np.unique(self.sampled % span.new), self.device)
            verdict.near(out[rows], truth.attention(q[rows], span.cached + rows, k, v, self.variant, *self.sinks))
        verdict.require(initial_fingerprints == self._fingerprint_inputs(), "it changed its inputs")

        def probes() -> list[Probe]:
            # The reference's temporaries grow with each query block. A graph's memory pool would reserve them all.
            graph = impl.name != "reference"
            samplers = [*self.timed(call, "median_us", graph), wall_probe("plan_us", plan, self.device)]
            if cold_batch := self._create_cold_batch():
                cold_call = prepare(self.noise(cold_batch.tokens, *self.head), self.pages, cold_batch)
                samplers += self.timed(cold_call, "cold_us", graph)
            return samplers

        seen, keys = self._needs()
        return Trial(
            verdict,
            ops.interpreted,
            probes,
            call,
            flops=4 * seen * self.head[0] * self.head[1],
            traffic={"median_us": keys * self.slot_bytes + 2 * self.q.nbytes},
            facts={"kernel": self._kernel(impl)},
            note="" if redone == case.context else f"on a CPU the cold run recomputes only the last {redone} rows",
        )

    def _needs(self) -> tuple[int, int]:
        """The pairs of a query and a key that it sees, and the slots that any query sees."""
        batch, reach = self.batch, self.variant.window or self.case.context
        seen = int(np.minimum(batch.queries()[1] + 1, reach).sum())
        # Requests that share a page may see different ends of it. The longest stretch counts.
        starts = np.arange(batch.page_table.shape[1]) * batch.page_size
        ends = batch.seq_lens - batch.new_lens + 1 - reach, batch.seq_lens
        first, end = (np.clip(each[:, None] - starts, 0, batch.page_size) for each in ends)
        slots = np.zeros(self.case.batch_pages, np.int64)
        np.maximum.at(slots, batch.page_table, end - first)
        return seen, int(slots.sum())

    def _work(self, rows: int) -> int:
        """Roughly the multiply-adds for the last `rows` of every request."""
        rows = max(rows, 32)
        keys = min(max(self.case.context - rows // 2, 1), self.variant.window or self.case.context)
        return self.case.batch * rows * keys * self.spec.heads * self.spec.head_dim

    def _rows_to_recompute(self, interpreted: bool) -> int:
        """All of them, unless a CPU would take minutes over it."""
        case, minute = self.case, CPU_MINUTE[interpreted]
        if interpreted and self._work(case.new_len) > 10 * minute:
            raise Unsupported("too large for Triton's interpreter; it needs a GPU")
        if (self.device.type == "cuda" and not interpreted) or self._work(case.context) <= 2 * minute:
            return case.context
        return min(case.context, case.new_len + max(32, int(32 * minute / self._work(32))))

    def _kernel(self, impl: Implementation) -> str:
        if not impl.is_triton:
            return ""
        from kvbench.kernels.attention import uses_hopper

        return "hopper" if impl.name == "triton" and uses_hopper(self.pages[0]) else "portable"
