"""CUDA graphs for forward passes that are short enough for their launches to cost more than their work."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

MOST_TOKENS, MOST_SHAPES = 512, 16


class Captured(NamedTuple):
    graph: Any
    inputs: list[torch.Tensor]
    output: torch.Tensor


def capture(run: Callable[[], torch.Tensor], sibling: Any) -> tuple[Any, torch.Tensor]:
    """Graphs run one at a time and their output is copied at once, so they can share a sibling's memory."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=None if sibling is None else sibling.pool()):
        output = run()
    return graph, output


class Graphs:
    """A shape runs eagerly the first time, which compiles its kernels. It is captured if it comes again."""

    def __init__(self) -> None:
        self._seen: OrderedDict[Hashable, Captured | None] = OrderedDict()

    def __call__(self, shape: Hashable, inputs: list[torch.Tensor], run: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Runs of one `shape` must differ in nothing but the values in their `inputs`."""
        if shape not in self._seen:
            self._seen[shape] = None
            if len(self._seen) > MOST_SHAPES:
                self._seen.popitem(last=False)
            return run()
        self._seen.move_to_end(shape)
        if (known := self._seen[shape]) is None:
            graph, output = capture(run, next((other.graph for other in self._seen.values() if other), None))
            known = self._seen[shape] = Captured(graph, inputs, output)
        else:
            for kept, fresh in zip(known.inputs, inputs, strict=True):
                kept.copy_(fresh)
        known.graph.replay()
        return known.output.clone()
