"""Eq. 5 inside the encoder's operator: the three attention types, forward and backward."""

import torch
from torch import Tensor

from aggnn.ops.backends.base import ATTENTION_WIDTH, Backend, get_accumulator_dtype


class UniformScorer:
    """Uniform attention, which is the same in every step, and the base class of the learned scorers.

    A learned scorer reads each node's pooled state, its query. Its `parameters` are the hidden layer's weight and bias,
    and the output weight. Each step's backward writes its terms of their gradients to a slice of a buffer, and
    `reduce_gradients` sums the slices.
    """

    def __init__(self, backend: Backend, parameters: list[Tensor], offsets: Tensor, width: int) -> None:
        self.backend, self.parameters, self.offsets, self.width = backend, parameters, offsets, width

    def allocate_attention(self, like: Tensor) -> Tensor:
        """Allocate the attention [2, N, S] for the queries `like` [N, H]."""
        return like.new_empty(2, like.shape[0], self.width, dtype=get_accumulator_dtype(like.dtype))

    def forward(self, query: Tensor, projection: Tensor) -> Tensor:
        """Return the attention [2, N, S] for `query` [N, H], and save the hidden layer in `projection` for backward."""
        attention = self.allocate_attention(query)
        self.backend.compute_softmax(query.new_zeros(query.shape[0], self.width), self.offsets, attention)
        return attention

    def start_backward(self, projections: Tensor) -> None:
        """Allocate the gradient buffers. `projections` [T, N, hidden layer width] is what each `forward` saved."""
        self.projections, self.d_projections = projections, torch.empty_like(projections)

    def backward(self, step: int, d_logits: Tensor, gain: Tensor | None, d_query: Tensor) -> None:
        """Write the gradient of the query of `step` to `d_query`. With `gain`, scale it and accumulate it instead."""
        raise NotImplementedError

    def reduce_gradients(self, queries: Tensor, d_biases: Tensor, out: list[Tensor]) -> None:
        """Fill `out` with the gradients of the gates' bias and of `parameters`.

        `queries` is [T * N, H], and `d_biases` is [T * N, 4H].
        """
        out[0].copy_(d_biases.sum(0))


class SlotScorer(UniformScorer):
    """Slot attention: each node emits one logit for each node index in its image."""

    def forward(self, query: Tensor, projection: Tensor) -> Tensor:
        weight, bias, slots = self.parameters
        attention = self.allocate_attention(query)
        hidden = torch.addmm(bias, query, weight.T, out=projection).tanh_()
        self.backend.compute_softmax(hidden @ slots[: self.width].T, self.offsets, attention)
        return attention

    def start_backward(self, projections: Tensor) -> None:
        super().start_backward(projections)
        self.d_scores = projections.new_empty(*projections.shape[:2], self.width)

    def backward(self, step: int, d_logits: Tensor, gain: Tensor | None, d_query: Tensor) -> None:
        d_scores, d_projection = self.d_scores[step], self.d_projections[step]
        self.backend.compute_softmax_backward(d_logits, self.offsets, d_scores)
        d_hidden = d_scores @ self.parameters[2][: self.width]
        torch.ops.aten.tanh_backward.grad_input(d_hidden, self.projections[step], grad_input=d_projection)
        self.backend.project_gradient(d_projection, self.parameters[0], gain, d_query)

    def reduce_gradients(self, queries: Tensor, d_biases: Tensor, out: list[Tensor]) -> None:
        super().reduce_gradients(queries, d_biases, out)
        d_projections = self.d_projections.flatten(0, 1)
        torch.mm(d_projections.T, queries, out=out[1])
        torch.sum(d_projections, 0, out=out[2])
        torch.mm(self.d_scores.flatten(0, 1).T, self.projections.flatten(0, 1), out=out[3].zero_()[: self.width])


class PairwiseScorer(UniformScorer):
    """Pairwise attention: one logit for each ordered pair, computed from the queries of both nodes."""

    def forward(self, query: Tensor, projection: Tensor) -> Tensor:
        weight, bias, vector = self.parameters
        attention = self.allocate_attention(query)
        torch.addmm(bias, query, weight.T, out=projection)
        self.backend.compute_pair_attention(projection, vector, self.offsets, attention)
        return attention

    def start_backward(self, projections: Tensor) -> None:
        super().start_backward(projections)
        dtype = get_accumulator_dtype(projections.dtype)
        self.d_vectors = projections.new_empty(*projections.shape[:2], ATTENTION_WIDTH, dtype=dtype)

    def backward(self, step: int, d_logits: Tensor, gain: Tensor | None, d_query: Tensor) -> None:
        weight, _, vector = self.parameters
        inputs = self.projections[step], vector, d_logits, self.offsets, self.d_projections[step], self.d_vectors[step]
        self.backend.compute_pair_scorer_backward(inputs, weight, gain, d_query)

    def reduce_gradients(self, queries: Tensor, d_biases: Tensor, out: list[Tensor]) -> None:
        d_projections, d_vectors = self.d_projections.flatten(0, 1), self.d_vectors.flatten(0, 1)
        self.backend.reduce_gradients(queries, d_projections, d_biases, d_vectors, out)


SCORERS: dict[str, type[UniformScorer]] = {"slot": SlotScorer, "pairwise": PairwiseScorer, "uniform": UniformScorer}
