"""Eq. 4's sum over the nodes of an image, and its gradients.

A node's R x H values are one row of features. An attention tile stacks both directions, so that one matmul computes
both and x is loaded once.
"""

import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.attention import count_splits
from aggnn.kernels.launch import KernelLauncher, ceil_div
from aggnn.kernels.ragged import jit_ragged, load_image_span

_TARGET_PROGRAM_COUNT = 1024  # fills any GPU several times


@triton.jit
def _compute_stacked_rows(BLOCK: tl.constexpr) -> tuple:
    """Return the direction and the node index of each row of a tile that holds BLOCK nodes in both directions."""
    index = tl.arange(0, 2 * BLOCK)
    return index // BLOCK, index % BLOCK


@triton.jit
def _get_pointers(
    x: tl.tensor,
    first_node: tl.tensor,
    node: tl.tensor,
    part: tl.tensor,
    feature: tl.tensor,
    R: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
) -> tl.tensor:
    """Return [nodes, features] pointers into x [N, R, K, H]. `node` is relative to the int64 `first_node`."""
    if R * K * H >= 2**24:  # below this, int32 offsets span a tile and save many registers
        node = node.to(tl.int64)
    column = feature if K == 1 else feature // H * (K * H) + feature % H
    return x + first_node * (R * K * H) + ((node * (R * K * H) + part * H)[:, None] + column[None, :])


@triton.jit
def _load_attention(
    attention: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    direction: tl.tensor,
    target: tl.tensor,
    source: tl.tensor,
    node_count: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    index = ((direction.to(tl.int64) * node_count + start + target) * width)[:, None] + source[None, :]
    return tl.load(attention + index, (target < n)[:, None] & (source < n)[None, :], 0.0)


@jit_ragged
def node_mix_fwd_kernel(
    attention: tl.tensor,
    x: tl.tensor,
    offsets: tl.tensor,
    mixed: tl.tensor,
    image_count: int,
    node_count: int,
    width: int,
    R: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write both directions' messages, and x itself if K is 3, to mixed [N, R, K, H]. Grid: images x feature tiles."""
    TILES: tl.constexpr = (R * H + BLOCK_F - 1) // BLOCK_F
    image = tl.program_id(0) // TILES
    feature = tl.program_id(0) % TILES * BLOCK_F + tl.arange(0, BLOCK_F)
    in_bounds = (feature < R * H)[None, :]
    start, n = load_image_span(offsets, image, node_count, width)

    first_weight = tl.load(attention)
    if first_weight != first_weight:  # invalid offsets: fill all nodes with NaN, even those in no image
        n = 0
        node = image.to(tl.int64)
        while node < node_count:
            directions = tl.arange(0, 2)
            tl.store(_get_pointers(mixed, node, 0 * directions, directions, feature, R, K, H), first_weight, in_bounds)
            node += image_count

    direction, target = _compute_stacked_rows(BLOCK_N)
    source = tl.arange(0, BLOCK_K)
    offset = 0
    while offset < n:
        accumulator = tl.zeros((2 * BLOCK_N, BLOCK_F), tl.float32)
        inner_offset = 0
        while inner_offset < n:
            source_mask = (source < n - inner_offset)[:, None] & in_bounds
            values = tl.load(_get_pointers(x, start + inner_offset, source, 0, feature, R, 1, H), source_mask, 0.0)
            weights = _load_attention(
                attention, start, n, direction, offset + target, inner_offset + source, node_count, width
            )
            accumulator = tl.dot(weights.to(values.dtype), values, accumulator, input_precision=PRECISION)
            if K == 3 and offset == 0:
                tl.store(_get_pointers(mixed, start + inner_offset, source, 2, feature, R, K, H), values, source_mask)
            inner_offset += BLOCK_K
        out = _get_pointers(mixed, start + offset, target, direction, feature, R, K, H)
        tl.store(out, accumulator, (target < n - offset)[:, None] & in_bounds)
        offset += BLOCK_N


@triton.jit
def _compute_state_gradient(
    program: tl.tensor,
    attention: tl.tensor,
    d_mixed: tl.tensor,
    offsets: tl.tensor,
    d_x: tl.tensor,
    node_count: int,
    width: int,
    R: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Compute the gradient of x. `program` runs over images x tiles of features."""
    TILES: tl.constexpr = (R * H + BLOCK_F - 1) // BLOCK_F
    feature = program % TILES * BLOCK_F + tl.arange(0, BLOCK_F)
    in_bounds = (feature < R * H)[None, :]
    start, n = load_image_span(offsets, program // TILES, node_count, width)
    direction, target = _compute_stacked_rows(BLOCK_K // 2)
    source = tl.arange(0, BLOCK_N)
    offset = 0
    while offset < n:
        source_mask = (source < n - offset)[:, None] & in_bounds
        out = _get_pointers(d_x, start + offset, source, 0, feature, R, 1, H)
        d_identity = tl.load(
            _get_pointers(d_mixed, start + offset, source, 2, feature, R, K, H) if K == 3 else out, source_mask, 0.0
        )
        accumulator = tl.zeros((BLOCK_N, BLOCK_F), tl.float32)
        inner_offset = 0
        while inner_offset < n:
            pointers = _get_pointers(d_mixed, start + inner_offset, target, direction, feature, R, K, H)
            d_values = tl.load(pointers, (target < n - inner_offset)[:, None] & in_bounds, 0.0)
            weights = _load_attention(
                attention, start, n, direction, inner_offset + target, offset + source, node_count, width
            )
            accumulator = tl.dot(tl.trans(weights.to(d_values.dtype)), d_values, accumulator, input_precision=PRECISION)
            inner_offset += BLOCK_K // 2
        tl.store(out, accumulator + d_identity.to(tl.float32), source_mask)
        offset += BLOCK_N


@triton.jit
def _compute_logit_gradient(
    program: tl.tensor,
    attention: tl.tensor,
    x: tl.tensor,
    d_mixed: tl.tensor,
    offsets: tl.tensor,
    d_logits: tl.tensor,
    split_count: tl.tensor,
    node_count: tl.tensor,
    width: tl.tensor,
    R: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
    PRECISION: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Compute d_logits [splits, 2, N, S]. `program` runs over images x tiles of nodes x splits.

    The softmax's Jacobian is linear, so each split applies it to the sum over its own spans of the features.
    """
    tiles, split = tl.cdiv(width, BLOCK_N), program % split_count
    start, n = load_image_span(offsets, program // split_count // tiles, node_count, width)
    first_row = program // split_count % tiles * BLOCK_N
    direction, target = _compute_stacked_rows(BLOCK_N)
    source, target_mask = tl.arange(0, BLOCK_N), (target < n - first_row)[:, None]
    row = (2 * split + direction).to(tl.int64) * node_count + start + first_row + target
    out = d_logits + row[:, None] * width + source[None, :]
    accumulator, mean = tl.zeros((2 * BLOCK_N, BLOCK_N), tl.float32), tl.zeros((2 * BLOCK_N,), tl.float32)
    offset = tl.where(first_row < n, 0, n)
    while offset < n:
        source_mask = source < n - offset
        weights = _load_attention(
            attention, start, n, direction, first_row + target, offset + source, node_count, width
        )
        accumulator, span = tl.zeros((2 * BLOCK_N, BLOCK_N), tl.float32), split
        while span * SPAN < R * H:
            partial_sum = tl.zeros((2 * BLOCK_N, BLOCK_N), tl.float32)  # blocked summation reduces fp32 error
            for inner_offset in range(0, SPAN, BLOCK_D):
                feature = span * SPAN + inner_offset + tl.arange(0, BLOCK_D)
                in_bounds = (feature < R * H)[None, :]
                pointers = _get_pointers(d_mixed, start + first_row, target, direction, feature, R, K, H)
                d_values = tl.load(pointers, target_mask & in_bounds, 0.0)
                values = tl.load(
                    _get_pointers(x, start + offset, source, 0, feature, R, 1, H), source_mask[:, None] & in_bounds, 0.0
                )
                partial_sum = tl.dot(d_values, tl.trans(values), partial_sum, input_precision=PRECISION)
            accumulator += partial_sum
            span += split_count
        mean += tl.sum(weights * accumulator, 1)
        if n > BLOCK_N:  # a single tile stays in registers
            tl.store(out + offset, accumulator, target_mask & source_mask[None, :])
        offset += BLOCK_N

    tl.debug_barrier()
    offset = tl.where(first_row < n, 0, width)
    while offset < width:
        if n > BLOCK_N:
            accumulator = tl.load(out + offset, target_mask & (source < n - offset)[None, :], 0.0)
            tl.debug_barrier()  # the load and the store may assign an element to different threads
        weights = _load_attention(
            attention, start, n, direction, first_row + target, offset + source, node_count, width
        )
        gradient = tl.where(weights == 0, 0.0, weights * (accumulator - mean[:, None]))
        tl.store(out + offset, gradient, target_mask & (source < width - offset)[None, :])
        offset += BLOCK_N


@jit_ragged
def node_mix_bwd_kernel(
    attention: tl.tensor,
    x: tl.tensor,
    d_mixed: tl.tensor,
    offsets: tl.tensor,
    d_x: tl.tensor,
    d_logits: tl.tensor,
    logit_programs: int,
    split_count: int,
    node_count: int,
    width: int,
    R: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
    PRECISION: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Compute `d_logits` in the first `logit_programs` programs and `d_x` in the others.

    They share a launch because on a small batch neither fills the GPU.
    """
    program = tl.program_id(0)
    if program >= logit_programs:
        _compute_state_gradient(
            program - logit_programs, attention, d_mixed, offsets, d_x, node_count, width,
            R, K, H, PRECISION, BLOCK_N, BLOCK_F, BLOCK_K,
        )  # fmt: skip
    elif d_logits is not None:
        _compute_logit_gradient(
            program, attention, x, d_mixed, offsets, d_logits, split_count, node_count, width,
            R, K, H, PRECISION, SPAN, BLOCK_N, BLOCK_D,
        )  # fmt: skip


def launch_node_mix(launcher: KernelLauncher, attention: Tensor, x: Tensor, offsets: Tensor, mixed: Tensor) -> None:
    """Launch `node_mix_fwd_kernel`."""
    image_count, config = offsets.shape[0] - 1, launcher.get_config(node_mix_fwd_kernel, x)
    grid = (image_count * ceil_div(x.shape[1] * x.shape[2], config["BLOCK_F"]),)
    sizes = image_count, *attention.shape[1:], *mixed.shape[1:], launcher.get_precision(x)
    launcher.launch(node_mix_fwd_kernel, grid, attention, x, offsets, mixed, *sizes, **config)


def allocate_split_logit_gradient(launcher: KernelLauncher, attention: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """Allocate d_logits [splits, 2, N, S], with enough splits of the sum over the features to fill the GPU."""
    image_count, (_, node_count, width) = offsets.shape[0] - 1, attention.shape
    config = launcher.get_config(node_mix_bwd_kernel, x)
    span_count, block = ceil_div(x.shape[1] * x.shape[2], config["SPAN"]), config["BLOCK_N"]
    active_programs = min(image_count * ceil_div(width, block), image_count + node_count // block)
    split_count = ceil_div(span_count, ceil_div(span_count * active_programs, _TARGET_PROGRAM_COUNT))
    return attention.new_empty(split_count, 2, node_count, width)


def launch_node_mix_backward(
    launcher: KernelLauncher,
    attention: Tensor,
    x: Tensor,
    d_mixed: Tensor,
    offsets: Tensor,
    d_x: Tensor,
    d_logits: Tensor | None,
) -> None:
    """Launch `node_mix_bwd_kernel`."""
    image_count, config = offsets.shape[0] - 1, launcher.get_config(node_mix_bwd_kernel, x)
    split_count = 0 if d_logits is None else count_splits(d_logits)
    logit_programs = image_count * ceil_div(attention.shape[2], config["BLOCK_N"]) * split_count
    grid = (logit_programs + image_count * ceil_div(x.shape[1] * x.shape[2], config["BLOCK_F"]),)
    sizes = logit_programs, split_count, *attention.shape[1:], *d_mixed.shape[1:], launcher.get_precision(x)
    launcher.launch(node_mix_bwd_kernel, grid, attention, x, d_mixed, offsets, d_x, d_logits, *sizes, **config)
