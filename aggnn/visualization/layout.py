"""Layout of a drawing's graph and box tags. Lengths are in points, and y increases downward.

The graph layout is layered: a node's column is its distance from a root node, and edge labels have their own columns
between those of the nodes. Lines run only in the gaps between columns, so no label overlaps another or crosses a line.

Nodes and edge labels are both "items". Nodes come first, and `neighbors[label]` is [subject, object] of its edge.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, combinations, product
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Point = tuple[float, float]
Size = tuple[float, float]
_Adjacency = list[list[int]]

_ROW_GAP = 7.0
_MIN_COLUMN_GAP = 26.0
_PORT_SPACING = 9.0  # between lines that attach to one side of an item: the width of an arrowhead
_COMPONENT_MARGIN = 20.0  # between connected components
_TARGET_ASPECT_RATIO = 1.4  # width / height
_MAX_ROOT_CANDIDATES = 5


class Rectangle(NamedTuple):
    """An axis-aligned rectangle."""

    left: float
    top: float
    width: float
    height: float

    @property
    def right(self) -> float:
        return self.left + self.width

    @property
    def bottom(self) -> float:
        return self.top + self.height

    @property
    def center(self) -> Point:
        return self.left + self.width / 2, self.top + self.height / 2

    def add_offset(self, dx: float, dy: float) -> "Rectangle":
        return Rectangle(self.left + dx, self.top + dy, self.width, self.height)

    def project_box(self, box_xyxy: ArrayLike, scale: float) -> "Rectangle":
        """Map `box_xyxy` of an image that fills this rectangle at `scale`, and clip it to the rectangle."""
        x1, y1, x2, y2 = np.clip(np.asarray(box_xyxy, float) * scale, 0, [self.width, self.height] * 2).tolist()
        return Rectangle(self.left + x1, self.top + y1, x2 - x1, y2 - y1)


class GraphLayout(NamedTuple):
    """The result of `compute_graph_layout`. `labels` and `lines` have one entry per edge."""

    nodes: list[Rectangle]
    labels: list[Rectangle]
    lines: list[list[Point]]  # four points: the exit of the subject, entry and exit of the label, entry of the object
    bounds: Rectangle


def compute_graph_layout(
    node_sizes: Sequence[Size], edges: Sequence[tuple[int, int]], label_sizes: Sequence[Size], left: float
) -> GraphLayout:
    """Lay out nodes and labeled `edges` (subject index, object index), starting at x = `left` and centered on y = 0."""
    node_count, sizes = len(node_sizes), [*node_sizes, *label_sizes]
    neighbors: _Adjacency = [[] for _ in node_sizes] + [list(edge) for edge in edges]
    for label, edge in enumerate(edges, node_count):
        for node in edge:
            neighbors[node].append(label)

    components: list[dict[int, Rectangle]] = []
    for node in range(node_count):
        if not any(node in component for component in components):
            members = [item for item in _compute_distances(neighbors, node) if item < node_count]
            roots = sorted(members, key=lambda member: -len(neighbors[member]))[:_MAX_ROOT_CANDIDATES]
            assignments = (_assign_columns(neighbors, *options) for options in product(roots, (False, True)))
            candidates = (_position_items(columns, neighbors, sizes, node_count) for columns in assignments)
            components.append(min(candidates, key=lambda candidate: _compute_cost(candidate, neighbors, node_count)))
    packed = _pack_components(components)
    width, height = _compute_extent(packed)
    items = [packed[item].add_offset(left, -height / 2) for item in range(len(sizes))]
    bounds = Rectangle(left, -height / 2, width, height)
    return GraphLayout(items[:node_count], items[node_count:], _route_edges(items, edges, node_count), bounds)


def compute_tag_layout(boxes: Sequence[Rectangle], sizes: Sequence[Size], bounds: Rectangle) -> list[Rectangle]:
    """Position a tag of each of `sizes` inside `bounds`, without overlaps, as close as possible to its box's corner."""
    tags: dict[int, Rectangle] = {}
    # Small boxes go first, because they have the fewest unambiguous positions.
    for index in sorted(range(len(boxes)), key=lambda index: boxes[index].width * boxes[index].height):
        box, (width, height) = boxes[index], sizes[index]
        # A tag inside a small box would hide it, and one outside a large box would appear to label another region.
        fits_inside = box.width > 1.5 * width and box.height > 6 * height
        xs = box.left, box.right - width
        ys = (box.top, box.bottom - height) if fits_inside else (box.top - height, box.bottom)
        max_x, max_y = max(bounds.left, bounds.right - width), bounds.bottom - height
        x = np.clip([*xs, *np.arange(bounds.left, bounds.right, 8)], bounds.left, max_x)
        y = np.clip([*ys, *np.arange(bounds.top, bounds.bottom, 4)], bounds.top, max_y)[:, None]
        cost = np.minimum(abs(x - xs[0]), abs(x - xs[1]) + 2) + np.minimum(abs(y - ys[0]), abs(y - ys[1]) + 3)
        for tag in tags.values():
            overlaps_x = (x < tag.right + 1) & (x + width > tag.left - 1)
            cost += 1e6 * (overlaps_x & (y < tag.bottom + 1) & (y + height > tag.top - 1))
        row, column = np.unravel_index(cost.argmin(), cost.shape)
        tags[index] = Rectangle(float(x[column]), float(y[row, 0]), width, height)
    return [tags[index] for index in range(len(boxes))]


def _compute_distances(neighbors: _Adjacency, start: int, excluded: int | None = None) -> dict[int, int]:
    """Return the hop count to each item reachable from `start` without `excluded`, in breadth-first order."""
    distances, queue = {start: 0}, [start]
    for item in queue:
        for other in neighbors[item]:
            if other not in distances and other != excluded:
                distances[other] = distances[item] + 1
                queue.append(other)
    return distances


def _assign_columns(neighbors: _Adjacency, root: int, use_both_sides: bool) -> dict[int, int]:
    """Return each item's column, with `root` in column 0. With `use_both_sides`, branches also go to its left."""
    distances = _compute_distances(neighbors, root)
    branches: list[dict[int, int]] = []
    for label in neighbors[root]:
        if not any(label in branch for branch in branches):
            branches.append(_compute_distances(neighbors, label, excluded=root))
    columns, row_counts = {root: 0}, {1: 0, -1: 0}
    for branch in sorted(branches, key=len, reverse=True):
        # If both sides have equally many rows, choose the one where the branch's first arrow points right.
        preferred_side = 1 if neighbors[next(iter(branch))][0] == root else -1
        side = min((preferred_side, -preferred_side), key=row_counts.__getitem__) if use_both_sides else 1
        row_counts[side] += int(np.bincount([distances[item] for item in branch]).max())
        columns |= {item: side * distances[item] for item in branch}
    return columns


def _position_items(
    column_by_item: dict[int, int], neighbors: _Adjacency, sizes: Sequence[Size], node_count: int
) -> dict[int, Rectangle]:
    """Compute the rectangles of one connected component, whose top-left corner is the origin."""
    columns, heights = defaultdict(list), {}
    for item, index in column_by_item.items():
        columns[index].append(item)
        right_count = sum(column_by_item[other] > index for other in neighbors[item])
        port_count = max(right_count, len(neighbors[item]) - right_count)
        heights[item] = max(sizes[item][1], _PORT_SPACING * port_count + 4 if item < node_count else 0)

    # Barycenter heuristic. The first sweep uses only the neighbors closer to the root, which removes crossings.
    y = dict.fromkeys(column_by_item, 0.0)
    outward_indices = sorted(sorted(columns), key=abs)
    for sweep in range(9):
        for index in outward_indices[::-1] if sweep % 2 else outward_indices:
            column, targets = columns[index], {}
            for item in column:
                anchors = [other for other in neighbors[item] if sweep or abs(column_by_item[other]) < abs(index)]
                targets[item] = fmean([y[other] for other in anchors] or [0])
            column.sort(key=targets.__getitem__)
            centers = _remove_overlaps([targets[item] for item in column], [heights[item] for item in column])
            y.update(zip(column, centers, strict=True))

    top, left, rectangles = min(y[item] - heights[item] / 2 for item in y), 0.0, {}
    for index, column in sorted(columns.items()):
        width = max(sizes[item][0] for item in column)
        for item in column:
            rectangles[item] = Rectangle(left, y[item] - heights[item] / 2 - top, width, heights[item])
        offsets = [abs(y[a] - y[b]) for a in column for b in neighbors[a] if column_by_item[b] > index]
        left += width + _MIN_COLUMN_GAP + 0.3 * max(offsets, default=0)  # steep lines need a wider gap to be legible
    return rectangles


def _remove_overlaps(targets: list[float], heights: list[float]) -> list[float]:
    """Return the non-overlapping centers closest to `targets`, in order: isotonic regression by pooling violators."""
    offsets = [end - height / 2 for end, height in zip(accumulate(h + _ROW_GAP for h in heights), heights, strict=True)]
    pools: list[list[float]] = []
    for target, offset in zip(targets, offsets, strict=True):
        pools.append([target - offset])
        while len(pools) > 1 and fmean(pools[-2]) > fmean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    shifts = [shift for pool in pools for shift in [fmean(pool)] * len(pool)]
    return [shift + offset for shift, offset in zip(shifts, offsets, strict=True)]


def _compute_extent(items: Mapping[int, Rectangle]) -> Size:
    return max((r.right for r in items.values()), default=0), max((r.bottom for r in items.values()), default=0)


def _compute_cost(items: dict[int, Rectangle], neighbors: _Adjacency, node_count: int) -> float:
    """Score the layout `items` by its size, its edge crossings and its leftward arrows. Lower is better."""
    lines_by_gap, leftward_count = defaultdict(list), 0
    for label in (item for item in items if item >= node_count):
        subject, object_ = neighbors[label]
        leftward_count += items[subject].left >= items[object_].left
        for node in subject, object_:
            start, end = sorted((items[node].center, items[label].center))
            lines_by_gap[start[0]].append((start[1], end[1]))
    line_pairs = (pair for lines in lines_by_gap.values() for pair in combinations(lines, 2))
    crossing_count = sum((a[0] - b[0]) * (a[1] - b[1]) < 0 for a, b in line_pairs)
    width, height = _compute_extent(items)
    return max(width / _TARGET_ASPECT_RATIO, height) + 10 * crossing_count + 4 * leftward_count


def _pack_components(components: list[dict[int, Rectangle]]) -> dict[int, Rectangle]:
    """Pack `components` into rows, the tallest first."""
    extents = [_compute_extent(component) for component in components]
    area = sum((width + _COMPONENT_MARGIN) * (height + _COMPONENT_MARGIN) for width, height in extents)
    row_width = max([(area * _TARGET_ASPECT_RATIO) ** 0.5, *(width for width, _ in extents)])
    packed: dict[int, Rectangle] = {}
    left = top = 0.0
    for component, (width, _) in sorted(zip(components, extents, strict=True), key=lambda entry: -entry[1][1]):
        if left + width > row_width:
            left, top = 0.0, _compute_extent(packed)[1] + _COMPONENT_MARGIN
        packed |= {item: rectangle.add_offset(left, top) for item, rectangle in component.items()}
        left += width + _COMPONENT_MARGIN
    return packed


def _route_edges(items: list[Rectangle], edges: Sequence[tuple[int, int]], node_count: int) -> list[list[Point]]:
    """Compute `GraphLayout.lines`. Ports on one side of an item are evenly spaced, ordered by the other end's y."""
    ports_by_side, points = defaultdict(list), {}
    for edge, (subject, object_) in enumerate(edges):
        label = node_count + edge
        for port, (item, other) in enumerate([(subject, label), (label, subject), (label, object_), (object_, label)]):
            ports_by_side[item, items[other].left > items[item].left].append((items[other].center[1], edge, port))
    for (item, is_right_side), ports in ports_by_side.items():
        for index, (_, edge, port) in enumerate(sorted(ports)):
            y = items[item].center[1] + _PORT_SPACING * (index - (len(ports) - 1) / 2)
            points[edge, port] = items[item].right if is_right_side else items[item].left, y
    return [[points[edge, port] for port in range(4)] for edge in range(len(edges))]
