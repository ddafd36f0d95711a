from collections import Counter, defaultdict
from itertools import permutations

import numpy as np
import pytest
from PIL import Image

from aggnn.data.layouts import open_dataset
from aggnn.data.shapes import write_shapes
from aggnn.errors import InputError

HUES = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0), "cyan": (0, 1, 1)}
HUES["pink"] = 1, 0, 1


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    write_shapes(directory := tmp_path_factory.mktemp("shapes"), train=400, val=10, test=60)
    return open_dataset(directory)


def infer_predicate(a, b):
    """Classify the boxes `a` and `b`, with thresholds midway between those of the generator."""
    if (a[:2] > b[:2]).all() and (a[2:] < b[2:]).all():
        return "inside"
    if (a[:2] < b[:2]).all() and (a[2:] > b[2:]).all():
        return "around"
    shift = (b[:2] + b[2:] - a[:2] - a[2:]) / 2
    gaps = np.maximum(b[:2] - a[2:], a[:2] - b[2:])
    axis = gaps.argmax()
    if gaps[axis] < 17 and abs(shift[1 - axis]) < 12:
        return [["right of", "left of"], ["below", "above"]][axis][int(shift[axis] > 0)]
    return None


@pytest.mark.parametrize("error", [0, 2.4])
def test_relations_are_robust_to_box_noise(shapes, error):
    rng = np.random.default_rng(0)
    for graph in shapes.get_split("train"):
        boxes = graph.boxes + rng.choice([-error, error], graph.boxes.shape)
        inferred = {(a, infer_predicate(boxes[a], boxes[b]), b) for a, b in permutations(range(len(boxes)), 2)}
        stored = [(s, shapes.vocabulary.predicates[p], o) for s, p, o in graph.relations.tolist()]
        assert sorted(relation for relation in inferred if relation[1]) == sorted(stored)
        assert 3 <= len(boxes) <= 6 and 4 <= len(stored) <= 8


def test_shape_has_class_color_and_fills_box(shapes):
    for graph in shapes.resolve_images(shapes.get_split("test")):
        with Image.open(graph.path) as image:
            bright = np.asarray(image) > 128
        assert bright.shape == (128, 128, 3)
        for (x1, y1, x2, y2), label in zip(graph.boxes.astype(int), graph.labels, strict=True):
            shape_mask = (bright[y1:y2, x1:x2] == HUES[shapes.vocabulary.classes[label].split()[0]]).all(2)
            assert 20 <= x2 - x1 <= 60 and shape_mask.shape == (y2 - y1, x2 - x1)
            assert shape_mask.mean() > 0.3 and shape_mask.any(0).all() and shape_mask.any(1).all()


def test_labels_do_not_determine_predicate(shapes):
    counts = defaultdict(Counter)
    for graph in shapes.get_split("train"):
        for s, p, o in graph.relations:
            counts[graph.labels[s], graph.labels[o]][p] += 1
    test = [(g.labels[s], p, g.labels[o]) for g in shapes.get_split("test") for s, p, o in g.relations]
    assert np.mean([counts[s, o].most_common(1)[0][0] == p for s, p, o in test]) < 0.3


def test_output_is_deterministic_and_never_overwrites(tmp_path):
    def write_and_read_images(name, split="test", **settings):
        write_shapes(tmp_path / name, val=0, test=2, **settings)
        return [path.read_bytes() for path in sorted((tmp_path / name / split).glob("*.png"))]

    first = write_and_read_images("a", train=2)
    assert first == write_and_read_images("b", train=3) != write_and_read_images("c", train=2, seed=1)
    assert first != write_and_read_images("d", "train", train=2)
    with pytest.raises(InputError, match="already exists"):
        write_and_read_images("a", train=2)
