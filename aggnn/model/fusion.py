"""Selection of the fused Triton kernels for inference. Each has an unfused fallback with the same results."""

import os
from functools import cache

import torch

from aggnn.ops.backends.base import BackendUnavailableError
from aggnn.ops.backends.registry import load_backend


def is_fusion_enabled(device: torch.device) -> bool:
    """Return whether the `triton` backend loads on `device` and is its default or is named by `AGGNN_BACKEND`."""
    backend = os.environ.get("AGGNN_BACKEND") or ("triton" if device.type == "cuda" else "")
    return backend == "triton" and not torch.compiler.is_exporting() and _can_load_triton(device)


@cache
def _can_load_triton(device: torch.device) -> bool:
    try:
        load_backend("triton", device)
    except BackendUnavailableError:
        return False
    return True
