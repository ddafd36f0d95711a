"""Filtering of ranked triplets into a scene graph: score thresholds, graph constraint and redundancy."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from aggnn.errors import InputError
from aggnn.model.relation_rules import ClutterRules
from aggnn.structures.boxes import compute_box_area
from aggnn.structures.relations import is_first_of_pair, reindex_relations
from aggnn.structures.scene_graph import ScoredGraph

MIN_OBJECT_SCORE = 0.25  # for an object without relations; low, since annotations omit many objects
_MIN_FALLBACK_OBJECT_SCORE = 0.1  # for both objects of a relation below the threshold
_SAME_OBJECT_IOU = 0.7  # above this IoU, two detections are duplicates regardless of their labels
_PART_MIN_CONTAINMENT = 0.8  # the fraction of a part that lies inside a higher-scoring box of its class
_PART_MAX_SCORE = 0.5


@dataclass(frozen=True)
class GraphFilter:
    """Selects the objects and relations of a prediction.

    Attributes:
        all: keep every object and every predicate of a pair. Only `min_score` and `top` then remove relations.
        min_score: the minimum relation score. Defaults to the run's threshold, or to 0 with `all` or `top`.
        top: the maximum number of relations.
        min_object_score: the minimum object score. By default, a detection needs `MIN_OBJECT_SCORE` or a relation.
        requested_labels: the labels of the `classes` option, which no detection of another class suppresses.
    """

    all: bool = False
    min_score: float | None = None
    top: int | None = None
    min_object_score: float | None = None
    requested_labels: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name, score in ("min_score", self.min_score), ("min_object_score", self.min_object_score):
            if score is not None and not 0 <= score <= 1:
                raise InputError(f"{name} must be in [0, 1], got {score!r}")
        if self.top is not None and self.top < 1:
            raise InputError(f"top must be at least 1, got {self.top!r}")

    @property
    def object_threshold(self) -> float:
        """The minimum score of a detection without relations."""
        return MIN_OBJECT_SCORE if self.min_object_score is None else self.min_object_score

    def __call__(
        self, graph: ScoredGraph, threshold: float, detected: bool, rules: ClutterRules | None = None
    ) -> ScoredGraph:
        """Filter `graph`, whose relations are sorted by descending score.

        `threshold` is the run's default for `min_score`; if no relation reaches it, the best one is kept. Unless the
        objects are `detected`, only `min_object_score` removes any. `rules` remove redundant relations.
        """
        keep_mask, is_same_object = np.ones(len(graph.labels), bool), None
        if detected and not self.all:
            keep_mask, is_same_object = _apply_cross_class_nms(graph, self.requested_labels)
        keep_mask &= graph.object_scores >= (self.min_object_score or 0)
        subjects, _, objects = graph.relations.T
        is_selected = keep_mask[subjects] & keep_mask[objects]
        if self.requested_labels and is_same_object is not None:
            is_selected &= ~is_same_object[subjects, objects]
        (candidates,) = is_selected.nonzero()
        min_score = self.min_score if self.min_score is not None else 0 if self.all or self.top else threshold
        rows = candidates[graph.relation_scores[candidates] >= min_score]
        if not len(rows) and self.min_score is None:
            is_confident = graph.object_scores >= (self.min_object_score or _MIN_FALLBACK_OBJECT_SCORE)
            rows = candidates[is_confident[graph.relations[candidates, ::2]].all(1)][:1]
        if not self.all:
            rows = rows[is_first_of_pair(graph.relations[rows], len(keep_mask))]
            if rules is not None:
                rows = rows[list(islice(_find_distinct_facts(graph.relations[rows], graph.labels, rules), self.top))]
        rows = rows[: self.top]
        relations = graph.relations[rows]
        if detected and not self.all:
            is_retained = graph.object_scores >= self.object_threshold
            is_retained[relations[:, ::2]] = True
            keep_mask &= is_retained
        columns = graph.boxes[keep_mask], graph.labels[keep_mask], graph.object_scores[keep_mask]
        return ScoredGraph(*columns, reindex_relations(relations, keep_mask), graph.relation_scores[rows])


def _find_distinct_facts(relations: np.ndarray, labels: np.ndarray, rules: ClutterRules) -> Iterator[int]:
    """Yield the index of each of `relations` that neither repeats nor contradicts an earlier one that was yielded."""
    # Names that `rules` lack take the background's entries, which are false.
    classes, predicate_count = (labels * (labels < len(rules.single_partner))).tolist(), len(rules.single_subject)
    predicate_by_pair: dict[tuple[int, int], int] = {}
    objects_with_subject: set[tuple[int, int]] = set()  # with the predicate
    partner_by_class: dict[tuple[int, int], int] = {}
    for index, (subject, predicate, object_) in enumerate(relations.tolist()):
        predicate *= predicate < predicate_count
        opposite, ends = predicate_by_pair.get((object_, subject)), ((subject, object_), (object_, subject))
        if opposite is not None and not rules.independent[predicate, opposite]:
            continue
        if rules.single_subject[predicate] and (object_, predicate) in objects_with_subject:
            continue
        exclusive = {(a, classes[b]): b for a, b in ends if rules.single_partner[classes[a], classes[b]]}
        if any(partner_by_class.get(key, partner) != partner for key, partner in exclusive.items()):
            continue
        predicate_by_pair[subject, object_] = predicate
        objects_with_subject.add((object_, predicate))
        partner_by_class |= exclusive
        yield index


def _apply_cross_class_nms(graph: ScoredGraph, requested_labels: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Run greedy NMS across classes. It also suppresses a low-scoring part of a detection of the same class.

    Returns:
        The keep mask [n], and the mask [n, n] of the pairs whose IoU exceeds `_SAME_OBJECT_IOU`.
    """
    x1, y1, x2, y2 = graph.boxes.T
    widths, heights = (np.minimum.outer(b, b) - np.maximum.outer(a, a) for a, b in ((x1, x2), (y1, y2)))
    intersections, areas = np.maximum(widths, 0) * np.maximum(heights, 0), compute_box_area(graph.boxes)
    is_same_class = graph.labels[:, None] == graph.labels
    is_same_object = intersections > _SAME_OBJECT_IOU * (areas[:, None] + areas - intersections)
    is_contained = intersections > _PART_MIN_CONTAINMENT * np.minimum.outer(areas, areas)
    conflicts = is_same_object | (is_same_class & is_contained & (graph.object_scores[:, None] < _PART_MAX_SCORE))
    if requested_labels:
        conflicts &= is_same_class | (graph.labels[:, None] != requested_labels).all(1, keepdims=True)
    order = (-graph.object_scores).argsort(kind="stable")
    ranks, keep_mask = order.argsort(), [True] * len(order)
    # Conflicts are visited by the lower-scoring box's rank, so the higher-scoring box's entry is already final.
    lower_ranks, higher_indices = (conflicts & (ranks < ranks[:, None]))[order].nonzero()
    for lower, higher in zip(order[lower_ranks].tolist(), higher_indices.tolist(), strict=True):
        if keep_mask[higher]:
            keep_mask[lower] = False
    return np.array(keep_mask, bool), is_same_object
