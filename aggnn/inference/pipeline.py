"""The inference pipeline, from pixels to ranked triplets.

With `static=True`, every shape depends only on the batch size and the slot count, and nothing synchronizes with the
host, so a GPU can replay the pipeline as one CUDA graph. With `static=False`, the same code skips unused slots and
pairs, which is faster on a CPU. `aggnn.export.onnx` traces the stage functions of this module separately.
"""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from aggnn.config import TASKS, Task
from aggnn.errors import InputError
from aggnn.inference import pruning
from aggnn.inference.ranking import Ranking, rank_triplets
from aggnn.model.calibration import calibrate_scores
from aggnn.model.graph_network import EncoderOutput
from aggnn.model.labels import select_foreground_labels
from aggnn.model.model import SceneGraphModel
from aggnn.model.nms import apply_nms
from aggnn.model.novel_classes import NovelClasses
from aggnn.model.novel_predicates import NovelPredicates
from aggnn.model.regions import BoxSlots, Regions, pack_slots
from aggnn.model.vision.base import ImageBatch, StaticDetector, compute_thumbnails
from aggnn.runtime.profiling import record_range

DEFAULT_TOP_K = 100  # triplets kept with the graph constraint, and again without it
_DUPLICATE_IOU = 0.5  # the IoU at which the evaluation protocol matches two boxes


@dataclass(frozen=True)
class DecodingConfig:
    """Options for converting the model's outputs to ranked triplets.

    Attributes:
        prune: whether to prune pairs before the relation head. None uses the run's `graph.prune`.
        balance: the strength, in [0, 1], of the logit adjustment toward rare predicates.
        baseline: also rank the triplets by the frequency prior alone.
        top: the `top_k` of `rank_triplets`.
        calibrated: apply the run's score calibration.
        pair_statistics: also return each pair's relatedness and the pruning keep mask.
        deduplicate: run NMS on the final labels of precomputed detections. False keeps all external detections.
        preserve_max: `balance` preserves each pair's maximum probability instead of the sum.
        detections: the slot count of the static detector. None uses the run's `vision.detections`.
    """

    prune: bool | None = None
    balance: float = 0.0
    baseline: bool = False
    top: int | None = DEFAULT_TOP_K
    calibrated: bool = True
    pair_statistics: bool = True
    deduplicate: bool = True
    preserve_max: bool = False
    detections: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.balance <= 1:
            raise InputError(f"balance must be in [0, 1], got {self.balance}")


class PipelineConfig(NamedTuple):
    """The non-tensor arguments of `InferencePipeline.forward`. Each distinct value needs its own CUDA graph."""

    tasks: tuple[Task, ...]
    decoding: DecodingConfig
    static: bool
    query_count: int = 0  # the number of novel classes that the detector searches for


class InferencePipeline(nn.Module):
    """Runs `model` from an image batch to the padded outputs of each task."""

    def __init__(self, model: SceneGraphModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        config: PipelineConfig,
        sizes: Tensor,
        pixels: Tensor | None = None,
        input_boxes: Tensor | None = None,
        detections: Tensor | None = None,
        thumbnails: Tensor | None = None,
        features: Tensor | None = None,
        evidence: Tensor | None = None,
        queries: Tensor | None = None,
        neighbors: Tensor | None = None,
        weights: Tensor | None = None,
        predicate_weights: Tensor | None = None,
        predicate_gains: Tensor | None = None,
        **feature_maps: Tensor,
    ) -> dict[tuple[Task, str], Tensor]:
        """Run the backbone once, and the encoder once for each set of boxes.

        Args:
            config: the tasks and their options.
            sizes: fp64 [B, 2], the width and height that each image's boxes refer to.
            pixels: uint8 [B, side, side, 3]. Optional if the precomputed tensors below replace it.
            input_boxes: for PredCls and SGCls, fp32 [B, S, 7]: x1, y1, x2, y2, label, score, and 1 in a used slot.
            detections: for SGDet, in the same format. By default they come from the model's static detector.
            thumbnails, feature_maps: precomputed from `pixels`.
            features, evidence: precomputed for `input_boxes`, in the order of `pack_slots`.
            queries, neighbors, weights: the fields of `NovelClasses`.
            predicate_weights, predicate_gains: the fields of `NovelPredicates`.

        Returns:
            The outputs of `decode_task`, by task and name. SGDet also has those of the detector.
        """
        model = self.model
        if queries is not None and neighbors is not None and weights is not None:
            model = model.attach_novel_classes(NovelClasses(queries, neighbors, weights), config.query_count)
        if predicate_weights is not None and predicate_gains is not None:
            model = copy.copy(model)
            model.novel_predicates = NovelPredicates(predicate_weights, predicate_gains)
        images = ImageBatch(sizes[:0] if pixels is None else pixels, [], [], feature_maps, thumbnails)
        if pixels is not None:
            images = replace(model.vision.attach_feature_maps(images), thumbnails=compute_thumbnails(pixels))
        outputs: dict[Task, dict[str, Tensor]] = {}
        if input_boxes is not None:
            if features is not None and evidence is not None:
                regions = replace(pack_slots(unstack_slots(input_boxes), sizes, config.static), features=features)
                regions = model.vision.attach_thumbnails(images, replace(regions, evidence=evidence))
            else:
                regions = extract_regions(model, images, sizes, unstack_slots(input_boxes), config.static)
            encoded = model.graph.encode_regions(regions)
            for task in config.tasks:
                if task != "sgdet":
                    task_regions = regions.remove_labels() if task == "sgcls" else regions
                    outputs[task] = decode_task(model, task, task_regions, encoded, len(sizes), config)
        if "sgdet" in config.tasks:
            if detections is None:
                slots, regions = detect_regions(model, images, sizes, config.static, config.decoding.detections)
            else:
                slots = unstack_slots(detections)
                regions = extract_regions(model, images, sizes, slots, config.static)
            encoded = model.graph.encode_regions(regions)
            outputs["sgdet"] = decode_task(model, "sgdet", regions, encoded, len(sizes), config, detections is not None)
            outputs["sgdet"] |= {f"detector_{name}": x for name, x in slots._asdict().items()}
        return {(task, name): x for task, tensors in outputs.items() for name, x in tensors.items()}


def unstack_slots(table: Tensor) -> BoxSlots:
    """Split `table` [B, S, 7], in the `input_boxes` format of `InferencePipeline.forward`, into its columns."""
    return BoxSlots(table[..., :4], table[..., 4].long(), table[..., 5], table[..., 6] > 0)


@record_range("box features")
def extract_regions(
    model: SceneGraphModel, images: ImageBatch, sizes: Tensor, slots: BoxSlots, static: bool
) -> Regions:
    """Compute the regions of the boxes in `slots`, from the feature maps of `images`."""
    regions = model.vision.extract_roi_features(images, pack_slots(slots, sizes, static))
    return model.vision.attach_thumbnails(images, regions)


@record_range("detector")
def detect_regions(
    model: SceneGraphModel, images: ImageBatch, sizes: Tensor, static: bool, slot_count: int | None = None
) -> tuple[BoxSlots, Regions]:
    """Compute the detections and their regions, from the feature maps of `images`."""
    assert isinstance(model.vision, StaticDetector)
    slots, features, evidence = model.vision.detect_static(images.feature_maps, sizes, slot_count)
    regions = pack_slots(slots, sizes, static)
    index = regions.image_indices % sizes.shape[0], regions.order
    regions = replace(regions, features=features[index], evidence=evidence[index])
    return slots, model.vision.attach_thumbnails(images, regions)


def classify_objects(regions: Regions, encoded: EncoderOutput) -> tuple[Tensor, Tensor]:
    """Compute each region's label and score (Eq. 8). An input label overrides the model's."""
    labels, probabilities = select_foreground_labels(encoded.label_logits.softmax(1))
    unlabeled = regions.labels == 0
    return labels.where(unlabeled, regions.labels), regions.presence * probabilities.where(unlabeled, 1)


def adjust_logits(model: SceneGraphModel, logits: Tensor) -> Tensor:
    """Apply the learned preference of `model` for specific and rare predicates to `logits` [m, P]."""
    return logits if model.graph.rules is None else model.graph.rules.adjust_logits(logits)


def score_triplets(
    model: SceneGraphModel,
    logits: Tensor,
    pair_labels: Tensor,
    pair_scores: Tensor,
    balance: float,
    preserve_max: bool = False,
) -> Tensor:
    """Multiply the predicate probabilities of `logits` [m, P] by the scores of the objects of each pair.

    `pair_labels` and `pair_scores` are [m, 2]. The result is [m, P - 1], plus a column for each novel predicate.
    """
    probabilities = model.graph.priors.compute_predicate_probabilities(logits, balance, preserve_max)
    if model.novel_predicates is not None:
        probabilities = model.novel_predicates.extend_probabilities(probabilities, pair_labels)
    return probabilities * pair_scores.prod(1, keepdim=True)


def finalize_ranking(ranking: Ranking, order: Tensor, calibration: Tensor | None) -> Ranking:
    """Map the slots of `ranking` through `order` [B, S], and apply a row of `SceneGraphModel.calibration`."""
    subjects, predicates, objects = ranking.triplets.unbind(2)
    triplets, scores = torch.stack([order.gather(1, subjects), predicates, order.gather(1, objects)], 2), ranking.scores
    if calibration is not None:
        slope, shift = calibration[0], calibration[1]
        scores = scores.where((scores < 0) | ((slope == 1) & (shift == 0)), calibrate_scores(scores, slope, shift))
    return Ranking(triplets, scores)


def restore_input_order(regions: Regions, batch_size: int, values: Tensor) -> Tensor:
    """Scatter the per-region `values` [N] to their input slots, and return [B, S]."""
    index = regions.image_indices % batch_size, regions.order
    return values.new_zeros(batch_size, regions.max_nodes).index_put(index, values)


def decode_task(
    model: SceneGraphModel,
    task: Task,
    regions: Regions,
    encoded: EncoderOutput,
    batch_size: int,
    config: PipelineConfig,
    deduplicate: bool = False,
) -> dict[str, Tensor]:
    """Label the objects and rank the triplets of one task.

    With `deduplicate`, NMS runs on the final labels, since the graph network may assign two detections one label.

    Returns:
        By input slot: `labels`, `scores` and `valid` [B, S]; the model's and the baseline's `Ranking`; `relatedness`
        and `pair_keep_mask` [B, S, S]; and `checksum` [B], which is finite if the image's label logits are.
    """
    decoding, priors, task_index = config.decoding, model.graph.priors, TASKS.index(task)
    restore_order = partial(restore_input_order, regions, batch_size)
    with record_range("pruning"):
        labels, scores = classify_objects(regions, encoded)
        nodes, valid = (x[:batch_size] for x in regions.get_padded_indices())
        checksum = encoded.label_logits.sum(1)[nodes].where(valid, 0).sum(1)
        is_present = regions.image_indices < batch_size
        if deduplicate and decoding.deduplicate:
            slot_scores = scores[nodes].where(valid, -1)
            selected, used = apply_nms(regions.boxes[nodes], labels[nodes], slot_scores, _DUPLICATE_IOU, nodes.shape[1])
            valid = torch.zeros_like(nodes).scatter_add(1, selected, used.long()) > 0
            is_present = is_present & valid[regions.image_indices % batch_size, regions.slots]
        mask = keep_mask = pruning.compute_pair_mask(valid)
        prune = model.settings.graph.prune if decoding.prune is None else decoding.prune
        if prune or decoding.pair_statistics:
            counts = regions.offsets[: batch_size + 1].diff()
            known_labels = model.graph.to_known_labels(labels)[nodes]
            relatedness = pruning.compute_relatedness(encoded.attention[nodes], known_labels, counts, mask, priors)
            keep_mask = pruning.prune_pairs(relatedness, model.thresholds[task_index]) if prune else mask
    outputs = {"labels": labels, "scores": scores, "valid": is_present}
    outputs = {name: restore_order(x) for name, x in outputs.items()} | {"checksum": checksum}
    if decoding.pair_statistics:
        slots, images = restore_order(regions.slots), torch.arange(batch_size, device=nodes.device)
        index = images[:, None, None], slots[:, :, None], slots[:, None]
        outputs |= {"relatedness": relatedness[index], "pair_keep_mask": keep_mask[index]}

    def score_pairs(pairs: Tensor) -> Tensor:
        logits = model.graph.compute_predicate_logits(encoded, regions, labels, pairs, static=config.static)
        logits = adjust_logits(model, logits)
        return score_triplets(model, logits, labels[pairs], scores[pairs], decoding.balance, decoding.preserve_max)

    def score_baseline_pairs(pairs: Tensor) -> Tensor:
        logits = priors.compute_log_frequency(*model.graph.to_known_labels(labels)[pairs].unbind(1))
        return score_triplets(model, logits, labels[pairs], scores[pairs], decoding.balance)

    rankings = [("model", score_pairs, keep_mask, model.calibration[task_index] if decoding.calibrated else None)]
    if decoding.baseline:
        rankings.append(("baseline", score_baseline_pairs, mask, None))
    predicate_count, order = len(model.vocabulary.predicates) - 1, regions.order[nodes]
    if model.novel_predicates is not None:
        predicate_count += model.novel_predicates.predicate_weights.shape[1]
    for name, scorer, pair_mask, calibration in rankings:
        ranking = rank_triplets(scorer, predicate_count, nodes, pair_mask, decoding.top, config.static)
        outputs[f"{name}_triplets"], outputs[f"{name}_scores"] = finalize_ranking(ranking, order, calibration)
    return outputs
