"""Streaming evaluation of a predictions file against a dataset."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import numpy as np

from aggnn.data.box_diagnostics import BoxDiagnostics
from aggnn.data.dataset import Dataset, has_same_aspect_ratio, scale_boxes
from aggnn.data.graph import GraphIndexer
from aggnn.data.image_io import read_header
from aggnn.data.json_io import quote_text
from aggnn.data.names import NameIndex
from aggnn.errors import InputError
from aggnn.evaluation.image_index import ImageIndex
from aggnn.evaluation.predictions import read_predictions
from aggnn.evaluation.recall import Scorer
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph

logger = logging.getLogger("aggnn")


def score_file(
    path: Path, dataset: Dataset, split: str, on_image: Callable[[SceneGraph, ScoredGraph | None], None] | None = None
) -> Scorer:
    """Score a predictions file, as `aggnn score` does. JSON Lines are read one at a time.

    Args:
        path: A JSON Lines file, or a JSON array, with one record for each image.
        dataset: The ground truth, from `open_dataset`. Image files are optional.
        split: The split to score: "train", "val" or "test".
        on_image: Called for each image with the arguments of `Scorer.add_image`: the ground truth, and the prediction
            in the same coordinate frame or None.

    Returns:
        A scorer with every image of `split` added. An image with no record has a recall of 0, and a name that the
        dataset lacks counts as wrong; both are logged as warnings.

    Raises:
        InputError: If the file is unreadable or empty; if a record is malformed, repeats an image, names an image
            outside `split`, or has another aspect ratio than the annotations; if no label or no predicate is in the
            dataset's vocabulary; or if `split` has no relation.
    """
    # Where image files exist, they determine the coordinate frame of the ground-truth boxes.
    stored_graphs = dataset.get_split(split)
    graphs = dataset.resolve_images(stored_graphs, required=False)
    dataset.collect_box_diagnostics(split, stored_graphs, graphs).check_boxes()
    image_index, record_numbers = ImageIndex(dataset, stored_graphs), np.zeros(len(graphs), np.int64)
    scorer = Scorer(dataset.vocabulary, dataset.get_training_triplet_graphs())
    indexer, diagnostics = GraphIndexer(dataset.vocabulary), BoxDiagnostics(str(path))
    label_counts, predicate_counts = Counter[str](), Counter[str]()
    resized_count = unchecked_count = ignored_count = 0
    for unit, number, record in read_predictions(path):
        location, image = f"{path}, {unit} {number}", str(record.image)
        match = image_index.find_graph(location, image)
        if match not in image_index.split_indices:
            # VG150's splits exclude the images without relations, but other programs write predictions for them.
            if match is not None and not len(match.relations):
                ignored_count += 1
                continue
            raise InputError(
                f"{location}: image {quote_text(image)} is not in the {split} split of {dataset.directory}, whose keys "
                f"look like {quote_text(graphs[0].image)}; correct the key, or choose the split with --split"
            )
        index = image_index.split_indices[match]
        if previous := record_numbers[index]:
            raise InputError(f"{location}: image {quote_text(image)} duplicates {unit} {previous}; remove one of them")
        ground_truth, record_numbers[index] = graphs[index], number
        if record.size:
            ground_truth = ground_truth.denormalize(record.size)
        elif ground_truth.normalized:
            raise InputError(
                f"{location}: the ground truth is normalized and the size of image {quote_text(image)} is unknown; "
                "add width and height to the line, or name the image directory with --images"
            )
        predicted = indexer.to_scored_graph(location, record.objects, record.relations)
        label_counts.update(entry.label for entry in record.objects)
        predicate_counts.update(relation.predicate for relation in record.relations)
        diagnostics.add_image(image, predicted.boxes, record.size or ground_truth.size)
        if record.size is None or ground_truth.size is None:
            unchecked_count += 1
        else:
            predicted, size = _match_orientation(predicted, record.size, ground_truth, image_index.is_key(image))
            if size != ground_truth.size:
                _check_aspect_ratio(location, size, ground_truth.size)
                predicted = replace(predicted, boxes=scale_boxes(predicted.boxes, size, ground_truth.size))
                resized_count += 1
        scorer.add_image(ground_truth, predicted)
        if on_image:
            on_image(ground_truth, predicted)
    if not record_numbers.any():
        raise InputError(f"{path}: no line for any image of the {split} split; write one for each image")
    diagnostics.check_boxes()
    _check_names(path, "label", label_counts, indexer.classes)
    _check_names(path, "predicate", predicate_counts, indexer.predicates)

    missing = [graphs[index] for index in np.flatnonzero(record_numbers == 0) if len(graphs[index].relations)]
    for ground_truth in missing:
        scorer.add_image(ground_truth, None)
        if on_image:
            on_image(ground_truth, None)
    if not scorer.image_count:
        raise InputError(f"{dataset.directory}: the {split} split has no relation to recall; choose another --split")
    for count, description in (
        (len(missing), "have relations but no line, so their recall is 0"),
        (resized_count, "have another size than their annotations, so their boxes were rescaled"),
        (unchecked_count, "have no size in the file or none in the dataset, so their boxes were not rescaled"),
    ):
        if count:
            logger.warning("%s: %d of %d images %s", path, count, len(graphs), description)
    if ignored_count:
        logger.warning("%s: ignored %d lines for relation-free images not in split %s", path, ignored_count, split)
    return scorer


def _check_names(path: Path, kind: str, counts: Counter[str], known: NameIndex) -> None:
    """Warn of the names in `counts` that are not `known`, since a model may have more. Raise if none is known."""
    if unknown := [name for name, _ in counts.most_common() if not known[name]]:
        closest = ", ".join(map(quote_text, get_close_matches(unknown[0][:100].lower(), known.names, n=3, cutoff=0)))
        example = f"{quote_text(unknown[0])} is not among its {len(known.names):,} names; the closest are {closest}"
        if len(unknown) == len(counts):
            raise InputError(f"{path}: no {kind} is in the dataset's vocabulary: {example}")
        logger.warning(
            "%s: %d of %d %ss count as wrong because the dataset's vocabulary lacks them: %s",
            *(path, sum(counts[name] for name in unknown), counts.total(), kind, example),
        )


def _match_orientation(
    graph: ScoredGraph, size: tuple[int, int], ground_truth: SceneGraph, is_key: bool
) -> tuple[ScoredGraph, tuple[int, int]]:
    """Return `graph` and its frame `size` in the EXIF orientation of `ground_truth`.

    `predict` identifies an image by its path and writes upright boxes, whereas some datasets annotate the stored
    pixels. A record that uses the dataset key (`is_key`) is taken to be in the annotated frame if its shape fits.
    """
    assert ground_truth.size is not None
    if ground_truth.upright or not ground_truth.path or (is_key and has_same_aspect_ratio(size, ground_truth.size)):
        return graph, size
    header = read_header(ground_truth.path)
    if not has_same_aspect_ratio(size, header.upright_size):
        return graph, size
    stored_size = size[::-1] if header.orientation >= 5 else size
    return replace(graph, boxes=header.to_stored_boxes(graph.boxes, size)), stored_size


def _check_aspect_ratio(location: str, size: tuple[int, int], annotated_size: tuple[int, int]) -> None:
    """Raise `InputError` unless a frame of `size` is a scaled copy of one of `annotated_size`."""
    if not has_same_aspect_ratio(size, annotated_size):
        (width, height), (annotated_width, annotated_height) = size, annotated_size
        is_rotated = width != height and (width > height) == (annotated_width < annotated_height)
        hint = "predict on the image in its annotated orientation" if is_rotated else "give the boxes in that frame"
        raise InputError(
            f"{location}: the boxes refer to {width} x {height} pixels, but the annotations to "
            f"{annotated_width} x {annotated_height}; {hint}"
        )
