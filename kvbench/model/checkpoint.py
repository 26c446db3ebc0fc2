"""Finds a model's real weights. Only safetensors and JSON are read: no repository's code runs, and no pickle loads."""

import hashlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from kvbench.errors import BadInput
from kvbench.model.config import load_model
from kvbench.model.layout import locate
from kvbench.model.spec import ModelSpec

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def load_checkpoint(name: str | Path) -> ModelSpec:
    """The model in a folder or on the Hugging Face Hub. Every tensor's name and shape is checked, and none is read."""
    folder, hub = Path(name).expanduser(), False
    if not os.path.isdir(folder):
        if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(name)) or os.path.exists(folder):
            raise BadInput(f"weights {str(name)!r} is neither a folder nor a Hub id")
        folder, hub = _download(str(name), SMALL_FILES), True
    if not (folder / "config.json").is_file():
        raise BadInput(f"weights {name}: there is no config.json")
    spec = load_model(folder)
    spec = replace(spec, name=str(name) if hub else spec.name)
    if spec.missing():
        return spec  # `request` will be refused by name, so its weights are not needed
    if hub:
        _download(str(name), ["model*.safetensors"])
    try:
        locate(spec, tensor_shapes(folder))
    except BadInput as error:
        raise BadInput(f"weights {name}: {error}") from None
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in shards(folder)]
    return replace(spec, checkpoint=str(folder.resolve()), stamp=hashlib.sha256(repr(files).encode()).hexdigest()[:16])


def transformers_config(spec: ModelSpec) -> Any:
    """transformers' own reading of the model's config, from the JSON that we parsed."""
    from transformers import AutoConfig

    saved = json.loads((Path(spec.checkpoint) / "config.json").read_bytes() if spec.checkpoint else spec.config)
    model_type = saved.pop("model_type", spec.family)
    if model_type == "mistral" and "layer_types" in saved:
        model_type = "ministral"  # as AutoConfig does for a file
    return AutoConfig.for_model(model_type, **saved)


def shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not index.exists():
        raise BadInput("there is no model.safetensors or index of shards; pickled weights are never loaded")
    try:
        return [folder / Path(name).name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInput(f"{index.name} has no readable weight_map: {error}") from None


def tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for path in shards(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_slice(name)
                    if tensor.get_dtype() not in ("BF16", "F16", "F32"):
                        raise BadInput(f"{name} is stored as {tensor.get_dtype()}, which is not supported")
                    shapes[name] = tuple(tensor.get_shape())
        except (OSError, SafetensorError) as error:
            raise BadInput(f"{path.name}: {error}") from None
    return shapes


def _download(repo: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:  # the client's errors come from several libraries
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(f"weights {repo!r} is not a folder, and the Hub did not give it: {cause}") from None
