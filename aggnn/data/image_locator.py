"""Resolution of the file names in annotations to image files.

Images may be in the layout's image directories or in the dataset directory itself. A name may contain subdirectories,
backslashes or another machine's path: its leading directories are dropped until the remainder exists. If `cam1/`
exists, however, `cam1/0001.jpg` is never taken from elsewhere. A single file that differs only in case or extension
also matches. A warning counts these inexact matches. An absolute path is used unchanged only if all of this fails.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from aggnn.data.image_io import IMAGE_SUFFIXES


class ImageMatch(NamedTuple):
    """The file that an annotated name resolves to."""

    path: Path
    is_inexact: bool  # False only if `path` is the annotated name, unchanged, under one of the search directories


def split_path(name: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into its components, without a leading separator."""
    return PurePosixPath(name.replace("\\", "/").lstrip("/")).parts


class ImageLocator:
    """Searches `directories` for image files, in order, and caches their listings."""

    def __init__(self, directories: Sequence[Path]) -> None:
        self.directories = [directory for directory in directories if directory.is_dir()]
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find_image(self, name: str) -> ImageMatch | None:
        """Find the file `name`, or else the only file in its directory that differs from it in case or extension.

        Annotation tools write the paths of their own host, so leading components are dropped until the remaining
        directory exists. The search stops at that directory even if it lacks the file. An absolute `name` is tried
        last.
        """
        *components, file_name = split_path(name) or ("",)
        is_absolute_file = os.path.isabs(name) and os.path.isfile(name)
        for start in range(len(components) + 1):
            parents = [path for root in self.directories if (path := self._find_subdirectory(root, components[start:]))]
            path = next((parent / file_name for parent in parents if os.path.isfile(parent / file_name)), None)
            path = path or next(filter(None, (self._find_similar_file(parent, file_name) for parent in parents)), None)
            if path is not None:
                exact_paths = (root.joinpath(*components, file_name) for root in self.directories)
                return ImageMatch(path, not (path.samefile(name) if is_absolute_file else path in exact_paths))
            if any(parent not in self.directories for parent in parents):
                break
        return ImageMatch(Path(name), True) if is_absolute_file else None

    def _find_subdirectory(self, directory: Path, components: Sequence[str]) -> Path | None:
        """Follow `components` down from `directory`, ignoring case. Return None if one is missing or ambiguous."""
        for name in components:
            paths = [directory / name] if os.path.isdir(directory / name) else self._list_variants(directory, name)
            if len(paths := list(filter(os.path.isdir, paths))) != 1:
                return None
            directory = paths[0]
        return directory

    def _find_similar_file(self, directory: Path, name: str) -> Path | None:
        """Return the image in `directory` that differs from `name` only in case or extension, if it is unique."""
        variants = self._list_variants(directory, name)
        paths = [path for path in variants if path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(path)]
        return paths[0] if len(paths) == 1 else None

    def _list_variants(self, directory: Path, name: str) -> list[Path]:
        """List the entries of `directory` that have the same normalized stem as `name`."""
        if directory not in self._listings:
            names_by_stem = self._listings[directory] = defaultdict(list)
            for path in directory.glob("*"):
                names_by_stem[_normalize_stem(path.name)].append(path.name)
        return [directory / entry for entry in self._listings[directory].get(_normalize_stem(name), [])]


def _normalize_stem(name: str) -> str:
    """Fold the case and the Unicode form of `name` as Windows and macOS do, and remove an image extension."""
    stem, suffix = os.path.splitext(unicodedata.normalize("NFC", name).casefold())
    return stem if suffix in IMAGE_SUFFIXES else stem + suffix
