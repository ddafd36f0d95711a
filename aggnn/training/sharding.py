"""The assignment of images to steps and to ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch.utils.data import Dataset

from aggnn.config import Stage
from aggnn.inference.batching import BatchLoader
from aggnn.runtime.prefetch import iterate_batches
from aggnn.structures.scene_graph import SceneGraph
from aggnn.training.graphed_step import PaddedBatch
from aggnn.training.losses import MicroBatch


@dataclass(frozen=True)
class BatchShard:
    """One rank's part of a batch, as `micro_batches`, and the `weight` of each image's loss."""

    micro_batches: Sequence[MicroBatch | PaddedBatch]
    weight: float


@dataclass(frozen=True)
class ShardDataset(Dataset[BatchShard]):
    """Maps a step to this rank's shard of its batch. It holds no model and uses no device, so a worker can run it.

    Attributes:
        graphs: The training images.
        stage: The settings that give the batch and micro-batch sizes.
        seed: The entropy for the shuffle and for each image's generator.
        load_batch: Loads the images or cached features of a micro-batch.
        rank: The rank of this process.
        world_size: The number of processes.
        pad_batch: Pads a micro-batch for a CUDA graph, or None.
        batch_scales: For each dataset, the factor on the batch and micro-batch sizes.
    """

    graphs: Sequence[SceneGraph]
    stage: Stage
    seed: Sequence[int]
    load_batch: BatchLoader
    rank: int
    world_size: int
    pad_batch: Callable[[MicroBatch], MicroBatch | PaddedBatch] | None
    batch_scales: Sequence[int] = (1,)
    _batches_by_epoch: dict[int, list[list[int]]] = field(default_factory=dict)  # holds the latest epoch

    @cached_property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch. The last one of each dataset may be smaller."""
        return len(self._get_batches(0))

    def _get_batches(self, epoch: int) -> list[list[int]]:
        """Return the image indices of each batch of `epoch`. A batch comes from one dataset, and they alternate."""
        if (batches := self._batches_by_epoch.get(epoch)) is None:
            batches, open_batches = [], dict[int, list[int]]()
            for index in np.random.default_rng([*self.seed, epoch]).permutation(len(self.graphs)).tolist():
                dataset_index = self.graphs[index].dataset_index
                if dataset_index not in open_batches:
                    batches.append(open_batches.setdefault(dataset_index, []))
                open_batches[dataset_index].append(index)
                if len(open_batches[dataset_index]) == self.stage.batch * self.batch_scales[dataset_index]:
                    del open_batches[dataset_index]
            self._batches_by_epoch.clear()
            self._batches_by_epoch[epoch] = batches
        return batches

    def __getitem__(self, step: int) -> BatchShard:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        indices = self._get_batches(epoch)[batch_index]
        scale = self.batch_scales[self.graphs[indices[0]].dataset_index]
        local_indices = indices[self.rank :: self.world_size]
        # A rank with no image must still join the all-reduce, so it takes one with weight 0.
        groups = iterate_batches(local_indices or indices[:1], self.stage.micro_batch * scale)
        weight = 1 / len(indices) if local_indices else 0.0
        return BatchShard([self._load_micro_batch(group, epoch) for group in groups], weight)

    def _load_micro_batch(self, indices: Sequence[int], epoch: int) -> MicroBatch | PaddedBatch:
        """Load the images at `indices`, each with a generator that is seeded by `epoch` and its index."""
        batch = self.load_batch([self.graphs[index] for index in indices])
        micro_batch = MicroBatch(batch, [np.random.default_rng([*self.seed, epoch, index + 1]) for index in indices])
        return micro_batch if self.pad_batch is None else self.pad_batch(micro_batch)
