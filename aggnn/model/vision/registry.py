"""Selection of the region extractor. Each is imported on demand, since their libraries take seconds to import."""

from aggnn.config import NO_BACKBONE, DetectorKind, VisionSettings
from aggnn.model.vision.base import RegionExtractor
from aggnn.model.vision.null_extractor import NullExtractor
from aggnn.structures.scene_graph import Vocabulary


def build_extractor(settings: VisionSettings, vocabulary: Vocabulary, load_pretrained: bool) -> RegionExtractor:
    """Build the extractor that `settings` select. Without `load_pretrained`, the caller loads a `state_dict`."""
    if settings.detector_kind is DetectorKind.OPEN_VOCABULARY:
        from aggnn.model.vision.owl import OwlDetector

        return OwlDetector(settings, vocabulary.classes, load_pretrained)
    if settings.backbone == NO_BACKBONE:
        return NullExtractor(settings)
    from aggnn.model.vision.backbone import BackboneExtractor
    from aggnn.model.vision.faster_rcnn import FasterRCNN

    if settings.detector_kind is DetectorKind.FASTER_RCNN:
        return FasterRCNN(settings, len(vocabulary.classes), load_pretrained)
    return BackboneExtractor(settings, load_pretrained)
