"""Rules between relations that are learned from the training annotations, and so hold for any vocabulary."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from aggnn.data.relation_counts import RelationCounts
from aggnn.model.priors import Priors

# All constants were chosen on the validation splits of VRD and of the Flickr relations.
_MIN_EVIDENCE = 3  # annotated pairs
_MIN_IMPLICATION_RATE = 0.04  # of the specific predicate's pairs, which also have the generic one
_MIN_CONCENTRATION_RATIO = 2.0
_MAX_TAIL_WEIGHT = 8.0
_ACTION_BOOST_FACTOR, _MIN_ACTION_CONCENTRATION, _MAX_ACTION_FREQUENCY = 15, 0.03, 0.1
_MIN_INVERSE_RATE = 0.15
_MAX_SHARED_RATE, _SHARED_PSEUDO_COUNT = 0.05, 2


class ClutterRules(NamedTuple):
    """The tables with which `GraphFilter` removes redundant relations, for C classes and P predicates.

    Attributes:
        independent: bool [P, P]. The predicates that state different facts in the two directions of a pair.
        single_subject: bool [P]. The predicates whose object has one subject, as an item has one wearer.
        single_partner: bool [C, C]. A box of the first class is related to at most one box of the second.
    """

    independent: NDArray[np.bool_]
    single_subject: NDArray[np.bool_]
    single_partner: NDArray[np.bool_]


class RelationRules(nn.Module):
    """Holds `RelationCounts`, and the rules that follow from them. `tail_boost` is `graph.tail_boost`."""

    implies: Tensor  # [P - 1, P - 1]: 1 where the first predicate is a more specific form of the second
    tail_weights: Tensor  # [P - 1]

    def __init__(self, class_count: int, predicate_count: int, tail_boost: float) -> None:
        super().__init__()
        self.tail_boost, square, row = tail_boost, (predicate_count, predicate_count), (2, predicate_count)
        for name, shape in RelationCounts(square, square, row, (2, class_count, class_count), row)._asdict().items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("implies", torch.zeros(predicate_count - 1, predicate_count - 1))
        self.register_buffer("tail_weights", torch.ones(predicate_count - 1))

    @property
    def counts(self) -> RelationCounts[Tensor]:
        """The stored counts."""
        return RelationCounts(*map(self.get_buffer, RelationCounts._fields))

    def add_counts(self, counts: RelationCounts[Tensor], priors: Priors) -> None:
        """Add `counts`, whose vocabulary is a prefix of this one, and derive the rules anew with `priors`."""
        for total, added in zip(self.counts, counts, strict=True):
            total[tuple(map(slice, added.shape))] += added
        same_pair, (occurrences, totals) = self.counts.same_pair[1:, 1:], self.counts.rates[:, 1:]
        concentration, is_one_sided = priors.compute_concentration()[1:], self._find_one_sided()[1:]
        # Annotators sometimes write both `ride` and `on`. The specific one is that with the fewer class pairs.
        is_frequent = same_pair >= (_MIN_IMPLICATION_RATE * same_pair.diagonal()[:, None]).clamp(min=_MIN_EVIDENCE)
        is_narrower = concentration[:, None] > _MIN_CONCENTRATION_RATIO * concentration
        self.implies.copy_(is_frequent & is_narrower & is_one_sided[:, None])
        # An action seldom has an opposite, joins few class pairs, and is not one of the most frequent predicates.
        is_action = is_one_sided & (concentration > _MIN_ACTION_CONCENTRATION)
        is_action &= occurrences < _MAX_ACTION_FREQUENCY * totals
        boosts = self.tail_boost * torch.where(is_action, _ACTION_BOOST_FACTOR, 1)
        # Weights of this form maximize the expected sum of recall and a multiple of mean recall.
        weights = (1 + boosts * totals / occurrences.clamp(min=1)).clamp(max=_MAX_TAIL_WEIGHT)
        self.tail_weights.copy_(weights.where(occurrences > 0, 1))

    def _find_one_sided(self) -> Tensor:
        """Return the mask [P] of the predicates whose pairs are seldom annotated in the opposite direction too."""
        return self.counts.opposite_pair.sum(1) < _MIN_INVERSE_RATE * self.counts.same_pair.diagonal()

    def adjust_logits(self, logits: Tensor) -> Tensor:
        """Favor specific predicates over their generic forms, and rare ones over frequent ones, in `logits` [K, P]."""
        if not self.tail_boost:
            return logits
        with torch.autocast(logits.device.type, enabled=False):
            probabilities = logits.float().softmax(1)
            foreground = probabilities[:, 1:].clamp(min=1e-15)
            # Each generic predicate's probability is divided among itself and its specific forms, in proportion.
            retained = foreground / (foreground + foreground @ self.implies)
            adjusted = foreground * (retained + retained @ self.implies.T) * self.tail_weights
            return torch.cat([probabilities[:, :1].clamp(min=1e-15), adjusted], 1).log()

    def build_clutter_rules(self) -> ClutterRules:
        """Derive the `ClutterRules`. Opposite predicates that were never seen together are one fact."""
        _, opposite, subjects, partners, _ = (x.cpu() for x in self.counts)
        is_inverse = opposite >= _MIN_INVERSE_RATE * torch.minimum(opposite.sum(0), opposite.sum(1, keepdim=True))
        # A predicate that often has an opposite, as spatial ones do, has too many inverse synonyms to list them all.
        is_one_sided = self._find_one_sided().cpu()
        independent = (opposite >= _MIN_EVIDENCE) & ~is_inverse & is_one_sided & is_one_sided[:, None]
        # A rare class pair takes the rate of its first class, and that starts from a rate that allows several.
        class_rates = _estimate_rate(partners.sum(2, keepdim=True), 0.5)
        rates = _estimate_rate(subjects, 0.5), _estimate_rate(partners, class_rates)
        return ClutterRules(independent.numpy(), *((rate < _MAX_SHARED_RATE).numpy() for rate in rates))


def _estimate_rate(counts: Tensor, prior: Tensor | float) -> Tensor:
    """Return `counts[1] / counts[0]`, smoothed toward `prior`."""
    return (counts[1] + _SHARED_PSEUDO_COUNT * prior) / (counts[0] + _SHARED_PSEUDO_COUNT)
