"""Discovery of input image files, and matching of them to the entries of a box file."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from aggnn.data.box_diagnostics import BoxDiagnostics
from aggnn.data.image_io import find_images, read_header
from aggnn.data.json_io import quote_text
from aggnn.data.names import normalize_name
from aggnn.errors import InputError
from aggnn.inference.external_detections import NO_DETECTIONS, DetectionFile, ExternalDetections

DRAWING_SUFFIX = ".graph.png"  # of the files that `--draw` writes

logger = logging.getLogger("aggnn")


class ImageFile(NamedTuple):
    """An input image file, and the argument through which it was found."""

    path: Path
    root: Path  # the directory that was searched, or `path` itself


def find_image_files(paths: Sequence[Path]) -> Iterator[ImageFile]:
    """Check that all `paths` exist, and return a lazy iterator over their images. Directory searches skip drawings."""
    searches = [(root, find_images([root])) for root in paths]
    files = (ImageFile(path, root) for root, image_paths in searches for path in image_paths)
    return (file for file in files if file.path == file.root or not str(file.path).endswith(DRAWING_SUFFIX))


def match_detections(image_paths: Iterable[Path], detection_file: DetectionFile) -> dict[Path, ExternalDetections]:
    """Match each of `image_paths` to the entry with the same real path, or else with its longest path suffix.

    An image without an entry is omitted from the result, unless `detection_file` is sparse.

    Raises:
        InputError: two entries denote one image, one entry matches two images, or no entry of a sparse file matches.
    """
    file, by_image = detection_file.path, detection_file.by_image
    if detection_file.anonymous:
        if len(image_paths := list(image_paths)) > 1:
            raise InputError(
                f"{file}: the file names no image, but there are {len(image_paths):,} images; add image to each "
                "entry, or pass a directory with one IMAGE_STEM.json per image"
            )
        return dict.fromkeys(image_paths, *by_image.values())
    by_path: dict[str, str] = {}
    for key in by_image:
        if (other := by_path.setdefault(_resolve_path(_normalize_path(key)), key)) != key:
            raise InputError(f"{file}: images {quote_text(other)} and {quote_text(key)} are the same file; remove one")
    by_suffix = {_normalize_path(normalize_name(key)): key for key in by_image}
    by_suffix |= {_normalize_path(key): key for key in by_image}  # exact whitespace takes precedence
    path_by_key: dict[str, Path] = {}
    matched, unmatched = {}, []
    for path in image_paths:
        keys = (by_path.get(_resolve_path(path)), *(by_suffix.get(_normalize_path(x)) for x in _list_suffixes(path)))
        if (best := next(filter(None, keys), None)) is None:
            unmatched.append(path)
            continue
        if _resolve_path(first_path := path_by_key.setdefault(best, path)) != _resolve_path(path):
            raise InputError(f"{file}: image {quote_text(best)} matches both {first_path} and {path}; use full paths")
        matched[path] = by_image[best]
    if detection_file.sparse and unmatched:
        if not matched:
            raise InputError(
                f"{file}: none of its images, such as {quote_text(next(iter(by_image)))}, matches an input image, "
                f"such as {unmatched[0]}; pass the detector's COCO annotation file as --names"
            )
        logger.warning("%s: %d images, such as %s, have no detections", file, len(unmatched), unmatched[0])
        matched |= dict.fromkeys(unmatched, NO_DETECTIONS)
    if unused := [key for key in by_image if key not in path_by_key]:
        logger.warning("%s: %d images, such as %s, are not used", file, len(unused), quote_text(unused[0]))
    return matched


def check_box_convention(detections: Mapping[Path, ExternalDetections], file: Path, image_size: int) -> None:
    """Raise `InputError` if the `detections` in `file` appear to use an undeclared box convention.

    The check covers the whole file, since a single image cannot distinguish an outlier from a wrong convention.
    `image_size` is the model's input size.
    """
    diagnostics = BoxDiagnostics(str(file), image_size)
    for path, entry in detections.items():
        with suppress(InputError):  # an unreadable image is reported when it is loaded
            entry.add_to_diagnostics(diagnostics, str(path), entry.size or read_header(path).upright_size)
    diagnostics.check_boxes()


def _list_suffixes(path: Path) -> list[str]:
    """Return the keys that may denote `path`: its suffixes by decreasing length, then those without the extension."""
    parts = Path(os.path.abspath(path)).parts
    suffixes = [os.path.join(*parts[start:]) for start in range(len(parts))]
    image_ids = [path.stem.lstrip("0") or "0"] if path.stem.isdecimal() else []  # COCO file names are zero-padded ids
    return [*suffixes, *(suffix.removesuffix(path.suffix) for suffix in suffixes), *image_ids]


def _resolve_path(path: str | Path) -> str:
    return _normalize_path(os.path.realpath(str(path).replace("\0", "")))


def _normalize_path(path: str) -> str:
    """Normalize the separators and the Unicode form of `path`, which differ between operating systems."""
    return os.path.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))
