"""The in-memory dataset: stored splits, holdout rules, and the alignment of annotations with image files."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aggnn.data.box_diagnostics import BoxDiagnostics, is_systematic
from aggnn.data.image_io import ImageHeader, read_header
from aggnn.data.image_locator import ImageLocator, ImageMatch
from aggnn.data.json_io import quote_text
from aggnn.errors import InputError
from aggnn.structures.scene_graph import SceneGraph, Vocabulary

SPLITS = ("train", "val", "test")
NOMINAL_SIZE = (1024, 1024)  # assumed for normalized boxes whose image is missing

Splits = dict[str, list[SceneGraph]]

logger = logging.getLogger("aggnn")


def apply_default_holdout(stored: Splits) -> Splits:
    """Use val as test if `stored` has no test split, then hold out 10% of train if no validation split remains."""
    splits = {name: graphs for name, graphs in stored.items() if graphs}
    if "test" not in splits and "val" in splits:
        splits["test"] = splits.pop("val")
    if "val" not in splits and (train := splits.get("train")):
        # Shuffle by key hash, because files are often sorted by scene. Stratify by whether an image has relations.
        shuffled = sorted(train, key=lambda g: (not len(g.relations), hashlib.sha256(g.image.encode()).digest()))
        holdout = set(shuffled[1::10])
        splits["val"] = [graph for graph in train if graph in holdout]
        splits["train"] = [graph for graph in train if graph not in holdout]
    return splits


def split_by_name_hash(stored: Splits, names: Mapping[str, str]) -> Splits:
    """Assign 20% of `stored["train"]` to test and 10% to val, by the hash of each image's entry in `names`.

    A split without any relation receives the training image whose hash is nearest to its interval. Only a newly added
    image can be nearer, so once all splits are populated, a training image stays in train as the dataset grows.
    """
    hashes = {g: int.from_bytes(hashlib.sha256(names[g.image].encode()).digest()[:4]) / 2**32 for g in stored["train"]}
    assignment = {g: "test" if value < 0.2 else "val" if value >= 0.9 else "train" for g, value in hashes.items()}
    with_relations = sorted((graph for graph in hashes if len(graph.relations)), key=hashes.__getitem__)
    for split, index in (("val", -1), ("test", 0)):
        train = [graph for graph in with_relations if assignment[graph] == "train"]
        if len(train) > 1 and all(assignment[graph] != split for graph in with_relations):
            assignment[train[index]] = split
    return {split: [graph for graph in hashes if assignment[graph] == split] for split in SPLITS}


def find_split_files(
    directory: Path, pattern: str, subdirectory: str = "", split_names: Sequence[str] = SPLITS
) -> dict[str, Path]:
    """Map each split to its file in `directory`, or in its `subdirectory` if `directory` itself has none.

    The `{}` in `pattern` stands for the split's entry in `split_names`. Splits without a file are omitted.
    """
    paths = (directory / pattern.format(name) for name in split_names)
    existing = {split: path for split, path in zip(SPLITS, paths, strict=True) if path.is_file()}
    if existing or not subdirectory:
        return existing
    return find_split_files(directory / subdirectory, pattern, split_names=split_names)


def has_same_aspect_ratio(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether two (width, height) sizes are proportional, allowing one pixel of rounding in a side."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def scale_boxes(boxes: NDArray[np.float32], size: tuple[int, int], new_size: tuple[int, int]) -> NDArray[np.float32]:
    """Scale xyxy `boxes` [n, 4] from an image of `size` to one of `new_size`, both (width, height)."""
    return boxes * np.array([new_size[0] / size[0], new_size[1] / size[1]] * 2, np.float32)


def align_to_stored_image(graph: SceneGraph, header: ImageHeader) -> SceneGraph:
    """Express the boxes of `graph` in the stored pixels of the image, ignoring its EXIF orientation.

    A declared size with a different aspect ratio is treated as an annotation error and ignored. GQA has some.
    """
    size = header.stored_size
    graph = graph.denormalize(size)
    if graph.size and has_same_aspect_ratio(graph.size, size) and max(graph.size) != max(size):
        graph = replace(graph, boxes=scale_boxes(graph.boxes, graph.size, size))
    return replace(graph, size=size)


def align_to_declared_size(graph: SceneGraph, header: ImageHeader) -> SceneGraph:
    """Infer from `graph.size` whether the boxes refer to the upright or the stored pixels, and scale them to those."""
    graph = graph.denormalize(header.upright_size)
    declared = graph.size or header.upright_size
    candidates = [(True, header.upright_size), (False, header.stored_size)]
    for upright, size in sorted(candidates, key=lambda candidate: candidate[1] != declared):
        if has_same_aspect_ratio(size, declared):
            return replace(graph, boxes=scale_boxes(graph.boxes, declared, size), size=size, upright=upright)
    raise InputError(
        "{}: the image is {} x {} but its annotation declares {} x {}, so its boxes may be misaligned; use the image "
        "that was annotated, or correct width and height".format(graph.path, *header.upright_size, *declared)
    )


@dataclass(frozen=True, eq=False)
class Dataset:
    """The annotations of a dataset, as returned by `open_dataset`.

    An image key (`SceneGraph.image`) is unique within its split, but may occur in two splits. Methods that take graphs
    require the objects from `get_split` or `stored`, since graphs are looked up by identity.

    Attributes:
        format: The name of the layout, such as "coco" or "vg150".
        directory: The dataset directory, or the file of a Label Studio export.
        vocabulary: The class and predicate names by index. Index 0 of both is the background.
        stored: The graphs of each split as the files store them, before any holdout.
        image_directories: The directories to search for each stored split's images, in order.
        suffix: The text appended to an image key to form its file name.
        apply_holdout: Derives the train, val and test splits from `stored`.
        align_boxes: Converts a graph's boxes to the pixel coordinates of its image file.
        cleaning: "none", "cvg" or "dcvg" for the output of `aggnn prepare`, otherwise None.
        file_names: The file name for each image key that does not determine it.
        allows_shared_files: Whether two image keys of one split may resolve to the same file.
    """

    format: str
    directory: Path
    vocabulary: Vocabulary
    stored: Splits
    image_directories: Mapping[str, Sequence[Path]]
    suffix: str = ""
    apply_holdout: Callable[[Splits], Splits] = apply_default_holdout
    align_boxes: Callable[[SceneGraph, ImageHeader], SceneGraph] = align_to_stored_image
    cleaning: str | None = None
    file_names: Mapping[str, str] = field(default_factory=dict)
    allows_shared_files: bool = False

    def get_split(self, name: str) -> list[SceneGraph]:
        """Return the graphs of one split, after the holdout rules.

        Args:
            name: "train", "val" or "test".

        Returns:
            A new list with one graph for each image. A graph has `boxes` (float32 [n, 4], xyxy), `labels` (int64 [n])
            and `relations` (int64 [m, 3]: subject index, predicate, object index).

        Raises:
            InputError: `name` is not a split name, or the split is empty.
        """
        if name not in SPLITS:
            raise InputError(f"split must be train, val or test, got {quote_text(name)}")
        if not (graphs := self.splits.get(name)):
            counts = ", ".join(f"{len(stored):,} in {split}" for split, stored in self.stored.items())
            raise InputError(f"{self.directory}: no images for the {name} split (it has {counts}); add annotations")
        if (source := self.stored_split_by_graph[graphs[0]]) != name:
            logger.info("the %s split is %d of the images stored as %s", name, len(graphs), source)
        return list(graphs)

    def get_training_triplet_graphs(self) -> list[SceneGraph]:
        """Return the graphs whose triplets count as seen in zero-shot recall: stored as train, and not in test."""
        if not self.stored.get("train"):
            logger.warning("%s has no training annotations, so zero-shot recall is omitted", self.directory)
        test_graphs = set(self.splits.get("test", ()))
        return [graph for graph in self.stored.get("train", ()) if graph not in test_graphs]

    def get_file_name(self, graph: SceneGraph) -> str:
        """Return the image file name of `graph`, as the annotations specify it."""
        return self.file_names.get(graph.image) or graph.image + self.suffix

    def create_locator(self) -> Callable[[SceneGraph], ImageMatch | None]:
        """Return a function that finds a graph's image file, and caches directory listings between calls."""
        locators = {name: ImageLocator(self.image_directories.get(name, ())) for name in self.stored}
        return lambda graph: locators[self.stored_split_by_graph[graph]].find_image(self.get_file_name(graph))

    def resolve_images(self, graphs: Iterable[SceneGraph], required: bool = True) -> list[SceneGraph]:
        """Find the image file of each graph, and align the boxes with it. Only image headers are read.

        Args:
            graphs: Graphs from `get_split` or `stored`.
            required: If False, a graph whose image is missing or unusable is returned unchanged.

        Returns:
            Copies of `graphs` in the same order, with `path`, `size` and `upright` set.

        Raises:
            InputError: An image is missing or unusable and `required` is True, or the aspect ratio of many images
                differs from the declared one.
        """
        find_image = self.create_locator()
        key_by_file: dict[tuple[str, Path], str] = {}
        results, missing, errors, inexact = [], [], [], []
        resized: list[str] = []
        distorted: list[str] = []
        for graph in graphs:
            results.append(graph)
            if (match := find_image(graph)) is None:
                missing.append(graph)
                continue
            key = key_by_file.setdefault((self.stored_split_by_graph[graph], match.path), graph.image)
            if key != graph.image and not self.allows_shared_files:
                keys = f"{quote_text(key)} and {quote_text(graph.image)}"
                errors.append(f"{match.path}: both {keys} resolve to this file; correct their names")
                continue
            try:
                results[-1] = self.align_boxes(replace(graph, path=match.path), read_header(match.path))
            except InputError as error:
                errors.append(str(error))
                continue
            if match.is_inexact:
                inexact.append(f"{match.path} for {quote_text(self.get_file_name(graph))}")
            if graph.size and (size := results[-1].size) and size != graph.size:
                example = "{} ({} x {}, declared as {} x {})".format(match.path, *size, *graph.size)
                (resized if has_same_aspect_ratio(graph.size, size) else distorted).append(example)

        if missing and required:
            searched = " or ".join(map(str, self.image_directories[self.stored_split_by_graph[missing[0]]]))
            raise InputError(
                f"{self.directory}: no image file for {len(missing):,} of {len(results):,} images, such as "
                f"{quote_text(self.get_file_name(missing[0]))}, in {searched}; pass their directory with --images"
            )
        if is_systematic(len(distorted), len(results)):
            raise InputError(
                f"{self.directory}: {len(distorted):,} of {len(results):,} images differ from the declared aspect "
                f"ratio, such as {distorted[0]}, so their boxes may be misaligned; use the images that were annotated"
            )
        if errors:
            message = f"{errors[0]} ({len(errors):,} of {len(results):,} images cannot be used)"
            if required:
                raise InputError(message)
            logger.warning("%s", message)
        for examples, description in (
            (inexact, "do not match their annotated path exactly"),
            (resized, "are larger or smaller than declared, so their boxes were scaled"),
            (distorted, "differ from the declared aspect ratio, so the declared size is assumed to be wrong"),
        ):
            if examples:
                logger.warning("%d of %d images %s, such as %s", len(examples), len(results), description, examples[0])
        return results

    def collect_box_diagnostics(
        self, split: str, graphs: Sequence[SceneGraph], resolved: Sequence[SceneGraph], image_size: int | None = None
    ) -> BoxDiagnostics:
        """Diagnose the boxes of `graphs` as annotated. `resolved`, from `resolve_images`, supplies undeclared sizes."""
        diagnostics = BoxDiagnostics(f"{self.directory}, {split} split", image_size)
        for graph, resolved_graph in zip(graphs, resolved, strict=True):
            graph = graph.denormalize(resolved_graph.size or NOMINAL_SIZE)
            diagnostics.add_image(graph.image, graph.boxes, graph.size or resolved_graph.size)
        return diagnostics

    def find_box_problems(self) -> list[str]:
        """Describe the problems of the stored boxes. A split's image headers are read only if a size is undeclared."""
        problems = []
        for split, graphs in self.stored.items():
            has_sizes = all(graph.size or graph.normalized for graph in graphs)
            resolved = graphs if has_sizes else self.resolve_images(graphs, required=False)
            problems += self.collect_box_diagnostics(split, graphs, resolved).describe_problems()
        return problems

    def summary(self) -> dict[str, Any]:
        """Count the contents of the dataset as stored, before any holdout.

        Returns:
            A JSON-serializable dict. "format" is the layout name. "classes" and "predicates" are the vocabulary sizes
            without the background. "splits" maps each stored split to its "images", "boxes" and "relations" counts.
        """
        return {
            "format": self.format,
            "classes": len(self.vocabulary.classes) - 1,
            "predicates": len(self.vocabulary.predicates) - 1,
            "splits": {
                name: {
                    "images": len(graphs),
                    "boxes": sum(len(graph.boxes) for graph in graphs),
                    "relations": sum(len(graph.relations) for graph in graphs),
                }
                for name, graphs in self.stored.items()
            },
        }

    @cached_property
    def splits(self) -> Splits:
        """The splits after the holdout rules. An unavailable split is absent or empty."""
        return self.apply_holdout(self.stored)

    @cached_property
    def stored_split_by_graph(self) -> dict[SceneGraph, str]:
        """The name of the stored split that contains each graph."""
        return {graph: name for name, graphs in self.stored.items() for graph in graphs}
