"""Reads a layer's RoPE settings, wherever in a config they were saved."""

import math
from typing import Any

from kvbench.errors import BadInput
from kvbench.model.families import INTERLEAVED
from kvbench.model.keys import count, flag, number, table
from kvbench.model.rope import Rope, yarn_amplitude

LIMIT = "original_max_position_embeddings"


def read_rope(config: dict, head_dim: int, layer_type: str) -> Rope:
    settings = _settings(config, layer_type)
    kind, fields = settings["rope_type"], dict[str, Any]()
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    if kind in ("llama3", "yarn", "longrope"):
        # A limit at the top of the config wins, as in Phi-3.
        fields[LIMIT] = count(config if config.get(LIMIT) else settings, LIMIT, config.get("max_position_embeddings"))
    if kind == "dynamic":
        fields[LIMIT] = count(config, "max_position_embeddings")
    if kind in ("yarn", "longrope") and settings.get("factor") is None:
        fields["factor"] = count(config, "max_position_embeddings") / fields[LIMIT]
    elif kind in ("linear", "dynamic", "llama3", "yarn", "longrope"):
        fields["factor"] = number(settings, "factor")

    if kind == "llama3":
        fields |= {key: number(settings, key) for key in ("low_freq_factor", "high_freq_factor")}
    if kind == "yarn":
        fields |= {key: number(settings, key) for key in ("beta_fast", "beta_slow") if settings.get(key)}
        fields["truncate"] = flag(settings, "truncate", True)
        if settings.get("mscale") and settings.get("mscale_all_dim"):
            own, all_dim = (yarn_amplitude(fields["factor"], number(settings, k)) for k in ("mscale", "mscale_all_dim"))
            fields["attention_factor"] = own / all_dim
    if kind == "longrope":
        fields |= {key: _factors(settings, key) for key in ("short_factor", "long_factor")}
        fields["attention_factor"] = math.sqrt(1 + math.log(max(fields["factor"], 1), max(fields[LIMIT], 2)))
    if kind in ("yarn", "longrope") and settings.get("attention_factor") is not None:
        fields["attention_factor"] = number(settings, "attention_factor")

    share = 1.0
    if "partial_rotary_factor" in config:  # it is absent for the families that turn the whole head
        outer = number(config, "partial_rotary_factor", number(config, "rotary_pct", 1.0))
        share = number(settings, "partial_rotary_factor", outer)
    interleaved = config["model_type"] in INTERLEAVED or flag(config, "rope_interleaved")
    return Rope(int(head_dim * share), number(settings, "rope_theta"), kind, interleaved, **fields)


def _settings(config: dict, layer_type: str) -> dict:
    """One flat table, with its type and base filled in."""
    scaling, parameters = table(config, "rope_scaling"), table(config, "rope_parameters")
    theta = number(config, "rope_theta", number(config, "rotary_emb_base", 10_000.0))
    if config.get("rope_local_base_freq"):
        # Gemma 3: windowed layers have a base of their own, and `rope_scaling` is for the others only.
        local = layer_type == "sliding_attention"
        given = table(parameters, layer_type) | ({} if local else scaling)
        theta = number(config, "rope_local_base_freq") if local else theta
    else:
        given = scaling or parameters
        if any(isinstance(value, dict) for value in given.values()):
            if not given.get(layer_type):
                raise BadInput(f"rope_parameters has nothing for {layer_type}")
            given = table(given, layer_type)
    return {"rope_theta": theta, "rope_type": given.get("type", "default"), **given}


def _factors(settings: dict, key: str) -> tuple[float, ...]:
    if not isinstance(settings.get(key), list):
        raise BadInput(f"{key} must be a list of numbers")
    return tuple(number({key: value}, key) for value in settings[key])
