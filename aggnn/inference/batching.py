"""Batches of annotated images, and the loaders that build them for training and evaluation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image

from aggnn.config import NO_BACKBONE
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import Boxes, Regions, pack_boxes
from aggnn.model.vision.base import ImageBatch, ResizeTransform
from aggnn.runtime.profiling import record_range
from aggnn.structures.scene_graph import SceneGraph

_BLANK_IMAGE = Image.new("RGB", (1, 1))


@dataclass(frozen=True)
class Batch:
    """Annotated images, with either their pixels or the cached regions of their boxes."""

    graphs: Sequence[SceneGraph]
    images: ImageBatch  # without pixels if `cached_regions` is set
    cached_regions: Regions | None = None

    @property
    def boxes(self) -> list[Boxes]:
        return list(map(get_annotated_boxes, self.graphs))

    def with_feature_maps(self, model: SceneGraphModel) -> "Batch":
        """Return the batch with the feature maps of `model`, so that region extraction and detection share them."""
        return self if self.cached_regions else Batch(self.graphs, model.vision.attach_feature_maps(self.images))

    def extract_regions(self, model: SceneGraphModel) -> Regions:
        """Return the regions of the annotated boxes, on the device of `model`."""
        cached = self.cached_regions
        return cached.to(model.device) if cached else model.vision.extract_regions(self.images, self.boxes)


BatchLoader = Callable[[Sequence[SceneGraph]], Batch]  # holds no model, so it can be sent to a worker process


@dataclass(frozen=True)
class ImageLoader:
    """Loads and resizes the images of a batch. With `read_pixels=False`, it substitutes blank images."""

    transform: ResizeTransform
    read_pixels: bool = True

    @record_range("load")
    def __call__(self, graphs: Sequence[SceneGraph]) -> Batch:
        """Load `graphs`, whose `path` and `size` must be resolved."""
        load_image = self.transform.load_image
        images = [load_image(x.path, x.upright)[0] if self.read_pixels and x.path else _BLANK_IMAGE for x in graphs]
        return Batch(graphs, self.transform.stack_images(images, [graph.size for graph in graphs if graph.size]))


@dataclass(frozen=True)
class ZeroFeatureLoader:
    """Builds regions with all-zero features and evidence, for training without images."""

    feature_dim: int
    evidence_dim: int

    def __call__(self, graphs: Sequence[SceneGraph]) -> Batch:
        regions = pack_boxes(list(map(get_annotated_boxes, graphs)))
        thumbnails = torch.zeros(len(graphs), 1, 1, 3, dtype=torch.uint8)
        features, evidence = (torch.zeros(len(regions.boxes), width) for width in (self.feature_dim, self.evidence_dim))
        regions = replace(regions, features=features, evidence=evidence, thumbnails=thumbnails)
        return Batch(graphs, ImageBatch(torch.empty(0), [], [boxes.size for boxes in regions.sources]), regions)


def create_image_loader(model: SceneGraphModel) -> BatchLoader:
    """Create the loader for `model`. It reads no image file if the model has no backbone."""
    return ImageLoader(model.vision.transform, read_pixels=model.settings.vision.backbone != NO_BACKBONE)


def get_annotated_boxes(graph: SceneGraph) -> Boxes:
    """Return the ground-truth boxes and labels of `graph`, whose `size` must be resolved."""
    assert graph.size is not None
    return Boxes.from_arrays(graph.boxes, graph.size, graph.labels)
