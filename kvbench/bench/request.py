"""`request`: whole requests through the engine, against one cold pass over each of them."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from kvbench.backends import Backend
from kvbench.bench import truth
from kvbench.bench.cases import CPU_LAYERS, DECODED, Case
from kvbench.bench.checks import ERROR_LIMITS, Verdict, decoder_limit, relative_error
from kvbench.bench.operation import CPU_MINUTE, Operation, Trial
from kvbench.bench.timer import Probe
from kvbench.bench.workload import Prompts, workload
from kvbench.errors import Unsupported
from kvbench.model.decoder import Decoder
from kvbench.model.engine import Engine, Generation
from kvbench.model.spec import ModelSpec
from kvbench.model.weights import Weights, load_weights
from kvbench.peers import hugging_face
from kvbench.plugins.loader import Implementation
from kvbench.tensors import META, indices

ROWS = 32  # positions whose logits are checked for accuracy, and the length of transformers' continuation
weights_of = lru_cache(maxsize=1)(load_weights)


def _times(seconds: list[list[float]], first: str, later: str) -> dict[str, float]:
    """Mean times of several batches' first steps, and of their later ones."""
    steps = {first: [each[0] for each in seconds], later: [step for each in seconds for step in each[1:]]}
    return {column: statistics.mean(values) * 1e6 for column, values in steps.items()}


class TracingDecoder(Decoder):
    """A decoder on meta tensors. Its logits are host zeros, so that an engine can select tokens from them."""

    def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.zeros(len(super().forward(*args, **kwargs)), 1)


class Request(Operation):
    def __init__(self, case: Case, device: torch.device, seed: int) -> None:
        super().__init__(case, device, seed)
        # In 16 bits a trained model is far off at a rare position, whoever computes it. So there the median counts.
        self.real = bool(self.spec.checkpoint)
        self.work = workload(case, self.random, self.spec.vocab)
        # Pages that the workload can never reach are left out, which changes no hit and no eviction.
        seen = sum(len(text) for texts in self.work.warming for text in texts) // case.page_size
        reach = seen + len(self.work.rounds) * sum(case.request_pages - n // case.page_size for n in self.work.known)
        self.pages = min(case.pool_pages or reach, reach)
        if device == META:
            # Later layers repeat the kernel variants of the first of their kind, and of the second layer.
            layer_count = max(map(self.spec.kinds.index, self.spec.kinds)) + 2
            self.spec = replace(self.spec.cut(layer_count, self.spec.vocab), checkpoint="")
        self.weights = weights_of(self.spec, case.dtype, device, seed)
        self.fp8_scales = (1.0, 1.0) if case.kv_dtype == "fp8" else None
        # The first prompt's logits in fp64 and from transformers, which serve every implementation of that size.
        self._truths: dict[ModelSpec, torch.Tensor] = {}
        self._theirs: dict[ModelSpec, torch.Tensor] = {}

    def trace_kernels(self, ops: Backend) -> None:
        decoder = TracingDecoder(self.weights, ops, self.fp8_scales)
        list(self._replay(Engine(decoder, self.pages, self.case.page_size)))
        prompt = self.work.rounds[0][0]
        decoder.cold(prompt, np.arange(len(prompt))[-ROWS:], self.case.context)
        list(self._generate_in_chunks(decoder))

    def check(self, impl: Implementation) -> Trial:
        if impl.name == "transformers":
            return self._transformers()
        case, ops = self.case, impl.backend(self.device)
        weights = self._interpretable() if ops.interpreted else self.weights
        decoder = Decoder(weights, ops, self.fp8_scales)
        engine, verdict = Engine(decoder, self.pages, case.page_size), self._verdict(weights)

        def warm() -> dict[str, float]:
            return _times([reply.seconds for reply in self._replay(engine)], "median_us", "decode_us")

        def cold() -> dict[str, float]:
            engine.clear()
            reply = engine.generate(self.work.rounds[0], 1 + DECODED, rope_length=case.context)
            return _times([reply.seconds], "cold_us", "cold_decode_us")

        for _ in range(2 if engine.graphs else 0):
            warm()  # captures the graphs, so that the check sees the replays that will be timed
        hits: list[int] = []
        facts = self._accuracy(verdict, decoder)
        for prompts, reply in zip(self.work.rounds, self._replay(engine, keep_kv=True), strict=True):
            hits += reply.hits
            if reply.kv:
                self._compare(verdict, decoder, prompts, reply, "request")
        for hit, known in zip(hits, self.work.known, strict=False):
            verdict.require(hit >= known - known % case.page_size, f"a request hit {hit} of {known} cached tokens")
        for name, prompts, reply in self._generate_in_chunks(decoder):
            self._compare(verdict, decoder, prompts, reply, name)
        facts |= {
            "hit_rate": sum(hits) / sum(len(prompt) for prompts in self.work.rounds for prompt in prompts),
            "evictions": engine.pool.evictions,
            "pool_bytes": len(engine.pool.idle) * case.page_size * case.model.token_bytes(case.kv_dtype),
        }
        # With nothing cached, requests of one batch cannot share pages.
        probes: list[Probe] = [warm, cold] if self.pages >= case.batch * case.request_pages else [warm]
        return self._trial(verdict, weights, ops.interpreted, probes, facts)

    def _verdict(self, weights: Weights) -> Verdict:
        return Verdict(decoder_limit(self.case.dtype, weights.spec.layers))

    def _trial(self, verdict: Verdict, weights: Weights, interpreted: bool, probes: list[Probe], facts: dict) -> Trial:
        spec, whole = weights.spec, self.case.model
        words = f", with a vocabulary of {spec.vocab}" * (spec.vocab < whole.vocab)
        note = f"on a CPU it runs {spec.layers} of {whole.layers} layers{words}" * (spec != whole)
        return Trial(verdict, interpreted, lambda: probes, probes[0], facts=facts | {"layers": spec.layers}, note=note)

    def _interpretable(self) -> Weights:
        case, spec = self.case, self.spec.cut(CPU_LAYERS, self.spec.vocab)
        passes = case.batch * (len(self.work.warming) + len(self.work.rounds) + 4)
        per_token = spec.parameters - spec.vocab * spec.hidden + spec.layers * case.context * spec.heads * spec.head_dim
        if passes * (case.context * per_token + 100 * spec.parameters) > 10 * CPU_MINUTE[True]:
            raise Unsupported("too large for Triton's interpreter; it needs a GPU")
        return replace(self.weights, spec=spec, layers=self.weights.layers[:CPU_LAYERS])

    def _replay(self, engine: Engine, keep_kv: bool = False) -> Iterator[Generation]:
        """The workload from an empty cache, so that every repeat does the same work.

        The first and the last round go on to decode, and are the ones that are compared.
        """
        engine.clear()
        # Where RoPE follows a request's length, a prefix hits only if it was cached for that length.
        length = self.case.context
        for texts in self.work.warming:
            engine.generate(texts, rope_length=length)
        for i, prompts in enumerate(self.work.rounds):
            full = i in (0, len(self.work.rounds) - 1)
            yield engine.generate(prompts, 1 + DECODED * full, keep_kv=keep_kv and full, rope_length=length)

    def _generate_in_chunks(self, decoder: Decoder) -> Iterator[tuple[str, Prompts, Generation]]:
        """The first prompt again, in other pages: in chunks beside a shorter request, then its end token by token."""
        if self.case.budget_bytes:
            return
        prompt, size = self.work.rounds[0][0], 4 if self.device.type == "cpu" else 16
        engine = Engine(decoder, 2 * (len(prompt) + DECODED) // size + 2, size)
        for way, prompts, chunk in [("chunked", [prompt[-3:], prompt], len(prompt) // 3 + 1), ("stepped", [prompt], 1)]:
            engine.chunk = min(chunk, 8192)
            yield f"{way} request", prompts, engine.generate(prompts, keep_kv=True, rope_length=self.case.context)

    def _compare(self, verdict: Verdict, decoder: Decoder, prompts: Prompts, reply: Generation, name: str) -> None:
        for i, prompt in enumerate(prompts):
            tokens = np.concatenate([prompt, reply.tokens[i, :-1]])
            logits, kv = decoder.cold(tokens, np.arange(len(prompt) - 1, len(tokens)), self.case.context)
            verdict.equal(f"{name} {i}'s [layer, K or V, token, head, lane]", reply.kv[i], kv)
            verdict.equal(f"{name} {i}'s [step, logit]", reply.logits[i], logits)

    def _accuracy(self, verdict: Verdict, decoder: Decoder) -> dict:
        """The end of the first prompt's cold pass against fp64 and, with real weights, against transformers in fp32."""
        prompt, length, fp8 = self.work.rounds[0][0], self.case.context, self.case.kv_dtype == "fp8"
        tokens = indices(prompt, self.device)
        logits, kv = decoder.cold(prompt, np.arange(len(prompt))[-ROWS:], length)

        def quantised(layer: int, exact: torch.Tensor) -> torch.Tensor:
            """A value near a step's edge may round either way, so fp64 checks what was stored and goes on from it."""
            stored = kv[layer].double()
            for got, wanted in zip(stored.flatten(2), exact.clamp(-448, 448).flatten(2), strict=True):
                error = relative_error(got, wanted, self.real)
                verdict.require(error <= ERROR_LIMITS["fp8"] + verdict.error_limit, f"layer {layer} is {error:.2g} off")
            return stored

        if fp8 or decoder.spec not in self._truths:
            self._truths[decoder.spec] = truth.logits(decoder.weights, tokens, ROWS, length, quantised if fp8 else None)
        verdict.near(logits, self._truths[decoder.spec], self.real)
        if not self.real or not self._same_frequencies(len(prompt), length):
            return {}
        if decoder.spec not in self._theirs:
            self._theirs[decoder.spec] = hugging_face.checkpoint_logits(decoder.spec, tokens, ROWS).double()
        error = relative_error(logits, self._theirs[decoder.spec], self.real)
        # Its angles are computed in fp32, so they lose accuracy with position. It has no fp8 cache to be held to.
        limit = verdict.error_limit + len(prompt) * 2.0**-22
        verdict.require(fp8 or error <= limit, f"error {error:.3g} against transformers is over its limit, {limit:.3g}")
        return {"transformers_error": error}

    def _same_frequencies(self, length: int, other: int) -> bool:
        return all(kind.rope.at(length) == kind.rope.at(other) for kind in self.spec.kinds)

    def _transformers(self) -> Trial:
        """Its logits after a hit on its own cache, against those of its own cold run of the same batch."""
        case, (prompts, *_), known = self.case, self.work.rounds, self.work.known[0]
        if case.budget_bytes or case.kv_dtype == "fp8":
            raise Unsupported("its cache has no budget and no fp8")
        if len({(len(prompt), cached) for prompt, cached in zip(prompts, self.work.known, strict=True)}) > 1:
            raise Unsupported("needs prompts of one length in a batch")
        if not self._same_frequencies(known, case.context + ROWS):
            raise Unsupported("would reuse keys that were rotated at other frequencies")
        model, tokens = hugging_face.Model(self.weights), indices(np.stack(prompts), self.device)
        cache, verdict = model.remember(tokens[:, :known]), self._verdict(self.weights)
        hit, fresh = model.generate(tokens[:, known:], cache, ROWS)[0], model.generate(tokens, None, ROWS)[0]
        verdict.equal("[request, logit] of the first token", hit[:, 0], fresh[:, 0])
        continued = torch.cat([tokens[0], hit[0, :-1].argmax(1)])
        verdict.near(hit[0], truth.logits(self.weights, continued, ROWS, case.context), self.real)
        parted = (hit.argmax(2) != fresh.argmax(2)).any(0).nonzero()
        facts = {"hit_rate": known / tokens.shape[1], "parts_at": int(parted[0]) + 1 if len(parted) else None}
        probes: list[Probe] = [
            lambda: _times([model.generate(tokens[:, known:], cache, 1 + DECODED)[1]], "median_us", "decode_us"),
            lambda: _times([model.generate(tokens, None, 1 + DECODED)[1]], "cold_us", "cold_decode_us"),
        ]
        return self._trial(verdict, self.weights, False, probes, facts)
