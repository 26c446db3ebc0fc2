"""What sets one layer's attention apart from the plain kind."""

import math
from dataclasses import dataclass

from kvbench.errors import BadInput


@dataclass(frozen=True)
class Variant:
    window: int = 0  # a token sees this many keys, its own among them; 0 is all
    softcap: float = 0.0  # scores become softcap * tanh(scores / softcap), before the mask; 0 is none
    scale: float | None = None  # of the scores; dim**-0.5 by default
    k_scale: float = 1.0  # fp8 pages hold keys and values divided by these
    v_scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.window, int) or not 0 <= self.window < 2**31:
            raise BadInput(f"window {self.window!r} must be a whole number of tokens, or 0 for none")
        given = dict(softcap=self.softcap or None, scale=self.scale, k_scale=self.k_scale, v_scale=self.v_scale)
        for name, value in given.items():
            if value is not None and not 0 < value < math.inf:
                raise BadInput(f"{name} {value!r} must be a positive number")
            if value is not None:
                object.__setattr__(self, name, float(value))  # Triton compiles an int as another kernel

    def score_scale(self, dim: int) -> float:
        return dim**-0.5 if self.scale is None else self.scale

    @property
    def scales(self) -> tuple[float, float]:
        return self.k_scale, self.v_scale


PLAIN = Variant()
