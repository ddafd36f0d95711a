"""Compare the predictions of the `--init` run with the new annotations, to decide what fine-tuning changes and keeps.

A missing annotation is ambiguous: the class may be outside the dataset's scope, or the user may have deleted the box.
Boxes with the run's own coordinates show that a dataset consists of corrected predictions, in any file format.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aggnn.evaluation.inference_loop import run_inference
from aggnn.evaluation.recall import IOU_THRESHOLD, compute_inclusive_iou
from aggnn.inference.batching import BatchLoader
from aggnn.inference.graph_filter import GraphFilter
from aggnn.inference.pipeline import DecodingConfig
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import Boxes
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph

_COORDINATE_TOLERANCE = 0.002  # of the image's longer side: above rounding, and far below the error of a drawn box
_MIN_PREANNOTATED_FRACTION = 0.25  # of the images, and of the predicted relations
_MIN_EDIT_COUNT, _MIN_EDIT_FRACTION = 3, 0.25  # of one name's instances; fewer edits are isolated errors
_MIN_ABSENT_SCORE_SUM = 5.0  # a class with that expected count has no box by chance with probability exp(-5)


class SourcePrediction(NamedTuple):
    """The source run's prediction for one training image."""

    graph: ScoredGraph  # as `predict` returns it by default
    detections: ScoredGraph  # unfiltered, with the detector's labels and scores


class Comparison(NamedTuple):
    """The names that the annotations correct, and pseudo-labels for the classes that the dataset omits."""

    corrected_classes: tuple[int, ...]
    corrected_predicates: tuple[int, ...]
    pseudo_labels: Tensor  # [n, 7]: image index, x1, y1, x2, y2, label, score


@dataclass
class _EditCounts:
    """Counts by label of the predictions that the annotations accept or remove, and of the replacements."""

    accepted: Counter[int] = field(default_factory=Counter)
    removed: Counter[int] = field(default_factory=Counter)
    substituted: Counter[int] = field(default_factory=Counter)

    def count_edits(
        self, annotated: NDArray[np.int64], predicted: NDArray[np.int64], matches: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Count one image's edits, and return the mask of the `predicted` labels that were removed.

        `matches` [annotated, predicted] marks the entries that refer to the same box or pair.
        """
        agrees = matches & (annotated[:, None] == predicted)
        is_removed = ~agrees.any(0)
        self.accepted.update(predicted[~is_removed].tolist())
        self.removed.update(predicted[is_removed].tolist())
        self.substituted.update(annotated[(matches & is_removed).any(1) & ~agrees.any(1)].tolist())
        return is_removed

    def find_corrected_labels(self) -> set[int]:
        """Return the labels that were edited systematically."""
        return {
            label
            for label, count in (self.removed + self.substituted).items()
            if count >= max(_MIN_EDIT_COUNT, _MIN_EDIT_FRACTION * (count + self.accepted[label]))
        }


def predict_with_source(
    model: SceneGraphModel, graphs: Sequence[SceneGraph], device_config: DeviceConfig, cache: BatchLoader | None
) -> Iterable[SourcePrediction]:
    """Yield the SGDet prediction of `model` for each of `graphs`, reading features from `cache` if there is one."""
    threshold, decoding = model.get_calibration("sgdet").threshold, DecodingConfig(top=None, pair_statistics=False)
    rules = model.build_clutter_rules()
    for _, by_task in run_inference(model, graphs, ["sgdet"], device_config, decoding, cache):
        result = by_task["sgdet"]
        assert result.detections is not None
        yield SourcePrediction(GraphFilter()(result.graph, threshold, True, rules), result.detections)


def compare_predictions(
    graphs: Sequence[SceneGraph], predictions: Iterable[SourcePrediction], is_listed: NDArray[np.bool_]
) -> Comparison:
    """Compare each of the training `graphs` with its prediction. `is_listed` [classes] marks the dataset's classes."""
    classes, predicates, preannotated_count = _EditCounts(), _EditCounts(), 0
    score_sums, is_absent, rows = np.zeros(len(is_listed)), is_listed.copy(), []
    for index, (graph, (predicted, detections)) in enumerate(zip(graphs, predictions, strict=True)):
        np.add.at(score_sums, predicted.labels, predicted.object_scores)
        is_absent[graph.labels] = False
        scores = detections.object_scores
        if _has_predicted_box(graph, predicted):
            preannotated_count += 1
            matches = compute_inclusive_iou(graph.boxes, predicted.boxes) >= IOU_THRESHOLD
            removed_boxes = predicted.boxes[classes.count_edits(graph.labels, predicted.labels, matches)]
            scores = scores * (compute_inclusive_iou(detections.boxes, removed_boxes) < IOU_THRESHOLD).all(1)
            # A relation that was deleted together with its box is no evidence against its predicate.
            relations = predicted.relations[matches.any(0)[predicted.relations[:, ::2]].all(1)]
            endpoint_matches = matches[graph.relations[:, None, ::2], relations[:, ::2]].all(2)
            predicates.count_edits(graph.relations[:, 1], relations[:, 1], endpoint_matches)
        table = np.column_stack([np.full(len(scores), index), detections.boxes, detections.labels, scores])
        rows.append(table[~is_listed[detections.labels]].astype(np.float32))

    corrected_classes = set(np.flatnonzero(is_absent & (score_sums >= _MIN_ABSENT_SCORE_SUM)).tolist())
    corrected_predicates = set()
    if preannotated_count >= _MIN_PREANNOTATED_FRACTION * len(graphs):
        corrected_classes |= classes.find_corrected_labels()
        # Otherwise only the boxes were imported, and the relations were annotated independently.
        accepted_count, removed_count = predicates.accepted.total(), predicates.removed.total()
        if accepted_count >= _MIN_PREANNOTATED_FRACTION * (accepted_count + removed_count):
            corrected_predicates = predicates.find_corrected_labels()
    table = np.concatenate(rows)
    pseudo_labels = torch.from_numpy(table[~np.isin(table[:, 5], list(corrected_classes))])
    return Comparison(tuple(sorted(corrected_classes)), tuple(sorted(corrected_predicates)), pseudo_labels)


def group_pseudo_labels(graphs: Sequence[SceneGraph], table: Tensor) -> dict[SceneGraph, Boxes]:
    """Split `table`, a `Comparison.pseudo_labels`, by image of `graphs`."""
    counts = table[:, 0].long().bincount(minlength=len(graphs)).tolist()
    return {
        graph: Boxes(rows[:, 1:5], graph.size, rows[:, 5].long(), rows[:, 6])
        for graph, rows in zip(graphs, table.split(counts), strict=True)
        if len(rows) and graph.size
    }


def _has_predicted_box(graph: SceneGraph, predicted: ScoredGraph) -> bool:
    """Return whether an annotated box of `graph` has the coordinates of a box in `predicted`."""
    assert graph.size is not None
    distances = np.abs(graph.boxes[:, None] - predicted.boxes).max(2)
    return bool((distances <= _COORDINATE_TOLERANCE * max(graph.size)).any())
