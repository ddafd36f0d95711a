"""Eq. 3 in a full step, on the gates that cuBLAS has computed."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels import lstm
from aggnn.kernels.launch import KernelLauncher, ceil_div
from aggnn.ops.backends.base import CellState


@triton.jit
def _compute_tile_indices(
    offset: tl.tensor, unit: tl.tensor, C: tl.constexpr, H: tl.constexpr, BLOCK_C: tl.constexpr
) -> tuple:
    """Return the class indices of a tile of subnodes, their indices into the state and into gate i, and their mask."""
    class_index = offset + tl.arange(0, BLOCK_C)
    row = class_index[:, None]
    return (
        class_index,
        row * H + unit[None, :],
        row * (4 * H) + unit[None, :],
        (class_index < C)[:, None] & (unit < H)[None, :],
    )


@triton.jit
def lstm_cell_fwd_kernel(
    gates: tl.tensor,
    bias: tl.tensor,
    c: tl.tensor,
    pool: tl.tensor,
    h_next: tl.tensor,
    c_next: tl.tensor,
    pooled: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    FAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute the next h and c, and the class mean of h weighted by `pool`. Grid: nodes x tiles of H."""
    node, first_unit = lstm.decode_program_id(H, BLOCK_H)
    unit, base = first_unit + tl.arange(0, BLOCK_H), node * (C * H)
    biases = lstm.load_gates(bias, unit[None, :], unit[None, :] < H, H)
    accumulator = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    for offset in range(0, C, BLOCK_C):
        class_index, index, gate_index, mask = _compute_tile_indices(offset, unit, C, H, BLOCK_C)
        tiles = lstm.load_gates(gates + 4 * base, gate_index, mask, H)
        h, cell_state = lstm.compute_cell(tiles, biases, lstm.load_tile(c, base, index, mask), False, FAST)
        lstm.store_tile(h_next, base, index, h, mask)
        lstm.store_tile(c_next, base, index, cell_state, mask)
        accumulator += lstm.load_tile(pool, 0, class_index, class_index < C)[:, None] * h
    lstm.store_tile(pooled, node * H, unit, tl.sum(accumulator, 0) / C, unit < H)


@triton.jit
def lstm_cell_bwd_kernel(
    gates: tl.tensor,
    bias: tl.tensor,
    c: tl.tensor,
    pool: tl.tensor,
    d_h_next: tl.tensor,
    d_c_next: tl.tensor,
    d_pooled: tl.tensor,
    d_gates: tl.tensor,
    d_c: tl.tensor,
    d_bias: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    FAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute the gradients of the gates and of c, and each node's bias gradient. Grid: nodes x tiles of H."""
    node, first_unit = lstm.decode_program_id(H, BLOCK_H)
    unit, base = first_unit + tl.arange(0, BLOCK_H), node * (C * H)
    d_mean = lstm.load_tile(d_pooled, node * H, unit, unit < H)[None, :] / C
    biases = lstm.load_gates(bias, unit[None, :], unit[None, :] < H, H)
    d_gates += 4 * base
    sum_i = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    sum_f, sum_g, sum_o = sum_i, sum_i, sum_i
    for offset in range(0, C, BLOCK_C):
        class_index, index, gate_index, mask = _compute_tile_indices(offset, unit, C, H, BLOCK_C)
        tiles = lstm.load_gates(gates + 4 * base, gate_index, mask, H)
        d_h = (
            lstm.load_tile(d_h_next, base, index, mask)
            + lstm.load_tile(pool, 0, class_index, class_index < C)[:, None] * d_mean
        )
        cell_state, d_cell = lstm.load_tile(c, base, index, mask), lstm.load_tile(d_c_next, base, index, mask)
        i, f, g, o, d_cell = lstm.compute_cell_backward(tiles, biases, cell_state, d_h, d_cell, False, FAST)
        tl.store(d_gates + gate_index, i, mask)
        tl.store(d_gates + H + gate_index, f, mask)
        tl.store(d_gates + 2 * H + gate_index, g, mask)
        tl.store(d_gates + 3 * H + gate_index, o, mask)
        tl.store(d_c + base + index, d_cell, mask)
        sum_i, sum_f, sum_g, sum_o = sum_i + i, sum_f + f, sum_g + g, sum_o + o
    d_bias += node * (4 * H) + unit
    tl.store(d_bias, tl.sum(sum_i, 0), unit < H)
    tl.store(d_bias + H, tl.sum(sum_f, 0), unit < H)
    tl.store(d_bias + 2 * H, tl.sum(sum_g, 0), unit < H)
    tl.store(d_bias + 3 * H, tl.sum(sum_o, 0), unit < H)


def _launch_per_node(launcher: KernelLauncher, kernel: Any, c: Tensor, *tensors: Tensor | None) -> None:
    config = launcher.get_config(kernel, c)
    grid = (c.shape[0] * ceil_div(c.shape[2], config["BLOCK_H"]),)
    launcher.launch(kernel, grid, *tensors, *c.shape[1:], launcher.uses_fast_math(c), **config)


def launch_lstm_cell(
    launcher: KernelLauncher, gates: Tensor, bias: Tensor, c: Tensor, pool: Tensor | None, out: CellState
) -> None:
    """Launch `lstm_cell_fwd_kernel`."""
    _launch_per_node(launcher, lstm_cell_fwd_kernel, c, gates, bias, c, pool, *out)


def launch_lstm_cell_backward(
    launcher: KernelLauncher,
    gates: Tensor,
    bias: Tensor,
    c: Tensor,
    pool: Tensor | None,
    d_out: CellState,
    d_gates: Tensor,
    d_c: Tensor,
    d_bias: Tensor,
) -> None:
    """Launch `lstm_cell_bwd_kernel`."""
    _launch_per_node(launcher, lstm_cell_bwd_kernel, c, gates, bias, c, pool, *d_out, d_gates, d_c, d_bias)
