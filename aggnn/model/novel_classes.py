"""Classes outside the training vocabulary, interpolated from the known classes with the nearest text queries."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from aggnn.data.statistics import LabelStatistics

_NEIGHBOR_COUNT = 3
_MAX_INHERITED_RELATIONS = 100  # in fine-tuning, so that a novel class's own annotations can outweigh them
_TEMPERATURE = 0.03  # of the softmax over cosine similarities, which lie close together


class NovelClasses(NamedTuple):
    """E novel classes, which follow the C known ones in the vocabulary."""

    queries: Tensor  # [E, text width]
    neighbors: Tensor  # [E, K]: known labels, the nearest first
    weights: Tensor  # [E, K]; each row sums to 1

    @classmethod
    def from_queries(cls, queries: Tensor, known_queries: Tensor) -> "NovelClasses":
        """Find the nearest neighbors of `queries` [E, width] in `known_queries` [C - 1, width], labels 1 and up."""
        with torch.autocast(known_queries.device.type, enabled=False):
            similarities, indices = (queries @ known_queries.T).topk(min(_NEIGHBOR_COUNT, len(known_queries)))
        return cls(queries, indices + 1, (similarities / _TEMPERATURE).softmax(1))

    def interpolate_values(self, values: Tensor, first_label: int) -> Tensor:
        """Compute the novel classes' values [..., E] from `values` of the known labels, `first_label` and up."""
        return (values[..., self.neighbors - first_label] * self.weights).sum(-1)

    def extend_statistics(self, statistics: LabelStatistics, predicate_count: int) -> LabelStatistics:
        """Append the novel classes to `statistics`. Each inherits a small fraction of its neighbors' counts."""
        known_count, class_count = len(statistics.pairs), len(statistics.pairs) + len(self.queries)
        relation_counts = statistics.related.sum(0) + statistics.related.sum(1)
        scales = _MAX_INHERITED_RELATIONS / relation_counts.clamp(min=_MAX_INHERITED_RELATIONS)
        fractions = torch.zeros(len(self.queries), known_count)
        fractions.scatter_(1, self.neighbors, self.weights * scales[self.neighbors])
        pairs, related = (
            torch.cat([torch.cat([x, x @ fractions.T], 1), pad(fractions @ x, (0, len(fractions)))])
            for x in (statistics.pairs, statistics.related)
        )

        label_pairs, predicates = statistics.triplets // predicate_count, statistics.triplets % predicate_count
        subjects, objects = label_pairs // known_count, label_pairs % known_count
        keys, counts = [(subjects * class_count + objects) * predicate_count + predicates], [statistics.triplet_counts]
        for labels, stride in (subjects, class_count * predicate_count), (objects, predicate_count):
            novel, rows = (fractions > 0)[:, labels].nonzero().T
            keys.append(keys[0][rows] + (known_count + novel - labels[rows]) * stride)
            counts.append(counts[0][rows] * fractions[novel, labels[rows]])
        triplets, order = torch.cat(keys).sort()
        cooccurrence = pad(statistics.cooccurrence, (0, len(fractions)) * 2)
        return LabelStatistics(cooccurrence, pairs, related, triplets, torch.cat(counts)[order])

    def resolve_labels(self, labels: Tensor, known_count: int) -> tuple[Tensor, Tensor]:
        """Return the neighbors [N, K] of `labels` [N] and their weights. A label below `known_count` is its own."""
        is_novel, rows = labels[:, None] >= known_count, (labels - known_count).clamp(min=0)
        weights = self.weights[rows].where(is_novel, 1 / self.weights.shape[1])
        return self.neighbors[rows].where(is_novel, labels[:, None]), weights
