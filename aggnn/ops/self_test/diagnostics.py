"""The report of `aggnn info`: which backends are available on each device, and whether they pass the self-test."""

import os
from dataclasses import dataclass

import torch

from aggnn.ops.backends.base import BackendUnavailableError
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.backends.registry import BACKEND_NAMES, list_backend_names, load_backend
from aggnn.ops.self_test.isolation import check_backend_isolated
from aggnn.ops.self_test.primitives import CheckResult, check_backend
from aggnn.runtime.gpu_support import diagnose_gpu


@dataclass(frozen=True)
class BackendReport:
    """The status of one backend on one device. It has either a `reason` or `results`."""

    name: str
    detail: str
    reason: str | None  # why the backend is unavailable, and how to install it
    results: dict[str, CheckResult]  # by dtype name

    @property
    def failures(self) -> list[str]:
        """One message for each dtype in which the self-test failed."""
        return [f"in {dtype}, {result.failure}" for dtype, result in self.results.items() if result.failure]


@dataclass(frozen=True)
class DeviceReport:
    """The status of all backends on one device."""

    device: str  # such as "cuda:0"
    description: str  # the hardware, or the reason why torch cannot use this GPU
    backends: list[BackendReport]
    default: str | None  # the name of the backend that the operators use on this device


def check_all_backends() -> list[DeviceReport]:
    """Run the self-test of every backend, in each of its dtypes, on the CPU and on every GPU."""
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    return [_check_device(device) for device in devices]


def _check_device(device: torch.device) -> DeviceReport:
    if device.type == "cpu":
        description = f"{torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}"
    elif reason := diagnose_gpu(device.index):
        return DeviceReport(str(device), reason, [], None)
    else:
        gpu = torch.cuda.get_device_properties(device)
        description = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    reports = [_check_named_backend(name, device) for name in BACKEND_NAMES]
    candidates = [forced] if (forced := os.environ.get("AGGNN_BACKEND")) else list_backend_names(device)
    default = next((x.name for x in reports if x.name in candidates and not x.reason and not x.failures), None)
    return DeviceReport(str(device), description, reports, default)


def _check_named_backend(name: str, device: torch.device) -> BackendReport:
    try:
        backend = load_backend(name, device)
    except BackendUnavailableError as error:
        return BackendReport(name, "", str(error), {})
    run_check = check_backend if device.type == "cpu" or backend is REFERENCE else check_backend_isolated
    dtypes = backend.get_supported_dtypes(device)
    results = {str(dtype).removeprefix("torch."): run_check(backend, device, dtype) for dtype in dtypes}
    return BackendReport(name, backend.detail, None, results)
