"""The one timer. A probe takes one sample, in microseconds, for one or more columns."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

import torch

Probe = Callable[[], dict[str, float]]

SECONDS_A_PROBE = 0.3
MOST_SAMPLES_A_SECOND = 400


def wall_probe(column: str, call: Callable[[], Any], device: torch.device) -> Probe:
    """Wall time from an idle device until it is idle again."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None

    def probe() -> dict[str, float]:
        wait()
        start = time.perf_counter_ns()
        call()
        wait()
        return {column: (time.perf_counter_ns() - start) / 1e3}

    return probe


@cache
def _sweeper(device: torch.device) -> torch.Tensor:
    """Reading this evicts all of L2 and leaves no dirty lines. It also keeps the GPU busy while a launch is queued."""
    size = max(4 * torch.cuda.get_device_properties(device).L2_cache_size, 512 << 20)
    return torch.zeros(size // 8, dtype=torch.int64, device=device)


def device_probe(
    column: str, call: Callable[[], Any], device: torch.device, graph: bool = True, capture_stream: Any = None
) -> Probe:
    """On a GPU: time between events, with L2 cleared, of a graph replay or else of the call. On a CPU: wall time."""
    if device.type != "cuda":
        return wall_probe(column, call, device)
    run = call
    if graph:
        call()
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured, stream=capture_stream):
            call()
        run = captured.replay
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    # A graph holds only addresses. `keep` holds the call, and so the tensors at those addresses.
    def probe(keep: Any = call) -> dict[str, float]:
        _sweeper(device).sum()
        start.record()
        run()
        end.record()
        end.synchronize()
        return {column: start.elapsed_time(end) * 1e3}

    return probe


def capturable(call: Callable[[], Any], device: torch.device) -> bool:
    """Whether a call can go in a graph: it is on a GPU, and never waits for it."""
    if device.type != "cuda":
        return False
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True


@cache
def yardstick(device: torch.device) -> Probe:
    """Fixed work. If its time differs between two runs, so did the machine.

    It multiplies, and it copies what other threads have just written: a virtual machine's cores move, and their
    distance from each other can double a kernel's time.
    """
    side, dtype = (2048, torch.bfloat16) if device.type == "cuda" else (192, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    product, (source, copy) = torch.empty_like(matrix), matrix.new_ones(2, 2, 4 * side * side)

    def work() -> None:
        torch.mm(matrix, matrix, out=product)
        source.fill_(1)
        copy[0].copy_(source[1])
        copy[1].copy_(source[0])

    # This graph outlives the others. In some torch releases, destroying a graph frees the cuBLAS workspace of every
    # graph that was captured on its stream. High-priority streams come from a pool that the default one is not in.
    capture_stream = torch.cuda.Stream(priority=-1) if device.type == "cuda" else None
    return device_probe("yardstick_us", work, device, capture_stream=capture_stream)


def warm_up(probe: Probe, allowed: float = SECONDS_A_PROBE) -> list[Probe]:
    """Take a sample and drop it. Returns the probe once for each sample that there is time for."""
    start = time.perf_counter()
    probe()
    seconds = time.perf_counter() - start
    return [probe] * max(3 if seconds > 0.5 else 7, int(allowed * min(1 / seconds, MOST_SAMPLES_A_SECOND)))


def sample[Name: Hashable](turns: Mapping[Name, list[Probe]], seed: int) -> dict[Name, dict[str, list[float]]]:
    """Take everyone's turns in one shuffled order, so that heat and clocks touch all alike."""
    order = [(name, probe) for name, probes in turns.items() for probe in probes]
    random.Random(seed).shuffle(order)
    samples: dict[Name, dict[str, list[float]]] = {name: defaultdict(list) for name in turns}
    for name, probe in order:
        for column, value in probe().items():
            samples[name][column].append(round(value, 3))
    return {name: dict(columns) for name, columns in samples.items()}


def medians(calls: Mapping[str, Callable[[], Any]], device: torch.device, seed: int) -> dict[str, float]:
    """The median microseconds of each call on the device, timed side by side."""
    probes = {name: device_probe("us", call, device, capturable(call, device)) for name, call in calls.items()}
    samples = sample({name: warm_up(probe) for name, probe in probes.items()}, seed)
    return {name: statistics.median(columns["us"]) for name, columns in samples.items()}
