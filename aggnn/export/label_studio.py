"""Export of predictions as Label Studio tasks, and of the matching labeling configuration."""

from collections.abc import Iterable, Iterator
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import msgspec

from aggnn.data.readers.label_studio_url import to_local_files_url
from aggnn.structures.prediction import Prediction
from aggnn.structures.scene_graph import Vocabulary

_IMAGE_TAG, _LABEL_TAG = "image", "label"  # the names of the configuration's tags, to which results refer


def build_labeling_config(vocabulary: Vocabulary) -> str:
    """Return the XML of a view with the image, a searchable list of the classes of `vocabulary`, and its predicates."""
    view = Element("View", style="display: flex; gap: 1em")
    image_panel = SubElement(view, "View", style="flex: 1; min-width: 0")
    sidebar = SubElement(view, "View", style="width: 13em; max-height: 80vh; overflow-y: auto")
    SubElement(image_panel, "Image", name=_IMAGE_TAG, value=f"${_IMAGE_TAG}", zoomControl="true")
    SubElement(sidebar, "Filter", name="filter", toName=_LABEL_TAG, minlength="1", placeholder="Find a class")
    classes = SubElement(sidebar, "RectangleLabels", name=_LABEL_TAG, toName=_IMAGE_TAG)
    predicates = SubElement(view, "Relations")
    for name in sorted(vocabulary.classes[1:]):
        SubElement(classes, "Label", value=name)
    for name in sorted(vocabulary.predicates[1:]):
        SubElement(predicates, "Relation", value=name)
    indent(view)
    return tostring(view, encoding="unicode")


def to_task(prediction: Prediction) -> dict[str, Any]:
    """Convert `prediction` to a task with every object and each ordered pair's best relation.

    `prediction.image` must be the image's path.
    """
    width, height = prediction.width, prediction.height
    results: list[dict[str, Any]] = []
    common_fields: dict[str, Any] = {"type": "rectanglelabels", "from_name": _LABEL_TAG, "to_name": _IMAGE_TAG}
    common_fields |= {"original_width": width, "original_height": height}
    for index, entry in enumerate(prediction.objects):
        x1, y1, x2, y2 = (100 * value / side for value, side in zip(entry.box, (width, height) * 2, strict=True))
        value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0, "rectanglelabels": [entry.label]}
        results.append({"id": f"box{index}", **common_fields, "value": value, "score": entry.score})
    for relation in prediction.best_relations():
        endpoints = {"from_id": f"box{relation.subject}", "to_id": f"box{relation.object}"}
        results.append({"type": "relation", **endpoints, "direction": "right", "labels": [relation.predicate]})
    score = max((relation.score for relation in prediction.relations), default=0.0)
    return {
        "data": {_IMAGE_TAG: to_local_files_url(prediction.image)},
        "predictions": [{"model_version": "aggnn", "score": score, "result": results}],
    }


def iterate_task_lines(predictions: Iterable[Prediction]) -> Iterator[str]:
    """Yield the lines of a JSON file that Label Studio imports, consuming `predictions` lazily."""
    yield "["
    for index, prediction in enumerate(predictions):
        yield ("," if index else " ") + msgspec.json.encode(to_task(prediction)).decode()
    yield "]"
