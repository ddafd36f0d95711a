"""Priors from the labels alone: whether a pair is related (p^s of Eq. 10), and by which predicate."""

import torch
from torch import Tensor, nn

from aggnn.data.statistics import LabelStatistics

# Pseudo-counts of the coarser estimate, in pairs. Chosen by cross-validation on VRD's training images.
_PAIR_SMOOTHING = 50.0
_CLASS_SMOOTHING = 300.0
_RELATED_SMOOTHING = 5.0

PROFILE_COUNT = 4  # the distributions that `Priors.compute_profiles` returns for a pair


class Priors(nn.Module):
    """Smoothed predicate distributions from `statistics`, for C classes and P predicates including the background.

    Attributes:
        pairs, related, triplets, triplet_counts: as in `LabelStatistics`.
        rarity: [P - 1], log(largest predicate count / count), or 0 for an unseen predicate.
        overall: [P], the distribution of the predicates.
        by_subject, by_object: [C, P], that distribution given the subject's or the object's label.
    """

    def __init__(self, statistics: LabelStatistics, predicate_count: int) -> None:
        super().__init__()
        self.pairs, self.related = pairs, related = nn.Buffer(statistics.pairs), nn.Buffer(statistics.related)
        # A sentinel follows the last triplet, so that a binary search always returns a valid index.
        self.triplets = nn.Buffer(torch.cat([statistics.triplets, torch.tensor([torch.iinfo(torch.int64).max])]))
        self.triplet_counts = nn.Buffer(nn.functional.pad(statistics.triplet_counts, (0, 1)))

        label_pairs, predicates = statistics.triplets // predicate_count, statistics.triplets % predicate_count
        marginals = []
        for labels, other_dim in ((label_pairs // len(pairs), 1), (label_pairs % len(pairs), 0)):
            counts = torch.zeros(len(pairs), predicate_count)
            counts.index_put_((labels, predicates), statistics.triplet_counts, accumulate=True)
            counts[:, 0] = (pairs - related).sum(other_dim)
            marginals.append(counts)
        totals = marginals[0].sum(0)
        self.rarity = nn.Buffer(torch.where(totals[1:] > 0, (totals[1:].max() / totals[1:]).log(), 0))
        self.overall = nn.Buffer(_normalize_counts(totals + 0.1))
        self.by_subject = nn.Buffer(_normalize_counts(marginals[0] + _CLASS_SMOOTHING * self.overall))
        self.by_object = nn.Buffer(_normalize_counts(marginals[1] + _CLASS_SMOOTHING * self.overall))

    def compute_frequency(self, subjects: Tensor, objects: Tensor, own_counts: Tensor | None = None) -> Tensor:
        """Compute P(predicate | labels) [..., P] for the labels `subjects` [...] and `objects` [...].

        A rare label pair backs off to the marginals of its subject and its object. `own_counts` [..., P] are
        subtracted from the pair's counts.
        """
        class_count, predicate_count = self.by_subject.shape
        first_keys = ((subjects * class_count + objects) * predicate_count).contiguous()
        keys = first_keys[..., None] + torch.arange(predicate_count, device=subjects.device)
        indices = _search_sorted(self.triplets, keys)
        counts = self.triplet_counts[indices] * (self.triplets[indices] == keys)
        counts[..., 0] = self.pairs[subjects, objects] - self.related[subjects, objects]
        if own_counts is not None:
            counts = (counts - own_counts).clamp(min=0)
        backoff = _normalize_counts(self.by_subject[subjects] / self.overall * self.by_object[objects])
        return _normalize_counts(counts + _PAIR_SMOOTHING * backoff)

    def compute_log_frequency(self, subjects: Tensor, objects: Tensor) -> Tensor:
        """Compute the logarithm of `compute_frequency(subjects, objects)`."""
        return self.compute_frequency(subjects, objects).log()

    def compute_profiles(self, labels: Tensor, frequencies: Tensor) -> Tensor:
        """Encode the predicate distributions of each pair's subject, its object, the pair, and the reversed pair.

        Classes with similar relations have similar profiles, so what is learned for one transfers to the others.

        Args:
            labels: int64 [K, 2].
            frequencies: [K, 2, P], `compute_frequency` of the pair and of its reverse.

        Returns:
            [K, PROFILE_COUNT * (P - 1)], of order 1, and zero where a distribution equals the overall one.
        """
        marginals = torch.stack([self.by_subject[labels[:, 0]], self.by_object[labels[:, 1]]], 1)
        distributions = _normalize_counts(torch.cat([marginals, frequencies], 1)[..., 1:])
        return 4 * (distributions.sqrt() - _normalize_counts(self.overall[1:]).sqrt()).flatten(1)

    def compute_related_fraction(self, subjects: Tensor, objects: Tensor) -> Tensor:
        """Compute the smoothed fraction of related pairs among those labeled `subjects` and `objects` (broadcast)."""
        related = self.related[subjects, objects] + _RELATED_SMOOTHING * (1 - self.overall[0])
        return related / (self.pairs[subjects, objects] + _RELATED_SMOOTHING)

    def compute_concentration(self) -> Tensor:
        """Compute for each of the P predicates the probability that two of its relations have the same class pair."""
        predicates, counts = self.triplets[:-1] % len(self.overall), self.triplet_counts[:-1]
        totals, matches = (torch.zeros_like(self.overall).index_add(0, predicates, x) for x in (counts, counts**2))
        return (matches - totals).clamp(min=0) / (totals * (totals - 1)).clamp(min=1)

    def compute_predicate_probabilities(self, logits: Tensor, balance: float, preserve_max: bool = False) -> Tensor:
        """Compute the softmax of `logits` [K, P] without its background column: fp32 [K, P - 1].

        `balance` moves each pair's probability from frequent predicates to rare ones (logit adjustment) and preserves
        its sum. Predicates that training never saw are not boosted. With `preserve_max`, each pair keeps its maximum
        instead of its sum, so a threshold that was fitted without `balance` selects the same pairs.
        """
        probabilities = logits.float().softmax(1)[:, 1:]
        if not balance:
            return probabilities
        adjusted = logits[:, 1:] + balance * self.rarity
        if preserve_max:
            return probabilities.amax(1, keepdim=True) * (adjusted - adjusted.amax(1, keepdim=True)).exp()
        return probabilities.sum(1, keepdim=True) * adjusted.softmax(1)


def _search_sorted(sequence: Tensor, keys: Tensor) -> Tensor:
    """Compute `torch.searchsorted(sequence, keys)`. ONNX lacks it, so export unrolls the binary search."""
    if not torch.compiler.is_exporting():
        return torch.searchsorted(sequence, keys)
    indices = torch.zeros_like(keys)
    for bit in reversed(range(len(sequence).bit_length())):
        indices = indices + 2**bit * (sequence[(indices + 2**bit - 1).clamp(max=len(sequence) - 1)] < keys)
    return indices


def _normalize_counts(counts: Tensor) -> Tensor:
    return counts / counts.sum(-1, keepdim=True)
