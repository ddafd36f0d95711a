"""Derived copies of a dataset in the COCO layout, with fewer images or fewer predicates."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from aggnn.data.readers.coco import ANNOTATIONS, find_annotation_files

_VAL_DIVISOR = 5  # training images for each validation image


def write_split(
    directory: Path, content: dict[str, Any], images: list[dict[str, Any]], root: Path | None = None
) -> None:
    """Write `images` of the COCO file `content` to `directory`, with links to their files in `root` if that is set."""
    directory.mkdir(parents=True)
    ids = {image["id"] for image in images}
    rows = {key: [x for x in content[key] if x["image_id"] in ids] for key in ("annotations", "rel_annotations")}
    (directory / ANNOTATIONS).write_text(json.dumps(content | rows | {"images": images}))
    for image in images if root else ():
        (directory / image["file_name"]).symlink_to(root.resolve() / image["file_name"])


def limit_images(dataset: Path, root: Path, max_images: int, directory: Path) -> list[Path]:
    """Split `dataset` in `directory` into its first `max_images` training images, from `root`, and bare annotations."""
    with_images, without_images = directory / dataset.name, directory / f"{dataset.name}_remainder"
    for split, path in find_annotation_files(dataset).items() if not with_images.exists() else ():
        images = (content := json.loads(path.read_text()))["images"]
        count = {"train": max_images, "val": max_images // _VAL_DIVISOR}.get(split, len(images))
        write_split(with_images / split, content, images[:count], root)
        if images[count:] and split == "train":
            write_split(without_images / split, content, images[count:])
    return [path for path in (with_images, without_images) if path.exists()]


def remove_predicates(dataset: Path, names: Collection[str], output_directory: Path) -> Path:
    """Copy `dataset` to `output_directory` without the predicates `names` and their relations, and return that path."""
    for split, path in find_annotation_files(dataset).items() if not output_directory.exists() else ():
        content = json.loads(path.read_text())
        content["rel_categories"] = [entry for entry in content["rel_categories"] if entry["name"] not in names]
        ids = {entry["id"] for entry in content["rel_categories"]}
        content["rel_annotations"] = [entry for entry in content["rel_annotations"] if entry["predicate_id"] in ids]
        has_images = (path.parent / content["images"][0]["file_name"]).exists()
        write_split(output_directory / split, content, content["images"], path.parent if has_images else None)
    return output_directory
