"""Eq. 5: the softmax over each image's nodes in both directions, from input scores or from pairwise projections.

Pairwise scores are computed where they are used, so neither they nor their n x n x 64 hidden layer are materialized.
"""

import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import KernelLauncher
from aggnn.kernels.lstm import compute_tanh
from aggnn.kernels.ragged import find_node_span, jit_ragged
from aggnn.ops.backends.base import ATTENTION_WIDTH

WIDTH = tl.constexpr(ATTENTION_WIDTH)


@triton.jit
def _compute_pair_hidden(
    projection: tl.tensor, node: tl.tensor, others: tl.tensor, edge_mask: tl.tensor, role: tl.tensor, FAST: tl.constexpr
) -> tl.tensor:
    """Compute the hidden layer [others, 64] of the edges of `node`, which is their subject (`role` 0) or object (1)."""
    unit = tl.arange(0, WIDTH)
    own = tl.load(projection + (2 * node + role) * WIDTH + unit).to(tl.float32)
    other = tl.load(projection + (2 * others + 1 - role)[:, None] * WIDTH + unit[None, :], edge_mask[:, None], 0.0)
    return compute_tanh(own[None, :] + other.to(tl.float32), FAST)


@triton.jit
def _compute_logits(
    scores: tl.tensor,
    projection: tl.tensor,
    vector: tl.tensor,
    node: tl.tensor,
    start: tl.tensor,
    slot: tl.tensor,
    edge_mask: tl.tensor,
    direction: tl.tensor,
    width: tl.tensor,
    FAST: tl.constexpr,
) -> tl.tensor:
    """Compute a block of the row (`direction` 0) or column (1) of scores of `node`, with -inf outside `edge_mask`."""
    if scores is None:
        weights = tl.load(vector + tl.arange(0, WIDTH)).to(tl.float32)
        x = tl.sum(
            _compute_pair_hidden(projection, node, start + slot, edge_mask, direction, FAST) * weights[None, :], 1
        )
    else:
        index = tl.where(direction == 0, node * width + slot, (start + slot) * width + node - start)
        x = tl.load(scores + index, edge_mask, 0.0).to(tl.float32)
    return tl.where(edge_mask, x, float("-inf"))


@jit_ragged
def softmax_fwd_kernel(
    scores: tl.tensor,
    projection: tl.tensor,
    vector: tl.tensor,
    offsets: tl.tensor,
    attention: tl.tensor,
    image_count: int,
    node_count: int,
    width: int,
    FAST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute attention [2, N, S] from `scores`, or from `projection` and `vector`. Grid: nodes, 2 directions."""
    node, direction = tl.program_id(0).to(tl.int64), tl.program_id(1)
    start, n, is_valid = find_node_span(offsets, node, image_count, node_count, width)

    row_max, row_sum, offset = float("-inf"), 0.0, 0
    while offset < n:
        slot = offset + tl.arange(0, BLOCK)
        edge_mask = (slot < n) & (start + slot != node)
        x = _compute_logits(scores, projection, vector, node, start, slot, edge_mask, direction, width, FAST)
        new_max = tl.maximum(row_max, tl.max(x))
        shift = tl.where(new_max == float("-inf"), 0.0, new_max)
        row_sum = row_sum * tl.exp(row_max - shift) + tl.sum(tl.exp(x - shift))
        row_max = new_max
        offset += BLOCK

    # A row of -inf attends to nothing.
    row_max, row_sum = tl.where(row_max == float("-inf"), 0.0, row_max), tl.where(row_sum == 0, 1.0, row_sum)
    row = attention + (direction.to(tl.int64) * node_count + node) * width
    offset = 0
    while offset < width:
        slot = offset + tl.arange(0, BLOCK)
        weights = tl.where(is_valid, tl.zeros((BLOCK,), tl.float32), float("nan"))
        if offset < n:
            edge_mask = (slot < n) & (start + slot != node)
            x = _compute_logits(scores, projection, vector, node, start, slot, edge_mask, direction, width, FAST)
            weights = tl.where(edge_mask, tl.exp(x - row_max) / row_sum, 0.0)
        tl.store(row + slot, weights, slot < width)
        offset += BLOCK


@triton.jit
def _compute_score_gradient(
    d_logits: tl.tensor,
    node: tl.tensor,
    start: tl.tensor,
    slot: tl.tensor,
    edge_mask: tl.tensor,
    split_count: tl.tensor,
    node_count: tl.tensor,
    width: tl.tensor,
    BLOCK_P: tl.constexpr,
) -> tuple:
    """Return the gradients of part of a node's row of scores and of its column, from d_logits [splits, 2, N, S].

    Each score enters one softmax of each direction.
    """
    d_row = tl.zeros((BLOCK_P, slot.shape[0]), tl.float32)
    d_column, direction_stride, offset = d_row, tl.cast(node_count, tl.int64) * width, 0
    while offset < split_count:
        split = (offset + tl.arange(0, BLOCK_P))[:, None]
        mask, base = (split < split_count) & edge_mask[None, :], d_logits + 2 * split * direction_stride
        own, other = base + (node * width + slot)[None, :], base + ((start + slot) * width + node - start)[None, :]
        d_row += tl.load(own, mask, 0.0) + tl.load(other + direction_stride, mask, 0.0)
        d_column += tl.load(own + direction_stride, mask, 0.0) + tl.load(other, mask, 0.0)
        offset += BLOCK_P
    return tl.sum(d_row, 0), tl.sum(d_column, 0)


@jit_ragged
def softmax_bwd_kernel(
    d_logits: tl.tensor,
    offsets: tl.tensor,
    d_scores: tl.tensor,
    split_count: int,
    image_count: int,
    node_count: int,
    width: int,
    BLOCK: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Sum the partial gradients in `d_logits` into d_scores [N, S]. Grid: nodes."""
    node = tl.program_id(0).to(tl.int64)
    start, n, is_valid = find_node_span(offsets, node, image_count, node_count, width)
    offset = 0
    while offset < width:
        slot = offset + tl.arange(0, BLOCK)
        edge_mask = (slot < n) & (start + slot != node)
        d_row, _ = _compute_score_gradient(
            d_logits, node, start, slot, edge_mask, split_count, node_count, width, BLOCK_P
        )
        tl.store(d_scores + node * width + slot, tl.where(is_valid, d_row, float("nan")), slot < width)
        offset += BLOCK


@jit_ragged
def pair_attention_bwd_kernel(
    projection: tl.tensor,
    vector: tl.tensor,
    d_logits: tl.tensor,
    offsets: tl.tensor,
    d_projection: tl.tensor,
    d_vector: tl.tensor,
    weight: tl.tensor,
    gain: tl.tensor,
    d_query: tl.tensor,
    split_count: int,
    image_count: int,
    node_count: int,
    width: int,
    H: tl.constexpr,
    FAST: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Compute the gradients of the pairwise scorer. Grid: nodes.

    Each node gathers its own gradient, so no atomics are needed. H is 0 if `d_query` is None.
    """
    node = tl.program_id(0).to(tl.int64)
    start, n, is_valid = find_node_span(offsets, node, image_count, node_count, width)
    d_subjects = tl.zeros((BLOCK, WIDTH), tl.float32)
    d_objects, d_weights, offset = d_subjects, d_subjects, 0
    while offset < n:
        slot = offset + tl.arange(0, BLOCK)
        edge_mask = (slot < n) & (start + slot != node)
        as_subject = _compute_pair_hidden(projection, node, start + slot, edge_mask, 0, FAST)
        as_object = _compute_pair_hidden(projection, node, start + slot, edge_mask, 1, FAST)
        d_row, d_column = _compute_score_gradient(
            d_logits, node, start, slot, edge_mask, split_count, node_count, width, BLOCK_P
        )
        d_subjects += d_row[:, None] * (1 - as_subject * as_subject)
        d_objects += d_column[:, None] * (1 - as_object * as_object)
        d_weights += d_row[:, None] * as_subject
        offset += BLOCK
    unit = tl.arange(0, WIDTH)
    weights = tl.where(is_valid, tl.load(vector + unit).to(tl.float32), float("nan"))
    d_subject, d_object = tl.sum(d_subjects, 0) * weights, tl.sum(d_objects, 0) * weights
    tl.store(d_projection + 2 * node * WIDTH + unit, d_subject)
    tl.store(d_projection + (2 * node + 1) * WIDTH + unit, d_object)
    tl.store(d_vector + node * WIDTH + unit, tl.sum(d_weights, 0))

    if H:
        for first_column in range(0, H, BLOCK_H):
            column = first_column + tl.arange(0, BLOCK_H)
            rows, mask = weight + unit[:, None] * H + column[None, :], (column < H)[None, :]
            terms = d_subject[:, None] * tl.load(rows, mask, 0.0) + d_object[:, None] * tl.load(
                rows + WIDTH * H, mask, 0.0
            )
            accumulator = tl.sum(terms, 0)
            if gain is not None:
                accumulator = accumulator * tl.load(gain) + tl.load(d_query + node * H + column, column < H)
            tl.store(d_query + node * H + column, accumulator, column < H)


def count_splits(d_logits: Tensor) -> int:
    """Return the number of partial sums in d_logits [splits, 2, N, S], or 1 for [2, N, S]."""
    return d_logits.shape[0] if d_logits.ndim == 4 else 1


def launch_softmax(launcher: KernelLauncher, scores: Tensor, offsets: Tensor, attention: Tensor) -> None:
    """Launch `softmax_fwd_kernel` on scores [N, S]."""
    arguments = scores, None, None, offsets, attention, offsets.shape[0] - 1, *scores.shape, False
    launcher.launch_configured(softmax_fwd_kernel, scores, (scores.shape[0], 2), *arguments)


def launch_softmax_backward(launcher: KernelLauncher, d_logits: Tensor, offsets: Tensor, d_scores: Tensor) -> None:
    """Launch `softmax_bwd_kernel`."""
    sizes = count_splits(d_logits), offsets.shape[0] - 1, *d_scores.shape
    launcher.launch_configured(softmax_bwd_kernel, d_scores, d_scores.shape[:1], d_logits, offsets, d_scores, *sizes)


def launch_pair_attention(
    launcher: KernelLauncher, projection: Tensor, vector: Tensor, offsets: Tensor, attention: Tensor
) -> None:
    """Launch `softmax_fwd_kernel` on the pairwise scores of `projection` and `vector`."""
    sizes = offsets.shape[0] - 1, *attention.shape[1:]
    arguments = None, projection, vector, offsets, attention, *sizes, launcher.uses_fast_math(vector)
    launcher.launch_configured(softmax_fwd_kernel, vector, (sizes[1], 2), *arguments)


def launch_pair_scorer_backward(
    launcher: KernelLauncher,
    inputs: tuple[Tensor, ...],
    weight: Tensor | None = None,
    gain: Tensor | None = None,
    d_query: Tensor | None = None,
) -> None:
    """Launch `pair_attention_bwd_kernel`. `inputs` are its first six arguments."""
    _, vector, d_logits, offsets, *_ = inputs
    hidden = 0 if weight is None else weight.shape[1]
    sizes = count_splits(d_logits), offsets.shape[0] - 1, *d_logits.shape[-2:], hidden
    arguments = *inputs, weight, gain, d_query, *sizes, launcher.uses_fast_math(vector)
    launcher.launch_configured(pair_attention_bwd_kernel, vector, (sizes[2],), *arguments)
