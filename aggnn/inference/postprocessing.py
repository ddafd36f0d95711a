"""Conversion of the pipeline's padded outputs to per-image graphs, on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aggnn.errors import NonFiniteError
from aggnn.model.regions import Boxes
from aggnn.structures.relations import reindex_relations
from aggnn.structures.scene_graph import ScoredGraph

_NO_RELATIONS = np.zeros((0, 3), np.int64), np.zeros(0, np.float32)
_NO_PAIRS = np.zeros((0, 0), np.float32), np.zeros((0, 0), bool)


@dataclass(frozen=True)
class InferenceResult:
    """The result of one task on one image. Objects are in the order of the input boxes or of the detections."""

    graph: ScoredGraph
    relatedness: NDArray[np.float32]  # [n, n]: Eq. 10; [0, 0] without `DecodingConfig.pair_statistics`
    pair_keep_mask: NDArray[np.bool_]  # the same shape: the pairs that were not pruned
    baseline: ScoredGraph | None = None  # the same objects, with the frequency prior's relations
    detections: ScoredGraph | None = None  # for SGDet, with the detector's labels and scores


def to_scored_graph(boxes: Boxes) -> ScoredGraph:
    """Convert `boxes` to a graph without relations, on the host."""
    boxes_xyxy, labels, scores = (x.cpu().numpy() for x in (boxes.boxes_xyxy, boxes.labels, boxes.scores))
    return ScoredGraph(boxes_xyxy, labels, scores, *_NO_RELATIONS)


def check_finite(outputs: Mapping[str, NDArray[Any]], image_count: int) -> None:
    """Raise `NonFiniteError` if one task's `outputs` hold a NaN or infinity for the first `image_count` images."""
    names = outputs.keys() & {"checksum", "model_scores", "detector_scores"}
    if not all(np.isfinite(outputs[name][:image_count]).all() for name in names):
        raise NonFiniteError("the model's output is not finite; use --precision fp32, or retrain the model")


def unpad_result(batch: Mapping[str, NDArray[Any]], image_index: int, source: ScoredGraph | None) -> InferenceResult:
    """Copy the result at `image_index` out of one task's `batch` of outputs.

    `source` holds the image's input boxes, or is None if the pipeline detected them.
    """
    outputs = {name: x[image_index] for name, x in batch.items()}
    if source is None:
        count = np.count_nonzero(outputs["detector_valid"])
        boxes, labels, scores = (outputs[f"detector_{x}"][:count].copy() for x in ("boxes", "labels", "scores"))
        source = ScoredGraph(boxes, labels, scores, *_NO_RELATIONS)
    (slots,) = outputs["valid"].nonzero()
    objects = source.boxes[slots], outputs["labels"][slots], outputs["scores"][slots]

    def unpad_graph(name: str) -> ScoredGraph:
        scores = outputs[f"{name}_scores"]
        count = np.count_nonzero(scores >= 0)
        rows = outputs[f"{name}_triplets"][:count]
        relations = reindex_relations(rows, outputs["valid"]) if len(slots) < len(source.boxes) else rows.copy()
        # The running minimum keeps the scores sorted despite rounding in the calibration.
        return ScoredGraph(*objects, relations, np.minimum.accumulate(scores[:count]))

    relatedness, pair_keep_mask = _NO_PAIRS
    if "relatedness" in outputs:
        relatedness, pair_keep_mask = (outputs[name][slots][:, slots] for name in ("relatedness", "pair_keep_mask"))
    baseline = unpad_graph("baseline") if "baseline_scores" in outputs else None
    detections = source if "detector_valid" in outputs else None
    return InferenceResult(unpad_graph("model"), relatedness, pair_keep_mask, baseline, detections)
