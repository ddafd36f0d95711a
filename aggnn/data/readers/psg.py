"""Reader for the Panoptic Scene Graph dataset (Yang et al. 2022). It reads the boxes and ignores the masks.

The file is `psg.json`, or else `psg_train_val.json` or `psg_val_test.json`, optionally in `psg/` beside `coco/`. The
images are in `coco/` or `images/`. An image's key is its `image_id`. Boxes refer to the stored pixels, regardless of
the EXIF orientation.

Without the masks, the metrics are not comparable with published ones. The challenge files have no ground truth for the
test images, so with `psg_train_val.json` the challenge's validation images are the test split.
"""

import logging
from pathlib import Path

import msgspec

from aggnn.data import validation
from aggnn.data.dataset import Dataset, Splits
from aggnn.data.json_io import check_unique_image, format_image_location, read_json
from aggnn.data.names import normalize_name
from aggnn.data.validation import IndexedList, Triplet
from aggnn.errors import InputError
from aggnn.structures.scene_graph import Box, SceneGraph, Vocabulary

# The full release, then the challenge's two subsets of it. The last adds only test images with no ground truth.
ANNOTATIONS = ("psg.json", "psg_train_val.json", "psg_val_test.json")
SUBDIRECTORY = "psg"

logger = logging.getLogger("aggnn")


class _Annotation(msgspec.Struct, gc=False):
    bbox: Box  # x1, y1, x2, y2
    category_id: int


class _Segment(msgspec.Struct, gc=False):
    iscrowd: bool | int | None = None


class _Image(msgspec.Struct, gc=False):
    image_id: int | str
    file_name: str
    annotations: list[_Annotation]
    relations: list[Triplet]  # subject, object, predicate
    segments_info: list[_Segment] = []
    width: int | None = None
    height: int | None = None


class _File(msgspec.Struct):
    thing_classes: list[str]
    stuff_classes: list[str]
    predicate_classes: list[str]
    data: list[_Image]
    test_image_ids: list[int | str] = []


def find_annotation_files(directory: Path) -> list[Path]:
    """Find the files in `directory`, and in its `SUBDIRECTORY` if that is next to `coco`, as in OpenPSG."""
    parents = [directory, directory / SUBDIRECTORY] if (directory / "coco").is_dir() else [directory]
    return [path for parent in parents for name in ANNOTATIONS if (path := parent / name).is_file()]


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read the first of `ANNOTATIONS` that exists in `directory`, whose images are under `image_root`."""
    path, *other_paths = find_annotation_files(directory)
    for other_path in other_paths:
        logger.info("%s is not read, because %s has its ground truth", other_path.name, path.name)
    file = read_json(path, _File)
    classes = list(map(normalize_name, file.thing_classes + file.stuff_classes))
    vocabulary = validation.build_vocabulary(str(path), classes, list(map(normalize_name, file.predicate_classes)))
    test_keys = set(map(str, file.test_image_ids))
    splits: Splits = {"train": [], "test": []}
    file_names: dict[str, str] = {}
    for image in file.data:
        check_unique_image(path, key := str(image.image_id), file_names)
        file_names[key] = image.file_name
        split = "test" if key in test_keys or path.name == ANNOTATIONS[-1] else "train"
        splits[split].append(_to_graph(format_image_location(path, key), image, vocabulary))
    stored = {split: graphs for split, graphs in splits.items() if graphs}
    directories = dict.fromkeys(stored, (image_root / "coco", image_root / "images", image_root))
    # The ids come from Visual Genome and the files from COCO, so two ids may refer to one file.
    return Dataset("psg", directory, vocabulary, stored, directories, file_names=file_names, allows_shared_files=True)


def _to_graph(location: str, image: _Image, vocabulary: Vocabulary) -> SceneGraph:
    """Validate one `image` entry and convert it to a graph."""
    box_count, crowd = len(image.annotations), [bool(segment.iscrowd) for segment in image.segments_info]
    if len(crowd) not in (0, box_count):
        raise InputError(f"{location}: {len(crowd)} segments_info but {box_count} annotations; add a box per segment")
    classes = IndexedList("thing_classes and stuff_classes", range(1, len(vocabulary.classes)))
    predicates = IndexedList("predicate_classes", range(1, len(vocabulary.predicates)))
    nodes = IndexedList("annotations", range(box_count))
    boxes = [validation.check_box_order(location, annotation.bbox) for annotation in image.annotations]
    labels = [classes.get_item(location, "category_id", annotation.category_id) for annotation in image.annotations]
    relations = validation.resolve_relations(location, image.relations, nodes, predicates)
    size = validation.parse_declared_size(image.width, image.height)
    return validation.build_graph(location, str(image.image_id), boxes, labels, relations, size, crowd)
