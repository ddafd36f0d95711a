"""The graph network's input: the boxes of a batch of images, packed together with their features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from aggnn.structures.boxes import compute_box_sizes, compute_canonical_order, normalize_boxes


class Boxes(NamedTuple):
    """One image's input or detected boxes."""

    boxes_xyxy: Tensor  # [n, 4] in pixels
    size: tuple[int, int]  # width and height of their coordinate system
    labels: Tensor  # [n]; 0 lets the model predict the label
    scores: Tensor  # [n]: the probability that each box holds an object

    @classmethod
    def from_arrays(cls, boxes: object, size: tuple[int, int], labels: object = None, scores: object = None) -> "Boxes":
        """Convert the array-likes `boxes`, `labels` and `scores`. Labels default to 0 and scores to 1."""
        xyxy = torch.as_tensor(boxes)
        label_ids = torch.zeros(len(xyxy), dtype=torch.int64) if labels is None else torch.as_tensor(labels)
        return cls(xyxy, size, label_ids, torch.ones(len(xyxy)) if scores is None else torch.as_tensor(scores))

    def clip_to_image(self) -> Tensor:
        """Return the coordinates [n, 4], clipped to the image."""
        return self.boxes_xyxy.clamp(min=0).minimum(self.boxes_xyxy.new_tensor(self.size * 2))

    def has_area(self) -> Tensor:
        """Return the mask [n] of the boxes that cover part of the image. Only those can be detector targets."""
        return (compute_box_sizes(self.clip_to_image()) > 1e-4 * max(self.size)).all(1)


class BoxSlots(NamedTuple):
    """The boxes of B images, with S slots for each. Unused slots hold finite values."""

    boxes: Tensor  # [B, S, 4] in pixels
    labels: Tensor  # [B, S]; 0 lets the model predict the label
    scores: Tensor  # [B, S]
    valid: Tensor  # bool [B, S]: the slots in use, which come first


@dataclass(frozen=True)
class Regions:
    """N boxes of B images, packed without padding.

    They are in canonical order, since the annotation order would leak the relations. Lengths are fractions of the
    image's longer side, which preserves aspect ratios.
    """

    boxes: Tensor  # [N, 4], inside the image and never empty
    extents: Tensor  # [N, 2]: width and height of the region's image
    image_indices: Tensor  # [N]
    offsets: Tensor  # int32 [B + 1]
    max_nodes: int  # an upper bound on the regions of one image; at least 1
    order: Tensor  # [N]: the region's index in its image's `Boxes`
    labels: Tensor  # [N]: the input label, or 0
    presence: Tensor  # [N]: the probability that the box holds an object
    features: Tensor  # [N, width]
    evidence: Tensor  # [N, C - 1]: the detector's label log-probabilities; [N, 0] if it has none
    thumbnails: Tensor  # uint8 [B, T, T, 3]
    canvas_extents: Tensor  # [N, 2]: the width and height that the region's thumbnail covers, padding included
    sources: Sequence[Boxes] = ()  # each image's boxes before packing

    @property
    def counts(self) -> list[int]:
        """The number of regions in each image."""
        return [boxes.boxes_xyxy.shape[0] for boxes in self.sources]

    @property
    def normalized_boxes(self) -> Tensor:
        """The boxes [N, 4] as fractions of the image's width and height."""
        return self.boxes / self.extents.repeat(1, 2)

    @property
    def input_rows(self) -> Tensor:
        """Each region's index [N] in the concatenation of the batch's `Boxes`."""
        return self.order + self.offsets[self.image_indices]

    @property
    def slots(self) -> Tensor:
        """Each region's index [N] among the regions of its image."""
        return torch.arange(self.image_indices.shape[0], device=self.offsets.device) - self.offsets[self.image_indices]

    def get_padded_indices(self) -> tuple[Tensor, Tensor]:
        """Return each image's region indices [B, max_nodes], padded with 0, and the mask of the valid entries."""
        indices = self.offsets[:-1, None] + torch.arange(self.max_nodes, device=self.offsets.device)
        valid = indices < self.offsets[1:, None]
        return indices * valid, valid

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the tensor fields by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Regions":
        """Copy the tensor fields to `device` asynchronously."""
        tensors: dict[str, Any] = {name: x.to(device, non_blocking=True) for name, x in self.get_tensors().items()}
        return replace(self, **tensors)

    def remove_labels(self) -> "Regions":
        """Return the regions as if packed without labels. Labels only order equal boxes, which have equal features."""
        rows = compute_canonical_order(self.boxes, self.image_indices, self.order)
        return replace(self, labels=torch.zeros_like(self.labels), order=self.order[rows], presence=self.presence[rows])


def pack_boxes(images: Sequence[Boxes]) -> Regions:
    """Pack the boxes of `images` into regions without features, on the device of the boxes."""
    counts = torch.tensor([len(image.boxes_xyxy) for image in images])
    indices, offsets = torch.repeat_interleave(counts), functional.pad(counts.cumsum(0), (1, 0)).int()
    boxes, labels = torch.cat([image.boxes_xyxy for image in images]), torch.cat([image.labels for image in images])
    sizes = torch.tensor([image.size for image in images], dtype=torch.float64)[indices]
    sizes, indices, offsets = (x.to(boxes.device, non_blocking=True) for x in (sizes, indices, offsets))
    boxes, extents = normalize_boxes(boxes, sizes)
    rows = compute_canonical_order(boxes, indices, labels)
    boxes, labels, scores = boxes[rows], labels[rows], torch.cat([image.scores for image in images])[rows]
    order, max_nodes, empty = rows - offsets[indices], max(1, int(counts.max())), boxes[:, :0]
    fields = boxes, extents, indices, offsets, max_nodes, order, labels, scores
    return Regions(*fields, features=empty, evidence=empty, thumbnails=empty, canvas_extents=extents, sources=images)


def pack_slots(slots: BoxSlots, sizes: Tensor, keep_padding: bool) -> Regions:
    """Compute `pack_boxes` for `slots` on images of `sizes` [B, 2].

    With `keep_padding`, all shapes are static: the unused slots of image b become image B + b, so that no real region
    attends to them. Without it they are dropped, which reads their count on the host.
    """
    batch_size, slot_count = slots.valid.shape
    images = torch.arange(batch_size, device=sizes.device)[:, None]
    images = images.where(slots.valid, images + batch_size).flatten()
    boxes, extents = (x.flatten(0, 1) for x in normalize_boxes(slots.boxes, sizes[:, None].expand(-1, slot_count, 2)))
    labels, counts = slots.labels.flatten(), slots.valid.sum(1)
    rows = compute_canonical_order(boxes, images, labels)
    if keep_padding or not counts.any():
        counts = torch.cat([counts, slot_count - counts])
    else:
        rows = rows[: int(counts.sum())]
    boxes, extents, images, labels, scores = (x[rows] for x in (boxes, extents, images, labels, slots.scores.flatten()))
    offsets, order = functional.pad(counts.cumsum(0), (1, 0)).int(), rows - images % batch_size * slot_count
    empty = boxes[:, :0]
    return Regions(boxes, extents, images, offsets, slot_count, order, labels, scores, empty, empty, empty, extents)


def encode_box_geometry(boxes: Tensor) -> Tensor:
    """Encode `boxes` [..., 4], as fractions of the image's size, as coordinates and log sizes [..., 6] of order 1."""
    return torch.cat([4 * boxes - 2, compute_box_sizes(boxes).clamp(min=0.01).log() + 1.3], -1)
