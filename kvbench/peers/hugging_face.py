"""transformers: a peer for whole requests, and the independent check of real weights."""

import copy
import inspect
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from kvbench.model.checkpoint import transformers_config
from kvbench.model.spec import ModelSpec
from kvbench.model.weights import Weights
from kvbench.peers.common import library
from kvbench.reference.precision import true_fp32
from kvbench.tensors import META


def load(device: torch.device) -> Any:
    transformers = library("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _options(spec: ModelSpec) -> dict[str, Any]:
    """The config, cut to the spec's layers. Its SDPA path would leave out a soft cap."""
    config = transformers_config(spec)
    text = config.get_text_config()
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[: spec.layers]
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = spec.layers, spec.vocab, None
    return dict(config=config, attn_implementation="eager" if spec.kinds[0].variant.softcap else "sdpa")


def checkpoint_logits(spec: ModelSpec, tokens: torch.Tensor, last: int) -> torch.Tensor:
    """The logits of the last tokens in fp32, from a model that transformers itself has read from the checkpoint."""
    transformers, safe = load(tokens.device), dict(trust_remote_code=False, local_files_only=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        spec.checkpoint, dtype=torch.float32, use_safetensors=True, **safe, **_options(spec)
    )
    roomy = tokens.is_cuda and 6 * spec.parameters < torch.cuda.mem_get_info()[0]
    device = tokens.device if roomy else torch.device("cpu")
    with torch.inference_mode(), true_fp32(device):
        logits = model.to(device)(tokens[None].to(device), use_cache=False, logits_to_keep=last).logits
    return logits[0].to(tokens.device)


class Model:
    """transformers' model over the same memory as our weights, with its own cache."""

    def __init__(self, weights: Weights) -> None:
        embedding = weights.outer["embedding"]
        transformers, options = load(embedding.device), _options(replace(weights.spec, checkpoint=""))
        config = options["config"]
        config.tie_word_embeddings = weights.outer["unembedding"] is embedding
        # from_pretrained would copy the weights through the host. Only the buffers are allocated and initialized here.
        with META:
            self._model = transformers.AutoModelForCausalLM.from_config(dtype=embedding.dtype, **options).eval()
        for module in self._model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.empty_like(buffer, device=embedding.device))
        self._model.initialize_weights()
        self._model.load_state_dict(weights.exported(), assign=True)
        self._new_cache = partial(transformers.DynamicCache, config=config)
        self._keyword = "cache" if "cache" in inspect.signature(self._model.forward).parameters else "past_key_values"

    def _step(self, tokens: torch.Tensor, cache: Any) -> torch.Tensor:
        return self._model(tokens, use_cache=True, logits_to_keep=1, **{self._keyword: cache}).logits

    @torch.inference_mode()
    def remember(self, prefixes: torch.Tensor) -> Any:
        cache = self._new_cache()
        if prefixes.numel():
            self._step(prefixes, cache)
        return cache

    @torch.inference_mode()
    def generate(self, tokens: torch.Tensor, cache: Any, steps: int) -> tuple[torch.Tensor, list[float]]:
        """Greedy logits [requests, steps, vocab] after `tokens`, which follow the cache, and each step's seconds."""
        cache, logits = self._new_cache() if cache is None else copy.deepcopy(cache), []  # the copy is not timed
        if tokens.is_cuda:
            torch.cuda.synchronize()
        clock = [time.perf_counter()]
        for _ in range(steps):
            logits.append(self._step(tokens, cache))
            tokens = logits[-1].argmax(2)
            tokens.cpu()
            clock.append(time.perf_counter())
        return torch.cat(logits, 1), [end - start for start, end in pairwise(clock)]
