"""The results in Table 1 of the paper, for the models and datasets that are comparable with them."""

from msgspec.structs import replace

from aggnn.config import PRESETS, DetectorKind, Settings
from aggnn.data.dataset import Dataset

# (cleaning, attention, embedding) -> (PredCls R@50, PredCls R@100, SGCls R@50, SGCls R@100)
TABLE_1 = {
    ("cvg", False, False): (57.3, 59.8, 31.7, 33.8),
    ("cvg", True, False): (63.5, 65.9, 35.4, 37.1),
    ("cvg", False, True): (59.1, 61.8, 33.6, 35.3),
    ("cvg", True, True): (65.1, 67.2, 36.8, 38.2),
    ("dcvg", False, False): (58.6, 61.3, 33.9, 35.8),
    ("dcvg", True, False): (65.3, 67.2, 37.2, 38.5),
    ("dcvg", False, True): (60.7, 63.2, 36.3, 37.7),
    ("dcvg", True, True): (66.2, 68.3, 38.5, 40.1),
}

_VG150_TEST_IMAGE_COUNT = 26_446  # with at least one relation
_VISUAL_GENOME_IMAGE_COUNTS = range(108_073, 108_077 + 1)  # without and with its four corrupt images


def get_paper_metrics(dataset: Dataset, split: str, settings: Settings) -> dict[str, dict[str, float]] | None:
    """Return the paper's metrics by task, or None unless `settings` is one of its variants on its own test split."""
    graph, vision = settings.graph, settings.vision
    overrides: dict[str, object] = {"embedding": graph.embedding, "rank": graph.rank, "prune": graph.prune}
    overrides |= {"attention": "uniform"} if graph.attention == "uniform" else {}
    has_paper_detector = vision.detector_kind is DetectorKind.FASTER_RCNN and vision.backbone == "vgg16"
    if graph != replace(PRESETS["paper"].graph, **overrides) or not has_paper_detector:
        return None
    row = TABLE_1.get((dataset.cleaning or "cvg", graph.attention != "uniform", graph.embedding))
    if row is None or split != "test" or not _is_visual_genome(dataset):
        return None
    return {"predcls": {"R@50": row[0], "R@100": row[1]}, "sgcls": {"R@50": row[2], "R@100": row[3]}}


def _is_visual_genome(dataset: Dataset) -> bool:
    """Return whether `dataset` is the complete CVG (VG150) or DCVG."""
    name_counts = len(dataset.vocabulary.classes) - 1, len(dataset.vocabulary.predicates) - 1
    if name_counts != (150, 50) or sum(map(len, dataset.stored.values())) not in _VISUAL_GENOME_IMAGE_COUNTS:
        return False
    # Other conversions use VG150's file layout too, so without a recorded cleaning the test split must be standard.
    test_image_count = sum(len(graph.relations) > 0 for graph in dataset.stored.get("test", ()))
    return dataset.cleaning is not None or test_image_count == _VG150_TEST_IMAGE_COUNT
