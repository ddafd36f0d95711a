"""Reader for Open Images as repackaged by PySGG (Li et al. 2021), which EGTR and SGTR train on.

The files are `vrd-{train,val,test}-anno.json` and `categories_dict.json`, optionally in `annotations/`. The images are
in `images/`. An image's key is its `img_fn`. Boxes refer to the stored pixels, regardless of the EXIF orientation.
"""

from pathlib import Path

import msgspec

from aggnn.data import validation
from aggnn.data.dataset import Dataset, find_split_files
from aggnn.data.json_io import check_unique_image, format_image_location, read_json, read_json_array
from aggnn.data.names import NameIndex, normalize_name
from aggnn.data.validation import IndexedList, Triplet
from aggnn.errors import InputError
from aggnn.structures.scene_graph import Box, SceneGraph

ANNOTATIONS = "vrd-{}-anno.json"
CATEGORIES = "categories_dict.json"
SUBDIRECTORY = "annotations"


class _Categories(msgspec.Struct):
    obj: list[str]
    rel: list[str]


class _Image(msgspec.Struct, gc=False):
    img_fn: str | int  # the file name without ".jpg"
    bbox: list[Box]  # x1, y1, x2, y2 in pixels
    det_labels: list[int]
    rel: list[Triplet]  # subject, object, predicate
    img_size: tuple[int, int] = (0, 0)  # width, height


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Find each split's file, in `directory` or in its `SUBDIRECTORY`."""
    return find_split_files(directory, ANNOTATIONS, SUBDIRECTORY)


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read all splits in `directory`, whose images are under `image_root`. Categories with equal names are merged."""
    paths = find_annotation_files(directory)
    categories_path = next(iter(paths.values())).with_name(CATEGORIES)
    categories = read_json(categories_path, _Categories)
    names = [list(map(normalize_name, entries)) for entries in (categories.obj, categories.rel)]
    vocabulary = validation.build_vocabulary(str(categories_path), *(list(dict.fromkeys(x)) for x in names))
    classes = IndexedList(CATEGORIES, NameIndex(vocabulary.classes).get_indices(names[0]).tolist())
    predicates = IndexedList(CATEGORIES, NameIndex(vocabulary.predicates).get_indices(names[1]).tolist())
    stored = {split: _read_graphs(path, classes, predicates) for split, path in paths.items()}
    directories = dict.fromkeys(stored, (image_root / "images", image_root))
    return Dataset("pysgg", directory, vocabulary, stored, directories, ".jpg")


def _read_graphs(path: Path, classes: IndexedList[int], predicates: IndexedList[int]) -> list[SceneGraph]:
    """Read one split. `classes` and `predicates` map the file's indices to those of the vocabulary."""
    graphs: dict[str, SceneGraph] = {}
    for image in read_json_array(path, _Image):
        check_unique_image(path, key := str(image.img_fn), graphs)
        location, nodes = format_image_location(path, key), IndexedList("bbox", range(len(image.bbox)))
        if (label_count := len(image.det_labels)) != len(image.bbox):
            raise InputError(f"{location}: bbox has {len(image.bbox)} entries but det_labels has {label_count}")
        boxes = [validation.check_box_order(location, box) for box in image.bbox]
        labels = [classes.get_item(location, "label", label) for label in image.det_labels]
        relations = validation.resolve_relations(location, image.rel, nodes, predicates)
        size = validation.parse_declared_size(*image.img_size)
        graphs[key] = validation.build_graph(location, key, boxes, labels, relations, size)
    return list(graphs.values())
