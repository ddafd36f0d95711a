"""The self-test that a GPU backend must pass before its first use, once for each GPU model, dtype and version.

It runs in a subprocess: after a kernel fault, CUDA rejects all further work, including that of the fallback backend.
"""

import hashlib
import json
import logging
import os
import pkgutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from aggnn.errors import InputError
from aggnn.ops.backends.base import Backend, BackendUnavailableError
from aggnn.ops.backends.registry import load_backend
from aggnn.ops.self_test.primitives import CheckResult, check_backend, uses_tf32
from aggnn.runtime.user_cache import get_cache_directory

_TIMEOUT_SECONDS = 600
_NO_DEVICE_EXIT_CODE = 75  # of a subprocess that could not open the device
_SUBPROCESS_SCRIPT = f"from {__name__} import _run_check_from_argv; _run_check_from_argv()"
_HASHED_FILES = "ops/backends/*.*", "ops/self_test/*.py", "kernels/**/*.py"  # relative to the package's root


class SelfTestError(BackendUnavailableError):
    """A backend that supports a device has failed its self-test on it."""


def ensure_self_test_passed(backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    """Run the self-test of `backend`, unless a pass is cached. A failure is not cached, since it may be transient.

    Raises:
        SelfTestError: `backend` failed on `device` in `dtype`.
    """
    with suppress(InputError):
        if _get_marker_path(backend, device, dtype).exists():
            return
    logging.getLogger("aggnn").info("testing the %s backend on %s before its first use", backend.name, device)
    if failure := check_backend_isolated(backend, device, dtype).failure:
        raise SelfTestError(f"the self-test failed in {dtype}: {failure}")


def check_backend_isolated(backend: Backend, device: torch.device, dtype: torch.dtype) -> CheckResult:
    """Run `check_backend` in a subprocess, and create or delete the marker file that caches a pass."""
    result = _run_subprocess(backend, device, dtype)
    with suppress(InputError, OSError):  # without a writable cache, every process repeats the self-test
        marker_path = _get_marker_path(backend, device, dtype)
        marker_path.unlink(missing_ok=True) if result.failure else marker_path.touch()
    return result


def _run_subprocess(backend: Backend, device: torch.device, dtype: torch.dtype) -> CheckResult:
    arguments = backend.name, str(device), str(dtype), "tf32" if uses_tf32(device, dtype) else "ieee"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-c", _SUBPROCESS_SCRIPT, *arguments]
    try:
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return CheckResult(torch.nan, f"the subprocess timed out after {_TIMEOUT_SECONDS} s")
    if process.returncode == _NO_DEVICE_EXIT_CODE:  # clusters often allow only one process on each GPU
        return check_backend(backend, device, dtype)
    if process.returncode:
        last_line = "".join(process.stderr.strip().splitlines()[-1:])[:200]
        return CheckResult(torch.nan, f"the subprocess exited with status {process.returncode} {last_line}".strip())
    return CheckResult(*json.loads(process.stdout.splitlines()[-1]))


def _run_check_from_argv() -> None:
    """Run the self-test that `sys.argv` describes, and print its result as JSON. The subprocess starts here."""
    name, device_name, dtype_name, torch.backends.cuda.matmul.fp32_precision = sys.argv[1:]
    device = torch.device(device_name)
    try:
        if torch.zeros(1, device=device).is_cuda:
            torch.cuda.set_device(device)
    except RuntimeError:
        sys.exit(_NO_DEVICE_EXIT_CODE)
    print(json.dumps(check_backend(load_backend(name, device), device, pkgutil.resolve_name(dtype_name))))


def _get_marker_path(backend: Backend, device: torch.device, dtype: torch.dtype) -> Path:
    """Return the path of an empty marker file, named by a hash of the GPU model and all code that runs on it."""
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    versions = torch.__version__, getattr(sys.modules.get(backend.name), "__version__", None)  # Triton's, for `triton`
    digest = hashlib.sha256(ascii((device_name, dtype, uses_tf32(device, dtype), versions)).encode())
    for path in sorted(path for pattern in _HASHED_FILES for path in Path(__file__).parents[2].glob(pattern)):
        digest.update(path.read_bytes())
    return get_cache_directory() / f"{backend.name}-{digest.hexdigest()[:32]}.passed"
