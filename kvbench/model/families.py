"""What transformers makes of each `model_type`: the values of keys that a config leaves out, and which keys count."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvbench.model.keys import count

# Keys that only some families read. The others ignore them, whatever the file says.
OPTIONAL = frozenset(
    {
        *("sliding_window", "use_sliding_window", "layer_types", "attention_bias", "mlp_bias"),
        *("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"),
        *("partial_rotary_factor", "rope_interleaved", "rope_local_base_freq"),
    }
)


@dataclass(frozen=True)
class Family:
    """Of the OPTIONAL keys, a family reads those that it has a default for."""

    defaults: dict[str, Any]
    # Whether layer i has the window, where the config has no `layer_types`.
    slides: Callable[[int, dict], bool] = lambda i, config: True
    runs_whole: bool = True
    activation_key: str = "hidden_act"
    traits: frozenset[str] = field(default_factory=frozenset)


def sizes(hidden: int, ffn: int, layers: int, heads: int, kv_heads: int | None, vocab: int, positions: int) -> dict:
    return dict(
        hidden_size=hidden, intermediate_size=ffn, num_hidden_layers=layers, num_attention_heads=heads,
        num_key_value_heads=kv_heads, vocab_size=vocab, max_position_embeddings=positions,
    )  # fmt: skip


def _alternates(i: int, config: dict) -> bool:
    return i % 2 == 0


def _late(i: int, config: dict) -> bool:
    return i >= count(config, "max_window_layers", least=0)


MISTRAL = sizes(4096, 14336, 32, 32, 8, 32000, 131072) | dict(sliding_window=4096, layer_types=None)
QWEN_WINDOW = dict(sliding_window=4096, use_sliding_window=False, max_window_layers=28)
QWEN = sizes(4096, 22016, 32, 32, 32, 151936, 32768) | QWEN_WINDOW | dict(layer_types=None)
GEMMA = sizes(2304, 9216, 26, 8, 4, 256000, 8192) | dict(
    head_dim=256, tie_word_embeddings=True, hidden_activation="gelu_pytorch_tanh", attention_bias=False,
    query_pre_attn_scalar=256, sliding_window=4096, layer_types=None, final_logit_softcapping=None,
)  # fmt: skip
GPT_OSS_ROPE = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)

FAMILIES = {
    "llama": Family(sizes(4096, 11008, 32, 32, None, 32000, 2048) | dict(attention_bias=False, mlp_bias=False)),
    "mistral": Family(MISTRAL),
    "ministral": Family(MISTRAL),
    "qwen2": Family(QWEN, _late, traits=frozenset({"qkv bias"})),
    "qwen3": Family(QWEN | dict(head_dim=128, attention_bias=False), _late, traits=frozenset({"qk norm"})),
    "gemma2": Family(
        GEMMA | dict(attn_logit_softcapping=50.0, final_logit_softcapping=30.0),
        _alternates,
        activation_key="hidden_activation",
        traits=frozenset({"gemma"}),
    ),
    "gemma3_text": Family(
        GEMMA | dict(vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6, rope_local_base_freq=1e4),
        lambda i, config: (i + 1) % count(config, "sliding_window_pattern", 6) != 0,
        activation_key="hidden_activation",
        traits=frozenset({"gemma", "qk norm"}),
    ),
    "phi3": Family(
        sizes(3072, 8192, 32, 32, None, 32064, 4096)
        | dict(rms_norm_eps=1e-5, sliding_window=None, partial_rotary_factor=1.0, original_max_position_embeddings=4096)
    ),
    "gemma": Family(
        sizes(3072, 24576, 28, 16, 16, 256000, 8192)
        | dict(head_dim=256, hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True),
        runs_whole=False,
    ),
    "mixtral": Family(
        MISTRAL | dict(sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5, num_local_experts=8), runs_whole=False
    ),
    "qwen2_moe": Family(
        QWEN | sizes(2048, 5632, 24, 16, 16, 151936, 32768) | dict(num_experts=60),
        lambda i, config: _alternates(i, config) and not _late(i, config),
        runs_whole=False,
    ),
    "qwen3_moe": Family(
        sizes(2048, 6144, 24, 32, 4, 151936, 32768) | QWEN_WINDOW | dict(num_experts=128), runs_whole=False
    ),
    "gpt_oss": Family(
        sizes(2880, 2880, 36, 64, 8, 201088, 131072)
        | dict(head_dim=64, sliding_window=128, layer_types=None, num_local_experts=128)
        | dict(rms_norm_eps=1e-5, rope_theta=150_000.0, rope_parameters=GPT_OSS_ROPE),
        _alternates,
        runs_whole=False,
        traits=frozenset({"sinks"}),
    ),
}
# For any other type the usual keys are taken at their word, and only its decoder is refused.
OTHER = Family(
    dict.fromkeys(OPTIONAL) | dict(use_sliding_window=True, intermediate_size=11008, vocab_size=32000), runs_whole=False
)
INTERLEAVED = ("cohere", "cohere2", "glm", "glm4", "llama4_text")
