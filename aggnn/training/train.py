"""`aggnn train`: model initialization, the detector stage, the graph stage and threshold fitting."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import filelock
import msgspec
import torch

from aggnn.config import DetectorKind
from aggnn.data.names import find_listed, merge_vocabularies
from aggnn.data.statistics import compute_statistics
from aggnn.errors import InputError
from aggnn.inference.batching import BatchLoader, ZeroFeatureLoader
from aggnn.inference.execution import describe_execution
from aggnn.model.model import SceneGraphModel
from aggnn.run.directory import (
    CHECKPOINT_FILE,
    PSEUDO_LABELS_FILE,
    WEIGHTS_FILE,
    FineTuningState,
    Run,
    read_tensors,
    write_tensors,
)
from aggnn.runtime import distributed
from aggnn.runtime.device_config import DeviceConfig, translate_memory_errors
from aggnn.runtime.files import create_directory, remove_temporary_files
from aggnn.runtime.user_cache import get_cache_directory
from aggnn.training.cache import FeatureCache
from aggnn.training.checkpoint import Checkpoint, TrainingProgress
from aggnn.training.datasets import Supervision, learn_rules
from aggnn.training.fine_tuning import format_names, initialize_from_source
from aggnn.training.losses import DetectorLoss, GraphLoss, PseudoLabels
from aggnn.training.plan import TrainingPlan, TrainingRequest, check_output_directory, create_plan
from aggnn.training.signals import SignalHandler
from aggnn.training.source_predictions import compare_predictions, group_pseudo_labels, predict_with_source
from aggnn.training.stage import StageRunner
from aggnn.training.trainer import Trainer
from aggnn.training.validation import fit_thresholds, validate_detector, validate_graph

_MIN_FASTER_RCNN_IMAGES = 10_000
# The learning rate x steps x feature width that an output row of Faster R-CNN needs to reverse a confident detection.
_RELEARNING_SCALE = 128

logger = logging.getLogger("aggnn")


def run_training(request: TrainingRequest, device_config: DeviceConfig) -> Run:
    """Train or resume the run that `request` describes, on the device of `device_config`, and return it.

    Raises:
        InputError: The request or the dataset is invalid, the output directory is in use, or training diverged.
        TrainingInterruptedError: SIGINT or SIGTERM arrived. The run can be resumed.
    """
    signals = SignalHandler()
    with signals.install_handlers():
        plan = create_plan(request)
        run, settings = plan.run, plan.run.metadata.settings
        if _is_finished(run):
            logger.info("%s has already finished training; raise --epochs to continue it", run.directory)
            return run
        if (path := run.directory / CHECKPOINT_FILE).exists():
            checkpoint = Checkpoint.from_file(path)
            logger.info("resuming the %s stage after step %d", checkpoint.progress.stage, checkpoint.progress.step)
            model = run.build_model(checkpoint.weights, path)
        else:
            model, checkpoint = _initialize_model(plan)
        model.to(device_config.device)
        image_count, execution = len(plan.train_graphs), describe_execution(device_config)
        logger.info("training on %d images and validating on %d, %s", image_count, len(plan.val_graphs), execution)
        if settings.graph_stage.uses_feature_cache and settings.photographs:
            get_cache_directory()  # an unusable one must fail before the detector stage
        is_faster_rcnn = settings.vision.detector_kind is DetectorKind.FASTER_RCNN and settings.vision.pretrained
        if checkpoint.progress.stage == "detector" and is_faster_rcnn and image_count < _MIN_FASTER_RCNN_IMAGES:
            logger.warning(
                f"Faster R-CNN takes hours to train, and is inaccurate with only {image_count} images; for better "
                "graphs in minutes, restart with --detector google/owlvit-base-patch32"
            )
        distributed.wait_for_all_ranks()  # every rank must read the directory before rank 0 writes to it
        with nullcontext() if distributed.get_rank() else _lock_directory(run, request):
            _TrainingPipeline(plan, model, device_config, signals).run_stages(checkpoint)
    logger.info("saved the run in %s", run.directory)
    return run


def _is_finished(run: Run) -> bool:
    """Return whether `run` has finished. Raise `InputError` if it is unfinished and has weights but no checkpoint."""
    if not (run.directory / WEIGHTS_FILE).exists():
        return False
    epochs = run.metadata.settings.graph_stage.epochs
    has_more_epochs = epochs > Run.from_directory(run.directory).metadata.settings.graph_stage.epochs
    if run.read_weights()[1] == ("finished" if epochs else "detector finished") and not has_more_epochs:
        return True
    if not (path := run.directory / CHECKPOINT_FILE).exists():
        raise InputError(f"{path} is missing; restore it, or start a new run with --init {run.directory}")
    return False


def _initialize_model(plan: TrainingPlan) -> tuple[SceneGraphModel, Checkpoint]:
    """Return the initial model and checkpoint of `plan`, and record what was inherited in the run's metadata."""
    metadata, settings = plan.run.metadata, plan.run.metadata.settings
    torch.manual_seed(settings.seed)
    if plan.source is None:
        statistics = compute_statistics(plan.train_graphs, metadata.vocabulary)
        model = SceneGraphModel(
            settings, metadata.vocabulary, statistics, load_pretrained=True, dataset_count=len(plan.datasets)
        )
        learn_rules(model, plan.train_graphs, plan.datasets)
        state, is_detector_ready = None, False
    else:
        model, state, is_detector_ready = initialize_from_source(
            plan.source, metadata, plan.train_graphs, plan.datasets
        )
    metadata.fine_tuning = state
    if not settings.photographs and not (state and any(name.startswith("graph.") for name in state.shapes)):
        model.graph.zero_visual_weights()
    vision, is_frozen = settings.vision, not settings.graph_stage.vision_learning_rate
    needs_detector_stage = vision.has_detector and settings.photographs and not is_detector_ready
    is_detector_random = needs_detector_stage and vision.detector_kind is DetectorKind.FASTER_RCNN
    if is_detector_random and is_frozen and not settings.detector_stage.epochs:
        raise InputError("detector_stage.epochs is 0 for a random detector; raise it, or pass --init or --no-detector")
    if settings.photographs and is_frozen and not (vision.has_detector or vision.pretrained or plan.source):
        raise InputError("graph_stage.vision_learning_rate is 0 for a random backbone; raise it with --config")
    if needs_detector_stage and settings.detector_stage.epochs:
        return model, Checkpoint(TrainingProgress("detector"))
    if not settings.graph_stage.epochs:
        raise InputError("graph_stage.epochs is 0, so there is nothing to train; raise --epochs")
    return model, Checkpoint(TrainingProgress("graph"))


@contextmanager
def _lock_directory(run: Run, request: TrainingRequest) -> Iterator[None]:
    """Create the directory of `run`, hold an exclusive lock on it, and write its metadata."""
    create_directory(run.directory)
    try:
        lock = filelock.FileLock(run.directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{run.directory} is locked by another command; wait for it, or stop it") from None
    with lock:
        check_output_directory(request)  # another command may have written a run since planning
        remove_temporary_files(run.directory)
        if (run.directory / WEIGHTS_FILE).exists() and (stored := run.read_weights())[1] == "finished":
            write_tensors(run.directory / WEIGHTS_FILE, stored[0], {"stage": "graph"})  # it gets more epochs
        run.write_metadata()
        yield


@dataclass
class _TrainingPipeline:
    """Runs the stages of `plan` on `model`, and holds what they share."""

    plan: TrainingPlan
    model: SceneGraphModel
    device_config: DeviceConfig
    signals: SignalHandler

    def run_stages(self, checkpoint: Checkpoint) -> None:
        """Run the stages that remain after `checkpoint`."""
        with translate_memory_errors("lower detector_stage.micro_batch with --config, and --resume"):
            if not checkpoint.weights and self._find_corrections() and self.model.settings.detector_stage.epochs:
                checkpoint.progress.stage = "detector"  # Faster R-CNN would skip this stage if no class is new
            if checkpoint.progress.stage == "detector":
                self._train_detector(checkpoint)
                checkpoint = Checkpoint(TrainingProgress("graph"))
        if self.model.settings.graph_stage.epochs:
            with translate_memory_errors("lower graph_stage.micro_batch with --config, and --resume"):
                self._train_graph(checkpoint)
        # A graph stage that trains the detector needs the pseudo-labels again if it gets more epochs.
        if not distributed.get_rank() and self.model.settings.graph_stage.uses_feature_cache:
            (self.plan.run.directory / PSEUDO_LABELS_FILE).unlink(missing_ok=True)

    @cached_property
    def cache(self) -> FeatureCache:
        """The feature cache. The run owns its shards if it trained the extractor, as no other run can use them."""
        plan, vision = self.plan, self.model.settings.vision
        is_pretrained = vision.detector_name or (vision.pretrained and not vision.has_detector)
        owner = None if is_pretrained or plan.run.metadata.is_fine_tuned else plan.run.directory
        device_config = self.device_config.limit_batch_size(self.model.settings.graph_stage.micro_batch)
        return FeatureCache(self.model, [plan.image_graphs, plan.val_node_graphs], device_config, owner)

    @cached_property
    def pseudo_labels(self) -> PseudoLabels:
        """The pseudo-labels that `_find_corrections` stored in the run directory."""
        run = self.plan.run
        if not (run.metadata.fine_tuning and run.metadata.fine_tuning.has_pseudo_labels):
            return {}
        return group_pseudo_labels(self.plan.image_graphs, read_tensors(run.directory / PSEUDO_LABELS_FILE)[0]["boxes"])

    def _build_supervision(self) -> Supervision:
        return Supervision.from_datasets(self.model, self.plan.supervised_datasets, self.plan.train_graphs)

    def _find_corrections(self) -> bool:
        """Store the corrected names and pseudo-labels of fine-tuning, and return whether any class is corrected."""
        plan, vision, run, state = self.plan, self.model.vision, self.plan.run, self.plan.run.metadata.fine_tuning
        if plan.source is None or state is None or not (self.model.has_detector and self.model.settings.photographs):
            return False
        tensors, status = plan.source.read_weights()
        source = plan.source.build_model(tensors, plan.source.directory).to(self.device_config.device)
        if status.startswith("detector") or not source.has_detector:
            return False
        can_use_cache = vision.cached_map_names and source.settings.vision.digest == vision.settings.digest
        loader = self.cache.load_with_detector_inputs if can_use_cache else None
        device_config = self.device_config.limit_batch_size(self.model.settings.detector_stage.micro_batch)
        predictions = predict_with_source(source, plan.image_graphs, device_config, loader)
        is_listed = find_listed(self.model.vocabulary, merge_vocabularies([x.vocabulary for x in plan.datasets]))[0]
        classes, predicates, rows = compare_predictions(plan.image_graphs, predictions, is_listed)
        run.metadata.fine_tuning = FineTuningState(state.shapes, state.update_scale, classes, predicates, len(rows) > 0)
        if not distributed.get_rank():
            if len(rows):
                write_tensors(run.directory / PSEUDO_LABELS_FILE, {"boxes": rows}, {})
            run.write_metadata()
        distributed.wait_for_all_ranks()
        for names in format_names(*plan.corrected_names):
            logger.info("the annotations correct the predictions of %s; relearning %s", plan.source.directory, names)
        return bool(classes)

    def _train_detector(self, checkpoint: Checkpoint) -> None:
        """Run the detector stage from `checkpoint`."""
        plan, vision, state = self.plan, self.model.vision, self.plan.run.metadata.fine_tuning
        loader = self.cache.load_with_detector_inputs if vision.cached_map_names else None
        criterion = DetectorLoss(self.model, self._build_supervision(), self.pseudo_labels)
        if state and state.corrected_classes and "vision.classifier.cls_score.weight" in state.shapes:
            # Raise the step size of the output rows of new and corrected classes, but not of the inherited weights.
            stage = criterion.stage
            step_count = stage.epochs * math.ceil(len(plan.image_graphs) / stage.batch)
            criterion.learning_rate = max(stage.learning_rate, _RELEARNING_SCALE / (step_count * vision.feature_width))
            update_scale = state.update_scale * stage.learning_rate / criterion.learning_rate
            state = msgspec.structs.replace(state, update_scale=update_scale)
        self._run_stage(criterion, loader, checkpoint, state)
        if not distributed.get_rank():
            plan.run.write_weights(self.model, "detector finished")

    def _train_graph(self, checkpoint: Checkpoint) -> None:
        """Run the graph stage from `checkpoint`, and fit the thresholds."""
        plan, model, stage = self.plan, self.model, self.model.settings.graph_stage
        cache = self.cache if stage.uses_feature_cache and model.settings.photographs else None
        widths = model.vision.feature_width, model.vision.evidence_width
        loader = cache if model.settings.photographs else ZeroFeatureLoader(*widths)
        criterion = GraphLoss(
            model, self._build_supervision(), None if stage.uses_feature_cache else self.pseudo_labels
        )
        self._run_stage(criterion, loader, checkpoint, plan.run.metadata.fine_tuning)
        device_config = self.device_config.limit_batch_size(stage.micro_batch)
        fit_thresholds(model, plan, device_config, cache.load_with_detector_inputs if cache else loader)
        if not distributed.get_rank():
            plan.run.write_weights(model, "finished")
        if cache is not None:
            cache.delete_owned_shards()

    def _run_stage(
        self,
        criterion: DetectorLoss | GraphLoss,
        loader: BatchLoader | None,
        checkpoint: Checkpoint,
        fine_tuning: FineTuningState | None,
    ) -> None:
        """Minimize `criterion` from `checkpoint` on, and load the stage's best weights into the model."""
        plan, device_config = self.plan, self.device_config.limit_batch_size(criterion.stage.micro_batch)
        graphs = plan.train_graphs if isinstance(criterion, GraphLoss) else plan.image_graphs
        trainer = Trainer(criterion, criterion.stage, graphs, device_config, loader, fine_tuning)
        validate = validate_graph if isinstance(criterion, GraphLoss) else validate_detector
        runner = StageRunner(plan, trainer, self.signals, checkpoint)
        runner.run_stage(partial(validate, self.model, plan, device_config, loader))
        self.model.load_state_dict(plan.run.read_weights()[0])
        self.model.zero_grad()
        trainer.accelerator.free_memory()
        distributed.wait_for_all_ranks()  # rank 0 must not replace the weights while another rank reads them
