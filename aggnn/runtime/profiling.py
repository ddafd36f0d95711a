"""Named profiling ranges around the pipeline's stages, for Nsight Systems (through NVTX) and for the benchmarks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


def _create_nvtx_range(name: str) -> AbstractContextManager[object]:
    """Return an NVTX range called `name`, or a no-op if CUDA is not initialized: a CPU build of torch has no NVTX."""
    return torch.cuda.nvtx.range(name) if torch.cuda.is_initialized() else nullcontext()


_observer: Callable[[str], AbstractContextManager[object]] = _create_nvtx_range


@contextmanager
def record_range(name: str) -> Iterator[None]:
    """Record an NVTX range called `name`. Works as a context manager or a decorator."""
    with _observer(name):
        yield


@contextmanager
def observe_ranges(observer: Callable[[str], AbstractContextManager[object]]) -> Iterator[None]:
    """Inside the block, make `record_range` enter the context manager `observer(name)` instead of an NVTX range."""
    global _observer
    previous_observer, _observer = _observer, observer
    try:
        yield
    finally:
        _observer = previous_observer
