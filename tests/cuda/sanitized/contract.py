"""The backend contract on the emulated CUDA kernels."""

import pytest
import torch

from tests.ops import contract
from tests.ops.cases import Target


class TestEmulated(contract.BackendContract):
    @pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
    def target(self, request, make_backend):
        return Target(make_backend(), torch.device("cpu"), request.param)
