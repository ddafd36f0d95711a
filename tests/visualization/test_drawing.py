import subprocess
import sys
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.patches import FancyBboxPatch
from PIL import Image

from aggnn.errors import InputError
from aggnn.structures.prediction import PredictedObject, PredictedRelation, Prediction
from aggnn.visualization.drawing import create_figure, draw_prediction
from aggnn.visualization.layout import compute_graph_layout

IMAGE = Image.new("RGB", (100, 75), "black")


def make_prediction(labels, pairs, predicate="next to", box=(100, 100, 200, 200), size=(400, 300)):
    relations = [PredictedRelation(s, predicate, o, 0.9 - i / 100) for i, (s, o) in enumerate(pairs)]
    return Prediction("a.jpg", *size, [PredictedObject(label, 0.4, box) for label in labels], relations)


def get_texts(figure):
    return [text.get_text() for text in figure.axes[0].texts if text.get_text()]


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=25, unique=True))
def test_layout_has_no_overlaps_and_lines_connect_their_endpoints(edges):
    layout = compute_graph_layout(
        [(30 + 7 * i, 22) for i in range(12)], edges, [(40 + 9 * s, 17) for s, _ in edges], 50
    )
    items = layout.nodes + layout.labels
    for a, b in combinations(items, 2):
        assert a.right < b.left or b.right < a.left or a.bottom < b.top or b.bottom < a.top
    for (s, o), label, line in zip(edges, layout.labels, layout.lines, strict=True):
        for (x, y), item in zip(line, [layout.nodes[s], label, label, layout.nodes[o]], strict=True):
            assert x in (item.left, item.right) and item.top < y < item.bottom
        for endpoints in (line[:2], line[2:]):
            left, right = sorted(x for x, _ in endpoints)
            (top, bottom) = sorted(y for _, y in endpoints)
            assert not any(i.left < right and i.right > left and i.top < bottom and i.bottom > top for i in items)
    assert len({point for line in layout.lines for point in line}) == 4 * len(edges)


@pytest.mark.parametrize(
    ("nodes", "pairs"),
    [(21, [(0, i) for i in range(1, 21)]), (5, permutations(range(5), 2)), (40, [(i, i + 20) for i in range(20)])],
    ids=["star", "complete", "separate"],
)
def test_twenty_relations_with_identical_boxes_are_legible(nodes, pairs):
    figure = create_figure(IMAGE, make_prediction(["person"] * nodes, pairs), max_relations=20, show_scores=False)
    assert get_texts(figure).count("next to") == 20
    assert all(get_texts(figure).count(f"person {i + 1}") == 2 for i in range(nodes))
    extents = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert all(extent.count_overlaps(extents) == 1 for extent in extents)
    assert all(figure.bbox.contains(*vertex) for extent in extents for vertex in extent.corners())


def test_only_top_relation_of_each_unordered_pair_is_drawn():
    figure = create_figure(IMAGE, make_prediction(["a", "b", "c"], [(0, 1), (0, 1), (1, 0), (1, 2)]), max_relations=2)
    assert sorted(get_texts(figure)) == ["0.87", "0.90", "a", "a", "b", "b", "c", "c", "next to", "next to"]


def test_box_is_scaled_to_image_and_has_its_node_color(tmp_path):
    graph = make_prediction(["blue sky", "red car"], [], box=(100, 150, 300, 225))
    colors = [a.get_facecolor() for a in create_figure(IMAGE, graph).axes[0].patches if isinstance(a, FancyBboxPatch)]
    assert colors[:2] == colors[2:] and [np.argmax(color[:3]) for color in colors[:2]] == [2, 0]

    draw_prediction(IMAGE, graph, tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as saved:
        pixels = np.asarray(saved.convert("RGB"), int)
    black = pixels.sum(2) == 0
    rows, columns = np.flatnonzero(black.any(1)), np.flatnonzero(black.any(0))
    scale = np.ptp(columns) / 400
    scanline = pixels[round(rows[0] + 190 * scale), columns[0] : columns[-1]]
    red = np.flatnonzero((scanline == np.multiply(colors[1][:3], 255).round()).all(1))
    assert (red[0] / scale, red[-1] / scale) == pytest.approx((100, 300), abs=2)


def test_names_are_not_parsed_as_mathtext(tmp_path):
    graph = make_prediction([r"$\nonsense{$", "x" * 5000, "x" * 5000], [(0, 1), (2, 2)], predicate="$5\nor $6")
    texts = set(get_texts(create_figure(IMAGE, graph)))
    assert {r"$\nonsense{$", "$5 or $6"} < texts and len(texts) == 6 and max(map(len, texts)) == 32
    draw_prediction(IMAGE, graph, tmp_path / "$a$.png")  # the label is invalid as mathtext
    assert (tmp_path / "$a$.png").stat().st_size


@pytest.mark.parametrize("size", [(400, 300), (9000, 2), (1, 1)])
def test_empty_prediction_and_extreme_image_sizes_are_drawn(tmp_path, size):
    assert get_texts(create_figure(IMAGE, make_prediction([], [], size=size))) == ["no objects"]
    draw_prediction(
        IMAGE, make_prediction(["a", "b"], [(0, 1)], box=(-50, -50, 1e6, 1e6), size=size), tmp_path / "a.jpg"
    )
    with Image.open(tmp_path / "a.jpg") as saved:
        assert saved.format == "JPEG" and 300 < min(saved.size) < max(saved.size) < 1500


def test_unwritable_path_is_named_in_error(tmp_path):
    with pytest.raises(InputError, match=r"a\.png: cannot be written"):
        draw_prediction(IMAGE, make_prediction([], []), tmp_path / "gone" / "a.png")


def test_pyplot_is_never_imported():
    script = "import sys, aggnn.visualization.drawing, aggnn.evaluation.detection;"
    script += "sys.exit('matplotlib.pyplot' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_repeated_triplets_are_limited_and_small_scores_keep_two_digits():
    crowd = make_prediction(["person"] * 12 + ["hat"], [(i, i + 1) for i in range(11)])
    crowd.relations.append(PredictedRelation(0, "wearing", 12, 0.00421))
    texts = get_texts(create_figure(IMAGE, crowd))
    assert (texts.count("next to"), texts.count("wearing")) == (2, 1) and {"0.90", "0.0042"} <= set(texts)
