"""Selection of the backend that runs the operators on a device."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch

from aggnn.errors import InputError
from aggnn.ops.backends import registry
from aggnn.ops.backends.base import Backend, BackendUnavailableError
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.self_test.isolation import SelfTestError, ensure_self_test_passed

_forced_backends: list[Backend] = []  # global, not thread-local: autograd runs a GPU's backward on another thread


def rank_backends(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Return the backend names for `device`, with the first after the other fused backends if it is slow in `dtype`."""
    names = registry.list_backend_names(device)
    with suppress(BackendUnavailableError):
        if len(names) > 2 and not registry.load_backend(names[0], device).is_preferred(dtype):
            return [*names[1:-1], names[0], names[-1]]
    return names


def select_backend(device: torch.device, dtype: torch.dtype = torch.float32) -> Backend:
    """Return the backend for `device` and `dtype`: the forced one, or else the first that passes its self-test.

    Raises:
        InputError: `AGGNN_BACKEND` names an unknown backend, or one that cannot run.
    """
    if dtype == torch.float64:
        return REFERENCE
    if _forced_backends:
        return _forced_backends[-1]
    return _select_backend(os.environ.get("AGGNN_BACKEND", ""), device, dtype)


@cache
def _select_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    if name:
        if name not in registry.BACKEND_NAMES:
            raise InputError(f"AGGNN_BACKEND must be unset or one of {', '.join(registry.BACKEND_NAMES)}, got {name!r}")
        try:
            return _load_validated_backend(name, device, dtype)
        except BackendUnavailableError as error:
            raise BackendUnavailableError(f"AGGNN_BACKEND={name} cannot run on {device}: {error}") from None
    selected: Backend = REFERENCE
    errors: dict[str, BackendUnavailableError] = {}
    for candidate in rank_backends(device, dtype):
        try:
            selected = _load_validated_backend(candidate, device, dtype)
            break
        except BackendUnavailableError as error:
            errors[candidate] = error
    has_failed_self_test = any(isinstance(error, SelfTestError) for error in errors.values())
    if has_failed_self_test or (errors and selected is REFERENCE and device.type != "cpu"):
        details = "; ".join(f"{candidate}: {error}" for candidate, error in errors.items())
        logging.getLogger("aggnn").warning("%s falls back to the %s backend (%s)", device, selected.name, details)
    return selected


def _load_validated_backend(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """Load the backend `name`, and verify that it supports `dtype` and, on a GPU, that it passes the self-test."""
    if (backend := registry.load_backend(name, device)) is REFERENCE:
        return backend
    if dtype not in (dtypes := backend.get_supported_dtypes(device)):
        raise BackendUnavailableError(f"dtype must be {' or '.join(map(str, dtypes))} on this device, got {dtype}")
    if device.type != "cpu":
        ensure_self_test_passed(backend, device, dtype)
    return backend


@contextmanager
def force_backend(backend: Backend) -> Iterator[None]:
    """Run every operator, forward and backward, on `backend`, without a self-test. For tests and benchmarks."""
    _forced_backends.append(backend)
    try:
        yield
    finally:
        _forced_backends.pop()
