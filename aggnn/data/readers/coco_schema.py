"""The COCO schema, extended with `rel_categories` and `rel_annotations`, for all layouts that are based on it."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from aggnn.data.dataset import Splits
from aggnn.data.json_io import format_image_location, quote_text, read_json
from aggnn.data.names import casefold_name, normalize_name
from aggnn.data.validation import Triplet, build_graph, build_vocabulary, from_xywh, parse_declared_size
from aggnn.errors import InputError
from aggnn.structures.scene_graph import BACKGROUND, Box, SceneGraph, Vocabulary

logger = logging.getLogger("aggnn")

Id = int | str  # compared as strings, so 7 and "7" are equal


class _Entry(msgspec.Struct, gc=False):
    id: Id


class _Image(_Entry, gc=False):
    file_name: str
    width: int | None = None
    height: int | None = None


class Category(_Entry, gc=False):
    """An entry of `categories` or `rel_categories`, with normalized names."""

    name: str
    supercategory: str | int | None = None

    def __post_init__(self) -> None:
        self.name = normalize_name(self.name)
        if isinstance(self.supercategory, str):
            self.supercategory = normalize_name(self.supercategory)


class _Annotation(_Entry, gc=False):
    image_id: Id
    category_id: Id
    bbox: Box  # x, y, width, height
    iscrowd: bool | int | None = None


class Relation(msgspec.Struct, gc=False):
    """An entry of `rel_annotations`. `subject_id` and `object_id` are annotation ids."""

    image_id: Id
    subject_id: Id
    object_id: Id
    predicate_id: Id


class CocoFile(msgspec.Struct):
    """The annotation file of one split."""

    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[Category]
    rel_categories: list[Category] | None = None
    rel_annotations: list[Relation] | None = None


@dataclass
class _GraphBuilder:
    """Accumulates the annotations of one image."""

    image: _Image
    boxes: list[Box] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    crowd: list[bool] = field(default_factory=list)
    relations: list[Triplet] = field(default_factory=list)
    nodes: dict[str, int] = field(default_factory=dict)  # annotation id to box index


def read_splits(location: str, paths: Mapping[str, Path]) -> tuple[Vocabulary, Splits]:
    """Decode each split's file in `paths`, and pass them to `build_splits`."""
    return build_splits(location, paths, {split: read_json(path, CocoFile) for split, path in paths.items()})


def build_splits(location: str, paths: Mapping[str, Path], files: Mapping[str, CocoFile]) -> tuple[Vocabulary, Splits]:
    """Convert each split's entry in `files` to graphs with a common vocabulary. `location` names all `paths`."""
    # Category ids may differ between splits, so categories are matched and sorted by name.
    classes: set[str] = set()
    predicates: set[str] = set()
    for split, file in files.items():
        file_classes = _collect_names(file.categories, (annotation.category_id for annotation in file.annotations))
        file_predicates = _collect_names(file.rel_categories, (r.predicate_id for r in file.rel_annotations or []))
        if classes and (new := _find_new_names(file_classes, classes) + _find_new_names(file_predicates, predicates)):
            example = quote_text(new[0])
            logger.warning("%s lists %d names that no earlier split does, such as %s", paths[split], len(new), example)
        classes |= file_classes
        predicates |= file_predicates
    if not predicates:
        first_path = next(iter(paths.values()))
        raise InputError(f"{first_path}: plain COCO has no relations; add rel_categories and rel_annotations")
    vocabulary = build_vocabulary(location, sorted(classes), sorted(predicates))
    return vocabulary, {split: _build_graphs(paths[split], file, vocabulary) for split, file in files.items()}


def _collect_names(categories: list[Category] | None, used_ids: Iterable[Id]) -> set[str]:
    """Return the names of `categories`, without placeholders that are not among `used_ids`.

    A placeholder is the background, or a supercategory such as the project name that Roboflow lists first.
    """
    used_keys = set(map(str, used_ids))
    placeholders = {BACKGROUND} | {c.supercategory for c in categories or [] if c.supercategory != c.name}
    return {c.name for c in categories or [] if str(c.id) in used_keys or c.name not in placeholders}


def _find_new_names(names: set[str], known_names: set[str]) -> list[str]:
    known_keys = set(map(casefold_name, known_names))
    return sorted(name for name in names if casefold_name(name) not in known_keys)


def _build_graphs(path: Path, file: CocoFile, vocabulary: Vocabulary) -> list[SceneGraph]:
    """Resolve the ids in `file`, which was read from `path`, and return one graph for each image."""

    def index_by_id[E: _Entry](section: str, entries: list[E]) -> dict[str, E]:
        entries_by_id: dict[str, E] = {}
        for entry in entries:
            if entries_by_id.setdefault(str(entry.id), entry) is not entry:
                raise InputError(f"{path}: {section} contains id {entry.id!r} twice; use unique ids")
        return entries_by_id

    def map_category_ids(section: str, categories: list[Category], names: tuple[str, ...]) -> dict[str, int]:
        indices = {name: index for index, name in enumerate(names)}
        return {id: indices[c.name] for id, c in index_by_id(section, categories).items() if c.name in indices}

    def resolve_id[T](location: str, key: str, id: Id, section: str, targets: dict[str, T]) -> T:
        if str(id) not in targets:
            raise InputError(f"{path}, {location}: {key} {id!r} is not in {section} ({len(targets)} entries)")
        return targets[str(id)]

    classes = map_category_ids("categories", file.categories, vocabulary.classes)
    predicates = map_category_ids("rel_categories", file.rel_categories or [], vocabulary.predicates)
    builders = {id: _GraphBuilder(image) for id, image in index_by_id("images", file.images).items()}
    for id, annotation in index_by_id("annotations", file.annotations).items():
        location = f"annotation {annotation.id!r}"
        builder = resolve_id(location, "image_id", annotation.image_id, "images", builders)
        builder.nodes[id] = len(builder.boxes)
        builder.boxes.append(from_xywh(*annotation.bbox))
        builder.crowd.append(bool(annotation.iscrowd))
        builder.labels.append(resolve_id(location, "category_id", annotation.category_id, "categories", classes))
    if file.rel_annotations is None:
        logger.warning("%s has no rel_annotations: its images are read as having no relations", path)
    for index, relation in enumerate(file.rel_annotations or []):
        location, section = f"rel_annotations[{index}]", f"the annotations of image {relation.image_id!r}"
        builder = resolve_id(location, "image_id", relation.image_id, "images", builders)
        subject = resolve_id(location, "subject_id", relation.subject_id, section, builder.nodes)
        predicate = resolve_id(location, "predicate_id", relation.predicate_id, "rel_categories", predicates)
        object_ = resolve_id(location, "object_id", relation.object_id, section, builder.nodes)
        builder.relations.append((subject, predicate, object_))

    graphs: dict[str, SceneGraph] = {}
    for builder in builders.values():
        key, size = builder.image.file_name, parse_declared_size(builder.image.width, builder.image.height)
        location = format_image_location(path, key)
        if key in graphs:
            raise InputError(f"{location}: two entries of images have this file_name; merge them")
        graphs[key] = build_graph(location, key, builder.boxes, builder.labels, builder.relations, size, builder.crowd)
    return list(graphs.values())
