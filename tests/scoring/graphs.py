"""Factories of small graphs for the evaluation tests."""

import json

import numpy as np
from hypothesis import strategies as st

from aggnn.structures.scene_graph import BACKGROUND, SceneGraph, ScoredGraph, Vocabulary

VOCABULARY = Vocabulary((BACKGROUND, "person", "hat", "horse"), (BACKGROUND, "wearing", "on", "near"))
BOXES = [[0, 0, 99, 99], [20, 0, 39, 19], [100, 50, 199, 149]]


def make_ground_truth(relations, boxes=BOXES, labels=(1, 2, 3), image="a.jpg", size=(200, 150)):
    boxes, relations = np.array(boxes, np.float32).reshape(-1, 4), np.array(relations, np.int64).reshape(-1, 3)
    return SceneGraph(image, boxes, np.array(labels, np.int64), relations, size)


def make_scored_graph(relations, scores=None, boxes=BOXES, labels=(1, 2, 3), object_scores=None):
    graph = make_ground_truth(relations, boxes, labels)
    scores = np.linspace(0.9, 0.1, len(relations)) if scores is None else scores
    object_scores = np.ones(len(labels)) if object_scores is None else object_scores
    return ScoredGraph(graph.boxes, graph.labels, np.float32(object_scores), graph.relations, np.float32(scores))


def write_json_lines(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@st.composite
def generate_graph_pairs(draw):
    """Draw (ground truth, prediction) pairs with tied scores, duplicates, borderline IoU, and more than K relations."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def sample_relations(count, node_count):
        return np.stack(
            [rng.integers(0, node_count, count), rng.integers(1, 4, count), rng.integers(0, node_count, count)], 1
        )

    images = []
    for index in range(draw(st.integers(1, 4))):
        origins, labels = rng.uniform(0, 30, (6, 2)), rng.integers(1, 4, 6)
        boxes = np.hstack([origins, origins + rng.uniform(10, 40, (6, 2))])
        source_indices, count = rng.integers(0, 6, 14), rng.choice([0, 10, 90, 250])
        scores = (rng.integers(1, 40, count) + rng.choice([0, 4e-6], count)) / 40
        predicted = make_scored_graph(
            sample_relations(count, 14),
            scores,
            boxes[source_indices] + rng.uniform(-4, 4, (14, 4)),
            labels[source_indices],
        )
        images.append(
            (make_ground_truth(sample_relations(rng.integers(1, 9), 6), boxes, labels, f"{index}.jpg"), predicted)
        )
    return images
