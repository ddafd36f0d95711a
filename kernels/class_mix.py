"""Eq. 4's sum over classes: M.T or M times each node's C x H block."""

import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import KernelLauncher, ceil_div
from aggnn.ops.backends.base import CLASS_PADDING


@triton.jit
def pad_mixes_kernel(
    cooccurrence: tl.tensor, mixes: tl.tensor, C: tl.constexpr, CP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Copy M.T and M into mixes [2, CP, CP], whose rows are aligned. Grid: row tiles, column tiles."""
    row = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    tile = tl.load(cooccurrence + row * C + column, (row < C) & (column < C), 0.0)
    tl.store(mixes + column * CP + row, tile)
    tl.store(mixes + (CP + row) * CP + column, tile)


@triton.jit
def class_mix_kernel(
    mixes: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    C: tl.constexpr,
    CP: tl.constexpr,
    H: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply each direction of x [N, C, 2, H] by its matrix. Grid: nodes x tiles of H x class tiles, 2 directions.

    A class tile is BLOCK_C + TAIL wide: for C = 151, 128 + 32 wastes far less than 256. The matmul is transposed, so
    that the long side of the MMA lies along H and the tail can use tensor cores too.
    """
    tl.static_assert(BLOCK_K <= 32, "BLOCK_K must not exceed the class padding of 32")
    C_TILES: tl.constexpr = (CP + BLOCK_C + TAIL - 1) // (BLOCK_C + TAIL)
    H_TILES: tl.constexpr = (H + BLOCK_H - 1) // BLOCK_H
    program, direction = tl.program_id(0), tl.program_id(1)
    offset = program % C_TILES * (BLOCK_C + TAIL)
    unit = (program // C_TILES % H_TILES * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    base = (program // (C_TILES * H_TILES)).to(tl.int64) * (C * 2 * H) + direction * H
    x, out = x + base, out + base
    mixes += (direction if TRANSPOSED else 1 - direction) * (CP * CP)

    head = (offset + tl.arange(0, BLOCK_C))[None, :]
    head_accumulator = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    if TAIL:
        tail = (offset + BLOCK_C + tl.arange(0, TAIL))[None, :]
        tail_accumulator = tl.zeros((BLOCK_H, TAIL), tl.float32)
    for inner_offset in range(0, C, BLOCK_K):
        source = inner_offset + tl.arange(0, BLOCK_K)
        values = tl.load(x + source[None, :] * (2 * H) + unit, (source < C)[None, :] & (unit < H), 0.0)
        rows = mixes + source[:, None] * CP
        head_accumulator = tl.dot(
            values, tl.load(rows + head, head < CP, 0.0), head_accumulator, input_precision=PRECISION
        )
        if TAIL:
            tail_accumulator = tl.dot(
                values, tl.load(rows + tail, tail < CP, 0.0), tail_accumulator, input_precision=PRECISION
            )
    tl.store(out + head * (2 * H) + unit, head_accumulator, (head < C) & (unit < H))
    if TAIL:
        tl.store(out + tail * (2 * H) + unit, tail_accumulator, (tail < C) & (unit < H))


def launch_pad_mixes(launcher: KernelLauncher, cooccurrence: Tensor, mixes: Tensor) -> None:
    """Launch `pad_mixes_kernel`."""
    padded, config = mixes.shape[1], launcher.get_config(pad_mixes_kernel, mixes)
    grid = (padded // config["BLOCK"],) * 2
    launcher.launch(pad_mixes_kernel, grid, cooccurrence, mixes, cooccurrence.shape[0], padded, **config)


def launch_class_mix(launcher: KernelLauncher, mixes: Tensor, x: Tensor, out: Tensor, transposed: bool) -> None:
    """Launch `class_mix_kernel`."""
    (node_count, class_count, _, hidden), padded = x.shape, mixes.shape[1]
    config = launcher.get_config(class_mix_kernel, x)
    head = min(config["BLOCK_C"], 1 << (padded.bit_length() - 1))
    tail = CLASS_PADDING if padded - head == CLASS_PADDING else 0
    grid = node_count * ceil_div(hidden, config["BLOCK_H"]) * ceil_div(padded, head + tail), 2
    arguments = mixes, x, out, class_count, padded, hidden, transposed, launcher.get_precision(x), tail
    launcher.launch(class_mix_kernel, grid, *arguments, **config | {"BLOCK_C": head})
