"""Conversion of raw Visual Genome to Original VG, CVG or DCVG in the VG150 layout.

The keys of the `changes` counter are stored in `prepared.json`, so their wording is part of that format.
"""

import logging
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress

from aggnn.data.image_io import read_header
from aggnn.data.image_locator import ImageLocator
from aggnn.data.names import IndexAllocator
from aggnn.data.readers import vg150
from aggnn.data.readers.vg150 import AnnotationTable, ImageInfo
from aggnn.data.validation import build_vocabulary
from aggnn.data.vg import raw_vg
from aggnn.data.vg.cleaning import DROPPED_INDEX, WordLists, clean_boxes, read_word_lists, sanitize_name, to_lowercase
from aggnn.data.vg.raw_vg import RawGraph
from aggnn.errors import InputError
from aggnn.structures.scene_graph import Vocabulary

Cleaning = Literal["none", "cvg", "dcvg"]

MAX_CLASS_COUNT = 150  # unless the user lists the names
MAX_PREDICATE_COUNT = 50
TRAIN_PERCENT = 70

logger = logging.getLogger("aggnn")


@dataclass(frozen=True)
class _Annotations:
    """The dataset before it is restricted to a vocabulary."""

    table: AnnotationTable  # its labels and predicates index the lists below; an endpoint may be DROPPED_INDEX
    object_names: list[tuple[str, ...]]  # an object may have several names
    predicates: list[str]

    def count_object_names(self) -> Counter[str]:
        return _count_names(self.object_names, self.table.labels)

    def count_predicates(self) -> Counter[str]:
        return _count_names([(predicate,) for predicate in self.predicates], self.table.relations[:, 1])


def prepare_visual_genome(raw: Path, out: Path, clean: Cleaning, vocabulary: Path | None = None) -> dict[str, int]:
    """Convert raw Visual Genome to the VG150 layout.

    Args:
        raw: The directory of the extracted downloads.
        out: The output directory, which must be new or empty.
        clean: The cleaning mode: "none", "cvg" or "dcvg".
        vocabulary: A directory of alias lists and of lists of the allowed names.

    Returns:
        The number of items that each step affected, by a printable description of the step.

    Raises:
        InputError: An input is missing or invalid, `out` is not empty or not writable, or no relation remains.
    """
    if clean not in get_args(Cleaning):
        raise InputError(f"clean must be none, cvg or dcvg, got {clean!r}")
    if not raw.is_dir():
        raise InputError(f"{raw}: no such directory; pass the directory of the extracted Visual Genome downloads")
    for name in (vg150.IMAGE_DATA, raw_vg.OBJECTS, raw_vg.RELATIONSHIPS):
        if not raw_vg.find_file(raw, name).is_file():
            raise InputError(f"{raw}: {name} is missing; download it from Visual Genome and extract it there")
    object_lists, predicate_lists = read_word_lists(vocabulary)
    _check_output_directory(out)

    changes: Counter[str] = Counter()
    table, names = _convert_annotations(raw, clean, object_lists, predicate_lists, changes)

    _check_output_directory(out)  # again, because the conversion may take a minute
    try:
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".unfinished-", dir=out) as staging:
            train_count = len(table.images) * TRAIN_PERCENT // 100
            vg150.write_dataset(Path(staging), table, names, train_count, clean, dict(changes))
            # The file that identifies the layout is moved last, so that a partial dataset is never opened.
            for path in sorted(Path(staging).iterdir(), key=lambda path: path.name in vg150.GRAPH_FILES):
                path.rename(out / path.name)
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}); choose another directory") from None
    return dict(changes)


def _check_output_directory(path: Path) -> None:
    """Raise `InputError` unless `path` is an empty, writable directory or can be created as one."""
    if os.path.lexists(path) and not (os.path.isdir(path) and next(path.glob("*"), None) is None):
        raise InputError(f"{path}: already exists and is never overwritten; choose a new or empty directory")
    ancestor = next(filter(os.path.exists, (path, *path.parents)))
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"{path}: cannot be written, because {ancestor} is not a writable directory; choose another")


def _convert_annotations(
    raw: Path, clean: Cleaning, object_lists: WordLists, predicate_lists: WordLists, changes: Counter[str]
) -> tuple[AnnotationTable, Vocabulary]:
    """Read the directory `raw`, apply the `clean` mode, and restrict the result to the selected vocabulary."""
    if clean == "none" and (object_lists.aliases or predicate_lists.aliases):
        logger.warning("the alias lists are not applied with --clean none")
        object_lists, predicate_lists = replace(object_lists, aliases={}), replace(predicate_lists, aliases={})
    normalize, normalized = (to_lowercase, "case") if clean == "none" else (sanitize_name, "case or punctuation")
    object_mapper, predicate_mapper = (_NameMapper(normalize, x.aliases) for x in (object_lists, predicate_lists))

    def clean_graph(image: ImageInfo, graph: RawGraph) -> RawGraph:
        names = [tuple(map(object_mapper.map_name, box_names)) for box_names in graph.names]
        graph = RawGraph(graph.boxes, names, [(s, predicate_mapper.map_name(p), o) for s, p, o in graph.relations])
        return graph if clean == "none" else clean_boxes(graph, image.width * image.height, changes)

    images = _read_images(raw, changes)
    with _create_progress_bar() as progress:
        tracked_images = progress.track(images, description="annotations")
        graphs = zip(tracked_images, raw_vg.read_graphs(raw, images, changes), strict=True)
        annotations = _flatten_graphs(images, (clean_graph(image, graph) for image, graph in graphs))
    for kind, mapper in (("object names", object_mapper), ("predicates", predicate_mapper)):
        changes[f"{kind} respelt: {normalized}"] = mapper.count_normalized()
        if mapper.aliases:
            changes[f"{kind} replaced by their alias"] = mapper.count_aliased()

    classes, predicates = (
        None if lists.allowed_names is None else set(map(normalize, lists.allowed_names))
        for lists in (object_lists, predicate_lists)
    )
    if clean == "dcvg":
        annotations, classes, predicates = _apply_deep_cleaning(annotations, classes, predicates, changes)
    vocabulary = build_vocabulary(
        str(raw),
        _select_names("classes", annotations.count_object_names(), classes, MAX_CLASS_COUNT, changes),
        _select_names("predicates", annotations.count_predicates(), predicates, MAX_PREDICATE_COUNT, changes),
    )
    table = _apply_vocabulary(annotations, vocabulary, changes, drop_self_relations=clean != "none")
    if not len(table.relations):
        raise InputError(f"{raw}: no relation remains after cleaning; check the annotations and the --vocabulary lists")
    return table, vocabulary


def _read_images(raw: Path, changes: Counter[str]) -> list[ImageInfo]:
    """List the usable images in `raw`. Boxes are stored relative to the size, so a file's size overrides the list's."""
    entries = vg150.read_image_data(raw)
    images = [image for image in entries if image.image_id not in vg150.CORRUPT_IMAGE_IDS]
    changes["images read"] = len(images)
    if corrupt_count := len(entries) - len(images):
        changes["images dropped: corrupt in Visual Genome"] = corrupt_count
    locator = ImageLocator([raw / name for name in vg150.IMAGE_SUBDIRECTORIES])
    with _create_progress_bar() as progress:
        for image in progress.track(images, description="sizes"):
            if (match := locator.find_image(image.file_name or f"{image.image_id}.jpg")) is None:
                changes[f"images without a photograph: size taken from {vg150.IMAGE_DATA}"] += 1
                continue
            if match.is_inexact:
                changes["images whose photograph is not named as listed"] += 1
            if (size := read_header(match.path).stored_size) != (image.width, image.height):
                image.width, image.height = size
                changes["images whose listed size the photograph corrected"] += 1
    return images


def _create_progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


@dataclass
class _NameMapper:
    """Applies `normalize` and then `aliases` to names, and counts the occurrences that each step changes."""

    normalize: Callable[[str], str]
    aliases: Mapping[str, str]
    _counts: Counter[str] = field(default_factory=Counter)

    def map_name(self, name: str) -> str:
        self._counts[name] += 1
        name = self.normalize(name)
        return self.aliases.get(name, name)

    def count_normalized(self) -> int:
        return sum(count for name, count in self._counts.items() if self.normalize(name) != name)

    def count_aliased(self) -> int:
        normalized = ((self.normalize(name), count) for name, count in self._counts.items())
        return sum(count for name, count in normalized if self.aliases.get(name, name) != name)


def _flatten_graphs(images: list[ImageInfo], graphs: Iterable[RawGraph]) -> _Annotations:
    """Concatenate `graphs`, one for each of `images`, into flat arrays."""
    object_names, predicates = IndexAllocator(), IndexAllocator()
    boxes, labels, relations, box_images, relation_images = array("d"), array("q"), array("q"), array("q"), array("q")
    for image_index, graph in enumerate(graphs):
        rows = [*range(len(labels), len(labels) + len(graph.boxes)), DROPPED_INDEX]  # DROPPED_INDEX maps to itself
        for box, names in zip(graph.boxes, graph.names, strict=True):
            boxes.extend(box)
            labels.append(object_names[names])
        for subject, predicate, object in graph.relations:
            relations.extend((rows[subject], predicates[predicate], rows[object]))
        box_images.extend([image_index] * len(graph.boxes))
        relation_images.extend([image_index] * len(graph.relations))
    box_columns = np.reshape(boxes, (-1, 4)), np.asarray(labels), np.asarray(box_images)
    table = AnnotationTable(images, *box_columns, np.reshape(relations, (-1, 3)), np.asarray(relation_images))
    return _Annotations(table, list(object_names), list(predicates))


def _count_names(name_groups: Sequence[tuple[str, ...]], occurrences: NDArray[np.int64]) -> Counter[str]:
    """Count the objects or relations that have each name. `occurrences` index `name_groups`."""
    counts: Counter[str] = Counter()
    for names, count in zip(name_groups, np.bincount(occurrences, minlength=len(name_groups)).tolist(), strict=True):
        for name in set(names):
            counts[name] += count
    return +counts


def _apply_deep_cleaning(
    annotations: _Annotations, classes: set[str] | None, predicates: set[str] | None, changes: Counter[str]
) -> tuple[_Annotations, set[str] | None, set[str] | None]:
    """Apply the DCVG rules to `annotations`, and to the allowed names in `classes` and `predicates`."""
    from aggnn.data.vg import deep_cleaning  # `inflect` takes a second to import

    name_counts, predicate_counts = annotations.count_object_names(), annotations.count_predicates()
    gerunds = deep_cleaning.map_verbs_to_gerunds(predicate_counts)
    nouns = deep_cleaning.map_to_most_frequent_form(name_counts)
    changes["predicates turned into their gerund"] = sum(predicate_counts[verb] for verb in gerunds)
    changes["object names turned into the commoner of singular and plural"] = sum(name_counts[noun] for noun in nouns)
    classes = classes and {nouns.get(name, name) for name in classes}
    predicates = predicates and {gerunds.get(name, name) for name in predicates}
    table = annotations.table
    object_names = [tuple(nouns.get(name, name) for name in names) for names in annotations.object_names]
    predicate_names = [gerunds.get(name, name) for name in annotations.predicates]

    # An object's class is the name that `_apply_vocabulary` will select, or else its most frequent name.
    counts = _count_names(object_names, table.labels)
    ranked = sorted(counts, key=lambda name: (classes is not None and name not in classes, -counts[name]))
    ranks = {name: index for index, name in enumerate(ranked)}
    labels = np.array([min(map(ranks.__getitem__, names)) for names in object_names], np.int64)[table.labels]
    relations = deep_cleaning.unify_part_relations(table.relations, table.relation_images, labels, predicate_names)
    unified_count = int((relations != table.relations).any(1).sum())
    changes["relations of part and whole turned into their image's commonest of has, on and of"] = unified_count
    return _Annotations(replace(table, relations=relations), object_names, predicate_names), classes, predicates


def _select_names(
    kind: str, counts: Counter[str], allowed: set[str] | None, max_count: int, changes: Counter[str]
) -> list[str]:
    """Return the `allowed` names that occur in `counts`, or else the `max_count` most frequent ones, sorted."""
    if allowed is None:
        return sorted(sorted(filter(str.strip, counts), key=lambda name: (-counts[name], name))[:max_count])
    changes[f"{kind} left out: listed, but they never occur"] = len(allowed - counts.keys())
    return sorted(allowed & counts.keys())


def _apply_vocabulary(
    annotations: _Annotations, vocabulary: Vocabulary, changes: Counter[str], drop_self_relations: bool
) -> AnnotationTable:
    """Drop the objects and relations outside `vocabulary`. An object with several names gets the most frequent."""
    table, counts = annotations.table, annotations.count_object_names()
    class_index = {name: index for index, name in enumerate(vocabulary.classes[1:], 1)}
    predicate_index = {name: index for index, name in enumerate(vocabulary.predicates[1:], 1)}
    names = (max(filter(class_index.get, x), key=counts.__getitem__, default="") for x in annotations.object_names)
    labels = np.array([class_index.get(name, 0) for name in names], np.int64)[table.labels]
    box_mask = labels > 0
    changes["objects dropped: name outside the vocabulary"] = int((~box_mask).sum())

    rows = np.append(np.where(box_mask, box_mask.cumsum() - 1, DROPPED_INDEX), DROPPED_INDEX)  # which maps to itself
    subjects, objects = rows[table.relations[:, 0]], rows[table.relations[:, 2]]
    predicates = np.array([predicate_index.get(p, 0) for p in annotations.predicates], np.int64)[table.relations[:, 1]]
    drop_masks = {
        "lost an end": (subjects == DROPPED_INDEX) | (objects == DROPPED_INDEX),
        "predicate outside the vocabulary": predicates == 0,
    }
    if drop_self_relations:
        drop_masks["both ends are one box"] = subjects == objects
    keep_mask = np.ones(len(predicates), bool)
    for cause, drop_mask in drop_masks.items():
        changes[f"relations dropped: {cause}"] = int((keep_mask & drop_mask).sum())
        keep_mask &= ~drop_mask

    changes["classes kept"], changes["predicates kept"] = len(class_index), len(predicate_index)
    changes["objects kept"], changes["relations kept"] = int(box_mask.sum()), int(keep_mask.sum())
    box_columns = table.boxes[box_mask], labels[box_mask], table.box_images[box_mask]
    relations = np.stack([subjects, predicates, objects], 1)[keep_mask]
    return AnnotationTable(table.images, *box_columns, relations, table.relation_images[keep_mask])
