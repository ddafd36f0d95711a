"""Resolution of the class names of external detections against a model's vocabulary."""

import logging
from collections.abc import Iterable
from functools import lru_cache

from aggnn.data.json_io import quote_text
from aggnn.data.names import NameIndex
from aggnn.inference.external_detections import ExternalDetections
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import Boxes
from aggnn.model.vision.base import OpenVocabularyDetector
from aggnn.structures.scene_graph import Vocabulary

_MAX_REPORTED_LABELS = 5
_MODEL_CACHE_SIZE = 64

_index_names = lru_cache(_MODEL_CACHE_SIZE)(NameIndex)  # building an index per image is too slow

logger = logging.getLogger("aggnn")


class LabelResolver:
    """Adds unknown labels to a model as novel classes, or warns once about each if the model does not support that."""

    def __init__(self) -> None:
        self._reported_labels: set[str] = set()
        self._add_classes = lru_cache(_MODEL_CACHE_SIZE)(SceneGraphModel.extend_classes)

    def __call__(self, model: SceneGraphModel, detections: Iterable[ExternalDetections]) -> SceneGraphModel:
        """Return `model`, extended by the unknown labels of `detections` if it has an open-vocabulary detector."""
        name_index = _index_names(model.vocabulary.classes)
        labels = dict.fromkeys(label for entry in detections for label in entry.labels if label)
        unknown = tuple(label for label in labels if not name_index[label])
        if isinstance(model.vision, OpenVocabularyDetector) or not labels:
            return self._add_classes(model, unknown, detect=False)
        if unreported := [label for label in unknown if label not in self._reported_labels]:
            self._reported_labels.update(unreported)
            listing = ", ".join(map(quote_text, unreported[:_MAX_REPORTED_LABELS]))
            if len(unreported) > _MAX_REPORTED_LABELS:
                listing += f" and {len(unreported) - _MAX_REPORTED_LABELS:,} more"
            logger.warning("labels not in the run's vocabulary: %s; the model classifies those boxes", listing)
        return model


def to_labeled_boxes(detections: ExternalDetections, size: tuple[int, int], vocabulary: Vocabulary) -> Boxes:
    """Convert `detections` on an image of `size`. A label outside `vocabulary` becomes 0, so the model predicts it."""
    labels = _index_names(vocabulary.classes).get_indices([label or "" for label in detections.labels])
    return Boxes.from_arrays(detections.boxes, size, labels, detections.scores)
