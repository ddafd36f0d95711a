"""Validation of user-supplied boxes and relations, and their conversion to a `ScoredGraph`.

`location` names the file and line in error messages.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aggnn.data.names import NameIndex
from aggnn.data.validation import check_box_count
from aggnn.errors import InputError
from aggnn.structures.prediction import PredictedObject, PredictedRelation
from aggnn.structures.scene_graph import ScoredGraph, Vocabulary


class GraphIndexer:
    """Converts named objects and relations to indices into `vocabulary`: the inverse of `to_prediction`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.classes, self.predicates = NameIndex(vocabulary.classes), NameIndex(vocabulary.predicates)

    def to_scored_graph(
        self, location: str, objects: Sequence[PredictedObject], relations: Sequence[PredictedRelation]
    ) -> ScoredGraph:
        """Validate and convert one image's prediction. An unknown name maps to 0, which matches no ground truth."""
        boxes = validate_boxes(location, [entry.box for entry in objects])
        labels = self.classes.get_indices([entry.label for entry in objects])
        triplets = np.empty((len(relations), 3), np.int64)
        triplets[:, 0] = [relation.subject for relation in relations]
        triplets[:, 1] = self.predicates.get_indices([relation.predicate for relation in relations])
        triplets[:, 2] = [relation.object for relation in relations]
        if (is_out_of_range := (triplets[:, ::2] >= len(objects)).any(1)).any():
            row = is_out_of_range.argmax()
            raise InputError(
                f"{location}: relations[{row}] refers to object {triplets[row, ::2].max()}, which is out of range for "
                f"{len(objects)} objects; indices start at 0"
            )
        scores = np.array([relation.score for relation in relations], np.float64)
        if not np.isfinite(scores).all():
            row = np.isfinite(scores).argmin()
            raise InputError(f"{location}: relations[{row}].score must be finite, got {scores[row]}")
        # Sort before the cast, so that scores which are equal in float32 keep their float64 ranking.
        order = np.argsort(-scores, kind="stable")
        object_scores = to_float32([entry.score for entry in objects])
        return ScoredGraph(boxes, labels, object_scores, triplets[order], to_float32(scores[order]))


def to_float32(values: ArrayLike) -> NDArray[np.float32]:
    """Cast `values` to float32. Values that overflow become infinite without a warning."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float32)


def validate_boxes(location: str, boxes: ArrayLike) -> NDArray[np.float32]:
    """Return `boxes` as float32 [n, 4], or raise `InputError` unless they are finite boxes in xyxy format."""
    hint = "give each box as four numbers, x1, y1, x2, y2 in pixels"
    try:
        array = to_float32(boxes)
    except (TypeError, ValueError):
        raise InputError(f"{location}: boxes must be an array of numbers; {hint}") from None
    if array.shape != (0,) and array.shape[1:] != (4,):
        raise InputError(f"{location}: boxes must have shape [n, 4], got {list(array.shape)}; {hint}")
    array = array.reshape(-1, 4)
    check_box_count(location, len(array))
    for problem, is_valid in (("is not finite", np.isfinite(array)), ("is inverted", array[:, 2:] >= array[:, :2])):
        if not is_valid.all():
            row = is_valid.all(1).argmin()
            box = ", ".join(map(str, array[row]))
            raise InputError(f"{location}: the box of objects[{row}], [{box}], {problem}; {hint}")
    return array
