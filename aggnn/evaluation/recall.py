"""Triplet recall in the standard protocol: R, mR, F, ngR, ngmR and zR at K = 20, 50 and 100."""

import copy
import hashlib
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aggnn.structures.relations import is_first_of_pair
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph, Vocabulary

RECALL_KS = (20, 50, 100)
IOU_THRESHOLD = 0.5
BOOTSTRAP_SAMPLE_COUNT = 2_000


class Difference(NamedTuple):
    """The result of `paired_difference`, in percentage points.

    Attributes:
        mean: The mean difference over the images.
        low: The lower bound of its 95% bootstrap confidence interval.
        high: The upper bound of that interval.
    """

    mean: float
    low: float
    high: float


class Scorer:
    """Accumulates recall metrics over the images of one split. It stores 32 bytes per image, for the bootstrap.

    Args:
        vocabulary: The classes and predicates that all graphs index.
        training_graphs: The graphs whose triplets are excluded from zero-shot recall. If they have no relation, zR@K
            is not reported.
    """

    def __init__(self, vocabulary: Vocabulary, training_graphs: Iterable[SceneGraph]) -> None:
        self.vocabulary = vocabulary
        triplet_ids = {triplet_id for graph in training_graphs for triplet_id in self._encode_triplets(graph).tolist()}
        # The sentinel exceeds every id, so that `searchsorted` always returns a valid index.
        self._training_ids = np.array([*sorted(triplet_ids), np.iinfo(np.int64).max])
        self._reset_sums()

    def _reset_sums(self) -> None:
        predicate_count = len(self.vocabulary.predicates)
        # On an axis of size 2, index 0 is with the graph constraint and index 1 without it.
        self._recall_sum = np.zeros((2, len(RECALL_KS)))
        self._predicate_recall_sums = np.zeros((predicate_count, 2, len(RECALL_KS)))
        self._predicate_image_counts = np.zeros(predicate_count, np.int64)
        self._predicate_relation_counts = np.zeros(predicate_count, np.int64)
        self._zero_shot_recall_sum = np.zeros(len(RECALL_KS))
        self._zero_shot_image_count = 0
        self._image_recalls = array("d")
        self._image_hashes = array("Q")

    def create_empty(self) -> "Scorer":
        """Return an empty scorer with this one's vocabulary and training triplets."""
        scorer = copy.copy(self)
        scorer._reset_sums()
        return scorer

    @property
    def image_count(self) -> int:
        """The number of images that R@K averages over: those added with at least one ground-truth relation."""
        return len(self._image_hashes)

    def add_image(self, ground_truth: SceneGraph, predicted: ScoredGraph | None) -> None:
        """Score one image.

        Args:
            ground_truth: The annotations. An image without relations is skipped.
            predicted: The prediction, with boxes in the same coordinate frame. None has a recall of 0.
        """
        if not len(ground_truth.relations):
            return
        is_recalled = _compute_recall_mask(ground_truth, predicted)
        recall = is_recalled.mean(0)
        self._recall_sum += recall
        self._image_recalls.extend(recall[0])
        self._image_hashes.frombytes(hashlib.blake2b(ascii(ground_truth.image).encode(), digest_size=8).digest())

        predicates = ground_truth.relations[:, 1]
        counts = np.bincount(predicates, minlength=len(self.vocabulary.predicates))
        np.add.at(self._predicate_recall_sums, predicates, is_recalled / counts[predicates, None, None])
        self._predicate_image_counts += counts > 0
        self._predicate_relation_counts += counts

        triplet_ids = self._encode_triplets(ground_truth)
        is_unseen = self._training_ids[self._training_ids.searchsorted(triplet_ids)] != triplet_ids
        if is_unseen.any() and len(self._training_ids) > 1:  # zero-shot recall is undefined without training triplets
            self._zero_shot_recall_sum += is_recalled[is_unseen, 0].mean(0)
            self._zero_shot_image_count += 1

    def compute_metrics(self) -> dict[str, float]:
        """Compute R@K, mR@K, F@K, ngR@K, ngmR@K and zR@K for K = 20, 50 and 100.

        Returns:
            Percentages by metric name, such as "mR@50". A metric with no image to average over is omitted.
        """
        if not self.image_count:
            return {}
        recall = self._recall_sum / self.image_count
        mean_recall = self._average_by_predicate()[1:].mean(0)
        harmonic_mean = 2 * recall[0] * mean_recall[0] / np.maximum(recall[0] + mean_recall[0], np.finfo(float).tiny)
        rows = {"R": recall[0], "mR": mean_recall[0], "F": harmonic_mean, "ngR": recall[1], "ngmR": mean_recall[1]}
        if self._zero_shot_image_count:
            rows["zR"] = self._zero_shot_recall_sum / self._zero_shot_image_count
        return {key: value for name, row in rows.items() for key, value in _to_percentages(name, row).items()}

    def compute_predicate_recalls(self) -> dict[str, dict[str, float]]:
        """Compute the recall of each predicate under the graph constraint. mR@K is the mean of these.

        Returns:
            For each predicate in the ground truth, the most frequent first: its number of "relations", and its "R@20",
            "R@50" and "R@100" in percent. This is the `per_predicate` entry of `--json`.
        """
        recalls, counts = self._average_by_predicate()[:, 0], self._predicate_relation_counts
        return {
            self.vocabulary.predicates[index]: {"relations": int(counts[index]), **_to_percentages("R", recalls[index])}
            for index in np.argsort(-counts, kind="stable")
            if counts[index]
        }

    def image_recalls(self, k: int) -> NDArray[np.float64]:
        """Return the R@K of each image.

        Args:
            k: 20, 50 or 100.

        Returns:
            float64 [image_count], in percent. The order depends only on the image keys, so the arrays of two scorers
            on one split are aligned for `paired_difference`.

        Raises:
            ValueError: If `k` is another value.
        """
        if k not in RECALL_KS:
            raise ValueError(f"k must be one of {RECALL_KS}, got {k!r}")
        recalls = np.array(self._image_recalls)[RECALL_KS.index(k) :: len(RECALL_KS)]
        return 100 * recalls[np.argsort(self._image_hashes, kind="stable")]

    def compute_interval(self, k: int) -> tuple[float, float]:
        """Compute the 95% confidence interval of R@K by a bootstrap over the images, with a fixed seed.

        Args:
            k: 20, 50 or 100.

        Returns:
            The lower and upper bound, in percent.

        Raises:
            ValueError: If `k` is another value, or `image_count` is 0.
        """
        return _compute_bootstrap_interval(self.image_recalls(k))

    def _average_by_predicate(self) -> NDArray[np.float64]:
        return self._predicate_recall_sums / np.maximum(self._predicate_image_counts, 1)[:, None, None]

    def _encode_triplets(self, graph: SceneGraph) -> NDArray[np.int64]:
        """Return an id for the (subject class, object class, predicate) of each relation of `graph`: [m]."""
        subjects, predicates, objects = graph.relations.T
        class_pairs = graph.labels[subjects] * len(self.vocabulary.classes) + graph.labels[objects]
        return class_pairs * len(self.vocabulary.predicates) + predicates


def _compute_recall_mask(ground_truth: SceneGraph, predicted: ScoredGraph | None) -> NDArray[np.bool_]:
    """Return whether each ground-truth relation is recalled, with and without the graph constraint: [m, 2, K]."""
    max_k = RECALL_KS[-1]
    first_match_ranks = np.full((len(ground_truth.relations), 2), max_k)
    if predicted is not None and len(predicted.relations):
        _, object_matches = match_objects(ground_truth, predicted)
        for column, ranking in enumerate(rank_relations(predicted)):
            _, matches = match_relations(ground_truth.relations, predicted.relations[ranking[:max_k]], object_matches)
            first_match_ranks[:, column] = np.where(matches.any(1), matches.argmax(1), max_k)
    return first_match_ranks[:, :, None] < np.array(RECALL_KS)


def match_objects(ground_truth: SceneGraph, predicted: ScoredGraph) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Match the objects of two graphs.

    Returns:
        Two arrays of [ground-truth objects, predicted objects]: the IoU, set to 0 below `IOU_THRESHOLD`, and whether
        both the box and the label match.
    """
    iou = compute_inclusive_iou(ground_truth.boxes, predicted.boxes)
    box_matches = iou >= IOU_THRESHOLD
    return iou * box_matches, box_matches & (ground_truth.labels[:, None] == predicted.labels)


def match_relations(
    ground_truth: NDArray[np.int64], predicted: NDArray[np.int64], object_matches: NDArray[np.bool_]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Match `ground_truth` relations [m, 3] with `predicted` ones [k, 3], given the mask from `match_objects`.

    Returns:
        Two masks of [m, k]: whether the subject and object match, and whether the predicate matches as well.
    """
    subject_matches = object_matches[ground_truth[:, 0]][:, predicted[:, 0]]
    pair_matches = subject_matches & object_matches[ground_truth[:, 2]][:, predicted[:, 2]]
    return pair_matches, pair_matches & (ground_truth[:, 1, None] == predicted[:, 1])


def rank_relations(graph: ScoredGraph) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the row indices of `graph.relations` by descending score, with and without the graph constraint.

    The constraint keeps only the top-scoring relation of each ordered pair. Ties keep their order.
    """
    order = np.argsort(-graph.relation_scores, kind="stable")
    return order[is_first_of_pair(graph.relations[order], len(graph.labels))], order


def paired_difference(first: NDArray[np.float64], second: NDArray[np.float64]) -> Difference:
    """Compare two models image by image, with a paired bootstrap that has a fixed seed.

    Args:
        first: float64 [images]. The result of `Scorer.image_recalls` for one model.
        second: float64 [images]. The same for another model, on the same split.

    Returns:
        The tuple (mean, low, high): the mean of `first - second` and its 95% confidence interval.

    Raises:
        ValueError: If the arrays differ in shape or are empty.
    """
    if first.shape != second.shape:
        raise ValueError(f"first and second must cover the same images, got shapes {first.shape} and {second.shape}")
    differences = first - second
    low, high = _compute_bootstrap_interval(differences)
    return Difference(float(differences.mean()), low, high)


def _compute_bootstrap_interval(values: NDArray[np.float64]) -> tuple[float, float]:
    """Compute the 95% percentile interval of the mean of `values`."""
    if not len(values):
        raise ValueError("a bootstrap requires at least one image with a relation, got 0")
    # Recalls have few unique values, so sampling their counts is much faster than sampling images.
    unique_values, counts = np.unique(values, return_counts=True)
    samples = np.random.default_rng(0).multinomial(len(values), counts / len(values), size=BOOTSTRAP_SAMPLE_COUNT)
    low, high = np.percentile(samples @ unique_values / len(values), [2.5, 97.5])
    return float(low), float(high)


def compute_inclusive_iou(boxes1: NDArray[np.float32], boxes2: NDArray[np.float32]) -> NDArray[np.float64]:
    """Compute the pairwise IoU of xyxy boxes in float64: [a, 4], [b, 4] -> [a, b].

    The recall protocol defines a box as `x2 - x1 + 1` pixels wide, so this differs from the IoU that the model uses.
    """
    a, b = boxes1.T.astype(np.float64)[:, :, None], boxes2.T.astype(np.float64)[:, None, :]
    width, height = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]) + 1, 0)
    intersection = width * height
    union = (a[2:] - a[:2] + 1).prod(0) + (b[2:] - b[:2] + 1).prod(0) - intersection
    return intersection / np.maximum(union, 1)


def _to_percentages(name: str, recalls: NDArray[np.float64]) -> dict[str, float]:
    """Map "`name`@K" to the entry of `recalls` [K] in percent."""
    return {f"{name}@{k}": value for k, value in zip(RECALL_KS, (100 * recalls).tolist(), strict=True)}
