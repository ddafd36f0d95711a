"""The per-pair half of Eq. 12. The host does not validate `pairs`: an out-of-range node index gives NaN."""

import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import KernelLauncher, ceil_div
from aggnn.kernels.ragged import jit_ragged
from aggnn.ops.backends.ragged import group_pairs_by_node


@triton.jit
def _get_pair_pointers(
    parts: tl.tensor, pairs: tl.tensor, pair: tl.tensor, pair_count: tl.tensor, node_count: tl.tensor, F: tl.constexpr
) -> tuple:
    """Return pointers to the subject's and the object's parts on side 0, and whether both indices are in range."""
    subject, object_ = (
        tl.load(pairs + 2 * pair, pair < pair_count, -1),
        tl.load(pairs + 2 * pair + 1, pair < pair_count, -1),
    )
    is_valid = (subject >= 0) & (subject < node_count) & (object_ >= 0) & (object_ < node_count)
    return (
        parts + tl.where(is_valid, subject, 0) * (4 * F),
        parts + tl.where(is_valid, object_, 0) * (4 * F) + F,
        is_valid,
    )


@triton.jit
def _load_window(subject: tl.tensor, object_: tl.tensor, mask: tl.tensor, F: tl.constexpr) -> tuple:
    """Return the convolution's outputs on the left and right sides of the pooling windows."""
    left = tl.load(subject, mask, 0.0).to(tl.float32) + tl.load(object_, mask, 0.0).to(tl.float32)
    right = tl.load(subject + 2 * F, mask, 0.0).to(tl.float32) + tl.load(object_ + 2 * F, mask, 0.0).to(tl.float32)
    return left, right


@triton.jit
def _compute_features(subject: tl.tensor, object_: tl.tensor, feature: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Return the pooled and rectified features [pairs, features]."""
    left, right = _load_window(
        subject[:, None] + feature[None, :], object_[:, None] + feature[None, :], (feature < F)[None, :], F
    )
    return tl.maximum(tl.maximum(left, right, tl.PropagateNan.ALL), 0.0, tl.PropagateNan.ALL)


@jit_ragged
def pair_features_fwd_kernel(
    parts: tl.tensor,
    pairs: tl.tensor,
    features: tl.tensor,
    pair_count: int,
    node_count: int,
    F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_F: tl.constexpr,
) -> None:
    """Compute features [pairs, F] by max pooling and ReLU. Grid: pair tiles, feature tiles."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
    feature = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    subject, object_, is_valid = _get_pair_pointers(parts, pairs, pair, pair_count, node_count, F)
    values = tl.where(is_valid[:, None], _compute_features(subject, object_, feature, F), float("nan"))
    tl.store(
        features + pair[:, None] * F + feature[None, :], values, (pair < pair_count)[:, None] & (feature < F)[None, :]
    )


@jit_ragged
def pair_features_bwd_kernel(
    parts: tl.tensor,
    pairs: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    d_features: tl.tensor,
    d_parts: tl.tensor,
    pair_count: int,
    node_count: int,
    F: tl.constexpr,
    BLOCK_F: tl.constexpr,
) -> None:
    """Accumulate `d_parts`. Grid: nodes, feature tiles, 2 roles.

    Each node sums over its own pairs, order[role, bounds[role, node]:bounds[role, node + 1]], so no atomics are needed.
    """
    node, role = tl.program_id(0).to(tl.int64), tl.program_id(2)
    feature = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    bounds += role * (node_count + 1) + node
    position, end = tl.load(bounds), tl.load(bounds + 1)
    if position < end:
        in_bounds = feature < F
        out = d_parts + node * (4 * F) + role * F + feature
        d_left, d_right = tl.load(out, in_bounds, 0.0), tl.load(out + 2 * F, in_bounds, 0.0)
        while position < end:
            pair = tl.load(order + role * pair_count + position)
            subject, object_, _ = _get_pair_pointers(parts, pairs, pair, pair_count, node_count, F)
            left, right = _load_window(subject + feature, object_ + feature, in_bounds, F)
            d_feature = tl.load(d_features + pair * F + feature, in_bounds, 0.0).to(tl.float32)
            d_left += tl.where((left >= right) & (left > 0), d_feature, 0.0)
            d_right += tl.where((right > left) & (right > 0), d_feature, 0.0)
            position += 1
        tl.store(out, d_left, in_bounds)
        tl.store(out + 2 * F, d_right, in_bounds)


def launch_pair_features(launcher: KernelLauncher, parts: Tensor, pairs: Tensor, features: Tensor) -> None:
    """Launch `pair_features_fwd_kernel`."""
    (pair_count, width), config = features.shape, launcher.get_config(pair_features_fwd_kernel, parts)
    grid = ceil_div(pair_count, config["BLOCK_P"]), ceil_div(width, config["BLOCK_F"])
    launcher.launch(pair_features_fwd_kernel, grid, parts, pairs, features, pair_count, len(parts), width, **config)


def launch_pair_features_backward(
    launcher: KernelLauncher, parts: Tensor, pairs: Tensor, d_features: Tensor, d_parts: Tensor
) -> None:
    """Launch `pair_features_bwd_kernel`."""
    (pair_count, width), node_count = d_features.shape, len(parts)
    config = launcher.get_config(pair_features_bwd_kernel, parts)
    tensors = parts, pairs, *group_pairs_by_node(pairs, node_count), d_features, d_parts
    grid = node_count, ceil_div(width, config["BLOCK_F"]), 2
    launcher.launch(pair_features_bwd_kernel, grid, *tensors, pair_count, node_count, width, **config)
