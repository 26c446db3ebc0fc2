"""Other libraries' kernels and models. Each is optional, and is imported only when it is chosen.

For attention, an adapter's `load(device)` returns a function like our own `plan_attention`.
Either raises Unsupported with the reason.
"""

from importlib import import_module
from typing import Any

from kvbench.errors import Unsupported

ATTENTION_PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "fa2": ("flash", dict(version=2)),
    "fa3": ("flash", dict(version=3)),
    "fa3-one-split": ("flash", dict(version=3, splits=1)),
    "fa3-cascade": ("flash", dict(version=3, cascade=True)),
    "sdpa-flash": ("sdpa", dict(cudnn=False)),
    "sdpa-cudnn": ("sdpa", dict(cudnn=True)),
    "flashinfer": ("flashinfer", {}),
}
REQUEST_PEERS: dict[str, tuple[str, dict[str, Any]]] = {
    "transformers": ("hugging_face", {}),
    "cublas": ("cublas", dict(fa3=False)),
    "cublas-fa3": ("cublas", dict(fa3=True)),
}
PEERS = ATTENTION_PEERS | REQUEST_PEERS


def load_peer(name: str, device: Any) -> Any:
    adapter, settings = PEERS[name]
    return import_module(f"kvbench.peers.{adapter}").load(device, **settings)


def present(device: Any) -> list[str]:
    names = []
    for name in PEERS:
        try:
            load_peer(name, device)
        except Unsupported:
            continue
        names.append(name)
    return names
