"""Kernel launches that skip Triton's argument binding and cache lookup once a specialization is compiled."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from triton import knobs

from aggnn.kernels.launch_configs import SPLIT_PRECISION, LaunchConfig, get_launch_configs
from aggnn.ops.backends.base import BackendUnavailableError, allows_tf32

# Triton 3.10 stops contracting a * b + c by default, which costs instructions and a rounding.
COMPILE_OPTIONS = {"enable_fp_fusion": True}

_compiled_kernels: dict[Hashable, tuple[Any, list[Any]]] = {}


def ceil_div(size: int, block: int) -> int:
    """Return the number of blocks that cover `size`. `triton.cdiv` goes through the JIT wrapper on the host."""
    return -(-size // block)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **config: Any) -> None:
    """Launch `kernel` on the current stream. `config` holds its remaining constexpr arguments and compile options."""
    constexpr_indices = getattr(kernel, "constexprs", None)
    if constexpr_indices is None:  # Triton's interpreter
        kernel.run(*arguments, grid=grid, warmup=False, **config)
        return
    # Triton specializes on a pointer's dtype and alignment, and on an integer's width, divisibility and equality to 1.
    values = [x.data_ptr() if isinstance(x, Tensor) else x for x in arguments]
    specialization = [
        x
        if x is None or index in constexpr_indices
        else (x.dtype, value % 16 == 0)
        if x is not value
        else (value == 1, value % 16 == 0, value >> 31 == 0)
        for index, (x, value) in enumerate(zip(arguments, values, strict=True))
    ]
    device_index = torch._C._cuda_getDevice()
    key = kernel.fn, device_index, *config.items(), *specialization
    if cached := _compiled_kernels.get(key):
        stream = torch._C._cuda_getCurrentRawStream(device_index)
        cached[0][(*grid, 1, 1)[:3]](*values, *cached[1], stream=stream)
    else:
        compiled = kernel.run(*arguments, grid=grid, warmup=False, **config, **COMPILE_OPTIONS)
        _compiled_kernels[key] = compiled, [config[name] for name in kernel.arg_names[len(arguments) :]]


class KernelLauncher:
    """Launches kernels with the configurations of one compute capability."""

    launch = staticmethod(launch_kernel)

    def __init__(self, capability: tuple[int, int]) -> None:
        self.capability, self.configs = capability, get_launch_configs(capability)
        self.interpreted = bool(knobs.runtime.interpret)

    def get_config(self, kernel: Any, x: Tensor, variant: str = "") -> LaunchConfig:
        """Return the launch configuration of `kernel` for the dtype of `x`."""
        if self.interpreted and x.dtype == torch.bfloat16:
            raise BackendUnavailableError("Triton's interpreter has no correct bf16 matmul: use fp32 or fp16")
        return self.configs[x.element_size()][kernel.__name__.removesuffix("_kernel") + variant]

    def get_precision(self, x: Tensor) -> str:
        """Return the `input_precision` of `tl.dot`, which affects fp32 only."""
        if self.interpreted or x.dtype != torch.float32:
            return "ieee"
        return "tf32" if allows_tf32(x.dtype) else SPLIT_PRECISION

    def uses_fast_math(self, x: Tensor) -> bool:
        """Return the kernels' FAST argument for the dtype of `x`."""
        return x.element_size() == 2 and not self.interpreted

    def launch_configured(self, kernel: Any, x: Tensor, grid: tuple[int, ...], *arguments: Any) -> None:
        """Launch `kernel` with its configuration for the dtype of `x`."""
        self.launch(kernel, grid, *arguments, **self.get_config(kernel, x))
