"""The built-in synthetic dataset: colored shapes whose relations follow from their positions.

Each class has its own color, so that a tiny network learns to detect it. Positions are sampled before classes, so that
the labels carry almost no information about the predicate. Two further scenes each test one component of the model.
"""

import random
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import msgspec
from PIL import Image, ImageDraw

from aggnn.errors import InputError

Box = tuple[int, int, int, int]  # x1, y1, x2, y2
Relation = tuple[int, str, int]

IMAGE_SIZE = 128
PREDICATES = ("inside", "around", "left of", "right of", "above", "below")  # index i ^ 1 is the inverse of index i

# The color and the polygon vertices in the unit square (None for a circle) of each class.
_SHAPES: dict[str, tuple[tuple[int, int, int], list[tuple[float, float]] | None]] = {
    "red circle": ((225, 45, 45), None),
    "blue square": ((45, 85, 230), [(0, 0), (1, 0), (1, 1), (0, 1)]),
    "green triangle": ((45, 175, 60), [(0.5, 0), (1, 1), (0, 1)]),
    "yellow diamond": ((240, 210, 35), [(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)]),
    "cyan hexagon": ((45, 210, 220), [(0.25, 0), (0.75, 0), (1, 0.5), (0.75, 1), (0.25, 1), (0, 0.5)]),
    "pink cross": (
        (235, 85, 220),
        [
            *[(0.27, 0), (0.73, 0), (0.73, 0.27), (1, 0.27), (1, 0.73), (0.73, 0.73)],
            *[(0.73, 1), (0.27, 1), (0.27, 0.73), (0, 0.73), (0, 0.27), (0.27, 0.27)],
        ],
    ),
}
CLASSES = tuple(_SHAPES)

# Two shapes are related if their gap is small and their centers are aligned. No pair falls between the two thresholds
# of either criterion, so that a localization error of a few pixels cannot change a relation.
_MAX_RELATED_GAP, _MIN_UNRELATED_GAP = 12, 22
_MAX_RELATED_OFFSET, _MIN_UNRELATED_OFFSET = 6, 18
_MIN_GAP = 3
_MIN_MARGIN = 10  # between an inner and an outer shape
_AMBIGUOUS = "ambiguous"


class _Sample(NamedTuple):
    """A generated image with its annotations."""

    image: Image.Image
    boxes: list[Box]
    labels: list[str]
    relations: list[Relation]


class _Scene(NamedTuple):
    """The vocabulary and the generator of one scene type."""

    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    generate_sample: Callable[[random.Random], _Sample]


def write_shapes(
    folder: Path, train: int = 800, val: int = 100, test: int = 100, seed: int = 0, scene: str = "layout"
) -> None:
    """Generate a synthetic dataset of colored shapes, and write it as COCO with relations.

    Each split is a subdirectory with RGB PNG images of 128 x 128 pixels and `_annotations.coco.json`. Its content does
    not depend on the sizes of the other splits. A split of size 0 is not written.

    Args:
        folder: The output directory. It is created if necessary.
        train: The number of training images.
        val: The number of validation images.
        test: The number of test images.
        seed: The random seed. Equal arguments produce identical files.
        scene: What the model must use. In "layout", the positions of two boxes determine their predicate. In
            "neighbours", a class depends only on another object. In "cords", a predicate depends only on the pixels
            between two boxes.

    Raises:
        InputError: `scene` is unknown, or the subdirectory of a requested split already exists.
    """
    if scene not in _SCENES:
        raise InputError(f"scene must be one of {', '.join(_SCENES)}, got {scene!r}")
    image_counts = {split: count for split, count in {"train": train, "val": val, "test": test}.items() if count}
    for split in image_counts:
        if (folder / split).exists():
            raise InputError(f"{folder / split} already exists; choose another directory")
    for split, image_count in image_counts.items():
        _write_split(folder / split, image_count, random.Random(f"{seed} {split}"), _SCENES[scene])


def _write_split(directory: Path, image_count: int, rng: random.Random, scene: _Scene) -> None:
    """Write `image_count` samples of `scene` and their annotation file to the new `directory`."""
    directory.mkdir(parents=True)
    document: dict[str, list[dict]] = {
        "images": [],
        "annotations": [],
        "categories": [{"id": index, "name": name} for index, name in enumerate(scene.classes, 1)],
        "rel_categories": [{"id": index, "name": name} for index, name in enumerate(scene.predicates, 1)],
        "rel_annotations": [],
    }
    for image_id in range(1, image_count + 1):
        image, boxes, labels, relations = scene.generate_sample(rng)
        file_name = f"{directory.name}_{image_id:05}.png"
        image.save(directory / file_name, compress_level=1)
        document["images"].append({"id": image_id, "file_name": file_name, "width": IMAGE_SIZE, "height": IMAGE_SIZE})
        first_id = len(document["annotations"]) + 1
        document["annotations"] += [
            {
                "id": first_id + index,
                "image_id": image_id,
                "category_id": scene.classes.index(label) + 1,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                "iscrowd": 0,
            }
            for index, (label, (x1, y1, x2, y2)) in enumerate(zip(labels, boxes, strict=True))
        ]
        document["rel_annotations"] += [
            {
                "image_id": image_id,
                "subject_id": first_id + subject,
                "predicate_id": scene.predicates.index(predicate) + 1,
                "object_id": first_id + object_,
            }
            for subject, predicate, object_ in relations
        ]
    (directory / "_annotations.coco.json").write_bytes(msgspec.json.encode(document))


def _generate_layout_scene(rng: random.Random) -> _Sample:
    """Generate shapes whose predicates follow from their boxes."""
    boxes, relations = _sample_layout(rng)
    while True:
        labels = rng.choices(CLASSES, k=len(boxes))
        # A shape would be invisible inside one of the same color.
        if all(labels[a] != labels[b] for a, predicate, b in relations if predicate == "inside"):
            return _Sample(_render_shapes(boxes, labels, rng), boxes, labels, relations)


def _generate_context_scene(rng: random.Random) -> _Sample:
    """Generate a white disk that is a day star if the shape opposite it is high, and a night star if it is low.

    The label depends on the shape's position, not its class, which the mean color of the image would reveal.
    """
    is_flipped, is_day, label = rng.random() < 0.5, rng.random() < 0.5, rng.choice(CLASSES)
    shape_x, star_x = [rng.randint(2, 12), rng.randint(94, 104)][:: -1 if is_flipped else 1]
    shape = _make_square(shape_x, rng.randint(8, 30) + 68 * (not is_day), 22)
    star = _make_square(star_x, rng.randint(8, 98), 22)
    image = _render_shapes([shape], [label], rng)
    ImageDraw.Draw(image).ellipse((star[0], star[1], star[2] - 1, star[3] - 1), fill="white")
    relations = [(1, "left of" if is_flipped else "right of", 0)]
    return _Sample(image, [shape, star], [label, "day star" if is_day else "night star"], relations)


def _generate_cord_scene(rng: random.Random) -> _Sample:
    """Generate two pairs of shapes. Each pair has a connecting cord, a partial cord as a distractor, or none."""
    is_vertical, boxes = rng.random() < 0.5, []
    for row in (rng.randint(2, 30), rng.randint(70, 98)):
        for column in (rng.randint(2, 22), rng.randint(76, 98)):
            x, y = column, row + rng.randint(0, 6)
            boxes.append(_make_square(*((y, x) if is_vertical else (x, y)), rng.randint(18, 23)))
    labels, relations, cords = rng.choices(CLASSES, k=4), [], []
    for a, b in (0, 1), (2, 3):
        (x1, y1), (x2, y2) = (((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in (boxes[a], boxes[b]))
        is_connected = rng.random() < 0.5
        fraction = 1 if is_connected else rng.choice([0, 0.4])
        cords.append((x1, y1, x1 + fraction * (x2 - x1), y1 + fraction * (y2 - y1)))
        relations += [(s, "tied to" if is_connected else "apart from", o) for s, o in ((a, b), (b, a))]
    return _Sample(_render_shapes(boxes, labels, rng, cords), boxes, labels, relations)


_SCENES = {
    "layout": _Scene(CLASSES, PREDICATES, _generate_layout_scene),
    "neighbours": _Scene((*CLASSES, "day star", "night star"), ("left of", "right of"), _generate_context_scene),
    "cords": _Scene(CLASSES, ("tied to", "apart from"), _generate_cord_scene),
}


def _sample_layout(rng: random.Random) -> tuple[list[Box], list[Relation]]:
    """Sample 3 to 6 boxes by rejection, such that 2 to 4 pairs are related, each in both directions."""
    box_count, is_nested = rng.randint(3, 6), rng.random() < 0.75
    while True:
        boxes = _sample_nested_pair(rng) if is_nested else [_sample_box(rng, rng.randint(22, 48))]
        for _ in range(60):
            side = rng.randint(20, 36)
            box = _sample_adjacent_box(rng, rng.choice(boxes), side) if rng.random() < 0.7 else _sample_box(rng, side)
            if min(box) > 0 and max(box) < IMAGE_SIZE and all(_classify_pair(box, b) != _AMBIGUOUS for b in boxes):
                boxes.append(box)
                if len(boxes) == box_count:
                    break
        rng.shuffle(boxes)  # otherwise the order would reveal the relations
        relations = []
        for a, b in combinations(range(len(boxes)), 2):
            if predicate := _classify_pair(boxes[a], boxes[b]):
                relations += [(a, predicate, b), (b, PREDICATES[PREDICATES.index(predicate) ^ 1], a)]
        if len(boxes) == box_count and 4 <= len(relations) <= 8:
            return boxes, relations


def _make_square(x: int, y: int, side: int) -> Box:
    return x, y, x + side, y + side


def _sample_box(rng: random.Random, side: int) -> Box:
    return _make_square(rng.randrange(1, IMAGE_SIZE - side), rng.randrange(1, IMAGE_SIZE - side), side)


def _sample_nested_pair(rng: random.Random) -> list[Box]:
    """Sample an outer box and an inner one slightly below its center, where a triangle is wide enough."""
    outer_side, side = rng.randint(56, 60), rng.randint(20, 21)
    outer, margin = _sample_box(rng, outer_side), (outer_side - side) // 2
    return [outer, _make_square(outer[0] + margin + rng.randint(-1, 1), outer[1] + margin + rng.randint(4, 6), side)]


def _sample_adjacent_box(rng: random.Random, anchor: Box, side: int) -> Box:
    """Sample a square of `side` pixels that is left of, right of, above or below `anchor`."""
    x1, y1, x2, y2 = anchor
    gap = rng.randint(_MIN_GAP, _MAX_RELATED_GAP)
    offset = (x2 - x1 - side) // 2 + rng.randint(-_MAX_RELATED_OFFSET, _MAX_RELATED_OFFSET)
    origins = [(x1 - gap - side, y1 + offset), (x2 + gap, y1 + offset)]
    origins += [(x1 + offset, y1 - gap - side), (x1 + offset, y2 + gap)]
    return _make_square(*rng.choice(origins), side)


def _classify_pair(a: Box, b: Box) -> str | None:
    """Return the predicate from `a` to `b`, None if they are unrelated, or `_AMBIGUOUS` for a pair to reject."""
    margins = a[0] - b[0], a[1] - b[1], b[2] - a[2], b[3] - a[3]
    if min(margins) >= _MIN_MARGIN:
        return "inside"
    if max(margins) <= -_MIN_MARGIN:
        return "around"
    gap, predicate, margin_difference = max(
        (b[0] - a[2], "left of", margins[1] - margins[3]),
        (a[0] - b[2], "right of", margins[1] - margins[3]),
        (b[1] - a[3], "above", margins[0] - margins[2]),
        (a[1] - b[3], "below", margins[0] - margins[2]),
    )
    offset = abs(margin_difference) / 2
    if _MIN_GAP <= gap <= _MAX_RELATED_GAP and offset <= _MAX_RELATED_OFFSET:
        return predicate
    return None if gap >= _MIN_UNRELATED_GAP or (gap >= _MIN_GAP and offset >= _MIN_UNRELATED_OFFSET) else _AMBIGUOUS


def _render_shapes(
    boxes: list[Box], labels: list[str], rng: random.Random, cords: Sequence[tuple[float, ...]] = ()
) -> Image.Image:
    """Draw the line segments `cords`, then the shape of each of `labels` in its box, with color jitter from `rng`."""

    def jitter_color(color: tuple[int, int, int]) -> tuple[int, ...]:
        return tuple(channel + rng.randint(-15, 15) for channel in color)

    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), jitter_color((35, 35, 40)))
    canvas = ImageDraw.Draw(image)
    for cord in cords:
        canvas.line(cord, jitter_color((200, 200, 190)), width=2)
    for (x1, y1, x2, y2), label in sorted(zip(boxes, labels, strict=True), key=lambda shape: shape[0][0]):
        color, vertices = _SHAPES[label]  # sorted by x1, an outer shape is drawn before its inner one
        if vertices is None:
            canvas.ellipse((x1, y1, x2 - 1, y2 - 1), jitter_color(color))
        else:
            canvas.polygon([(x1 + u * (x2 - x1 - 1), y1 + v * (y2 - y1 - 1)) for u, v in vertices], jitter_color(color))
    return image
