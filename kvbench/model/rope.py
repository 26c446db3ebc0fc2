"""Rotary embeddings: their settings, and the tables of angles that follow from them."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kvbench.errors import BadInput

KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")


@dataclass(frozen=True)
class Rope:
    """`dim` lanes of each head turn. The other names mean what they do in a Hugging Face config."""

    dim: int
    theta: float = 10_000.0
    kind: str = "default"
    interleaved: bool = False
    factor: float = 1.0
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise BadInput(f"RoPE type {self.kind!r} is not supported; the types are {', '.join(KINDS)}")
        if self.dim < 2 or self.dim % 2:
            raise BadInput(f"RoPE turns pairs of lanes, and {self.dim} lanes do not make pairs")
        if not self.theta > 1 or not self.factor > 0:
            raise BadInput(f"RoPE needs a base above 1 and a factor above 0, not {self.theta} and {self.factor}")
        if self.high_freq_factor <= self.low_freq_factor:
            raise BadInput(f"high_freq_factor {self.high_freq_factor} must exceed low_freq_factor")
        if self.kind == "longrope" and not len(self.short_factor) == len(self.long_factor) == self.dim // 2:
            raise BadInput(f"short_factor and long_factor must each have {self.dim // 2} numbers")

    @property
    def follows_length(self) -> bool:
        return self.kind == "dynamic" or self.short_factor != self.long_factor

    def at(self, length: int) -> Self:
        """The fixed frequencies of a request that will be `length` tokens long."""
        limit = self.original_max_position_embeddings
        if self.kind == "dynamic":
            growth = 1 + self.factor * (max(length, limit) / limit - 1)
            return replace(self, kind="default", theta=self.theta * growth ** (self.dim / max(self.dim - 2, 1)))
        chosen = self.long_factor if length > limit else self.short_factor
        return replace(self, short_factor=chosen, long_factor=chosen) if self.follows_length else self

    @property
    def amplitude(self) -> float:
        """What YaRN and LongRoPE multiply queries and keys by."""
        if self.attention_factor is not None:
            return self.attention_factor
        return yarn_amplitude(self.factor) if self.kind == "yarn" else 1.0

    def frequencies(self) -> np.ndarray:
        """Radians a position for each pair. Scaling slows each pair by some share of `factor`."""
        if self.follows_length:
            raise BadInput(f"{self.kind} RoPE follows a request's total length; fix it first with `rope.at(length)`")
        pair = np.arange(self.dim // 2)
        plain = self.theta ** (-2 * pair / self.dim)
        if self.kind == "longrope":
            return plain / self.short_factor
        turns = self.original_max_position_embeddings / (2 * math.pi)
        slowed: np.ndarray | float = 0.0 if self.kind == "default" else 1.0
        if self.kind == "llama3":
            slowed = (self.high_freq_factor - turns * plain) / (self.high_freq_factor - self.low_freq_factor)
        if self.kind == "yarn":
            first, last = (
                self.dim / 2 * math.log(turns / beta, self.theta) for beta in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.dim - 1)
            slowed = (pair - first) / ((last - first) or 0.001)
        slowed = np.clip(slowed, 0, 1)
        return plain * (1 - slowed) + plain / self.factor * slowed

    def table(self, end: int, start: int = 0) -> np.ndarray:
        """[positions, cos and sin, pairs] in fp32, rounded once from fp64. A row depends only on its position."""
        angles = np.arange(start, end)[:, None] * self.frequencies()
        return (np.stack([np.cos(angles), np.sin(angles)], 1) * self.amplitude).astype(np.float32)


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))
