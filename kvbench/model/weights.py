"""A decoder's weights: read from its checkpoint if it has one, and otherwise drawn from a seed."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import safe_open

from kvbench.model.checkpoint import shards
from kvbench.model.layout import UNEMBEDDING, Parts, layer_layout, outer_layout, usual_name
from kvbench.model.spec import ModelSpec
from kvbench.tensors import DTYPES, Noise

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Weights:
    """Tensors are named as in layout.py. Matrices are [outputs, inputs]."""

    spec: ModelSpec
    identity: str  # differs wherever keys and values would
    outer: Tensors
    layers: list[Tensors]

    def exported(self) -> Tensors:
        """Views of the same memory, under a checkpoint's names."""
        layouts = [outer_layout(self.spec), *(layer_layout(self.spec, i) for i in range(self.spec.layers))]
        views: Tensors = {}
        for layout, tensors in zip(layouts, [self.outer, *self.layers], strict=True):
            for field, parts in layout.items():
                views |= _split(tensors[field], parts)
        return views


def _split(tensor: torch.Tensor, parts: Parts) -> Tensors:
    return dict(zip(parts, tensor.split([shape[0] for shape in parts.values()]), strict=True))


def load_weights(spec: ModelSpec, dtype: str, device: torch.device, seed: int) -> Weights:
    noise = Noise(seed, DTYPES[dtype], device)

    def draw(name: str, target: torch.Tensor) -> None:
        """Each matrix keeps its input's scale, so that activations stay near 1 and within fp16's range."""
        mean = 1.0 if name.endswith("norm.weight") and not spec.gemma else 0.0
        target.copy_(noise(*target.shape, mean=mean, std=target.shape[1] ** -0.5 if target.ndim == 2 else 0.1))

    def build(layout: dict[str, Parts], fill: Callable[[str, torch.Tensor], object]) -> Tensors:
        tensors = {}
        for field, parts in layout.items():
            shapes = list(parts.values())
            shape = sum(shape[0] for shape in shapes), *shapes[0][1:]
            tensors[field] = torch.empty(shape, dtype=noise.dtype, device=device)
            for name, target in _split(tensors[field], parts).items():
                fill(name, target)
        return tensors

    with ExitStack() as stack:
        files = (
            [stack.enter_context(safe_open(p, "pt")) for p in shards(Path(spec.checkpoint))] if spec.checkpoint else []
        )
        stored = {usual_name(name): (file, name) for file in files for name in file.keys()}  # noqa: SIM118

        def read(name: str, target: torch.Tensor) -> None:
            file, key = stored[name]
            target.copy_(file.get_tensor(key))

        fill, layout = read if files else draw, outer_layout(spec)
        if spec.tied and UNEMBEDDING not in stored:
            del layout["unembedding"]
        outer = build(layout, fill)
        if "unembedding" not in outer or (spec.tied and torch.equal(outer["unembedding"], outer["embedding"])):
            outer["unembedding"] = outer["embedding"]
        layers = [build(layer_layout(spec, i), fill) for i in range(spec.layers)]
    identity = repr((replace(spec, name=""), dtype, device.type, seed))
    return Weights(spec, hashlib.sha256(identity.encode()).hexdigest(), outer, layers)
