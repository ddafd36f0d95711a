"""Non-maximum suppression with static output shapes."""

import torch
from torch import Tensor

from aggnn.model.fusion import is_fusion_enabled
from aggnn.structures.boxes import compute_box_iou


def apply_nms(
    boxes: Tensor, labels: Tensor, scores: Tensor, iou_threshold: float, max_count: int
) -> tuple[Tensor, Tensor]:
    """Run exact greedy per-class NMS on each image, without host synchronization.

    Args:
        boxes: fp32 [B, n, 4].
        labels: int64 [B, n].
        scores: fp32 [B, n]. A box with a negative or NaN score is ignored. Of equal scores, the first wins.
        iou_threshold: a selected box suppresses those of its class with a higher IoU.
        max_count: the number of output slots for each image.

    Returns:
        The selected indices, int64 [B, max_count] by descending score, and a bool mask of the slots that are in use.
        The other slots hold index 0.
    """
    if is_fusion_enabled(boxes.device):
        from aggnn.kernels.nms import launch_nms

        return launch_nms(boxes, labels, scores, iou_threshold, max_count)
    batch_size, box_count = scores.shape
    slots, images = (torch.arange(count, device=boxes.device) for count in (box_count, batch_size))
    conflicts = (compute_box_iou(boxes, boxes) > iou_threshold) & (labels[:, :, None] == labels[:, None])
    conflicts = conflicts | (slots[:, None] == slots)
    remaining, selections = scores.where(scores >= 0, -1), []
    for _ in range(max_count):
        selections.append(best := remaining.max(1))
        remaining = remaining.masked_fill(conflicts[images, best.indices], -1)
    best_scores, indices = (torch.stack(column, 1) for column in zip(*selections, strict=True))
    return indices, best_scores >= 0
