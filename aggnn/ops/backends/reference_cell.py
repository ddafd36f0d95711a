"""Eq. 3 and its gradient for the reference backend, computed in place on blocks of nodes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from aggnn.ops.backends.base import CellState, get_accumulator_dtype
from aggnn.ops.backends.chunking import split_into_blocks

_sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def broadcast_matmul(matrix: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `matrix @ x[i]` for every i. `torch.matmul` would copy `x` to fold the batch into one GEMM."""
    return torch.bmm(matrix.expand(len(x), -1, -1), x, out=out)


class LstmBlock:
    """The `gates` [n, C, 4H] of a block of nodes and a `workspace` [3, n, C, H], both in the accumulator dtype."""

    def __init__(self, gates: Tensor, workspace: Tensor, bias: Tensor) -> None:
        self.gates, self.workspace, self.bias = gates, workspace, bias
        self.class_count = gates.shape[1]

    @staticmethod
    def iterate_blocks(x: Tensor, class_count: int, bias: Tensor) -> Iterator[tuple[slice, "LstmBlock"]]:
        """Yield each block's slice of the rows of `x`, and its buffers.

        All blocks share one allocation: on a CPU, the page faults of new ones would cost as much as the arithmetic.
        """
        blocks, bias = split_into_blocks(x, class_count * len(bias)), bias.to(get_accumulator_dtype(bias.dtype))
        shape = blocks[-1].stop - blocks[-1].start, class_count  # the last block is the longest
        gates, workspace = bias.new_empty(*shape, len(bias)), bias.new_empty(3, *shape, len(bias) // 4)
        for rows in blocks:
            count = rows.stop - rows.start
            yield rows, LstmBlock(gates[:count], workspace[:, :count], bias)

    def load_gates(self, gates: Tensor) -> None:
        """Set the block's gates to `gates` plus the bias."""
        torch.add(gates, self.bias, out=self.gates)

    def expand_factors(self, read: Tensor, factors: Tensor) -> None:
        """Set the block's gates to `read @ factors[i]` plus the bias."""
        read = read[: self.class_count, : factors.shape[1]]
        if factors.dtype == self.gates.dtype:
            broadcast_matmul(read, factors, self.gates).add_(self.bias)
        else:
            self.load_gates(broadcast_matmul(read, factors))

    def _activate_gates(self, c: Tensor | None) -> Tensor:
        """Apply the gates' activation functions in place, and return the next c."""
        i, f, g, o = self.gates.chunk(4, -1)
        o.sigmoid_()
        c_next = torch.mul(i.sigmoid_(), g.tanh_(), out=self.workspace[0])
        return c_next if c is None else c_next.addcmul_(f.sigmoid_(), c)

    def _normalize_basis(self, write: Tensor, rank: int) -> Tensor:
        return write[: self.class_count, :rank].to(self.gates.dtype) / self.class_count

    def forward(self, c: Tensor | None, write: Tensor | None, pool: Tensor | None, out: CellState) -> None:
        """Fill `out` from the block's gates, as `Backend.compute_factored_cell` specifies."""
        c_next = self._activate_gates(c)
        if out.c is not None:
            out.c.copy_(c_next)
        h = c_next.tanh_().mul_(self.gates.chunk(4, -1)[3])
        if out.h is not None:
            out.h.copy_(h if write is None else broadcast_matmul(self._normalize_basis(write, out.h.shape[1]).T, h))
        if out.pooled is not None and pool is not None:
            out.pooled.copy_(h.mul_(pool[:, None]).mean(1))

    def backward(
        self, c: Tensor | None, write: Tensor | None, pool: Tensor | None, d_out: CellState, d_c: Tensor | None
    ) -> None:
        """Fill `d_c` from `d_out`, and overwrite the block's gates with their gradient."""
        tanh_c, d_h, d_cell = self._activate_gates(c).tanh_(), self.workspace[1], self.workspace[2]
        i, f, g, o = self.gates.chunk(4, -1)
        if d_out.h is None:
            d_h.zero_()
        elif write is None:
            d_h.copy_(d_out.h)
        else:
            broadcast_matmul(self._normalize_basis(write, d_out.h.shape[1]), d_out.h.to(d_h.dtype), d_h)
        if d_out.pooled is not None and pool is not None:
            d_h.addcmul_(pool[:, None], d_out.pooled[:, None], value=1 / self.class_count)

        _tanh_backward(torch.mul(d_h, o, out=d_cell), tanh_c, grad_input=d_cell)
        if d_out.c is not None:
            d_cell += d_out.c
        _sigmoid_backward(d_h.mul_(tanh_c), o, grad_input=o)
        d_i, d_g = torch.mul(d_cell, g, out=d_h), torch.mul(d_cell, i, out=tanh_c)
        _sigmoid_backward(d_i, i, grad_input=i)
        _tanh_backward(d_g, g, grad_input=g)
        if c is None or d_c is None:
            f.zero_()
        else:
            torch.mul(d_cell, f, out=d_c)
            _sigmoid_backward(d_cell.mul_(c), f, grad_input=f)
