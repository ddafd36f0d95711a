"""Features of the pixels between two boxes, for predicates that neither box shows, such as a cord. Not in the paper."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from aggnn.model.regions import Regions
from aggnn.structures.boxes import compute_box_sizes

_STRIP_LENGTH, _STRIP_WIDTH = 6, 16  # in sample points
_FILTER_COUNT = 8


class SurroundingsEncoder(nn.Module):
    """Encodes a strip of the thumbnail that spans the gap between a pair's boxes and is as wide as the smaller box.

    Filter responses are max-pooled across the strip. A line along the strip therefore responds at every position,
    whatever its offset, and a line that only crosses it responds at few.
    """

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.filters = nn.Linear(6, _FILTER_COUNT)
        self.output = nn.Linear((_STRIP_LENGTH + 1) * _FILTER_COUNT, hidden, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, regions: Regions, pairs: Tensor) -> Tensor:
        """Compute features [K, hidden] for `pairs` [K, 2] of `regions`."""
        with torch.autocast(pairs.device.type, enabled=False):
            colors = _sample_strips(regions, pairs)
        contrasts = colors - colors.mean(2, keepdim=True)
        responses = self.filters(torch.cat([colors / 128 - 1, contrasts / 16], 3)).amax(2).relu()
        return self.output(torch.cat([responses.flatten(1), responses.amin(1)], 1))


def _sample_strips(regions: Regions, pairs: Tensor) -> Tensor:
    """Sample the colors [K, length, width, 3], in [0, 255], of the strips of `pairs` [K, 2] of `regions`."""
    boxes, side = regions.boxes[pairs], regions.thumbnails.shape[1]
    centers, half_sizes = (boxes[..., 2:] + boxes[..., :2]) / 2, compute_box_sizes(boxes) / 2
    line = centers[:, 1] - centers[:, 0] + 1e-6
    # The fraction of the line between the centers that lies inside each box. For overlapping boxes, its middle remains.
    inside = (half_sizes / line.abs().clamp(min=1e-6)[:, None]).amin(2).clamp(max=0.45)
    steps = (torch.arange(_STRIP_LENGTH, device=line.device) + 0.5) / _STRIP_LENGTH
    along = inside[:, :1] + steps * (1 - inside.sum(1, keepdim=True))
    normal = functional.normalize(torch.stack([-line[:, 1], line[:, 0]], 1)) * half_sizes.mean(2).amin(1, keepdim=True)
    across = torch.linspace(-1, 1, _STRIP_WIDTH, device=line.device)[:, None] * normal[:, None]
    points = (centers[:, :1] + along[..., None] * line[:, None])[:, :, None] + across[:, None]

    pixels = (points / regions.canvas_extents[pairs[:, 0], None, None] * side).clamp(0.5, side - 0.5)
    x, y = pixels[..., 0], pixels[..., 1] + side * regions.image_indices[pairs[:, 0], None, None]
    atlas = regions.thumbnails.flatten(0, 1).permute(2, 0, 1)[None].float()  # the thumbnails, stacked vertically
    grid = torch.stack([x / side, y / atlas.shape[2]], 3).flatten(1, 2)[None] * 2 - 1
    colors = functional.grid_sample(atlas, grid, align_corners=False)[0].permute(1, 2, 0)
    return colors.unflatten(1, (_STRIP_LENGTH, _STRIP_WIDTH))
