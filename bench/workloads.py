"""The step, the encoder and the pair head on seeded random data, for each implementation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

import aggnn
from aggnn.model.context import glstm
from aggnn.model.context.basis import find_basis
from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops import naive
from aggnn.ops.self_test.accuracy import compute_relative_error
from bench import baselines

CLASSES, STEPS, RANK, SUBNODES = 151, 3, 16, 32
HEAD_WIDTH = 1540

SHAPES = {  # boxes in each image
    "1x12": (12,),
    "8x25": (25,) * 8,
    "8x64": (64,) * 8,
    "8x256": (256,) * 8,
    "ragged": (5, 18, 11, 37, 8, 14, 3, 17),  # 14 on average, with a long tail, as in VG150
    "1x64": (64,),
    "16x7": (7,) * 16,
    "2x60": (60,) * 2,
    "4x33": (33,) * 4,
    "24x5": (5,) * 24,
    "7x61": (61,) * 7,
}
UNFACTORED = ("eager", "compiled", "gemm")
BASELINE = "compiled factored"
# The baseline is the fastest of these modes of torch.compile. The last two use CUDA graphs.
BASELINE_MODES = {
    BASELINE: "max-autotune-no-cudagraphs",
    f"{BASELINE} (reduce-overhead)": "reduce-overhead",
    f"{BASELINE} (max-autotune)": "max-autotune",
}
FACTORED = {  # plain PyTorch with the encoder's approximations
    **dict.fromkeys(["factored", *BASELINE_MODES], glstm.run_factored_encoder),
    f"{BASELINE} on our matmul": partial(glstm.run_factored_encoder, linear=baselines.apply_backend_linear),
}


@dataclass(frozen=True)
class Case:
    """The inputs that all implementations in one comparison have in common."""

    operator: str  # step, encoder or head
    shape: str
    dtype: str
    backward: bool
    graph: bool = False  # replayed from a CUDA graph
    hidden: int = 512

    @property
    def sizes(self) -> tuple[int, ...]:
        return SHAPES[self.shape]


@dataclass
class Workload:
    function: Callable[[], Sequence[Tensor]]
    leaves: list[Tensor]  # what backward differentiates
    output_gradients: list[Tensor]  # the gradients of the outputs
    pack_results: Callable[[list[Tensor]], list[Tensor]] = (
        list  # removes padding, so that implementations can be compared
    )

    def run_passes(self, backward: bool) -> list[Tensor]:
        """Return the outputs, followed by the gradients if `backward` is set."""
        with torch.set_grad_enabled(backward):
            outputs = self.function()
        gradients = torch.autograd.grad(outputs, self.leaves, self.output_gradients) if backward else ()
        return [*(y.detach() for y in outputs), *gradients]


@cache
def _generate_statistics() -> tuple[Tensor, Tensor]:
    """Return M and its basis, for images whose labels follow Zipf's law within one of several scenes."""
    random = np.random.default_rng(0)
    scenes = random.dirichlet(30 / np.arange(1, CLASSES) ** 0.8, 20)
    labels = [1 + random.choice(CLASSES - 1, 12, p=scenes[image % 20]) for image in range(2000)]
    m = aggnn.cooccurrence(labels, CLASSES)
    return m, find_basis(m, 2 * RANK)


class _Batch:
    """Random tensors with one row per node: packed for the operators, or padded to [B, n, ...] for the baselines."""

    def __init__(self, case: Case, implementation: str, device: torch.device) -> None:
        torch.manual_seed(0)
        sizes = case.sizes
        self.device, self.dtype, self.hidden = device, getattr(torch, case.dtype), case.hidden
        self.nodes, self.width, self.padded = sum(sizes), max(sizes), implementation in (*UNFACTORED, *FACTORED)
        self.offsets = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)
        present = torch.arange(self.width, device="cpu") < torch.tensor(sizes, device="cpu")[:, None]
        self.ignored = (torch.eye(self.width, dtype=torch.bool, device="cpu") | ~present[:, None]).to(device)
        self.rows = present.flatten().nonzero()[:, 0].to(device)
        self.compile_function: Callable[[Callable], Callable] = lambda function: function
        if implementation.startswith("compiled"):
            torch.compiler.reset()
            self.compile_function = partial(
                torch.compile, mode=BASELINE_MODES.get(implementation, BASELINE_MODES[BASELINE]), dynamic=False
            )

    def create_random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device).to(self.dtype)

    def create_node_tensor(self, *shape: int) -> Tensor:
        x = self.create_random(self.nodes, *shape)
        if not self.padded:
            return x
        images = len(self.ignored)
        return x.new_zeros(images * self.width, *shape).index_copy_(0, self.rows, x).unflatten(0, (images, -1))

    def remove_padding(self, count: int, results: list[Tensor]) -> list[Tensor]:
        """Pack the first `count` of `results`, which have one row per node."""
        return [x.flatten(0, 1)[self.rows] if self.padded and i < count else x for i, x in enumerate(results)]

    def create_encoder(self, rank: int | None, subnodes: int | None = None) -> aggnn.GraphEncoder:
        with torch.device("cpu"):
            m, basis = _generate_statistics()
            torch.manual_seed(1)
            encoder = aggnn.GraphEncoder(m, self.hidden, STEPS, rank=rank, basis=basis, subnodes=subnodes)
            return encoder.to(self.device, self.dtype)


def _build_step(batch: _Batch) -> Workload:
    encoder = batch.create_encoder(None)
    h, c, *output_gradients = (batch.create_node_tensor(CLASSES, batch.hidden) for _ in range(4))
    leaves = [x.requires_grad_() for x in (h, c, batch.create_node_tensor(batch.width), encoder.weight, encoder.bias)]
    step = batch.compile_function(baselines.run_step) if batch.padded else torch.ops.aggnn.glstm_step
    layout = batch.ignored if batch.padded else batch.offsets
    function = partial(step, *leaves[:3], encoder.cooccurrence, *leaves[3:], layout)
    return Workload(function, leaves, output_gradients, partial(batch.remove_padding, 5))


def _build_encoder(batch: _Batch, implementation: str, rank: int | None, subnodes: int | None) -> Workload:
    encoder = batch.create_encoder(rank, subnodes)
    h0, output_gradient = (
        batch.create_node_tensor(batch.hidden).requires_grad_(),
        batch.create_node_tensor(batch.hidden),
    )
    encode, scorer = (
        batch.compile_function(FACTORED.get(implementation, baselines.run_encoder)),
        encoder.attention.get_parameters(batch.width),
    )

    def run_encoder() -> Sequence[Tensor]:
        if batch.padded:
            torch.compiler.cudagraph_mark_step_begin()
            return [encode(encoder, h0, batch.ignored)]
        return encoder(h0, batch.offsets, batch.width)[:1]

    # Every parameter's gradient is computed. Attention's nearly cancel at random weights, so they are not compared.
    return Workload(
        run_encoder,
        [h0, encoder.weight, encoder.bias, *scorer],
        [output_gradient],
        lambda x: batch.remove_padding(2, x[:4]),
    )


def _build_head(batch: _Batch) -> Workload:
    cnn = RelationCNN(HEAD_WIDTH).to(batch.device, batch.dtype)
    pairs = (~torch.eye(batch.nodes, dtype=torch.bool, device="cpu")).nonzero().to(batch.device)
    nodes, literal = (
        batch.create_random(batch.nodes, HEAD_WIDTH).requires_grad_(),
        batch.compile_function(naive.compute_relation_cnn),
    )
    parameters = list(cnn.parameters())
    function = partial(literal, nodes, pairs, *parameters) if batch.padded else partial(cnn, nodes, pairs)
    return Workload(lambda: [function()], [nodes, *parameters], [batch.create_random(len(pairs), cnn.fc.out_features)])


def _build_gemm(batch: _Batch, operator: str) -> Workload:
    """Build the largest GEMM alone: once for the step and the head, and T times for the encoder."""
    rows, inputs, outputs = batch.nodes * CLASSES, 3 * batch.hidden, 4 * batch.hidden
    if operator == "head":
        rows, inputs, outputs = batch.nodes * (batch.nodes - 1), 16 * (HEAD_WIDTH // 2), 500
    x, weight = (
        batch.create_random(rows, inputs).requires_grad_(),
        batch.create_random(outputs, inputs).requires_grad_(),
    )
    count = STEPS if operator == "encoder" else 1
    return Workload(
        lambda: [x @ weight.T for _ in range(count)], [x, weight], [batch.create_random(rows, outputs)] * count
    )


def build_workload(
    case: Case, implementation: str, device: torch.device, rank: int | None = None, subnodes: int | None = None
) -> Workload:
    """Build `case` for an `implementation` in `UNFACTORED` or `FACTORED`, or for a backend, which the caller must
    select.
    """
    batch = _Batch(case, implementation, device)
    if implementation == "gemm":
        return _build_gemm(batch, case.operator)
    if case.operator == "encoder":
        return _build_encoder(batch, implementation, rank, subnodes)
    return _build_step(batch) if case.operator == "step" else _build_head(batch)


def check_results(
    case: Case,
    results: list[Tensor],
    expected_results: list[Tensor],
    rank: int | None = None,
    subnodes: int | None = None,
) -> None:
    """Raise AssertionError if `results` differ from `expected_results`. The tests have a far tighter tolerance."""
    rounding = torch.finfo(getattr(torch, case.dtype)).eps
    # In the head a rounding error can change an argmax, which moves a whole term of the gradient.
    approximation = 7e-3 if subnodes else 1e-3 if rank else 1e-5
    allowed = max(16 * rounding, 3 * rounding**0.5 if case.operator == "head" else approximation)
    errors = [compute_relative_error(x, expected) for x, expected in zip(results, expected_results, strict=True)]
    if not all(error <= allowed for error in errors):
        raise AssertionError(f"{case}: relative errors {errors} against the reference exceed {allowed:.1e}")
