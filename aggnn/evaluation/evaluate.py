"""`aggnn eval`: the metrics of a model on one split, with those of the frequency baseline and of the paper."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aggnn.config import TASKS, Task
from aggnn.data.dataset import Dataset
from aggnn.data.json_io import quote_text
from aggnn.data.names import VocabularyMapping
from aggnn.errors import InputError
from aggnn.evaluation.detection import DetectionScorer
from aggnn.evaluation.external_detections import align_detections
from aggnn.evaluation.inference_loop import compute_context_errors, run_inference
from aggnn.evaluation.paper import get_paper_metrics
from aggnn.evaluation.predictions import open_writer
from aggnn.evaluation.recall import IOU_THRESHOLD, RECALL_KS, Scorer, compute_inclusive_iou, paired_difference
from aggnn.evaluation.report import ReportWriter
from aggnn.evaluation.selection import ImageSelection, select_images
from aggnn.inference.batching import BatchLoader
from aggnn.inference.external_detections import DetectionFile
from aggnn.inference.pipeline import DecodingConfig
from aggnn.inference.postprocessing import InferenceResult
from aggnn.model.model import SceneGraphModel
from aggnn.model.vision.base import OpenVocabularyDetector
from aggnn.run.directory import RunMetadata
from aggnn.runtime import distributed
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.scene_graph import SceneGraph

logger = logging.getLogger("aggnn")


class TaskResult:
    """Accumulates the metrics of one task. `scorer` supplies the vocabulary and the training triplets."""

    def __init__(self, task: Task, scorer: Scorer, selection: ImageSelection, unknown_relation_count: int) -> None:
        self.task, self.selection, self.unknown_relation_count = task, selection, unknown_relation_count
        self.model_scorer, self.baseline_scorer = scorer.create_empty(), scorer.create_empty()
        self.detection_scorer = DetectionScorer() if task == "sgdet" else None
        self.paper_metrics: dict[str, float] | None = None
        self.rank_error: float | None = None
        self._pair_count = self._unpruned_count = self._annotated_pair_count = self._pruned_annotated_count = 0

    def add_image(self, ground_truth: SceneGraph, result: InferenceResult, to_dataset: VocabularyMapping) -> None:
        """Add one image. `to_dataset` maps `result` to the vocabulary of `ground_truth`."""
        self.model_scorer.add_image(ground_truth, to_dataset(result.graph))
        self.baseline_scorer.add_image(ground_truth, result.baseline and to_dataset(result.baseline))
        if self.detection_scorer is not None and result.detections is not None:
            self.detection_scorer.add_image(ground_truth, to_dataset(result.detections))
        keep_mask = result.pair_keep_mask
        annotated_keep_mask = gather_annotated_pairs(ground_truth.drop_crowd_boxes(), result, keep_mask)
        self._pair_count += keep_mask.size - len(keep_mask)
        self._unpruned_count += int(keep_mask.sum())
        self._annotated_pair_count += len(annotated_keep_mask)
        self._pruned_annotated_count += int((annotated_keep_mask == 0).sum())

    def to_dict(self) -> dict[str, Any]:
        """Return this task's entry of `eval --json`: the metrics that `score` prints, followed by the other keys."""
        gain = paired_difference(self.model_scorer.image_recalls(50), self.baseline_scorer.image_recalls(50))
        entries = {
            "mAP@50": self.detection_scorer and self.detection_scorer.compute_map50(),
            "split": self.selection.split,
            "images": self.model_scorer.image_count,
            "images_left_out": self.selection.excluded_count,
            "unknown_relations": self.unknown_relation_count,
            "interval": {f"R@{k}": self.model_scorer.compute_interval(k) for k in RECALL_KS},
            "baseline": self.baseline_scorer.compute_metrics(),
            "R@50_over_baseline": gain._asdict(),
            "paper": self.paper_metrics,
            "pairs_kept": 100 * self._unpruned_count / self._pair_count if self._pair_count else 100.0,
            "true_pairs_lost": 100 * self._pruned_annotated_count / max(self._annotated_pair_count, 1),
            "rank_error": self.rank_error,
            "per_predicate": self.model_scorer.compute_predicate_recalls(),
        }
        available = {key: value for key, value in entries.items() if value is not None}
        return self.model_scorer.compute_metrics() | available | {"seen_in_training": self.selection.seen_count}


def evaluate_model(
    model: SceneGraphModel,
    dataset: Dataset,
    split: str,
    tasks: Sequence[Task],
    device_config: DeviceConfig,
    decoding: DecodingConfig,
    save_directory: Path | None = None,
    create_cache: Callable[[SceneGraphModel, Sequence[SceneGraph]], BatchLoader] | None = None,
    metadata: RunMetadata | None = None,
    report_directory: Path | None = None,
    detection_file: DetectionFile | None = None,
) -> list[TaskResult]:
    """Evaluate `model` on `split` of `dataset`. Every rank gets the results, and only rank 0 writes files.

    Args:
        model: The model, already on the device.
        dataset: The ground truth, whose vocabulary may differ from the model's.
        split: The name of the split.
        tasks: The tasks to evaluate.
        device_config: The device, precision and batch size.
        decoding: The options for ranking relations.
        save_directory: Where to write the predictions, as `TASK.jsonl`.
        create_cache: Returns a loader of precomputed box features for a model and graphs.
        metadata: The run's metadata, which records its training and validation images.
        report_directory: Where to write `report.html`.
        detection_file: External detections that replace the model's own in SGDet.

    Returns:
        One result for each of `tasks`.

    Raises:
        InputError: If a task is unknown or unsupported, an output file exists, or the split cannot be evaluated.
    """
    if unknown_tasks := set(tasks) - set(TASKS):
        raise InputError(f"task must be one of {', '.join(TASKS)}, got {unknown_tasks.pop()!r}")
    if detection_file is not None and "sgdet" not in tasks:
        raise InputError("--boxes replaces the detector, which only --task sgdet uses")
    if "sgdet" in tasks and not model.has_detector and detection_file is None:
        raise InputError("this run has no detector, which sgdet requires; pass detections with --boxes, or train one")
    is_main_rank = distributed.get_rank() == 0
    paths = {task: save_directory / f"{task}.jsonl" for task in tasks if save_directory and is_main_rank}
    if existing := [path for path in paths.values() if path.exists()]:
        raise InputError(f"{existing[0]} already exists; choose another directory for --save")
    report = ReportWriter(report_directory) if report_directory and is_main_rank else None

    selection = select_images(dataset, split, model.settings, metadata, uses_input_boxes=set(tasks) != {"sgdet"})
    if isinstance(model.vision, OpenVocabularyDetector):
        class_count = len(model.vocabulary.classes)
        model = model.extend_classes(dataset.vocabulary.classes[1:], detect=True)
        if novel := model.vocabulary.classes[class_count:]:
            logger.info("added %d classes that the run lacks, such as %s", len(novel), quote_text(novel[0]))
    to_model = VocabularyMapping(dataset.vocabulary, model.vocabulary)
    graphs = [to_model(graph.drop_crowd_boxes()) for graph in selection.graphs]
    unknown_relation_count = _count_unknown_relations(dataset, selection.graphs, to_model)

    detections = None
    if detection_file is not None:
        model, detections = align_detections(detection_file, graphs, model, dataset.vocabulary)
        decoding = replace(decoding, deduplicate=False)
    to_dataset = VocabularyMapping(model.vocabulary, dataset.vocabulary)
    cache = None if create_cache is None else create_cache(model, graphs)
    scorer = Scorer(dataset.vocabulary, dataset.get_training_triplet_graphs())
    results = {task: TaskResult(task, scorer, selection, unknown_relation_count) for task in tasks}
    with model.mask_unlisted_names(dataset.vocabulary), ExitStack() as stack:
        writers = {task: stack.enter_context(open_writer(path, model.vocabulary)) for task, path in paths.items()}
        outputs = run_inference(model, graphs, tasks, device_config, decoding, cache, detections)
        for ground_truth, (_, output_by_task) in zip(selection.graphs, outputs, strict=True):
            assert ground_truth.size is not None
            for task, output in output_by_task.items():
                results[task].add_image(ground_truth, output, to_dataset)
                if report:
                    report.add_image(ground_truth, to_dataset(output.graph), task)
                if writers:
                    writers[task](ground_truth.image, ground_truth.size, output.graph)

    rank_error = compute_context_errors(model, graphs, cache).get("rank error")
    paper_metrics = get_paper_metrics(dataset, split, model.settings) or {}
    for task, result in results.items():
        result.paper_metrics, result.rank_error = paper_metrics.get(task), rank_error
    if report:
        title = f"The {split} split of {dataset.directory.resolve().name}"
        report.write_report(
            title, {task: (result.model_scorer, result.baseline_scorer) for task, result in results.items()}
        )
    return list(results.values())


def _count_unknown_relations(dataset: Dataset, graphs: Sequence[SceneGraph], to_model: VocabularyMapping) -> int:
    """Count and report the relations of `graphs` with a class or predicate that the model lacks, and so must miss."""
    class_pairs = np.concatenate([graph.labels[graph.relations[:, ::2]] for graph in graphs])
    predicates = np.concatenate([graph.relations[:, 1] for graph in graphs])
    count = int((~to_model.classes[class_pairs].all(1) | (to_model.predicates[predicates] == 0)).sum())
    labels = np.concatenate([graph.labels for graph in graphs])
    names = [dataset.vocabulary.classes[i] for i in np.unique(labels) if not to_model.classes[i]]
    names += [dataset.vocabulary.predicates[i] for i in np.unique(predicates) if not to_model.predicates[i]]
    if names:
        cause = f"{dataset.directory} has names that the run lacks ({len(names):,}, such as {quote_text(names[0])})"
        if count == len(predicates):
            raise InputError(f"{cause}, and every relation uses one; use the run's names, or train on this dataset")
        logger.warning("%s: the %d of %d relations that use one count as missed", cause, count, len(predicates))
    return count


def gather_annotated_pairs(graph: SceneGraph, result: InferenceResult, values: NDArray[Any]) -> NDArray[np.float32]:
    """Gather `values` [n, n], defined on the objects of `result`, at each pair with a relation in `graph`.

    In SGDet, this is the maximum over the detected pairs that match the annotated pair. A pair with no match is
    omitted, because the detector missed it before pruning.
    """
    pairs = np.unique(graph.relations[:, ::2], axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if result.detections is None:
        return values[pairs[:, 0], pairs[:, 1]].astype(np.float32)
    box_matches = compute_inclusive_iou(graph.boxes, result.graph.boxes) >= IOU_THRESHOLD
    masks = (np.outer(box_matches[s], box_matches[o]) & (result.relatedness >= 0) for s, o in pairs)
    return np.array([values[mask].max() for mask in masks if mask.any()], np.float32)
