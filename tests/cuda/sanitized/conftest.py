"""These tests require AddressSanitizer in the process, so pytest collects them only through ../test_emulated.py."""

import ctypes
import os
from pathlib import Path

import pytest

from aggnn.ops.backends.cuda import CudaBackend
from tests.cuda.host_build import LIBRARY_VARIABLE, ThreadOrder


@pytest.fixture
def make_backend():
    """Return a factory of emulated `cuda` backends for CPU tensors. Its options are global until its next call."""
    path = Path(os.environ[LIBRARY_VARIABLE])

    def create_backend(order=ThreadOrder.SHUFFLED, architecture=80, removed_barrier="", last_block_count=0):
        ctypes.CDLL(path).configure_emulation(order, architecture, removed_barrier.encode(), last_block_count)
        return CudaBackend(path, 0)

    return create_backend
