"""Reader for Label Studio's JSON export: one file of tasks, without splits or a vocabulary.

Any project with `RectangleLabels`, or with `Rectangle` and `Labels`, can be read. Only submitted annotations count. A
relation with several names is one relation per name, and a bidirectional relation is two. A warning counts each of
these cases:

* A canceled or unlabeled task is skipped.
* A task with several annotations takes the one marked as ground truth, or else the latest.
* A rotated box becomes the axis-aligned box that encloses it, and a box with several labels takes the first.
* Boxes without a label, relations without a name or an endpoint, and other shapes, such as polygons, are skipped.

An image is searched for beside the export, beside its directory, in `images/`, or under `--images`. An uploaded image
is also found by its original name. No URL is fetched, so download `https://example.com/cam1/a.jpg` to `cam1/a.jpg`. A
resolved cloud URL, such as `/tasks/7/resolve/?fileuri=...` or its `presign` form, stands for the URI that it encodes,
so download `s3://bucket/cam1/a.jpg` to `cam1/a.jpg` too. An image's key is its local path, the name of its uploaded
file, or its whole URL.

Annotations created through the API may lack `original_width` and `original_height`. The size of the upright image file
is then used.
"""

import logging
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from aggnn.data.dataset import Dataset, align_to_declared_size, split_by_name_hash
from aggnn.data.image_io import IMAGE_SUFFIXES, read_header
from aggnn.data.image_locator import ImageLocator
from aggnn.data.json_io import quote_text, read_json_array, read_prefix
from aggnn.data.names import NameIndex, normalize_name
from aggnn.data.readers.label_studio_url import ImageUrl, parse_image_url, resolve_file_names
from aggnn.data.validation import build_graph, build_vocabulary, parse_declared_size
from aggnn.errors import InputError
from aggnn.structures.scene_graph import Box

logger = logging.getLogger("aggnn")

_RECTANGLE_TYPES = ("rectanglelabels", "rectangle")
_Warn = Callable[[str], None]  # records a warning about the current task


class _Value(msgspec.Struct, gc=False):
    x: float | None = None  # in percent of the image width, as is `width`
    y: float | None = None
    width: float | None = None
    height: float | None = None
    rotation: float | None = None  # in degrees, clockwise about the top left corner
    rectanglelabels: list[str | int] | None = None
    labels: list[str | int] | None = None  # set if the labeling configuration has separate Rectangle and Labels tags

    @property
    def is_rotated(self) -> bool:
        return bool(self.rotation and self.rotation % 360)


class _Result(msgspec.Struct, gc=False):
    type: str
    id: int | str | None = None
    to_name: str | None = None
    item_index: int | None = None
    original_width: int | None = None
    original_height: int | None = None
    value: _Value = msgspec.field(default_factory=_Value)
    from_id: int | str | None = None
    to_id: int | str | None = None
    direction: Literal["right", "left", "bi"] = "right"
    labels: list[str | int] | None = None

    def __post_init__(self) -> None:
        self.type = self.type.strip().lower()  # scripts often write the tag name, RectangleLabels


class _Annotation(msgspec.Struct, gc=False):
    result: list[_Result] | None
    id: int | None = None
    was_cancelled: bool = False
    ground_truth: bool = False
    updated_at: str | None = None

    @property
    def precedence(self) -> tuple[bool, str, int]:
        return self.ground_truth, self.updated_at or "", self.id or 0


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    id: int | str | None = None
    annotations: list[_Annotation] = []


@dataclass(frozen=True, slots=True)
class _ParsedTask:
    """The graph of one task, with names instead of indices because the vocabulary is not known yet."""

    location: str
    precedence: tuple[bool, str, int]
    url: ImageUrl
    size: tuple[int, int] | None  # None for annotations that were created through the API
    rectangles: list[_Value]
    labels: list[str]
    relations: list[tuple[int, str, int]]


def is_export(path: Path) -> bool:
    """Detect an export by the prefix of `path` only, so that a later syntax error is reported as such."""
    prefix = read_prefix(path) if path.is_file() else b""
    return bool(re.match(rb"\s*\[\s*\{", prefix) and re.search(rb'"annotations"\s*:\s*\[', prefix))


def find_annotation_files(directory: Path) -> list[Path]:
    """Find the exports in `directory`, sorted by name."""
    return [path for path in sorted(directory.glob("*.[jJ][sS][oO][nN]")) if is_export(path)]


def read_dataset(path: Path, image_root: Path | None) -> Dataset:
    """Read the export `path`. `image_root` defaults to its directory."""
    tasks = _read_tasks(path)
    classes = sorted({name for task in tasks for name in task.labels})
    predicates = sorted({name for task in tasks for _, name, _ in task.relations})
    if not predicates:
        raise InputError(f"{path}: no submitted annotation has a labeled relation between two boxes; add some")
    vocabulary = build_vocabulary(str(path), classes, predicates)
    class_index, predicate_index = NameIndex(vocabulary.classes), NameIndex(vocabulary.predicates)
    urls, root = [task.url for task in tasks], image_root or path.parent
    directories = [root, root / "images"]
    file_names = resolve_file_names(urls, directories)
    if image_root is None and any(url.kind == "local" for url in urls):
        directories.append(root.resolve().parent)  # the export directory is often a sibling of the image directory

    graphs, locator = [], ImageLocator(directories)
    for task in tasks:
        size = task.size
        if size is None and any(value.is_rotated for value in task.rectangles):
            size = _read_image_size(task.location, locator, file_names[task.url.key])
        boxes = [_to_enclosing_box(task.location, value, size or (1, 1)) for value in task.rectangles]
        labels = [class_index[name] for name in task.labels]
        triplets = [(subject, predicate_index[name], object_) for subject, name, object_ in task.relations]
        graph = build_graph(task.location, task.url.key, boxes, labels, triplets, size)
        graphs.append(replace(graph, normalized=size is None))
    dataset = Dataset("label-studio", path, vocabulary, {"train": graphs}, {"train": directories})
    holdout = partial(split_by_name_hash, names={url.key: url.name for url in urls})
    return replace(dataset, apply_holdout=holdout, align_boxes=align_to_declared_size, file_names=file_names)


def _read_image_size(location: str, locator: ImageLocator, file_name: str) -> tuple[int, int]:
    """Read the upright size of `file_name`, since the box that encloses a rotated box depends on the aspect ratio."""
    if (match := locator.find_image(file_name)) is None:
        raise InputError(
            f"{location}: a rotated box has no original_width and original_height, and its image "
            f"{quote_text(file_name)} is missing; pass the image directory with --images"
        )
    return read_header(match.path).upright_size


def _read_tasks(path: Path) -> list[_ParsedTask]:
    """Return one task for each image in `path`, sorted by key, and log what was skipped or changed."""
    tasks_by_key: dict[str, _ParsedTask] = {}
    task_names_by_warning = defaultdict(list)

    def record_warning(message: str) -> None:
        task_names_by_warning[message].append(task_name)

    for number, task in enumerate(read_json_array(path, _Task), 1):
        task_name = f"entry {number}" if task.id is None else f"task {task.id}"
        if parsed := _parse_task(f"{path}, {task_name}", task, record_warning):
            if previous := tasks_by_key.get(parsed.url.key):
                record_warning("images in two tasks use their ground truth, or else their latest annotation")
                parsed = max(parsed, previous, key=lambda candidate: candidate.precedence)
            tasks_by_key[parsed.url.key] = parsed
    for message, task_names in task_names_by_warning.items():
        logger.warning("%s: %s: %d, such as in %s", path.name, message, len(task_names), task_names[0])
    return [tasks_by_key[key] for key in sorted(tasks_by_key)]


def _parse_task(location: str, task: _Task, warn: _Warn) -> _ParsedTask | None:
    """Parse the annotation of `task` that has the highest precedence. Return None if it has no labeled box."""
    if not (submitted := [annotation for annotation in task.annotations if not annotation.was_cancelled]):
        warn(f"{'canceled' if task.annotations else 'unlabeled'} tasks are skipped")
        return None
    if len(submitted) > 1:
        warn("tasks with several annotations use their ground truth, or else their latest annotation")
    annotation = max(reversed(submitted), key=lambda annotation: annotation.precedence)
    results = annotation.result or []
    rectangles, labels = _parse_rectangles(location, results, warn)
    if not rectangles:
        warn("tasks with no labeled box are skipped")
        return None
    if len({(result.to_name, result.item_index or 0) for result in rectangles}) > 1:
        raise InputError(f"{location}: its boxes are on several images; create one task per image")
    size = parse_declared_size(*max((r.original_width or 0, r.original_height or 0) for r in rectangles))
    if size == (1, 1):  # a placeholder for an unknown size
        size = None
    for result in rectangles:
        if result.value.is_rotated:
            warn("rotated boxes are replaced by their axis-aligned enclosing box")
    relations = _parse_relations(results, {str(result.id): index for index, result in enumerate(rectangles)}, warn)
    url = _find_image_url(location, task.data, rectangles[0].to_name)
    return _ParsedTask(location, annotation.precedence, url, size, [r.value for r in rectangles], labels, relations)


def _parse_rectangles(location: str, results: list[_Result], warn: _Warn) -> tuple[list[_Result], list[str]]:
    """Return the labeled rectangles among `results`, and their labels. Results with the same id form one region."""
    regions = defaultdict(list)
    for index, result in enumerate(results):
        if result.type != "relation":
            regions[index if result.id is None else str(result.id)].append(result)
    rectangles, labels = [], []
    for region in regions.values():
        names = [name for part in region for name in _normalize_labels(part.value.rectanglelabels or part.value.labels)]
        for part in region:
            if part.type not in (*_RECTANGLE_TYPES, "labels"):
                warn(f"results of type {quote_text(part.type)} are skipped")
        shapes = [part for part in region if part.type in _RECTANGLE_TYPES]
        if len({(s.value.x, s.value.y, s.value.width, s.value.height) for s in shapes}) > 1:
            raise InputError(f"{location}: two boxes have the id {quote_text(str(shapes[0].id))}; use unique ids")
        if shapes and names:
            rectangles.append(shapes[0])
            labels.append(names[0])
            if len(set(names)) > 1:
                warn("boxes with several labels use the first")
        elif shapes:
            warn("boxes with no label are skipped")
        elif all(part.type == "labels" for part in region):
            warn("labels with no box are skipped")
    return rectangles, labels


def _parse_relations(results: list[_Result], nodes: dict[str, int], warn: _Warn) -> list[tuple[int, str, int]]:
    """Return a triplet for each label and direction of the relations in `results`. `nodes` maps ids to box indices."""
    relations = []
    for result in (result for result in results if result.type == "relation"):
        start, end = nodes.get(str(result.from_id)), nodes.get(str(result.to_id))
        if start is None or end is None:
            warn("relations that do not connect two labeled boxes are skipped")
        elif not (names := _normalize_labels(result.labels)):
            warn("relations with no label are skipped")
        else:
            pairs = {"right": [(start, end)], "left": [(end, start)], "bi": [(start, end), (end, start)]}
            relations += [(subject, name, object_) for subject, object_ in pairs[result.direction] for name in names]
    return relations


def _normalize_labels(labels: list[str | int] | None) -> list[str]:
    return [sys.intern(name) for label in labels or () if (name := normalize_name(str(label)))]


def _to_enclosing_box(location: str, value: _Value, size: tuple[int, int]) -> Box:
    """Return the xyxy box that encloses `value` in an image of `size`. Label Studio rotates in pixel coordinates."""
    numbers = [n for n in (value.x, value.y, value.width, value.height, value.rotation or 0) if n is not None]
    if len(numbers) < 5 or not math.isfinite(sum(numbers)):
        raise InputError(f"{location}: a box has no finite x, y, width, height or rotation; redraw it")
    x, y, width, height, rotation = numbers
    x, y, width, height = x * size[0] / 100, y * size[1] / 100, width * size[0] / 100, height * size[1] / 100
    cos, sin = math.cos(math.radians(rotation)), math.sin(math.radians(rotation))
    xs = x + width * cos, x - height * sin, x + width * cos - height * sin, x
    ys = y + width * sin, y + height * cos, y + width * sin + height * cos, y
    return min(xs), min(ys), max(xs), max(ys)


def _find_image_url(location: str, data: dict[str, Any], to_name: str | None) -> ImageUrl:
    """Parse the field of `data` called `to_name`, the Image tag's name, or else the only one with an image suffix."""
    urls = {key: parse_image_url(value) for key, value in data.items() if isinstance(value, str)}
    if any(url.key.startswith("data:image/") for url in urls.values()):
        raise InputError(f"{location}: its image is embedded in the export; use the URL of a file instead")
    if to_name in urls:
        return urls[to_name]
    candidates = {url for url in urls.values() if Path(url.name).suffix.lower() in IMAGE_SUFFIXES} or set(urls.values())
    if len(candidates) != 1:
        raise InputError(
            f"{location}: {len(candidates)} fields of its data could be the image URL; "
            f"store the URL in a field called {quote_text(to_name or 'image')}"
        )
    return candidates.pop()
