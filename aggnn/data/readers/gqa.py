"""Reader for the scene graphs of GQA (Hudson and Manning 2019).

The files are `{train,val}_sceneGraphs.json`, optionally in `sceneGraphs/`. The images are in `images/`. An image's key
is its id. Boxes refer to the stored pixels, regardless of the EXIF orientation.
"""

from pathlib import Path

import msgspec

from aggnn.data.dataset import Dataset, find_split_files
from aggnn.data.json_io import format_image_location, quote_text, read_json_images
from aggnn.data.names import IndexAllocator, NameIndex, normalize_name
from aggnn.data.validation import build_graph, build_vocabulary, from_xywh, parse_declared_size
from aggnn.errors import InputError
from aggnn.structures.scene_graph import SceneGraph

SUBDIRECTORY = "sceneGraphs"


class _Relation(msgspec.Struct, gc=False):
    name: str
    object: int | str


class _Object(msgspec.Struct, gc=False):
    name: str
    x: float
    y: float
    w: float
    h: float
    relations: tuple[_Relation, ...] = ()


class _Image(msgspec.Struct, gc=False):
    objects: dict[str, _Object]
    width: int | None = None
    height: int | None = None


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Find each split's file, in `directory` or in its `SUBDIRECTORY`."""
    return find_split_files(directory, "{}_sceneGraphs.json", SUBDIRECTORY)


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read all splits in `directory`, whose images are under `image_root`."""
    # The files have no vocabulary, so names are indexed by first occurrence and then reindexed in sorted order.
    classes, predicates = IndexAllocator(), IndexAllocator()
    stored = {
        split: [_to_graph(path, key, image, classes, predicates) for key, image in read_json_images(path, _Image)]
        for split, path in find_annotation_files(directory).items()
    }
    names = (sorted(set(map(normalize_name, indices))) for indices in (classes, predicates))
    vocabulary = build_vocabulary(str(directory / "*_sceneGraphs.json"), *names)
    class_indices = NameIndex(vocabulary.classes).get_indices(list(classes))
    predicate_indices = NameIndex(vocabulary.predicates).get_indices(list(predicates))
    for graph in (graph for graphs in stored.values() for graph in graphs):
        graph.labels[:], graph.relations[:, 1] = class_indices[graph.labels], predicate_indices[graph.relations[:, 1]]
    directories = dict.fromkeys(stored, (image_root / "images", image_root))
    return Dataset("gqa", directory, vocabulary, stored, directories, ".jpg")


def _to_graph(path: Path, key: str, image: _Image, classes: IndexAllocator, predicates: IndexAllocator) -> SceneGraph:
    """Convert one `image` entry to a graph, and add its new names to `classes` and `predicates`."""
    location = format_image_location(path, key)
    nodes = {id: index for index, id in enumerate(image.objects)}
    relations = []
    for id, subject in image.objects.items():
        for relation in subject.relations:
            if (object_id := str(relation.object)) not in nodes:
                raise InputError(
                    f"{location}: object {quote_text(id)} has a relation to {quote_text(object_id)}, which is not "
                    "among the image's objects; correct the id"
                )
            relations.append((nodes[id], predicates[relation.name], nodes[object_id]))
    boxes = [from_xywh(entry.x, entry.y, entry.w, entry.h) for entry in image.objects.values()]
    labels = [classes[entry.name] for entry in image.objects.values()]
    return build_graph(location, key, boxes, labels, relations, parse_declared_size(image.width, image.height))
