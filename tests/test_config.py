import json

import pytest

from kvbench import BadInput, Rope, load_model
from kvbench.model.config import from_config
from kvbench.model.spec import PARTS

SMALL = dict(model_type="llama", hidden_size=256, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=3)


def spec(**keys):
    return from_config(SMALL | keys, "small")


@pytest.mark.parametrize(
    ("name", "size"),
    [("llama-3.1-8b", 131_072), ("llama-3.1-70b", 327_680), ("Llama-3.2-1B", 32_768), ("smollm2-135m", 23_040)],
)
def test_bytes_a_token(name, size):
    assert load_model(name).token_bytes("bf16") == size


def test_a_budget_becomes_whole_pages():
    model = load_model("llama-3.1-8b")
    assert [model.pool_pages(budget, 16, "bf16") for budget in (2**30, 2**30 - 1)] == [512, 511]
    with pytest.raises(BadInput, match="under one page"):
        model.pool_pages(2**21 - 1, 16, "bf16")


@pytest.mark.parametrize(
    "keys",
    [
        dict(rope_theta=5e5),
        dict(rope_theta=5e5, rope_scaling=None),
        dict(rope_parameters=dict(rope_type="default", rope_theta=500_000)),
        dict(rope_theta=1e4, rope_parameters=dict(rope_theta=5e5)),
        dict(rope_parameters=dict(full_attention=dict(rope_theta=5e5), sliding_attention=dict(rope_theta=5e5))),
        dict(text_config=SMALL | dict(rope_theta=5e5)),
    ],
)
def test_the_base_is_found_wherever_it_was_saved(keys):
    assert spec(**keys).rope == Rope(64, 5e5) and not spec(**keys).gaps


@pytest.mark.parametrize("names", [["type"], ["rope_type"], ["type", "rope_type"]])
@pytest.mark.parametrize("home", ["rope_scaling", "rope_parameters"])
def test_both_spellings_of_the_rope_type(names, home):
    assert spec(**{home: dict.fromkeys(names, "linear") | {"factor": 2}}).rope == Rope(64, kind="linear", factor=2)


def test_rope_details():
    yarn = dict(rope_type="yarn", factor=4, original_max_position_embeddings=64)
    assert spec(rope_scaling=yarn | dict(attention_factor=1.5)).rope.amplitude == 1.5
    assert spec(rope_scaling=yarn | dict(mscale=0.7, mscale_all_dim=0.7)).rope.amplitude == 1
    assert spec(model_type="other", head_dim=80, partial_rotary_factor=0.4, rope_interleaved=True).rope == Rope(
        32, interleaved=True
    )


@pytest.mark.parametrize(
    ("keys", "dim"), [({}, 64), (dict(head_dim=None), 64), (dict(head_dim=128), 128), (dict(model_type="gemma2"), 256)]
)
def test_head_dim_is_not_always_hidden_over_heads(keys, dim):
    assert spec(**keys).head_dim == dim


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(rope_scaling=dict(rope_type="spiral", factor=2)), "RoPE type 'spiral'"),
        (dict(rope_scaling=dict(rope_type="linear")), "factor is missing"),
        (dict(rope_scaling="linear"), "rope_scaling is 'linear'"),
        (dict(model_type="qwen3", layer_types=["linear_attention"] * 3), "layer type 'linear_attention'"),
        (dict(rope_scaling=dict(type="longrope", short_factor=[1], long_factor=[2])), "each have 32 numbers"),
        (dict(num_attention_heads=10, num_key_value_heads=4, head_dim=64), "10 query heads"),
        (dict(head_dim=512), "head dim 512"),
        (dict(hidden_size=None), "hidden_size is missing"),
        (dict(num_hidden_layers="3"), "num_hidden_layers is '3'"),
        (dict(num_hidden_layers=2.5), "num_hidden_layers is 2.5"),
        (dict(num_hidden_layers=10**9), "num_hidden_layers"),
        (dict(rope_theta=float("nan")), "rope_theta is nan"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keys, message):
    with pytest.raises(BadInput, match=message):
        spec(**keys)


@pytest.mark.parametrize(
    ("keys", "part", "name"),
    [
        (dict(alibi=True), "attention", "ALiBi (alibi)"),
        (dict(model_type="olmo2"), "decoder", "the olmo2 decoder"),
        (dict(hidden_act="relu"), "decoder", "the activation 'relu'"),
        (dict(quantization_config=dict(bits=4)), "decoder", "quantised weights (quantization_config)"),
    ],
)
def test_a_feature_that_is_not_computed_is_named_for_the_part_that_it_touches(keys, part, name):
    assert {each: spec(**keys).missing((each,)) for each in PARTS} == {each: name * (each == part) for each in PARTS}


def test_latent_attention_is_sized_and_refused():
    latent = spec(model_type="deepseek_v3", num_hidden_layers=61, kv_lora_rank=512, qk_rope_head_dim=64)
    assert latent.token_bytes("bf16") == 70_272 and "latent attention" in latent.missing(("pages",))


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        (dict(model_type="llama"), [0, 0, 0]),
        (dict(model_type="mistral"), [4, 4, 4]),
        (dict(model_type="qwen2", use_sliding_window=False, max_window_layers=0), [0, 0, 0]),
        (dict(model_type="qwen2", use_sliding_window=True, max_window_layers=2), [0, 0, 4]),
        (dict(model_type="gemma2"), [4, 0, 4]),
        (dict(model_type="gemma3_text", sliding_window_pattern=3), [4, 4, 0]),
        (dict(model_type="gemma2", layer_types=["full_attention", *["sliding_attention"] * 2]), [0, 4, 4]),
    ],
)
def test_which_layers_have_the_window(keys, windows):
    assert [kind.variant.window for kind in spec(sliding_window=4, **keys).kinds] == windows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "small").mkdir()
    (tmp_path / "small/config.json").write_text(json.dumps(SMALL, indent=2), encoding, newline="\r\n")
    assert load_model(tmp_path / "small") == load_model(tmp_path / "small/config.json") == spec()


@pytest.mark.parametrize("text", ["", "[]", "{", "[" * 100_000], ids=len)
def test_a_broken_file_is_named(tmp_path, text):
    (tmp_path / "broken.json").write_text(text)
    with pytest.raises(BadInput, match=r"broken\.json"):
        load_model(tmp_path / "broken.json")
