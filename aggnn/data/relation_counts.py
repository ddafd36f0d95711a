"""Counts of how relations occur together within an image, from which `RelationRules` derives its rules."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from aggnn.data.statistics import concatenate_relations
from aggnn.structures.scene_graph import SceneGraph, Vocabulary

type _Indices = NDArray[np.int64]


class RelationCounts[T](NamedTuple):
    """Counts for C classes and P predicates, both including the background. Those of two datasets can be added.

    Attributes:
        same_pair: [P, P]. The ordered pairs that have both predicates. The diagonal counts each predicate's pairs.
        opposite_pair: [P, P]. The ordered pairs that have the first predicate, and the second in the other direction.
        subjects: [2, P]. The objects that have a subject of the predicate, and those that have several. An object
            with one counts only if the image has another box of that subject's class.
        partners: [2, C, C]. The boxes of the first class that are related to a box of the second, and to several,
            in images with several boxes of the second.
        rates: [2, P]. The count of the predicate, and of all relations in the datasets that it was counted in.
    """

    same_pair: T
    opposite_pair: T
    subjects: T
    partners: T
    rates: T


def count_relations(
    graphs: Sequence[SceneGraph], vocabulary: Vocabulary, rate_mask: NDArray[np.bool_] | None = None
) -> RelationCounts[NDArray[np.float32]]:
    """Count the relations of `graphs`. `rate_mask` [D, P] marks the datasets in which each predicate's rate counts."""
    class_count, predicate_count = len(vocabulary.classes), len(vocabulary.predicates)
    labels, relations = concatenate_relations(graphs)
    subjects, predicates, objects = np.unique(relations, axis=0).T
    pairs, reversed_pairs = subjects * len(labels) + objects, objects * len(labels) + subjects
    nodes, partners = np.divmod(np.union1d(pairs, reversed_pairs), max(len(labels), 1))

    images = np.repeat(np.arange(len(graphs)), [len(graph.labels) for graph in graphs])
    datasets = np.array([graph.dataset_index for graph in graphs], np.int64)[images[subjects]]
    rate_mask = np.ones((datasets.max(initial=0) + 1, predicate_count), bool) if rate_mask is None else rate_mask
    by_dataset = _count_cells(datasets, predicates, rate_mask.shape)
    _, groups, group_sizes = np.unique(images * class_count + labels, return_inverse=True, return_counts=True)
    has_twin = group_sizes[groups] > 1
    class_pairs = labels[nodes] * class_count + labels[partners]
    counts = (
        _count_matches(pairs, pairs, predicates, predicate_count),
        _count_matches(pairs, reversed_pairs, predicates, predicate_count),
        _count_groups(objects, predicates, has_twin[subjects], predicate_count),
        _count_groups(nodes, class_pairs, has_twin[partners], class_count**2).reshape(2, class_count, class_count),
        np.stack([(by_dataset * rate_mask).sum(0), by_dataset.sum(1) @ rate_mask]),
    )
    return RelationCounts(*(x.astype(np.float32) for x in counts))


def _count_cells(rows: _Indices, columns: _Indices, shape: tuple[int, ...]) -> _Indices:
    """Return a table of `shape` with the number of occurrences of each of the indices (`rows`, `columns`)."""
    return np.bincount(rows * shape[1] + columns, minlength=shape[0] * shape[1]).reshape(shape)


def _count_groups(nodes: _Indices, keys: _Indices, has_twin: NDArray[np.bool_], key_count: int) -> _Indices:
    """Group rows by `nodes` and `keys`. Return [2, key_count]: the groups that could have several rows, and that have.

    A group of one row could have had several if `has_twin` marks that row.
    """
    _, rows, sizes = np.unique(nodes * key_count + keys, return_index=True, return_counts=True)
    return np.stack(
        [np.bincount(keys[rows[x]], minlength=key_count) for x in (has_twin[rows] | (sizes > 1), sizes > 1)]
    )


def _count_matches(first: _Indices, second: _Indices, predicates: _Indices, predicate_count: int) -> _Indices:
    """Return [P, P]: the number of rows i and j with `first[i] == second[j]`, by their `predicates`."""
    order = second.argsort()
    starts, stops = (second[order].searchsorted(first, side) for side in ("left", "right"))
    rows = np.repeat(np.arange(len(first)), stops - starts)
    matches = order[np.arange(len(rows)) + (stops - (stops - starts).cumsum())[rows]]
    return _count_cells(predicates[rows], predicates[matches], (predicate_count, predicate_count))
