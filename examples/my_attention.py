"""A plug-in that reuse cannot change: each token is computed alone, from exactly the keys that it sees.

kvbench verify --impl examples/my_attention.py:attention
"""

import torch


def attention(q, k_pages, v_pages, page_table, cu_seqlens_q, seq_lens, window=0):
    out, starts = torch.empty_like(q), cu_seqlens_q.tolist()
    _, page_size, kv_heads, dim = k_pages.shape
    for request, length in enumerate(seq_lens.tolist()):
        pages = page_table[request, : -(-length // page_size)]
        k, v = (x[pages].flatten(0, 1).float() for x in (k_pages, v_pages))
        for row in range(starts[request], starts[request + 1]):
            end = length - (starts[request + 1] - row) + 1
            seen = slice(max(end - window, 0) if window else 0, end)
            scores = q[row].float().view(kv_heads, -1, dim) @ k[seen].permute(1, 2, 0) * dim**-0.5
            out[row] = (scores.softmax(-1) @ v[seen].transpose(0, 1)).flatten(0, 1)
    return out


attention.supports = {"dtypes": ["bf16", "fp16"]}
