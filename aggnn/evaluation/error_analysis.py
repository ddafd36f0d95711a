"""Error analysis for R@50: the outcome of each ground-truth relation, confusion counts, and the worst images."""

from bisect import insort
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aggnn.evaluation.recall import match_objects, match_relations, rank_relations
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph

TOP_K = 50
MAX_WORST_IMAGES = 6


class Outcome(IntEnum):
    """The first check that a ground-truth relation fails. Predicted relations below the top K affect no outcome."""

    OBJECT_NOT_FOUND = 0
    WRONG_LABEL = 1
    RANKED_TOO_LOW = 2
    WRONG_PREDICATE = 3
    RECALLED = 4


class ImageComparison(NamedTuple):
    """The matching of one image's prediction to its ground truth, under the graph constraint."""

    ground_truth: SceneGraph
    predicted: ScoredGraph
    top_relations: NDArray[np.int64]  # [k, 3]: the `TOP_K` best predicted relations
    is_correct: NDArray[np.bool_]  # [k]: whether each of them recalls a ground-truth relation
    iou: NDArray[np.float64]  # [ground-truth objects, predicted objects]: 0 below the IoU threshold
    outcomes: NDArray[np.int64]  # [ground-truth relations]
    wrong_labels: dict[int, int]  # ground-truth object index -> label of the predicted box with the highest IoU
    wrong_predicates: dict[int, int]  # ground-truth relation index -> top-scoring predicate of its pair

    @property
    def miss_count(self) -> int:
        return int((self.outcomes != Outcome.RECALLED).sum())


def compare_graphs(ground_truth: SceneGraph, predicted: ScoredGraph) -> ImageComparison:
    """Assign an `Outcome` to each relation of `ground_truth`, and find the wrong names in `predicted`."""
    top = predicted.relations[rank_relations(predicted)[0][:TOP_K]]
    iou, object_matches = match_objects(ground_truth, predicted)
    pair_matches, matches = match_relations(ground_truth.relations, top, object_matches)
    pairs, has_box, has_label = ground_truth.relations[:, ::2], np.any(iou, 1), np.any(object_matches, 1)
    # Each check implies the previous ones, so the number of checks passed is the outcome.
    outcomes = np.sum([has_box[pairs].all(1), has_label[pairs].all(1), pair_matches.any(1), matches.any(1)], 0)
    labels = {index: int(predicted.labels[iou[index].argmax()]) for index in pairs[(has_box & ~has_label)[pairs]]}
    wrong_rows = np.flatnonzero(outcomes == Outcome.WRONG_PREDICATE).tolist()
    predicates = {row: int(top[pair_matches[row].argmax(), 1]) for row in wrong_rows}
    return ImageComparison(ground_truth, predicted, top, np.any(matches, 0), iou, outcomes, labels, predicates)


class ErrorAnalysis:
    """Accumulates outcomes and confusions over one split. Only the `MAX_WORST_IMAGES` worst images are retained."""

    def __init__(self) -> None:
        self.outcome_counts = np.zeros(len(Outcome), np.int64)
        # Both are keyed by (ground-truth index, predicted index).
        self.label_confusions, self.predicate_confusions = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
        self.worst_images: list[ImageComparison] = []  # by ascending recall, then by descending miss count
        self.missing_image_count = 0  # images without a prediction, which are excluded from `worst_images`
        self._fraction_sums = np.zeros(len(Outcome))

    def add_image(self, ground_truth: SceneGraph, predicted: ScoredGraph | None) -> None:
        """Add one image. The arguments are those of `Scorer.add_image`."""
        labels, relations = ground_truth.labels, ground_truth.relations
        if not len(relations):
            return
        if predicted is None:
            self.missing_image_count += 1
            self._count_outcomes(np.full(len(relations), Outcome.OBJECT_NOT_FOUND))
            return
        image = compare_graphs(ground_truth, predicted)
        self._count_outcomes(image.outcomes)
        self.label_confusions.update((int(labels[index]), wrong) for index, wrong in image.wrong_labels.items())
        self.predicate_confusions.update((int(relations[i, 1]), wrong) for i, wrong in image.wrong_predicates.items())
        if image.miss_count:
            insort(self.worst_images, image, key=_get_sort_key)
            del self.worst_images[MAX_WORST_IMAGES:]

    def compute_percentages(self) -> NDArray[np.float64]:
        """Compute each outcome's percentage of an image's relations, averaged over images. `RECALLED` equals R@K."""
        return 100 * self._fraction_sums / self._fraction_sums.sum()

    def _count_outcomes(self, outcomes: NDArray[np.int64]) -> None:
        counts = np.bincount(outcomes, minlength=len(Outcome))
        self.outcome_counts += counts
        self._fraction_sums += counts / len(outcomes)


def _get_sort_key(image: ImageComparison) -> tuple[float, int, str]:
    return -image.miss_count / len(image.outcomes), -image.miss_count, image.ground_truth.image
