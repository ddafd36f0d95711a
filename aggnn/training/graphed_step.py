"""The graph stage's forward and backward pass on cached features, as a CUDA graph over padded batches."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from aggnn.config import GraphStage
from aggnn.model.regions import Regions
from aggnn.runtime.cuda_graphs import GraphedFunction, round_to_bucket
from aggnn.runtime.device_config import DeviceConfig
from aggnn.runtime.profiling import record_range
from aggnn.training.losses import GraphLoss, MicroBatch
from aggnn.training.pair_sampling import GraphTargets, sample_targets

# Bucket sizes are powers of two, starting here. Smaller sizes are no faster on a GPU.
_MIN_NODES, _MIN_PAIRS, _MIN_IMAGE_NODES = 128, 256, 32
# Above these sizes, padding costs more than the kernel launches that a graph saves.
_MAX_NODES, _MAX_PAIRS = 512, 4096


class PaddedBatch(NamedTuple):
    """A padded micro-batch as NumPy arrays. Padding nodes form separate images, and all padding has zero weight."""

    max_nodes: int
    arrays: dict[str, NDArray[Any]]  # the fields of `Regions` and of `GraphTargets`


def _pad_micro_batch(stage: GraphStage, predicate_count: int, micro_batch: MicroBatch) -> PaddedBatch | MicroBatch:
    """Sample the targets of `micro_batch` and pad it to bucket sizes, or return it unchanged if it is too large."""
    regions = micro_batch.batch.cached_regions
    assert regions is not None
    node_count, counts = len(regions.boxes), regions.counts
    if node_count > _MAX_NODES or sum(min(n * (n - 1), stage.pairs) for n in counts) > _MAX_PAIRS:
        return micro_batch
    matches = regions.order.split(counts)
    targets = sample_targets(micro_batch.batch.graphs, matches, micro_batch.rngs, stage, predicate_count)
    node_slots, pair_slots = round_to_bucket(node_count, _MIN_NODES), round_to_bucket(len(targets.pairs), _MIN_PAIRS)
    max_nodes = round_to_bucket(regions.max_nodes, _MIN_IMAGE_NODES)

    image_slots = round_to_bucket(len(counts), stage.micro_batch) + node_slots // max_nodes
    lengths = {"offsets": image_slots + 1, "thumbnails": image_slots, "node_weights": node_slots, "dataset_index": 1}
    fill_values: dict[str, ArrayLike] = {
        "boxes": (0, 0, 1, 1),
        "extents": 1,
        "canvas_extents": 1,
        "image_indices": len(counts) + np.arange(node_slots - node_count) // max_nodes,
        "offsets": np.minimum(node_count + max_nodes * np.arange(1, image_slots - len(counts) + 1), node_slots),
        # Padding pairs are spread over the nodes, because a kernel sums each node's pairs sequentially.
        "pairs": np.arange(len(targets.pairs), pair_slots)[:, None] % node_slots,
    }
    arrays = {}
    for tensors, row_count in (regions.get_tensors(), node_slots), (targets._asdict(), pair_slots):
        for name, tensor in tensors.items():
            rows = tensor.numpy()
            arrays[name] = padded = np.empty((lengths.get(name, row_count), *rows.shape[1:]), rows.dtype)
            padded[: len(rows)], padded[len(rows) :] = rows, fill_values.get(name, 0)
    return PaddedBatch(max_nodes, arrays)


class GraphedStep:
    """Replays the forward and backward pass of `criterion`. It bypasses DDP, so it needs a single process."""

    def __init__(self, criterion: GraphLoss, device_config: DeviceConfig, scaler: torch.GradScaler | None) -> None:
        self._criterion, self._device_config, self._scaler = criterion, device_config, scaler
        self._parameters = list(criterion.model.graph.parameters())
        self._graphed = GraphedFunction(self._compute_gradients, device_config.device)
        self.pad_batch = partial(_pad_micro_batch, criterion.stage, len(criterion.model.vocabulary.predicates))

    @record_range("replay")
    def __call__(self, micro_batch: PaddedBatch, weight: float) -> dict[str, Tensor]:
        """Add `weight` times the gradient of `micro_batch` to `grad`. Return the losses, valid until the next call."""
        tensors = {name: torch.from_numpy(x) for name, x in micro_batch.arrays.items()}
        losses, gradients = self._graphed(max_nodes=micro_batch.max_nodes, **tensors)
        for parameter, gradient in zip(self._parameters, torch._foreach_mul(gradients, weight), strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return losses

    def _compute_gradients(self, **inputs: Any) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Return the losses and the parameter gradients for `inputs`. This is the captured function."""
        targets = GraphTargets(**{name: inputs.pop(name) for name in GraphTargets._fields})
        with self._device_config.enable_autocast():
            losses = self._criterion.compute_graph_losses(Regions(**inputs), targets)
        total = torch.stack(list(losses.values())).sum()
        scaled = total if self._scaler is None else self._scaler.scale(total)
        # A fused optimizer needs each gradient in its parameter's memory format.
        gradients = [x.contiguous() for x in torch.autograd.grad(scaled, self._parameters)]
        return {name: loss.detach() for name, loss in losses.items()}, gradients
