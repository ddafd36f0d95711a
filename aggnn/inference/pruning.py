"""Pair pruning (Eq. 9-10): selection of the ordered pairs that the relation head scores."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from aggnn.model.priors import Priors

ATTENTION_WEIGHT, STATISTICS_WEIGHT = 0.4, 0.6
MIN_PAIR_COUNT = 100  # this many of an image's best pairs are kept regardless of the threshold
MAX_MISS_RATE = 0.01  # the fraction of ground-truth pairs that the fitted threshold may prune
_Z_SCORE_95 = 1.645  # one-sided


def compute_pair_mask(valid: Tensor) -> Tensor:
    """Mark the ordered pairs of two different valid slots: bool [B, S] -> bool [B, S, S]."""
    slots = torch.arange(valid.shape[1], device=valid.device)
    return valid[:, :, None] & valid[:, None] & (slots[:, None] != slots)


def compute_relatedness(attention: Tensor, labels: Tensor, node_counts: Tensor, mask: Tensor, priors: Priors) -> Tensor:
    """Compute the relatedness of each ordered pair (Eq. 9-10).

    A node's attention sums to 1, so its weights shrink as the node count grows. Eq. 9 therefore divides them by the
    uniform weight, and clamps the ratio to 1.

    Args:
        attention: [B, S, S], the attention weights.
        labels: int64 [B, S], labels that `priors` has statistics for.
        node_counts: [B], the number of nodes in each image.
        mask: bool [B, S, S], the valid pairs.
        priors: the label statistics of the training set.

    Returns:
        fp32 [B, S, S], with -1 outside `mask`.
    """
    attention_term = ((node_counts[:, None, None] - 1) * torch.maximum(attention, attention.mT).float()).clamp(max=1)
    statistics_term = priors.compute_related_fraction(labels[:, :, None], labels[:, None, :])
    return torch.where(mask, ATTENTION_WEIGHT * attention_term + STATISTICS_WEIGHT * statistics_term, -1)


def prune_pairs(scores: Tensor, threshold: Tensor | float) -> Tensor:
    """Return the keep mask, bool [B, S, S], for relatedness `scores` [B, S, S]. A `threshold` of 0 prunes no pair."""
    flat = scores.flatten(1)
    cutoff = flat.topk(min(MIN_PAIR_COUNT, flat.shape[1])).values[:, -1]
    return scores >= cutoff.clamp(max=threshold).clamp(min=0)[:, None, None]


def fit_threshold(ground_truth_scores: NDArray[np.float32]) -> float:
    """Return the highest threshold that keeps 99% of unseen ground-truth pairs, with 95% confidence.

    That takes at least 271 `ground_truth_scores`. With fewer, the result is 0, which disables pruning.
    """
    expected_misses = MAX_MISS_RATE * len(ground_truth_scores)
    allowed_misses = math.floor(expected_misses - _Z_SCORE_95 * math.sqrt(expected_misses))
    return float(np.sort(ground_truth_scores)[allowed_misses]) if expected_misses and allowed_misses >= 0 else 0.0
