"""Tune the Triton kernels' launch configurations on this GPU: `python -m bench.tune`. Takes under five minutes.

Each candidate is checked against the reference, then timed inside a whole encoder or head under a CUDA graph, so that
the caches are in their real state. The best are printed in the syntax of kernels/launch_configs.py.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import cache, partial
from statistics import median

import torch
from triton.runtime.errors import OutOfResources

from aggnn.kernels.launch_configs import LaunchConfig
from aggnn.ops.backends.base import BackendUnavailableError
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.backends.registry import load_backend
from aggnn.ops.backends.triton_backend import TritonBackend
from bench import measure
from bench.workloads import RANK, SHAPES, Case, build_workload, check_results

TIMEOUT = 270  # no candidate starts after this
MARGIN = 0.995  # a smaller gain is noise


def create_configs(names: str, *rows: tuple[int, ...]) -> list[LaunchConfig]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


_MIX = "BLOCK_N BLOCK_F BLOCK_K num_warps"
_CELLS = create_configs("BLOCK_C BLOCK_H num_warps", (16, 64, 4), (8, 128, 4), (32, 64, 8), (8, 64, 2))
_FACTORED = "BLOCK_C BLOCK_H STAGES num_warps"

# In descending order of run time. Each value is (operator, rank, whether backward runs, candidates).
SEARCH_SPACES: dict[str, tuple[str, int | None, bool, list[LaunchConfig]]] = {
    "factored_cell_fwd": (
        *("encoder", RANK, False),
        create_configs(_FACTORED, (16, 64, 3, 4), (32, 64, 3, 4), (32, 64, 2, 4), (32, 64, 1, 4), (32, 128, 3, 8)),
    ),
    "factored_cell_bwd": (
        *("encoder", RANK, True),
        create_configs(_FACTORED, (16, 64, 3, 4), (16, 64, 2, 4), (16, 64, 1, 4), (16, 128, 3, 8), (32, 32, 2, 4)),
    ),
    "class_mix": (
        *("encoder", None, False),
        create_configs(
            "BLOCK_C BLOCK_H BLOCK_K num_warps num_stages",
            *[
                (128, 64, 32, 4, 3),
                (128, 64, 32, 4, 5),
                (128, 128, 32, 8, 3),
                (128, 128, 32, 8, 5),
                (32, 256, 32, 8, 3),
            ],
        ),
    ),
    "node_mix_fwd": (
        *("encoder", None, False),
        create_configs(_MIX, (32, 64, 32, 4), (32, 128, 32, 4), (32, 128, 32, 8), (32, 256, 32, 8), (64, 128, 32, 8)),
    ),
    "node_mix_bwd": (
        *("encoder", RANK, True),
        create_configs(
            "BLOCK_N BLOCK_F BLOCK_K SPAN BLOCK_D num_warps",
            *[
                (32, 128, 64, 512, 64, 4),
                (32, 64, 64, 256, 64, 4),
                (32, 128, 64, 256, 128, 4),
                (32, 256, 64, 512, 128, 8),
            ],
        ),
    ),
    "lstm_cell_bwd": ("encoder", None, True, _CELLS),
    "pair_features_fwd": (
        "head",
        None,
        False,
        create_configs("BLOCK_P BLOCK_F num_warps", (8, 256, 4), (16, 256, 4), (4, 512, 4)),
    ),
}


def time_call(call: Callable[[], object], device: torch.device) -> float:
    run_round, calls = measure.create_round(measure.capture_call(call, device), device)
    times: list[float] = []
    while sum(times) < 0.3 or len(times) < 3:
        start = time.perf_counter()
        run_round()
        times.append(time.perf_counter() - start)
    return median(times) / calls


def tune_kernels(backend: TritonBackend, device: torch.device, shape: str, dtype: str) -> dict[str, LaunchConfig]:
    """Return the configurations that improve on those of `backend`, and set each before tuning the next kernel."""
    table, deadline, improved = backend.configs[2], time.perf_counter() + TIMEOUT, {}

    @cache
    def prepare_trial(subject: str, rank: int | None, backward: bool) -> Callable[[], float]:
        case = Case(subject, "1x64" if subject == "head" else shape, dtype, backward)
        workload = build_workload(case, "triton", device, rank)
        with force_backend(REFERENCE):
            expected = workload.pack_results(workload.run_passes(backward))

        def run_trial() -> float:
            with force_backend(backend):
                check_results(case, workload.pack_results(workload.run_passes(backward)), expected)
                return time_call(partial(workload.run_passes, backward), device)

        return run_trial

    for name, (subject, rank, backward, candidates) in SEARCH_SPACES.items():
        best = current = table[name]
        best_seconds = float("inf")
        for config in [current, *(config for config in candidates if config != current)]:
            if time.perf_counter() > deadline:
                print(f"{name:24} timeout: {config}")
                continue
            table[name] = config
            try:
                seconds = prepare_trial(subject, rank, backward)()
            except (OutOfResources, AssertionError) as failure:
                print(f"{name:24} rejected: {config}: {failure}")
                continue
            print(f"{name:24} {1e6 * seconds:8.1f} us  {config}", flush=True)
            if seconds < MARGIN * best_seconds:
                best, best_seconds = config, seconds
        table[name] = best
        if best != current:
            improved[name] = best
    return improved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8x25")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("tuning needs an NVIDIA GPU of compute capability 8.0 or later")
    device = torch.device("cuda", 0)
    os.environ["AGGNN_CUDA_GRAPHS"] = "0"  # the encoder's own graphs would replay an earlier candidate
    try:
        backend = load_backend("triton", device)
    except BackendUnavailableError as reason:
        raise SystemExit(f"the triton backend cannot run: {reason}") from None
    improved = tune_kernels(backend, device, options.shape, options.dtype)
    print(f"\nFor _BY_CAPABILITY[{torch.cuda.get_device_capability(device)}] in kernels/launch_configs.py:")
    print("\n".join(f'    "{name}": {config},' for name, config in improved.items()) or "    nothing to change")


if __name__ == "__main__":
    main()
