"""Array-based scene graphs, whose classes and predicates are indices into a vocabulary."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aggnn.structures.relations import reindex_relations

BACKGROUND = "__background__"

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Vocabulary:
    """Class and predicate names by index.

    Attributes:
        classes: Object class names. Index 0 is the background.
        predicates: Predicate names. Index 0 is the background.
    """

    classes: tuple[str, ...]
    predicates: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False)
class SceneGraph:
    """The ground truth of one image, with n objects and m relations. Graphs are compared and hashed by identity.

    Attributes:
        image: The image's key in its dataset.
        boxes: float32 [n, 4]. Bounding boxes as (x1, y1, x2, y2), in pixels unless `normalized` is set.
        labels: int64 [n]. Indices into `Vocabulary.classes`.
        relations: int64 [m, 3]. Rows of (subject, predicate, object). The subject and object index `boxes`, and the
            predicate indexes `Vocabulary.predicates`.
        size: (width, height) of the coordinate frame of `boxes`, or None if unknown.
        path: The image file, or None if it has not been located.
        upright: Whether `boxes` refer to the image after its EXIF orientation is applied, not to the stored pixels.
        crowd: bool [n]. COCO's `iscrowd` flag, which marks a region with many objects. None if no box has it.
        normalized: Whether `boxes` are fractions of the width and height, because `size` is unknown.
        dataset_index: The index of the graph's dataset, in a run that trains on several.
    """

    image: str
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    relations: NDArray[np.int64]
    size: tuple[int, int] | None = None
    path: Path | None = None
    upright: bool = False
    crowd: NDArray[np.bool_] | None = None
    normalized: bool = False
    dataset_index: int = 0

    def denormalize(self, size: tuple[int, int]) -> "SceneGraph":
        """Convert normalized boxes to pixels.

        Args:
            size: (width, height) of the image, in pixels.

        Returns:
            A graph with that `size` and boxes in pixels, or this graph if it is not `normalized`.
        """
        if not self.normalized:
            return self
        return replace(self, boxes=self.boxes * np.array(size * 2, np.float32), size=size, normalized=False)

    def drop_crowd_boxes(self) -> "SceneGraph":
        """Remove the crowd boxes that are in no relation, as is done for a model's inputs and training targets.

        Returns:
            A graph with `crowd=None` and reindexed `relations`, or this graph if it has no crowd box.
        """
        if self.crowd is None:
            return self
        keep_mask = ~self.crowd
        keep_mask[self.relations[:, ::2]] = True
        labels, relations = self.labels[keep_mask], reindex_relations(self.relations, keep_mask)
        return replace(self, boxes=self.boxes[keep_mask], labels=labels, relations=relations, crowd=None)


@dataclass(frozen=True, slots=True, eq=False)
class ScoredGraph:
    """The prediction for one image as arrays, with n objects and m relations in any order.

    Attributes:
        boxes: float32 [n, 4]. Bounding boxes as (x1, y1, x2, y2) in pixels.
        labels: int64 [n]. Indices into `Vocabulary.classes`.
        object_scores: float32 [n]. The confidence of each object.
        relations: int64 [m, 3]. Rows of (subject, predicate, object). The subject and object index `boxes`, and the
            predicate indexes `Vocabulary.predicates`. A pair may occur with several predicates.
        relation_scores: float32 [m]. Subject score x predicate probability x object score. Recall ranks the relations
            by this score alone.
    """

    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]
    object_scores: NDArray[np.float32]
    relations: NDArray[np.int64]
    relation_scores: NDArray[np.float32]
