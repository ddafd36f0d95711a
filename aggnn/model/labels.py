"""Object label selection, shared by the detector and the inference pipeline."""

from torch import Tensor


def select_foreground_labels(class_scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's best label other than the background, and its score: [N, classes] -> int64 [N], [N]."""
    scores, indices = class_scores[:, 1:].max(1)
    return indices + 1, scores
