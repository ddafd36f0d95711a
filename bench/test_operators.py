"""The step, the encoder and the pair head: each backend against the baselines, on the GPU if there is one."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product

import pytest
import torch

from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.backends.registry import list_backend_names, load_available_backends
from aggnn.runtime.device_config import DeviceConfig
from bench import measure
from bench.results import Result
from bench.workloads import (
    BASELINE,
    BASELINE_MODES,
    FACTORED,
    RANK,
    SUBNODES,
    UNFACTORED,
    Case,
    build_workload,
    check_results,
)

DEVICE = DeviceConfig.from_options().device
TIMING_SECONDS = 0.5 if DEVICE.type == "cuda" else 2.0  # per implementation, unless three rounds take longer
BACKENDS = {
    backend.name: backend for backend in load_available_backends(DEVICE) if backend.name in list_backend_names(DEVICE)
}
DTYPES = [str(dtype).removeprefix("torch.") for dtype in REFERENCE.get_supported_dtypes(DEVICE)]
FASTEST_DTYPE = DTYPES[-1] if DEVICE.type == "cuda" else "float32"
HEADLINE = [Case(subject, "8x25", FASTEST_DTYPE, True) for subject in ("step", "encoder")]
if DEVICE.type == "cpu":  # those would take five minutes
    HEADLINE = [Case("encoder", "8x25", FASTEST_DTYPE, True, hidden=128)]
GPU_SHAPES = [("7x61", 384)] if DEVICE.type == "cuda" else []


def generate_cases():
    if DEVICE.type == "cpu":
        shapes = [("1x12", FASTEST_DTYPE), ("8x25", FASTEST_DTYPE)]
    else:
        shapes = [(shape, FASTEST_DTYPE) for shape in ("8x25", "1x12", "8x64", "8x256", "ragged")]
        shapes += [("8x25", dtype) for dtype in DTYPES[:-1]]
    for subject, (shape, dtype), backward in product(("step", "encoder"), shapes, (False, True)):
        yield Case(subject, shape, dtype, backward)
        if DEVICE.type == "cuda" and subject == "encoder" and shape in ("1x12", "8x25"):
            yield Case(subject, shape, dtype, backward, graph=True)
    # The width of `fast`, two unaligned shapes, and two held-out shapes.
    for shape, hidden in ("8x25", 128), ("16x7", 200), ("2x60", 320), ("4x33", 384), ("24x5", 96), *GPU_SHAPES:
        yield Case("encoder", shape, FASTEST_DTYPE, True, hidden=hidden)
    if DEVICE.type == "cpu":
        yield Case("encoder", "8x25", "bfloat16", True, hidden=128)
    for backward in (False, True):
        yield Case("head", "1x64", FASTEST_DTYPE, backward)


def list_implementations(case):
    """Yield the name, rank and subnode count of each implementation of `case`."""
    has_paper_width = case.hidden == 512
    for name in (*UNFACTORED, *BACKENDS) if has_paper_width else ["eager"]:
        # On a CPU this would take minutes, and at 1x12 it is as fast as `eager`.
        if DEVICE.type == "cuda" or name != "compiled" or case.shape == "1x12":
            yield name, None, None
    if case.operator == "encoder":
        detailed = case.backward and case.shape == "8x25" and case.dtype == "float32"
        names = [name for name in FACTORED if name not in BASELINE_MODES] if detailed else ["factored"]
        baselines = BASELINE_MODES if DEVICE.type == "cuda" and not case.graph else [BASELINE]
        for name in (*names, *baselines, *BACKENDS):
            yield name, RANK, None
        for name in ("factored", BASELINE, *BACKENDS) if case.backward and case.hidden == 128 else ():
            yield name, RANK, SUBNODES


def generate_parameters():
    for case in generate_cases():
        for name, rank, subnodes in list_implementations(case):
            passes = "training" if case.backward else "inference"
            words = case.operator, case.shape, case.dtype, f"H{case.hidden}", passes, "graph" * case.graph
            approximations = rank and f"rank{rank}", subnodes and f"subnodes{subnodes}"
            label = "-".join(filter(None, (*words, name.replace(" ", "_"), *approximations)))
            headline = case in HEADLINE and not subnodes and not name.endswith("our matmul")
            yield pytest.param(case, name, rank, subnodes, id=label, marks=[pytest.mark.headline] * headline)


@lru_cache(maxsize=1)
def compute_expected(case):
    """Return the reference backend's results at full rank."""
    with force_backend(REFERENCE):
        workload = build_workload(case, "reference", DEVICE)
        return workload.pack_results(workload.run_passes(case.backward))


@pytest.mark.parametrize("case, implementation, rank, subnodes", list(generate_parameters()))
def test_speed(benchmark, results, case, implementation, rank, subnodes):
    backend = BACKENDS.get(implementation, REFERENCE)
    if getattr(torch, case.dtype) not in backend.get_supported_dtypes(DEVICE):
        pytest.skip(f"this build of {implementation} has no {case.dtype}")
    # A skip raised in an except block would keep the traceback's tensors alive for the next implementation.
    seconds = peak = None
    with suppress(torch.OutOfMemoryError), force_backend(backend):
        seconds, peak = measure_implementation(benchmark, case, implementation, rank, subnodes)
    if peak is None:
        pytest.skip(f"{implementation} does not fit in GPU memory")
    if seconds is not None:
        results.append(Result(case, implementation, rank, seconds, peak, subnodes))


def measure_implementation(benchmark, case, implementation, rank, subnodes):
    workload = build_workload(case, implementation, DEVICE, rank, subnodes)
    call = partial(workload.run_passes, case.backward)
    if DEVICE.type == "cuda" or implementation.startswith("compiled"):
        call()  # excludes compilation from the time and the peak
    if DEVICE.type == "cuda":  # and graph capture. The peak excludes the memory that a graph reserves
        call()
        call()
    start = time.perf_counter()
    outputs, peak = measure.measure_peak_memory(call, DEVICE)
    seconds = time.perf_counter() - start
    if case.graph:
        call = measure.capture_call(call, DEVICE)
        outputs = call()
    if implementation != "gemm":
        check_results(
            case, workload.pack_results(outputs), compute_expected(replace(case, graph=False)), rank, subnodes
        )
    del outputs

    run_round, calls = measure.create_round(call, DEVICE)
    if DEVICE.type == "cuda":  # the first estimate did not wait for the device
        run_round()
        start = time.perf_counter()
        run_round()
        seconds = time.perf_counter() - start
    benchmark.group = f"{case.operator} {case.shape}"
    benchmark.extra_info.update(peak_bytes=peak, calls_per_round=calls)
    benchmark.pedantic(run_round, rounds=max(3, int(TIMING_SECONDS / seconds)))
    return None if benchmark.disabled else benchmark.stats["median"] / calls, peak
