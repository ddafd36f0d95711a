"""Backend selection, and the self-test that a GPU backend must pass before its first use."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from aggnn.errors import InputError
from aggnn.ops.backends import cpu, dispatch
from aggnn.ops.backends.base import Backend, BackendUnavailableError
from aggnn.ops.backends.reference import REFERENCE, ReferenceBackend
from aggnn.ops.backends.registry import load_backend
from aggnn.ops.self_test import diagnostics, isolation
from aggnn.ops.self_test.primitives import CheckResult, check_backend, list_primitive_calls
from tests.ops.cases import make_step_arguments

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PRIMITIVES = sorted({name for name, *_ in list_primitive_calls(CPU, torch.float32, torch.float32)})

select_uncached = dispatch._select_backend.__wrapped__


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("AGGNN_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    "name, message",
    [("triton", "=triton cannot run on cpu"), ("cuda", "=cuda cannot run"), ("x", " must be unset or .*, got 'x'")],
)
def test_unavailable_forced_backend_raises(name, message, monkeypatch):
    monkeypatch.setenv("AGGNN_BACKEND", name)
    with pytest.raises(InputError, match=f"AGGNN_BACKEND{message}"):
        torch.ops.aggnn.glstm_step(**make_step_arguments((2,), 3, 4))


def test_info_fails_if_forced_backend_runs_on_no_device(aggnn_command, monkeypatch):
    monkeypatch.setenv("AGGNN_BACKEND", "x")
    assert "AGGNN_BACKEND names no backend" in aggnn_command("info").get_error_line()


def test_missing_cpu_library_selects_reference_and_info_reports_reason(tmp_path, monkeypatch, aggnn_command):
    monkeypatch.setattr(cpu, "LIBRARY_DIRECTORY", tmp_path)
    assert select_uncached("", CPU, torch.float32) is REFERENCE
    result = aggnn_command("info")
    assert result.status == 0 and "reference (default) ok" in result.out and "install a C++ compiler" in result.out


@pytest.fixture
def mock_gpu(monkeypatch):
    """A function that mocks a GPU, on which the backends in `failing` fail their self-test.

    It returns a list that receives the name of each backend whose self-test runs.
    """
    driver, tested_names = pytest.importorskip("triton").runtime.driver, []

    def configure_gpu(capability=(9, 0), is_cuda_built=True, driver_error=None, failing=(), name="A"):
        def start_driver(_):
            if driver_error:
                raise driver_error

        def load_cuda(device):
            if not is_cuda_built:
                raise BackendUnavailableError("not built")
            return type("CudaBackend", (ReferenceBackend,), {"name": "cuda"})()

        def run_subprocess(backend, device, dtype):
            tested_names.append(backend.name)
            return CheckResult(0, "cell mismatch" if backend.name in failing else None)

        monkeypatch.setattr(type(driver), "active", property(start_driver))
        monkeypatch.setattr("aggnn.ops.backends.cuda.load_backend", load_cuda)
        monkeypatch.setattr(isolation, "_run_subprocess", run_subprocess)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
        return tested_names

    return configure_gpu


@pytest.mark.parametrize(
    "settings, expected, warning",
    [
        ({"capability": (7, 5)}, "cuda", ""),
        ({"capability": (7, 5), "is_cuda_built": False}, "reference", "not built"),
        ({"capability": (8, 0)}, "triton", ""),
        ({"is_cuda_built": False}, "triton", ""),
        ({"driver_error": subprocess.CalledProcessError(1, "gcc")}, "cuda", ""),
        ({"is_cuda_built": False, "driver_error": RuntimeError("No C compiler")}, "reference", "install gcc"),
        ({"failing": ["triton"]}, "cuda", "triton: the self-test failed in torch.float16: cell mismatch"),
        ({"failing": ["triton", "cuda"]}, "reference", "cuda: the self-test failed"),
    ],
)
def test_default_backend_depends_on_gpu(settings, expected, warning, mock_gpu, caplog):
    mock_gpu(**settings)
    assert select_uncached("", GPU, torch.float16).name == expected
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == bool(warning) and warning in "".join(warnings)


def test_float64_and_other_devices_select_reference_without_warning(mock_gpu, caplog):
    tested_names = mock_gpu((7, 5))
    assert dispatch.select_backend(GPU, torch.float64) is REFERENCE
    assert select_uncached("", torch.device("mps"), torch.float32) is REFERENCE
    assert not caplog.text and not tested_names


def test_forced_backend_must_pass_self_test(mock_gpu):
    mock_gpu(failing=["triton"])
    with pytest.raises(InputError, match=r"AGGNN_BACKEND=triton cannot run on cuda:0: .*cell mismatch"):
        select_uncached("triton", GPU, torch.float16)


def test_pass_is_cached_per_gpu_dtype_and_version_and_failure_is_not(mock_gpu, monkeypatch):
    def is_self_test_run(dtype=torch.float16, **settings):
        tested_names = mock_gpu(**settings)
        tested_names.clear()
        select_uncached("", GPU, dtype)
        return "triton" in tested_names

    assert [is_self_test_run(failing=["triton"]), is_self_test_run(), is_self_test_run()] == [True, True, False]
    assert is_self_test_run(name="B") and is_self_test_run(torch.bfloat16) and not is_self_test_run()
    monkeypatch.setattr(torch, "__version__", "9")
    assert is_self_test_run()
    monkeypatch.setattr(sys.modules["triton"], "__version__", "9")
    assert is_self_test_run()
    hashed_directories = set()
    monkeypatch.setattr(Path, "read_bytes", lambda path: hashed_directories.add(path.parent.name) or b"other code")
    assert is_self_test_run() and hashed_directories >= {"backends", "kernels", "self_test"}
    monkeypatch.setenv("AGGNN_CACHE", "/dev/null/unwritable")
    assert is_self_test_run() and is_self_test_run()


@pytest.mark.parametrize(
    "preamble, failure",
    [
        ("", None),
        ("import os, aggnn.ops.backends.reference as r; r.REFERENCE.mix_nodes = lambda *_: os._exit(9)", "status 9"),
        (f"raise SystemExit({isolation._NO_DEVICE_EXIT_CODE})", None),
    ],
    ids=["pass", "crash", "exclusive GPU"],
)
def test_self_test_subprocess_isolates_crashes(preamble, failure, monkeypatch):
    monkeypatch.setattr(isolation, "_SUBPROCESS_SCRIPT", f"{preamble}\n{isolation._SUBPROCESS_SCRIPT}")
    result = isolation.check_backend_isolated(REFERENCE, CPU, torch.float32)
    assert failure in result.failure if failure else result.failure is None and 0 < result.error < 1e-6


def test_self_test_covers_every_primitive():
    methods = {name for name, _ in inspect.getmembers(Backend, inspect.isfunction)}
    planning = {"get_supported_dtypes", "is_preferred", "split_rows", "split_pairs", "allocate_logit_gradient"}
    assert methods - set(PRIMITIVES) == planning | {"project_gradient"}  # a part of compute_pair_scorer_backward


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"capability": (9, 0)}, "triton"),
        ({"capability": (8, 6)}, "cuda"),
        ({"capability": (8, 6), "is_cuda_built": False}, "triton"),
    ],
)
def test_fp32_prefers_triton_only_where_3xtf32_is_fast(settings, expected, mock_gpu):
    mock_gpu(**settings)
    assert select_uncached("", GPU, torch.float32).name == expected


def make_corrupted_backend(primitive, corrupt):
    """Return a reference backend that applies `corrupt` to the last floating-point output of `primitive`."""

    def run_corrupted(*arguments, **keywords):
        getattr(REFERENCE, primitive)(*arguments, **keywords)
        corrupt([x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor) and x.is_floating_point()][-1])

    return type("CorruptedBackend", (ReferenceBackend,), {primitive: staticmethod(run_corrupted)})()


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_self_test_detects_three_percent_error_in_bf16(primitive):
    backend = make_corrupted_backend(primitive, lambda x: x.mul_(1.03))
    assert check_backend(backend, CPU, torch.bfloat16).failure.startswith(f"{primitive} has error")


def test_nan_and_exception_fail_self_test_and_info_reports_them(monkeypatch, aggnn_command):
    writes_nan = make_corrupted_backend("compute_lstm_cell", lambda x: x[0, 0].fill_(torch.nan))
    assert "has error nan" in check_backend(writes_nan, CPU, torch.float32).failure
    raises = make_corrupted_backend("compute_pair_features", lambda x: x[10**6])
    monkeypatch.setattr(raises, "get_supported_dtypes", lambda _: [torch.float32])
    monkeypatch.setattr(diagnostics, "load_backend", lambda name, x: raises if name == "cpu" else load_backend(name, x))
    result = aggnn_command("info")
    assert "WRONG: in float32, compute_pair_features raised IndexError" in result.out
    assert "reference (default)" in result.out and "failed its self-test" in result.get_error_line()
