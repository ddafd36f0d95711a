"""Eq. 12 as a private operator: each pair's convolution, pooling and ReLU, and the first fully connected layer.

The [P, F] features are never materialized in full: forward and backward both compute them chunk by chunk.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from aggnn.errors import InputError
from aggnn.ops import registration
from aggnn.ops.backends.base import Backend, get_accumulator_dtype, round_up
from aggnn.ops.registration import LIBRARY, META_BACKEND, OperatorCaller, run_on_backend, run_on_device


def apply_pair_head(columns: Tensor, taps: Tensor, pairs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return `linear(features, weight, bias)` [P, D] for `pairs` [P, 2], `weight` [D, F] and `bias` [D].

    `Backend.convolve_pairs` defines `columns`, `taps` and the features.
    """
    return _call_forward(columns, taps, pairs, weight, bias)[0]


def _allocate_output(pairs: Tensor, weight: Tensor) -> Tensor:
    """Allocate [P, D] with 16-byte aligned rows, which cuBLAS's fastest kernels need. 500 halves are not aligned."""
    width = weight.shape[0]
    return weight.new_empty(pairs.shape[0], round_up(width, 16 // weight.element_size()))[:, :width]


def _compute_features(backend: Backend, columns: Tensor, taps: Tensor, pairs: Tensor, weight: Tensor) -> Tensor:
    features = weight.new_empty(pairs.shape[0], weight.shape[1])
    backend.convolve_pairs(columns, taps, pairs, features)
    return features


def _run_forward(backend: Backend, *values: Tensor) -> list[Tensor]:
    columns, taps, pairs, weight, bias = values
    out = _allocate_output(pairs, weight)
    for rows in backend.split_pairs(pairs, weight.shape[1]):
        backend.compute_matmul(_compute_features(backend, columns, taps, pairs[rows], weight), weight.T, out[rows])
    return [out + bias]


def _run_backward(backend: Backend, *values: Any) -> list[Tensor]:
    """Return the gradients of columns, taps, weight and bias."""
    columns, taps, pairs, weight, _, _, d_outputs = values
    d_columns, d_taps, d_weight = (
        torch.zeros_like(x, dtype=get_accumulator_dtype(x.dtype)) for x in (columns, taps, weight)
    )
    d_out = _allocate_output(pairs, weight)
    d_out = d_out.zero_() if d_outputs[0] is None else d_out.copy_(d_outputs[0])
    for rows in backend.split_pairs(pairs, weight.shape[1]):
        features = _compute_features(backend, columns, taps, pairs[rows], weight)
        backend.compute_matmul(d_out[rows].T, features, d_weight, add=True)
        backend.compute_matmul(d_out[rows], weight, features)
        backend.convolve_pairs_backward(columns, taps, pairs[rows], features, d_columns, d_taps)
        del features  # so that the next chunk reuses the memory
    return [x.to(weight.dtype) for x in (d_columns, d_taps, d_weight, d_out.sum(0))]


def _count_flops(columns: Tensor, taps: Tensor, pairs: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * pairs.shape[0] * weight.numel()


def _run_kernel(columns: Tensor, taps: Tensor, pairs: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    node_count = len(columns)
    if pairs.numel() and (not node_count or (pairs.is_cpu and (pairs.min() < 0 or pairs.max() >= node_count))):
        raise InputError(f"pairs must index the {node_count} nodes, got indices from {pairs.min()} to {pairs.max()}")
    return run_on_device(_run_forward, columns, taps, pairs, weight, bias)


def _compute_gradients(ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    d_columns, d_taps, d_weight, d_bias = _call_backward(*registration.load_context(ctx), d_outputs)
    return d_columns, d_taps, None, d_weight, d_bias


_PARAMETERS = "Tensor columns, Tensor taps, Tensor pairs, Tensor weight, Tensor bias"
_setup_context = partial(registration.save_context, differentiable_count=1)
LIBRARY.define(f"_pair_head({_PARAMETERS}) -> Tensor[]")
LIBRARY.impl("_pair_head", _run_kernel, "CompositeExplicitAutograd")
registration.register_fake("aggnn::_pair_head", partial(run_on_backend, _run_forward, META_BACKEND))
torch.library.register_autograd("aggnn::_pair_head", _compute_gradients, setup_context=_setup_context)
_call_forward = OperatorCaller("_pair_head", _run_kernel, _count_flops, _compute_gradients, _setup_context)

_backward_kernel = partial(run_on_device, _run_backward)
LIBRARY.define(f"_pair_head_backward({_PARAMETERS}, Tensor[] saved, Tensor?[] d_outputs) -> Tensor[]")
LIBRARY.impl("_pair_head_backward", _backward_kernel, "CompositeExplicitAutograd")
registration.register_fake("aggnn::_pair_head_backward", partial(run_on_backend, _run_backward, META_BACKEND))
torch.library.register_autograd("aggnn::_pair_head_backward", registration.reject_second_derivative)
_call_backward = OperatorCaller("_pair_head_backward", _backward_kernel, lambda *values: 2 * _count_flops(*values))
