"""Every primitive in plain PyTorch, for any device. `Backend` specifies each one."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from aggnn.ops.backends import chunking
from aggnn.ops.backends.base import ALL_ROWS, ATTENTION_WIDTH, Backend, CellState, select_rows
from aggnn.ops.backends.chunking import split_into_blocks, split_into_chunks
from aggnn.ops.backends.ragged import NeighborIndex, NodeGroup, are_offsets_valid, group_as_padded_batch, group_by_image
from aggnn.ops.backends.reference_cell import LstmBlock, broadcast_matmul

DEVICES = ("cpu", "cuda")

_threshold_backward = torch.ops.aten.threshold_backward.grad_input


def _normalize_scores(scores: Tensor, neighbors: NeighborIndex, attention: Tensor) -> None:
    """Fill `attention` [2, N, S] with the masked softmax of `scores` [N, S] over each image's rows and columns."""
    stacked = torch.stack([scores, neighbors.transpose_blocks(scores)]).to(attention.dtype)
    logits = torch.where(neighbors.edge_mask, stacked, -torch.inf)
    weights = torch.where(logits == -torch.inf, 0, logits.softmax(-1))
    attention.copy_(torch.where(neighbors.is_valid, weights, torch.nan))


def _compute_pair_hidden(own: Tensor, other: Tensor, neighbors: NeighborIndex, rows: slice) -> Tensor:
    """Return the scorer's hidden layer [n, S, 64] between the nodes `rows` and their images' nodes; 0 for non-edges."""
    hidden = other[neighbors.indices[rows]].add_(own[rows, None]).tanh_()
    return hidden.masked_fill_(~neighbors.edge_mask[rows, :, None], 0)


def _stack_directions(pad: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Pad `x` [nodes, 2, ...] to [images, 2 * width, F], so that one matmul computes both directions."""
    return pad(x.flatten(1)).unflatten(2, (2, -1)).flatten(1, 2)


def _iterate_pair_sums(parts: Tensor, pairs: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yield for each block of p `pairs` its slice, its row indices [2 roles, 2p] in the flat `parts`, and their sums.

    The sums [p, 2, F] are the convolution's output on both sides of each pooling window. All blocks share one
    workspace.
    """
    table, blocks = parts.view(-1, parts.shape[-1]), split_into_blocks(pairs, 4 * parts.shape[-1])
    index = (4 * pairs.T[:, :, None] + torch.arange(4, device=pairs.device).view(2, 2).T[:, None]).contiguous()
    workspace = parts.new_empty(2, 2 * (blocks[-1].stop - blocks[-1].start), parts.shape[-1])
    for rows in blocks:
        row_indices = index[:, rows].flatten(1)
        subjects, objects = (
            torch.index_select(table, 0, i, out=x[: len(i)]) for i, x in zip(row_indices, workspace, strict=True)
        )
        yield rows, row_indices, subjects.add_(objects).unflatten(0, (-1, 2))


def _expand_taps_by_role(taps: Tensor, batch_size: int) -> Tensor:
    """Return `taps` [kernels, 2, 3] as a batch of `batch_size` matrices [2 * kernels, 3], the subject's rows first."""
    return taps.transpose(0, 1).flatten(0, 1).expand(batch_size, -1, -1)


def _convolve_nodes(columns: Tensor, taps: Tensor) -> Tensor:
    """Return the `parts` [N, 2, 2, F] that `Backend.convolve_pairs` defines."""
    node_count, width = columns.shape[0], taps.shape[0] * columns.shape[-1]
    return torch.bmm(_expand_taps_by_role(taps, 2 * node_count), columns.flatten(0, 1)).view(node_count, 2, 2, width)


class ReferenceBackend(Backend):
    """The backend in plain PyTorch. The fused backends inherit the primitives for which they have no kernel."""

    name = "reference"

    def split_rows(self, row_count: int, row_elements: int, device: torch.device) -> list[slice]:
        limit = chunking.CPU_CHUNK_ELEMENTS if device.type == "cpu" else chunking.DEVICE_CHUNK_ELEMENTS
        return [ALL_ROWS] if row_count * row_elements <= limit else split_into_chunks(row_count, row_elements, limit)

    def split_pairs(self, pairs: Tensor, feature_count: int) -> list[slice]:
        limit = chunking.CPU_CHUNK_ELEMENTS if pairs.is_cpu else chunking.DEVICE_PAIR_CHUNK_ELEMENTS
        return split_into_chunks(len(pairs), feature_count, limit)

    def compute_matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        if not add:
            (torch.mm if out.dim() == 2 else torch.bmm)(a, b, out=out)
        elif out.dtype == a.dtype:
            (out.addmm_ if out.dim() == 2 else out.baddbmm_)(a, b)
        elif out.is_cpu:  # torch supports `out_dtype` only on a GPU
            self.compute_matmul(a.to(out.dtype), b.to(out.dtype), out, add)
        else:
            out += (torch.mm if out.dim() == 2 else torch.bmm)(a, b, out_dtype=out.dtype)

    def pad_batch(
        self, x: Tensor, padded_x: Tensor, offsets: Tensor | None, padded_offsets: Tensor | None, max_nodes: int
    ) -> None:
        padded_x[: len(x)], padded_x[len(x) :] = x, 0
        if offsets is not None and padded_offsets is not None:
            is_valid = are_offsets_valid(offsets, len(x), max_nodes)
            padded_offsets.fill_(len(padded_x))[: len(offsets)] = offsets.where(is_valid, -1)

    def compute_softmax(self, scores: Tensor, offsets: Tensor, attention: Tensor) -> None:
        _normalize_scores(scores, NeighborIndex(offsets, *scores.shape), attention)

    def compute_softmax_backward(self, d_logits: Tensor, offsets: Tensor, d_scores: Tensor) -> None:
        torch.add(d_logits[0], NeighborIndex(offsets, *d_scores.shape).transpose_blocks(d_logits[1]), out=d_scores)

    def compute_pair_attention(self, projection: Tensor, vector: Tensor, offsets: Tensor, attention: Tensor) -> None:
        neighbors = NeighborIndex(offsets, *attention.shape[1:])
        subjects, objects = projection.to(attention.dtype).chunk(2, 1)
        scores = torch.empty_like(attention[0])
        for rows in split_into_blocks(scores, 8 * scores.shape[1] * ATTENTION_WIDTH):
            scores[rows] = _compute_pair_hidden(subjects, objects, neighbors, rows) @ vector.to(scores.dtype)
        _normalize_scores(scores, neighbors, attention)

    def compute_pair_attention_backward(
        self,
        projection: Tensor,
        vector: Tensor,
        d_logits: Tensor,
        offsets: Tensor,
        d_projection: Tensor,
        d_vector: Tensor,
    ) -> None:
        neighbors = NeighborIndex(offsets, *d_logits.shape[1:])
        halves = projection.to(d_logits.dtype).chunk(2, 1)
        # Each node gathers its gradient as a subject and then as an object: a scatter would need atomics.
        for role, d_half in enumerate(d_projection.chunk(2, 1)):
            d_scores = (d_logits[role] + neighbors.transpose_blocks(d_logits[1 - role]))[:, None]
            for rows in split_into_blocks(d_scores, 8 * d_scores.shape[2] * ATTENTION_WIDTH):
                hidden = _compute_pair_hidden(halves[role], halves[1 - role], neighbors, rows)
                if role == 0:
                    d_vector[rows] = (d_scores[rows] @ hidden)[:, 0]
                d_half[rows] = (d_scores[rows] @ hidden.square_().neg_().add_(1))[:, 0] * vector

    def project_gradient(self, d_projection: Tensor, weight: Tensor, gain: Tensor | None, d_query: Tensor) -> None:
        if gain is None:
            torch.mm(d_projection, weight, out=d_query)
        else:
            d_query.addcmul_(d_projection @ weight, gain)

    def reduce_gradients(
        self, queries: Tensor, d_projections: Tensor, d_biases: Tensor, d_vectors: Tensor, out: list[Tensor]
    ) -> None:
        torch.mm(d_projections.T, queries, out=out[1])
        for rows, total in (d_biases, out[0]), (d_projections, out[2]), (d_vectors, out[3]):
            total.copy_(rows.sum(0))

    def group_nodes(self, attention: Tensor, offsets: Tensor) -> list[NodeGroup]:
        """Return the groups of the node mix: each image on a CPU, and elsewhere one padded batch, to avoid
        synchronizing.
        """
        return group_by_image(offsets) if attention.is_cpu else [group_as_padded_batch(attention, offsets)]

    def mix_nodes(self, attention: Tensor, x: Tensor, offsets: Tensor, mixed: Tensor) -> None:
        weights = attention.transpose(0, 1).to(x.dtype)
        for rows, n, pad, unpad in self.group_nodes(attention, offsets):
            sums = _stack_directions(pad, weights[rows, :, :n]) @ pad(x[rows].flatten(1))
            mixed[rows, :, :2] = unpad(sums.unflatten(1, (-1, 2)).flatten(2)).view(-1, 2, *x.shape[1:]).transpose(1, 2)
        if mixed.shape[2] == 3:
            mixed[:, :, 2] = x

    def mix_nodes_backward(
        self, attention: Tensor, x: Tensor, d_mixed: Tensor, offsets: Tensor, d_x: Tensor, d_logits: Tensor | None
    ) -> None:
        if d_mixed.shape[2] == 3:
            d_x.copy_(d_mixed[:, :, 2])
        if d_logits is not None:
            d_logits.zero_()
        weights = attention.transpose(0, 1).to(x.dtype)
        for rows, n, pad, unpad in self.group_nodes(attention, offsets):
            d_sums = _stack_directions(pad, d_mixed[rows, :, :2].transpose(1, 2))
            d_x[rows].add_(unpad(_stack_directions(pad, weights[rows, :, :n]).mT @ d_sums).view(-1, *x.shape[1:]))
            if d_logits is not None:
                d_weights = (d_sums @ pad(x[rows].flatten(1)).mT).view(len(d_sums), n, 2 * n)
                d_logits[:, rows, :n] = unpad(d_weights).view(-1, 2, n).transpose(0, 1)
        if d_logits is not None:
            d_logits.sub_((attention * d_logits).sum(-1, keepdim=True)).mul_(attention).masked_fill_(attention == 0, 0)

    def pad_mixes(self, cooccurrence: Tensor, mixes: Tensor) -> None:
        class_count = len(cooccurrence)
        mixes.zero_()
        mixes[0, :class_count, :class_count] = cooccurrence.T
        mixes[1, :class_count, :class_count] = cooccurrence

    def mix_classes(self, mixes: Tensor, x: Tensor, out: Tensor, transposed: bool) -> None:
        class_count = x.shape[1]
        for direction in range(2):
            mix = mixes[direction ^ transposed, :class_count, :class_count]
            broadcast_matmul(mix, x[:, :, direction], out[:, :, direction])

    def compute_lstm_cell(self, gates: Tensor, bias: Tensor, c: Tensor, pool: Tensor | None, out: CellState) -> None:
        for rows, lstm in LstmBlock.iterate_blocks(gates, gates.shape[1], bias):
            lstm.load_gates(gates[rows])
            lstm.forward(c[rows], None, pool, out.slice_rows(rows))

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
        for rows, lstm in LstmBlock.iterate_blocks(gates, gates.shape[1], bias):
            lstm.load_gates(gates[rows])
            lstm.backward(c[rows], None, pool, d_out.slice_rows(rows), d_c[rows])
            d_gates[rows] = lstm.gates
            torch.sum(lstm.gates, 1, out=d_bias[rows])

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
        for rows, lstm in LstmBlock.iterate_blocks(factors, len(pool), bias):
            lstm.expand_factors(read, factors[rows])
            lstm.forward(select_rows(c, rows), write, pool, out.slice_rows(rows))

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
        transposed_read = read[: len(pool), : factors.shape[1]].T
        for rows, lstm in LstmBlock.iterate_blocks(factors, len(pool), bias):
            lstm.expand_factors(read, factors[rows])
            lstm.backward(select_rows(c, rows), write, pool, d_out.slice_rows(rows), select_rows(d_c, rows))
            broadcast_matmul(transposed_read, lstm.gates.to(factors.dtype), d_factors[rows])
        d_bias.copy_(d_factors[:, 2])

    def compute_pair_features(self, parts: Tensor, pairs: Tensor, features: Tensor) -> None:
        for rows, _, sums in _iterate_pair_sums(parts, pairs):
            torch.clamp(sums[:, 0], min=sums[:, 1], out=features[rows]).relu_()  # `maximum` is slower on a CPU

    def compute_pair_features_backward(self, parts: Tensor, pairs: Tensor, d_features: Tensor, d_parts: Tensor) -> None:
        d_table = d_parts.view(-1, parts.shape[-1])
        for rows, row_indices, sums in _iterate_pair_sums(parts, pairs):
            first, second = sums.unbind(1)
            # The second side gets the gradient where it exceeds both the first and 0; elsewhere the first does, if it
            # exceeds 0.
            _threshold_backward(d_features[rows], second.sub_(first.relu_()), 0, grad_input=second)
            _threshold_backward(d_features[rows] - second, first, 0, grad_input=first)
            d_sums = sums.flatten(0, 1).to(d_parts.dtype)
            for index in row_indices:
                # The deterministic scatter-add differs by device.
                if parts.is_cpu:
                    d_table.index_add_(0, index, d_sums)
                else:
                    d_table.index_put_((index,), d_sums, accumulate=True)

    def convolve_pairs(self, columns: Tensor, taps: Tensor, pairs: Tensor, features: Tensor) -> None:
        self.compute_pair_features(_convolve_nodes(columns, taps), pairs, features)

    def convolve_pairs_backward(
        self, columns: Tensor, taps: Tensor, pairs: Tensor, d_features: Tensor, d_columns: Tensor, d_taps: Tensor
    ) -> None:
        parts = _convolve_nodes(columns, taps)
        d_parts = torch.zeros_like(parts, dtype=d_columns.dtype)
        self.compute_pair_features_backward(parts, pairs, d_features, d_parts)
        d_parts = d_parts.to(parts.dtype).view(2 * columns.shape[0], 2 * taps.shape[0], columns.shape[-1])
        d_columns += torch.bmm(_expand_taps_by_role(taps, d_parts.shape[0]).mT, d_parts).view_as(columns)
        d_taps += torch.bmm(d_parts, columns.flatten(0, 1).mT).sum(0, dtype=d_taps.dtype).view(2, -1, 3).transpose(0, 1)


REFERENCE = ReferenceBackend()


def load_backend(device: torch.device) -> Backend:
    """Return the reference backend, which runs on every `device`."""
    return REFERENCE
