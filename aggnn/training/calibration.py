"""Fitting of the calibration that turns relation scores into probabilities, and of the default score threshold."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from aggnn.evaluation.recall import IOU_THRESHOLD, compute_inclusive_iou
from aggnn.model.calibration import Calibration
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph

_MIN_SLOPE, _NEWTON_STEPS = 0.1, 30
_PRIOR_WEIGHT = 1.0  # relative to the log-likelihood
_INHERITED_PRIOR_WEIGHT, _INHERITED_RELATION_COUNT = 50.0, 200  # so that a few images cannot override a fitted prior


def find_true_positives(ground_truth: SceneGraph, graph: ScoredGraph) -> NDArray[np.bool_]:
    """Return a mask of the relations of `graph`, sorted by score, that are the first match of one in `ground_truth`."""
    same_label = ground_truth.labels[:, None] == graph.labels
    box_matches = same_label & (compute_inclusive_iou(ground_truth.boxes, graph.boxes) >= IOU_THRESHOLD)
    (subject, predicate, object_), predicted = ground_truth.relations.T[:, :, None], graph.relations.T
    matches = box_matches[subject, predicted[0]] & (predicate == predicted[1]) & box_matches[object_, predicted[2]]
    return (matches & (matches.cumsum(1) == 1)).any(0)


def count_unique_relations(graphs: Sequence[SceneGraph], once_per_pair: bool = False) -> int:
    """Return the number of distinct relations in `graphs`. With `once_per_pair`, count the related unordered pairs."""
    rows = (np.sort(graph.relations[:, ::2]) if once_per_pair else graph.relations for graph in graphs)
    return sum(len(np.unique(x, axis=0)) for x in rows)


def fit_calibration(
    scores: NDArray[np.float32], is_correct: NDArray[np.bool_], ground_truth_count: int, prior: Calibration
) -> Calibration:
    """Fit Platt scaling and a score threshold.

    For calibrated probabilities, the threshold that maximizes F1 is half of the maximum F1. That estimate has a lower
    variance than the argmax.

    Args:
        scores: [n], the uncalibrated relation scores.
        is_correct: [n], whether each relation is a true positive.
        ground_truth_count: The number of annotated relations.
        prior: The calibration that the fit is regularized toward. It is returned if `scores` is empty.
    """
    if not len(scores):
        return prior
    raw = scores.astype(np.float64)
    inputs = np.stack([np.log(raw.clip(1e-30) / (1 - raw).clip(1e-7)), np.ones_like(raw)], 1)
    fitted = prior_mean = np.array([prior.slope, prior.shift])
    prior_weight = _INHERITED_PRIOR_WEIGHT if prior.threshold else _PRIOR_WEIGHT

    def compute_loss(weights: NDArray[np.float64]) -> float:
        logits, penalty = inputs @ weights, prior_weight / 2 * ((weights - prior_mean) ** 2).sum()
        return float((np.logaddexp(0, logits) - is_correct * logits).sum() + penalty)

    for _ in range(_NEWTON_STEPS):
        probabilities = (1 + np.tanh(inputs @ fitted / 2)) / 2
        hessian = inputs.T @ (inputs * (probabilities * (1 - probabilities))[:, None]) + prior_weight * np.eye(2)
        step = np.linalg.solve(hessian, inputs.T @ (probabilities - is_correct) + prior_weight * (fitted - prior_mean))
        fitted = min((np.maximum(fitted - step / 4**k, [_MIN_SLOPE, -np.inf]) for k in range(5)), key=compute_loss)
    true_positive_counts = is_correct[np.argsort(-raw, kind="stable")].cumsum()
    f1 = float((2 * true_positive_counts / (np.arange(1, len(raw) + 1) + ground_truth_count)).max())
    weight = ground_truth_count / (ground_truth_count + _INHERITED_RELATION_COUNT * bool(prior.threshold))
    return Calibration(float(fitted[0]), float(fitted[1]), weight * f1 / 2 + (1 - weight) * prior.threshold)
