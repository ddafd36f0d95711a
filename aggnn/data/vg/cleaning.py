"""The CVG cleaning rules (Xu et al. 2017) for names and boxes, and the user's word lists that configure them."""

import string
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from aggnn.data.vg.list_files import find_list_file, read_alias_groups, read_names
from aggnn.data.vg.raw_vg import RawGraph
from aggnn.errors import InputError
from aggnn.structures.scene_graph import Box

DROPPED_INDEX = -1  # a relation endpoint whose box was dropped

MIN_AREA_FRACTION = 0.002  # of the image
DUPLICATE_BOX_OVERLAP = 0.9  # boxes above this overlap are merged
SAME_NAME_OVERLAP = 0.6  # boxes above this overlap are merged if they have the same name

# Visual Genome releases its predicate aliases as relationship_alias.txt.
_FILE_STEMS = (("object_alias",), ("object_list",), ("predicate_alias", "relationship_alias"), ("predicate_list",))
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Reverts the typographic quotes, dashes and spaces that autocorrection inserts.
_TO_ASCII = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u00a0", "''\"\"-- ")


@dataclass(frozen=True)
class WordLists:
    """The user's lists for either objects or predicates."""

    aliases: dict[str, str]  # name to canonical name
    allowed_names: list[str] | None  # None selects the most frequent names


def read_word_lists(directory: Path | None) -> tuple[WordLists, WordLists]:
    """Read the object lists and the predicate lists from `directory`, which must have one or more of the four files."""
    paths = [directory and find_list_file(directory, stems) for stems in _FILE_STEMS]
    if directory and not any(paths):
        names = ", ".join(f"{stems[0]}.txt" for stems in _FILE_STEMS)
        raise InputError(f"{directory}: none of {names} exists; pass the directory that contains them")
    object_aliases, predicate_aliases = (_read_aliases(path) if path else {} for path in paths[::2])
    classes, predicates = (list(map(to_lowercase, read_names(path))) if path else None for path in paths[1::2])
    return WordLists(object_aliases, classes), WordLists(predicate_aliases, predicates)


def _read_aliases(path: Path) -> dict[str, str]:
    """Map the names on each line of `path` to the first one, or to its earlier alias. Later lines take precedence."""
    aliases: dict[str, str] = {}
    for group in read_alias_groups(path):
        if names := [name for name in map(sanitize_name, group) if name]:
            aliases.update(dict.fromkeys(names, aliases.get(names[0], names[0])))
    return aliases


def to_lowercase(name: str) -> str:
    """Strip and lowercase `name`, after converting it to NFC and its typographic punctuation to ASCII."""
    if not name.isascii():
        name = unicodedata.normalize("NFC", name).translate(_TO_ASCII)
    return name.strip().lower()


def sanitize_name(name: str) -> str:
    """Apply `to_lowercase` to `name`, and remove its punctuation."""
    return to_lowercase(name).translate(_DELETE_PUNCTUATION)


def clean_boxes(graph: RawGraph, image_area: int, changes: Counter[str]) -> RawGraph:
    """Drop the small boxes of `graph`, then greedily merge each box with its later duplicates. Update `changes`."""
    boxes, names = graph.boxes, graph.names
    pending = [i for i, (x1, y1, x2, y2) in enumerate(boxes) if (x2 - x1) * (y2 - y1) > MIN_AREA_FRACTION * image_area]
    changes[f"objects dropped: at most {MIN_AREA_FRACTION:.1%} of the image"] += len(boxes) - len(pending)

    result = RawGraph([], [], [])
    new_indices = [DROPPED_INDEX] * len(boxes)
    duplicate_count = same_name_count = 0
    while pending:
        first, *candidates = pending
        group, pending, enclose = [first], [], False
        for other in candidates:
            overlap, is_nested = _compute_overlap(boxes[first], boxes[other])
            if overlap > DUPLICATE_BOX_OVERLAP:
                group.append(other)
                duplicate_count += 1
            elif (is_nested or overlap > SAME_NAME_OVERLAP) and names[first][0] == names[other][0]:
                group.append(other)
                same_name_count += 1
                enclose = True
            else:
                pending.append(other)
        for index in group:
            new_indices[index] = len(result.boxes)
        result.boxes.append(_merge_boxes([boxes[i] for i in group], enclose) if len(group) > 1 else boxes[first])
        result.names.append(tuple(name for i in group for name in names[i]))
    changes["objects merged: nearly the same box"] += duplicate_count
    changes["objects merged: the same name, nested or overlapping"] += same_name_count
    result.relations.extend((new_indices[s], predicate, new_indices[o]) for s, predicate, o in graph.relations)
    return result


def _compute_overlap(a: Box, b: Box) -> tuple[float, bool]:
    """Return the intersection area over the enclosing box's area, and whether one box contains the other.

    This is the measure of the published converter. It differs from IoU, whose denominator is the union.
    """
    if a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]:
        return 0.0, False
    x1, y1, x2, y2 = intersection = max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])
    enclosing_area = (max(a[2], b[2]) - min(a[0], b[0])) * (max(a[3], b[3]) - min(a[1], b[1]))
    return (x2 - x1) * (y2 - y1) / enclosing_area, intersection in (a, b)


def _merge_boxes(boxes: list[Box], enclose: bool) -> Box:
    """Return the enclosing box if `enclose`, or else the mean box with its origin and sides truncated, as in VG150."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    if enclose:
        return min(lefts), min(tops), max(rights), max(bottoms)
    x1, y1, x2, y2 = (sum(values) / len(boxes) for values in (lefts, tops, rights, bottoms))
    return int(x1), int(y1), int(x1) + int(x2 - x1), int(y1) + int(y2 - y1)
