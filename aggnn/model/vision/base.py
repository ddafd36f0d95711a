"""The input format of backbones and detectors, and their interfaces.

Every model has a `RegionExtractor`. A caller that needs more tests for one of the interfaces derived from it:

* `Detector`: SGDet and the detector stage.
* `StaticDetector`: detection inside a CUDA graph or an ONNX file.
* `ProposalDetector`: training together with the graph network.
* `OpenVocabularyDetector`: classes outside the training vocabulary.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from aggnn.config import VisionSettings
from aggnn.data.image_io import load_image
from aggnn.model.novel_classes import NovelClasses
from aggnn.model.regions import Boxes, BoxSlots, Regions, pack_boxes
from aggnn.runtime.device_config import DeviceConfig
from aggnn.runtime.profiling import record_range

_THUMBNAIL_SIDE = 96  # approximate, since the downsampling factor is an integer

FeatureMaps = dict[str, Tensor]  # the first dimension of each is the batch


@dataclass(frozen=True)
class ImageBatch:
    """B images, each resized and padded to the same square, so that its features do not depend on the others."""

    pixels: Tensor  # uint8 [B, S, S, 3]
    resized_sizes: list[tuple[int, int]]  # width and height without the padding
    sizes: list[tuple[int, int]]  # width and height of the boxes' coordinate systems
    feature_maps: FeatureMaps = field(default_factory=dict)  # see `RegionExtractor.attach_feature_maps`
    thumbnails: Tensor | None = None  # `Regions.thumbnails`, if the feature cache supplies them instead of `pixels`


class ResizeTransform(NamedTuple):
    """The resizing and padding of an image to a square network input."""

    side: int
    stretch: bool = False  # change the aspect ratio instead of padding
    padding: tuple[int, int, int] = (124, 116, 104)  # ImageNet's mean color

    def load_image(self, source: Path | Image.Image | BytesIO, upright: bool) -> tuple[Image.Image, tuple[int, int]]:
        """Return `source` resized, and its original size. With `upright`, apply its EXIF orientation."""
        return load_image(source, upright, self.side, self.stretch)

    def stack_images(self, images: Sequence[Image.Image], sizes: Sequence[tuple[int, int]]) -> ImageBatch:
        """Pad and stack `images` from `load_image`. `sizes` are those of the boxes' coordinate systems."""
        pixels = np.empty((len(images), self.side, self.side, 3), np.uint8)
        padding_row = np.full((self.side, 3), self.padding, np.uint8)
        for canvas, image in zip(pixels, images, strict=True):
            canvas[: image.height, : image.width] = np.asarray(image)
            canvas[: image.height, image.width :], canvas[image.height :] = padding_row[image.width :], padding_row
        return ImageBatch(torch.from_numpy(pixels), [image.size for image in images], list(sizes))

    def get_canvas_extents(self, extents: Tensor) -> Tensor:
        """Return the square's width and height [..., 2] for images of `extents` [..., 2], in the units of `Regions`."""
        return extents if self.stretch else torch.ones_like(extents)


def compute_thumbnails(pixels: Tensor) -> Tensor:
    """Downsample `pixels`, uint8 [B, S, S, 3], to `Regions.thumbnails`."""
    factor = max(1, round(pixels.shape[1] / _THUMBNAIL_SIDE))
    return nn.functional.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), factor).round().byte().permute(0, 2, 3, 1)


class ProposalSamples(NamedTuple):
    """The result of one training step of a `ProposalDetector`."""

    losses: dict[str, Tensor]  # means over the images
    regions: Regions  # the sampled proposals, with the labels of their matched boxes
    matches: Tensor  # [N]: the matched box's index in its image, or -1


class Detections(NamedTuple):
    """One image's detections, by descending score."""

    output: Boxes  # with the detector's own labels and scores
    graph_input: Boxes  # with the labels and scores that the graph network receives


class RegionExtractor(nn.Module, ABC):
    """Computes the features of input boxes."""

    feature_width: int  # of `Regions.features`
    evidence_width = 0  # of `Regions.evidence`
    has_mlp = False  # whether the features already pass through a trainable MLP
    has_static_backbone = True  # whether `run_backbone` runs the same operations for images of any aspect ratio
    cached_map_names: tuple[str, ...] = ()  # small feature maps that are constant in training and suffice for detection
    frozen_dtype = torch.float32  # of the modules that do not train

    def __init__(self, settings: VisionSettings, transform: ResizeTransform) -> None:
        super().__init__()
        self.settings, self.transform = settings, transform

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.buffers()).device

    @abstractmethod
    def compute_feature_maps(self, pixels: Tensor) -> FeatureMaps:
        """Run the backbone on `pixels`, uint8 [B, height, width, 3]."""

    @abstractmethod
    def extract_roi_features(self, images: ImageBatch, regions: Regions) -> Regions:
        """Return `regions`, which may have the padding of `pack_slots`, with features from the maps of `images`."""

    def select_frozen_dtype(self, device_config: DeviceConfig) -> torch.dtype:
        """Return the dtype for `freeze_weights` under `device_config`."""
        return device_config.get_frozen_dtype(self.settings.bf16)

    def freeze_weights(self, dtype: torch.dtype) -> None:
        """Let `compute_feature_maps` use inference-only layers in `dtype`, until the module next trains."""
        self.frozen_dtype = dtype

    def get_cache_key_tensors(self) -> list[Tensor]:
        """Return the weights that determine the regions of input boxes and the maps in `cached_map_names`."""
        return list(self.state_dict().values())

    def extract_regions(self, images: ImageBatch, boxes: Sequence[Boxes]) -> Regions:
        """Compute the regions of `boxes`, which has one entry for each of `images`."""
        images = self.attach_feature_maps(images)
        with record_range("box features"):
            return self.attach_thumbnails(images, self.extract_roi_features(images, pack_boxes(boxes).to(self.device)))

    def attach_thumbnails(self, images: ImageBatch, regions: Regions) -> Regions:
        """Return `regions` with the thumbnails of `images`."""
        thumbnails = compute_thumbnails(images.pixels) if images.thumbnails is None else images.thumbnails
        canvas_extents = self.transform.get_canvas_extents(regions.extents)
        return replace(regions, thumbnails=thumbnails.to(self.device), canvas_extents=canvas_extents)

    def attach_feature_maps(
        self, images: ImageBatch, network: Callable[[Tensor], FeatureMaps] | None = None
    ) -> ImageBatch:
        """Return `images` with feature maps, which later calls reuse. `network` replaces `compute_feature_maps`."""
        if images.feature_maps:
            return images
        with record_range("backbone"):
            return replace(images, feature_maps=self.run_backbone(images, network or self.compute_feature_maps))

    def run_backbone(self, images: ImageBatch, network: Callable[[Tensor], FeatureMaps]) -> FeatureMaps:
        """Apply `network` to the pixels of `images`."""
        return network(images.pixels)


class Detector(RegionExtractor):
    """An extractor that also detects objects. Its methods take images that have their feature maps."""

    @abstractmethod
    def detect_objects(self, images: ImageBatch) -> list[Detections]:
        """Detect the objects in each of `images`. This synchronizes with the host."""

    @abstractmethod
    def compute_losses(self, images: ImageBatch, targets: Sequence[Boxes], annotated: Tensor) -> dict[str, Tensor]:
        """Compute the detection losses against `targets`, as means over `images`.

        `annotated` [C] is each class's weight as a negative, and 0 if the dataset does not annotate it. A target of
        such a class is a pseudo-label, with the score that the detector should keep.
        """


class StaticDetector(Detector):
    """A detector with static output shapes and no host synchronization."""

    @abstractmethod
    def detect_static(
        self, feature_maps: FeatureMaps, sizes: Tensor, slot_count: int | None = None
    ) -> tuple[BoxSlots, Tensor, Tensor]:
        """Detect the objects in the `feature_maps` of images of `sizes` [B, 2].

        `slot_count` bounds S, and defaults to `vision.detections`.

        Returns:
            The detections after NMS, by descending score, their features [B, S, width] and evidence [B, S, C - 1].
        """

    def detect_objects(self, images: ImageBatch) -> list[Detections]:
        slots = self.detect_static(images.feature_maps, torch.tensor(images.sizes, device=self.device))[0]
        rows = zip(images.sizes, *slots, strict=True)
        outputs = (
            Boxes(boxes[valid], size, labels[valid], scores[valid]) for size, boxes, labels, scores, valid in rows
        )
        return [Detections(output, output) for output in outputs]


class ProposalDetector(Detector):
    """A detector that can train together with the graph network, which can take its sampled proposals as nodes."""

    @abstractmethod
    def sample_proposals(
        self, images: ImageBatch, targets: Sequence[Boxes], annotated: Tensor | None = None
    ) -> ProposalSamples:
        """Sample proposals and compute `compute_losses` on them. `annotated` defaults to all classes."""

    def compute_losses(self, images: ImageBatch, targets: Sequence[Boxes], annotated: Tensor) -> dict[str, Tensor]:
        return self.sample_proposals(images, targets, annotated).losses


class OpenVocabularyDetector(Detector):
    """A detector whose classes are text queries."""

    @property
    @abstractmethod
    def class_bias(self) -> Tensor:
        """The trainable bias [C - 1] of the class logits."""

    @abstractmethod
    def embed_novel_classes(self, names: Sequence[str]) -> NovelClasses:
        """Encode `names` as queries, and find the nearest known classes of each."""

    @abstractmethod
    def attach_novel_classes(self, novel_classes: NovelClasses) -> Self:
        """Return a shallow copy that also detects `novel_classes`, with the labels after its own."""
