"""Time and peak memory of a call, on a CPU or a GPU."""

import time
from collections.abc import Callable
from itertools import accumulate
from statistics import median

import torch

from aggnn.runtime.cuda_graphs import GraphPool, capture_graph


def measure_seconds(call: Callable[[], object]) -> float:
    """Return the wall time of one `call`."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure_interleaved(calls: dict[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Return each call's median seconds after one warm-up round. Interleaving cancels drift in the CPU's speed."""
    durations = [[measure_seconds(call) for call in calls.values()] for _ in range(round_count + 1)][1:]
    return dict(zip(calls, map(median, zip(*durations, strict=True)), strict=True))


def measure_peak_memory[T](call: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Return the result of `call` and its peak memory in bytes, excluding its inputs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = call()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return result, max(accumulate(event.nbytes() for event in events))


def capture_call[T](call: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Return `call` as a CUDA graph, whose time is the device's alone."""
    pool = GraphPool(device)
    replay, result = capture_graph(call, pool)
    return lambda: (pool, replay(), result)[-1]


def create_round(call: Callable[[], object], device: torch.device) -> tuple[Callable[[], None], int]:
    """Return a function to time and the number of calls in it. On a GPU it makes several calls, then synchronizes."""
    call_count = 10 if device.type == "cuda" else 1

    def run_round() -> None:
        for _ in range(call_count):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return run_round, call_count
