"""The whole encoder as one private operator: T steps of Eq. 3-5, then Eq. 11.

It is one operator with its own backward, rather than one for each primitive, because at a low rank the dispatcher and
autograd's zero fills, copies and sums would cost more than the arithmetic.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aggnn.ops import registration, steps
from aggnn.ops.backends.base import CLASS_PADDING, COLUMN_PADDING, Backend, CellState, get_accumulator_dtype, round_up
from aggnn.ops.backends.ragged import check_offsets
from aggnn.ops.registration import LIBRARY, META_BACKEND, OperatorCaller, run_on_backend, run_on_device
from aggnn.ops.scorers import SCORERS
from aggnn.ops.steps import FactoredStep, FullStep, StepGradients, StepInputs


class EncoderTables(NamedTuple):
    """The constants that the encoder derives from M and from its basis."""

    bases: Tensor  # [3, Cp, P]: the first step's `read` basis, the later steps' `read` basis, and the `write` basis
    pools: Tensor  # fp32 [3, C]: the subnodes' weights in the query and in the embedding, and the first query's gain


def derive_tables(
    cooccurrence: Tensor, basis: Tensor, quadrature: tuple[Tensor, Tensor] | None = None
) -> EncoderTables:
    """Compute the tables from `cooccurrence` [C, C] and its `basis` [C, r], whose first column is all ones.

    `quadrature` holds K subnode indices and the [C, K] weights that interpolate all states from theirs. With it, the
    tables have K rows, so that the unchanged factored cell runs on those subnodes only.
    """
    m, q = (x.to(get_accumulator_dtype(cooccurrence.dtype)) for x in (cooccurrence, basis))
    with torch.autocast("cuda" if m.is_cuda else "cpu", enabled=False):
        read = torch.stack([m.T @ q, m @ q, q], 2).flatten(1)
        sums = m.sum(0)
        write, pools = q, torch.stack([sums, torch.ones_like(sums)])
        if quadrature is not None:
            subnodes, interpolation = quadrature
            weights = interpolation.to(m) * (len(subnodes) / len(m))
            read, write, pools = read[subnodes.to(m.device)], weights.T @ write, pools @ weights
    bases = cooccurrence.new_zeros(3, round_up(len(read), CLASS_PADDING), round_up(read.shape[1], COLUMN_PADDING))
    for table, values in zip(bases, (read[:, :3], read, write), strict=True):
        table[: len(read), : values.shape[1]] = values
    return EncoderTables(bases, torch.cat([pools, sums.mean().expand(1, len(read))]))


class EncoderArguments(NamedTuple):
    """The arguments of the operator `_encode`, in the order of its schema."""

    h0: Tensor
    weight: Tensor
    bias: Tensor
    scorer: list[Tensor]  # the attention's parameters
    offsets: Tensor
    cooccurrence: Tensor
    bases: Tensor
    pools: Tensor
    kind: str  # a key of `SCORERS`
    steps: int
    rank: int  # 0 for full rank
    max_nodes: int
    training: bool
    keep: bool  # whether to save each step's activations for backward


class _ExecutionPlan:
    """The type of each step and the tensors that it saves. Forward and backward build the same plan."""

    def __init__(self, backend: Backend, arguments: EncoderArguments) -> None:
        self.h0, later_count, rank = arguments.h0, arguments.steps - 1, arguments.rank
        node_count, hidden = self.h0.shape
        self.has_scorer = bool(arguments.scorer)
        self.scorer = SCORERS[arguments.kind](backend, arguments.scorer, arguments.offsets, arguments.max_nodes)
        self.c_shape = (node_count, arguments.pools.shape[1], hidden)
        self.h_shape = (node_count, rank, hidden) if rank else self.c_shape
        first_read, read, write = arguments.bases.unbind()
        query_pool, embedding_pool, gains = arguments.pools.unbind()
        self.pools, self.gain = [query_pool] * later_count + [embedding_pool], gains[:1]

        shared = backend, arguments.weight, arguments.bias, arguments.offsets
        # All subnodes start equal, so the first step is exactly the factored step at rank 1.
        self.steps: list[FactoredStep | FullStep] = [FactoredStep(*shared, first_read, write if rank else None)]
        if rank:
            self.steps += [FactoredStep(*shared, read, write)] * later_count
        elif later_count:
            mixes = steps.build_padded_mixes(backend, arguments.cooccurrence, self.h0.dtype)
            self.steps += [FullStep(*shared, mixes)] * later_count
        self.factored_ranks, self.full_step_count = ([1] + [rank] * later_count, 0) if rank else ([1], later_count)

        # Each key is a name and a step index. An operator may return neither an argument nor any tensor twice.
        self.saved_keys = [(name, index + 1) for name in ("h", "c") for index in range(later_count)]
        self.saved_keys += [("attention", index) for index in range(later_count) if self.has_scorer]

    def allocate_activations(self) -> list[Tensor]:
        """Allocate the activations of all steps. Those of the factored steps are concatenated in two buffers."""
        row_count, hidden = self.h0.shape[0] * sum(self.factored_ranks), self.h0.shape[1]
        buffers = [self.h0.new_empty(row_count, 3, width) for width in (hidden, 4 * hidden)]
        if self.full_step_count:
            buffers += FullStep.allocate_activations(self.h0, self.full_step_count, *self.c_shape)
        return buffers

    def split_factors(self, buffer: Tensor) -> list[Tensor]:
        """Return each factored step's view [N, 3r, width] of the concatenated `buffer`."""
        node_count, width = self.h0.shape[0], buffer.shape[2]
        parts = buffer.split_with_sizes([node_count * rank for rank in self.factored_ranks])
        return [x.view(node_count, 3 * rank, width) for x, rank in zip(parts, self.factored_ranks, strict=True)]

    def split_activations(self, buffers: list[Tensor]) -> list[list[Tensor]]:
        """Return each step's views of `buffers`, from `allocate_activations`, or empty lists if there are none."""
        if not buffers:
            return [[] for _ in self.steps]
        factored = zip(self.split_factors(buffers[0]), self.split_factors(buffers[1]), self.factored_ranks, strict=True)
        views = [[torch.unflatten(mixed, 1, (rank, 3)), factors] for mixed, factors, rank in factored]
        return views + [[x[index] for x in buffers[2:]] for index in range(self.full_step_count)]


def run_forward(backend: Backend, *values: Any) -> list[Tensor]:
    """Run the encoder on `values`, the fields of `EncoderArguments`.

    Returns:
        The embedding [N, H], the last step's attention [2, N, S], and in training the tensors that backward needs.
    """
    arguments = EncoderArguments._make(values)
    plan, h0 = _ExecutionPlan(backend, arguments), arguments.h0
    embedding = torch.empty_like(h0)
    queries = h0.new_empty(arguments.steps, *h0.shape)
    projections = h0.new_empty(arguments.steps, h0.shape[0], arguments.scorer[0].shape[0] if plan.has_scorer else 0)
    if plan.has_scorer:
        torch.mul(h0, plan.gain, out=queries[0])
    else:
        queries = queries[:0].clone()
        attention = plan.scorer.forward(h0, projections)

    saved: dict[tuple[str, int], Tensor | None] = {}
    history: list[tuple[Tensor, Tensor]] = []
    # Recomputing c stores the factors of every step, 12 rows for each unit of rank, instead of two copies of c.
    saves_memory = 0 < 12 * arguments.rank * arguments.steps < 2 * plan.c_shape[1] and not arguments.training
    stores_c = not (saves_memory and steps.exceeds_cell_state_limit(math.prod(plan.c_shape)))
    h, c, activations = h0.unsqueeze(1), None, plan.allocate_activations() if arguments.keep else []
    for index, (step, step_activations) in enumerate(zip(plan.steps, plan.split_activations(activations), strict=True)):
        if plan.has_scorer:
            attention = plan.scorer.forward(queries[index], projections[index])
        out = CellState(None, None, embedding)
        if index < arguments.steps - 1:
            query = queries[index + 1] if plan.has_scorer else None
            out = CellState(h0.new_empty(plan.h_shape), h0.new_empty(plan.c_shape) if stores_c else None, query)
        if stores_c:
            step.forward(StepInputs(attention, h, c, plan.pools[index], step_activations), out)
        else:
            assert isinstance(step, FactoredStep)
            step.run_forward_recomputing_c(StepInputs(attention, h, None, plan.pools[index], []), history, out)
        if arguments.training:
            saved |= {("attention", index): attention, ("h", index): h, ("c", index): c}
        h, c = h if out.h is None else out.h, out.c
    if not arguments.training:
        return [embedding, attention]
    states = [x for key in plan.saved_keys if (x := saved[key]) is not None]
    return [embedding, attention, queries, projections, *states, *activations]


def run_backward(
    backend: Backend, arguments: EncoderArguments, results: list[Tensor], d_embedding: Tensor | None, out: list[Tensor]
) -> None:
    """Fill `out` with the gradients of h0, weight, bias and the scorer's parameters.

    `results` are the outputs of `run_forward` after the embedding, and `d_embedding` is None for a zero gradient.
    """
    plan, h0, (last_attention, queries, projections, *rest) = _ExecutionPlan(backend, arguments), arguments.h0, results
    saved = dict(zip(plan.saved_keys, rest, strict=False)) | {("h", 0): h0.unsqueeze(1)}
    activations, (d_h0, d_weight, *d_parameters) = rest[len(plan.saved_keys) :], out
    plan.scorer.start_backward(projections)
    d_biases = last_attention.new_empty(arguments.steps, h0.shape[0], 4 * h0.shape[1])
    # All steps but the first reuse one pair of buffers for the gradient of the state.
    d_h, d_c = map(h0.new_empty, (plan.h_shape, plan.c_shape)) if arguments.steps > 1 else (d_h0.unsqueeze(1), None)
    d_query = torch.empty_like(h0) if plan.has_scorer else None

    # If the factors' gradients of all steps fit in one chunk, a single GEMM computes the weight's gradient.
    first_step, d_factors = plan.steps[0], None
    if len(activations) == 2 and len(first_step.split_nodes(activations[0][:, :1])) == 1:
        d_factors = torch.empty_like(activations[1])
    accumulator = plan.steps[-1].zero_weight_gradient(d_h, d_weight) if d_factors is None else d_weight
    step_d_factors = [None] * arguments.steps if d_factors is None else plan.split_factors(d_factors)

    d_out = CellState(None, None, d_embedding)
    for index, step_activations in reversed(list(enumerate(plan.split_activations(activations)))):
        attention, h, c = saved.get(("attention", index), last_attention), saved["h", index], saved.get(("c", index))
        d_logits = backend.allocate_logit_gradient(attention, h, arguments.offsets) if plan.has_scorer else None
        d_state = (d_h, d_c) if index else (d_h0.unsqueeze(1), None)
        d = StepGradients(*d_state, d_logits, accumulator, d_biases[index], step_d_factors[index])
        plan.steps[index].backward(StepInputs(attention, h, c, plan.pools[index], step_activations), d_out, d)
        if d_logits is not None and d_query is not None:  # the first query is gain * h0
            plan.scorer.backward(index, d_logits, *((None, d_query) if index else (plan.gain, d_h0)))
        d_out = CellState(d_h, d_c, d_query)
    if d_factors is not None:
        assert isinstance(first_step, FactoredStep)
        first_step.compute_weight_gradient(activations[0], d_factors, d_weight, add=False)
    elif accumulator is not d_weight:
        d_weight.copy_(accumulator)
    plan.scorer.reduce_gradients(queries.flatten(0, 1), d_biases.flatten(0, 1), d_parameters)


def _run_backward_operator(backend: Backend, *values: Any) -> list[Tensor]:
    """Allocate the gradients, and fill them with `run_backward`."""
    arguments, results, d_outputs = EncoderArguments._make(values[:-2]), *values[-2:]
    allocate = torch.zeros_like if backend is META_BACKEND else torch.empty_like  # an empty batch has zero gradients
    out = [allocate(x) for x in (arguments.h0, arguments.weight, arguments.bias, *arguments.scorer)]
    run_backward(backend, arguments, results, d_outputs[0], out)
    return out


def _count_flops(*values: Any) -> int:
    h0, _, _, scorer, _, _, _, pools, _, step_count, rank, max_nodes, *_ = values
    (node_count, hidden), class_count, later_count = h0.shape, pools.shape[1], step_count - 1
    # Each row of a factored step has its gate GEMM, node mix and expansion to the subnodes' gates.
    per_unit = (1 + rank * later_count) * (12 * hidden + 2 * max_nodes + 12 * class_count)
    per_unit += later_count * rank * class_count + step_count * (scorer[0].shape[0] if scorer else 0)
    full_step_flops = 0 if rank else later_count * FullStep.count_flops(node_count, class_count, hidden, max_nodes)
    return 2 * node_count * hidden * per_unit + full_step_flops


def check_arguments(arguments: EncoderArguments) -> None:
    """Raise `InputError` if `arguments.offsets` is on the CPU and has invalid values."""
    check_offsets(arguments.offsets, arguments.h0.shape[0], arguments.max_nodes, "max_nodes")


def _run_kernel(*values: Any) -> list[Tensor]:
    check_arguments(EncoderArguments._make(values))
    return run_on_device(run_forward, *values)


def _compute_gradients(ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Any, ...]:
    d_h0, d_weight, d_bias, *d_scorer = _call_backward(*registration.load_context(ctx), d_outputs[:1])
    return d_h0, d_weight, d_bias, d_scorer, *[None] * len(EncoderArguments._fields[4:])


_PARAMETERS = (
    "Tensor h0, Tensor weight, Tensor bias, Tensor[] scorer, Tensor offsets, Tensor cooccurrence, Tensor bases, "
    "Tensor pools, str kind, SymInt steps, SymInt rank, SymInt max_nodes, bool training, bool keep"
)
_setup_context = partial(registration.save_context, differentiable_count=1)
LIBRARY.define(f"_encode({_PARAMETERS}) -> Tensor[]")
LIBRARY.impl("_encode", _run_kernel, "CompositeExplicitAutograd")
registration.register_fake("aggnn::_encode", partial(run_on_backend, run_forward, META_BACKEND))
torch.library.register_autograd("aggnn::_encode", _compute_gradients, setup_context=_setup_context)
call_operator = OperatorCaller("_encode", _run_kernel, _count_flops, _compute_gradients, _setup_context)

_backward_kernel = partial(run_on_device, _run_backward_operator)
LIBRARY.define(f"_encode_backward({_PARAMETERS}, Tensor[] saved, Tensor?[] d_outputs) -> Tensor[]")
LIBRARY.impl("_encode_backward", _backward_kernel, "CompositeExplicitAutograd")
registration.register_fake("aggnn::_encode_backward", partial(run_on_backend, _run_backward_operator, META_BACKEND))
torch.library.register_autograd("aggnn::_encode_backward", registration.reject_second_derivative)
_call_backward = OperatorCaller("_encode_backward", _backward_kernel, lambda *values: 2 * _count_flops(*values))
