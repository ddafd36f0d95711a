"""RoIAlign for inference on a CPU."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_MAX_CHUNK_TAPS = 2**22


def roi_align_cpu(feature_map: Tensor, boxes: Tensor, image_indices: Tensor, grid: int) -> Tensor:
    """Compute torchvision's `roi_align(aligned=True)`: [N, C, grid, grid].

    An output cell is a weighted sum of a few feature vectors, which `embedding_bag` computes on all cores. torchvision
    recomputes the weights for every channel, on one core.

    Args:
        feature_map: [B, C, H, W].
        boxes: [N, 4] in the units of the feature map.
        image_indices: [N].
        grid: the output's height and width.
    """
    _, channels, height, width = feature_map.shape
    if not len(boxes):
        return feature_map.new_zeros(0, channels, grid, grid)
    table, cells = feature_map.permute(0, 2, 3, 1).reshape(-1, channels), []
    rows, row_weights = _compute_taps(boxes[:, 1::2], grid, height)
    columns, column_weights = _compute_taps(boxes[:, ::2], grid, width)
    rows = (rows + height * image_indices.long()[:, None, None]) * width
    for chunk in torch.arange(len(boxes)).split(max(1, _MAX_CHUNK_TAPS // (rows[0].numel() * columns[0].numel()))):
        weights = (row_weights[chunk, :, None, :, None] * column_weights[chunk, None, :, None, :]).flatten(3)
        indices = (rows[chunk, :, None, :, None] + columns[chunk, None, :, None, :]).flatten()
        nonzero, counts = weights.flatten().nonzero()[:, 0], weights.count_nonzero(3).flatten()
        indices, weights, offsets = indices[nonzero], weights.flatten()[nonzero], counts.cumsum(0) - counts
        cells.append(functional.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights))
    return (torch.cat(cells) if cells[1:] else cells[0]).view(-1, grid, grid, channels).permute(0, 3, 1, 2)


def _compute_taps(spans: Tensor, grid: int, length: int) -> tuple[Tensor, Tensor]:
    """Return each cell's input indices and their weights, both [N, grid, taps], for `spans` [N, 2] on one axis."""
    size = ((spans[:, 1] - spans[:, 0]) / grid)[:, None, None]
    samples, max_samples = size.ceil(), max(1, math.ceil(size.max()))
    steps = torch.arange(max_samples)
    points = spans[:, :1, None] - 0.5 + size * (torch.arange(grid)[:, None] + (steps + 0.5) / samples.clamp(min=1))
    point_weights = ((steps < samples) & (points >= -1) & (points <= length)) / samples.clamp(min=1)
    points = points.clamp(0, length - 1)
    indices = points[..., :1].long() + torch.arange(max_samples + 1)
    weights = ((1 - (points[..., None] - indices[:, :, None]).abs()).clamp(min=0) * point_weights[..., None]).sum(2)
    return indices.clamp(max=length - 1), weights
