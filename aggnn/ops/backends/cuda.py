"""The `cuda` backend: the kernels of csrc/cuda/, with cuBLAS for the large matmuls."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from aggnn.ops.backends import native
from aggnn.ops.backends.base import Backend, BackendUnavailableError, CellState, select_rows
from aggnn.ops.backends.native import DTYPE_CODES, REBUILD_HINT, Fields, NativeBackend
from aggnn.ops.backends.ragged import group_pairs_by_node

DEVICES = ("cuda",)
LIBRARY_PATH = Path(__file__).with_name("libaggnn_cuda.so")
MAX_FUSED_RANK = 16  # the largest rank whose factors and their gradient fit a thread's registers
_TARGET_BLOCK_COUNT = 8 * 68  # saturates the multiprocessors of a 2080 Ti
_WARP_SIZE = 32
_ERROR_INSUFFICIENT_DRIVER = 35


def load_backend(device: torch.device) -> Backend:
    """Return the backend for `device`, or raise `BackendUnavailableError`."""
    if not LIBRARY_PATH.exists():
        raise BackendUnavailableError(f"it was not compiled: install g++, unset AGGNN_SKIP_CUDA, and {REBUILD_HINT}")
    if device.type != "cuda" or torch.version.cuda is None:
        raise BackendUnavailableError("it requires an NVIDIA GPU")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < (7, 5):
        raise BackendUnavailableError(f"it requires compute capability >= 7.5, got {major}.{minor}")
    return _create_backend(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _create_backend(device_index: int) -> Backend:
    with torch.cuda.device(device_index):  # restores the current device, which the library changes
        return CudaBackend(LIBRARY_PATH, device_index)


def _select_split_count(x: Tensor, image_count: int) -> int:
    """Return the split-K factor of the reduction over each x[i]: enough to fill the GPU, with >= 256 terms each."""
    node_count, row_count, hidden_size = x.shape
    tile_count = image_count * (-(-node_count // (64 * image_count))) ** 2
    return max(1, min(_TARGET_BLOCK_COUNT // tile_count, row_count * hidden_size // 256, 128))


def _compute_broadcast_matmul(matrix: Tensor, x: Tensor, out: Tensor | None = None, divisor: int = 1) -> Tensor:
    """Compute out[i] = matrix @ x[i] / divisor, with a single rounding."""
    out = x.new_empty(x.shape[0], matrix.shape[0], x.shape[2]) if out is None else out
    return out.baddbmm_(matrix.expand(x.shape[0], -1, -1), x, beta=0, alpha=1 / divisor)


def _can_fuse_cell(factors: Tensor, write: Tensor | None, state: CellState) -> bool:
    """Return whether csrc/cuda/factored_cell.cuh supports the dtype and depth of `factors` and the rank of `state`."""
    rank = 0 if write is None or state.h is None else state.h.shape[1]
    return factors.dtype != torch.float32 and factors.shape[1] <= 3 * MAX_FUSED_RANK and rank <= MAX_FUSED_RANK


class CudaBackend(NativeBackend):
    """The backend for the library at `path` on the GPU `device_index`. Kernels run on torch's current stream.

    Raises:
        BackendUnavailableError: If the library has no code that runs on that GPU.
    """

    name = "cuda"

    def __init__(self, path: Path, device_index: int) -> None:
        super().__init__(path)
        self.get_error_string = self.library.aggnn_get_error_string
        self.get_error_string.restype = ctypes.c_char_p
        architecture = ctypes.c_int()
        if error_code := self.library.aggnn_get_architecture(device_index, ctypes.byref(architecture)):
            reason, fix = self.get_error_string(error_code).decode(), "add this GPU to TORCH_CUDA_ARCH_LIST"
            if error_code == _ERROR_INSUFFICIENT_DRIVER:
                fix = "update the driver, or set CUDA_HOME to a toolkit that it supports,"
            raise BackendUnavailableError(f"cannot run on cuda:{device_index} ({reason}): {fix} and {REBUILD_HINT}")
        self.device_index = device_index
        self.architecture = architecture.value  # 75 for code compiled for compute_75, even on a newer GPU

    def get_supported_dtypes(self, device: torch.device) -> list[torch.dtype]:
        """Return bf16 only if the loaded code was compiled for compute capability >= 8.0."""
        return [torch.float32, torch.float16, torch.bfloat16][: 2 + (self.architecture >= 80)]

    def launch_kernel(self, name: str, x: Tensor, fields: Fields) -> None:
        if x.dtype == torch.bfloat16 and self.architecture < 80:
            raise BackendUnavailableError(
                "bf16 requires code for compute capability >= 8.0, but the cuda backend's is for "
                f"{self.architecture / 10}: use fp16, or add a newer GPU to TORCH_CUDA_ARCH_LIST and reinstall aggnn"
            )
        stream = torch.cuda.current_stream(self.device_index).cuda_stream if x.is_cuda else 0
        fields.update(dtype=DTYPE_CODES[x.dtype], device=self.device_index, stream=stream)
        if error_code := self.get_kernel(name)(fields):
            reason = self.get_error_string(error_code).decode()
            raise RuntimeError(f"the cuda backend failed to launch kernel {name}: {reason}")

    def compute_softmax(self, scores: Tensor, offsets: Tensor, attention: Tensor) -> None:
        fields = dict(native.get_layout_fields(offsets, attention), scores=scores, attention=attention)
        self.launch_kernel("softmax_fwd", scores, fields)

    def compute_softmax_backward(self, d_logits: Tensor, offsets: Tensor, d_scores: Tensor) -> None:
        fields = dict(native.get_layout_fields(offsets, d_logits), scores=d_scores, attention=d_logits)
        self.launch_kernel("softmax_bwd", d_scores, fields)

    def mix_nodes_backward(
        self, attention: Tensor, x: Tensor, d_mixed: Tensor, offsets: Tensor, d_x: Tensor, d_logits: Tensor | None
    ) -> None:
        fields: Fields = dict(native.get_node_mix_fields(attention, x, offsets, d_mixed), d_x=d_x, d_logits=d_logits)
        if d_logits is not None:
            split_count = _select_split_count(x, fields["image_count"])
            fields.update(split_count=split_count, workspace=d_logits.new_empty(split_count, *d_logits.shape))
        self.launch_kernel("node_mix_bwd", x, fields)

    def compute_factored_cell(
        self,
        factors: Tensor,
        bias: Tensor,
        read: Tensor,
        write: Tensor | None,
        c: Tensor | None,
        pool: Tensor,
        out: CellState,
    ) -> None:
        if _can_fuse_cell(factors, write, out):
            return super().compute_factored_cell(factors, bias, read, write, c, pool, out)
        # In fp32 and at higher ranks the matmuls cost more than storing the gates, and cuBLAS is fastest at them.
        class_count, (node_count, depth, width) = pool.shape[0], factors.shape
        for rows in self.split_rows(node_count, class_count * width, factors.device):
            gates, chunk = _compute_broadcast_matmul(read[:class_count, :depth], factors[rows]), out.slice_rows(rows)
            if write is None or chunk.h is None:
                self.compute_lstm_cell(gates, bias, select_rows(c, rows), pool, chunk)
            else:
                h = gates.new_empty(gates.shape[0], class_count, width // 4)
                self.compute_lstm_cell(gates, bias, select_rows(c, rows), pool, chunk._replace(h=h))
                _compute_broadcast_matmul(write[:class_count, : chunk.h.shape[1]].T, h, chunk.h, class_count)

    def compute_factored_cell_backward(
        self,
        factors: Tensor,
        bias: Tensor,
        read: Tensor,
        write: Tensor | None,
        c: Tensor | None,
        pool: Tensor,
        d_out: CellState,
        d_factors: Tensor,
        d_c: Tensor | None,
        d_bias: Tensor,
    ) -> None:
        if _can_fuse_cell(factors, write, d_out):
            super().compute_factored_cell_backward(factors, bias, read, write, c, pool, d_out, d_factors, d_c, d_bias)
            return
        class_count, (node_count, depth, width) = pool.shape[0], factors.shape
        for rows in self.split_rows(node_count, class_count * width, factors.device):
            gates, chunk = _compute_broadcast_matmul(read[:class_count, :depth], factors[rows]), d_out.slice_rows(rows)
            if write is not None and chunk.h is not None:
                d_h = _compute_broadcast_matmul(write[:class_count, : chunk.h.shape[1]], chunk.h, divisor=class_count)
                chunk = chunk._replace(h=d_h)
            gradients = gates, select_rows(d_c, rows), d_bias[rows]  # d_gates overwrites `gates`
            self.compute_lstm_cell_backward(gates, bias, select_rows(c, rows), pool, chunk, *gradients)
            _compute_broadcast_matmul(read[:class_count, :depth].T, gates, d_factors[rows])

    def get_pair_fields(self, columns: Tensor, taps: Tensor, pairs: Tensor, features: Tensor) -> Fields:
        """Add `vector_width`, the windows per thread: 2 if all rows of `columns` and `features` are aligned, else 1."""
        fields = super().get_pair_fields(columns, taps, pairs, features)
        is_misaligned = (columns.data_ptr() | features.data_ptr()) % (2 * columns.element_size())
        return dict(fields, vector_width=1 if is_misaligned or fields["window_count"] % 2 else 2)

    def convolve_pairs_backward(
        self, columns: Tensor, taps: Tensor, pairs: Tensor, d_features: Tensor, d_columns: Tensor, d_taps: Tensor
    ) -> None:
        fields = self.get_pair_fields(columns, taps, pairs, d_features)
        tile_count = -(-fields["window_count"] // (_WARP_SIZE * fields["vector_width"]))
        d_taps_partials = d_taps.new_empty(fields["node_count"] * tile_count, *taps.shape)
        fields["pair_indices"], fields["node_offsets"] = group_pairs_by_node(pairs, fields["node_count"])
        fields.update(d_columns=d_columns, d_taps=d_taps_partials, tile_count=tile_count)
        self.launch_kernel("pair_conv_bwd", columns, fields)
        d_taps += d_taps_partials.sum(0)
