"""Selection of a split's images for training and evaluation, and detection of overlap with a run's training images."""

import logging
import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

from aggnn.config import NO_BACKBONE, Settings
from aggnn.data import fingerprints
from aggnn.data.dataset import NOMINAL_SIZE, Dataset
from aggnn.data.image_locator import split_path
from aggnn.data.json_io import quote_text
from aggnn.data.names import VocabularyMapping
from aggnn.errors import InputError
from aggnn.model.model import check_node_count
from aggnn.run.directory import RunMetadata
from aggnn.structures.scene_graph import SceneGraph

logger = logging.getLogger("aggnn")


@dataclass(frozen=True)
class ImageSelection:
    """The images that `eval` scores."""

    split: str
    graphs: list[SceneGraph]  # with their image files resolved
    excluded_count: int  # images of the split that recall does not average over
    seen_count: int | None  # images that the run trained on, or None if unknown


def prepare_graphs(
    dataset: Dataset,
    split: str,
    graphs: Sequence[SceneGraph],
    settings: Settings,
    uses_input_boxes: bool = True,
    requires_images: bool = True,
) -> list[SceneGraph]:
    """Validate the `graphs` of `split`, and return them with their image files and sizes resolved.

    Raises:
        InputError: If no graph has a relation, the boxes are invalid, an image file is missing (`requires_images`), or
            an image has more boxes than a model with `settings` accepts (`uses_input_boxes`).
    """
    directory = dataset.directory
    if not any(len(graph.relations) for graph in graphs):
        raise InputError(f"{directory}: the {len(graphs)} images of the {split} split have no relation; annotate more")
    if uses_input_boxes:
        largest = max((graph.drop_crowd_boxes() for graph in graphs), key=lambda graph: len(graph.labels))
        check_node_count(settings, f"{directory}, image {quote_text(largest.image)}", len(largest.labels))
    resolved = dataset.resolve_images(graphs, required=requires_images)
    image_size = settings.vision.image_size if requires_images else None
    dataset.collect_box_diagnostics(split, graphs, resolved, image_size).check_boxes()
    if count := sum(graph.normalized for graph in resolved):
        logger.warning("%d images have neither a size nor an image file, and are taken as square", count)
        resolved = [graph.denormalize(NOMINAL_SIZE) for graph in resolved]
    if count := sum(graph.size is None for graph in resolved):
        logger.warning("%d images have neither a size nor an image file, so the extent of their boxes is used", count)
    return [graph if graph.size else replace(graph, size=_compute_extent(graph)) for graph in resolved]


def _compute_extent(graph: SceneGraph) -> tuple[int, int]:
    return math.ceil(graph.boxes[:, 2].max(initial=1)), math.ceil(graph.boxes[:, 3].max(initial=1))


def select_images(
    dataset: Dataset, split: str, settings: Settings, metadata: RunMetadata | None, uses_input_boxes: bool
) -> ImageSelection:
    """Select the images of `split`. For "val", prefer those that the run with `metadata` was validated on."""
    history = metadata.history if metadata and split == "val" else None
    stored = (history and _find_validation_graphs(dataset, history, settings)) or dataset.get_split(split)
    graphs = prepare_graphs(dataset, split, stored, settings, uses_input_boxes, settings.vision.backbone != NO_BACKBONE)
    _warn_of_shared_files(dataset, stored, graphs)
    seen_count = None if metadata is None else _count_seen_images(dataset, split, metadata, stored, graphs)

    # A validation holdout excludes nothing, because the rest of its source is the training split.
    source, candidates = dataset.stored_split_by_graph[stored[0]], set(stored)
    if (split, source) != ("val", "train"):
        other_splits = (others for name, others in dataset.splits.items() if name != split)
        candidates |= set(dataset.stored[source]).difference(*other_splits)
    return ImageSelection(split, graphs, len(candidates) - sum(len(x.relations) > 0 for x in graphs), seen_count)


def _count_seen_images(
    dataset: Dataset, split: str, run: RunMetadata, stored: Sequence[SceneGraph], resolved: Sequence[SceneGraph]
) -> int | None:
    """Count the images of `stored` that `run` trained on. Return None if none is found but its history has gaps."""
    if run.history:
        digests: Set[bytes] | None = set(fingerprints.split_digests(run.history.trained))
    else:
        digests = _infer_training_digests(dataset, split, run, resolved)
    if digests is None:
        return None
    count = sum(not digests.isdisjoint(entry) for entry in fingerprints.compute_fingerprints(dataset, stored))
    is_exact = run.has_complete_history or not (run.history or run.is_fine_tuned)
    if count and split != "train":
        amount = f"{count} of these {len(stored)}" if is_exact else f"at least {count} of these {len(stored)}"
        logger.warning("the run trained on %s images, so its metrics are too high", amount)
    return count if count or is_exact else None


def _find_validation_graphs(
    dataset: Dataset, history: fingerprints.FingerprintHistory, settings: Settings
) -> list[SceneGraph]:
    """Find the graphs of `dataset` with both the key and the fingerprint of a validation image in `history`."""
    keys, digests = map(fingerprints.split_digests, (history.validation_keys, history.validated))
    digest_by_key = dict(zip(keys, digests, strict=False))
    key_by_graph = {graph: fingerprints.hash_image_key(dataset, graph) for graph in dataset.stored_split_by_graph}
    candidates = [graph for graph, key in key_by_graph.items() if key in digest_by_key]
    # A graph whose image file is required but missing is included, so that the later error names it.
    graphs = [
        graph
        for graph, entry in zip(candidates, fingerprints.compute_fingerprints(dataset, candidates), strict=True)
        if digest_by_key[key_by_graph[graph]] in entry or (settings.photographs and entry.file is None)
    ]
    if len(graphs) < len(digest_by_key):
        action = "only those are scored" if graphs else "its own val split is scored"
        counts = f"{len(graphs)} of the run's {len(digest_by_key)}"
        logger.warning("%s contains %s validation images, so %s", dataset.directory, counts, action)
    return graphs


def _infer_training_digests(
    dataset: Dataset, split: str, run: RunMetadata, graphs: Sequence[SceneGraph]
) -> Set[bytes] | None:
    """Hash the training images of a `run` without history, skipping those whose file size matches none of `graphs`.

    Return None if `dataset` lacks the run's exact annotations or one of its image files.
    """
    train_graphs, val_graphs = (dataset.splits.get(name, []) for name in ("train", "val"))
    resolved = dataset.resolve_images([*train_graphs, *val_graphs], required=False)
    to_run = VocabularyMapping(dataset.vocabulary, run.vocabulary)
    if fingerprints.hash_annotations(list(map(to_run, resolved))) != run.annotations_digest:
        cause = f"the run does not record its images, and {dataset.directory} has other annotations than it trained on"
        if split == "val" and dataset.stored_split_by_graph[val_graphs[0]] == "train":
            raise InputError(f"{cause}, so its validation holdout is unknown; restore them, or use --split test")
        logger.warning("%s, so it is unknown whether it trained on these images", cause)
        return None
    paths = [graph.path for graph in resolved[: len(train_graphs)] if len(graph.labels)]
    if not all(paths):
        return None
    file_sizes = {graph.path.stat().st_size for graph in graphs if graph.path}
    return {fingerprints.hash_image_file(path) for path in paths if path and path.stat().st_size in file_sizes}


def _warn_of_shared_files(dataset: Dataset, stored: Sequence[SceneGraph], resolved: Sequence[SceneGraph]) -> None:
    """Warn if the `resolved` graphs use image files of another split, which a wrong `--images` can cause."""
    source, locate_image = dataset.stored_split_by_graph[stored[0]], dataset.create_locator()
    names = {split_path(dataset.get_file_name(graph))[-1:] for graph in stored}
    others = {
        match.path.resolve(): split
        for graph, split in dataset.stored_split_by_graph.items()
        if split != source and split_path(dataset.get_file_name(graph))[-1:] in names and (match := locate_image(graph))
    }
    if others and (shared := [path for graph in resolved if graph.path and (path := graph.path.resolve()) in others]):
        logger.warning(
            "the %s and %s splits resolve to the same files, %d of them, such as %s; check --images and the file names",
            *(source, others[shared[0]], len(shared), shared[0]),
        )
