"""Reader for COCO with `rel_categories` and `rel_annotations`, in one directory for each split.

The files are `{train,val,test}/_annotations.coco.json`, where `valid` may replace `val`. The images are in the split's
directory, or in `images/` inside it. An image's key is its `file_name`.

* Categories match by name, so splits may number them differently. Unused placeholders, such as `__background__` or the
  name of a Roboflow project, are dropped.
* An `iscrowd` region is ignored unless it is the endpoint of a relation.
* `width` and `height` determine whether the boxes refer to the stored pixels or to the upright (EXIF-transposed) image.
  If both fit, upright is assumed. Boxes are scaled to a resized copy, but another aspect ratio is an error.
"""

from pathlib import Path

from aggnn.data.dataset import Dataset, align_to_declared_size
from aggnn.data.readers.coco_schema import read_splits
from aggnn.errors import InputError

ANNOTATIONS = "_annotations.coco.json"
_SPLIT_BY_DIRECTORY = {"train": "train", "val": "val", "valid": "val", "test": "test"}


def find_annotation_files(directory: Path) -> dict[str, Path]:
    """Find each split's file. The validation subdirectory of `directory` may be called `val` or `valid`."""
    paths: dict[str, Path] = {}
    for name, split in _SPLIT_BY_DIRECTORY.items():
        if (path := directory / name / ANNOTATIONS).is_file() and not paths.setdefault(split, path).samefile(path):
            raise InputError(f"{directory}: both val and valid contain {ANNOTATIONS}; remove one of them")
    return paths


def read_dataset(directory: Path, image_root: Path) -> Dataset:
    """Read all splits in `directory`, whose images are under `image_root`."""
    paths = find_annotation_files(directory)
    vocabulary, stored = read_splits(str(directory / "*" / ANNOTATIONS), paths)
    parents = {split: image_root / path.parent.name for split, path in paths.items()}
    directories = {split: [parent, parent / "images", image_root] for split, parent in parents.items()}
    return Dataset("coco", directory, vocabulary, stored, directories, align_boxes=align_to_declared_size)
