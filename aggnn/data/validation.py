"""Validation that all readers apply as they build graphs and vocabularies.

Each `location` is the prefix of an `InputError` message, and names the file and the entry.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from aggnn.data.json_io import quote_text
from aggnn.errors import InputError
from aggnn.limits import MAX_BOXES, MAX_CLASSES, MAX_PREDICATES
from aggnn.structures.scene_graph import BACKGROUND, Box, SceneGraph, Vocabulary

Triplet = tuple[int, int, int]


class IndexedList[T](NamedTuple):
    """A list that annotations refer to by index, with its `name` for error messages."""

    name: str
    values: Sequence[T]

    def get_item(self, location: str, field: str, index: int) -> T:
        """Return `values[index]`, or raise `InputError` about `field` if `index` is negative or too large."""
        if not 0 <= index < len(self.values):
            raise InputError(
                f"{location}: {field} index {index} is out of range for {self.name} ({len(self.values)} entries)"
            )
        return self.values[index]


def resolve_relations[B, P](
    location: str, relations: Iterable[Triplet], boxes: IndexedList[B], predicates: IndexedList[P]
) -> list[tuple[B, P, B]]:
    """Look up (subject, object, predicate) indices, and return the items in the order subject, predicate, object."""
    return [
        (
            boxes.get_item(location, "subject", subject),
            predicates.get_item(location, "predicate", predicate),
            boxes.get_item(location, "object", object_),
        )
        for subject, object_, predicate in relations
    ]


def build_vocabulary(location: str, classes: Sequence[str], predicates: Sequence[str]) -> Vocabulary:
    """Validate the names in `classes` and `predicates`, and prepend the background to both."""
    for kind, names, limit in (("classes", classes, MAX_CLASSES), ("predicates", predicates, MAX_PREDICATES)):
        if len(names) > limit:
            raise InputError(f"{location}: {len(names):,} {kind} exceed the limit of {limit:,}; remove the rarest")
        for name, count in Counter(names).items():
            if name == BACKGROUND or not name.strip():
                raise InputError(f"{location}: {quote_text(name)} is not a valid name in the {kind}; rename it")
            if count > 1:
                raise InputError(f"{location}: {quote_text(name)} occurs {count} times in the {kind}; use unique names")
    return Vocabulary((BACKGROUND, *classes), (BACKGROUND, *predicates))


def check_box_count(location: str, count: int) -> None:
    """Raise `InputError` if `count` boxes are too many for one image."""
    if count > MAX_BOXES:
        raise InputError(f"{location}: {count:,} boxes exceed the limit of {MAX_BOXES:,} per image; split the image")


def build_graph(
    location: str,
    image: str,
    boxes: Sequence[Box],
    labels: Sequence[int],
    relations: Sequence[Triplet],
    size: tuple[int, int] | None = None,
    crowd: Sequence[bool] = (),
) -> SceneGraph:
    """Build a `SceneGraph` from lists, after checking that the xyxy `boxes` are finite and not too many."""
    check_box_count(location, len(boxes))
    with np.errstate(over="ignore"):
        boxes_xyxy = np.array(boxes, np.float32).reshape(-1, 4)
    if not (is_finite := np.isfinite(boxes_xyxy)).all():
        raise InputError(f"{location}: box number {is_finite.all(1).argmin() + 1} is not finite; correct or remove it")
    triplets, crowd_mask = np.array(relations, np.int64).reshape(-1, 3), np.array(crowd) if any(crowd) else None
    return SceneGraph(image, boxes_xyxy, np.array(labels, np.int64), triplets, size, crowd=crowd_mask)


def check_box_order(location: str, bbox: Box, box_xyxy: Box | None = None, order: str = "x1, y1, x2, y2") -> Box:
    """Return `box_xyxy` if it has no negative side. It defaults to `bbox`, the box as annotated in `order`."""
    x1, y1, x2, y2 = box_xyxy = box_xyxy or bbox
    if x1 > x2 or y1 > y2:
        coordinates = ", ".join(f"{value:g}" for value in bbox)
        raise InputError(f"{location}: bbox [{coordinates}] has a negative width or height; write it as [{order}]")
    return box_xyxy


def from_xywh(x: float, y: float, width: float, height: float) -> Box:
    """Convert one box to xyxy. Annotation tools write a negative side for a box that was dragged up or to the left."""
    left, right = (x + width, x) if width < 0 else (x, x + width)
    top, bottom = (y + height, y) if height < 0 else (y, y + height)
    return left, top, right, bottom


def parse_declared_size(width: int | None, height: int | None) -> tuple[int, int] | None:
    """Return (`width`, `height`), or None for an unknown size, which tools omit or write as 0 or -1."""
    return (width, height) if width and height and min(width, height) > 0 else None
