"""The factored cell: gates from a node's K factors, Eq. 3, and the projection onto the basis, all in registers.

A program takes one node and a tile of H, and loops over tiles of C. Tiles are [hidden units, classes]: the long side of
the MMA then lies along H, and each matmul's result already has the layout of the next one's left operand. K is split
into two powers of two, K1 + K2: at rank 16, 32 + 16.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels import lstm
from aggnn.kernels.launch import KernelLauncher, ceil_div
from aggnn.ops.backends.base import CellState, round_up

_MAX_FACTORS = 96  # the gradients of more factors do not fit in registers


@triton.jit
def _compute_factor_index(
    first_unit: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> tuple:
    """Return the indices [4 * BLOCK_H, COUNT] into a node's [K, 4H] factors from FIRST on, and their mask."""
    column, column_mask = lstm.compute_gate_columns(first_unit, H, BLOCK_H)
    k = FIRST + tl.arange(0, COUNT)
    return k[None, :] * (4 * H) + column[:, None], column_mask[:, None] & (k < K)[None, :]


@triton.jit
def _load_table(
    table: tl.tensor, class_index: tl.tensor, P: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Load [classes, COUNT] of `read` or `write`, starting at column FIRST. Their rows are padded, so need no mask."""
    tl.static_assert(class_index.shape[0] <= 32, "BLOCK_C must not exceed the class padding")
    column = (FIRST + tl.arange(0, COUNT))[None, :]
    if FIRST + COUNT <= P:
        tile = tl.load(table + class_index[:, None] * P + column)
    else:
        tile = tl.load(table + class_index[:, None] * P + column, column < P, 0.0)
    return tile


@triton.jit
def _compute_state_index(row: tl.tensor, unit: tl.tensor, ROWS: tl.constexpr, H: tl.constexpr) -> tuple:
    """Return the indices [units, rows] into a node's [ROWS, H] state, and their mask."""
    return row[None, :] * H + unit[:, None], (row < ROWS)[None, :] & (unit < H)[:, None]


@triton.jit
def _split_gates(gates: tl.tensor) -> tuple:
    i, f, g, o = lstm.split_gates(tl.trans(gates))
    return tl.trans(i), tl.trans(f), tl.trans(g), tl.trans(o)


@triton.jit
def _join_gates(i: tl.tensor, f: tl.tensor, g: tl.tensor, o: tl.tensor) -> tl.tensor:
    """Invert `_split_gates`."""
    gates = tl.permute(tl.join(tl.join(i, g), tl.join(f, o)), (2, 3, 0, 1))
    return tl.reshape(gates, (4 * i.shape[0], i.shape[1]))


@triton.jit
def factored_cell_fwd_kernel(
    factors: tl.tensor,
    bias: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    c: tl.tensor,
    pool: tl.tensor,
    h_next: tl.tensor,
    c_next: tl.tensor,
    pooled: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    P: tl.constexpr,
    K: tl.constexpr,
    K1: tl.constexpr,
    K2: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PRECISION: tl.constexpr,
    FAST: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute the next c, the pooled h, and h itself or its projection onto `write`. Grid: nodes x tiles of H."""
    node, first_unit = lstm.decode_program_id(H, BLOCK_H)
    unit = first_unit + tl.arange(0, BLOCK_H)
    biases = lstm.load_gates(bias, unit[:, None], unit[:, None] < H, H)
    factors, base = factors + node * (K * 4 * H), node * (C * H)
    factor_index, factor_mask = _compute_factor_index(first_unit, K, H, 0, K1, BLOCK_H)
    head = tl.load(factors + factor_index, factor_mask, 0.0)
    if K2:
        factor_index, factor_mask = _compute_factor_index(first_unit, K, H, K1, K2, BLOCK_H)
        tail = tl.load(factors + factor_index, factor_mask, 0.0)

    projected = tl.zeros((BLOCK_H, BLOCK_R), tl.float32)
    accumulator = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    for offset in tl.range(0, C, BLOCK_C, num_stages=STAGES):
        class_index = offset + tl.arange(0, BLOCK_C)
        index, mask = _compute_state_index(class_index, unit, C, H)
        gates = tl.dot(head, tl.trans(_load_table(read, class_index, P, 0, K1)), input_precision=PRECISION)
        if K2:
            gates = tl.dot(tail, tl.trans(_load_table(read, class_index, P, K1, K2)), gates, input_precision=PRECISION)
        h, cell_state = lstm.compute_cell(
            _split_gates(gates), biases, lstm.load_tile(c, base, index, mask), c is None, FAST
        )
        lstm.store_tile(c_next, base, index, cell_state, mask)
        accumulator += lstm.load_tile(pool, 0, class_index, class_index < C)[None, :] * h
        if write is None:
            lstm.store_tile(h_next, base, index, h, mask)
        else:
            basis = _load_table(write, class_index, P, 0, BLOCK_R)
            projected = tl.dot(h.to(basis.dtype), basis, projected, input_precision=PRECISION)

    lstm.store_tile(pooled, node * H, unit, tl.sum(accumulator, 1) / C, unit < H)
    if write is not None:
        rank_index, rank_mask = _compute_state_index(tl.arange(0, BLOCK_R), unit, RANK, H)
        tl.store(h_next + node * (RANK * H) + rank_index, projected / C, rank_mask)


@triton.jit
def factored_cell_bwd_kernel(
    factors: tl.tensor,
    bias: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    c: tl.tensor,
    pool: tl.tensor,
    d_h_next: tl.tensor,
    d_c_next: tl.tensor,
    d_pooled: tl.tensor,
    d_factors: tl.tensor,
    d_c: tl.tensor,
    d_bias: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    P: tl.constexpr,
    K: tl.constexpr,
    K1: tl.constexpr,
    K2: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    PRECISION: tl.constexpr,
    FAST: tl.constexpr,
    STAGES: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Recompute the gates, and accumulate the factors' gradient in registers. Grid: nodes x tiles of H."""
    node, first_unit = lstm.decode_program_id(H, BLOCK_H)
    unit = first_unit + tl.arange(0, BLOCK_H)
    biases = lstm.load_gates(bias, unit[:, None], unit[:, None] < H, H)
    factors, d_factors, base = factors + node * (K * 4 * H), d_factors + node * (K * 4 * H), node * (C * H)
    head_index, head_mask = _compute_factor_index(first_unit, K, H, 0, K1, BLOCK_H)
    head, d_head = tl.load(factors + head_index, head_mask, 0.0), tl.zeros((4 * BLOCK_H, K1), tl.float32)
    if K2:
        tail_index, tail_mask = _compute_factor_index(first_unit, K, H, K1, K2, BLOCK_H)
        tail, d_tail = tl.load(factors + tail_index, tail_mask, 0.0), tl.zeros((4 * BLOCK_H, K2), tl.float32)
    if write is not None:
        rank_index, rank_mask = _compute_state_index(tl.arange(0, BLOCK_R), unit, RANK, H)
        d_projected = tl.load(d_h_next + node * (RANK * H) + rank_index, rank_mask, 0.0)
    d_mean = lstm.load_tile(d_pooled, node * H, unit, unit < H)[:, None] / C

    for offset in tl.range(0, C, BLOCK_C, num_stages=STAGES):
        class_index = offset + tl.arange(0, BLOCK_C)
        index, mask = _compute_state_index(class_index, unit, C, H)
        read_head = _load_table(read, class_index, P, 0, K1)
        gates = tl.dot(head, tl.trans(read_head), input_precision=PRECISION)
        if K2:
            read_tail = _load_table(read, class_index, P, K1, K2)
            gates = tl.dot(tail, tl.trans(read_tail), gates, input_precision=PRECISION)
        d_h = lstm.load_tile(pool, 0, class_index, class_index < C)[None, :] * d_mean
        if write is None:
            d_h += lstm.load_tile(d_h_next, base, index, mask)
        else:
            basis = tl.trans(_load_table(write, class_index, P, 0, BLOCK_R))
            d_h += tl.dot(d_projected, basis, input_precision=PRECISION) * (1 / C)
        cell_state, d_cell = lstm.load_tile(c, base, index, mask), lstm.load_tile(d_c_next, base, index, mask)
        i, f, g, o, d_cell = lstm.compute_cell_backward(
            _split_gates(gates), biases, cell_state, d_h, d_cell, c is None, FAST
        )
        lstm.store_tile(d_c, base, index, d_cell, mask)
        d_gates = _join_gates(i.to(head.dtype), f.to(head.dtype), g.to(head.dtype), o.to(head.dtype))
        d_head = tl.dot(d_gates, read_head, d_head, input_precision=PRECISION)
        if K2:
            d_tail = tl.dot(d_gates, read_tail, d_tail, input_precision=PRECISION)

    tl.store(d_factors + head_index, d_head, head_mask)
    if K2:
        tl.store(d_factors + tail_index, d_tail, tail_mask)
    column, column_mask = lstm.compute_gate_columns(first_unit, H, BLOCK_H)
    is_bias_column = tl.arange(0, K1)[None, :] == 2  # the column of `read` that is all ones
    tl.store(d_bias + node * (4 * H) + column, tl.sum(tl.where(is_bias_column, d_head, 0.0), 1), column_mask)


def launch_factored_cell(
    launcher: KernelLauncher, kernel: Any, inputs: tuple[Any, ...], state: CellState, *gradients: Tensor | None
) -> bool:
    """Launch the forward or the backward `kernel`. Return False, without a launch, if the rank is too high for it.

    Args:
        launcher: supplies the launch configuration.
        kernel: `factored_cell_fwd_kernel` or `factored_cell_bwd_kernel`.
        inputs: the kernel's first six arguments.
        state: the outputs of the forward kernel, or their gradients for the backward kernel.
        gradients: the outputs of the backward kernel.
    """
    factors, bias, read, write, c, pool = inputs
    write = None if state.h is None else write
    factor_count, hidden = factors.shape[1], bias.shape[0] // 4
    rank = 0 if write is None or state.h is None else state.h.shape[1]
    if max(factor_count, 3 * rank) > _MAX_FACTORS:
        return False
    padded = round_up(factor_count, 16)
    head, rank_block = 1 << (padded.bit_length() - 1), max(16, 1 << (rank - 1).bit_length())
    sizes = pool.shape[0], hidden, read.shape[1], factor_count, head, padded - head, rank, rank_block
    config = launcher.get_config(kernel, factors, "_wide" if factor_count > 48 else "")
    grid = (factors.shape[0] * ceil_div(hidden, config["BLOCK_H"]),)
    arguments = factors, bias, read, write, c, pool, *state, *gradients, *sizes
    precision, fast_math = launcher.get_precision(factors), launcher.uses_fast_math(factors)
    launcher.launch(kernel, grid, *arguments, precision, fast_math, **config)
    return True
