"""The device, precision and batch size that a command runs with, and the message for running out of memory."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from aggnn.errors import InputError
from aggnn.runtime import gpu_support

Precision = Literal["fp32", "fp16", "bf16"]

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# torch has no exception type for host memory. These are the messages of its allocator, of C++ and of oneDNN.
_HOST_OUT_OF_MEMORY_PATTERN = "DefaultCPUAllocator|bad_alloc|could not create a (primitive$|memory)"


@dataclass(frozen=True)
class DeviceConfig:
    """A device, the precision of the computation on it, and the batch size outside training."""

    device: torch.device
    precision: Precision
    batch_size: int | None = None  # the user's choice of `inference_batch_size`
    is_precision_strict: bool = True  # whether frozen networks must also run in `precision`

    @classmethod
    def from_options(
        cls, device: str | torch.device | None = None, precision: Precision | None = None, batch_size: int | None = None
    ) -> "DeviceConfig":
        """Validate the user's options, and choose a default for each one that is None.

        Args:
            device: `cpu`, `cuda` or `cuda:N`. The default is a GPU if one is usable.
            precision: The default is fp32 on a CPU, and on a GPU bf16 if it is supported, or else fp16.
            batch_size: The number of images in a batch outside training.

        Raises:
            InputError: An option is invalid, the GPU is unusable, or the device does not support `precision`.
        """
        if precision not in (None, *_DTYPES):
            raise InputError(f"precision must be one of {', '.join(_DTYPES)}, got {precision!r}")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch must be at least 1, got {batch_size}")
        device_type, _, index_text = str(device or _select_default_device()).partition(":")
        if device_type == "cpu" and not index_text:
            if precision == "fp16":
                raise InputError("precision must be fp32 or bf16 on a CPU, got 'fp16'")
            is_precision_strict = precision is not None or not _has_cpu_bf16()
            return cls(torch.device("cpu"), precision or "fp32", batch_size, is_precision_strict)
        if device_type != "cuda" or not (index_text or "0").isdecimal():
            raise InputError(f"device must be cpu, cuda or cuda:N, got {device!r}")
        index = int(index_text or os.environ.get("LOCAL_RANK", "0"))
        if reason := gpu_support.diagnose_gpu(index):
            raise InputError(f"cuda:{index} cannot be used: {reason}")
        # `torch.cuda.is_bf16_supported` is not used, since it also accepts the emulated bf16 of a 2080 Ti.
        has_bf16 = torch.cuda.get_device_capability(index) >= (8, 0)
        if precision == "bf16" and not has_bf16:
            raise InputError(f"precision must be fp32 or fp16 on the {torch.cuda.get_device_name(index)}, got 'bf16'")
        return cls(torch.device("cuda", index), precision or ("bf16" if has_bf16 else "fp16"), batch_size)

    def limit_batch_size(self, max_batch_size: int) -> "DeviceConfig":
        """Return a copy whose inference batch size is at most `max_batch_size`."""
        return replace(self, batch_size=min(max_batch_size, self.inference_batch_size))

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def get_frozen_dtype(self, allow_bf16: bool) -> torch.dtype:
        """Return the dtype of a frozen network. `allow_bf16` is whether its run permits bf16 on a CPU."""
        return torch.bfloat16 if allow_bf16 and not self.is_precision_strict else self.dtype

    def enable_autocast(self) -> AbstractContextManager[Any]:
        """Return the autocast context for `precision`, which is disabled for fp32."""
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")

    @property
    def inference_batch_size(self) -> int:
        """The backbone's batch size outside training. One image already saturates a CPU, and fits in its caches."""
        return self.batch_size or (1 if self.device.type == "cpu" else 8)

    @property
    def loader_thread_count(self) -> int:
        """The number of threads that decode images ahead of the model."""
        return 1 if self.device.type == "cpu" else min(8, os.cpu_count() or 1)


@contextmanager
def translate_memory_errors(advice: str) -> Iterator[None]:
    """Convert a host or GPU out-of-memory error in the block to an `InputError` whose message ends with `advice`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError)
        if not (on_gpu or isinstance(error, MemoryError) or re.search(_HOST_OUT_OF_MEMORY_PATTERN, str(error))):
            raise
        raise InputError(f"{'the GPU' if on_gpu else 'this computer'} ran out of memory; {advice}") from None


def _has_cpu_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Emulated bf16 is slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _select_default_device() -> str:
    if not torch.cuda.device_count():
        return "cpu"
    reason = gpu_support.diagnose_gpu(0)
    # If CUDA initializes, one of several distributed processes must not fall back to the CPU on its own.
    if reason is None or (int(os.environ.get("WORLD_SIZE", 1)) > 1 and torch.cuda.is_available()):
        return "cuda"
    logging.getLogger("aggnn").warning("running on the CPU, since cuda:0 cannot be used: %s", reason)
    return "cpu"
