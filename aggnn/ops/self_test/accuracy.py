"""The accuracy rule: against float64, at most twice the error of plain PyTorch in the same dtype, plus one rounding."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


class ErrorMeasurement(NamedTuple):
    """The relative error of one output or gradient in the Euclidean norm, and its tolerance."""

    measured: float
    tolerance: float

    @property
    def is_within_tolerance(self) -> bool:
        return self.measured <= self.tolerance  # false for NaN


def compute_relative_error(x: Tensor, expected: Tensor) -> float:
    """Return |x - expected| / |expected| in the Euclidean norm, or |x| if `expected` is zero."""
    x, expected = x.detach().double(), expected.detach().double()
    return float((x - expected).norm()) / (float(expected.norm()) or 1)


def measure_error(actual: Tensor, baseline: Tensor, expected: Tensor, epsilon: float) -> ErrorMeasurement:
    """Return the error of `actual` against `expected`, with twice the error of `baseline` plus `epsilon` allowed."""
    tolerance = 2 * compute_relative_error(baseline, expected) + epsilon
    return ErrorMeasurement(compute_relative_error(actual, expected), tolerance)


def run_forward_backward(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs of `function`, followed by the gradients of `inputs`.

    The output gradients are seeded, and exactly representable in every dtype.
    """
    leaves = [x.detach().requires_grad_() for x in inputs]
    generator = torch.Generator().manual_seed(0)
    with torch.enable_grad():
        outputs = list(function(*leaves))
    differentiable = [y for y in outputs if y.requires_grad]
    d_outputs = [(torch.randint(-32, 33, y.shape, generator=generator) / 16).to(y) for y in differentiable]
    gradients = torch.autograd.grad(differentiable, leaves, d_outputs, materialize_grads=True)
    return [*(y.detach() for y in outputs), *gradients]


def measure_errors(actual: Function, baseline: Function, inputs: Sequence[Tensor]) -> list[ErrorMeasurement]:
    """Measure each output of `actual`, and then each gradient of `inputs`. `baseline` must also run in float64."""
    epsilon = torch.finfo(inputs[0].dtype).eps
    expected = run_forward_backward(baseline, [x.double() for x in inputs])
    results = zip(run_forward_backward(actual, inputs), run_forward_backward(baseline, inputs), expected, strict=True)
    return [measure_error(*tensors, epsilon) for tensors in results]
