"""The parameters of the edge attention, Eq. 5."""

import torch
from torch import Tensor, nn

from aggnn.errors import InputError
from aggnn.limits import MAX_ATTENTION_SLOTS
from aggnn.ops.backends.base import ATTENTION_WIDTH
from aggnn.ops.scorers import SCORERS


class Attention(nn.Module):
    """Holds the parameters that score edge (i, j) from the nodes' pooled states q. The encoder operator applies them.

    Args:
        kind: `slot` scores the k-th node of the image as `output[k] . tanh(hidden(q_i))`. `pairwise` computes
            `output . tanh(hidden(q_i)[:64] + hidden(q_j)[64:])`. `uniform` has no parameters.
        hidden: the width of q.
    """

    def __init__(self, kind: str, hidden: int) -> None:
        super().__init__()
        if not isinstance(kind, str) or kind not in SCORERS:
            raise InputError(f"attention must be one of {', '.join(SCORERS)}, got {kind!r}")
        self.kind = str(kind)
        if kind != "uniform":
            self.hidden = nn.Linear(hidden, ATTENTION_WIDTH * (1 if kind == "slot" else 2))
            shape = (MAX_ATTENTION_SLOTS, ATTENTION_WIDTH) if kind == "slot" else (ATTENTION_WIDTH,)
            self.output = nn.Parameter(torch.empty(shape).uniform_(-(ATTENTION_WIDTH**-0.5), ATTENTION_WIDTH**-0.5))

    def get_parameters(self, max_nodes: int) -> list[Tensor]:
        """Return the parameters in the operator's order, after checking that `kind` supports `max_nodes` nodes."""
        if self.kind == "slot" and max_nodes > MAX_ATTENTION_SLOTS:
            raise InputError(
                f"max_nodes is {max_nodes}, but slot attention takes {MAX_ATTENTION_SLOTS}: use pairwise attention"
            )
        return [] if self.kind == "uniform" else [self.hidden.weight, self.hidden.bias, self.output]

    def extra_repr(self) -> str:
        return self.kind
