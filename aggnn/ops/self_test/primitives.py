"""The self-test of one backend on one device: each primitive runs on seeded inputs, under the accuracy rule."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from aggnn.ops.backends import base
from aggnn.ops.backends.base import ATTENTION_WIDTH, Backend, CellState, get_accumulator_dtype
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.self_test.accuracy import measure_error

# The sizes span more than one tile of nodes, of subnodes and of features, and the last tile is partial.
_OFFSETS, _WIDTH = (0, 2, 2, 36, 37), 35
_NODES, _CLASSES, _HIDDEN, _RANK, _FEATURES = 3, 37, 128, 16, 1200
_PADDED_CLASSES, _STATE_SHAPE = base.round_up(_CLASSES, base.CLASS_PADDING), (_NODES, _CLASSES, _HIDDEN)

PrimitiveCall = tuple[Any, ...]  # the name of a `Backend` method, followed by its arguments


class CheckResult(NamedTuple):
    """The result of one self-test."""

    error: float  # the largest relative error of any tensor, against float64
    failure: str | None  # describes the first exception or the first error above its tolerance


class _InputFactory:
    """Creates seeded tensors in `dtype`. Their values are rounded to `tested_dtype`, so wider dtypes hold them too."""

    def __init__(self, device: torch.device, dtype: torch.dtype, tested_dtype: torch.dtype) -> None:
        self.device, self.dtype, self.tested_dtype = device, dtype, tested_dtype
        self.generator = torch.Generator().manual_seed(0)

    def sample_normal(self, *shape: int, scale: float = 1, fp32: bool = False) -> Tensor:
        """Return normal values with the standard deviation `scale`; with `fp32`, in the accumulator dtype."""
        values = scale * torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")
        return values.to(self.tested_dtype).to(self.device, get_accumulator_dtype(self.dtype) if fp32 else self.dtype)

    def allocate_output(self, *shape: int, fp32: bool = False) -> Tensor:
        """Return a tensor filled with NaN; with `fp32`, in the accumulator dtype."""
        dtype = get_accumulator_dtype(self.dtype) if fp32 else self.dtype
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def sample_basis(self, column_count: int, scale: float) -> Tensor:
        """Return a basis of `column_count` columns, zero-padded as those of the encoder are."""
        basis = self.sample_normal(_PADDED_CLASSES, 3 * _RANK, scale=scale)
        basis[:, 2], basis[_CLASSES:], basis[:, column_count:] = 1, 0, 0
        return basis


def _generate_graph_calls(factory: _InputFactory) -> Iterator[PrimitiveCall]:
    """Yield the calls of the primitives that take `offsets`, and of the scorer's backward."""
    sample, allocate = factory.sample_normal, factory.allocate_output
    node_count, offsets = _OFFSETS[-1], torch.tensor(_OFFSETS, dtype=torch.int32, device=factory.device)
    shape, projection_width = (2, node_count, _WIDTH), 2 * ATTENTION_WIDTH
    exact_attention = torch.empty(shape, dtype=torch.float64, device=factory.device)
    REFERENCE.compute_softmax(sample(node_count, _WIDTH).double(), offsets, exact_attention)
    attention = exact_attention.float().to(get_accumulator_dtype(factory.dtype))
    d_logits = sample(*shape, fp32=True) * (attention > 0)
    yield "compute_softmax", sample(node_count, _WIDTH, scale=2), offsets, allocate(*shape, fp32=True)
    yield "compute_softmax_backward", d_logits, offsets, allocate(node_count, _WIDTH)
    scorer = sample(node_count, projection_width), sample(ATTENTION_WIDTH, scale=1 / 4)
    yield "compute_pair_attention", *scorer, offsets, allocate(*shape, fp32=True)
    d_scorer = allocate(node_count, projection_width), allocate(node_count, ATTENTION_WIDTH, fp32=True)
    yield "compute_pair_attention_backward", *scorer, d_logits, offsets, *d_scorer
    for gain in None, sample(1, fp32=True):
        d_scorer = allocate(node_count, projection_width), allocate(node_count, ATTENTION_WIDTH, fp32=True)
        weight, d_query = sample(projection_width, _HIDDEN), sample(node_count, _HIDDEN)
        yield "compute_pair_scorer_backward", (*scorer, d_logits, offsets, *d_scorer), weight, gain, d_query
    widths = _HIDDEN, projection_width, 4 * _HIDDEN, ATTENTION_WIDTH
    rows = [sample(5 * node_count, width, fp32=index >= 2) for index, width in enumerate(widths)]
    yield "reduce_gradients", *rows, [allocate(*size) for size in (widths[2:3], widths[1::-1], widths[1:2], widths[3:])]
    padded = allocate(node_count + 3, _HIDDEN), offsets, offsets.new_zeros(len(offsets) + 1)
    yield "pad_batch", sample(node_count, _HIDDEN), *padded, _WIDTH
    for part_count in 2, 3:
        h, mixed_shape = sample(node_count, 3, _HIDDEN), (node_count, 3, part_count, _HIDDEN)
        yield "mix_nodes", attention, h, offsets, allocate(*mixed_shape)
        gradients = sample(*h.shape), allocate(*shape, fp32=True)
        yield "mix_nodes_backward", attention, h, sample(*mixed_shape), offsets, *gradients


def _generate_cell_calls(factory: _InputFactory) -> Iterator[PrimitiveCall]:
    """Yield the calls of the class mix, the gate GEMM and both cells."""
    sample, allocate, message_shape = factory.sample_normal, factory.allocate_output, (_NODES, _CLASSES, 2, _HIDDEN)
    m, mixes = sample(_CLASSES, _CLASSES), allocate(2, _PADDED_CLASSES, _PADDED_CLASSES)
    yield "pad_mixes", m, allocate(*mixes.shape)
    REFERENCE.pad_mixes(m, mixes)
    for transposed in False, True:
        yield "mix_classes", mixes, sample(*message_shape), allocate(*message_shape), transposed

    def create_state(create_tensor: Callable[..., Tensor], h_rows: int | None) -> CellState:
        """Return a state with h [N, `h_rows`, H]. If `h_rows` is None, as in the last step, only `pooled` is set."""
        h, c = (create_tensor(_NODES, h_rows, _HIDDEN), create_tensor(*_STATE_SHAPE)) if h_rows else (None, None)
        return CellState(h, c, create_tensor(_NODES, _HIDDEN))

    def create_gradients(gates: Tensor, c: Tensor | None, h_rows: int | None) -> tuple[Any, ...]:
        """Return the last four arguments of a cell's backward."""
        d_c = None if c is None else allocate(*c.shape)
        return create_state(sample, h_rows), allocate(*gates.shape), d_c, allocate(_NODES, 4 * _HIDDEN, fp32=True)

    gates, bias, c = sample(_NODES, _CLASSES, 4 * _HIDDEN, scale=2), sample(4 * _HIDDEN), sample(*_STATE_SHAPE)
    pool, weight = sample(_CLASSES, fp32=True).abs(), sample(4 * _HIDDEN, 3 * _HIDDEN, scale=1 / 16)
    yield "compute_lstm_cell", gates, bias, c, pool, create_state(allocate, _CLASSES)
    yield "compute_lstm_cell_backward", gates, bias, c, pool, *create_gradients(gates, c, _CLASSES)
    yield "compute_gates", sample(*message_shape), sample(*_STATE_SHAPE), weight, allocate(*gates.shape)

    basis = factory.sample_basis(_RANK, 1)
    # The first step at full rank and at a low rank, a later step, and the last step.
    for rank, write, h_rows in (1, None, _CLASSES), (1, basis, _RANK), (_RANK, basis, _RANK), (_RANK, basis, None):
        factors, previous_c = sample(_NODES, 3 * rank, 4 * _HIDDEN), None if rank == 1 else c
        inputs = factors, bias, factory.sample_basis(3 * rank, (3 * rank) ** -0.5), write, previous_c, pool
        yield "compute_factored_cell", *inputs, create_state(allocate, h_rows)
        yield "compute_factored_cell_backward", *inputs, *create_gradients(factors, previous_c, h_rows)


def _generate_pair_calls(factory: _InputFactory) -> Iterator[PrimitiveCall]:
    """Yield the calls of the relation head's primitives."""
    # Quantized inputs make the sums exact, so no rounding changes an argmax, and they produce ties.
    shapes = (5, 2, 2, _FEATURES), (5, 2, 3, _FEATURES // 8), (8, 2, 3)
    parts, columns, taps = ((4 * factory.sample_normal(*shape)).round().clamp(-6, 6) / 4 for shape in shapes)
    pairs = torch.randint(5, (21, 2), generator=factory.generator, device="cpu").to(factory.device)
    for primitive, inputs in ("compute_pair_features", [parts]), ("convolve_pairs", [columns, taps]):
        yield primitive, *inputs, pairs, factory.allocate_output(len(pairs), _FEATURES)
        d_features = factory.sample_normal(len(pairs), _FEATURES)
        d_inputs = [factory.sample_normal(*x.shape, fp32=True) for x in inputs]
        yield f"{primitive}_backward", *inputs, pairs, d_features, *d_inputs


def list_primitive_calls(device: torch.device, dtype: torch.dtype, tested_dtype: torch.dtype) -> list[PrimitiveCall]:
    """Return the calls of all primitives, on `device` in `dtype`, with input values rounded to `tested_dtype`."""
    factory = _InputFactory(device, dtype, tested_dtype)
    matmuls: list[PrimitiveCall] = [
        ("compute_matmul", factory.sample_normal(n, k), factory.sample_normal(k, n), factory.allocate_output(n, n))
        for n, k in ((64, _FEATURES), (520, 80))
    ]
    return [*matmuls, *_generate_graph_calls(factory), *_generate_cell_calls(factory), *_generate_pair_calls(factory)]


def _run_primitive(backend: Backend, primitive: str, *arguments: Any) -> list[Tensor]:
    """Call `primitive`, and return all tensors of `arguments` on the CPU, so that a modified input is detected too."""
    getattr(backend, primitive)(*arguments)
    return [x.cpu() for x in tree_leaves(arguments) if isinstance(x, Tensor)]


def uses_tf32(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether matmuls in `dtype` on `device` may use TF32."""
    return device.type == "cuda" and base.allows_tf32(dtype)


def check_backend(backend: Backend, device: torch.device, dtype: torch.dtype) -> CheckResult:
    """Test every primitive of `backend` on `device` in `dtype`.

    The expected values come from the reference backend in float64 on the CPU. The baseline of the accuracy rule is the
    reference backend on `device` in `dtype`.
    """
    epsilon = torch.finfo(torch.float16 if uses_tf32(device, dtype) else dtype).eps
    errors, failures = [], []
    targets = (device, dtype), (device, dtype), (torch.device("cpu"), torch.float64)
    for call, *reference_calls in zip(*(list_primitive_calls(*target, dtype) for target in targets), strict=True):
        baseline, expected = (_run_primitive(REFERENCE, *reference_call) for reference_call in reference_calls)
        try:
            actual = _run_primitive(backend, *call)
        except Exception as exception:  # the self-test exists to detect a broken driver or compiler
            return CheckResult(torch.nan, " ".join(f"{call[0]} raised {exception!r}".split())[:300])
        for tensors in zip(actual, baseline, expected, strict=True):
            error = measure_error(*tensors, epsilon)
            errors.append(error.measured)
            if not error.is_within_tolerance:
                failures.append(f"{call[0]} has error {error.measured:.1e}, above the tolerance {error.tolerance:.1e}")
    return CheckResult(max(errors), failures[0] if failures else None)
