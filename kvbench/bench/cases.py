"""One point of a sweep, and which implementations there are for it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvbench.model.spec import ITEM_BYTES, PARTS, LayerKind, ModelSpec
from kvbench.peers import ATTENTION_PEERS, REQUEST_PEERS

TWINS = ("reference", "triton")
OURS = (*TWINS, "triton-portable", "radix", "block-hash")
IMPLEMENTATIONS = {
    "prefill": (*TWINS, "triton-portable", *ATTENTION_PEERS),
    "decode": (*TWINS, "triton-portable", *ATTENTION_PEERS),
    "store": TWINS,
    "rope": TWINS,
    "lookup": (*TWINS, "radix", "block-hash"),
    "request": (*TWINS, "triton-portable", *REQUEST_PEERS),
}
MODEL_PARTS = {
    "prefill": ("pages", "attention"),
    "decode": ("pages", "attention"),
    "store": ("pages",),
    "rope": ("pages", "rope"),
    "lookup": (),
    "request": PARTS,
}
DECODED = 2  # tokens that a `request` decodes after its first
CPU_LAYERS, CPU_VOCAB = 2, 4096  # to which a CPU cuts a seeded model
DOCUMENTS = 4  # under a budget, how many prefixes compete for each place in the batch
BASE_TIMEOUT_SECONDS = 300  # covers a baseline's just-in-time compilation
MAX_HOST_SECONDS_PER_TOKEN = 1e-4
MIN_MULTIPLY_ADDS_PER_SECOND = {"cuda": 1e12, "cpu": 2e8}
REQUEST_PASSES = 20  # an upper bound on the forward passes over each token in the check of a `request`


class Span(NamedTuple):
    """One request. Its first `shared` tokens are those of the earlier request `parent`."""

    cached: int
    new: int
    parent: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Case:
    op: str
    model: ModelSpec
    dtype: str
    batch: int
    prefix_len: int
    new_len: int
    shared_len: int
    page_size: int
    budget_bytes: int  # 0 is no limit
    kv_dtype: str
    window: int = 0  # picks the kind of layer, for operations on one layer
    changed_at: int | None = None  # the position of a token that differs from the cached prefix
    prompt: int | None = None  # the line of a file at which `texts` start
    texts: tuple[tuple[tuple[int, ...], int], ...] = ()  # each prompt's tokens, and how many are cached
    drawn: tuple[Span, ...] = ()  # requests that differ; the lengths above are then the largest

    def columns(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("texts", "drawn")} | {
            "model": self.model.name
        }

    @property
    def layer(self) -> LayerKind:
        return next((kind for kind in self.model.kinds if kind.variant.window == self.window), self.model.kinds[0])

    @property
    def context(self) -> int:
        """Tokens that each request holds in the end."""
        return self.prefix_len + self.new_len + (DECODED if self.op == "request" else 0)

    @property
    def spans(self) -> tuple[Span, ...]:
        first = Span(self.prefix_len, self.context - self.prefix_len)
        return self.drawn or (first, *[first._replace(shared=self.shared_len)] * (self.batch - 1))

    def pages_of(self, span: Span) -> tuple[int, int]:
        """The pages that it shares, and its own."""
        shared = span.shared // self.page_size
        return shared, -(-(span.cached + span.new) // self.page_size) - shared

    @property
    def request_pages(self) -> int:
        return -(-self.context // self.page_size)

    @property
    def batch_pages(self) -> int:
        """Pages that the batch holds at once."""
        if self.texts:
            return sum(-(-(len(tokens) + DECODED) // self.page_size) for tokens, _ in self.texts)
        return sum(self.pages_of(span)[1] * count for span, count in Counter(self.spans).items())

    @property
    def workload_pages(self) -> int:
        """Pages with which a budget makes no difference."""
        return (
            DOCUMENTS * self.batch * self.request_pages if self.op == "request" and not self.texts else self.batch_pages
        )

    @property
    def pool_pages(self) -> int | None:
        return self.model.pool_pages(self.budget_bytes, self.page_size, self.kv_dtype) if self.budget_bytes else None

    def spec_on(self, device: str) -> ModelSpec:
        cut = self.op == "request" and device == "cpu" and not self.model.checkpoint
        return self.model.cut(CPU_LAYERS, CPU_VOCAB) if cut else self.model

    def footprint(self, device: str) -> int:
        """Roughly the bytes that checking and timing it take."""
        spec, pool = self.spec_on(device), self.batch_pages * self.page_size
        slot = spec.token_bytes(self.kv_dtype) // spec.layers
        if self.op == "lookup":
            return self.batch * self.context * 32 + self.batch_pages * 1000
        if self.op in ("store", "rope"):
            spare = self.batch * (self.request_pages - self.prefix_len // self.page_size) * (self.op == "store")
            return 6 * (pool + spare * self.page_size) * slot
        if self.op != "request":
            return (pool + 10 * self.context) * slot + 24 * sum(
                span.new for span in self.spans
            ) * spec.heads * spec.head_dim
        pages = min(self.workload_pages, self.pool_pages or self.batch_pages)
        weights = spec.parameters * (ITEM_BYTES[self.dtype] + 4 * (device == "cpu"))
        held = pages * self.page_size + 3 * self.batch * self.context
        return held * slot * spec.layers + weights + 64 * self.context * spec.ffn

    def estimate_timeout(self, device: str) -> float:
        """Seconds after which one implementation counts as hung: far above the time of the slowest one."""
        spec = self.spec_on(device)
        token_count = sum(span.cached + span.new for span in self.spans)
        multiply_adds = self.context * spec.heads * spec.head_dim if "attention" in MODEL_PARTS[self.op] else 0
        if self.op == "request":
            token_count *= REQUEST_PASSES * spec.layers
            multiply_adds += spec.parameters // spec.layers
        seconds_per_token = MAX_HOST_SECONDS_PER_TOKEN + multiply_adds / MIN_MULTIPLY_ADDS_PER_SECOND[device]
        return BASE_TIMEOUT_SECONDS + token_count * seconds_per_token

    def declined(self) -> dict[str, str] | None:
        """The status and reason of every row, where they are known without running anything."""
        if refusal := self.refusal():
            return {"status": "skipped", "reason": refusal}
        if self.pool_pages is not None and self.pool_pages < self.batch_pages:
            reason = f"the batch needs {self.batch_pages} pages and the budget holds {self.pool_pages}"
            return {"status": "oom", "reason": reason}
        return None

    def refusal(self) -> str | None:
        """Why no implementation can run this case, if none can."""
        if self.shared_len > self.prefix_len:
            return f"shared {self.shared_len} is longer than prefix {self.prefix_len}"
        if self.changed_at is not None and self.changed_at >= self.prefix_len:
            return f"changed {self.changed_at} is not a position in prefix {self.prefix_len}"
        if missing := self.model.missing(MODEL_PARTS[self.op]):
            return f"{self.op} on {self.model.name} needs what is not supported: {missing}"
        return None
