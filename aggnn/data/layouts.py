"""Detection of a dataset's annotation layout, with a suggestion when none matches."""

import os
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import NamedTuple

from aggnn.data.dataset import Dataset
from aggnn.data.json_io import quote_text, read_prefix
from aggnn.data.names import VocabularyMapping, merge_name_variants
from aggnn.data.readers import coco, coco_flat, gqa, label_studio, open_images, psg, pysgg, reltr, vg150, vrd
from aggnn.data.vg import raw_vg
from aggnn.errors import InputError
from aggnn.structures.scene_graph import Vocabulary


class Layout(NamedTuple):
    """An annotation layout and the module that reads it.

    A reader defines `SUBDIRECTORY` if the official release keeps the annotations next to the image directory.
    """

    name: str
    reader: ModuleType
    required_files: tuple[str, ...]
    is_fallback: bool = False  # used only if no other layout matches: a converted copy may be next to its source

    def __str__(self) -> str:
        """Return the name and the first required file, for error messages."""
        return f"{self.name} ({self.required_files[0]})"


_OPEN_IMAGES_FILES = open_images.ANNOTATIONS.format("train"), open_images.CLASS_DESCRIPTIONS[0]
LAYOUTS = (
    Layout("COCO with relations", coco, (f"train/{coco.ANNOTATIONS}",)),
    Layout("VG150", vg150, (vg150.GRAPH_FILES[0], vg150.DICT_FILES[0], vg150.IMAGE_DATA)),
    Layout("VRD", vrd, ("annotations_train.json", "objects.json", "predicates.json")),
    Layout("GQA", gqa, ("train_sceneGraphs.json",)),
    Layout("flat COCO", coco_flat, ("train_relations.json",), is_fallback=True),
    Layout("RelTR", reltr, ("train.json", reltr.RELATIONS), is_fallback=True),
    Layout("PSG", psg, psg.ANNOTATIONS[:1], is_fallback=True),
    Layout("Open Images", open_images, _OPEN_IMAGES_FILES, is_fallback=True),
    Layout("PySGG", pysgg, (pysgg.ANNOTATIONS.format("train"), pysgg.CATEGORIES), is_fallback=True),
)
_MAX_LISTED_NAMES = 6  # in an error message
_MAX_SEARCHED_ENTRIES = 200  # of a directory that matches no layout


def open_dataset(folder: Path, images: Path | None = None, run: Vocabulary | None = None) -> Dataset:
    """Detect the layout of a dataset and read its annotations.

    The supported layouts are COCO with relations, flat COCO, VG150, VRD, GQA, RelTR, PSG, Open Images, PySGG and Label
    Studio's JSON export. Images are not decoded, and need not exist. Class or predicate names that differ only in case
    or whitespace are merged into the most frequent spelling, with a warning.

    Text files are UTF-8. A byte order mark, CRLF, unknown fields and numbers written as strings are accepted.
    Annotations are kept as stored, with their repeated relations and stray boxes. Inverted or infinite boxes, unknown
    labels, relations to an absent object and repeated ids are invalid.

    Args:
        folder: The dataset directory, the layout's annotation subdirectory, or the file of a Label Studio export.
        images: The root directory of the images. Defaults to the directory of the annotations.
        run: The vocabulary of a trained model. Spellings that it contains are preserved instead of merged.

    Returns:
        The dataset. `summary()` counts its contents, and `vocabulary` lists its classes and predicates by index.

    Raises:
        InputError: `folder` or `images` does not exist, `folder` matches no layout or several, or an annotation file
            is unreadable or invalid. The message names the file and the entry.
    """
    dataset = _read_dataset(folder, images)
    vocabulary = merge_name_variants(dataset.vocabulary, list(chain(*dataset.stored.values())), run)
    mapping = VocabularyMapping(dataset.vocabulary, vocabulary)
    stored = {split: list(map(mapping, graphs)) for split, graphs in dataset.stored.items()}
    return replace(dataset, vocabulary=vocabulary, stored=stored)


def _read_dataset(source: Path, image_root: Path | None) -> Dataset:
    """Read `source` with the reader of its layout, or raise an `InputError` that says what `source` contains."""
    if image_root is not None:
        _check_directory(image_root)
    if label_studio.is_export(source):
        return label_studio.read_dataset(source, image_root)
    if source.is_file() and (message := _describe_unsupported_export(source)):
        raise InputError(message)
    _check_directory(source)
    if len(layouts := _detect_layouts(source)) > 1:
        raise InputError(f"{source}: contains both {' and '.join(map(str, layouts))}; use one directory per dataset")
    if layouts:
        dataset = layouts[0].reader.read_dataset(source, image_root or source)
        is_subdirectory = source.resolve().name == getattr(layouts[0].reader, "SUBDIRECTORY", None)
        return _add_sibling_directories(dataset) if is_subdirectory and image_root is None else dataset
    if raw_vg.find_file(source, raw_vg.RELATIONSHIPS).is_file():
        raise InputError(f"{source}: this is raw Visual Genome; convert it first with `aggnn prepare`")
    if (source / coco.ANNOTATIONS).is_file():
        raise InputError(f"{source}: this is one split; pass the directory that contains train, val and test")
    if len(exports := label_studio.find_annotation_files(source)) > 1:
        raise InputError(f"{source}: contains {len(exports)} Label Studio exports; pass one, such as {exports[-1]}")
    if exports:
        return label_studio.read_dataset(exports[0], image_root)
    entries = sorted(source.glob("[!.]*"), key=lambda path: (not _is_annotation_candidate(path), path.name))
    listing = ", ".join(quote_text(path.name + "/" * path.is_dir()) for path in entries[:_MAX_LISTED_NAMES])
    listing += f" and {len(entries) - _MAX_LISTED_NAMES:,} more" * (len(entries) > _MAX_LISTED_NAMES)
    suggestion = _suggest_layout(source, entries[:_MAX_SEARCHED_ENTRIES])
    raise InputError(f"{source}: no dataset in this directory, which contains {listing or 'nothing'}; {suggestion}")


def _add_sibling_directories(dataset: Dataset) -> Dataset:
    """Search each image directory in the parent of `dataset.directory` too, after the original search paths."""
    root = dataset.directory
    directories = {
        split: [*paths, *(root.resolve().parent / path.relative_to(root) for path in paths if path != root)]
        for split, paths in dataset.image_directories.items()
    }
    return replace(dataset, image_directories=directories)


def _check_directory(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path}: {'this is a file; pass its directory' if path.exists() else 'no such directory'}")


def _detect_layouts(directory: Path) -> list[Layout]:
    """Return the layouts of the highest precedence that have annotation files in `directory`."""
    layouts = [layout for layout in LAYOUTS if layout.reader.find_annotation_files(directory)]
    layouts = [layout for layout in layouts if not layout.is_fallback] or layouts
    # RelTR's and PySGG's files are converted from those of Open Images, and often stored with them.
    for source_reader in (open_images, pysgg):
        layouts = [layout for layout in layouts if layout.reader is not source_reader] or layouts
    return layouts


def _is_annotation_candidate(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".h5", ".csv") and path.is_file()


def _describe_unsupported_export(path: Path) -> str | None:
    """Return an error message if `path` is a Label Studio file other than the JSON export."""
    prefix = read_prefix(path)
    if b'"annotation_id"' in prefix and b'"lead_time"' in prefix:
        return f"{path} is Label Studio's JSON-MIN, which has no relations; export as JSON"
    if b'"predictions"' in prefix and b'"rectanglelabels"' in prefix:
        return f"{path} contains pre-annotations only; correct them in Label Studio, and export as JSON"
    return None


def _suggest_layout(directory: Path, entries: list[Path]) -> str:
    """Suggest a subdirectory among `entries` that has a dataset, or else the layout with the most similar files."""
    subdirectories = [path for path in entries if os.access(path, os.R_OK | os.X_OK) and path.is_dir()]
    for path in subdirectories:
        if _detect_layouts(path) or label_studio.find_annotation_files(path):
            return f"there is one in {path}, so pass that directory"
    nested_files = (islice(path.glob("*.json"), _MAX_LISTED_NAMES) for path in subdirectories)
    files = list(filter(_is_annotation_candidate, chain(entries, *nested_files)))
    if message := next(filter(None, map(_describe_unsupported_export, files[:_MAX_LISTED_NAMES])), None):
        return message
    names = [path.relative_to(directory).as_posix().casefold().removesuffix(".json") for path in files]

    def compute_similarity(layout: Layout) -> float:
        expected = [file.casefold().removesuffix(".json") for file in layout.required_files]
        return fmean(max((SequenceMatcher(None, name, file).ratio() for name in names), default=0) for file in expected)

    if compute_similarity(best := max(LAYOUTS, key=compute_similarity)) < 0.5:
        return f"expected one of {', '.join(map(str, LAYOUTS))}, or Label Studio's JSON export"
    missing = " and ".join(file for file in best.required_files if not (directory / file).is_file())
    return f"the closest layout is {best.name}, which requires {missing}"
