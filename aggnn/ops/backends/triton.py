"""Availability check of the `triton` backend. Triton is imported only if the device can run it."""

import os
from functools import cache
from importlib.util import find_spec
from subprocess import CalledProcessError

import torch

from aggnn.ops.backends.base import Backend, BackendUnavailableError

DEVICES = ("cuda",)


def load_backend(device: torch.device) -> Backend:
    """Return the Triton backend for `device`, or raise `BackendUnavailableError` with the reason."""
    if find_spec("triton") is None:
        raise BackendUnavailableError("Triton is not installed; on Linux, `pip install triton`")
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return _create_backend((9, 0))
    if device.type != "cuda" or torch.version.cuda is None:
        raise BackendUnavailableError("it needs an NVIDIA GPU; TRITON_INTERPRET=1 runs its kernels on a CPU, slowly")
    major, minor = capability = torch.cuda.get_device_capability(device)
    if major < 8:
        raise BackendUnavailableError(
            f"it needs compute capability 8.0, and this GPU has {major}.{minor}: use the cuda backend"
        )
    _start_driver()
    return _create_backend(capability)


def _start_driver() -> None:
    """Make Triton compile its C launcher now, so that a missing compiler does not fail the first step."""
    from triton.runtime import driver

    try:
        _ = driver.active
    except (RuntimeError, OSError, CalledProcessError, AssertionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise BackendUnavailableError(
            f"it could not build its launcher ({cause}): install gcc and Python's headers"
        ) from None


@cache
def _create_backend(capability: tuple[int, int]) -> Backend:
    from aggnn.ops.backends.triton_backend import TritonBackend

    return TritonBackend(capability)
