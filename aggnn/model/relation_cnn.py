"""The relation CNN of Eq. 12, with its convolution computed once for each node rather than for each pair."""

import torch
from torch import Tensor, nn

from aggnn.errors import InputError
from aggnn.ops.naive import compute_relation_cnn
from aggnn.ops.pair_head import apply_pair_head
from aggnn.ops.validation import apply_autocast, check_tensor


class RelationCNN(nn.Module):
    """Computes `fc(flatten(max_pool(relu(conv(stack([subject, object]))))))`, without the ReLU that follows it.

    The 2 x 2 convolution is the sum of a subject term and an object term. The 1 x 2 pooling uses `ceil_mode`, so that
    it includes the last column.

    Args:
        width: the width of a node's state, at least 2.
        hidden: the output width.
        kernels: the number of convolution kernels.
    """

    def __init__(self, width: int, hidden: int = 500, kernels: int = 16) -> None:
        super().__init__()
        if width < 2:
            raise InputError(f"width must be at least 2, the width of the convolution, got {width}")
        self.width = width
        self.conv = nn.Conv2d(1, kernels, 2)
        self.fc = nn.Linear(kernels * (width // 2), hidden)

    def forward(self, nodes: Tensor, pairs: Tensor) -> Tensor:
        """Compute [P, hidden] from the states `nodes` [N, width] and the subject and object indices `pairs` [P, 2]."""
        assert self.conv.bias is not None
        parameters = self.conv.weight, self.conv.bias, self.fc.weight, self.fc.bias
        if torch.compiler.is_exporting():
            return compute_relation_cnn(nodes, pairs, *parameters)
        nodes, taps, shift, weight, bias = apply_autocast(nodes, *parameters)
        check_tensor("nodes", nodes, ("N", self.width), (weight.dtype,), weight.device)
        check_tensor("pairs", pairs, ("P", 2), (torch.int64,), weight.device)
        return apply_pair_head(*_factorize_convolution(nodes, taps, shift), pairs, weight, bias)


def _factorize_convolution(nodes: Tensor, taps: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Write the convolution of `nodes` with the weight `taps` and the bias `shift` as a matmul.

    Returns:
        Its inputs [N, 2 pooling positions, 3, windows], and its weights [kernels, 2 roles, 3].
    """
    count, width = nodes.shape
    columns = torch.stack([nodes[:, :-1], nodes[:, 1:], torch.ones_like(nodes[:, 1:])], 1)
    if width % 2 == 0:  # the last pooling window has one column, and duplicating it preserves the maximum
        columns = torch.cat([columns, columns[..., -1:]], 2)
    shifts = torch.stack([shift, torch.zeros_like(shift)], 1)
    return columns.view(count, 3, width // 2, 2).permute(0, 3, 1, 2), torch.cat([taps[:, 0], shifts[..., None]], 2)
