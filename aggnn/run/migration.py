"""Migration of runs in format 1, applied in memory. The run directory is not modified."""

import re
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from aggnn.config import TASKS, Settings
from aggnn.data.json_io import read_json
from aggnn.model.calibration import Calibration
from aggnn.structures.scene_graph import Vocabulary

_V1_PREFIXES = {
    "backbone.": "vision.backbone.",
    "detector.": "vision.",
    "graph.encoder.": "graph.context.encoder.",
    "graph.shortcut.look.": "graph.shortcut.appearance.",
    "graph.trust": "graph.frequency_weight",
}


class _RawMetadata(msgspec.Struct):
    """The settings as run.json stores them, without defaults."""

    settings: dict[str, Any]


def migrate_v1_settings(path: Path, settings: Settings, vocabulary: Vocabulary) -> Settings:
    """Return `settings` with the `mirror` value that the run at `path` was trained with, so that it resumes unchanged.

    Release 0.1.0 had no such setting. It flipped images unless a class name in `vocabulary` contained "left" or
    "right".
    """
    if "mirror" in read_json(path, _RawMetadata).settings.get("detector_stage", {}):
        return settings
    mirror = not any(re.search("left|right", name, re.IGNORECASE) for name in vocabulary.classes)
    return replace(settings, detector_stage=replace(settings.detector_stage, mirror=mirror))


def migrate_v1_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename `tensors` to format 2, and add the default calibration.

    The optimizer state needs no renaming: it is keyed by parameter index, which is the same in both formats.
    """
    prefix_pattern = re.compile("^" + "|^".join(map(re.escape, _V1_PREFIXES)))
    renamed = {prefix_pattern.sub(lambda old: _V1_PREFIXES[old[0]], name): tensor for name, tensor in tensors.items()}
    return renamed | {"calibration": torch.tensor([Calibration()] * len(TASKS))}
