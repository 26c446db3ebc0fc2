"""The operations in fp64, written from their definitions. They share no arithmetic with either implementation."""

from collections.abc import Callable

import torch
from torch.nn.functional import gelu, silu

from kvbench.model.rope import Rope
from kvbench.model.variant import PLAIN, Variant
from kvbench.model.weights import Weights


def attention(
    q: torch.Tensor,
    positions: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    variant: Variant = PLAIN,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Queries at any `positions` of one sequence, a few at a time so that memory stays linear."""
    out = []
    k, v = k.double() * variant.k_scale, v.double() * variant.v_scale
    for rows, places in zip(q.double().unflatten(1, (k.shape[1], -1)).split(32), positions.split(32), strict=True):
        ago = places[:, None] - torch.arange(len(k), device=k.device)
        scores = torch.einsum("thgd,shd->hgts", rows * variant.score_scale(q.shape[2]), k)
        if variant.softcap:
            scores = variant.softcap * torch.tanh(scores / variant.softcap)
        scores.masked_fill_((ago < 0) | (ago >= (variant.window or len(k))), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.double().view(k.shape[1], -1, 1, 1))
        out.append(torch.einsum("hgts,shd->thgd", scores.sub_(total).exp_(), v).flatten(1, 2))
    return torch.cat(out)


def rotate(x: torch.Tensor, positions: torch.Tensor, rope: Rope) -> torch.Tensor:
    """Each pair of lanes is a complex number."""
    angles = positions.double()[:, None, None] * torch.from_numpy(rope.frequencies()).to(x.device)
    axis, shape = (-1, (-1, 2)) if rope.interleaved else (-2, (2, -1))
    pairs = torch.complex(*x[..., : rope.dim].double().unflatten(-1, shape).unbind(axis))
    turned = pairs * torch.polar(torch.full_like(angles, rope.amplitude), angles)
    return torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(-2), x[..., rope.dim :].double()], -1)


def logits(
    weights: Weights, tokens: torch.Tensor, last: int, rope_length: int,
    through_cache: Callable[[int, torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:  # fmt: skip
    """The logits of a sequence's `last` tokens. `through_cache` may replace a layer's stacked keys and values."""
    spec, positions = weights.spec, torch.arange(len(tokens), device=tokens.device)

    def norm(x: torch.Tensor, gain: torch.Tensor | None) -> torch.Tensor:
        return x if gain is None else torch.rms_norm(x, gain.shape, gain.double() + spec.gemma, spec.eps)

    def project(x: torch.Tensor, tensors: dict, name: str) -> torch.Tensor:
        products = [x @ part.double().T for part in tensors[name].split(16384)]
        return torch.cat(products, 1) + tensors.get(f"{name}_bias", 0)

    x = weights.outer["embedding"][tokens].double() * (spec.hidden**0.5 if spec.gemma else 1)
    for i, (layer, (variant, rope)) in enumerate(zip(weights.layers, spec.kinds, strict=True)):
        qkv = project(norm(x, layer["attention_norm"]), layer, "qkv").unflatten(1, (-1, spec.head_dim))
        q, k, v = qkv.tensor_split([spec.heads, spec.heads + spec.kv_heads], 1)
        q = rotate(norm(q, layer.get("q_norm")), positions, rope.at(rope_length))
        k = rotate(norm(k, layer.get("k_norm")), positions, rope.at(rope_length))
        if through_cache:
            k, v = through_cache(i, torch.stack([k, v]))
        x = x + norm(project(attention(q, positions, k, v, variant).flatten(1), layer, "out"), layer.get("out_norm"))
        for rows in x.split(4096):
            gate, up = project(norm(rows, layer["mlp_norm"]), layer, "gate_up").chunk(2, 1)
            gate = gelu(gate, approximate="tanh") if spec.gelu else silu(gate)
            rows.add_(norm(project(gate * up, layer, "down"), layer.get("down_norm")))
    scores = project(norm(x[-last:], weights.outer["final_norm"]), weights.outer, "unembedding")
    return spec.logit_cap * torch.tanh(scores / spec.logit_cap) if spec.logit_cap else scores
