"""One step of Eq. 3-4, forward and backward, composed from a backend's primitives: at full rank, and factored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from aggnn.ops.backends import base
from aggnn.ops.backends.base import ALL_ROWS, Backend, CellState, get_accumulator_dtype, select_rows

# One operator call saves at most this many elements of messages and gates for backward. Above the limit, backward
# recomputes them chunk by chunk. A single step on 8 x 256 nodes is below it, and an encoder on that batch is above it.
MAX_SAVED_ELEMENTS = 2**30
# At a low rank only c has a row for each subnode. Without gradients, a larger c is never materialized in full.
MAX_CELL_STATE_ELEMENTS = 2**27


def should_save_activations(element_count: int) -> bool:
    """Return whether to save `element_count` activations. Never during export, whose program serves any batch size."""
    return not torch.compiler.is_exporting() and bool(element_count <= MAX_SAVED_ELEMENTS)


def exceeds_cell_state_limit(element_count: int) -> bool:
    """Return whether a c of `element_count` elements is too large to materialize.

    False for a symbolic size: tracing needs only the operator's outputs, which are the same either way.
    """
    return isinstance(element_count, int) and element_count > MAX_CELL_STATE_ELEMENTS


def build_padded_mixes(backend: Backend, cooccurrence: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the transpose of `cooccurrence` [C, C] and the matrix itself, zero-padded to [2, Cp, Cp] in `dtype`."""
    size = base.round_up(cooccurrence.shape[0], base.CLASS_PADDING)
    mixes = cooccurrence.new_empty(2, size, size, dtype=dtype)
    backend.pad_mixes(cooccurrence, mixes)
    return mixes


@dataclass
class StepInputs:
    """The tensors that the forward and the backward of one step both take."""

    attention: Tensor  # fp32 [2, N, S]
    h: Tensor
    c: Tensor | None  # None in the encoder's first step, where it is zero
    pool: Tensor | None
    activations: list[Tensor]  # two buffers that forward fills; if the list is empty, backward recomputes them

    def slice_rows(self, rows: slice) -> "StepInputs":
        """Return views of the nodes `rows`. `attention` is not sliced, since nodes are mixed before chunking."""
        if rows is ALL_ROWS:
            return self
        activations = [x[rows] for x in self.activations]
        return StepInputs(self.attention, self.h[rows], select_rows(self.c, rows), self.pool, activations)


@dataclass
class StepGradients:
    """The output buffers of a step's backward. `h` and `c` may alias the gradients of the step's outputs."""

    h: Tensor
    c: Tensor | None
    logits: Tensor | None  # fp32 [2, N, S]
    weight: Tensor  # an accumulator
    bias: Tensor  # fp32 [N, 4H]
    factors: Tensor | None = None  # if present, a factored step fills it, and the caller computes `weight`

    def slice_rows(self, rows: slice) -> "StepGradients":
        """Return views of the nodes `rows`, without `logits`."""
        if rows is ALL_ROWS:
            return self
        c, factors = select_rows(self.c, rows), select_rows(self.factors, rows)
        return StepGradients(self.h[rows], c, None, self.weight, self.bias[rows], factors)


@dataclass
class Step(ABC):
    """The base of both step types. They mix nodes over the whole batch, and compute the rest in chunks of nodes."""

    backend: Backend
    weight: Tensor
    bias: Tensor
    offsets: Tensor

    @abstractmethod
    def split_nodes(self, h: Tensor) -> list[slice]:
        """Return the chunks in which the nodes of `h` are processed."""

    def zero_weight_gradient(self, h: Tensor, d_weight: Tensor) -> Tensor:
        """Return a zeroed accumulator: `d_weight` itself, or an fp32 tensor if `h` is split into several chunks."""
        dtype = get_accumulator_dtype(h.dtype) if len(self.split_nodes(h)) > 1 else h.dtype
        return d_weight.zero_() if dtype == d_weight.dtype else torch.zeros_like(d_weight, dtype=dtype)

    def mix_nodes(self, inputs: StepInputs, part_count: int, mixed: Tensor | None = None) -> Tensor:
        """Return the result of `Backend.mix_nodes` with K = `part_count`, in `mixed` or in a new tensor."""
        h = inputs.h
        mixed = h.new_empty(h.shape[0], h.shape[1], part_count, h.shape[2]) if mixed is None else mixed
        self.backend.mix_nodes(inputs.attention, h, self.offsets, mixed)
        return mixed


@dataclass
class FullStep(Step):
    """The step on h [N, C, H]. Its activations are the messages and the gates."""

    mixes: Tensor

    SAVED_ELEMENT_RATIO = 6  # activation elements for each element of h

    def split_nodes(self, h: Tensor) -> list[slice]:
        return self.backend.split_rows(h.shape[0], 4 * h.shape[1] * h.shape[2], h.device)

    @staticmethod
    def count_flops(node_count: int, class_count: int, hidden: int, width: int) -> int:
        """Count the FLOPs of the gate GEMM, the class mix, and the node mix with attention of that `width`."""
        return 2 * node_count * class_count * hidden * (12 * hidden + 2 * class_count + 2 * width)

    @staticmethod
    def allocate_activations(like: Tensor, *shape: int) -> list[Tensor]:
        """Allocate the messages and the gates for states of `shape` [..., C, H], with the dtype of `like`."""
        return [like.new_empty(*shape[:-1], 2, shape[-1]), like.new_empty(*shape[:-1], 4 * shape[-1])]

    def forward(self, inputs: StepInputs, out: CellState) -> None:
        """Fill `out` and `inputs.activations`."""
        mixed = self.mix_nodes(inputs, 2)
        for rows in self.split_nodes(inputs.h):
            self._run_chunk_forward(select_rows(mixed, rows), inputs.slice_rows(rows), out.slice_rows(rows))

    def _run_chunk_forward(self, mixed: Tensor, chunk: StepInputs, out: CellState) -> None:
        assert chunk.c is not None
        messages, gates = chunk.activations or self.allocate_activations(chunk.h, *chunk.h.shape)
        self.backend.mix_classes(self.mixes, mixed, messages, False)
        self.backend.compute_gates(messages, chunk.h, self.weight, gates)
        self.backend.compute_lstm_cell(gates, self.bias, chunk.c, chunk.pool, out)

    def backward(self, inputs: StepInputs, d_out: CellState, d: StepGradients) -> None:
        """Fill `d` from `d_out`, the gradients of the step's outputs."""
        mixed = torch.empty_like(inputs.activations[0]) if inputs.activations else self.mix_nodes(inputs, 2)
        for rows in self.split_nodes(inputs.h):
            gradients = d_out.slice_rows(rows), d.slice_rows(rows)
            self._run_chunk_backward(select_rows(mixed, rows), inputs.slice_rows(rows), *gradients)
        self.backend.mix_nodes_backward(inputs.attention, inputs.h, mixed, self.offsets, d.h, d.logits)

    def _run_chunk_backward(self, mixed: Tensor, chunk: StepInputs, d_out: CellState, d: StepGradients) -> None:
        """Fill `d`, and overwrite `mixed` with its gradient."""
        assert chunk.c is not None and d.c is not None
        h, hidden = chunk.h, chunk.h.shape[2]
        d_messages, d_gates = self.allocate_activations(h, *h.shape)
        messages, gates = chunk.activations or (d_messages, d_gates)
        if not chunk.activations:
            self.backend.mix_classes(self.mixes, mixed, messages, False)
            self.backend.compute_gates(messages, h, self.weight, gates)
        self.backend.compute_lstm_cell_backward(gates, self.bias, chunk.c, chunk.pool, d_out, d_gates, d.c, d.bias)
        d_gates = d_gates.view(-1, 4 * hidden)
        for x, d_x, columns in (messages, d_messages, slice(2 * hidden)), (h, d.h, slice(2 * hidden, None)):
            weight = self.weight[:, columns]
            self.backend.compute_matmul(d_gates.T, x.view(-1, weight.shape[1]), d.weight[:, columns], add=True)
            self.backend.compute_matmul(d_gates, weight, d_x.view(-1, weight.shape[1]))
        self.backend.mix_classes(self.mixes, d_messages, mixed, True)


def _split_parts(x: Tensor, width: int) -> Tensor:
    """View `x` [..., 3 * width] as [3, rows, width]: the incoming, outgoing and hidden parts as strided matrices."""
    return x.view(-1, 3, width).transpose(0, 1)


@dataclass
class FactoredStep(Step):
    """The step on coordinates h [N, r, H] in a basis, so that the gate GEMM has r rows for each node instead of C.

    Its activations are the mixed nodes and the factors. `Backend.compute_factored_cell` defines `read` and `write`.
    """

    read: Tensor
    write: Tensor | None

    SAVED_ELEMENT_RATIO = 15

    def __post_init__(self) -> None:
        self.weights = self.weight.view(self.weight.shape[0], 3, -1).permute(1, 2, 0)  # [3, H, 4H]

    def split_nodes(self, h: Tensor) -> list[slice]:
        return self.backend.split_rows(h.shape[0], 12 * h.shape[1] * h.shape[2], h.device)

    def forward(self, inputs: StepInputs, out: CellState) -> None:
        """Fill `out` and `inputs.activations`."""
        assert inputs.pool is not None
        mixed = self.mix_nodes(inputs, 3, *inputs.activations[:1])
        for rows in self.split_nodes(inputs.h):
            chunk, state = inputs.slice_rows(rows), out.slice_rows(rows)
            factors = self._project_factors(select_rows(mixed, rows), *chunk.activations[1:])
            self.backend.compute_factored_cell(factors, self.bias, self.read, self.write, chunk.c, inputs.pool, state)
            del factors  # so that the next chunk reuses the memory

    def run_forward_recomputing_c(
        self, inputs: StepInputs, history: list[tuple[Tensor, Tensor]], out: CellState
    ) -> None:
        """Fill `out` without `inputs.c`, which each chunk recomputes from `history`.

        `history` holds the factors and the `read` basis of each earlier step. This step's are appended to it.
        """
        h, pool, compute_cell = inputs.h, inputs.pool, self.backend.compute_factored_cell
        assert pool is not None
        factors = self._project_factors(self.mix_nodes(inputs, 3))
        for rows in self.backend.split_rows(h.shape[0], len(pool) * h.shape[2], h.device):
            c = None
            for earlier_factors, read in history:
                c_next = h.new_empty(len(h[rows]), len(pool), h.shape[2])
                compute_cell(earlier_factors[rows], self.bias, read, None, c, pool, CellState(None, c_next))
                c = c_next
            compute_cell(factors[rows], self.bias, self.read, self.write, c, pool, out.slice_rows(rows))
        history.append((factors, self.read))

    def backward(self, inputs: StepInputs, d_out: CellState, d: StepGradients) -> None:
        """Fill `d` from `d_out`, the gradients of the step's outputs."""
        mixed = inputs.activations[0] if inputs.activations else self.mix_nodes(inputs, 3)
        d_mixed = torch.empty_like(mixed) if inputs.activations else mixed
        for rows in self.split_nodes(inputs.h):
            gradients = d_out.slice_rows(rows), select_rows(d_mixed, rows), d.slice_rows(rows)
            self._run_chunk_backward(select_rows(mixed, rows), inputs.slice_rows(rows), *gradients)
        self.backend.mix_nodes_backward(inputs.attention, inputs.h, d_mixed, self.offsets, d.h, d.logits)

    def _run_chunk_backward(
        self, mixed: Tensor, chunk: StepInputs, d_out: CellState, d_mixed: Tensor, d: StepGradients
    ) -> None:
        assert chunk.pool is not None
        factors = chunk.activations[1] if chunk.activations else self._project_factors(mixed)
        d_factors, hidden = torch.empty_like(factors) if d.factors is None else d.factors, mixed.shape[3]
        cell_inputs = factors, self.bias, self.read, self.write, chunk.c, chunk.pool
        self.backend.compute_factored_cell_backward(*cell_inputs, d_out, d_factors, d.c, d.bias)
        if d.factors is None:
            self.compute_weight_gradient(mixed, d_factors, d.weight, add=True)
        self.backend.compute_matmul(_split_parts(d_factors, 4 * hidden), self.weights.mT, _split_parts(d_mixed, hidden))

    def compute_weight_gradient(self, mixed: Tensor, d_factors: Tensor, d_weight: Tensor, add: bool) -> None:
        """Compute `d_weight` [4H, 3H] from `mixed` and `d_factors` of one or several steps. With `add`, accumulate."""
        hidden = mixed.shape[-1]
        operands = _split_parts(d_factors, 4 * hidden).mT, _split_parts(mixed, hidden)
        self.backend.compute_matmul(*operands, _split_parts(d_weight, hidden), add)

    def _project_factors(self, mixed: Tensor, factors: Tensor | None = None) -> Tensor:
        """Return the gate GEMM of `mixed` [N, r, 3, H] as [N, 3r, 4H], in `factors` or in a new tensor."""
        node_count, rank, _, hidden = mixed.shape
        factors = mixed.new_empty(node_count, 3 * rank, 4 * hidden) if factors is None else factors
        self.backend.compute_matmul(_split_parts(mixed, hidden), self.weights, _split_parts(factors, 4 * hidden))
        return factors
