"""The run directory: metadata in JSON and tensors in safetensors, so that loading a run never executes code."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from aggnn.config import Rank, Settings
from aggnn.data.fingerprints import FingerprintHistory
from aggnn.data.json_io import read_json
from aggnn.data.statistics import LabelStatistics
from aggnn.errors import InputError
from aggnn.model.model import SceneGraphModel
from aggnn.model.skip_init import SkipInitMode
from aggnn.run import migration
from aggnn.runtime.files import write_atomically
from aggnn.structures.scene_graph import Vocabulary

FORMAT_VERSION = 2
METADATA_FILE, WEIGHTS_FILE, CHECKPOINT_FILE = "run.json", "model.safetensors", "checkpoint.safetensors"
PSEUDO_LABELS_FILE = "pseudo_labels.safetensors"
_STARTER_DIRECTORY = Path(__file__).parents[1] / "starter"

TrainingStatus = Literal["detector", "detector finished", "graph", "finished"]

logger = logging.getLogger("aggnn")


class FineTuningState(msgspec.Struct, frozen=True):
    """The weights that a run inherited from its `--init` run, and how their updates are damped.

    Attributes:
        shapes: By parameter name, the shape of the leading block that was inherited.
        update_scale: The fraction of each optimizer update that is applied to inherited entries.
        corrected_classes: The classes whose predictions the annotations contradict. Their output rows are not damped.
        corrected_predicates: The same for predicates.
        has_pseudo_labels: Whether training reads `PSEUDO_LABELS_FILE`.
    """

    shapes: dict[str, list[int]]
    update_scale: float = msgspec.field(name="rate")
    corrected_classes: tuple[int, ...] = ()
    corrected_predicates: tuple[int, ...] = ()
    has_pseudo_labels: bool = False


class RunMetadata(msgspec.Struct):
    """The content of run.json.

    Attributes:
        format: The version of the run format.
        settings: The settings of the model and of its training.
        vocabulary: The model's class and predicate names.
        annotations_digest: The digest of the training and validation annotations.
        is_fine_tuned: Whether training started from another run's weights.
        history: The fingerprints of the training and validation images. None in runs of release 0.1.0, and in older
            runs that were trained without images.
        fine_tuning: What was inherited from the `--init` run.
        excluded_indices: The indices in the training split of the images that a held-out split also contains.
    """

    format: int
    settings: Settings
    vocabulary: Vocabulary
    annotations_digest: str = msgspec.field(name="annotations")
    is_fine_tuned: bool = msgspec.field(name="initialised")
    history: FingerprintHistory | None = None
    fine_tuning: FineTuningState | None = msgspec.field(default=None, name="inherited")
    excluded_indices: tuple[int, ...] = msgspec.field(default=(), name="excluded")

    @property
    def has_complete_history(self) -> bool:
        """Whether `history` lists every image that the weights were trained on."""
        if self.history is None:
            return False
        # An older fine-tuned run does not record whether its source had a history.
        return not self.is_fine_tuned if self.history.complete is None else self.history.complete


class _FormatHeader(msgspec.Struct):
    """The one key of run.json that every format has."""

    format: int


@dataclass(frozen=True)
class Run:
    """A run directory and its metadata."""

    directory: Path
    metadata: RunMetadata

    @classmethod
    def from_directory(cls, directory: Path) -> "Run":
        """Read the metadata in `directory`. The path "starter" names the bundled run, unless such a directory exists.

        Raises:
            InputError: `directory` has no valid run.json, or its format is newer than `FORMAT_VERSION`.
        """
        if str(directory) == _STARTER_DIRECTORY.name and not directory.is_dir():
            if not _STARTER_DIRECTORY.is_dir():
                raise InputError("this installation has no starter; reinstall aggnn, or pass a run directory")
            directory = _STARTER_DIRECTORY
        path = directory / METADATA_FILE
        if not path.is_file():
            raise InputError(f"{directory}: not a run directory (no {path.name}); pass one written by `aggnn train`")
        if (version := read_json(path, _FormatHeader).format) not in range(1, FORMAT_VERSION + 1):
            raise InputError(f"{path}: format must be in [1, {FORMAT_VERSION}], got {version}; upgrade aggnn")
        metadata = read_json(path, RunMetadata)
        if version == 1:
            metadata.settings = migration.migrate_v1_settings(path, metadata.settings, metadata.vocabulary)
        return cls(directory, metadata)

    def write_metadata(self) -> None:
        """Write run.json atomically."""
        with write_atomically(self.directory / METADATA_FILE) as temporary_path:
            temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(self.metadata)) + b"\n")

    def write_weights(self, model: SceneGraphModel, status: TrainingStatus) -> None:
        """Store the state of `model` as the run's best weights, with the training `status` in the file's header."""
        write_tensors(self.directory / WEIGHTS_FILE, model.state_dict(), {"stage": status})

    def read_weights(self) -> tuple[dict[str, Tensor], str]:
        """Return the weights with the best validation score, and their `TrainingStatus`."""
        if not (path := self.directory / WEIGHTS_FILE).exists():
            raise InputError(f"{self.directory} has no {path.name}; restore it, or --resume if no epoch has finished")
        tensors, header = read_tensors(path)
        return tensors, header.get("stage", "")

    def load_model(self, rank: Rank | None = None) -> SceneGraphModel:
        """Return the trained model, on the CPU and in evaluation mode. `rank` overrides the encoder's rank.

        Raises:
            InputError: The weights are missing or invalid, the graph stage has not started, or `rank` is invalid.
        """
        tensors, status = self.read_weights()
        if status.startswith("detector"):
            advice = "--resume it" if self.metadata.settings.graph_stage.epochs else "pass it to `train --init`"
            raise InputError(f"{self.directory}: only its detector has been trained; {advice}")
        if status != "finished":
            logger.warning("%s has not finished training; using its best weights so far, unpruned", self.directory)
        model = self.build_model(tensors, self.directory / WEIGHTS_FILE).eval()
        if rank is not None:
            if rank != "full" and not (isinstance(rank, int) and rank >= 2):
                raise InputError(f"rank must be an integer of at least 2 or 'full', got {rank!r}")
            model.graph.context.set_rank(rank)
        return model

    def build_model(self, tensors: Mapping[str, Tensor], source: Path) -> SceneGraphModel:
        """Build the model whose state is `tensors`, without any download. Error messages name the file `source`."""
        settings, vocabulary = self.metadata.settings, self.metadata.vocabulary
        class_count, rank = len(vocabulary.classes), settings.graph.rank
        # Placeholders with the stored shapes, which `load_state_dict` overwrites.
        counts = torch.zeros(max(tensors.get("graph.priors.triplets", torch.empty(0)).numel() - 1, 0))
        cooccurrence, pairs, related = (torch.zeros(class_count, class_count) for _ in range(3))
        statistics = LabelStatistics(cooccurrence, pairs, related, counts.long(), counts)
        basis = None if rank == "full" else torch.ones(class_count, min(rank, class_count))
        with torch.random.fork_rng(devices=[]), SkipInitMode():
            dataset_count = len(tensors.get("graph.dataset_bias", [None]))
            model = SceneGraphModel(settings, vocabulary, statistics, basis=basis, dataset_count=dataset_count)
        _check_weights(source, tensors, model.state_dict())
        model.load_state_dict(tensors)
        return model


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: dict[str, str]) -> None:
    """Write `tensors` to the safetensors file `path` atomically, with `header` and the format version as metadata."""
    header = header | {"format": str(FORMAT_VERSION)}
    with write_atomically(path) as temporary_path:
        # `save_file` would create a file that only its owner can read.
        temporary_path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}, header))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors of the safetensors file `path`, migrated to the current format, and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            tensors, header = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path}: cannot be read ({error}); copy it again from the original run") from None
    # A resumed run can hold files of both formats, so each file records its own.
    return tensors if "format" in header else migration.migrate_v1_tensors(tensors), header


def _check_weights(source: Path, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise `InputError` unless `actual`, read from `source`, has the keys and shapes of `expected`."""
    errors = [f"{name} is missing" for name in expected if name not in actual]
    errors += [f"{name} is unexpected" for name in actual if name not in expected]
    errors += [
        f"{name} has shape {list(actual[name].shape)}, expected {list(tensor.shape)}"
        for name, tensor in expected.items()
        if name in actual and actual[name].shape != tensor.shape
    ]
    if errors:
        suffix = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        raise InputError(f"{source}: {errors[0]}{suffix}; the weights and {METADATA_FILE} must come from the same run")
