"""Tests of the `cuda` backend's load errors and, on a GPU, of its use of torch's current device and stream."""

import pytest
import torch

from aggnn.ops.backends import cuda
from aggnn.ops.backends.base import BackendUnavailableError
from aggnn.ops.backends.dispatch import force_backend
from tests.ops.cases import check_step, make_step_arguments


@pytest.fixture
def library_path(tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "LIBRARY_PATH", tmp_path / "library.so")
    return cuda.LIBRARY_PATH


def test_missing_library_raises(library_path):
    with pytest.raises(
        BackendUnavailableError, match=r"not compiled: install g\+\+, unset AGGNN_SKIP_CUDA, and run `pip install"
    ):
        cuda.load_backend(torch.device("cuda"))


def test_cpu_device_raises(library_path):
    library_path.touch()
    with pytest.raises(BackendUnavailableError, match="requires an NVIDIA GPU"):
        cuda.load_backend(torch.device("cpu"))


def test_unsupported_compute_capability_raises(library_path, monkeypatch):
    library_path.touch()
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    with pytest.raises(BackendUnavailableError, match=r"requires compute capability >= 7\.5, got 6\.1"):
        cuda.load_backend(torch.device("cuda"))


def test_corrupt_library_raises(library_path):
    library_path.write_text("not a library")
    with pytest.raises(BackendUnavailableError, match=r"cannot load its library \(.*library\.so.*\): run `pip install"):
        cuda.CudaBackend(library_path, 0)


@pytest.mark.skipif(not torch.cuda.is_available() or not cuda.LIBRARY_PATH.exists(), reason="requires a GPU and nvcc")
def test_kernels_use_selected_device_and_current_stream():
    device, current = torch.device("cuda", torch.cuda.device_count() - 1), torch.cuda.current_device()
    arguments = make_step_arguments((3, 2), 5, 16, device, torch.float16)
    torch.cuda.synchronize(device)
    with force_backend(cuda.load_backend(device)):
        check_step(arguments)
        assert torch.cuda.current_device() == current
        expected = torch.ops.aggnn.glstm_step(**arguments)
        delayed_h = torch.zeros_like(arguments["h"])
        torch.cuda.synchronize(device)
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.cuda._sleep(10**8)  # a kernel on any other stream would read the zeros
            results = torch.ops.aggnn.glstm_step(**arguments | {"h": delayed_h.copy_(arguments["h"])})
        torch.cuda.synchronize(device)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
