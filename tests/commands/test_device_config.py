"""The messages for GPUs that PyTorch detects but cannot use, and for running out of memory."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from aggnn.runtime.device_config import DeviceConfig, translate_memory_errors


def simulate_old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
    return False


@pytest.fixture(params=["driver is too old", "has compute capability 6.1, and this PyTorch needs at least 7.5"])
def unusable_gpu_reason(request, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    if "driver" in request.param:
        monkeypatch.setattr(torch.cuda, "is_available", simulate_old_driver)
    else:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_75", "sm_90a", "compute_120"])
    return request.param


@pytest.mark.filterwarnings("error")
def test_unusable_gpu_is_reported_in_one_line(unusable_gpu_reason, aggnn_command, tmp_path, caplog):
    result = aggnn_command("demo", "--out", tmp_path / "demo", "--device", "cuda")
    assert unusable_gpu_reason in result.get_error_line() and result.err.count("\n") == 1
    result = aggnn_command("info")
    assert result.status == 0 and unusable_gpu_reason in result.out.splitlines()[-1]
    caplog.clear()
    assert DeviceConfig.from_options().device.type == "cpu"
    assert [unusable_gpu_reason in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_host_out_of_memory_is_one_line(allocate, aggnn_command, stored_run, shapes_directory, monkeypatch):
    monkeypatch.setattr("aggnn.data.readers.coco.read_dataset", lambda *_: allocate(2**55))
    assert "this computer ran out of memory; close" in aggnn_command("inspect", shapes_directory).get_error_line()
    result = aggnn_command("eval", stored_run, "--data", shapes_directory)
    assert "ran out of memory; lower --batch" in result.get_error_line()


def test_other_runtime_errors_are_not_translated():
    with pytest.raises(RuntimeError, match="shape"), translate_memory_errors("lower it"):
        torch.ones(3).view(2)


def test_record_range_works_without_nvtx_and_cuda():
    script = """
import sys, torch
sys.modules["nvtx"] = torch.cuda.nvtx._nvtx = None
from aggnn.runtime.profiling import record_range
print(record_range("sum")(sum)([1, 2]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"
