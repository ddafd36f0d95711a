"""Predicted scene graphs with class and predicate names, as `predict` returns them."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from aggnn.limits import MAX_BOXES
from aggnn.structures.scene_graph import Box, ScoredGraph, Vocabulary

if TYPE_CHECKING:
    import networkx

_ObjectIndex = Annotated[int, msgspec.Meta(ge=0, lt=MAX_BOXES)]


class PredictedObject(msgspec.Struct, frozen=True, gc=False):
    """One object of a `Prediction`.

    Attributes:
        label: The class name.
        score: The confidence, in [0, 1].
        box: The bounding box as (x1, y1, x2, y2) in pixels.
    """

    label: str
    score: float
    box: Box


class PredictedRelation(msgspec.Struct, frozen=True, gc=False):
    """One subject-predicate-object triplet of a `Prediction`.

    Attributes:
        subject: The subject's index in `Prediction.objects`.
        predicate: The predicate name.
        object: The object's index in `Prediction.objects`.
        score: Subject score x predicate probability x object score, calibrated if the run has a calibration.
    """

    subject: _ObjectIndex
    predicate: str
    object: _ObjectIndex
    score: float


class Prediction(msgspec.Struct, frozen=True):
    """The predicted scene graph of one image. `str(prediction)` is the output of `--format text`.

    Attributes:
        image: The image's path or dataset key. Empty for an image that was passed in memory.
        width: The width in pixels of the coordinate frame of the boxes.
        height: The height in pixels of that frame.
        objects: The detected or provided objects.
        relations: The relations in descending order of score. A pair may occur with several predicates.
    """

    image: str
    width: int
    height: int
    objects: list[PredictedObject]
    relations: list[PredictedRelation]

    @property
    def _escaped_image(self) -> str:
        """`image` with its surrogates escaped. A non-UTF-8 file name has them, and JSON and XML cannot store them."""
        return self.image.encode(errors="backslashreplace").decode()

    def to_json(self) -> str:
        """Serialize the prediction as JSON.

        Returns:
            One line of a predictions file, without the newline.
        """
        return msgspec.json.encode(msgspec.structs.replace(self, image=self._escaped_image)).decode()

    def best_relations(self, count: int | None = None) -> list[PredictedRelation]:
        """Select the top-scoring relation of each ordered (subject, object) pair.

        Args:
            count: The maximum number of relations to return, or None for all.

        Returns:
            The relations in descending order of score.
        """
        best_by_pair: dict[tuple[int, int], PredictedRelation] = {}
        for relation in sorted(self.relations, key=lambda relation: -relation.score):
            best_by_pair.setdefault((relation.subject, relation.object), relation)
        return list(best_by_pair.values())[:count]

    def get_display_names(self, number_all: bool = False) -> list[str]:
        """Name each object by its label and, if the label repeats, its number within the class.

        Args:
            number_all: Whether to number the labels that occur only once, too.

        Returns:
            One name for each entry of `objects`, such as `["person 1", "hat", "person 2"]`.
        """
        labels = [entry.label for entry in self.objects]
        totals, counts, names = Counter(labels), Counter[str](), []
        for label in labels:
            counts[label] += 1
            names.append(f"{label} {counts[label]}" if number_all or totals[label] > 1 else label)
        return names

    def to_networkx(self) -> "networkx.MultiDiGraph":
        """Convert the prediction to a NetworkX graph.

        Returns:
            A `MultiDiGraph` with the attributes `image`, `width` and `height`. Node i is `objects[i]`, with the
            attributes `label`, `score` and `box`, and with the box as `x1`, `y1`, `x2` and `y2` for GraphML. Each
            relation is an edge from its subject to its object, with the attributes `predicate` and `score`.
        """
        from aggnn.structures.networkx_graph import SceneMultiDiGraph

        graph = SceneMultiDiGraph(image=self._escaped_image, width=self.width, height=self.height)
        for index, entry in enumerate(self.objects):
            x1, y1, x2, y2 = entry.box
            graph.add_node(index, **msgspec.structs.asdict(entry), x1=x1, y1=y1, x2=x2, y2=y2)
        for relation in self.relations:
            graph.add_edge(relation.subject, relation.object, predicate=relation.predicate, score=relation.score)
        return graph

    def __str__(self) -> str:
        """Format the objects, numbered within each class, and the top-scoring relation of each pair."""
        names = self.get_display_names(number_all=True)
        objects = [
            f"  {name} ({', '.join(str(round(x)) for x in entry.box)}) {format_score(entry.score)}"
            for name, entry in zip(names, self.objects, strict=True)
        ]
        relations = [
            f"  {names[r.subject]} -{r.predicate}-> {names[r.object]} {format_score(r.score)}"
            for r in self.best_relations()
        ]
        lines = [f"{self._escaped_image or 'Image'}, {self.width} x {self.height} pixels"]
        lines += ["Objects (left, top, right, bottom) and scores:", *objects] if objects else ["No objects"]
        return "\n".join([*lines, *(["Relations and scores:", *relations] if relations else ["No relations"])])


def format_score(score: float) -> str:
    """Format `score` with two significant digits, such as 0.97 or 0.0042."""
    return f"{score:.2f}" if score >= 0.1 or score <= 0 else f"{score:#.2g}"


def to_prediction(image: str, size: tuple[int, int], graph: ScoredGraph, vocabulary: Vocabulary) -> Prediction:
    """Convert a graph of indices to a prediction with names.

    Args:
        image: The image's path or dataset key.
        size: (width, height) in pixels of the coordinate frame of `graph.boxes`.
        graph: The predicted arrays: `boxes` float32 [n, 4], `labels` int64 [n], `object_scores` float32 [n],
            `relations` int64 [m, 3] and `relation_scores` float32 [m].
        vocabulary: The names that the labels and predicates of `graph` index, such as `dataset.vocabulary`.

    Returns:
        A prediction with all n objects and all m relations. The relations are in descending order of score, and ties
        keep their order. Its `to_json()` preserves every float32 value exactly.

    Raises:
        IndexError: If a label or predicate is out of range for `vocabulary`.
        ValueError: If the arrays of `graph` disagree on the number of objects.
    """
    scores, boxes = _to_shortest_decimals(graph.object_scores), _to_shortest_decimals(graph.boxes)
    objects = [
        PredictedObject(vocabulary.classes[label], score, tuple(box))
        for label, score, box in zip(graph.labels.tolist(), scores, boxes, strict=True)
    ]
    order = np.argsort(-graph.relation_scores, kind="stable")
    triplets, scores = graph.relations[order].tolist(), _to_shortest_decimals(graph.relation_scores[order])
    relations = [
        PredictedRelation(subject, vocabulary.predicates[predicate], object_, score)
        for (subject, predicate, object_), score in zip(triplets, scores, strict=True)
    ]
    return Prediction(image, int(size[0]), int(size[1]), objects, relations)


def _to_shortest_decimals(values: NDArray[np.float32]) -> list[Any]:
    """Convert `values` to nested lists of the shortest decimals that round-trip, so that saving changes no metric."""
    return values.astype(np.float32).astype(str).astype(np.float64).tolist()
