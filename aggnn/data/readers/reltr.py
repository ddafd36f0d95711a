"""Reader for the layout of RelTR (Cong et al. 2023) and EGTR (Im et al. 2024): plain COCO files and `rel.json`.

The files are `{train,val,test}.json` and `rel.json`. The images are in `images/`. An image's key is its `file_name`.
Boxes refer to the stored pixels, regardless of the EXIF orientation.
"""

import logging
from pathlib import Path

import msgspec

from aggnn.data.dataset import SPLITS, Dataset, find_split_files
from aggnn.data.json_io import quote_text, read_json
from aggnn.data.readers.coco_schema import Category, CocoFile, Id, Relation, build_splits
from aggnn.data.validation import IndexedList, Triplet, resolve_relations
from aggnn.errors import InputError

RELATIONS = "rel.json"

logger = logging.getLogger("aggnn")

_TripletsByImage = dict[str, list[Triplet]]  # subject, object, predicate; the endpoints index the image's boxes


class _RelationFile(msgspec.Struct):
    rel_categories: list[str]
    train: _TripletsByImage = {}
    val: _TripletsByImage = {}
    test: _TripletsByImage = {}


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Find each split's COCO file, if `directory` also has the relation file."""
    return find_split_files(directory, "{}.json") if (directory / RELATIONS).is_file() else {}


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read all splits in `directory`, whose images are under `image_root`."""
    paths, relation_file = find_annotation_files(directory), read_json(directory / RELATIONS, _RelationFile)
    by_split: dict[str, _TripletsByImage] = {split: getattr(relation_file, split) for split in SPLITS}
    # The first predicate is the background, unless a relation uses it.
    start = 0 if any(r[2] == 0 for split in by_split.values() for image in split.values() for r in image) else 1
    categories = [Category(id, name) for id, name in enumerate(relation_file.rel_categories)]
    files = {split: read_json(path, CocoFile) for split, path in paths.items()}
    for split, by_image in by_split.items():
        if file := files.get(split):
            file.rel_categories = categories[start:]
            file.rel_annotations = _convert_relations(directory / RELATIONS, split, file, by_image, len(categories))
        elif by_image:
            logger.warning("%s has a %s split, which is skipped because there is no %s.json", RELATIONS, split, split)
    vocabulary, stored = build_splits(str(directory / "*.json"), paths, files)
    return Dataset("reltr", directory, vocabulary, stored, dict.fromkeys(stored, (image_root / "images", image_root)))


def _convert_relations(
    path: Path, split: str, file: CocoFile, by_image: _TripletsByImage, predicate_count: int
) -> list[Relation]:
    """Convert the triplets `by_image`, read from `path`, to relations between the annotation ids of `file`."""
    box_ids: dict[str, list[Id]] = {str(image.id): [] for image in file.images}
    if count := len(box_ids.keys() - by_image.keys()):
        logger.warning("%s lacks %d images of %s.json, which are read as having no relations", RELATIONS, count, split)
    for annotation in file.annotations:
        box_ids.get(str(annotation.image_id), []).append(annotation.id)  # `build_splits` rejects an unknown image_id
    relations, predicates = [], IndexedList("rel_categories", range(predicate_count))
    for key, triplets in by_image.items():
        location = f"{path}, {split} image {quote_text(key)}"
        if key not in box_ids:
            raise InputError(f"{location}: {split}.json has no image with this id; use files of the same release")
        resolved = resolve_relations(location, triplets, IndexedList("the image's boxes", box_ids[key]), predicates)
        relations += [Relation(key, subject, object_, predicate) for subject, predicate, object_ in resolved]
    return relations
