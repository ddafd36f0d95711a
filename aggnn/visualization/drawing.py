"""Drawing of a prediction: the image with its bounding boxes, beside a node-link diagram. Lengths are in points."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path as Curve
from PIL import Image

from aggnn.runtime.files import write_atomically
from aggnn.structures.prediction import PredictedRelation, Prediction, format_score
from aggnn.visualization.layout import Point, Rectangle, compute_graph_layout, compute_tag_layout

_Nodes = Mapping[int, tuple[str, str]]  # object index -> (display name, color)

_IMAGE_SIZE = 440  # the longer side
_PIXELS_PER_POINT = 1.5
_MARGIN = 16
_ARROWHEAD_LENGTH = 7
_NODE_FONT_SIZE, _PREDICATE_FONT_SIZE, _TAG_FONT_SIZE, _SCORE_FONT_SIZE = 12, 11, 9.5, 8
_MAX_NAME_LENGTH = 32
# Objects in no drawn relation are added if they have this score, until the drawing has this many objects.
_MIN_ISOLATED_SCORE, _TARGET_OBJECT_COUNT = 0.25, 12

# Every shade has enough contrast for white text on it, and for a line on a white background.
_SHADES_BY_COLOR = {
    "blue": ("#1f6fd0", "#263a8c"),
    "red": ("#d92b2b", "#8f1537"),
    "green": ("#1f9238", "#0b5e4a"),
    "orange": ("#e07000", "#d4604f"),
    "purple": ("#8a45c9", "#5a2578"),
    "cyan": ("#00929f", "#4f7f95"),
    "pink": ("#d6338f", "#b05fb8"),
    "brown": ("#8a5a2b", "#4f4a16"),
    "yellow": ("#b58500", "#7d8a00"),
    "grey": ("#6b7280", "#383838"),
}


def draw_prediction(
    image: Image.Image, prediction: Prediction, path: Path, max_relations: int = 10, show_scores: bool = True
) -> None:
    """Draw `prediction` and save the figure.

    Args:
        image: The image that `prediction` refers to, at any scale.
        prediction: The scene graph to draw.
        path: The output file, whose suffix selects the format. An existing file is replaced.
        max_relations: The maximum number of relations to draw.
        show_scores: If False, `prediction` is treated as ground truth: its first relations are drawn, without scores.

    Raises:
        InputError: If `path` cannot be written.
    """
    with matplotlib.rc_context({"savefig.bbox": None, "text.usetex": False}):  # override the user's matplotlibrc
        figure = create_figure(image, prediction, max_relations, show_scores)
        try:
            with write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, format=path.suffix[1:], dpi=figure.dpi)
        finally:
            figure.clear()  # a figure has reference cycles, so its pixels would stay until garbage collection


def create_figure(
    image: Image.Image, prediction: Prediction, max_relations: int = 10, show_scores: bool = True
) -> Figure:
    """Create the matplotlib figure of `draw_prediction`, without registering it with pyplot."""
    relations = (_select_relations(prediction, max_relations) if show_scores else prediction.relations)[:max_relations]
    all_names = [_shorten_name(name) for name in prediction.get_display_names()]
    names = {index: all_names[index] for relation in relations for index in (relation.subject, relation.object)}
    for index, entry in sorted(enumerate(prediction.objects), key=lambda item: -item[1].score):
        if len(names) < _TARGET_OBJECT_COUNT and (entry.score >= _MIN_ISOLATED_SCORE or not relations):
            names[index] = all_names[index]
    canvas, nodes = _Canvas(), _assign_colors(names)
    left = _draw_image(canvas, image, prediction, nodes)
    if names:
        right = _draw_graph(canvas, relations, nodes, left.right + 2 * _MARGIN, show_scores)
    else:
        right = Rectangle(left.right + 2 * _MARGIN, -10, canvas.measure_text("no objects", _NODE_FONT_SIZE), 20)
        canvas.draw_text(right.center, "no objects", _NODE_FONT_SIZE, "#666666")
    canvas.set_size(right.right, max(left.height, right.height))
    return canvas.figure


def _select_relations(prediction: Prediction, max_relations: int) -> list[PredictedRelation]:
    """Select the best relation of each unordered pair, with at most `max(2, max_relations // 5)` per label triplet."""
    triplet_counts, selected = Counter[tuple[str, str, str]](), dict[frozenset[int], PredictedRelation]()
    for relation in prediction.best_relations():
        if (pair := frozenset((relation.subject, relation.object))) not in selected:
            subject, object_ = prediction.objects[relation.subject], prediction.objects[relation.object]
            triplet = subject.label, relation.predicate, object_.label
            triplet_counts[triplet] += 1
            if triplet_counts[triplet] <= max(2, max_relations // 5):
                selected[pair] = relation
    return list(selected.values())


class _Canvas:
    """A figure with coordinates in points. y is 0 in the middle, so that both halves are vertically centered."""

    def __init__(self) -> None:
        self.figure = Figure(dpi=72 * _PIXELS_PER_POINT, facecolor="white")
        self.figure.set_layout_engine("none")
        self.renderer = FigureCanvasAgg(self.figure).get_renderer()
        self.axes = self.figure.add_axes((0, 0, 1, 1))
        self.axes.set_axis_off()

    def measure_text(self, text: str, font_size: float) -> float:
        width, _, _ = self.renderer.get_text_width_height_descent(text, FontProperties(size=font_size), ismath=False)
        return width / _PIXELS_PER_POINT

    def draw_text(self, center: Point, text: str, font_size: float, color: str) -> None:
        x, baseline = center[0], center[1] + 0.33 * font_size
        self.axes.text(x, baseline, text, size=font_size, color=color, ha="center", parse_math=False, zorder=5)

    def fill_rectangle(self, box: Rectangle, color: str, radius: float) -> None:
        patch = FancyBboxPatch((box.left, box.top), box.width, box.height, f"round,pad=0,rounding_size={radius}")
        self.axes.add_artist(patch).set(facecolor=color, linewidth=0, zorder=4)

    def draw_curve(self, curve: Curve, color: str, width: float) -> None:
        self.axes.add_artist(PathPatch(curve, fill=False, ec=color, lw=width, zorder=2))

    def set_size(self, width: float, height: float) -> None:
        self.axes.set(xlim=(-_MARGIN, width + _MARGIN), ylim=(height / 2 + _MARGIN, -height / 2 - _MARGIN))
        self.figure.set_size_inches((width + 2 * _MARGIN) / 72, (height + 2 * _MARGIN) / 72)


def _draw_image(canvas: _Canvas, image: Image.Image, prediction: Prediction, nodes: _Nodes) -> Rectangle:
    """Draw `image` with the box and tag of each of `nodes`. Return the bounds of what was drawn."""
    scale = _IMAGE_SIZE / max(prediction.width, prediction.height)
    width, height = prediction.width * scale, prediction.height * scale
    # The tags of a very wide or tall image do not fit on it, so the bounds have a minimum size.
    padded_width, padded_height = max(width, 0.55 * _IMAGE_SIZE), max(height, 0.55 * _IMAGE_SIZE)
    bounds = Rectangle(0, -padded_height / 2, padded_width, padded_height)
    frame = Rectangle((padded_width - width) / 2, -height / 2, width, height)
    pixels = image.resize([max(1, round(side * _PIXELS_PER_POINT)) for side in (width, height)]).convert("RGB")
    extent = frame.left, frame.right, frame.bottom, frame.top
    canvas.axes.imshow(np.asarray(pixels), extent=extent, origin="upper", aspect="auto", interpolation="none")

    boxes = [frame.project_box(prediction.objects[index].box, scale) for index in nodes]
    tag_sizes = [(canvas.measure_text(name, _TAG_FONT_SIZE) + 6, _TAG_FONT_SIZE + 4) for name, _ in nodes.values()]
    for (name, color), box, tag in zip(
        nodes.values(), boxes, compute_tag_layout(boxes, tag_sizes, bounds), strict=True
    ):
        vertices = [(box.left, box.top), (box.right, box.top), (box.right, box.bottom), (box.left, box.bottom)]
        outline = Curve([*vertices, vertices[0]], closed=True)
        canvas.draw_curve(outline, "#ffffffb0", 3.2)  # makes the color visible on any background
        canvas.draw_curve(outline, color, 1.8)
        x, y = min(vertices, key=lambda vertex: math.dist(vertex, tag.center))
        if not (tag.left - 2 <= x <= tag.right + 2 and tag.top - 2 <= y <= tag.bottom + 2):
            canvas.draw_curve(Curve([tag.center, (x, y)]), color, 1.2)
        canvas.fill_rectangle(tag, color, 1.5)
        canvas.draw_text(tag.center, name, _TAG_FONT_SIZE, "white")
    return bounds


def _draw_graph(
    canvas: _Canvas, relations: Sequence[PredictedRelation], nodes: _Nodes, left: float, show_scores: bool
) -> Rectangle:
    """Draw `nodes`, and `relations` as arrows, from x = `left`. Return the graph's bounds."""
    node_indices, measure = {index: node for node, index in enumerate(nodes)}, canvas.measure_text
    texts = [(_shorten_name(r.predicate), format_score(r.score) if show_scores else "") for r in relations]
    widths = [(measure(name, _PREDICATE_FONT_SIZE), measure(score, _SCORE_FONT_SIZE)) for name, score in texts]
    node_sizes = [(measure(name, _NODE_FONT_SIZE) + 14, _NODE_FONT_SIZE + 10) for name, _ in nodes.values()]
    label_sizes = [(name_width + score_width + 17, _PREDICATE_FONT_SIZE + 6) for name_width, score_width in widths]
    edges = [(node_indices[relation.subject], node_indices[relation.object]) for relation in relations]
    layout = compute_graph_layout(node_sizes, edges, label_sizes, left)
    for (name, color), node in zip(nodes.values(), layout.nodes, strict=True):
        canvas.fill_rectangle(node, color, 6)
        canvas.draw_text(node.center, name, _NODE_FONT_SIZE, "white")
    for label, (name, score), (name_width, score_width) in zip(layout.labels, texts, widths, strict=True):
        canvas.fill_rectangle(label, "#eeeeee", 3)
        canvas.draw_text((label.left + 5 + name_width / 2, label.center[1]), name, _PREDICATE_FONT_SIZE, "black")
        canvas.draw_text((label.right - 5 - score_width / 2, label.center[1] + 1), score, _SCORE_FONT_SIZE, "#666666")
    for relation, (start, label_entry, label_exit, tip) in zip(relations, layout.lines, strict=True):
        _, color = nodes[relation.subject]
        x, y = tip[0] + (_ARROWHEAD_LENGTH if label_exit[0] > tip[0] else -_ARROWHEAD_LENGTH), tip[1]
        canvas.draw_curve(_create_bezier(start, label_entry), color, 1.4)
        canvas.draw_curve(_create_bezier(label_exit, (x, y)), color, 1.4)
        canvas.axes.add_artist(Polygon([tip, (x, y - 3.5), (x, y + 3.5)], fc=color, lw=0, zorder=3))
    return layout.bounds


def _assign_colors(names: Mapping[int, str]) -> _Nodes:
    """Give each object the least used shade, preferring a color that its name contains, such as red for "red car"."""
    use_counts = {shades[variant]: 0 for variant in range(2) for shades in _SHADES_BY_COLOR.values()}
    preferred = {i: [x for word in names[i].lower().split() for x in _SHADES_BY_COLOR.get(word, ())] for i in names}
    colors = {}
    for index in sorted(names, key=lambda index: not preferred[index]):
        colors[index] = min([*preferred[index], *use_counts], key=use_counts.__getitem__)
        use_counts[colors[index]] += 1
    return {index: (name, colors[index]) for index, name in names.items()}


def _create_bezier(start: Point, end: Point) -> Curve:
    """Create a cubic Bezier curve that is horizontal at `start` and at `end`."""
    middle_x = (start[0] + end[0]) / 2
    return Curve([start, (middle_x, start[1]), (middle_x, end[1]), end], [Curve.MOVETO, *[Curve.CURVE4] * 3])


def _shorten_name(name: str) -> str:
    """Collapse whitespace in `name`, and truncate it in the middle, which keeps the number of a repeated label."""
    name = " ".join(name.split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 9]}…{name[-8:]}"
