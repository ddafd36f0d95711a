"""Decoding of a detector's labels to class names.

The meaning of a class id is never inferred, since even COCO has two numberings.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from reprlib import repr as abbreviate
from typing import Any, NamedTuple

import msgspec

from aggnn.data.detector_outputs import ParsedOutput, to_builtin
from aggnn.data.json_io import decode_json, is_json_array, quote_text, read_json
from aggnn.data.names import NameIndex
from aggnn.data.validation import parse_declared_size
from aggnn.errors import InputError
from aggnn.structures.scene_graph import BACKGROUND

Names = str | PathLike[str] | Sequence[str] | Mapping[Any, str]  # see `read_names`

_PLACEHOLDER_NAMES = ("", "N/A", BACKGROUND)  # "N/A" marks the category ids that COCO does not use
# A class id in a string. transformers and Ultralytics write LABEL_3 and class3 for a model that has no class names.
_CLASS_ID = re.compile(r"\s*(?:LABEL_|class_?)?([-+]?\d+(?:\.\d*)?)\s*")

# Indexed by COCO category id. The ids of its 80 classes are not contiguous.
_COCO_CLASS_NAMES = (
    "N/A,person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,N/A,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,N/A,backpack,umbrella,N/A,N/A,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,"
    "tennis racket,bottle,N/A,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,"
    "hot dog,pizza,donut,cake,chair,couch,potted plant,bed,N/A,dining table,N/A,N/A,toilet,N/A,tv,laptop,mouse,remote,"
    "keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,N/A,book,clock,vase,scissors,teddy bear,hair drier,"
    "toothbrush"
)


class LabelNames(NamedTuple):
    """The parsed `names` option."""

    labels: dict[int, str]  # class name by id
    images: dict[str, tuple[str, tuple[int, int] | None]]  # file name and (width, height) by COCO image id
    are_category_ids: bool = False  # the keys of `labels` are COCO category ids, not contiguous indices from 0


class _Category(msgspec.Struct):
    id: int
    name: str


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class LabelDecoder:
    """Decodes labels with the `names` option. A numeric string is a class id, unless it is one of `classes`."""

    def __init__(self, names: Names | None = None, classes: Sequence[str] = (BACKGROUND,)) -> None:
        self.names, self._classes = None if names is None else read_names(names), classes

    def decode_labels(self, location: str, output: ParsedOutput, box_count: int) -> list[str | None]:
        """Return each box's class name or None, and add unused label columns to `output.ignored_fields`."""
        columns = output.label_columns
        for field, column in columns.items():
            if not isinstance(column, list) or len(column) != box_count:
                raise InputError(f"{location}: {field} must list {box_count} labels or None, got {abbreviate(column)}")
        detector_names = None if output.class_names is None else read_names(output.class_names).labels

        @cache
        def decode_box(*values: str | float | None) -> str | None:
            labels = [label for label in values if label is not None]
            # Without `names`, a field with a class name takes precedence over one with a class id.
            texts = [label for label in labels if self._parse_class_id(label) is None]
            label = next(iter(labels if self.names else texts or labels), None)
            output.ignored_fields.update(
                field for field, value in zip(columns, values, strict=True) if value != label and value in texts
            )
            if detector_names and isinstance(label, int):
                label = detector_names.get(label, label)
            return self._decode_label(location, label, output.zero_based)

        normalized = ([_normalize_label(location, field, x) for x in column] for field, column in columns.items())
        return [decode_box(*values) for values in zip(*normalized, strict=True)] if columns else [None] * box_count

    @cached_property
    def _class_indices(self) -> NameIndex:
        return NameIndex(self._classes)

    def _parse_class_id(self, label: str | float) -> float | None:
        """Return the class id that `label` denotes, or None if it is a class name."""
        if not isinstance(label, str):
            return label
        if (match := _CLASS_ID.fullmatch(label)) is None:
            return None
        is_class = not (self.names and label.isdecimal()) and self._class_indices[label]
        return None if is_class else float(match[1])

    def _decode_label(self, location: str, label: Any, zero_based: bool) -> str | None:
        """Return the class name for `label`, or None. `zero_based` means that the detector's class ids start at 0."""
        if label is not None and (class_id := self._parse_class_id(label)) is not None:
            if self.names is None:
                raise InputError(f"{location}: label {label} is a class id; pass the class names as --names or names=")
            if zero_based and self.names.are_category_ids:
                raise InputError(
                    f"{location}: the detector's class ids start at 0, but names holds COCO category ids; pass "
                    '"coco80" or the list of its class names'
                )
            if class_id not in self.names.labels:
                hint = '"coco80" for 0-based COCO classes, or ' * (class_id == 0 and self.names.are_category_ids)
                raise InputError(f"{location}: label {label} is not in names; pass {hint}the detector's class names")
            label = self.names.labels[int(class_id)]
        return None if label is None or label.strip() in _PLACEHOLDER_NAMES else str(label)


def _normalize_label(location: str, field: str, label: Any) -> str | float | None:
    """Return a string, a number, or None for a missing label, which pandas writes as NaN."""
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, bool) or not (label is None or isinstance(label, str | int | float)):
        raise InputError(f"{location}: {field} must hold class names or class ids, got {abbreviate(label)}")
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return None if label != label or label == "" else label


def read_names(names: Names) -> LabelNames:
    """Parse `names`: "coco", "coco80", a list indexed from 0, a mapping from id to name, or the path of a JSON file.

    The file holds such a list or mapping, COCO annotations, or a transformers config with `id2label`.
    """
    if isinstance(names, str) and names == "coco":
        # Id 0 is omitted: a detector that emits it uses the "coco80" numbering, so all its names would be wrong.
        return LabelNames(dict(enumerate(_COCO_CLASS_NAMES.split(",")[1:], 1)), {}, are_category_ids=True)
    if isinstance(names, str) and names == "coco80":
        return read_names([name for name in _COCO_CLASS_NAMES.split(",") if name not in _PLACEHOLDER_NAMES])
    if isinstance(names, str | PathLike):
        return _read_names_file(Path(names))
    try:
        entries = list(names.items() if isinstance(names, Mapping) else enumerate(to_builtin(names)))
        if isinstance(names, set | frozenset | bytes) or not all(isinstance(x, str | int | None) for _, x in entries):
            raise TypeError
        return LabelNames({int(index): "" if name is None else str(name) for index, name in entries}, {})
    except (TypeError, ValueError):
        expected = 'a list of names, a mapping from ids to names, a JSON file, "coco" or "coco80"'
        raise InputError(f"names must be {expected}, got {abbreviate(names)}") from None


def _read_names_file(path: Path) -> LabelNames:
    """Parse the JSON file at `path`, in any of the formats of `read_names`."""
    if is_json_array(path):
        return read_names(read_json(path, list[str | int | None]))  # type: ignore[arg-type]
    fields = read_json(path, dict[str, msgspec.Raw])
    if "id2label" in fields:
        return read_names(decode_json(fields["id2label"], dict[int, str], f"{path}, id2label"))
    if "categories" not in fields:
        if not fields or not all(key.isdecimal() for key in fields):
            raise InputError(f"{path}: expected a list of names, a mapping from ids to names, categories or id2label")
        return read_names({key: decode_json(name, str, f"{path}, id {key}") for key, name in fields.items()})
    categories = decode_json(fields["categories"], list[_Category], f"{path}, categories")
    images = decode_json(fields.get("images", b"[]"), list[_Image], f"{path}, images")
    _check_unique_ids(f"{path}: category", {(str(x.id), x.name) for x in categories})
    _check_unique_ids(f"{path}: image", {(str(x.id), x.file_name) for x in images})
    labels = {category.id: category.name for category in categories}
    by_id = {str(image.id): (image.file_name, parse_declared_size(image.width, image.height)) for image in images}
    return LabelNames(labels, by_id, are_category_ids=sorted(labels) != list(range(len(labels))))


def _check_unique_ids(location: str, entries: set[tuple[str, str]]) -> None:
    """Raise `InputError` if an id occurs in more than one of the (id, name) `entries`."""
    for key, count in Counter(key for key, _ in entries).most_common(1):
        if count > 1:
            raise InputError(f"{location} id {quote_text(key)} has {count} names; ids must be unique")
