"""Run the tests of sanitized/ on a host build of csrc/cuda/, and check that the emulation detects GPU faults."""

import os
import subprocess

import pytest

from tests.cuda import host_build

pytestmark = pytest.mark.skipif(not host_build.can_sanitize(), reason="requires Linux and g++ with AddressSanitizer")

FAULT_MESSAGES = {
    "shared": "AddressSanitizer: use-after-poison",
    "vector": "requires 16 byte alignment",
    "pointer": "not aligned to 32 bytes",
    "stride": "leading dimension",
    "lanes": "disagree on a WMMA call",
    "barrier": "divergent barrier",
    "size": "invalid argument",
}

BUFFER_OVERFLOW_SCRIPT = """
import sys, torch
from aggnn.ops.backends.cuda import CudaBackend
x = torch.zeros(1, 3, 2, 8)
CudaBackend(sys.argv[1], 0).mix_classes(torch.zeros(2, 32, 32), x, torch.zeros(x.numel() - 4), False)
"""


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return host_build.build_runtime(tmp_path_factory.mktemp("emulation"))


@pytest.fixture(scope="module")
def library(runtime):
    source = host_build.ROOT / "csrc/cuda/library.cu"
    return host_build.build_emulated(source, runtime, runtime.with_name("emulated.so"), "-shared")


@pytest.fixture(scope="module")
def run_fault(runtime):
    program = host_build.build_emulated(host_build.ROOT / "tests/cuda/faults.cu", runtime, runtime.with_name("faults"))
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
    return lambda name: subprocess.run([program, name], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["contract", "kernels", "training"])
def test_sanitized_suite_passes(library, name):
    result = host_build.run_sanitized_pytest(library, f"tests/cuda/sanitized/{name}.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_out_of_bounds_write_is_detected(library):
    report = host_build.run_sanitized_python(library, "-c", BUFFER_OVERFLOW_SCRIPT, library).stderr
    assert "heap-buffer-overflow" in report and "WRITE of size 16" in report, report


@pytest.mark.parametrize("name", FAULT_MESSAGES)
def test_injected_fault_is_detected(run_fault, name):
    result = run_fault(name)
    assert result.returncode != 0 and FAULT_MESSAGES[name] in result.stderr


def test_kernel_without_fault_succeeds(run_fault):
    assert run_fault("none").returncode == 0
