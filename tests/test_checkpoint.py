"""Real weights and real text: what is read, and what is refused."""

import json
import shutil

import models
import pytest
import torch
from helpers import DEVICE
from safetensors.torch import load_file, save_file

from kvbench import BadInput, load_checkpoint
from kvbench.bench.cases import OURS
from kvbench.bench.expand import expand
from kvbench.bench.measure import measure
from kvbench.bench.sweep import read_table, resolve
from kvbench.model.prompts import read_prompts, tokenise
from kvbench.model.weights import load_weights
from kvbench.peers import hugging_face

NORM = "model.norm.weight"
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.save("llama-3", folder)
    models.save_tokenizer(folder)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


def edit(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: x.clone() for name, x in change(tensors).items()}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {name: x for name, x in t.items() if name != NORM}, f"{NORM} is missing"),
        (lambda t: t | {NORM: torch.ones(3)}, r"is \[3\], and the config makes it \[64\]"),
        (lambda t: t | {NORM: t[NORM].to(torch.int8)}, "stored as I8"),
        (lambda t: t | {"model.layers.0.self_attn.q_proj.bias": t[NORM]}, "q_proj.bias has no place"),
    ],
)
def test_tensors_that_do_not_match_the_config(folder, change, message):
    edit(folder, change)
    with pytest.raises(BadInput, match=message):
        load_checkpoint(folder)


def test_files_that_cannot_be_used(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(BadInput, match=r"model\.safetensors"):
        load_checkpoint(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(BadInput, match="pickled weights are never loaded"):
        load_checkpoint(folder)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')
    with pytest.raises(BadInput, match=r"gone\.safetensors"):
        load_checkpoint(folder)
    with pytest.raises(BadInput, match="neither a folder nor a Hub id"):
        load_checkpoint(folder / "nowhere")


def test_weights_are_held_once_and_other_weights_have_another_identity(folder):
    edit(folder, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    weights = load_weights(load_checkpoint(folder), "bf16", DEVICE, 0)
    assert weights.outer["embedding"] is weights.outer["unembedding"]
    ours = {x.untyped_storage().data_ptr() for tensors in (weights.outer, *weights.layers) for x in tensors.values()}
    assert {x.untyped_storage().data_ptr() for x in hugging_face.Model(weights)._model.parameters()} == ours
    edit(folder, lambda t: t | {NORM: t[NORM] + 1})
    assert load_weights(load_checkpoint(folder), "bf16", DEVICE, 0).identity != weights.identity


def test_text_and_chats_as_people_save_them(saved, tmp_path):
    lines = ["hi", CHAT, {"messages": CHAT, "id": 7}, {"prompt": "hi"}, {"text": "h\u2028i"}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "p.jsonl").write_text(text, "utf-8-sig")
    prompts = read_prompts(tmp_path / "p.jsonl").prompts
    assert [prompt.line for prompt in prompts] == [1, 3, 5, 7, 9]
    plain, chat = (1, *b"hi"), (1, *b"user:hi;>")
    assert tokenise(prompts, load_checkpoint(saved)) == [plain, chat, chat, plain, (1, 104, 0, 105)]


@pytest.mark.parametrize(
    "line", ["bare text", '""', "7", "[]", '["a"]', '{"text": "a", "prompt": "b"}', '[{"role": "user"}]']
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "p.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(BadInput, match=r"p\.jsonl, line 2"):
        read_prompts(tmp_path / "p.jsonl")


def test_a_file_s_prompts_become_ragged_batches(saved, tmp_path):
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps("x" * length) for length in (9, 59, 1)))
    flags = dict(weights=str(saved), prompts=str(tmp_path / "p.jsonl"), batch="2", new="8", page_size="4")
    cases = list(expand(resolve(None, read_table(flags), "cpu"), list(OURS)))
    assert [(c.op, c.prompt, c.batch, c.prefix_len, c.new_len) for c in cases] == [
        ("request", 1, 2, 52, 8),
        ("request", 3, 1, 1, 1),
    ]
    rows = [measure(case, ["reference"], 0, 0.01, lambda *progress: None)["reference"] for case in cases]
    assert [(row["status"], row["hit_rate"]) for row in rows] == [("exact", (8 + 52) / 70), ("exact", 0)]
    del flags["weights"]
    with pytest.raises(BadInput, match="give --weights"):
        expand(resolve(None, read_table(flags), "cpu"), list(OURS))
