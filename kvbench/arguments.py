"""The commands, their flags and their help. It imports nothing heavy, so that --help is quick."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

import kvbench
from kvbench.errors import BadInput

SWEEP_FLAGS = {
    "model": "a built-in name, such as llama-3.1-8b or smollm2-135m, or a Hugging Face config.json",
    "weights": "real weights for `request`, in place of --model: a Hugging Face Hub id or a folder of safetensors",
    "prompts": "real text for `request`: JSON Lines of strings or chat messages; needs --weights",
    "op": "prefill, decode, store, rope, lookup, request (default: all)",
    "impl": "reference, triton, a peer such as fa3, or your own as file.py:function or module:function",
    "exclude": "implementations to omit from the config or the defaults",
    "prefix": "cached tokens of each request",
    "new": "new tokens of each request; decode always has one",
    "batch": "requests in a batch",
    "shared": "how many of the cached tokens the whole batch has in common",
    "changed": "for `request`, the position of one token that differs from the cached prefix",
    "budget": "size of the KV pool: bytes, a percentage of the workload, or 0 for no limit",
    "page-size": "tokens in a page",
    "dtype": "bf16, fp16, fp32",
    "kv-dtype": "fp8 for e4m3 pages; by default they have the dtype",
    "random": "draw this many attention cases in place of the product; batch, prefix and new are then upper limits",
    "seed": "seeds all inputs and weights",
    "seconds": "time to spend on the samples of each measurement",
}
CACHE_FLAGS = {
    "budget": "each replica's KV pool: bytes, a percentage of the trace, or 0 for no limit (default: 10GiB,40GiB)",
    "policy": "lru (the default), fifo, lfu, or optimal, which knows the future",
    "lifetime": "how long a block stays after its last use, such as 5m (default: none)",
    "match": "radix (the default) hits as finely as the trace shows; block-hash, in whole pages",
    "page-size": "tokens in a page, for block-hash (default: the trace's block, or 16)",
    "minimum": "the shortest prefix that is cached (default: 0)",
    "replicas": "servers, each with a pool of its own (default: 1)",
    "routing": "prefix (the default) or round-robin",
}
WORKLOAD_FLAGS = {
    "prefix": "tokens that every request starts with",
    "new": "tokens that each turn adds to the history",
    "output": "tokens in each reply",
    "turns": "requests in a conversation (default: 1)",
    "gap": "time between turns, such as 30s or 10m (default: 0)",
    "requests-per-day": "default: a single conversation",
    "days": "default: 30",
    "hit-rate": "how often other conversations have left the prefix cached, such as 75% (default: from the gaps)",
    "switch-at": "turns at which the model changes and the cache is lost",
}
PRICE_FLAGS = {
    "model": "a hosted model, such as claude-sonnet-4-6 (default: the log's, or one for each vendor)",
    "price": "dollars for a million input tokens, in place of the model's",
    "output-price": "the same for output",
    "date": "the day whose prices apply (default: today)",
}
TOP_HELP = """\
Proves KV-cache reuse bit-exact and times it. Each command has its own --help.

  kvbench run
"""
CONFIG_HELP = "a TOML file, or a built-in one: headline, breadth, models, hit; flags override it"
RUN_HELP = """\
Check that reusing a cached prefix changes no byte, then time it. With no sizes
it runs a quick sweep of every operation. Lists are comma-separated, and 32k and
8GiB work. The same command resumes a run that was stopped.
Exit 0, or 1 if one of kvbench's own implementations fails.

  kvbench run --op prefill,decode --prefix 1k,4k --batch 1,8 --out results/mine
"""
VERIFY_HELP = """\
Find out whether reuse changes a kernel's bits. Exit 0 if it is exact, 1 if not.

  kvbench verify --impl my_kernel.py:attention
"""
COMPARE_HELP = """\
Judge exactness, output bits, time and peak memory against a baseline.
Exit 0 pass, 1 regression, 3 cannot tell.

  kvbench compare results/before results/after --markdown comment.md
  kvbench compare --paired main . --impl my_kernel.py:attention --op decode
"""
REPORT_HELP = """\
Draw stored results as one page that loads nothing else. It needs no GPU. Several
folders give before and after, GPU against GPU, or a history.

  kvbench report results/before results/after --out page.html --markdown summary.md
"""
REPLAY_HELP = """\
Simulate a prefix cache on a trace: Mooncake, WEKA, Bailian, token ids, or a log
of Anthropic or OpenAI request bodies. With no trace, the traffic is made up.

  kvbench replay trace.jsonl --model llama-3.1-8b --budget 10GiB,40GiB
"""
COST_HELP = """\
Price a trace, a described workload or logged usage under the hosted APIs' cache
rules. It calls no API.

  kvbench cost trace.jsonl
  kvbench cost --prefix 22000 --turns 15 --gap 2m --requests-per-day 2000
"""
LEAK_HELP = """\
Time guesses at another tenant's prompt on our own engine, with a shared cache
and with a scoped one.

  kvbench leak --probes 50
"""
DOCTOR_HELP = """\
Show the GPU, the versions, the kernel that will run, and how to get each peer.

  kvbench doctor
"""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def parser() -> Parser:
    top = Parser(prog="kvbench", description=TOP_HELP)
    top.add_argument("--version", action="version", version=f"kvbench {kvbench.__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _run(commands.add_parser("run", help="check and time a sweep", description=RUN_HELP))
    _report(commands.add_parser("report", help="draw stored results as one page", description=REPORT_HELP))
    _verify(commands.add_parser("verify", help="audit a kernel for exactness", description=VERIFY_HELP))
    _compare(commands.add_parser("compare", help="gate a change against a baseline", description=COMPARE_HELP))
    _replay(commands.add_parser("replay", help="hit rates of a trace by memory budget", description=REPLAY_HELP))
    _cost(commands.add_parser("cost", help="price traffic on the hosted APIs", description=COST_HELP))
    _leak(commands.add_parser("leak", help="show what timing gives away in a shared cache", description=LEAK_HELP))
    commands.add_parser("doctor", help="show what this machine can run", description=DOCTOR_HELP)
    return top


def _flags(group: Any, texts: dict[str, str], **options: Any) -> None:
    for flag, text in texts.items():
        group.add_argument(f"--{flag}", help=text.replace("%", "%%"), **options)


def _run(run: Parser) -> None:
    run.add_argument("config", nargs="?", help=CONFIG_HELP)
    run.add_argument("--out", type=_path, metavar="DIR", help="the folder for results (default: results/run-<id>)")
    run.add_argument("--dry-run", action="store_true", help="list the cases and their memory, and run nothing")
    run.add_argument("--compile-only", action="store_true", help="fill Triton's cache for the cases, and run nothing")
    run.add_argument("--timeout", metavar="SECONDS", help="when an implementation counts as hung (default: by size)")
    run.add_argument(
        "--ray", nargs="?", const="local", metavar="ADDRESS", help="use every GPU of a Ray cluster; alone, of this host"
    )
    _flags(run, SWEEP_FLAGS, action="append")


def _report(report: Parser) -> None:
    report.add_argument("folders", nargs="+", type=_path, metavar="DIR", help="results; the first is the baseline")
    report.add_argument("--out", type=_path, metavar="FILE", default="report.html", help="default: report.html")
    report.add_argument("--figures", type=_path, metavar="DIR", help="write each plot there too, as PNG and SVG")
    report.add_argument("--markdown", type=_path, metavar="FILE", help="write the summary there too")


def _verify(verify: Parser) -> None:
    for flag in ("impl", "dtype", "page-size", "seed"):
        verify.add_argument(f"--{flag}", action="append", required=flag == "impl", help=SWEEP_FLAGS[flag])
    verify.add_argument("--heads", help="query and KV heads (default: 32/8 on a GPU, 4/2 on a CPU)")
    verify.add_argument("--head-dim", help="default: 128 on a GPU, 64 on a CPU")
    verify.add_argument("--timeout", metavar="SECONDS", help="when a call counts as hung (default: from earlier calls)")
    verify.add_argument("--case", help="run only this case, as a failure printed it")
    verify.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _compare(compare: Parser) -> None:
    compare.add_argument(
        "before", metavar="BASE", help="a folder of results; with --paired, a kernel or a git revision"
    )
    compare.add_argument("after", metavar="NEW", help="likewise; the revision . is the working tree")
    compare.add_argument("--threshold", default="5%", help="the slowdown or growth that fails (default: 5%%)")
    compare.add_argument("--accept-bits", nargs="?", const="all", metavar="NAMES", help="ops or impls; alone, all")
    for flag in ("markdown", "junit", "json"):
        compare.add_argument(f"--{flag}", type=_path, metavar="FILE", help="write the result in this form too")
    paired = compare.add_argument_group("paired mode")
    paired.add_argument("--paired", action="store_true", help="measure both now, interleaved in one run")
    paired.add_argument("--config", help=CONFIG_HELP)
    paired.add_argument("--out", type=_path, metavar="DIR", help="keep the run in this folder")
    _flags(paired, SWEEP_FLAGS, action="append")


def _study(command: Parser) -> None:
    command.add_argument("--json", action="store_true", help="print only a JSON list of the rows")
    command.add_argument(
        "--out", type=_path, metavar="DIR", help="store the result and a report; otherwise nothing is written"
    )
    command.add_argument("--seed", default="0", help="for whatever is made up (default: 0)")


def _trace(command: Parser) -> None:
    command.add_argument(
        "trace", nargs="*", type=_path, metavar="TRACE", help="files, folders, or - for stdin; gzip works"
    )
    _study(command)
    group = command.add_argument_group("the trace")
    group.add_argument(
        "--format", choices=["mooncake", "weka", "bailian", "tokens", "bodies"], help="default: by its fields"
    )
    group.add_argument("--block-size", metavar="TOKENS", help="tokens for each hash id, in place of the format's")
    group.add_argument("--time-unit", choices=["s", "ms", "us", "ns"], help="of its times, in place of the format's")
    group.add_argument(
        "--generate", action="append", metavar="KINDS", help="in place of a trace: chat, agent, documents"
    )
    group.add_argument(
        "--scope", action="append", help="what no hit crosses: model, tenant or none (default: the first two)"
    )
    group.add_argument(
        "--show-text", action="store_true", help="quote the prompts where they differ; that is stored too"
    )


def _replay(replay: Parser) -> None:
    _trace(replay)
    replay.add_argument("--model", default="llama-3.1-8b", help=f"{SWEEP_FLAGS['model']} (default: llama-3.1-8b)")
    replay.add_argument("--kv-dtype", default="bf16", help="bf16 (the default), fp16, fp32 or fp8")
    replay.add_argument("--measure", action="store_true", help="also time a sample on the engine, and check its bytes")
    replay.add_argument("--sample", metavar="N", help="requests for --measure (default: 100)")
    _flags(replay.add_argument_group("the cache; each takes a list"), CACHE_FLAGS, action="append")


def _cost(cost: Parser) -> None:
    _trace(cost)
    _flags(cost.add_argument_group("a described workload, in place of a trace"), WORKLOAD_FLAGS)
    prices = cost.add_argument_group("rules and prices")
    prices.add_argument(
        "--vendor", action="append", help="anthropic, openai, openai-earlier, gemini-implicit, gemini-explicit"
    )
    _flags(prices, PRICE_FLAGS)
    prices.add_argument("--batch", action="store_true", help="at the batch APIs' prices")
    prices.add_argument("--rules", type=_path, metavar="FILE", help="a TOML file that overrides rules and prices")


def _leak(leak: Parser) -> None:
    _study(leak)
    leak.add_argument("--model", help="as for run (default: llama-3.1-8b on a GPU, tiny on a CPU)")
    leak.add_argument("--prefix", help="tokens in each secret (default: 4k on a GPU, 512 on a CPU)")
    leak.add_argument(
        "--probes", default="100", help="right guesses for each cache, and as many wrong ones (default: 100)"
    )
