"""The interface of a backend. Validation, autograd and chunking are implemented once, above its primitives.

A backend subclasses `ReferenceBackend`, overrides the primitives for which it has kernels, and inherits the rest. Its
module defines `DEVICES`, the device types that it targets, and `load_backend(device)`, which returns the backend or
raises `BackendUnavailableError`.

Sizes: N nodes in B images, each of n <= S nodes; C subnodes; H hidden units; R rows per node (C, or the rank r).

The contract of every primitive:

* The caller allocates every output uninitialized, and the primitive fills all of it. The backend allocates its own
  workspace.
* Tensors are contiguous, non-empty and on the current device. Their addresses need not be 16-byte aligned, and they may
  have more than 2^31 elements.
* Tensors share one dtype (fp32, fp16 or bf16) unless marked fp32. In float64, which only `ReferenceBackend` runs, those
  are float64 too. Sums accumulate in fp32 and in a fixed order: no floating-point atomics.
* No primitive synchronizes with the host. `offsets` (int32 [B + 1]) is therefore not validated: clamp its values.
* Primitives do not use autograd, and do not modify their inputs. `d_x` is the gradient of `x`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aggnn.errors import InputError

CLASS_PADDING = 32  # tables indexed by class are padded with zero rows to Cp, a multiple of this
COLUMN_PADDING = 16  # `read` and `write` are padded with zero columns to a multiple of this
ATTENTION_WIDTH = 64  # the width of the edge scorer's hidden layer
ALL_ROWS = slice(None)


class BackendUnavailableError(InputError):
    """A backend cannot run on a device. The message gives the reason and the fix."""


class CellState(NamedTuple):
    """The outputs of a cell, or their gradients. None means an output that is not needed, or a zero gradient."""

    h: Tensor | None  # [N, C, H], or [N, r, H] from a factored cell with a `write` basis
    c: Tensor | None  # [N, C, H]
    pooled: Tensor | None = None  # [N, H]: sum_c pool[c] * h[:, c] / C, over all C subnodes

    def slice_rows(self, rows: slice) -> "CellState":
        """Return views of the nodes `rows`."""
        return self if rows is ALL_ROWS else CellState(*(select_rows(part, rows) for part in self))


def select_rows[MaybeTensor: (Tensor, Tensor | None)](x: MaybeTensor, rows: slice) -> MaybeTensor:
    """Return `x[rows]`, or None if `x` is. `ALL_ROWS` creates no view, since small batches are bound by host time."""
    return x if x is None or rows is ALL_ROWS else x[rows]


def round_up(size: int, multiple: int) -> int:
    """Round `size` up to a multiple of `multiple`."""
    return (size + multiple - 1) // multiple * multiple


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which sums of `dtype` accumulate."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def allows_tf32(dtype: torch.dtype) -> bool:
    """Return whether torch's matmul precision setting lets a GPU multiply `dtype` in TF32."""
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


class Backend:
    """The base class. Its primitives compute nothing, which is correct for fake tensors and for empty batches."""

    name = "meta"
    detail = ""  # printed after the name by `aggnn info`

    def get_supported_dtypes(self, device: torch.device) -> list[torch.dtype]:
        """Return the dtypes that the backend supports on `device`, fp32 first."""
        has_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
        return [torch.float32, torch.float16, torch.bfloat16][: 2 + has_bf16]

    def is_preferred(self, dtype: torch.dtype) -> bool:
        """Return False for a `dtype` in which the next backend for this device is faster."""
        return True

    def split_rows(self, row_count: int, row_elements: int, device: torch.device) -> list[slice]:
        """Split `row_count` rows into chunks that bound a workspace of `row_elements` per row, by shapes only."""
        return [ALL_ROWS]

    def split_pairs(self, pairs: Tensor, feature_count: int) -> list[slice]:
        """Split `pairs` into chunks that bound the memory of their features, of which each has `feature_count`."""
        return [ALL_ROWS]

    def pad_batch(
        self, x: Tensor, padded_x: Tensor, offsets: Tensor | None, padded_offsets: Tensor | None, max_nodes: int
    ) -> None:
        """Copy `x` [N, H], of any dtype, into `padded_x` [M >= N, H], and zero the other rows.

        `padded_offsets` receives `offsets`, and if M > N one more image that holds the padding. It is invalid if and
        only
        if `offsets` is invalid for N and `max_nodes`.
        """

    # The large matmuls. Their tensors may be strided views.

    def compute_matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        """Compute `out = a @ b`, optionally batched. With `add`, add it unrounded to `out`, which may be fp32."""

    def compute_gates(self, messages: Tensor, h: Tensor, weight: Tensor, gates: Tensor) -> None:
        """Compute `gates` [N, C, 4H] = [messages, h] @ weight.T, without the bias and without concatenating."""
        hidden = h.shape[-1]
        flat = gates.view(-1, 4 * hidden)
        self.compute_matmul(messages.view(-1, 2 * hidden), weight[:, : 2 * hidden].T, flat)
        self.compute_matmul(h.view(-1, hidden), weight[:, 2 * hidden :].T, flat, add=True)

    # Attention. In `attention` and `d_logits`, both fp32 [2, N, S], entry [d, i, k] belongs to node i and the k-th
    # node of its image. With E the image's scores, d = 0 is the softmax of E[i, :] and d = 1 that of E[:, i].

    def compute_softmax(self, scores: Tensor, offsets: Tensor, attention: Tensor) -> None:
        """Compute `attention` from `scores` [N, S], which may have any of the three dtypes.

        A node's own entry and the entries past n are ignored, and are exactly 0 in `attention`, whatever the other
        scores
        are. So is a row of -inf.

        If `offsets` is invalid anywhere (it does not ascend from 0 to N, or some n > S), all of `attention` is NaN.
        `mix_nodes` therefore reads the validity of `offsets` from `attention[0, 0, 0]`.
        """

    def compute_softmax_backward(self, d_logits: Tensor, offsets: Tensor, d_scores: Tensor) -> None:
        """Sum the two directions: d E = d_logits[0] + d_logits[1].T in each image, and 0 past n.

        `d_scores` is [N, S], in any of the three dtypes. `mix_nodes_backward` applies the Jacobian of the softmax.
        """

    def compute_pair_attention(self, projection: Tensor, vector: Tensor, offsets: Tensor, attention: Tensor) -> None:
        """Apply `compute_softmax` to E[i, j] = vector . tanh(projection[i, :64] + projection[j, 64:]).

        `projection` is [N, 128], and `vector` is [64].
        """

    def compute_pair_attention_backward(
        self,
        projection: Tensor,
        vector: Tensor,
        d_logits: Tensor,
        offsets: Tensor,
        d_projection: Tensor,
        d_vector: Tensor,
    ) -> None:
        """Compute `d_projection` [N, 128], and `d_vector`, fp32 [N, 64], whose rows the caller sums."""

    def compute_pair_scorer_backward(
        self, inputs: tuple[Tensor, ...], weight: Tensor, gain: Tensor | None, d_query: Tensor
    ) -> None:
        """Run `compute_pair_attention_backward(*inputs)`, then `project_gradient` with `weight` [128, H]."""
        self.compute_pair_attention_backward(*inputs)
        self.project_gradient(inputs[4], weight, gain, d_query)

    def project_gradient(self, d_projection: Tensor, weight: Tensor, gain: Tensor | None, d_query: Tensor) -> None:
        """Compute `d_query` [N, H] = d_projection @ weight, for a hidden layer of any width.

        With `gain`, fp32 [1], the result is scaled by it and added to `d_query`.
        """

    def reduce_gradients(
        self, queries: Tensor, d_projections: Tensor, d_biases: Tensor, d_vectors: Tensor, out: list[Tensor]
    ) -> None:
        """Reduce the M rows of all steps. The inputs are [M, H], [M, 128], fp32 [M, 4H] and fp32 [M, 64].

        `out` receives the gradients of the gates' bias, and of the pairwise scorer's weight, bias and output vector.
        """

    # Eq. 4. Nodes are mixed before classes, so that everything after the node mix can run chunk by chunk.

    def mix_nodes(self, attention: Tensor, x: Tensor, offsets: Tensor, mixed: Tensor) -> None:
        """Compute `mixed` [N, R, K, H] from `x` [N, R, H]: mixed[i, :, d] = sum_k attention[d, i, k] * x[first node +
        k].

        K is 2 or 3; a third part is a copy of `x`. If `attention[0, 0, 0]` is NaN, so is all of mixed[:, :, :2].
        A NaN in one image's `x` does not propagate to other images.
        """

    def allocate_logit_gradient(self, attention: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
        """Allocate `d_logits` for `mix_nodes_backward`. A backend may add a leading axis that its consumers sum."""
        return torch.empty_like(attention)

    def mix_nodes_backward(
        self, attention: Tensor, x: Tensor, d_mixed: Tensor, offsets: Tensor, d_x: Tensor, d_logits: Tensor | None
    ) -> None:
        """Compute `d_x` [N, R, H], and `d_logits` unless it is None, from `d_mixed` [N, R, K, H].

        d_x = direct + sum_d attention[d].T @ d_mixed[:, :, d] in each image. `direct` is d_mixed[:, :, 2] if K = 3, and
        the
        initial value of `d_x` if K = 2. With G[d, i, k] = d_mixed[i, :, d] . x[first node + k],
        d_logits = attention * (G - sum_k attention * G), which is exactly 0 at a node's own entry and past n.
        """

    def pad_mixes(self, cooccurrence: Tensor, mixes: Tensor) -> None:
        """Fill `mixes` [2, Cp, Cp] with M.T and M, zero-padded. M is `cooccurrence` [C, C], in any of the 3 dtypes."""

    def mix_classes(self, mixes: Tensor, x: Tensor, out: Tensor, transposed: bool) -> None:
        """Compute out[i, :, d] = mixes[d] @ x[i, :, d], where `x` and `out` are [N, C, 2, H].

        With `transposed`, use mixes[1 - d], which computes the backward of this primitive.
        """

    # Eq. 3. The gates are i, f, g and o, each of width H. `pool` is fp32 [C], and is not None if `pooled` is not.

    def compute_lstm_cell(self, gates: Tensor, bias: Tensor, c: Tensor, pool: Tensor | None, out: CellState) -> None:
        """Compute `out` from `c` [N, C, H] and from `gates` [N, C, 4H], which are before `bias` [4H] and activation."""

    def compute_lstm_cell_backward(
        self,
        gates: Tensor,
        bias: Tensor,
        c: Tensor,
        pool: Tensor | None,
        d_out: CellState,
        d_gates: Tensor,
        d_c: Tensor,
        d_bias: Tensor,
    ) -> None:
        """Compute `d_gates`, `d_c`, and `d_bias`, fp32 [N, 4H], which is `d_gates` summed over each node's subnodes.

        The gradient of h is d_out.h + pool[c] * d_out.pooled / C. `d_gates` may alias `gates`, and `d_c` may alias
        `d_out.c`.
        """

    def compute_factored_cell(
        self,
        factors: Tensor,
        bias: Tensor,
        read: Tensor,
        write: Tensor | None,
        c: Tensor | None,
        pool: Tensor,
        out: CellState,
    ) -> None:
        """Apply `compute_lstm_cell` to gates[i] = read[:C, :K] @ factors[i], without materializing the gates.

        C is the length of `pool`. `factors` is [N, K, 4H], with K = 3 in the first step and 3r after it. `read` and
        `write`
        are [Cp, P], zero-padded to the same P >= K. `c` is None in the first step, where it is zero. With `write`,
        `out.h`
        is write[:C, :r].T @ h / C, of shape [N, r, H]; without it, `out.h` is h. The last step requests only
        `out.pooled`.
        r may be as large as C: delegate the ranks that a kernel does not support to `super()`.
        """

    def compute_factored_cell_backward(
        self,
        factors: Tensor,
        bias: Tensor,
        read: Tensor,
        write: Tensor | None,
        c: Tensor | None,
        pool: Tensor,
        d_out: CellState,
        d_factors: Tensor,
        d_c: Tensor | None,
        d_bias: Tensor,
    ) -> None:
        """Recompute the gates, and fill `d_factors` [N, K, 4H], `d_c` (None if `c` is) and `d_bias`, fp32 [N, 4H].

        Column 2 of `read` is all ones, so `d_bias` is d_factors[:, 2] before rounding. `d_c` may alias `d_out.c`.
        """

    # Eq. 12. `parts` is [N, 2, 2, F]: node, side of the pooling window, role (subject or object), feature.
    # `pairs` is int64 [P, 2]: subject and object.

    def compute_pair_features(self, parts: Tensor, pairs: Tensor, features: Tensor) -> None:
        """Compute `features` [P, F] = relu(max over sides of (parts[subject, side, 0] + parts[object, side, 1]))."""

    def compute_pair_features_backward(self, parts: Tensor, pairs: Tensor, d_features: Tensor, d_parts: Tensor) -> None:
        """Accumulate the gradient into `d_parts`, fp32 [N, 2, 2, F]. In a tie, side 0 receives it."""

    def convolve_pairs(self, columns: Tensor, taps: Tensor, pairs: Tensor, features: Tensor) -> None:
        """Apply `compute_pair_features` to parts[node, side, role] = taps[:, role] @ columns[node, side], flattened.

        `columns` is [N, 2, 3, windows], and `taps` is [kernels, 2, 3].
        """

    def convolve_pairs_backward(
        self, columns: Tensor, taps: Tensor, pairs: Tensor, d_features: Tensor, d_columns: Tensor, d_taps: Tensor
    ) -> None:
        """Accumulate the gradients into `d_columns` and `d_taps`, both fp32."""
