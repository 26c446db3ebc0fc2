"""What kvbench needs to know about a model."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from kvbench.errors import BadInput
from kvbench.model.rope import Rope
from kvbench.model.variant import Variant

DTYPE_NAMES = ("bf16", "fp16", "fp32")
ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1}
MAX_HEAD_DIM = 256
PARTS = ("pages", "attention", "rope", "decoder")


class LayerKind(NamedTuple):
    variant: Variant
    rope: Rope


@dataclass(frozen=True)
class ModelSpec:
    name: str
    config: str  # the JSON that the rest was read from
    family: str
    hidden: int
    ffn: int
    vocab: int
    heads: int
    kv_heads: int
    head_dim: int
    kinds: tuple[LayerKind, ...]  # one for each layer
    eps: float
    tied: bool
    gelu: bool
    logit_cap: float
    sinks: bool
    qk_norm: bool
    biases: tuple[str, ...]  # the matrices that have one
    gemma: bool  # scaled embeddings, norms that multiply by 1 + weight, and a norm after each block too
    latent: int  # with latent attention, the elements that a layer keeps for a token
    # Features of the real model that are not computed here, each with the part that it belongs to. Operations that
    # use that part are refused.
    gaps: tuple[tuple[str, str], ...]
    checkpoint: str = ""  # the folder of real weights; without one, weights are seeded
    stamp: str = ""  # changes when the files there do

    def __post_init__(self) -> None:
        check_heads(self.heads, self.kv_heads, self.head_dim)
        for kind in self.kinds:
            if kind.rope.dim > self.head_dim:
                raise BadInput(f"RoPE turns {kind.rope.dim} lanes, but a head has {self.head_dim}")

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def rope(self) -> Rope:
        """That of the layers with no window, where there are any."""
        return min(self.kinds, key=lambda kind: kind.variant.window).rope

    def cut(self, layers: int, vocab: int) -> Self:
        return replace(self, kinds=self.kinds[:layers], vocab=min(self.vocab, vocab))

    def token_bytes(self, kv_dtype: str) -> int:
        """Keys and values of one token, over all layers."""
        return self.layers * (self.latent or 2 * self.kv_heads * self.head_dim) * ITEM_BYTES[kv_dtype]

    def pool_pages(self, budget_bytes: int, page_size: int, kv_dtype: str) -> int:
        page_bytes = page_size * self.token_bytes(kv_dtype)
        if budget_bytes < page_bytes:
            raise BadInput(f"a budget of {budget_bytes} bytes is under one page of {self.name}, {page_bytes} bytes")
        return int(budget_bytes // page_bytes)

    @property
    def parameters(self) -> int:
        layer = self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.ffn)
        return self.layers * layer + self.vocab * self.hidden * (1 if self.tied else 2)

    def missing(self, parts: tuple[str, ...] = PARTS) -> str:
        """The features of these parts that would change the result and are not computed."""
        return ", ".join(feature for part, feature in self.gaps if part in parts)


def check_heads(heads: int, kv_heads: int, dim: int) -> None:
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise BadInput(f"{heads} query heads do not divide into groups over {kv_heads} KV heads")
    if not 0 < dim <= MAX_HEAD_DIM:
        raise BadInput(f"head dim {dim} is not supported; the limit is {MAX_HEAD_DIM}")
