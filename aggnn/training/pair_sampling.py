"""Sampling of node pairs and of their predicate targets for a training step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from aggnn.config import GraphStage
from aggnn.structures.scene_graph import SceneGraph

_NEGATIVES_PER_POSITIVE = 3


class GraphTargets(NamedTuple):
    """The targets for a batch of N nodes with K sampled pairs. The P predicates include the background.

    Attributes:
        node_weights: fp32 [N], each node's weight in the object loss.
        pairs: int64 [K, 2], the subject and object node indices.
        predicates: fp32 [K, P], each pair's target distribution.
        pair_weights: fp32 [K], each pair's weight in the relation loss.
        own_counts: fp32 [K, 2, P], from `count_image_triplets`.
        dataset_index: int64 [1], the dataset of the batch's images.
    """

    node_weights: Tensor
    pairs: Tensor
    predicates: Tensor
    pair_weights: Tensor
    own_counts: Tensor
    dataset_index: Tensor


def sample_targets(
    graphs: Sequence[SceneGraph],
    matches: Sequence[ArrayLike],
    rngs: Sequence[np.random.Generator],
    stage: GraphStage,
    predicate_count: int,
) -> GraphTargets:
    """Sample the targets of `graphs` on the host, given each image's `matches` (see `sample_pairs`) and generator.

    An image's weights do not depend on the other images, so a batch can be split arbitrarily.
    """
    parts, node_offset = [], 0
    for graph, match, rng in zip(graphs, map(np.asarray, matches), rngs, strict=True):
        pairs, distributions = sample_pairs(graph, match, stage.pairs, predicate_count, rng)
        node_weights = np.full(len(match), 1 / max(len(match), 1), np.float32)
        pair_weights = np.full(len(pairs), 1 / (stage.pairs if stage.even_pairs else max(len(pairs), 1)), np.float32)
        counts = count_image_triplets(graph, np.append(graph.labels, 0)[match[pairs]], predicate_count)
        parts.append((node_weights, pairs + node_offset, distributions, pair_weights, counts))
        node_offset += len(match)
    arrays = [*map(np.concatenate, zip(*parts, strict=True)), np.array([graphs[0].dataset_index])]
    return GraphTargets(*map(torch.from_numpy, arrays))


def sample_pairs(
    graph: SceneGraph, matches: NDArray[np.intp], max_pairs: int, predicate_count: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Sample at most `max_pairs` ordered node pairs of `graph` with `rng`.

    `matches` [n] holds the index of each node's annotated box, or -1. A pair with several relations divides its
    probability among them, so a duplicate relation counts once per annotation.

    Returns:
        The pairs, int64 [k, 2], and their predicate distributions, fp32 [k, predicate_count].
    """
    rows, table = _build_relation_table(graph, predicate_count)
    rows = rows[matches[:, None], matches]
    np.fill_diagonal(rows, -1)
    positives, negatives = np.flatnonzero(rows > 0), np.flatnonzero(rows == 0)
    positives = rng.permutation(positives)[: max((max_pairs + 1) // 2, max_pairs - len(negatives))]
    negative_count = min(max_pairs - len(positives), _NEGATIVES_PER_POSITIVE * max(len(positives), 1), len(negatives))
    sampled = np.concatenate([positives, rng.choice(negatives, negative_count, replace=False)])
    targets = table[rows.flat[sampled]]
    return np.stack(np.unravel_index(sampled, rows.shape), 1), targets / targets.sum(1, keepdims=True)


def count_image_triplets(graph: SceneGraph, labels: NDArray[np.int64], predicate_count: int) -> NDArray[np.float32]:
    """Return the contribution of `graph` to the statistics of each pair of `labels` [k, 2] and of its reverse.

    The result is fp32 [k, 2, predicate_count]. Training subtracts it from the prior, which would otherwise leak the
    target.
    """
    rows, table = _build_relation_table(graph, predicate_count)
    subjects, objects = np.nonzero(rows)
    has_label = labels[:, :, None] == graph.labels  # [k, 2, boxes]
    pair_matches = (has_label[:, :, subjects] & has_label[:, ::-1][:, :, objects]).astype(np.float32)
    counts: NDArray[np.float32] = pair_matches @ table[rows[subjects, objects]]
    box_counts = has_label.sum(2)
    counts[:, :, 0] = (box_counts[:, :1] * (box_counts[:, 1:] - (labels[:, :1] == labels[:, 1:]))) - pair_matches.sum(2)
    return counts


def _build_relation_table(graph: SceneGraph, predicate_count: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return each box pair's row index [n + 1, n + 1] into a table of predicate counts, and that table.

    Row 0 is the background. The extra box, at index -1, represents unmatched nodes.
    """
    subjects, predicate, objects = graph.relations[graph.relations[:, 0] != graph.relations[:, 2]].T
    rows = np.zeros((len(graph.labels) + 1,) * 2, np.int64)
    rows[subjects, objects] = np.arange(1, len(subjects) + 1)
    table = np.zeros((len(subjects) + 1, predicate_count), np.float32)
    table[0, 0] = 1
    np.add.at(table, (rows[subjects, objects], predicate), 1)
    return rows, table
