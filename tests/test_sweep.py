from fractions import Fraction

import pytest

from kvbench import BadInput
from kvbench.bench.cases import IMPLEMENTATIONS, OURS
from kvbench.bench.expand import expand
from kvbench.bench.sweep import read_sweep, read_table, resolve


def cases(config=None, device="cpu", **flags):
    return expand(resolve(config and read_sweep(str(config)), read_table(flags), device), list(OURS))


def test_sizes_as_people_type_them():
    table = read_table(dict(prefix="0, 32k,1.5K,1m,", budget=["8GiB,1 GB", "0.5gib", "2M", 4096, "50%"], dtype="BF16"))
    assert table["prefix"] == [0, 32768, 1536, 2**20] and table["dtype"] == ["bf16"]
    assert table["budget"] == [2**33, 10**9, 2**29, 2**21, 4096, Fraction(1, 2)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(prefix="-1"), "prefix '-1'"),
        (dict(prefix="1,024"), "write 1024"),
        (dict(prefix="1e3"), "prefix '1e3'"),
        (dict(prefix="8GiB"), "prefix '8GiB'"),
        (dict(prefix="9" * 5000), "prefix '999"),
        (dict(new="0"), "new '0'"),
        (dict(batch="1.5"), "batch '1.5'"),
        (dict(batch=True), "batch True"),
        (dict(batch=""), "batch is empty"),
        (dict(batch="64k", prefix="1m"), "batch 65536"),
        (dict(budget="1KiB"), "1024 bytes is under one page"),
        (dict(budget="0.5"), "budget '0.5'"),
        (dict(budget="9000TiB"), "budget '9000TiB'"),
        (dict(page_size="0"), "page size '0'"),
        (dict(op="train"), "op 'train'"),
        (dict(impl="mine"), "impl 'mine'"),
        (dict(dtype="int8"), "dtype 'int8'"),
        (dict(kv_dtype="fp16"), "kv dtype 'fp16'"),
        (dict(op="request", prefix="8", changed="8"), "changed 8"),
        (dict(model="gpt-9"), "model 'gpt-9'"),
        (dict(prefix="64", shared="128"), "shared 128 is longer than prefix 64"),
        (dict(prefix=list(range(400)), new=list(range(1, 400))), "the limit is 100000"),
    ],
)
def test_bad_values_are_named(flags, message):
    with pytest.raises(BadInput, match=message):
        cases(**flags)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_quick_sweep_covers_every_operation_and_fits_its_budgets(device):
    quick = cases(device=device)
    assert {case.op for case in quick} == set(IMPLEMENTATIONS)
    assert not any(case.shared_len or case.refusal() for case in quick)
    assert all(case.pool_pages >= case.batch_pages for case in quick if case.budget_bytes)
    assert {case.op for case in cases(device=device, op="rope")} == {"rope"}


def test_sizes_give_exactly_their_product():
    found = cases(op="prefill,decode", prefix="16,32,16", new="4,8")
    points = [(case.op, case.prefix_len, case.new_len) for case in found]
    assert points == [*(("prefill", p, n) for p in (16, 32) for n in (4, 8)), ("decode", 16, 1), ("decode", 32, 1)]


def test_the_headline_has_each_case_once():
    found = [
        (c.batch, c.prefix_len, c.new_len, c.shared_len) for c in cases("headline") if c.op in ("prefill", "decode")
    ]
    assert sorted(found) == [
        (1, 0, 8192, 0), (1, 0, 32768, 0), (1, 8191, 1, 0), (1, 32767, 1, 0), (1, 32768, 64, 0), (4, 16384, 512, 0),
        (8, 0, 2048, 0), (8, 1023, 1, 0), (64, 4095, 1, 0), (64, 16511, 1, 16384), (256, 8319, 1, 8192),
    ]  # fmt: skip


def test_each_kind_of_layer_is_a_case_and_experts_refuse_only_the_request(tmp_path):
    (tmp_path / "oss.json").write_text('{"model_type": "gpt_oss"}')
    found = {(case.op, case.window): case.refusal() for case in cases(model=str(tmp_path / "oss.json"), new="4")}
    assert "experts" in found.pop(("request", 0)) and not any(found.values())
    assert [op for op, window in found if window == 128] == ["prefill", "decode"] and len(found) == 7


@pytest.mark.parametrize("name", ["hit", "models"])
def test_built_in_configs_can_run(name):
    assert not any(case.refusal() for case in cases(name))


def test_flags_override_tables_and_tables_their_file(tmp_path):
    (tmp_path / "mine.json").write_text('{"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1}')
    lines = ['model = "mine.json"', "batch = 3", "new = 5", "page-size = 4", "[[sweep]]", 'op = "store"', "batch = 2"]
    (tmp_path / "s.toml").write_text("\r\n".join([*lines, "[[sweep]]", 'op = "rope"', "new = 6"]), "utf-8-sig")
    found = [(c.op, c.model.name, c.batch, c.new_len, c.page_size) for c in cases(tmp_path / "s.toml", new="7")]
    assert found == [("store", "mine", 2, 7, 4), ("rope", "mine", 3, 7, 4)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"prefx = 1", "key 'prefx'"),
        (b"prefix = 32k", "line 1"),
        (b"prefix = [[1]]", r"prefix \[1\]"),
        (b"[sweep]\nprefix = 1", r"\[\[sweep\]\]"),
        (b"[[sweep]]\nseed = 1", "belong above"),
        ("prefix = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, data, message):
    (tmp_path / "s.toml").write_bytes(data)
    with pytest.raises(BadInput, match=rf"s\.toml.*{message}"):
        cases(tmp_path / "s.toml")


def test_exclude_omits_implementations():
    (impls,) = cases(op="lookup", prefix="64", exclude="reference,radix").values()
    assert impls == ["triton", "block-hash"]
    with pytest.raises(BadInput, match="exclude leaves no implementation of store"):
        cases(op="store", prefix="64", exclude="reference,triton")
    with pytest.raises(BadInput, match="exclude 'tritn'"):
        cases(exclude="tritn")
