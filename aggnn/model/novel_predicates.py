"""Predicates outside the training vocabulary, interpolated from the known predicates with the most similar names."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aggnn.model.text_encoder import embed_names
from aggnn.structures.scene_graph import Vocabulary

# Chosen on the validation split of the Flickr relations, with predicates that were held out of training.
_TEMPERATURE = 0.1  # of the softmax over the cosine similarities of predicate names
_OBJECT_WEIGHT = 3.0  # of the similarity between the predicate's name and the object's
_REQUESTED_GAIN = 3.0
_MIXTURE_GAIN = 6.0  # a mixture is far below its best component. With this, a held-out predicate wins half of its pairs


class NovelPredicates(NamedTuple):
    """E novel predicates, which follow the P - 1 known ones without the background, for a model with C classes."""

    predicate_weights: Tensor  # [P - 1, E]; each column sums to 1
    predicate_gains: Tensor  # [C, P - 1 + E]: a factor on each probability, by the object's label

    @classmethod
    def from_names(cls, vocabulary: Vocabulary, known_count: int, requested: Sequence[int]) -> "NovelPredicates":
        """Embed the predicates of `vocabulary` from index `known_count` on, and favor those in `requested`."""
        weights, gains = (
            torch.zeros(known_count - 1, 0),
            torch.ones(len(vocabulary.classes), len(vocabulary.predicates)),
        )
        if novel_names := vocabulary.predicates[known_count:]:
            known, novel, classes = map(
                embed_names, (vocabulary.predicates[1:known_count], novel_names, vocabulary.classes)
            )
            weights, affinities = (known @ novel.T / _TEMPERATURE).softmax(0), classes @ novel.T
            gains[:, known_count:] = _MIXTURE_GAIN * (_OBJECT_WEIGHT * (affinities - affinities.mean(0))).exp()
        gains[:, list(requested)] *= _REQUESTED_GAIN
        return cls(weights, gains[:, 1:])

    def extend_probabilities(self, probabilities: Tensor, labels: Tensor) -> Tensor:
        """Append the novel predicates to `probabilities` [m, P - 1] of pairs with `labels` [m, 2], and apply gains."""
        with torch.autocast(probabilities.device.type, enabled=False):
            extended = torch.cat([probabilities, probabilities @ self.predicate_weights], 1)
        # The gain applies to the odds, so that the result stays below 1.
        scaled = extended * self.predicate_gains[labels[:, 1]]
        return scaled / (scaled + (1 - extended))
