"""A subset of the C subnodes from which the others are interpolated, so that the cell runs on that subset only."""

from typing import NamedTuple

import torch
from torch import Tensor

from aggnn.model.context.basis import sample_states

_LINEAR_WEIGHT = 1e2  # of the directions in which subnodes first differ, relative to states of order 1
_RIDGE = 1e-9  # bounds the interpolation weights if the states' rank is below the subnode count


class Quadrature(NamedTuple):
    """K subnodes, such that a node's states h [C, H] are approximately `interpolation @ h[subnodes]`."""

    subnodes: Tensor  # [K]
    interpolation: Tensor  # [C, K]


@torch.no_grad()
def find_quadrature(cooccurrence: Tensor, count: int) -> Quadrature:
    """Select `count` subnodes for the matrix `cooccurrence`, on the CPU in fp64.

    The selection is greedy: each subnode explains most of the residual second moments of `sample_states`.
    """
    if cooccurrence.is_meta:  # a placeholder, until a `state_dict` supplies M
        return Quadrature(torch.arange(count, device="cpu"), torch.eye(len(cooccurrence), count, device="cpu"))
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        m = cooccurrence.to("cpu", torch.float32)
        states = sample_states(m, torch.Generator().manual_seed(0)).double()
        linear = torch.linalg.qr(torch.stack([torch.ones(len(m)), m.sum(0), m.sum(1)], 1).double()).Q
        moments = states @ states.T / states.shape[1] + _LINEAR_WEIGHT * len(m) * linear @ linear.T
        moments.diagonal().add_(_RIDGE)
        residual, indices = moments.clone(), list[int]()
        for _ in range(count):
            explained = torch.linalg.vector_norm(residual, dim=1).square() / residual.diagonal()
            explained[indices] = -1
            indices.append(int(explained.argmax()))
            column = residual[indices[-1]].clone()
            residual.addr_(column, column, alpha=-1 / float(column[indices[-1]]))
        return Quadrature(torch.tensor(indices), torch.linalg.solve(moments[indices][:, indices], moments[indices]).T)
