"""The models that kvbench knows by name: their shapes, in the keys of a Hugging Face config."""

from typing import Any

from kvbench.model.families import sizes


def _llama3(factor: float) -> dict[str, Any]:
    rope = dict(rope_type="llama3", factor=factor, low_freq_factor=1.0, high_freq_factor=4.0)
    rope |= dict(original_max_position_embeddings=8192, rope_theta=500_000.0)
    return dict(model_type="llama", rms_norm_eps=1e-5, rope_parameters=rope)


BUILT_IN = {
    "llama-3.1-8b": sizes(4096, 14336, 32, 32, 8, 128256, 131072) | _llama3(8.0),
    "llama-3.1-70b": sizes(8192, 28672, 80, 64, 8, 128256, 131072) | _llama3(8.0),
    "llama-3.2-1b": sizes(2048, 8192, 16, 32, 8, 128256, 131072) | _llama3(32.0) | dict(tie_word_embeddings=True),
    "mistral-7b": sizes(4096, 14336, 32, 32, 8, 32000, 32768)
    | dict(model_type="mistral", rms_norm_eps=1e-5, sliding_window=4096),
    "smollm2-135m": sizes(576, 1536, 30, 9, 3, 49152, 8192)
    | dict(model_type="llama", rms_norm_eps=1e-5, rope_theta=100_000.0, tie_word_embeddings=True),
    "tiny": sizes(128, 256, 2, 4, 2, 512, 2048) | dict(model_type="llama", head_dim=64),
}
