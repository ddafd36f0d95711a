"""Operations on bounding boxes in (x1, y1, x2, y2) format.

`torchvision.ops` is not used here: it takes a second to import, and its `box_iou` gives NaN for two empty boxes.
"""

import numpy as np
import torch
from torch import Tensor

_MIN_SIDE = 1e-3  # of a normalized box, as a fraction of the image's longer side


def compute_box_sizes[Array: (Tensor, np.ndarray)](boxes: Array) -> Array:
    """Return the widths and heights [..., 2] of `boxes` [..., 4], a tensor or a NumPy array."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_box_area[Array: (Tensor, np.ndarray)](boxes: Array) -> Array:
    """Return the areas [...] of `boxes` [..., 4], a tensor or a NumPy array."""
    return compute_box_sizes(boxes).prod(-1)


def compute_box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the pairwise intersection over union [..., A, B] of `first` [..., A, 4] and `second` [..., B, 4]."""
    first, second = first.unsqueeze(-2), second.unsqueeze(-3)
    sizes = (first[..., 2:].minimum(second[..., 2:]) - first[..., :2].maximum(second[..., :2])).clamp(min=0)
    intersection = sizes[..., 0] * sizes[..., 1]
    return intersection / (compute_box_area(first) + compute_box_area(second) - intersection).clamp(min=1e-12)


def normalize_boxes(boxes: Tensor, image_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Clip `boxes` to their images, divide them by the image's longer side, and give them a minimum size.

    Args:
        boxes: [..., 4] in pixels.
        image_sizes: [..., 2], the width and height of each box's image.

    Returns:
        The normalized boxes, fp32 [..., 4], and the image sizes in the same unit, fp32 [..., 2].
    """
    longer_side = image_sizes.amax(-1, keepdim=True)
    starts, ends = (boxes.clamp(min=0).minimum(torch.cat([image_sizes, image_sizes], -1)) / longer_side).split(2, -1)
    return torch.cat([starts, ends.maximum(starts + _MIN_SIDE)], -1).float(), (image_sizes / longer_side).float()


def sort_descending(values: Tensor) -> tuple[Tensor, Tensor]:
    """Sort the last dimension stably, and return values and indices. ONNX has no sort, but its TopK is stable."""
    if torch.compiler.is_exporting():
        return values.topk(values.shape[-1])
    return values.sort(descending=True, stable=True)


def compute_canonical_order(boxes: Tensor, image_indices: Tensor, tie_breakers: Tensor) -> Tensor:
    """Return the permutation [N] that sorts `boxes` [N, 4] independently of their input order.

    The keys are `image_indices` [N], descending area, the coordinates, and last `tie_breakers` [N].
    """
    order = sort_descending(-tie_breakers)[1]
    for key in (*(-boxes).unbind(1)[::-1], compute_box_area(boxes), -image_indices):
        order = order[sort_descending(key[order])[1]]
    return order
