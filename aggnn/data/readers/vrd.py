"""Reader for the layout of Visual Relationship Detection (Lu et al. 2016).

The files are `annotations_{train,test}.json`, `objects.json` and `predicates.json`, optionally in `json_dataset/`. The
images are in `sg_{train,test}_images/`, optionally in `sg_dataset/`. An image's key is its file name. Endpoints with
the same category and box are one object. Boxes refer to the stored pixels, regardless of the EXIF orientation.
"""

from pathlib import Path

import msgspec

from aggnn.data.dataset import Dataset, find_split_files
from aggnn.data.json_io import format_image_location, read_json, read_json_images
from aggnn.data.names import IndexAllocator, normalize_name
from aggnn.data.validation import IndexedList, build_graph, build_vocabulary, check_box_order
from aggnn.structures.scene_graph import Box, SceneGraph

SUBDIRECTORY = "json_dataset"


class _Endpoint(msgspec.Struct, frozen=True, gc=False):
    """The subject or object of a relation. Equal endpoints are one object."""

    category: int
    bbox: Box  # ymin, ymax, xmin, xmax


class _Relation(msgspec.Struct, gc=False):
    subject: _Endpoint
    predicate: int
    object: _Endpoint


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Find each split's file, in `directory` or in its `SUBDIRECTORY`."""
    return find_split_files(directory, "annotations_{}.json", SUBDIRECTORY)


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read all splits in `directory`, whose images are under `image_root`."""
    paths = find_annotation_files(directory)
    name_paths = [next(iter(paths.values())).with_name(name) for name in ("objects.json", "predicates.json")]
    names = [list(map(normalize_name, read_json(path, list[str]))) for path in name_paths]
    vocabulary = build_vocabulary(f"{name_paths[0]} and predicates.json", *names)
    classes = IndexedList("objects.json", range(1, len(vocabulary.classes)))
    predicates = IndexedList("predicates.json", range(1, len(vocabulary.predicates)))

    def to_graph(path: Path, key: str, entries: list[_Relation]) -> SceneGraph:
        location, nodes = format_image_location(path, key), IndexAllocator()
        relations = [
            (nodes[entry.subject], predicates.get_item(location, "predicate", entry.predicate), nodes[entry.object])
            for entry in entries
        ]
        bboxes = (node.bbox for node in nodes)
        boxes = [check_box_order(location, b, (b[2], b[0], b[3], b[1]), "ymin, ymax, xmin, xmax") for b in bboxes]
        labels = [classes.get_item(location, "category", node.category) for node in nodes]
        return build_graph(location, key, boxes, labels, relations)

    stored = {
        split: [to_graph(path, *item) for item in read_json_images(path, list[_Relation])]
        for split, path in paths.items()
    }
    directories = {
        split: [image_root / f"sg_{split}_images", image_root / f"sg_dataset/sg_{split}_images", image_root]
        for split in stored
    }
    return Dataset("vrd", directory, vocabulary, stored, directories)
