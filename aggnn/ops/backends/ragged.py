"""Index arithmetic for packed batches in plain PyTorch: the nodes of each image, and the pairs of each node."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aggnn.errors import InputError


def check_offsets(offsets: Tensor, node_count: int, width: int, width_name: str) -> None:
    """Raise `InputError` unless `offsets` ascends from 0 to `node_count` in steps of at most `width`.

    `width_name` is the name of `width` in messages. Only a CPU tensor is checked: reading a GPU tensor would
    synchronize,
    so the kernels return NaN instead.
    """
    if offsets.device.type != "cpu":
        return
    bounds = offsets.tolist()
    if bounds[0] != 0 or bounds[-1] != node_count:
        raise InputError(f"offsets must start at 0 and end at N = {node_count}, got {bounds[0]} and {bounds[-1]}")
    for image, (start, end) in enumerate(pairwise(bounds)):
        if end < start:
            raise InputError(f"offsets must be non-decreasing, got {start} and then {end} for image {image}")
        if end - start > width:
            raise InputError(f"offsets assigns {end - start} nodes to image {image}, but {width_name} is only {width}")


def group_pairs_by_node(pairs: Tensor, node_count: int) -> tuple[Tensor, Tensor]:
    """Group `pairs` [P, 2] by subject (role 0) and by object (role 1), without host synchronization.

    Returns `pair_indices` [2, P] and `node_offsets` [2, node_count + 1], both int64 and contiguous. The pairs in which
    a node has a role are pair_indices[role, node_offsets[role, node] : node_offsets[role, node + 1]], in ascending
    order. A node index outside [0, node_count) is in no group.
    """
    # A radix sort of int32 keys takes half the passes. The clamp keeps an invalid index from wrapping to a valid one.
    keys = pairs.clamp(-1, node_count).T.to(torch.int32, memory_format=torch.contiguous_format)
    sorted_keys, pair_indices = keys.sort(stable=True)
    nodes = torch.arange(node_count + 1, dtype=torch.int32, device=pairs.device)
    return pair_indices, torch.searchsorted(sorted_keys, nodes.expand(2, -1).contiguous())


def are_offsets_valid(offsets: Tensor, node_count: int, max_nodes: int) -> Tensor:
    """Return the result of `check_offsets` as a bool scalar on the device, without synchronizing."""
    sizes = offsets.long().diff()
    return (offsets[0] == 0) & (offsets[-1] == node_count) & ((sizes >= 0) & (sizes <= max_nodes)).all()


class NeighborIndex:
    """Indices into a packed batch, computed without synchronization. They are in range even if `offsets` is invalid."""

    def __init__(self, offsets: Tensor, node_count: int, width: int) -> None:
        bounds = offsets.long()
        sizes = bounds.diff()
        nodes, slots = torch.arange(node_count, device=offsets.device), torch.arange(width, device=offsets.device)
        self.is_valid = are_offsets_valid(bounds, node_count, width)
        self.members = (bounds[:-1, None] + slots).clamp(0, node_count - 1)  # [B, S]: each image's node indices
        self.member_mask = slots < sizes[:, None]  # [B, S]
        self.image = torch.searchsorted(bounds[1:], nodes, right=True).clamp(max=len(sizes) - 1)  # [N]
        self.slot = (nodes - bounds[self.image]).clamp(0, width - 1)  # [N]: each node's index in its image
        self.indices = self.members[self.image]  # [N, S]
        self.edge_mask = self.member_mask[self.image] & (slots != self.slot[:, None])  # [N, S]

    def transpose_blocks(self, x: Tensor) -> Tensor:
        """Transpose each image's n x n block of `x` [N, S], and zero the entries that are not edges."""
        return torch.where(self.edge_mask, x[self.indices, self.slot[:, None]], 0)


class NodeGroup(NamedTuple):
    """The nodes that one batched matmul mixes."""

    rows: slice
    width: int
    pad: Callable[[Tensor], Tensor]  # [nodes, F] -> [images, width, F]
    unpad: Callable[[Tensor], Tensor]


def group_by_image(offsets: Tensor) -> list[NodeGroup]:
    """Return one group for each non-empty image. This reads `offsets` on the host."""
    bounds = pairwise(offsets.tolist())
    return [NodeGroup(slice(a, b), b - a, lambda x: x[None], lambda x: x[0]) for a, b in bounds if b > a]


def group_as_padded_batch(attention: Tensor, offsets: Tensor) -> NodeGroup:
    """Return one group of all images, padded to the width of `attention` [2, N, S], without synchronization."""
    node_count, width = attention.shape[1], min(attention.shape[1:])
    index = NeighborIndex(offsets, node_count, width)
    nan_if_invalid = attention[0, 0, 0]  # NaN if `offsets` is invalid, and otherwise 0
    return NodeGroup(
        slice(None),
        width,
        lambda x: torch.where(index.member_mask[..., None], x[index.members], 0),
        lambda x: x[index.image, index.slot].add_(nan_if_invalid),
    )
