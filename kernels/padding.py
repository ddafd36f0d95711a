"""Padding of a packed batch to the size of its bucket."""

import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import KernelLauncher
from aggnn.kernels.ragged import find_node_span, jit_ragged


@jit_ragged
def pad_batch_kernel(
    x: tl.tensor,
    padded_x: tl.tensor,
    offsets: tl.tensor,
    padded_offsets: tl.tensor,
    image_count: int,
    offset_count: int,
    node_count: int,
    width: int,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy x [nodes, H] and zero the other rows; fill `padded_offsets`. Grid: padded rows."""
    node = tl.program_id(0).to(tl.int64)
    for offset in range(0, H, BLOCK):
        unit = offset + tl.arange(0, BLOCK)
        values = tl.load(x + node * H + unit, unit < tl.where(node < node_count, H, 0), 0.0)
        tl.store(padded_x + node * H + unit, values, unit < H)
    if offsets is not None:  # noqa: SIM102 (the outer condition is resolved at compile time)
        if node == 0:
            _, _, is_valid = find_node_span(offsets, node, image_count, node_count, width)
            start = 0
            while start < offset_count:
                index = start + tl.arange(0, BLOCK)
                bounds = tl.where(
                    index <= image_count, tl.load(offsets + index, index <= image_count, 0), tl.num_programs(0)
                )
                tl.store(padded_offsets + index, tl.where(is_valid, bounds, -1), index < offset_count)
                start += BLOCK


def launch_pad_batch(
    launcher: KernelLauncher,
    x: Tensor,
    padded_x: Tensor,
    offsets: Tensor | None,
    padded_offsets: Tensor | None,
    max_nodes: int,
) -> None:
    """Launch `pad_batch_kernel`."""
    counts = (0, 0) if offsets is None or padded_offsets is None else (offsets.shape[0] - 1, padded_offsets.shape[0])
    arguments = x, padded_x, offsets, padded_offsets, *counts, x.shape[0], max_nodes, x.shape[1]
    launcher.launch_configured(pad_batch_kernel, padded_x, padded_x.shape[:1], *arguments)
