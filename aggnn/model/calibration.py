"""Platt scaling, which maps a triplet's raw score to the probability that it would be annotated."""

from typing import NamedTuple

from torch import Tensor


class Calibration(NamedTuple):
    """The calibration of one task. The default changes no score and filters nothing."""

    slope: float = 1.0  # positive, so that scores keep their order
    shift: float = 0.0
    threshold: float = 0.0  # the minimum calibrated score in `predict`


def calibrate_scores(scores: Tensor, slope: Tensor | float, shift: Tensor | float) -> Tensor:
    """Compute `sigmoid(slope * logit(scores) + shift)`."""
    logits = scores.clamp(min=1e-30).log() - (1 - scores).clamp(min=1e-7).log()
    return 1 / (1 + (-slope * logits - shift).exp())  # ONNX Runtime's sigmoid is imprecise near 0
