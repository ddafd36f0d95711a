"""`aggnn eval --boxes`: external detections on the images of a dataset."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from aggnn.data.box_diagnostics import BoxDiagnostics
from aggnn.data.dataset import has_same_aspect_ratio
from aggnn.data.image_io import read_header
from aggnn.data.json_io import quote_text
from aggnn.data.names import NameIndex
from aggnn.errors import InputError
from aggnn.inference.external_detections import DetectionFile, ExternalDetections
from aggnn.inference.inputs import match_detections
from aggnn.inference.label_resolver import LabelResolver, to_labeled_boxes
from aggnn.model.model import SceneGraphModel, check_node_count
from aggnn.model.regions import Boxes
from aggnn.structures.scene_graph import SceneGraph, Vocabulary

logger = logging.getLogger("aggnn")


def align_detections(
    file: DetectionFile, graphs: Sequence[SceneGraph], model: SceneGraphModel, vocabulary: Vocabulary
) -> tuple[SceneGraphModel, dict[SceneGraph, Boxes]]:
    """Match the detections in `file` to `graphs`, and resolve their labels as `predict` does.

    Returns:
        `model` with the labels that it lacks as novel classes, and each graph's detections in its coordinate frame.
        Labels that the dataset's `vocabulary` lacks are reported, since they can match no ground truth.
    """
    paths = {graph: graph.path or Path(graph.image) for graph in graphs}
    path_by_key = {graph.image: str(path) for graph, path in paths.items()}
    by_image = {path_by_key.get(key, key): detections for key, detections in file.by_image.items()}
    by_path = match_detections(paths.values(), file._replace(by_image=by_image))
    diagnostics, aligned = BoxDiagnostics(str(file.path), model.settings.vision.image_size), {}
    for graph, path in paths.items():
        location = f"{file.path}, image {quote_text(graph.image)}"
        if path not in by_path:
            raise InputError(f"{location}: there is no line for it; add one, with no objects if none was detected")
        check_node_count(model.settings, location, len(by_path[path].boxes))
        aligned[graph] = _convert_to_annotation_frame(location, by_path[path], graph, diagnostics)
    diagnostics.check_boxes()

    model = LabelResolver()(model, aligned.values())
    model_classes, dataset_classes = NameIndex(model.vocabulary.classes), NameIndex(vocabulary.classes)
    labels = [label for detections in aligned.values() for label in detections.labels if label]
    if unmatched := [label for label in labels if model_classes[label] and not dataset_classes[label]]:
        logger.warning(
            "%s: %d of %d labels, such as %s, are not classes of the dataset and count as wrong",
            *(file.path, len(unmatched), len(labels), quote_text(unmatched[0])),
        )
    return model, {graph: to_labeled_boxes(x, x.size, model.vocabulary) for graph, x in aligned.items() if x.size}


def _convert_to_annotation_frame(
    location: str, detections: ExternalDetections, graph: SceneGraph, diagnostics: BoxDiagnostics
) -> ExternalDetections:
    """Convert `detections` to the coordinate frame of `graph`, and add them to `diagnostics`.

    They refer to the upright image, unless their declared size fits only the annotated, stored pixels.
    """
    assert graph.size is not None
    header = None if graph.upright or graph.path is None else read_header(graph.path)
    if header and not has_same_aspect_ratio(detections.size or header.upright_size, header.upright_size):
        header = None
    size = header.upright_size if header else graph.size
    detections.add_to_diagnostics(diagnostics, graph.image, size)
    detections = detections.resize(location, size)
    if header is None:
        return detections
    stored = replace(detections, boxes=header.to_stored_boxes(detections.boxes, size), size=header.stored_size)
    return stored.resize(location, graph.size)
