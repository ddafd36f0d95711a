"""`aggnn inspect --draw`: a sample of a dataset's ground truth, drawn on the images as training interprets it."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from aggnn.data.dataset import Dataset
from aggnn.data.image_io import load_image, read_header
from aggnn.data.json_io import quote_text
from aggnn.errors import InputError
from aggnn.runtime.files import create_directory
from aggnn.structures.prediction import to_prediction
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph
from aggnn.visualization.drawing import draw_prediction
from aggnn.visualization.drawing_files import find_unused_drawing_path

_MAX_IMAGES = 12  # in total, divided equally among the splits
_MAX_RELATIONS = 20  # per image
_IMAGE_SIZE = 1024  # the longer side at which an image is loaded

logger = logging.getLogger("aggnn")


def draw_annotations(dataset: Dataset, directory: Path) -> None:
    """Draw evenly spaced images of each split into `directory`, even if their boxes are invalid. Replace no file."""
    locate_image, drawn_count = dataset.create_locator(), 0
    sample_size = _MAX_IMAGES // len(dataset.stored)
    for split, graphs in dataset.stored.items():
        annotated = [graph for graph in graphs if len(graph.boxes)]
        located = [(graph, match.path) for graph in annotated if (match := locate_image(graph))]
        if count := len(annotated) - len(located):
            logger.warning("%d of the %d images with boxes in %s were not found", count, len(annotated), split)
        for graph, path in located[:: max(len(located) // sample_size, 1)][:sample_size]:
            create_directory(directory / split)
            drawn_count += _draw_annotation(dataset, replace(graph, path=path), path, directory / split)
    if not drawn_count:
        raise InputError(f"{dataset.directory}: found no image file to draw on; name the image directory with --images")
    logger.info("images drawn in %s: %d", directory, drawn_count)


def _draw_annotation(dataset: Dataset, graph: SceneGraph, path: Path, directory: Path) -> bool:
    """Draw `graph` on the image at `path`, into `directory`. Return False if the image cannot be read."""
    try:
        header = read_header(path)
        try:
            graph = dataset.align_boxes(graph, header)
        except InputError as error:
            logger.warning("%s is drawn with its boxes as they are written: %s", quote_text(graph.image), error)
            graph = replace(graph, upright=True)
        image, size = load_image(path, graph.upright, _IMAGE_SIZE)
    except InputError as error:
        logger.warning("%s", error)
        return False
    object_scores, relation_scores = (np.ones(len(rows), np.float32) for rows in (graph.labels, graph.relations))
    scored_graph = ScoredGraph(graph.boxes, graph.labels, object_scores, graph.relations, relation_scores)
    prediction = to_prediction(graph.image, size, scored_graph, dataset.vocabulary)
    output_path = find_unused_drawing_path(directory / path.name)
    draw_prediction(image, prediction, output_path, _MAX_RELATIONS, show_scores=False)
    return True
