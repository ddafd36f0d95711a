"""The gradients of the gates' bias and of the pairwise scorer, summed over the rows of all steps in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.attention import WIDTH
from aggnn.kernels.launch import KernelLauncher, ceil_div
from aggnn.kernels.ragged import jit_ragged


@triton.jit
def _load_tile(
    x: tl.tensor,
    start: tl.tensor,
    row_count: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    row = tl.cast(start, tl.int64) + tl.arange(0, BLOCK_M)[:, None]
    return tl.load(x + row * COLUMNS + column[None, :], (row < row_count) & (column < COLUMNS)[None, :], 0.0)


@triton.jit
def _sum_rows(
    x: tl.tensor,
    out: tl.tensor,
    tile: tl.tensor,
    row_count: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column, accumulator = tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in tl.range(0, row_count, BLOCK_M, num_stages=3):
        accumulator += _load_tile(x, start, row_count, column, COLUMNS, BLOCK_M)
    tl.store(out + column, tl.sum(accumulator, 0), column < COLUMNS)


@jit_ragged
def reduce_gradients_kernel(
    queries: tl.tensor,
    d_projections: tl.tensor,
    d_biases: tl.tensor,
    d_vectors: tl.tensor,
    d_gate_bias: tl.tensor,
    d_weight: tl.tensor,
    d_bias: tl.tensor,
    d_vector: tl.tensor,
    row_count: int,
    H: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Grid: tiles of BLOCK_N columns of `d_vector`, `d_bias` and `d_gate_bias`, then square tiles of `d_weight`."""
    VECTOR_TILES: tl.constexpr = WIDTH // BLOCK_N
    SUM_TILES: tl.constexpr = 3 * VECTOR_TILES + (4 * H + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0)
    if tile < VECTOR_TILES:
        _sum_rows(d_vectors, d_vector, tile, row_count, WIDTH, BLOCK_M, BLOCK_N)
    elif tile < 3 * VECTOR_TILES:
        _sum_rows(d_projections, d_bias, tile - VECTOR_TILES, row_count, 2 * WIDTH, BLOCK_M, BLOCK_N)
    elif tile < SUM_TILES:
        _sum_rows(d_biases, d_gate_bias, tile - 3 * VECTOR_TILES, row_count, 4 * H, BLOCK_M, BLOCK_N)
    else:
        output = (tile - SUM_TILES) % (2 * VECTOR_TILES) * BLOCK_N + tl.arange(0, BLOCK_N)
        unit = (tile - SUM_TILES) // (2 * VECTOR_TILES) * BLOCK_N + tl.arange(0, BLOCK_N)
        accumulator = tl.zeros((BLOCK_N, BLOCK_N), tl.float32)
        for start in range(0, row_count, BLOCK_M):
            d_tile = _load_tile(d_projections, start, row_count, output, 2 * WIDTH, BLOCK_M)
            query_tile = _load_tile(queries, start, row_count, unit, H, BLOCK_M)
            accumulator = tl.dot(tl.trans(d_tile), query_tile, accumulator, input_precision=PRECISION)
        tl.store(d_weight + output[:, None] * H + unit[None, :], accumulator, (unit < H)[None, :])


def launch_reduce_gradients(
    launcher: KernelLauncher,
    queries: Tensor,
    d_projections: Tensor,
    d_biases: Tensor,
    d_vectors: Tensor,
    out: list[Tensor],
) -> None:
    """Launch `reduce_gradients_kernel`. `out` holds its four outputs."""
    block = launcher.get_config(reduce_gradients_kernel, queries)["BLOCK_N"]
    hidden = queries.shape[1]
    grid = (WIDTH.value // block * (3 + 2 * ceil_div(hidden, block)) + ceil_div(4 * hidden, block),)
    arguments = queries, d_projections, d_biases, d_vectors, *out, *queries.shape, launcher.get_precision(queries)
    launcher.launch_configured(reduce_gradients_kernel, queries, grid, *arguments)
