"""Label statistics of the training set: class co-occurrence, pair counts and triplet counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from aggnn.data.cooccurrence import cooccurrence
from aggnn.structures.scene_graph import SceneGraph, Vocabulary


@dataclass(frozen=True)
class LabelStatistics:
    """Statistics for C classes and P predicates, both including the background. Counts are float32."""

    cooccurrence: Tensor  # [C, C]: the encoder's matrix M
    pairs: Tensor  # [C, C]: the number of ordered pairs of distinct boxes in one image, by their labels
    related: Tensor  # [C, C]: the number of those pairs that have a relation
    # Triplet counts are sparse, because a dense tensor for GQA would have 1,700 x 1,700 x 311 elements.
    triplets: Tensor  # int64 [K], ascending: (subject * C + object) * P + predicate
    triplet_counts: Tensor  # [K]


def concatenate_relations(graphs: Sequence[SceneGraph]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the labels [N] of all `graphs`, and their relations [M, 3] into those, without self-relations."""
    box_counts = np.array([len(graph.labels) for graph in graphs], np.int64)
    labels = np.concatenate([np.zeros(0, np.int64), *(graph.labels for graph in graphs)])
    relations = np.concatenate([np.zeros((0, 3), np.int64), *(graph.relations for graph in graphs)])
    relation_counts = np.array([len(graph.relations) for graph in graphs], np.int64)
    relations[:, ::2] += np.repeat(box_counts.cumsum() - box_counts, relation_counts)[:, None]
    return labels, relations[relations[:, 0] != relations[:, 2]]


def compute_statistics(graphs: Sequence[SceneGraph], vocabulary: Vocabulary) -> LabelStatistics:
    """Compute the label statistics of `graphs`. Self-relations are ignored, because the model never predicts one."""
    class_count, predicate_count = len(vocabulary.classes), len(vocabulary.predicates)
    labels, relations = concatenate_relations(graphs)
    subjects, predicates, objects = relations.T

    label_pairs = labels[subjects] * class_count + labels[objects]
    triplets, counts = np.unique(label_pairs * predicate_count + predicates, return_counts=True)
    unique_pair_indices = np.unique(subjects * len(labels) + objects, return_index=True)[1]
    related = np.bincount(label_pairs[unique_pair_indices], minlength=class_count**2)

    pairs = np.zeros((class_count, class_count), np.int64)
    for graph in graphs:
        np.add.at(pairs, (graph.labels[:, None], graph.labels), 1)
    pairs[np.diag_indices(class_count)] -= np.bincount(labels, minlength=class_count)

    return LabelStatistics(
        cooccurrence([graph.labels for graph in graphs], class_count),
        torch.from_numpy(pairs).float(),
        torch.from_numpy(related).float().view(class_count, class_count),
        torch.from_numpy(triplets),
        torch.from_numpy(counts).float(),
    )


def merge_statistics(
    old: LabelStatistics, old_predicate_count: int, new: LabelStatistics, predicate_count: int
) -> LabelStatistics:
    """Add `old` to `new`, whose vocabulary starts with that of `old`.

    The co-occurrence matrix is not a count, so its rows are averaged, weighted by their pair counts.
    """
    old_size, size = len(old.pairs), len(new.pairs)
    m, pairs, related = (pad(x, (0, size - old_size) * 2) for x in (old.cooccurrence, old.pairs, old.related))
    old_weight = pairs.sum(1, keepdim=True) * m.any()
    new_weight = new.pairs.sum(1, keepdim=True) * new.cooccurrence.any()
    m = (old_weight * m + new_weight * new.cooccurrence) / (old_weight + new_weight).clamp(min=1)
    label_pairs, predicates = old.triplets // old_predicate_count, old.triplets % old_predicate_count
    reindexed = (label_pairs // old_size * size + label_pairs % old_size) * predicate_count + predicates
    triplets, inverse = torch.cat([reindexed, new.triplets]).unique(return_inverse=True)
    counts = torch.zeros(len(triplets)).index_add_(0, inverse, torch.cat([old.triplet_counts, new.triplet_counts]))
    return LabelStatistics(m * size / (m.sum() or 1), pairs + new.pairs, related + new.related, triplets, counts)
