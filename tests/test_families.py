"""Each family against transformers, and under the contract."""

import json
from dataclasses import replace

import models
import numpy as np
import pytest
import torch
import transformers
from helpers import DEVICE, assert_same, served_exactly

import kvbench
from kvbench.bench import truth
from kvbench.bench.cases import Case
from kvbench.bench.checks import relative_error
from kvbench.bench.measure import measure
from kvbench.model.config import from_config
from kvbench.model.families import FAMILIES
from kvbench.model.prompts import Prompt, tokenise

X = np.random.default_rng(0).integers(160, size=80)


@pytest.fixture(scope="module", params=models.FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = models.save(request.param, folder, max_shard_size="100KB" if "llama" in request.param else "1GB")
    return model, kvbench.load_checkpoint(folder)


def test_logits_agree_with_transformers_in_fp32(impl, family):
    model, spec = family
    decoder = kvbench.engine(spec, 1 << 20, impl=impl, dtype="fp32").decoder
    for length in (20, 50):  # below and above the limits of dynamic NTK and LongRoPE
        with torch.no_grad():
            expected = model(torch.tensor(X[None, :length])).logits[0].double().to(DEVICE)
        assert relative_error(decoder.cold(X[:length], np.arange(length))[0], expected) < 2e-5
        assert (
            relative_error(truth.logits(decoder.weights, torch.tensor(X[:length]).to(DEVICE), 50, length), expected)
            < 2e-5
        )


@pytest.mark.parametrize("fp8_scales", [None, (0.5, 2.0)])
def test_hits_chunks_batches_and_single_tokens_equal_cold(impl, family, fp8_scales):
    engine = kvbench.engine(family[1], 1 << 20, impl=impl, page_size=4, fp8_scales=fp8_scales)
    engine.chunk = 31
    served_exactly(engine, [X[:42], X[:5]], 2)
    engine.chunk = 1
    assert served_exactly(engine, [X[:42]], 2).hits == [40]


@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
def test_the_request_benchmark_with_real_and_load_weights(family, kv_dtype):
    for spec in (family[1], replace(family[1], checkpoint="")):
        case = Case("request", spec, "bf16", 2, 40, 5, 0, 8, 0, kv_dtype)
        ours, peer = measure(case, ["reference", "transformers"], 0, 0.01, lambda *progress: None).values()
        assert ours["status"] == "exact", ours
        assert peer["status"] in (
            ["skipped"] if kv_dtype == "fp8" or spec.rope.kind == "dynamic" else ["exact", "inexact"]
        ), peer
        assert ("transformers_error" in ours) == (bool(spec.checkpoint) and spec.rope.kind != "dynamic")


@pytest.mark.parametrize("name", ["llama, dynamic", "phi-3"])
def test_a_prefix_under_other_frequencies_misses(impl, name, tmp_path):
    models.save(name, tmp_path)
    engine = kvbench.engine(kvbench.load_checkpoint(tmp_path), 1 << 20, impl=impl, page_size=8)
    first, longer, third = (served_exactly(engine, [X[:length]]) for length in (24, 40, 24))
    assert (first.hits, longer.hits, third.hits) == ([0], [0], [16])
    assert_same(first.logits, third.logits)
    # These two start alike, and only the one that will outgrow the limit needs other keys.
    assert served_exactly(engine, [X[:20], X[:31]], 3).hits[0] == 16


@pytest.mark.parametrize("model_type", FAMILIES)
def test_keys_that_are_left_out_mean_what_transformers_makes_of_them(model_type):
    sparse = dict(model_type=model_type, use_sliding_window=True, max_window_layers=3)
    for keys in (dict(model_type=model_type), sparse):
        full = transformers.AutoConfig.for_model(**keys).to_dict()
        specs = [replace(from_config(config, "name"), config="", gaps=()) for config in (keys, full)]
        assert specs[0] == specs[1]


def test_a_text_model_inside_a_multimodal_one(tmp_path):
    text = models.SMALL | models.FAMILIES["gemma-3"][1]
    vision = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    models.randomised(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(tmp_path)
    case = Case("request", kvbench.load_checkpoint(tmp_path), "fp32", 1, 20, 5, 0, 8, 0, "fp32")
    row = measure(case, ["reference"], 0, 0.01, lambda *progress: None)["reference"]
    assert row["status"] == "exact" and row["transformers_error"] < 2e-5


def test_a_config_never_runs_a_repository_s_code(tmp_path):
    models.save("llama-2", tmp_path)
    models.save_tokenizer(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"], "own.Thing")
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    spec = kvbench.load_checkpoint(tmp_path)
    rows = measure(
        Case("request", spec, "bf16", 1, 20, 5, 0, 8, 0, "bf16"), ["reference"], 0, 0.01, lambda *progress: None
    )
    assert tokenise([Prompt(1, "a")], spec) == [(1, 97)]
    assert rows["reference"]["status"] == "exact" and not (tmp_path / "ran").exists()
