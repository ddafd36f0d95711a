"""Lookup of the annotated image that a record of a predictions file refers to."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from unicodedata import normalize

from aggnn.data.dataset import Dataset
from aggnn.data.image_locator import split_path
from aggnn.data.json_io import quote_text
from aggnn.errors import InputError
from aggnn.structures.scene_graph import SceneGraph

_MAX_PARENT_DIRECTORIES = 2  # compared in addition to the annotated file name, so that `test/images/` tells the split


class ImageIndex:
    """Finds an image of `dataset` by its key, or by its file path as `predict` writes it.

    `split_graphs` is a result of `dataset.get_split`. Its images take priority over equally good matches.
    """

    def __init__(self, dataset: Dataset, split_graphs: Sequence[SceneGraph]) -> None:
        self._dataset = dataset
        self.split_indices = {graph: index for index, graph in enumerate(split_graphs)}
        self._by_key = {graph.image: graph for graph in (*dataset.stored_split_by_graph, *split_graphs)}
        self._by_nfc_key = {normalize("NFC", key): graph for key, graph in self._by_key.items() if not key.isascii()}

    def is_key(self, image: str) -> bool:
        """Return whether `image` is the key of an image in the split."""
        return self._find_by_key(image) in self.split_indices

    def find_graph(self, location: str, image: str) -> SceneGraph | None:
        """Find the graph, in any split, whose key is `image` or whose path shares the longest suffix with it."""
        if self.is_key(image):
            return self._find_by_key(image)
        parts = _split_nfc_path(os.path.abspath(image) if os.path.isfile(image) else image)
        for start in range(len(parts)):
            if candidates := self._by_path_suffix.get(parts[start:]):
                match, *others = [graph for graph in candidates if graph in self.split_indices] or candidates[:1]
                if others:
                    keys = f"{quote_text(match.image)} or {quote_text(others[0].image)}"
                    raise InputError(f"{location}: image {quote_text(image)} could be {keys}; use its dataset key")
                return match
        return self._find_by_key(image)

    def _find_by_key(self, image: str) -> SceneGraph | None:
        return self._by_key.get(image) or self._by_nfc_key.get(normalize("NFC", image))

    @cached_property
    def _by_path_suffix(self) -> dict[tuple[str, ...], list[SceneGraph]]:
        dataset, locate_image = self._dataset, self._dataset.create_locator()
        by_suffix = defaultdict(list)
        for graph, split in dataset.stored_split_by_graph.items():
            name_parts, match = _split_nfc_path(dataset.get_file_name(graph)), locate_image(graph)
            directory = next(iter(dataset.image_directories.get(split, ())), dataset.directory)
            parts = _split_nfc_path(os.path.abspath(match.path if match else directory.joinpath(*name_parts)))
            # Directories in the annotated file name identify the image, so every suffix must include them.
            min_length = 1 + sum(takewhile(bool, map(eq, name_parts[-2::-1], parts[-2::-1])))
            for length in range(min_length, min(min_length + _MAX_PARENT_DIRECTORIES, len(parts)) + 1):
                by_suffix[parts[-length:]].append(graph)
        return by_suffix


def _split_nfc_path(path: str) -> tuple[str, ...]:
    return split_path(normalize("NFC", path))
