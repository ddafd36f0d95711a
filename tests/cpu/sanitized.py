"""The backend contract on a CPU library compiled with AddressSanitizer. test_kernels.py runs it in a subprocess."""

import os
from pathlib import Path

import pytest
import torch

from aggnn.ops.backends.cpu import CpuBackend
from tests.cuda.host_build import LIBRARY_VARIABLE
from tests.ops import contract
from tests.ops.cases import Target


class TestSanitized(contract.BackendContract):
    @pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
    def target(self, request):
        backend = CpuBackend(Path(os.environ[LIBRARY_VARIABLE]))
        backend.uses_onednn = torch.backends.mkldnn.is_available()  # enables strided_matmul.h on any CPU
        return Target(backend, torch.device("cpu"), request.param)
