"""Reader for the visual relationship CSVs of Open Images V6 (Kuznetsova et al. 2020), under their released names.

The files are `oidv6-{train,validation,test}-annotations-vrd.csv`, for the splits that are needed, and
`class-descriptions-boxable.csv`, optionally in `annotations/`. `oidv6-class-descriptions.csv` and the V7 description
files are accepted too. The images are in `{train,validation,test}/` or in shards such as `train_0/`, optionally in
`images/`. An image's key is its `ImageID`. Boxes refer to the stored pixels, regardless of the EXIF orientation.

* A row whose `RelationshipLabel` is `is` states an attribute, such as "table is wooden". Such rows are skipped, and
  counted in a warning. An image with no other row is not in the dataset, and its file is not needed.
* The objects are the endpoints of the relations. Endpoints with the same label and box are one object. The detection
  CSVs are not read.
* The vocabulary has the classes and predicates that occur, under their display names. Two labels with one display name
  stay distinct, as `Name (/m/...)`. Predicates are named by `oidv6-relationships-description.csv` if it exists, and
  otherwise `inside_of` becomes `inside of`.
* Coordinates are normalized, so the size comes from the image file. Without that file, `score` uses the prediction's
  `width` and `height`, and training assumes a square image.
* Evaluation reports recall, not the weighted mAP of the Open Images challenge.
"""

import logging
import re
from array import array
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aggnn.data.csv_io import read_columns, read_rows
from aggnn.data.dataset import Dataset, find_split_files
from aggnn.data.json_io import format_image_location, quote_text
from aggnn.data.names import IndexAllocator, NameIndex, casefold_name, normalize_name
from aggnn.data.validation import build_vocabulary, check_box_count
from aggnn.errors import InputError
from aggnn.structures.scene_graph import SceneGraph

logger = logging.getLogger("aggnn")

ANNOTATIONS = "oidv6-{}-annotations-vrd.csv"
CLASS_DESCRIPTIONS = (  # the first file that lists a label gives its name
    "class-descriptions-boxable.csv",
    "oidv6-class-descriptions-boxable.csv",
    "oidv7-class-descriptions-boxable.csv",
    "oidv6-class-descriptions.csv",
    "oidv7-class-descriptions.csv",
    "class-descriptions.csv",
)
SUBDIRECTORY = "annotations"
_PREDICATE_DESCRIPTIONS = "oidv6-relationships-description.csv"
_RELEASED_SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}
_COORDINATE_COLUMNS = tuple(name + end for end in "12" for name in ("XMin", "YMin", "XMax", "YMax"))
_COLUMNS = ("RelationshipLabel", "ImageID", "LabelName1", "LabelName2", *_COORDINATE_COLUMNS)
_ATTRIBUTE_PREDICATE = "is"
_MAX_OVERHANG = 0.1  # of a box past the image's border, as a fraction of the side
_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?[eE]\+\d+")


@dataclass
class _Relations:
    """The relations of one file in flat arrays, since a file has millions of rows."""

    path: Path
    images: IndexAllocator = field(default_factory=IndexAllocator)
    labels: IndexAllocator = field(default_factory=IndexAllocator)
    predicates: IndexAllocator = field(default_factory=IndexAllocator)
    rows: "array[int]" = field(default_factory=lambda: array("i"))  # image, subject label, object label, predicate
    coordinates: "array[float]" = field(default_factory=lambda: array("f"))  # _COORDINATE_COLUMNS


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Find each split's file, in `directory` or in its `SUBDIRECTORY`."""
    return find_split_files(directory, ANNOTATIONS, SUBDIRECTORY, list(_RELEASED_SPLIT_NAMES.values()))


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read the object relations in `directory`. The vocabulary has only the classes and predicates that they use."""
    paths = find_annotation_files(directory)
    parent = next(iter(paths.values())).parent
    class_paths = [path for name in CLASS_DESCRIPTIONS if (path := parent / name).is_file()]
    if not class_paths:
        raise InputError(f"{parent}: {CLASS_DESCRIPTIONS[0]} is missing; download it from Open Images")
    class_names = {label: name for path in class_paths[::-1] for label, name in _read_descriptions(path).items()}

    files = {split: _read_relations(path, class_names, class_paths[0]) for split, path in paths.items()}
    class_names = _disambiguate_names({label: class_names[label] for file in files.values() for label in file.labels})
    predicate_labels = {label for file in files.values() for label in file.predicates}
    predicate_names = _read_predicate_names(parent / _PREDICATE_DESCRIPTIONS, predicate_labels)
    if not predicate_names:
        raise InputError(f"{parent / ANNOTATIONS.format('*')}: no row is a relation between two objects")
    vocabulary = build_vocabulary(str(parent), sorted(class_names.values()), sorted(set(predicate_names.values())))
    stored = {
        split: _build_graphs(
            file,
            NameIndex(vocabulary.classes).get_indices([class_names[label] for label in file.labels]),
            NameIndex(vocabulary.predicates).get_indices([predicate_names[label] for label in file.predicates]),
        )
        for split, file in files.items()
    }
    directories = {split: _list_image_directories(image_root, _RELEASED_SPLIT_NAMES[split]) for split in stored}
    return Dataset("open-images", directory, vocabulary, stored, directories, ".jpg")


def _list_image_directories(root: Path, split_name: str) -> list[Path]:
    """List a split's image directories under `root`, including the released shards train_0, train_1 and so on."""
    parents = (root, root / "images")
    shards = [path for parent in parents for path in sorted(parent.glob(f"{split_name}_*/"))]
    return [*(parent / split_name for parent in parents), *shards, root / "images", root]


def _read_descriptions(path: Path) -> dict[str, str]:
    """Read the display name of each label from `path`. Only some of the released files have a header."""
    names: dict[str, str] = {}
    label_column, name_column = 0, 1
    for line_number, cells in read_rows(path):
        if "labelname" in (header := list(map(casefold_name, cells))) and "displayname" in header:
            label_column, name_column = header.index("labelname"), header.index("displayname")
        if len(cells) <= max(label_column, name_column):
            continue
        if cells[name_column].lstrip().startswith("/m/"):
            label_column, name_column = name_column, label_column
        label, name = cells[label_column].strip(), normalize_name(cells[name_column])
        if "\n" in cells[name_column].strip():
            raise InputError(
                f"{path}, line {line_number}: the name of {quote_text(label)} spans lines; check its quotes"
            )
        if name and names.setdefault(label, name) != name:
            raise InputError(
                f"{path}, line {line_number}: label {quote_text(label)} is named both {quote_text(names[label])} and "
                f"{quote_text(name)}; keep one row for it"
            )
    return names


def _read_predicate_names(path: Path, labels: set[str]) -> dict[str, str]:
    """Map `labels` to the display names in `path`. The default is the label with spaces for its underscores."""
    descriptions = {}
    if path.is_file():
        descriptions = {casefold_name(label): name for label, name in _read_descriptions(path).items()}
        if missing := sorted(label for label in labels if casefold_name(label) not in descriptions):
            logger.warning("%s lacks %d predicates, such as %s", path.name, len(missing), quote_text(missing[0]))
    return {
        label: descriptions.get(casefold_name(label)) or normalize_name(label.replace("_", " ")) for label in labels
    }


def _disambiguate_names(class_names: dict[str, str]) -> dict[str, str]:
    """Append the label to each display name that occurs twice in `class_names`, so that its classes stay distinct."""
    counts = Counter(map(casefold_name, class_names.values()))
    return {
        label: name if counts[casefold_name(name)] == 1 else f"{name} ({label})" for label, name in class_names.items()
    }


def _read_relations(path: Path, class_names: dict[str, str], class_path: Path) -> _Relations:
    """Parse the rows of `path`, skipping attributes. Each label must be in `class_names`, read from `class_path`."""
    relations, attribute_count = _Relations(path), 0
    for line_number, cells in read_columns(path, _COLUMNS):
        if cells[0].strip().lower() == _ATTRIBUTE_PREDICATE:
            attribute_count += 1
            continue
        predicate, image, *labels = map(str.strip, cells[:4])
        try:
            if not (predicate and image):
                raise InputError(f"{'ImageID' if predicate else 'RelationshipLabel'} is empty; correct the row")
            if image not in relations.images and _SCIENTIFIC_NOTATION.fullmatch(image):
                raise InputError(
                    f"ImageID {quote_text(image)} was rounded by a spreadsheet; import that column as text"
                )
            for column, label in zip(_COLUMNS[2:4], labels, strict=True):
                if label not in class_names:
                    raise InputError(
                        f"{column} {quote_text(label)} is not in {class_path.name}; use files of one release"
                    )
            relations.coordinates.extend(_parse_coordinates(cells[4:]))
        except InputError as error:
            raise InputError(f"{path}, line {line_number}: {error}") from None
        subject, object_ = (relations.labels[label] for label in labels)
        relations.rows.extend((relations.images[image], subject, object_, relations.predicates[predicate]))
    if attribute_count:
        logger.warning(
            '%s: skipped %s attribute rows (RelationshipLabel "is"), which relate no two objects',
            *(path.name, f"{attribute_count:,}"),
        )
    return relations


def _parse_coordinates(cells: tuple[str, ...]) -> list[float]:
    """Parse the cells of `_COORDINATE_COLUMNS`. They are at most about 1, so a comma can only be a decimal comma."""
    values = []
    for column, cell in zip(_COORDINATE_COLUMNS, cells, strict=True):
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            raise InputError(f"{column} must be a number, got {quote_text(cell)}") from None
        if not -_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG:
            raise InputError(f"{column} must be in [0, 1], got {cell.strip()}; use normalized coordinates")
        values.append(value)
    for index in (0, 1, 4, 5):
        if values[index] > values[index + 2]:
            low, high = (f"{_COORDINATE_COLUMNS[i]} {values[i]:g}" for i in (index, index + 2))
            raise InputError(f"{low} is greater than {high}; correct the row")
    return values


def _build_graphs(
    relations: _Relations, class_indices: NDArray[np.int64], predicate_indices: NDArray[np.int64]
) -> list[SceneGraph]:
    """Build one graph for each image, sorted by ImageID. Endpoints with the same class and box are one object."""
    rows = np.asarray(relations.rows).reshape(-1, 4)
    images, labels = rows[:, 0].repeat(2), class_indices[rows[:, 1:3].ravel()]
    boxes = np.asarray(relations.coordinates).reshape(-1, 4)

    order = np.lexsort((*boxes.T[::-1], labels, images))
    images, labels, boxes = images[order], labels[order], boxes[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (images[1:] != images[:-1]) | (labels[1:] != labels[:-1]) | (boxes[1:] != boxes[:-1]).any(1)
    image_indices = np.arange(len(relations.images) + 1)
    node_offsets = np.searchsorted(images[is_new], image_indices)
    nodes = np.empty(len(order), np.int64)
    nodes[order] = is_new.cumsum() - 1 - node_offsets[images]
    labels, boxes = labels[is_new], boxes[is_new]

    row_order = np.argsort(rows[:, 0], kind="stable")
    triplets = np.stack([nodes[::2], predicate_indices[rows[:, 3]], nodes[1::2]], 1)[row_order]
    row_offsets = np.searchsorted(rows[row_order, 0], image_indices)
    graphs = []
    for image, (start, stop), (first_row, stop_row) in sorted(
        zip(relations.images, pairwise(node_offsets.tolist()), pairwise(row_offsets.tolist()), strict=True)
    ):
        check_box_count(format_image_location(relations.path, image), stop - start)
        graphs.append(
            SceneGraph(image, boxes[start:stop], labels[start:stop], triplets[first_row:stop_row], normalized=True)
        )
    return graphs
