"""The description of the device, precision and backend that a command logs at startup."""

from aggnn.ops.backends.dispatch import select_backend
from aggnn.ops.backends.reference import REFERENCE
from aggnn.runtime.device_config import DeviceConfig


def describe_execution(device_config: DeviceConfig) -> str:
    """Return text such as "on cuda:0 in bf16, with the triton backend's fused kernels"."""
    backend = select_backend(device_config.device, device_config.dtype)
    kernels = f"the {backend.name} backend's fused kernels" + f" ({backend.detail})" * bool(backend.detail)
    if backend is REFERENCE:
        kernels = "the reference backend, which has no fused kernels (`aggnn info` says what is missing)"
    return f"on {device_config.device} in {device_config.precision}, with {kernels}"
