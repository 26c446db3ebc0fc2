import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Text, assert_same, cold, noise, paged

import kvbench

ROOT = Path(__file__).parents[1]


def test_attention_takes_flash_attn_arguments(impl):
    text = Text.random(40)
    q, k, v, batch = paged([(text, 30, 40), (text, 0, 0), (text, 16, 17)])
    batch.page_table[~batch.in_use] = -1
    tables = [torch.tensor(x, device=q.device) for x in (batch.page_table, batch.cu_seqlens_q, batch.seq_lens)]
    planned, full = kvbench.plan_attention(4, k, *tables, impl=impl), cold(impl, text)
    expected = torch.cat([full[30:], full[16:17]])
    assert_same(kvbench.attention(q.transpose(0, 1).contiguous().transpose(0, 1), k, v, *tables, impl=impl), expected)
    tables[0].zero_()
    assert_same(planned(q, k.clone(), v.clone()), expected)
    assert kvbench.attention(q[:0], k, v, tables[0][:0], [0], [], impl=impl).shape == (0, 4, 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(page_table=[[0, 2]]), "page 2, outside a pool of 2"),
        (dict(page_table=[[0, -1]]), "page -1"),
        (dict(page_table=[[0]]), "page_table covers 16"),
        (dict(page_table=[[0.0, 1.0]]), "needs integers"),
        (dict(seq_lens=[2]), "3 queries but seq_lens is 2"),
        (dict(seq_lens=[20, 20]), "n, n and n"),
        (dict(cu_seqlens_q=[1, 3]), "start at 0"),
        (dict(cu_seqlens_q=[0, 2]), r"must be \[2, 4, 64\]"),
        (dict(q=noise()(3, 10, 64)), "10 query heads"),
        (dict(q=noise(dtype="fp16")(3, 4, 64)), "of torch.bfloat16"),
        (dict(v_pages=noise()(2, 4, 16, 64).transpose(1, 2)), "contiguous"),
        (dict(impl="cuda"), "impl 'cuda'"),
    ],
)
def test_attention_refuses_what_would_read_out_of_bounds(change, message):
    k, v = noise()(2, 2, 16, 4, 64)
    good = dict(q=noise()(3, 4, 64), k_pages=k, v_pages=v, page_table=[[0, 1]], cu_seqlens_q=[0, 3], seq_lens=[20])
    with pytest.raises(kvbench.BadInput, match=message):
        kvbench.attention(**good | change)


def test_a_refused_write_changes_nothing(impl):
    pool, rows, rope = noise()(2, 2, 16, 2, 64), noise(1)(2, 3, 2, 64), kvbench.Rope(64)
    before = pool.clone()
    for function, args, message in [
        (kvbench.store, (*rows, *pool, [0, 32, 5]), "slot 32 is outside 0 to 31"),
        (kvbench.store, (*rows, *pool, [0, -2, 5]), "slot -2"),
        (kvbench.store, (*rows, *pool, [5, 0, 5]), "slot 5 is written twice"),
        (kvbench.store, (*rows, *pool, [0, 1]), r"must be \[2, 2, 64\]"),
        (kvbench.gather, (*pool, [32]), "slot 32"),
        (kvbench.copy_pages, (*pool, [0, 1], [1, 0]), "both read and written"),
        (kvbench.copy_pages, (*pool, [0], [2]), "page 2"),
        (kvbench.rope_store, (*rows, *pool, [0, 1, 2], [0, -1, 2], rope), "position -1"),
        (kvbench.rope_store, (*rows, *pool, [0, 1, 2], [0, 1, 2], kvbench.Rope(128)), "128 rotated lanes"),
    ]:
        with pytest.raises(kvbench.BadInput, match=message):
            function(*args, impl=impl)
    assert_same(pool, before)


def test_the_manual_s_examples_run_even_if_triton_was_imported_first():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    assert len(examples) >= 3
    script = "import os; os.environ.pop('TRITON_INTERPRET', 0); import triton.language\n" + "\n".join(examples)
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
