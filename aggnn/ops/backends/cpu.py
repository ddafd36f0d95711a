"""The `cpu` backend: the kernels of csrc/cpu/, with torch for most large matmuls."""

import ctypes
import errno
import os
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from aggnn.ops.backends import onednn
from aggnn.ops.backends.base import Backend, BackendUnavailableError
from aggnn.ops.backends.native import DTYPE_CODES, REBUILD_HINT, Fields, NativeBackend, get_node_mix_fields

DEVICES = ("cpu",)
LIBRARY_DIRECTORY = Path(__file__).parent

_MIN_HUGE_PAGE_BYTES = 2**22
_MAX_NARROW_SIZE = 256  # if a matmul has a dimension this small, copying oneDNN's result takes much of its time


def get_instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU supports, fastest first, capped by ATEN_CPU_CAPABILITY as in torch."""
    names, capability = ["avx512", "avx2", "baseline"], torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(capability) if capability in names else -1 :]


def load_backend(device: torch.device) -> Backend:
    """Return the backend for the fastest compiled instruction set, or raise `BackendUnavailableError`."""
    if device.type != "cpu":
        raise BackendUnavailableError(f"it requires a cpu device, got {device}")
    for name in get_instruction_sets():
        if (path := LIBRARY_DIRECTORY / f"libaggnn_{name}.so").exists():
            return _create_backend(path)
    raise BackendUnavailableError(f"it was not compiled: install a C++ compiler with OpenMP and {REBUILD_HINT}")


@cache
def _create_backend(path: Path) -> Backend:
    return CpuBackend(path)


def _prefers_strided_matmul(a: Tensor, b: Tensor, out: Tensor) -> bool:
    """Return whether csrc/cpu/strided_matmul.h supports out = a @ b, and is faster than oneDNN at it."""
    if a.dtype != torch.float32 or 1 not in a.stride()[-2:] or out.stride(-1) != 1:
        return False
    is_strided = not (a.is_contiguous() or a.mT.is_contiguous())
    if b.stride(-1) != 1:  # the kernel needs a transposed copy of b
        return is_strided and b.numel() <= a.numel()
    return is_strided or min(*out.shape[-2:], a.shape[-1]) <= _MAX_NARROW_SIZE


class CpuBackend(NativeBackend):
    """The backend for the library at `path`, which is compiled for one instruction set."""

    name = "cpu"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.library.aggnn_advise_huge_pages.argtypes = ctypes.c_size_t, ctypes.c_size_t
        # Selected by the CPU's vendor, because autotuning could select differently when a run is resumed.
        self.uses_onednn = bool(self.library.aggnn_is_amd()) and onednn.is_faster_than_mkl_on_amd()
        self.detail = path.stem.removeprefix("libaggnn_") + ", large dense fp32 matmuls by oneDNN" * self.uses_onednn

    def get_supported_dtypes(self, device: torch.device) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16]

    def split_rows(self, row_count: int, row_elements: int, device: torch.device) -> list[slice]:
        """Return larger chunks than the reference: huge pages make allocation cheap, and each chunk repacks weights."""
        return super().split_rows(row_count, max(1, row_elements // 3), device)

    def cast_weight(self, weight: Tensor) -> Tensor:
        return weight.float()

    def launch_kernel(self, name: str, x: Tensor, fields: Fields) -> None:
        kernel = self.get_kernel(name)
        self._advise_huge_pages(*map(fields.get, kernel.pointer_names))
        fields.update(dtype=DTYPE_CODES[x.dtype], thread_count=torch.get_num_threads())
        if error_code := kernel(fields):
            error_type = MemoryError if error_code == errno.ENOMEM else RuntimeError
            raise error_type(f"the cpu backend failed to run kernel {name}: {os.strerror(error_code)}")

    def _advise_huge_pages(self, *tensors: Tensor | None) -> None:
        for x in tensors:
            if x is not None and x.nbytes >= _MIN_HUGE_PAGE_BYTES:
                storage = x.untyped_storage()
                self.library.aggnn_advise_huge_pages(storage.data_ptr(), storage.nbytes())

    def compute_matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        if self.uses_onednn and _prefers_strided_matmul(a, b, out):
            if out.dim() == 2:
                a, b, out = a[None], b[None], out[None]
            b = b if b.stride(2) == 1 else b.contiguous()
            fields: Fields = {"a": a, "b": b, "out": out, "k": a.shape[2], "accumulate": add}
            fields["batch_size"], fields["m"], fields["n"] = out.shape
            fields["a_batch_stride"], fields["a_row_stride"], fields["a_column_stride"] = a.stride()
            fields["b_batch_stride"], fields["b_row_stride"], _ = b.stride()
            fields["out_batch_stride"], fields["out_row_stride"], _ = out.stride()
            self.launch_kernel("strided_matmul", a, fields)
            return
        self._advise_huge_pages(out)
        if self.uses_onednn and onednn.is_applicable(a, b):
            onednn.compute_matmul(a, b, out, add)
        else:
            super().compute_matmul(a, b, out, add)

    def mix_nodes_backward(
        self, attention: Tensor, x: Tensor, d_mixed: Tensor, offsets: Tensor, d_x: Tensor, d_logits: Tensor | None
    ) -> None:
        fields = dict(get_node_mix_fields(attention, x, offsets, d_mixed), d_x=d_x, d_logits=d_logits)
        self.launch_kernel("node_mix_bwd", x, fields)

    def convolve_pairs_backward(
        self, columns: Tensor, taps: Tensor, pairs: Tensor, d_features: Tensor, d_columns: Tensor, d_taps: Tensor
    ) -> None:
        fields = dict(self.get_pair_fields(columns, taps, pairs, d_features), d_columns=d_columns, d_taps=d_taps)
        self.launch_kernel("pair_conv_bwd", columns, fields)
