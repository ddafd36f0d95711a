"""The losses of the detector stage and the graph stage.

Each loss is a sum of per-image losses, so splitting a batch into micro-batches or shards does not change its gradient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from aggnn.inference.batching import Batch
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import Boxes, Regions
from aggnn.model.vision.base import ImageBatch, ProposalDetector
from aggnn.runtime.profiling import record_range
from aggnn.structures.scene_graph import SceneGraph
from aggnn.training.datasets import Supervision
from aggnn.training.pair_sampling import GraphTargets, sample_targets

_MASKED_LOGIT = -1e4
_DATASET_BIAS_SCALE = 10  # so that the bias reaches several nats within the first epoch

PseudoLabels = Mapping[SceneGraph, Boxes]  # the `--init` run's detections of the classes that the dataset omits


@dataclass(frozen=True)
class MicroBatch:
    """A `batch` with one generator per image in `rngs`, seeded independently of the rank that loads it."""

    batch: Batch
    rngs: Sequence[np.random.Generator]


class DetectorLoss(nn.Module):
    """The detection losses of `model`, for the classes in `supervision` and the boxes in `pseudo_labels`."""

    def __init__(
        self, model: SceneGraphModel, supervision: Supervision | None = None, pseudo_labels: PseudoLabels | None = None
    ) -> None:
        super().__init__()
        self.model, self.stage, self.pseudo_labels = model, model.settings.detector_stage, pseudo_labels or {}
        self.supervision, self.learning_rate = supervision or Supervision.from_datasets(model), self.stage.learning_rate

    def get_parameter_groups(self) -> list[tuple[nn.Module, float]]:
        """Return each trainable module with its learning rate."""
        return [(self.model.vision, self.learning_rate)]

    def forward(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """Return the detection losses by name, each summed over the images of `micro_batch`."""
        images, targets = micro_batch.batch.images, _collect_targets(micro_batch.batch, self.pseudo_labels)
        if self.stage.mirror:  # valid only in this stage: a flip would invalidate predicates such as "left of"
            images, targets = flip_horizontally(images, targets, [rng.random() < 0.5 for rng in micro_batch.rngs])
        images = self.model.vision.attach_feature_maps(images)
        with record_range("detector"):
            class_weights = self.supervision.class_weights[micro_batch.batch.graphs[0].dataset_index]
            losses = self.model.detector.compute_losses(images, targets, class_weights)
            return {name: mean * len(targets) for name, mean in losses.items()}


class GraphLoss(nn.Module):
    """The object and relation losses of Eq. 13-14, plus the detection losses if the detector is not frozen.

    Args:
        model: The model to train.
        supervision: The names that each dataset supervises, or None for all.
        pseudo_labels: Additional detection targets for each image.
    """

    def __init__(
        self, model: SceneGraphModel, supervision: Supervision | None = None, pseudo_labels: PseudoLabels | None = None
    ) -> None:
        super().__init__()
        self.model, self.stage, self.pseudo_labels = model, model.settings.graph_stage, pseudo_labels or {}
        self.supervision = supervision = supervision or Supervision.from_datasets(model)
        self._has_images = supervision.label_weights.bool().tolist()
        self._lists_all_names = bool(supervision.class_weights.all() & supervision.predicates.all())
        self.is_extractor_frozen = not self.stage.vision_learning_rate
        model.graph.context.configure_training(self.stage)

    def get_parameter_groups(self) -> list[tuple[nn.Module, float]]:
        """Return each trainable module with its learning rate."""
        vision = [] if self.is_extractor_frozen else [(self.model.vision, self.stage.vision_learning_rate)]
        return [(self.model.graph, self.stage.learning_rate), *vision]

    def forward(self, micro_batch: MicroBatch) -> dict[str, Tensor]:
        """Return the losses by name, each summed over the images of `micro_batch`."""
        model, batch = self.model, micro_batch.batch.with_feature_maps(self.model)
        losses: dict[str, Tensor] = {}
        dataset_index = batch.graphs[0].dataset_index
        uses_proposals = self.stage.nodes == "proposals" and self._has_images[dataset_index]
        trains_detector = not self.is_extractor_frozen and self._has_images[dataset_index]
        if isinstance(model.vision, ProposalDetector) and (uses_proposals or trains_detector):
            with record_range("detector"):
                weights = None if self._lists_all_names else self.supervision.class_weights[dataset_index]
                boxes = _collect_targets(batch, self.pseudo_labels)
                losses, regions, matches = model.vision.sample_proposals(batch.images, boxes, weights)
        if not uses_proposals:
            regions = batch.extract_regions(model)
            matches = (batch.cached_regions or regions).order  # the cached order is already on the host
        with record_range("pair sampling"):
            by_image, predicate_count = matches.cpu().split(regions.counts), len(model.vocabulary.predicates)
            sampled = sample_targets(batch.graphs, by_image, micro_batch.rngs, self.stage, predicate_count)
            targets = GraphTargets(*(x.to(model.device, non_blocking=True) for x in sampled))
        losses = {} if self.is_extractor_frozen else {name: mean * len(batch.graphs) for name, mean in losses.items()}
        return losses | self.compute_graph_losses(regions, targets)

    def compute_graph_losses(self, regions: Regions, targets: GraphTargets) -> dict[str, Tensor]:
        """Return the object and relation losses of `regions`, with no host synchronization or data-dependent shape."""
        labels, predicates = self.model.graph(regions, targets.pairs, targets.own_counts)
        supervision = Supervision(*(x[targets.dataset_index] for x in self.supervision))
        if len(self._has_images) > 1:
            bias = _DATASET_BIAS_SCALE * self.model.graph.dataset_bias[targets.dataset_index]
            predicates = predicates + bias * supervision.biased_predicates
        if not self._lists_all_names:  # an unannotated pair may have an unlisted predicate: merge those into index 0
            labels = labels.where(supervision.class_weights > 0, _MASKED_LOGIT)
            is_listed = supervision.predicates[:, 1:]
            unlisted = predicates[:, 1:].where(~is_listed, _MASKED_LOGIT).logsumexp(1, keepdim=True)
            background = predicates[:, :1].logaddexp(unlisted)
            predicates = torch.cat([background, predicates[:, 1:].where(is_listed, _MASKED_LOGIT)], 1)
        node_weights = targets.node_weights * supervision.label_weights
        object_loss = (cross_entropy(labels, regions.labels, reduction="none") * node_weights).sum()
        pair_loss = (cross_entropy(predicates, targets.predicates, reduction="none") * targets.pair_weights).sum()
        return {"object": self.stage.object_weight * object_loss, "relation": self.stage.relation_weight * pair_loss}


def _collect_targets(batch: Batch, pseudo_labels: PseudoLabels) -> list[Boxes]:
    """Return the annotated boxes of each image in `batch`, followed by its `pseudo_labels`."""
    targets = batch.boxes
    for index, (graph, annotated) in enumerate(zip(batch.graphs, targets, strict=True)):
        if (extra := pseudo_labels.get(graph)) is not None:
            labels, scores = torch.cat([annotated.labels, extra.labels]), torch.cat([annotated.scores, extra.scores])
            targets[index] = Boxes(torch.cat([annotated.boxes_xyxy, extra.boxes_xyxy]), annotated.size, labels, scores)
    return targets


def flip_horizontally(images: ImageBatch, targets: Sequence[Boxes], mask: list[bool]) -> tuple[ImageBatch, list[Boxes]]:
    """Return copies of `images` and `targets`, flipped where `mask` is set. The padding is not moved."""
    pixels, flipped = images.pixels.clone(), list(targets)
    for index in np.flatnonzero(mask).tolist():
        width, target = images.resized_sizes[index][0], targets[index]
        pixels[index, :, :width] = pixels[index, :, :width].flip(1)
        boxes_xyxy = target.boxes_xyxy.clone()
        boxes_xyxy[:, [0, 2]] = target.size[0] - target.boxes_xyxy[:, [2, 0]]
        flipped[index] = target._replace(boxes_xyxy=boxes_xyxy)
    return replace(images, pixels=pixels), flipped
