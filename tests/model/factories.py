"""Factories of small untrained models and of random input for them."""

from dataclasses import replace

import numpy as np
import torch

from aggnn.config import apply_overrides, build_preset_settings
from aggnn.data.statistics import compute_statistics
from aggnn.inference.batching import Batch, get_annotated_boxes
from aggnn.model.model import SceneGraphModel
from aggnn.model.regions import pack_boxes
from aggnn.model.vision.base import ImageBatch
from aggnn.structures.scene_graph import SceneGraph, Vocabulary

VOCABULARY = Vocabulary(("-", *"abcde"), ("-", *"pqrs"))


def make_random_graph(seed, box_count, relation_count=None):
    """Return a graph with `box_count` random boxes and, by default, twice as many relations."""
    rng = np.random.default_rng(seed)
    starts = rng.uniform(0, 60, (box_count, 2))
    boxes = np.concatenate([starts, starts + rng.uniform(5, 35, (box_count, 2))], 1).astype(np.float32)
    count = 2 * box_count if relation_count is None else relation_count
    triplets = rng.integers([0, 1, 0], [max(box_count, 1), 4, max(box_count, 1)], (count, 3))  # never "s"
    return SceneGraph(str(seed), boxes, rng.integers(1, 6, box_count), triplets, (128, 96))


def make_small_model(detector=False, **overrides):
    """Return a seeded model of the tiny preset. In the names of `overrides`, `__` replaces the dot."""
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    settings = apply_overrides(build_preset_settings("tiny", detector), overrides)
    statistics = compute_statistics([make_random_graph(seed, 5) for seed in range(30)], VOCABULARY)
    torch.manual_seed(0)
    model = SceneGraphModel(settings, VOCABULARY, statistics)
    torch.nn.init.normal_(model.graph.relation_head.classifier.weight)  # zero weights would mask its inputs
    return model.eval()


def make_random_cache(model, graphs):
    """Return a `Loader` that supplies random features for `graphs` and reads no image."""
    features = {graph: torch.randn(len(graph.labels), model.vision.feature_width).half() for graph in graphs}
    thumbnails = torch.randint(256, (len(graphs), 32, 32, 3), dtype=torch.uint8)

    def load_batch(batch_graphs):
        regions = pack_boxes([get_annotated_boxes(graph) for graph in batch_graphs])
        regions = replace(regions, thumbnails=thumbnails[[graphs.index(graph) for graph in batch_graphs]])
        images = ImageBatch(torch.empty(0), [], [graph.size for graph in batch_graphs])
        return Batch(
            batch_graphs, images, replace(regions, features=torch.cat([features[graph] for graph in batch_graphs]))
        )

    return load_batch
