"""Detection of results that a static output size truncated, and selection of the size for the rerun."""

import logging
from dataclasses import replace

from aggnn.inference.graph_filter import GraphFilter
from aggnn.inference.pipeline import DecodingConfig
from aggnn.inference.postprocessing import InferenceResult
from aggnn.limits import MAX_ATTENTION_SLOTS
from aggnn.model.model import SceneGraphModel
from aggnn.model.vision.base import StaticDetector

_TOP_K_GROWTH_FACTOR = 8

logger = logging.getLogger("aggnn")


def enlarge_decoding(
    name: str, result: InferenceResult, decoding: DecodingConfig, graph_filter: GraphFilter, model: SceneGraphModel
) -> DecodingConfig | None:
    """Return `decoding` with a larger output size if `result` may be truncated, or else None.

    A result may be truncated if its last detection or triplet still passes `graph_filter`. If the detector of `model`
    cannot return more objects, a warning with the image's `name` is logged instead.
    """
    if result.detections is not None:
        scores, slot_count = result.detections.object_scores, decoding.detections or model.settings.vision.detections
        if len(scores) >= slot_count and scores.min() >= graph_filter.object_threshold:
            if isinstance(model.vision, StaticDetector) and slot_count < MAX_ATTENTION_SLOTS:
                return replace(decoding, detections=min(2 * slot_count, MAX_ATTENTION_SLOTS))
            message = "%s: the detector reached its limit of %d objects (vision.detections), so some may be missing"
            logger.warning(message, name or "the image", slot_count)
    if decoding.top is not None and graph_filter.top is None and graph_filter.min_score is not None:
        scores = result.graph.relation_scores
        if len(scores) >= decoding.top and scores[decoding.top - 1] >= graph_filter.min_score:
            return replace(decoding, top=_TOP_K_GROWTH_FACTOR * decoding.top)
    return None
