"""Tests of the `cpu` backend with each instruction set that the CPU supports, and of the native calling convention."""

import ctypes.util
import re
import runpy
import struct
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops.backends import cpu, onednn
from aggnn.ops.backends.base import BackendUnavailableError, CellState
from aggnn.ops.backends.dispatch import force_backend, select_backend
from aggnn.ops.backends.reference import ReferenceBackend
from aggnn.ops.self_test.accuracy import compute_relative_error, run_forward_backward
from tests.cuda import host_build
from tests.ops import contract
from tests.ops.cases import (
    Target,
    check_encoder,
    check_step,
    make_encoder,
    make_module_function,
    make_offsets,
    make_step_arguments,
)

CPU = torch.device("cpu")
SETUP = runpy.run_path(str(host_build.ROOT / "setup.py"))
BUFFER_OVERFLOW_SCRIPT = """
import pathlib, sys, torch
from aggnn.ops.backends.cpu import CpuBackend
x = torch.zeros(1, 3, 2, 64)
CpuBackend(pathlib.Path(sys.argv[1])).mix_classes(x.new(2, 32, 32), x, x.new(368), False)
"""

pytestmark = pytest.mark.skipif(not SETUP["find_compiler"](), reason="requires a C++ compiler")


def load_cpu_backend(name):
    return cpu.CpuBackend(cpu.LIBRARY_DIRECTORY / f"libaggnn_{name}.so")


@pytest.fixture(params=cpu.get_instruction_sets(), scope="module")
def backend(request):
    return load_cpu_backend(request.param)


class TestOtherInstructionSets(contract.BackendContract):
    """tests/ops covers the fastest instruction set."""

    @pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
    def dtype(self, request):
        return request.param

    @pytest.fixture(params=cpu.get_instruction_sets()[1:])
    def target(self, request, dtype):
        return Target(load_cpu_backend(request.param), CPU, dtype)


def test_cpu_backend_is_default_for_fp32_and_bf16():
    names = [select_backend(CPU, dtype).name for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)]
    assert names == ["cpu", "cpu", "reference", "reference"]
    assert select_backend(CPU).detail.startswith(cpu.get_instruction_sets()[0])


@pytest.mark.parametrize("capability, expected", [("AVX512", "avx512"), ("AVX2", "avx2"), ("SVE256", "baseline")])
def test_instruction_set_follows_torch_cpu_capability(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert cpu.get_instruction_sets()[0] == expected


def test_random_shapes_meet_accuracy_bound(backend):
    @given(st.lists(st.integers(0, 13), max_size=4).filter(any), st.integers(2, 100), st.integers(8, 140))
    def check_shape(sizes, class_count, hidden_size):
        check_step(make_step_arguments(sizes, class_count, hidden_size))

    with force_backend(backend):
        check_shape()
        check_encoder(make_encoder(151, 128, rank=16), (5,))


def test_activations_are_within_two_ulp_over_full_range(backend):
    x = torch.cat([torch.logspace(-30, 1.9, 20000), torch.linspace(0, 12, 20000), torch.tensor([1e3, torch.inf])])
    x, results = torch.cat([x, -x]), []
    # With the other gates saturated, c_next equals sigmoid(f) in the first case and tanh(g) in the second.
    for gates in (-1e3, x, 0, 0), (1e3, -1e3, x, 0):
        c_next = torch.empty(1, 1, len(x))
        flat = torch.cat([gate + torch.zeros_like(x) for gate in gates])
        backend.compute_lstm_cell(
            flat[None, None], torch.zeros_like(flat), torch.ones_like(c_next), None, CellState(None, c_next)
        )
        results.append(c_next.flatten().double())
    eps = torch.finfo(torch.float32).eps
    torch.testing.assert_close(results[0], x.double().sigmoid(), rtol=2 * eps, atol=1e-15)
    torch.testing.assert_close(results[1], x.double().tanh(), rtol=2 * eps, atol=0)
    assert results[0][-1] == 0 and results[1][-1] == -1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_pooling_propagates_nan_from_either_side(backend, dtype):
    columns, features = torch.ones(1, 2, 3, 3, dtype=dtype), torch.empty(1, 3, dtype=dtype)
    columns[0, 0, 0, 0] = columns[0, 1, 1, 1] = torch.nan
    backend.convolve_pairs(columns, columns.new_ones(1, 2, 3), torch.zeros(1, 2, dtype=torch.int64), features)
    assert features.isnan().tolist() == [[True, True, False]]


@pytest.fixture
def set_thread_count():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


def test_results_do_not_depend_on_thread_count(backend, set_thread_count, monkeypatch):
    launch_kernel, results = backend.launch_kernel, []

    def launch_multithreaded(*arguments):
        set_thread_count(thread_count)
        launch_kernel(*arguments)
        set_thread_count(1)  # torch's matmuls stay single-threaded

    monkeypatch.setattr(backend, "launch_kernel", launch_multithreaded)
    torch.manual_seed(0)
    h0, offsets, pairs = torch.randn(30, 136), make_offsets([9, 1, 20]), torch.randint(30, (70, 2))
    calls = [(make_encoder(50, 136, rank=rank), offsets, 20) for rank in (None, 16)] + [(RelationCNN(136, 9), pairs)]
    for thread_count in 1, 2, 5:  # noqa: B007
        with force_backend(backend):
            results.append([run_forward_backward(make_module_function(*x)[1], [h0, *x[0].parameters()]) for x in calls])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="counts threads in /proc")
def test_kernels_share_torch_openmp_runtime():
    script = """
import os, torch, aggnn
torch.set_num_threads(3)
encoder = aggnn.GraphEncoder(torch.rand(5, 5), 8)
torch.ones(10**6).exp()
initial_count = len(os.listdir("/proc/self/task"))
encoder(torch.ones(9, 8), torch.tensor([0, 9]).int(), 9)
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "gomp" in line}
print(len(os.listdir("/proc/self/task")) - initial_count, len(runtimes))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "1"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires torch with oneDNN")
class TestAmdMatmulRouting:
    @pytest.fixture(autouse=True)
    def force_amd_routing(self, backend, monkeypatch):
        monkeypatch.setattr(backend, "uses_onednn", True)
        monkeypatch.setattr(onednn, "_MIN_MULTIPLY_ADDS", 0)

    @pytest.mark.parametrize("add", [False, True])
    @pytest.mark.parametrize("m, k, n", [(40, 17, 9), (9, 1, 40), (260, 270, 300)])
    def test_matmul_supports_all_stride_layouts(self, backend, m, k, n, add, monkeypatch):
        monkeypatch.setattr(onednn, "_MAX_RESULT_ELEMENTS", 20_000)
        monkeypatch.setattr(ReferenceBackend, "compute_matmul", None)

        def make_layouts(height, width):
            row_major, column_major = torch.randn(height, 2, width).transpose(0, 1), torch.randn(width, 2, height)
            return row_major, row_major.contiguous(), column_major.permute(1, 2, 0)

        for a, b, out in product(make_layouts(m, k), make_layouts(k, n), make_layouts(m, n)):
            expected = a.double() @ b.double() + add * out
            backend.compute_matmul(a, b, out, add)
            assert compute_relative_error(out, expected) < 4e-7

    @pytest.mark.parametrize("rank", [None, 16])
    def test_encoder_meets_accuracy_bound(self, backend, rank):
        with force_backend(backend):
            check_encoder(make_encoder(40, 272, rank=rank), (3,))


@pytest.fixture
def class_mix_fields():
    mixes, x, out = torch.ones(3, 2)
    sizes = {"node_count": 1, "class_count": 1, "padded_count": 1, "hidden_size": 1}
    return dict(sizes, mixes=3 * mixes, x=2 * x, out=out, transposed=False)


def test_fields_are_matched_by_name_in_any_order(backend, class_mix_fields):
    backend.launch_kernel("class_mix_fwd", torch.zeros(1), dict(reversed(class_mix_fields.items())))
    assert class_mix_fields["out"].tolist() == [6, 6]


@pytest.mark.parametrize("removed, added", [(["out"], []), ([], ["rank"]), (["hidden_size"], ["width"])], ids=str)
def test_missing_or_unknown_field_raises(backend, class_mix_fields, removed, added):
    fields = {name: x for name, x in class_mix_fields.items() if name not in removed} | dict.fromkeys(added, 1)
    with pytest.raises(TypeError, match=re.escape(f"differ in fields {removed + added}")):
        backend.launch_kernel("class_mix_fwd", torch.zeros(1), fields)


def test_struct_size_mismatch_raises(backend, class_mix_fields, monkeypatch):
    kernel = backend.get_kernel("class_mix_fwd")
    monkeypatch.setattr(kernel, "struct", struct.Struct(f"{kernel.struct.format}4x"))
    with pytest.raises(RuntimeError, match="failed to run kernel class_mix_fwd: Invalid argument"):
        backend.launch_kernel("class_mix_fwd", torch.zeros(1), class_mix_fields)


def test_library_with_another_calling_convention_is_rejected():
    with pytest.raises(BackendUnavailableError, match=r"aggnn_LaunchOptions_fields.*: run `pip install"):
        cpu.CpuBackend(Path(ctypes.util.find_library("m")))


def test_failed_workspace_allocation_raises_memory_error(backend, class_mix_fields):
    with pytest.raises(MemoryError):
        backend.launch_kernel("class_mix_fwd", torch.zeros(1), dict(class_mix_fields, class_count=2**45))


@pytest.mark.skipif(not host_build.can_sanitize(), reason="requires Linux and g++ with AddressSanitizer")
def test_contract_passes_under_address_sanitizer(tmp_path):
    library, flags = tmp_path / "sanitized.so", SETUP["INSTRUCTION_SETS"][cpu.get_instruction_sets()[0]]
    options = *SETUP["CPU_OPTIONS"], *flags, "-Og", "-fsanitize=address,bounds", "-fno-sanitize-recover=all"
    subprocess.run(["g++", *options, host_build.ROOT / "csrc/cpu/library.cpp", "-o", library], check=True)
    selection = "float32 or primitive or ragged or several or relation"  # bf16 differs only in its loads and stores
    result = host_build.run_sanitized_pytest(library, "tests/cpu/sanitized.py", "-k", selection)
    assert result.returncode == 0, result.stdout + result.stderr

    result = host_build.run_sanitized_python(library, "-c", BUFFER_OVERFLOW_SCRIPT, library)
    assert "heap-buffer-overflow" in result.stderr
