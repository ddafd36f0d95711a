"""Planning: resolves and validates the settings and the dataset before training writes any file."""

import logging
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

from aggnn.config import (
    DetectorKind,
    DetectorOption,
    Overrides,
    Preset,
    Settings,
    apply_overrides,
    build_preset_settings,
    flatten_settings,
    parse_detector_option,
)
from aggnn.data.box_diagnostics import is_systematic
from aggnn.data.dataset import SPLITS, Dataset
from aggnn.data.fingerprints import (
    Fingerprint,
    FingerprintHistory,
    compute_fingerprints,
    find_duplicates,
    hash_annotations,
    hash_image_key,
    split_digests,
)
from aggnn.data.json_io import quote_text
from aggnn.data.names import VocabularyMapping, merge_vocabularies
from aggnn.errors import InputError
from aggnn.evaluation.selection import prepare_graphs
from aggnn.inference.batching import get_annotated_boxes
from aggnn.model.vision.owl_files import OwlFiles
from aggnn.run.directory import CHECKPOINT_FILE, FORMAT_VERSION, METADATA_FILE, WEIGHTS_FILE, Run, RunMetadata
from aggnn.structures.scene_graph import BACKGROUND, SceneGraph, Vocabulary
from aggnn.training.datasets import DatasetSpec, open_datasets
from aggnn.training.fine_tuning import build_vocabulary, get_inherited_settings

# These do not affect the learned weights.
_MUTABLE_ON_RESUME = ("detector_stage.micro_batch", "graph_stage.micro_batch", "checkpoint_minutes", "graph.prune")
# A resumed run takes these from run.json, even if `--preset` is passed.
_RESTORED_ON_RESUME = (
    *_MUTABLE_ON_RESUME,
    "detector_stage.mirror",
    "graph.surroundings",
    "graph.centred_boxes",
    "graph.node_scale",
    "graph.label_embedding",
    "graph.rules",
    "graph.tail_boost",
    "graph.mask_unlisted",
    "graph_stage.select_by",
    "vision.bf16",
    "vision.padding",
    "vision.revision",
    "vision.digest",
)
_MIN_FINE_TUNING_STEPS, _MAX_FINE_TUNING_EPOCHS = 150, 40

logger = logging.getLogger("aggnn")


@dataclass(frozen=True)
class TrainingRequest:
    """The arguments of `aggnn train`.

    Attributes:
        data: Each dataset's directory or annotation file.
        output_directory: The run directory.
        images: The image directories that are outside `data`.
        preset: The preset. None takes the settings of the resumed or `init` run, or else "fast".
        overrides: Settings by dotted name, which override the preset.
        init: The run to fine-tune.
        resume: Whether to continue the run in `output_directory`.
    """

    data: Sequence[Path]
    output_directory: Path
    images: Sequence[Path] = ()
    preset: Preset | None = None
    overrides: Overrides = field(default_factory=dict)
    init: Path | None = None
    resume: bool = False


@dataclass(frozen=True)
class TrainingPlan:
    """A validated request.

    Attributes:
        run: The run to write.
        source: The run to fine-tune, or None.
        train_graphs: The training images, with labels in the run's vocabulary.
        val_graphs: The validation images, likewise. A dataset without images has none if another has images.
        datasets: The datasets, by `SceneGraph.dataset_index`.
    """

    run: Run
    source: Run | None
    train_graphs: list[SceneGraph]
    val_graphs: list[SceneGraph]
    datasets: Sequence[DatasetSpec]

    @cached_property
    def image_graphs(self) -> list[SceneGraph]:
        """The `train_graphs` whose images are read."""
        return [graph for graph in self.train_graphs if self.datasets[graph.dataset_index].has_images]

    @cached_property
    def val_node_graphs(self) -> list[SceneGraph]:
        """`val_graphs` without their crowd boxes."""
        return [graph.drop_crowd_boxes() for graph in self.val_graphs]

    @property
    def corrected_names(self) -> tuple[list[str], list[str]]:
        """The names of the classes and of the predicates whose predictions by `source` the annotations correct."""
        vocabulary, state = self.run.metadata.vocabulary, self.run.metadata.fine_tuning
        classes, predicates = (state.corrected_classes, state.corrected_predicates) if state else ((), ())
        return [vocabulary.classes[index] for index in classes], [vocabulary.predicates[index] for index in predicates]

    @property
    def supervised_datasets(self) -> list[DatasetSpec]:
        """`datasets`, which also list the names that their corrections removed."""
        classes, predicates = self.corrected_names
        corrected = Vocabulary((BACKGROUND, *classes), (BACKGROUND, *predicates))
        return [x._replace(vocabulary=merge_vocabularies([x.vocabulary, corrected])) for x in self.datasets]


def create_plan(request: TrainingRequest) -> TrainingPlan:
    """Resolve the settings of `request`, and load and filter its datasets. Raise `InputError` if either is invalid."""
    check_output_directory(request)
    directory = request.output_directory
    previous = Run.from_directory(directory) if (directory / METADATA_FILE).exists() else None
    stored = previous.metadata if previous else None
    if request.resume and stored is None:
        logger.warning("%s has no run to resume; starting a new one", directory)
    source = None if request.init is None else Run.from_directory(request.init)
    settings = _resolve_settings(request, stored, source)
    if settings.vision.detector_kind is DetectorKind.OPEN_VOCABULARY:
        settings = apply_overrides(settings, OwlFiles(settings.vision).pinned_settings)

    opened = open_datasets(request.data, request.images, stored.vocabulary if stored else None, settings.photographs)
    datasets, specs = [dataset for dataset, _ in opened], [DatasetSpec(x.vocabulary, flag) for x, flag in opened]
    vocabulary = stored.vocabulary if stored else build_vocabulary(source, [x.vocabulary for x in datasets])
    train_graphs, val_graphs = (_load_split(opened, split, settings, vocabulary) for split in ("train", "val"))
    digest = hash_annotations([*train_graphs, *val_graphs])
    if previous is not None:
        settings = _check_resumable(previous, settings, "graph_stage.epochs" in request.overrides, datasets, digest)
        if previous.metadata.is_fine_tuned and source is None and not (directory / CHECKPOINT_FILE).exists():
            raise InputError(f"{directory} was interrupted before it copied the weights of --init; pass --init again")
    fingerprints = {
        split: [entry for x in datasets for entry in compute_fingerprints(x, x.splits.get(split, []))]
        for split in SPLITS
    }
    # A resumed run keeps its training images, even if the test split has changed.
    excluded = stored.excluded_indices if stored else _find_held_out_images(datasets, fingerprints)
    indices = sorted(set(range(len(train_graphs))).difference(excluded))
    trainable = _filter_trainable({index: train_graphs[index] for index in indices}, settings)
    fingerprints["train"] = [fingerprints["train"][index] for index in trainable]
    if stored is None and source is not None and source.metadata.settings.graph_stage.epochs:
        settings = _extend_epochs(settings, request.overrides, len(trainable))
    is_validated = [spec.has_images or not settings.photographs for spec in specs]
    val_mask = [is_validated[graph.dataset_index] for graph in val_graphs]
    history = _build_history(datasets, fingerprints, val_mask, settings, previous, source)
    is_fine_tuned, state = (stored.is_fine_tuned, stored.fine_tuning) if stored else (source is not None, None)
    metadata = RunMetadata(FORMAT_VERSION, settings, vocabulary, digest, is_fine_tuned, history, state, excluded)
    val_graphs = list(compress(val_graphs, val_mask))
    return TrainingPlan(Run(directory, metadata), source, list(trainable.values()), val_graphs, specs)


def check_output_directory(request: TrainingRequest) -> None:
    """Raise `InputError` if training would overwrite files in the output directory of `request`."""
    directory = request.output_directory
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--out must be a directory, got the file {directory}")
    if (directory / METADATA_FILE).exists():
        if not request.resume:
            raise InputError(f"{directory} already contains a run; add --resume to continue it, or change --out")
    elif existing := [name for name in (WEIGHTS_FILE, CHECKPOINT_FILE) if (directory / name).exists()]:
        raise InputError(f"{directory} already contains {existing[0]}, which training would overwrite; change --out")


def _resolve_settings(request: TrainingRequest, stored: RunMetadata | None, source: Run | None) -> Settings:
    """Merge, in increasing precedence: the preset, the resumed run's `stored` values, `source`, and the overrides."""
    preset, overrides = request.preset or "fast", request.overrides
    if stored is not None and (request.preset is None or stored.is_fine_tuned):
        return apply_overrides(stored.settings, overrides)
    has_images = overrides.get("photographs", True) is not False
    detector: DetectorOption = has_images
    if source is not None and (vision := source.metadata.settings.vision).detector_kind is not DetectorKind.FASTER_RCNN:
        detector = vision.detector if request.preset is None or vision.has_detector else detector
    detector = overrides.get("vision.detector", detector)
    if source is not None and os.path.isdir(name := parse_detector_option(detector)[1]):
        detector = os.path.realpath(name)  # the source run stores the resolved path
    base = build_preset_settings(preset, detector, has_images)
    defaults: dict[str, Any] = {"vision.pretrained": overrides.get("vision.backbone", base.vision.backbone) != "tiny"}
    if stored is not None:
        defaults |= {name: flatten_settings(stored.settings)[name] for name in _RESTORED_ON_RESUME}
    if source is not None:
        defaults |= get_inherited_settings(source, detector, include_graph=request.preset is None)
        if source.metadata.settings.photographs and not has_images:
            raise InputError(f"--init {source.directory} would unlearn its image features; remove --no-photographs")
    if len(request.data) > 1 and stored is None:
        defaults["graph.mask_unlisted"] = True
    settings = apply_overrides(base, defaults | dict(overrides))
    if settings.graph.context != "glstm" and {"graph.attention", "graph.rank"} & overrides.keys():
        raise InputError(f"--attention and --rank require --context glstm, got {settings.graph.context}; remove them")
    return settings


def _load_split(
    opened: Sequence[tuple[Dataset, bool]], split: str, settings: Settings, vocabulary: Vocabulary
) -> list[SceneGraph]:
    """Return the graphs of `split` in the `opened` datasets, validated for `settings` and relabeled by `vocabulary`."""
    results = []
    for index, (dataset, has_images) in enumerate(opened):
        graphs = prepare_graphs(dataset, split, dataset.get_split(split), settings, requires_images=has_images)
        to_run = VocabularyMapping(dataset.vocabulary, vocabulary)
        results += [replace(to_run(graph), dataset_index=index) for graph in graphs]
    return results


def _list_graphs(datasets: Sequence[Dataset], split: str) -> list[SceneGraph]:
    """Return the stored graphs of `split` in all `datasets`."""
    return [graph for dataset in datasets for graph in dataset.splits.get(split, [])]


def _format_directories(datasets: Sequence[Dataset]) -> str:
    return " + ".join(str(dataset.directory) for dataset in datasets)


def _extend_epochs(settings: Settings, overrides: Overrides, image_count: int) -> Settings:
    """Raise the epochs of each stage on cached features, so that fine-tuning on `image_count` images has enough steps.

    The target is `_MIN_FINE_TUNING_STEPS`, within `_MAX_FINE_TUNING_EPOCHS`. Epochs in `overrides` are not changed.
    """
    is_detector_frozen = settings.vision.detector_kind is DetectorKind.OPEN_VOCABULARY
    for name, stage, is_cached in (
        ("detector_stage.epochs", settings.detector_stage, is_detector_frozen),
        ("graph_stage.epochs", settings.graph_stage, settings.graph_stage.uses_feature_cache),
    ):
        if is_cached and stage.epochs and name not in overrides:
            epochs = math.ceil(_MIN_FINE_TUNING_STEPS / math.ceil(image_count / stage.batch))
            settings = apply_overrides(settings, {name: max(stage.epochs, min(epochs, _MAX_FINE_TUNING_EPOCHS))})
    return settings


def _check_resumable(
    run: Run, settings: Settings, sets_epochs: bool, datasets: Sequence[Dataset], annotations_digest: str
) -> Settings:
    """Return the settings with which `run` continues: `settings`, with more epochs only if it `sets_epochs`.

    Raises:
        InputError: Another setting, or the `annotations_digest` of `datasets`, differs from that of `run`.
    """
    stored = flatten_settings(run.metadata.settings)
    epochs, detector_epochs = settings.graph_stage.epochs, stored["detector_stage.epochs"]
    if sets_epochs and epochs >= stored["graph_stage.epochs"] > 0:
        stored["graph_stage.epochs"] = epochs
        has_graph_stage = (run.directory / WEIGHTS_FILE).exists() and not run.read_weights()[1].startswith("detector")
        if has_graph_stage and settings.detector_stage.epochs == epochs:  # `--epochs` names the finished stage too
            settings = apply_overrides(settings, {"detector_stage.epochs": detector_epochs})
    advice = "or start a new run in another directory" + " with --init" * (run.directory / WEIGHTS_FILE).exists()
    for name, value in flatten_settings(settings).items():
        if value != stored[name] and name not in _MUTABLE_ON_RESUME:
            raise InputError(f"{run.directory} has {name} = {stored[name]}, got {value}; resume it unchanged, {advice}")
    if annotations_digest != run.metadata.annotations_digest:
        cause = f"{run.directory} used other annotations than {_format_directories(datasets)} has"
        raise InputError(f"{cause}; restore them, {advice}")
    return settings


def _find_held_out_images(
    datasets: Sequence[Dataset], fingerprints: Mapping[str, Sequence[Fingerprint]]
) -> tuple[int, ...]:
    """Return the indices of the training images that the val or test split also contains, and log their count."""
    graphs = _list_graphs(datasets, "train")
    duplicates = find_duplicates(fingerprints["train"], [*fingerprints["val"], *fingerprints["test"]])
    if not (indices := tuple(index for index in duplicates if len(graphs[index].labels))):
        return ()
    example = quote_text(graphs[indices[0]].image)
    summary = f"{len(indices):,} of the {len(graphs):,} training images, such as {example}, are also in val or test"
    if not any(len(graphs[index].relations) for index in set(range(len(graphs))).difference(indices)):
        raise InputError(
            f"{_format_directories(datasets)}: {summary}, and the rest have no relation; make the splits disjoint"
        )
    logger.warning("%s, and are excluded from training", summary)
    return indices


def _build_history(
    datasets: Sequence[Dataset],
    fingerprints: Mapping[str, Sequence[Fingerprint]],
    val_mask: Sequence[bool],
    settings: Settings,
    previous: Run | None,
    source: Run | None,
) -> FingerprintHistory:
    """Return the history of the new run: `fingerprints`, plus the history of the `previous` or the `source` run.

    `val_mask` marks the validation images in use. Warn about held-out images of `datasets` that either run has trained
    on. Raise `InputError` if `previous` is resumed on different images.
    """
    digests, parent = [fingerprint.digest for fingerprint in fingerprints["train"]], previous or source
    history = parent.metadata.history if parent else None
    inherited = set(split_digests(history.trained) if history else ())
    new_count = sum(digest not in inherited for digest in digests)
    if previous and history and settings.photographs and is_systematic(new_count, len(digests)):
        raise InputError(
            f"{previous.directory} was trained on other images: {new_count:,} of the {len(digests):,} differ; "
            "pass the original directory with --images, or start a new run in another directory"
        )
    trained = inherited.union(digests)
    for split in ("val", "test"):
        graphs = _list_graphs(datasets, split)
        leaked = [graph for graph, ids in zip(graphs, fingerprints[split], strict=True) if not trained.isdisjoint(ids)]
        if parent and leaked:
            logger.warning(
                f"{parent.directory} has already trained on {len(leaked)} of the {len(graphs)} images of the {split} "
                f"split, such as {quote_text(leaked[0].image)}, so that split's metrics will be too high"
            )
    is_complete = all(fingerprint.file for fingerprint in fingerprints["train"]) and (
        not parent or parent.metadata.has_complete_history or (parent is previous and not parent.metadata.is_fine_tuned)
    )
    validated = (entry.digest if settings.photographs else entry.boxes for entry in fingerprints["val"])
    keys = (hash_image_key(dataset, graph) for dataset in datasets for graph in dataset.splits["val"])
    validated_digests, key_digests = (b"".join(compress(x, val_mask)) for x in (validated, keys))
    return FingerprintHistory(b"".join(sorted(trained)), validated_digests, key_digests, is_complete)


def _filter_trainable(graphs: Mapping[int, SceneGraph], settings: Settings) -> dict[int, SceneGraph]:
    """Return the `graphs` that have a box, without crowd boxes. Log the count of all that training skips or alters."""
    trainable, counts = {}, Counter[str]()
    detector_note = ", and hidden from the detector" if settings.vision.has_detector else ""
    for index, original in graphs.items():
        graph = original.drop_crowd_boxes()
        counts["crowd boxes with no relation are skipped"] += len(original.labels) - len(graph.labels)
        counts["images with no box are skipped"] += not len(graph.labels)
        if len(graph.labels):
            trainable[index], boxes = graph, get_annotated_boxes(graph)
            counts["self-relations are skipped"] += int((graph.relations[:, 0] == graph.relations[:, 2]).sum())
            counts["out-of-bounds boxes are clipped"] += int((boxes.boxes_xyxy != boxes.clip_to_image()).any(1).sum())
            counts[f"boxes with no area are enlarged{detector_note}"] += int((~boxes.has_area()).sum())
    for message, count in (+counts).items():
        logger.warning("in training, %s: %d", message, count)
    return trainable
