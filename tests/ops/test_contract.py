"""The contract for every backend that can run in this process. tests/kernels runs it in Triton's interpreter."""

import pytest
import torch

from aggnn.ops.backends.registry import load_available_backends
from tests.ops.cases import PaddedReferenceBackend, Target, assert_within
from tests.ops.contract import BackendContract


def generate_targets():
    yield pytest.param(Target(PaddedReferenceBackend(), torch.device("cpu"), torch.float32), id="padded-cpu-float32")
    for device in map(torch.device, ["cpu", "cuda:0"][: 1 + torch.cuda.is_available()]):
        for backend in load_available_backends(device):
            for dtype in backend.get_supported_dtypes(device):
                label = f"{backend.name}-{device.type}-{str(dtype).removeprefix('torch.')}"
                yield pytest.param(Target(backend, device, dtype), id=label)


class TestContract(BackendContract):
    @pytest.fixture(params=list(generate_targets()))
    def target(self, request):
        return request.param


@pytest.mark.parametrize("target", [x for x in generate_targets() if x.id.startswith("triton") and "32" not in x.id])
class TestTritonVariants:
    def test_out_of_range_pair_index_gives_nan(self, target):
        parts, features = (torch.ones(shape).to(*target[1:]) for shape in ((3, 2, 2, 8), (3, 8)))
        pairs = torch.tensor([[0, 2], [3, 0], [0, -(2**40)]], device=target.device)
        target.backend.compute_pair_features(parts, pairs, features)
        assert features[0].isfinite().all() and features[1:].isnan().all()


@pytest.mark.parametrize("target", [x for x in generate_targets() if x.id.startswith("triton") and "32" in x.id])
def test_3xtf32_matmul_supports_strided_batches_and_accumulation(target, monkeypatch):
    monkeypatch.setattr("aggnn.ops.backends.triton_backend._MIN_MATMUL_OUTPUTS", 0)
    a, b, out = (
        torch.randn(rows, 2, columns).to(target.device).transpose(0, 1)
        for rows, columns in ((70, 140), (70, 75), (140, 75))
    )
    for add in True, False:
        expected = a.mT.double() @ b.double() + add * out
        target.backend.compute_matmul(a.mT, b, out, add)
        assert_within(5e-7, [out], [expected])
