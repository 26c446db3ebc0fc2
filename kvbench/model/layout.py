"""Which of a checkpoint's tensors make up each of ours. Seeding, loading and export to transformers all follow it."""

from kvbench.errors import BadInput
from kvbench.model.spec import ModelSpec

Parts = dict[str, tuple[int, ...]]  # tensors to be stacked along their first axis, by name
EMBEDDING, UNEMBEDDING = "model.embed_tokens.weight", "lm_head.weight"


def layer_layout(spec: ModelSpec, index: int) -> dict[str, Parts]:
    hidden, queries, keys = spec.hidden, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    matrices: dict[str, Parts] = {
        "qkv": {f"self_attn.{x}_proj": (rows, hidden) for x, rows in zip("qkv", (queries, keys, keys), strict=True)},
        "out": {"self_attn.o_proj": (hidden, queries)},
        "gate_up": {"mlp.gate_proj": (spec.ffn, hidden), "mlp.up_proj": (spec.ffn, hidden)},
        "down": {"mlp.down_proj": (hidden, spec.ffn)},
    }
    if spec.family == "phi3":
        matrices["qkv"] = {"self_attn.qkv_proj": (queries + 2 * keys, hidden)}
        matrices["gate_up"] = {"mlp.gate_up_proj": (2 * spec.ffn, hidden)}
    norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if spec.gemma:
        norms |= {"out_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
        norms |= {"down_norm": "post_feedforward_layernorm"}
    weights = matrices | {field: {name: (hidden,)} for field, name in norms.items()}
    if spec.qk_norm:
        weights |= {field: {f"self_attn.{field}": (spec.head_dim,)} for field in ("q_norm", "k_norm")}
    path = f"model.layers.{index}"
    layout = {field: {f"{path}.{name}.weight": shape for name, shape in weights[field].items()} for field in weights}
    for field in spec.biases:
        layout[f"{field}_bias"] = {f"{path}.{name}.bias": shape[:1] for name, shape in matrices[field].items()}
    return layout


def outer_layout(spec: ModelSpec) -> dict[str, Parts]:
    words = spec.vocab, spec.hidden
    return {
        "embedding": {EMBEDDING: words},
        "final_norm": {"model.norm.weight": (spec.hidden,)},
        "unembedding": {UNEMBEDDING: words},
    }


def usual_name(stored: str) -> str:
    """A text model that was saved alone, or inside a multimodal one, names its tensors differently."""
    name = stored.replace("language_model.", "")
    return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name


def locate(spec: ModelSpec, stored: dict[str, tuple[int, ...]]) -> None:
    """Refuse a checkpoint that lacks a tensor, has one of another shape, or has one that would be ignored."""
    found = {usual_name(name): shape for name, shape in stored.items()}
    layouts = [outer_layout(spec), *(layer_layout(spec, i) for i in range(spec.layers))]
    wanted = {name: shape for layout in layouts for parts in layout.values() for name, shape in parts.items()}
    for name, shape in wanted.items():
        if name not in found and not (name == UNEMBEDDING and spec.tied):
            raise BadInput(f"{name} is missing")
        if found.get(name, shape) != shape:
            raise BadInput(f"{name} is {list(found[name])}, and the config makes it {list(shape)}")
    for name in sorted(found.keys() - wanted.keys()):
        if name.startswith(("model.layers.", "model.norm.", "lm_head.")) and not name.endswith(".inv_freq"):
            raise BadInput(f"{name} has no place in the model that the config describes")
