"""The optimization of one stage: data loading, gradient accumulation and the optimizer step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, GradScalerKwargs
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from aggnn.config import Stage
from aggnn.inference.batching import BatchLoader, ImageLoader, ZeroFeatureLoader
from aggnn.run.directory import FineTuningState
from aggnn.runtime import cuda_graphs, distributed
from aggnn.runtime.device_config import DeviceConfig
from aggnn.runtime.profiling import record_range
from aggnn.structures.scene_graph import SceneGraph
from aggnn.training.data_loader import StepLoader
from aggnn.training.datasets import DatasetLoader
from aggnn.training.fine_tuning import get_damped_views
from aggnn.training.graphed_step import GraphedStep, PaddedBatch
from aggnn.training.losses import DetectorLoss, GraphLoss, MicroBatch
from aggnn.training.sharding import BatchShard, ShardDataset

_WARMUP_FRACTION, _MAX_WARMUP_STEPS = 0.1, 500  # of the cosine schedule
_MOMENTUM = 0.9
_ANNOTATION_BATCH_SCALE = 4  # a dataset without images needs little memory, and would otherwise take most steps
_MAX_WORKERS, _MIN_STEPS_FOR_WORKERS = 4, 5000  # spawning the workers takes seconds


class StepResult(NamedTuple):
    """The mean `losses` of a batch, and whether its update `is_applied`, which needs a finite gradient."""

    losses: dict[str, float]
    is_applied: bool


class Trainer:
    """Runs the optimizer steps of one stage, in one process or with DDP.

    Args:
        criterion: The stage's loss. It holds the model and selects the trainable parameters.
        stage: The optimizer, schedule and batch settings.
        graphs: The training images.
        device_config: The device and the precision.
        cache: A loader of precomputed features, or None to decode the images.
        fine_tuning: The inherited weights, whose updates are damped.
    """

    def __init__(
        self,
        criterion: DetectorLoss | GraphLoss,
        stage: Stage,
        graphs: Sequence[SceneGraph],
        device_config: DeviceConfig,
        cache: BatchLoader | None = None,
        fine_tuning: FineTuningState | None = None,
    ) -> None:
        self.criterion, self.stage, self.device_config = criterion, stage, device_config
        self.seed = [criterion.model.settings.seed, isinstance(criterion, GraphLoss)]

        criterion.requires_grad_(False)
        optimizer = _create_optimizer(criterion.get_parameter_groups(), stage)
        self._base_learning_rates = [group["lr"] for group in optimizer.param_groups]
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.damped_views = get_damped_views(criterion.model, fine_tuning) if fine_tuning else []
        self._update_scale = fine_tuning.update_scale if fine_tuning else 1.0
        self.has_new_weights = sum(map(torch.numel, self._parameters)) != sum(map(torch.numel, self.damped_views))

        self.accelerator = _create_accelerator(device_config)
        self._module, self.optimizer = self.accelerator.prepare(criterion, optimizer)
        self._graphed_step: GraphedStep | None = None
        # DDP's hooks would invalidate a capture. On a GPU, torchrun enables DDP even for a single process.
        if isinstance(self._module, DistributedDataParallel):
            self._module.broadcast_buffers = False  # they are constant; Accelerate has only a deprecated argument
        elif isinstance(criterion, GraphLoss) and cache and cuda_graphs.is_enabled(device_config.device):
            self._graphed_step = GraphedStep(criterion, device_config, self.accelerator.scaler)

        vision, has_images = criterion.model.vision, criterion.supervision.label_weights.bool().tolist()
        loaders = ZeroFeatureLoader(vision.feature_width, vision.evidence_width), cache or ImageLoader(vision.transform)
        load = DatasetLoader([loaders[x] for x in has_images])
        batch_scales = [1 if x else _ANNOTATION_BATCH_SCALE for x in has_images]
        pad = self._graphed_step.pad_batch if self._graphed_step else None
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        dataset = ShardDataset(graphs, stage, self.seed, load, rank, world_size, pad, batch_scales)
        self.steps_per_epoch, self.total_steps = dataset.steps_per_epoch, dataset.steps_per_epoch * stage.epochs
        # A graph replay is faster than building its batch, which holds the GIL, so a thread would not help.
        max_workers = _MAX_WORKERS if self._graphed_step and self.total_steps >= _MIN_STEPS_FOR_WORKERS else 0
        thread_count = device_config.loader_thread_count
        self._loader = StepLoader(dataset, 1 if cache else thread_count, min(thread_count, max_workers))

    def load_shards(self, start: int, stop: int) -> Iterator[BatchShard]:
        """Yield this rank's shard for each step in [start, stop)."""
        return self._loader.load_steps(range(start, stop))

    def compute_gradients(self, step: int, shard: BatchShard) -> dict[str, Tensor]:
        """Set each parameter's `grad` to that of the whole batch of `step`, and return the losses of `shard`."""
        seed = np.random.SeedSequence([*self.seed, step, distributed.get_rank()]).generate_state(1).item()
        # `torch.manual_seed` would queue a call and a traceback for each uninitialized device type.
        torch.default_generator.manual_seed(seed)
        if self.device_config.device.type == "cuda":
            torch.cuda.default_generators[self.device_config.device.index].manual_seed(seed)
        self.optimizer.zero_grad()
        totals: dict[str, Tensor] = {}
        for micro_batch in shard.micro_batches:
            with nullcontext() if micro_batch is shard.micro_batches[-1] else self.accelerator.no_sync(self._module):
                # DDP averages over the ranks, but the shards' gradients must be summed.
                losses = self._accumulate_gradients(micro_batch, shard.weight * distributed.get_world_size())
            totals = {name: totals.get(name, 0) + loss * shard.weight for name, loss in losses.items()}
        self.accelerator.unscale_gradients()
        return totals

    def _accumulate_gradients(self, micro_batch: MicroBatch | PaddedBatch, weight: float) -> dict[str, Tensor]:
        """Add `weight` times the gradient of `micro_batch` to the parameters' `grad`, and return its losses."""
        if isinstance(micro_batch, PaddedBatch):
            assert self._graphed_step is not None
            return self._graphed_step(micro_batch, weight)
        losses: dict[str, Tensor] = self._module(micro_batch)
        with record_range("backward"):
            self.accelerator.backward(sum(losses.values()) * weight)
        # A live autograd graph would bind the parameters to this stream, and invalidate the next capture.
        return {name: loss.detach() for name, loss in losses.items()}

    def train_step(self, step: int, shard: BatchShard) -> StepResult:
        """Update the weights with the batch of `step`, of which `shard` is this rank's part."""
        losses = self.compute_gradients(step, shard)
        with record_range("optimizer"):
            parameters = [parameter for parameter in self._parameters if parameter.grad is not None]
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])
            summed = self.accelerator.reduce(torch.stack(list(losses.values())), "sum")
            *values, norm_value = torch.cat([summed, norm[None]]).tolist()  # the step's only host synchronization
            is_finite = math.isfinite(norm_value)
            if is_finite and 0 < self.stage.clip < norm_value:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.stage.clip, norm)
            if is_finite or self.accelerator.scaler is not None:  # a scaler skips the step itself, and lowers its scale
                for group, learning_rate in zip(self.optimizer.param_groups, self._base_learning_rates, strict=True):
                    group["lr"] = learning_rate * self._compute_lr_factor(step)
                previous_weights = [view.clone() for view in self.damped_views]
                self.optimizer.step()
                if previous_weights:
                    torch._foreach_lerp_(self.damped_views, previous_weights, 1 - self._update_scale)
        return StepResult(dict(zip(losses, values, strict=True)), is_finite)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate of the first parameter group at `step`."""
        return float(self._base_learning_rates[0] * self._compute_lr_factor(step))

    def _compute_lr_factor(self, step: int) -> float:
        """Return the learning rate multiplier at `step`: constant, or a linear warmup followed by a cosine decay."""
        if self.stage.schedule == "constant":
            return 1.0
        warmup_steps = min(math.ceil(_WARMUP_FRACTION * self.total_steps), _MAX_WARMUP_STEPS)
        return min((step + 1) / warmup_steps, (1 + math.cos(math.pi * step / self.total_steps)) / 2)


def _create_optimizer(modules: list[tuple[torch.nn.Module, float]], stage: Stage) -> torch.optim.Optimizer:
    """Unfreeze `modules`, each given with its learning rate, and return the optimizer of `stage` for them."""
    groups = [{"params": list(module.requires_grad_().parameters()), "lr": rate} for module, rate in modules]
    if stage.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=_MOMENTUM, weight_decay=stage.weight_decay)
    optimizer_class = torch.optim.Adam if stage.optimizer == "adam" else torch.optim.AdamW
    return optimizer_class(groups, weight_decay=stage.weight_decay, fused=True)


def _create_accelerator(device_config: DeviceConfig) -> Accelerator:
    """Return an `Accelerator` for `device_config`, after resetting the process-wide state of an earlier training."""
    if distributed.get_world_size() == 1:
        AcceleratorState._reset_state(reset_partial_state=True)
    handlers = [DistributedDataParallelKwargs(find_unused_parameters=True), GradScalerKwargs(init_scale=2.0**12)]
    return Accelerator(
        cpu=device_config.device.type == "cpu",
        device_placement=False,
        mixed_precision="no" if device_config.precision == "fp32" else device_config.precision,
        gradient_accumulation_steps=1,
        kwargs_handlers=handlers,
    )
