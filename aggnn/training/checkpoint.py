"""The checkpoint file: the latest weights, the optimizer state and the training progress.

It stores no random state, because every step derives its seed from the run's seed and the step number.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from aggnn.errors import InputError
from aggnn.run.directory import read_tensors, write_tensors

_OPTIMIZER_PREFIX = "optimizer."


class TrainingProgress(msgspec.Struct):
    """The position within `stage`, in steps, its best validation score, and the state of the fp16 loss `scaler`."""

    stage: Literal["detector", "graph"]
    step: int = 0
    validated_step: int = msgspec.field(default=0, name="validated")
    best_score: float | None = msgspec.field(default=None, name="best")
    best_step: int = 0
    scaler: dict[str, Any] = {}


@dataclass
class Checkpoint:
    """The state from which training continues. At the start of a stage, `weights` and `optimizer_state` are empty."""

    progress: TrainingProgress
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer_state: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> "Checkpoint":
        """Read the file that `write_checkpoint` wrote to `path`, or raise `InputError`."""
        tensors, header = read_tensors(path)
        try:
            progress = msgspec.json.decode(header.get("progress", ""), type=TrainingProgress)
        except msgspec.DecodeError:
            raise InputError(f"{path}: not a checkpoint of `aggnn train`; restore the original file") from None
        optimizer_state = {name: tensors.pop(name) for name in list(tensors) if name.startswith(_OPTIMIZER_PREFIX)}
        return cls(progress, tensors, optimizer_state)


def write_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, progress: TrainingProgress) -> None:
    """Write the states of `model` and `optimizer` to `path` atomically, with `progress` in the file's header."""
    optimizer_state = {
        f"{_OPTIMIZER_PREFIX}{index}.{name}": value
        for index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
        if value is not None
    }
    write_tensors(path, model.state_dict() | optimizer_state, {"progress": msgspec.json.encode(progress).decode()})


def load_optimizer_state(optimizer: Optimizer, tensors: dict[str, Tensor]) -> None:
    """Load `tensors`, the `optimizer_state` of a `Checkpoint`, into `optimizer`."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, value in tensors.items():
        index, name = key.removeprefix(_OPTIMIZER_PREFIX).split(".")
        # A fused optimizer needs the state in its parameter's memory format, which is channels-last in the backbone.
        state[int(index)][name] = torch.empty_like(parameters[int(index)] if value.dim() else value).copy_(value)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
