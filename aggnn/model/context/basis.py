"""The low-rank basis of a node's C subnode states, which depends only on the co-occurrence matrix M."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from aggnn.ops.backends.base import CellState
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.steps import FullStep, StepInputs, build_padded_mixes

_WEIGHT_SCALES = (1, 2, 4, 8)  # of the random gate weights, from nearly linear to saturated
_NODES, _HIDDEN, _STEPS = 8, 64, 3
_MIN_SKETCH = 160  # columns of the iterated subspace. Up to half that rank, bases are nested


@torch.no_grad()
def find_basis(cooccurrence: Tensor, rank: int) -> Tensor:
    """Return `sqrt(C) * Q` for an orthonormal Q [C, min(rank, C)], in the dtype and on the device of `cooccurrence`.

    The first column is all ones, and together with the second it spans M's column sums. The others are the leading
    singular vectors of the remaining components of `sample_states`. The search is seeded and runs on the CPU.
    """
    class_count, rank = len(cooccurrence), min(rank, len(cooccurrence))
    if cooccurrence.is_meta:
        return cooccurrence.new_empty(class_count, rank)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        m, generator = cooccurrence.to("cpu", torch.float32), torch.Generator().manual_seed(0)
        columns = torch.stack([torch.ones(class_count, dtype=torch.float64), m.double().sum(0)], 1)
        if rank > 2:
            exact = torch.linalg.qr(columns).Q
            states = sample_states(m, generator).double()
            states -= exact @ (exact.T @ states)
            columns = torch.cat([columns, _compute_singular_vectors(states, max(_MIN_SKETCH, 2 * rank), generator)], 1)
        # Householder QR completes the basis where a zero, uniform or identity M leaves the columns dependent.
        basis = torch.linalg.qr(pad(columns, (0, rank - columns.shape[1]))).Q * class_count**0.5
        basis[:, 0] = 1
    return basis.to(cooccurrence).contiguous()


def sample_states(m: Tensor, generator: torch.Generator) -> Tensor:
    """Run the GLSTM on the matrix `m` with random weights from `generator`, and return its states [C, samples].

    Each column is one hidden unit of one node after one step.
    """

    def draw_normal(std: float, *shape: int) -> Tensor:
        return std * torch.randn(shape, generator=generator, dtype=m.dtype)

    offsets, mixes = torch.tensor([0, _NODES], dtype=torch.int32), build_padded_mixes(REFERENCE, m, m.dtype)
    attention, samples = m.new_empty(2, _NODES, _NODES), []
    for scale in _WEIGHT_SCALES:
        weight = draw_normal(scale / (3 * _HIDDEN) ** 0.5, 4 * _HIDDEN, 3 * _HIDDEN)
        step = FullStep(REFERENCE, weight, draw_normal(0.1, 4 * _HIDDEN), offsets, mixes)
        h = draw_normal(1, _NODES, 1, _HIDDEN).repeat(1, len(m), 1)
        c = torch.zeros_like(h)
        for _ in range(_STEPS):
            REFERENCE.compute_softmax(draw_normal(2, _NODES, _NODES), offsets, attention)
            h_next, c_next = torch.empty_like(h), torch.empty_like(c)
            step.forward(StepInputs(attention, h, c, None, activations=[]), CellState(h_next, c_next))
            h, c = h_next, c_next
            samples.append(h.transpose(0, 1).flatten(1))
    return torch.cat(samples, 1)


def _compute_singular_vectors(states: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` leading left singular vectors of `states` by subspace iteration, in time linear in C."""
    space = torch.randn(len(states), min(count, len(states)), generator=generator, dtype=states.dtype)
    for _ in range(1 if count >= len(states) else 2):
        space = torch.linalg.qr(states @ (states.T @ space)).Q
    reduced = space.T @ states
    return space @ torch.linalg.eigh(reduced @ reduced.T).eigenvectors.flip(1)
