"""The list of backends, and their loading. Backend selection and the self-test both depend on it."""

from contextlib import suppress
from importlib import import_module

import torch

from aggnn.ops.backends.base import Backend, BackendUnavailableError

BACKEND_NAMES = ("triton", "cuda", "cpu", "reference")  # modules of this package, in order of preference


def load_backend(name: str, device: torch.device) -> Backend:
    """Return the backend `name` for `device`, without a self-test.

    Raises:
        BackendUnavailableError: The backend cannot run on `device`. The message gives the reason.
    """
    backend: Backend = import_module(f"{__package__}.{name}").load_backend(device)
    return backend


def list_backend_names(device: torch.device) -> list[str]:
    """Return the names of the backends whose `DEVICES` include the type of `device`, in order of preference."""
    return [name for name in BACKEND_NAMES if device.type in import_module(f"{__package__}.{name}").DEVICES]


def load_available_backends(device: torch.device) -> list[Backend]:
    """Return every backend that loads for `device`, in order of preference, without a self-test."""
    backends = []
    for name in BACKEND_NAMES:
        with suppress(BackendUnavailableError):
            backends.append(load_backend(name, device))
    return backends
