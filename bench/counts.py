"""Launch counts and peak memory without a GPU, from a dry run of the Triton backend."""

from typing import NamedTuple

import torch

from bench.dry_run import RecordingBackend, ResourceCounter, enter_dry_run
from bench.workloads import Case, build_workload


class Counts(NamedTuple):
    launches: int  # Triton kernels, and PyTorch operators that are not views or allocations
    peak_bytes: int  # beyond the inputs; without the allocator's rounding and cuBLAS's workspace


def count_resources(case: Case, implementation: str, rank: int | None = None) -> Counts:
    """Count the launches and the peak memory of one run of `case` with `implementation`."""
    backend = RecordingBackend((9, 0))
    with enter_dry_run(backend):
        workload = build_workload(case, implementation, torch.device("meta"), rank)
        with ResourceCounter() as meter:
            workload.run_passes(case.backward)
    return Counts(len(meter.launches) + len(backend.launches), meter.peak_bytes)
