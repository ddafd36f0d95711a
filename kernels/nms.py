"""Exact greedy per-class NMS with a fixed output size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import launch_kernel


@triton.jit(do_not_specialize=["box_count", "max_count"])
def nms_fwd_kernel(
    boxes: tl.tensor,
    labels: tl.tensor,
    scores: tl.tensor,
    indices: tl.tensor,
    valid: tl.tensor,
    box_count: int,
    max_count: int,
    IOU_THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Select up to `max_count` boxes, one per iteration, with an image's boxes in registers. Grid: images."""
    image, slot = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    mask, row = slot < box_count, image * box_count + slot
    x1, y1 = tl.load(boxes + 4 * row, mask, 0.0), tl.load(boxes + 4 * row + 1, mask, 0.0)
    x2, y2 = tl.load(boxes + 4 * row + 2, mask, 0.0), tl.load(boxes + 4 * row + 3, mask, 0.0)
    area, class_index = (x2 - x1) * (y2 - y1), tl.load(labels + row, mask, 0)
    score = tl.load(scores + row, mask, -1.0)
    score = tl.where(score >= 0, score, -1.0)  # NaN must not reach the reduction, whose index is an address
    rank = 0
    while rank < max_count:
        best_score, best = tl.max(score, 0, return_indices=True, return_indices_tie_break_left=True)
        tl.store(indices + image * max_count + rank, best)
        tl.store(valid + image * max_count + rank, best_score >= 0)
        best_row = image * box_count + best
        best_x1, best_y1 = tl.load(boxes + 4 * best_row), tl.load(boxes + 4 * best_row + 1)
        best_x2, best_y2 = tl.load(boxes + 4 * best_row + 2), tl.load(boxes + 4 * best_row + 3)
        overlap_x = tl.maximum(tl.minimum(x2, best_x2) - tl.maximum(x1, best_x1), 0.0)
        overlap_y = tl.maximum(tl.minimum(y2, best_y2) - tl.maximum(y1, best_y1), 0.0)
        intersection = overlap_x * overlap_y
        union = area + (best_x2 - best_x1) * (best_y2 - best_y1) - intersection
        is_duplicate = (intersection > IOU_THRESHOLD * union) & (class_index == tl.load(labels + best_row))
        score = tl.where(is_duplicate | (slot == best), -1.0, score)
        rank += 1


def launch_nms(
    boxes: Tensor, labels: Tensor, scores: Tensor, iou_threshold: float, max_count: int
) -> tuple[Tensor, Tensor]:
    """Compute `aggnn.model.nms.apply_nms` in one launch."""
    batch_size, box_count = scores.shape
    indices, valid = (scores.new_empty(batch_size, max_count, dtype=dtype) for dtype in (torch.int64, torch.bool))
    inputs, block = (x.contiguous() for x in (boxes, labels, scores)), max(32, triton.next_power_of_2(box_count))
    arguments = *inputs, indices, valid, box_count, max_count, iou_threshold, block
    with torch.cuda.device_of(scores):
        # A single warp reduces with shuffles alone.
        launch_kernel(nms_fwd_kernel, (batch_size,), *arguments, num_warps=max(1, block // 256))
    return indices, valid
