"""Batched fp32 matmul on tensor cores, with fp32 accuracy. cuBLAS runs it on CUDA cores unless TF32 is allowed."""

import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import KernelLauncher, ceil_div
from aggnn.kernels.ragged import jit_ragged


@jit_ragged
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    batch_count: int,
    m: int,
    n: int,
    k: int,
    a_batch_stride: int,
    a_row_stride: int,
    a_column_stride: int,
    b_batch_stride: int,
    b_row_stride: int,
    b_column_stride: int,
    out_batch_stride: int,
    out_row_stride: int,
    out_column_stride: int,
    ACCUMULATE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute out [batch, m, n] (+)= a [batch, m, k] @ b [batch, k, n]. Grid: row tiles x batch x column tiles."""
    column_tiles, program = tl.cdiv(n, BLOCK_N), tl.program_id(0)
    batch = (program // column_tiles % batch_count).to(tl.int64)
    row = ((program // (column_tiles * batch_count)).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = ((program % column_tiles).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    inner = tl.arange(0, BLOCK_K).to(tl.int64)
    a += batch * a_batch_stride + row * a_row_stride + inner[None, :] * a_column_stride
    b += batch * b_batch_stride + inner[:, None] * b_row_stride + column * b_column_stride
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        offset = tl.cast(start, tl.int64)
        a_tile = tl.load(a + offset * a_column_stride, (row < m) & (inner[None, :] < k - start), 0.0)
        b_tile = tl.load(b + offset * b_row_stride, (inner[:, None] < k - start) & (column < n), 0.0)
        accumulator = tl.dot(a_tile, b_tile, accumulator, input_precision=PRECISION)
    out += batch * out_batch_stride + row * out_row_stride + column * out_column_stride
    if ACCUMULATE:
        accumulator += tl.load(out, (row < m) & (column < n))
    tl.store(out, accumulator, (row < m) & (column < n))


def launch_matmul(launcher: KernelLauncher, a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """Launch `matmul_kernel` on matrices or batches of matrices with any strides."""
    if out.ndim == 2:
        a, b, out = a[None], b[None], out[None]
    (batch_count, m, n), config = out.shape, launcher.get_config(matmul_kernel, a)
    grid = (batch_count * ceil_div(m, config["BLOCK_M"]) * ceil_div(n, config["BLOCK_N"]),)
    sizes = *out.shape, a.shape[2], *a.stride(), *b.stride(), *out.stride()
    launcher.launch(matmul_kernel, grid, a, b, out, *sizes, accumulate, launcher.get_precision(a), **config)
