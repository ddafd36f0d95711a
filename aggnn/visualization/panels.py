"""Layout of one image in the HTML report: a ground-truth panel beside a prediction panel. Lengths are in pixels."""

import logging
from base64 import b64encode
from collections.abc import Mapping
from io import BytesIO
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len

from aggnn.data.image_io import load_image
from aggnn.errors import InputError
from aggnn.structures.scene_graph import SceneGraph
from aggnn.visualization.layout import Rectangle, compute_tag_layout

_IMAGE_SIZE = 480  # the longer side
_MIN_PANEL_SIZE = 240  # leaves room for the tags of a very wide or tall image
_CHARACTER_WIDTH, _TAG_HEIGHT = 8.4, 19  # for the monospaced font of the tags
_MAX_LABEL_LENGTH = 22

logger = logging.getLogger("aggnn")


class Node(NamedTuple):
    """An object as the report identifies it."""

    label: str
    number: int  # a predicted object has the number of the ground-truth object that it matches
    is_annotated: bool  # whether it is, or matches, a ground-truth object


class Panel(NamedTuple):
    """The bounding boxes of one graph, and their text tags."""

    boxes: list[tuple[Node, Rectangle]]
    tags: list[tuple[Node, str, Rectangle]]


class ImagePanels(NamedTuple):
    """Both panels of one image, which share its pixels and bounds."""

    jpeg_base64: str | None
    image_bounds: Rectangle
    bounds: Rectangle  # contains `image_bounds`
    ground_truth: Panel
    prediction: Panel


def build_panels(
    graph: SceneGraph, nodes: Mapping[int, Node], predicted_boxes: NDArray[np.float32], predicted: Mapping[int, Node]
) -> ImagePanels:
    """Lay out `nodes`, keyed by index in `graph.boxes`, and `predicted` nodes, keyed by index in `predicted_boxes`."""
    size = graph.size or np.maximum(graph.boxes[:, 2:].max(0), 1).tolist()
    scale = _IMAGE_SIZE / max(size)
    image_bounds = Rectangle(0, 0, size[0] * scale, size[1] * scale)
    bounds = Rectangle(0, 0, max(image_bounds.width, _MIN_PANEL_SIZE), max(image_bounds.height, _MIN_PANEL_SIZE))

    def build_panel(nodes: Mapping[int, Node], boxes_xyxy: NDArray[np.float32]) -> Panel:
        boxes = [(node, image_bounds.project_box(boxes_xyxy[index], scale)) for index, node in nodes.items()]
        box_by_node = dict(boxes)  # duplicate detections of one object share a tag
        texts = [f"{_truncate_label(node.label)} {node.number}" for node in box_by_node]
        sizes = [(_CHARACTER_WIDTH * cell_len(text) + 6, _TAG_HEIGHT) for text in texts]
        tags = compute_tag_layout(list(box_by_node.values()), sizes, bounds)
        return Panel(boxes, list(zip(box_by_node, texts, tags, strict=True)))

    panels = build_panel(nodes, graph.boxes), build_panel(predicted, predicted_boxes)
    return ImagePanels(_encode_image(graph), image_bounds, bounds, *panels)


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def _encode_image(graph: SceneGraph) -> str | None:
    """Encode the image of `graph` in its annotated orientation, without the EXIF tag that a browser would apply."""
    if graph.path is None:
        return None
    try:
        image, _ = load_image(graph.path, graph.upright, _IMAGE_SIZE)
    except InputError as error:  # scoring reads only the header, so it accepts a truncated file
        logger.warning("the report omits an image: %s", error)
        return None
    image.save(buffer := BytesIO(), "JPEG", quality=70)
    return b64encode(buffer.getvalue()).decode()
