"""Reads a Hugging Face config.json as transformers does. What would change the arithmetic is honoured or named."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from kvbench.errors import BadInput
from kvbench.model.built_in import BUILT_IN
from kvbench.model.families import FAMILIES, OPTIONAL, OTHER, Family
from kvbench.model.keys import count, flag, number, table
from kvbench.model.rope_config import read_rope
from kvbench.model.spec import LayerKind, ModelSpec
from kvbench.model.variant import Variant

FULL, SLIDING = "full_attention", "sliding_attention"
GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
UNSUPPORTED = {
    "kv_lora_rank": ("pages", "latent attention"),
    "alibi": ("attention", "ALiBi"),
    "attention_multiplier": ("attention", "an attention multiplier"),
    "attention_chunk_size": ("attention", "chunked attention"),
    "use_bidirectional_attention": ("attention", "bidirectional attention"),
    "num_local_experts": ("decoder", "experts"),
    "num_experts": ("decoder", "experts"),
    "quantization_config": ("decoder", "quantised weights"),
}


def load_model(name: str | Path) -> ModelSpec:
    """A built-in model, or the one that a config.json, or a folder that holds one, describes."""
    if isinstance(name, str) and name.lower() in BUILT_IN:
        return from_config(BUILT_IN[name.lower()], name.lower())
    path = Path(name).expanduser()
    try:
        path = path / "config.json" if path.is_dir() else path
        config = json.loads(path.read_bytes())
        return from_config(config, path.parent.resolve().name if path.name == "config.json" else path.stem)
    except FileNotFoundError:
        raise BadInput(f"model {str(name)!r} is not a config.json or one of {', '.join(BUILT_IN)}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"model {path}: {error}") from None


def from_config(saved: Any, name: str) -> ModelSpec:
    if not isinstance(saved, dict):
        raise BadInput("a config is a JSON object")
    text = table(saved, "text_config") or saved
    model_type = str(text.get("model_type") or saved.get("model_type") or "")
    model_type = {"gemma3": "gemma3_text"}.get(model_type, model_type)
    if not model_type:
        # With no type there are no defaults to fall back on, so the sizes must be there.
        for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"):
            count(text, key)
        model_type = "llama"
    family = FAMILIES.get(model_type, OTHER)
    read = {key: value for key, value in text.items() if key not in OPTIONAL or key in family.defaults}
    config = family.defaults | read | {"model_type": model_type}

    hidden, heads = count(config, "hidden_size", most=2**20), count(config, "num_attention_heads", most=1024)
    dim, activation = count(config, "head_dim", hidden // heads), config.get(family.activation_key, "silu")
    gaps = [(part, f"{what} ({key})") for key, (part, what) in UNSUPPORTED.items() if config.get(key) or saved.get(key)]
    if not family.runs_whole:
        gaps.append(("decoder", f"the {model_type} decoder"))
    elif activation not in ("silu", "swish", *GELUS):
        gaps.append(("decoder", f"the activation {activation!r}"))
    biased = {
        "qkv": flag(config, "attention_bias") or "qkv bias" in family.traits,
        "out": flag(config, "attention_bias"),
        "gate_up": flag(config, "mlp_bias"),
        "down": flag(config, "mlp_bias"),
    }
    return ModelSpec(
        name=name,
        config=json.dumps(text | {"model_type": model_type}, sort_keys=True),
        family=model_type,
        hidden=hidden,
        ffn=count(config, "intermediate_size", most=2**22),
        vocab=count(config, "vocab_size", most=2**24),
        heads=heads,
        kv_heads=count(config, "num_key_value_heads", heads),
        head_dim=dim,
        kinds=_kinds(config, family, dim),
        eps=number(config, "rms_norm_eps", 1e-6),
        tied=flag(config, "tie_word_embeddings"),
        gelu=activation in GELUS,
        logit_cap=number(config, "final_logit_softcapping", 0.0),
        sinks="sinks" in family.traits,
        qk_norm="qk norm" in family.traits,
        biases=tuple(matrix for matrix in biased if biased[matrix]),
        gemma="gemma" in family.traits,
        latent=count(config, "kv_lora_rank") + count(config, "qk_rope_head_dim") if config.get("kv_lora_rank") else 0,
        gaps=tuple(gaps),
    )


def _kinds(config: dict, family: Family, dim: int) -> tuple[LayerKind, ...]:
    layers, types = count(config, "num_hidden_layers", most=1024), config.get("layer_types")
    window = count(config, "sliding_window", 0, least=0) if flag(config, "use_sliding_window", True) else 0
    if types is None:
        types = [SLIDING if window and family.slides(i, config) else FULL for i in range(layers)]
    if not isinstance(types, list) or len(types) != layers:
        raise BadInput(f"layer_types must list {layers} layers")
    for unknown in (each for each in types if each not in (FULL, SLIDING)):
        raise BadInput(f"layer type {unknown!r} is not supported")
    if SLIDING in types and not window:
        raise BadInput(f"layer_types has {SLIDING}, but no sliding_window is in use")
    scale, softcap = number(config, "query_pre_attn_scalar", dim) ** -0.5, number(config, "attn_logit_softcapping", 0.0)

    @cache
    def kind(layer_type: str) -> LayerKind:
        return LayerKind(Variant(window * (layer_type == SLIDING), softcap, scale), read_rope(config, dim, layer_type))

    return tuple(map(kind, types))
