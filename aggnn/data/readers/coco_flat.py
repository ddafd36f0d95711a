"""Reader for COCO with relations as SGG-Benchmark stores it: one file for each split, all in one directory.

The files are `{train,val,test}_relations.json`, with the same lists as in the `coco` layout. The images are in
`images/SPLIT/`, `SPLIT/` or `images/`. An image's key is its `file_name`.
"""

from pathlib import Path

from aggnn.data.dataset import Dataset, align_to_declared_size, find_split_files
from aggnn.data.readers.coco_schema import read_splits


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Find each split's file in `directory`."""
    return find_split_files(directory, "{}_relations.json")


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read all splits in `directory`, whose images are under `image_root`."""
    vocabulary, stored = read_splits(str(directory / "*_relations.json"), find_annotation_files(directory))
    directories = {split: [image_root / name for name in (f"images/{split}", split, "images", "")] for split in stored}
    return Dataset("coco-flat", directory, vocabulary, stored, directories, align_boxes=align_to_declared_size)
