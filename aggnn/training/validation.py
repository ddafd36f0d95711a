"""The uses of the validation split: selecting each stage's best weights, and fitting calibration and thresholds."""

import logging
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import torch

from aggnn.config import TASKS, Task
from aggnn.data.names import find_listed
from aggnn.evaluation.detection import DetectionScorer
from aggnn.evaluation.evaluate import gather_annotated_pairs
from aggnn.evaluation.inference_loop import compute_context_errors, run_detector, run_inference
from aggnn.evaluation.recall import Scorer
from aggnn.inference.batching import BatchLoader
from aggnn.inference.graph_filter import GraphFilter
from aggnn.inference.pipeline import DecodingConfig
from aggnn.inference.pruning import fit_threshold
from aggnn.model.calibration import Calibration
from aggnn.model.model import SceneGraphModel
from aggnn.model.vision.base import OpenVocabularyDetector
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.scene_graph import SceneGraph
from aggnn.training.calibration import count_unique_relations, find_true_positives, fit_calibration
from aggnn.training.plan import TrainingPlan

_RAW_DECODING = DecodingConfig(prune=False, calibrated=False)
# For runs without images, which cannot fit them. Fitted with OWL-ViT B/32 on held-out training images of VRD.
_DEFAULT_CALIBRATIONS = {"sgcls": Calibration(1.1, -0.5, 0.14), "sgdet": Calibration(0.53, -0.94, 0.04)}

logger = logging.getLogger("aggnn")


def validate_detector(
    model: SceneGraphModel, plan: TrainingPlan, device_config: DeviceConfig, cache: BatchLoader | None
) -> tuple[float, dict[str, float]]:
    """Return the mAP@50 of `model`, averaged over the validation splits of `plan`, as the score and as a metric."""
    scores = []
    for graphs in _iterate_splits(model, plan):
        scorer = DetectionScorer()
        results = run_detector(model, list(graphs.values()), device_config, cache)
        for ground_truth, (_, detections) in zip(graphs, results, strict=True):
            scorer.add_image(ground_truth, detections)
        scores.append(scorer.compute_map50())
    return float(np.mean(scores)), {"mAP@50": float(np.mean(scores))}


def validate_graph(
    model: SceneGraphModel, plan: TrainingPlan, device_config: DeviceConfig, cache: BatchLoader | None
) -> tuple[float, dict[str, float]]:
    """Return the `select_by` metric of `model`, averaged over the splits of `plan` and the tasks, and all metrics."""
    tasks, by_split = _get_box_input_tasks(model), []
    for graphs in _iterate_splits(model, plan):
        scorers = {task: Scorer(model.vocabulary, ()) for task in tasks}
        for graph, by_task in run_inference(model, list(graphs.values()), tasks, device_config, _RAW_DECODING, cache):
            for task, result in by_task.items():
                scorers[task].add_image(graph, result.graph)
        by_split.append({task: scorer.compute_metrics() for task, scorer in scorers.items()})
    metrics = {
        f"{task} {name}": float(np.mean([split[task][name] for split in by_split]))
        for task in tasks
        for name in ("R@50", "mR@50", "F@50")
    }
    score = float(np.mean([metrics[f"{task} {model.settings.graph_stage.select_by}@50"] for task in tasks]))
    return score, metrics | compute_context_errors(model, plan.val_node_graphs, cache)


def _iterate_splits(model: SceneGraphModel, plan: TrainingPlan) -> Iterator[dict[SceneGraph, SceneGraph]]:
    """Yield each dataset's validation graphs, mapped to those without crowd boxes, with `model` masked for it."""
    pairs = zip(plan.val_graphs, plan.val_node_graphs, strict=True)
    for index, group in groupby(pairs, lambda pair: pair[0].dataset_index):
        with model.mask_unlisted_names(plan.supervised_datasets[index].vocabulary):
            yield dict(group)


def fit_thresholds(
    model: SceneGraphModel, plan: TrainingPlan, device_config: DeviceConfig, cache: BatchLoader | None
) -> None:
    """Fit each task's pruning threshold and `Calibration` on the first validation split of `plan`, in `model`.

    A predicted relation with a name that this dataset does not list is ignored, not counted as a false positive.
    """
    dataset_index = plan.val_graphs[0].dataset_index
    graphs = [graph for graph in plan.val_node_graphs if graph.dataset_index == dataset_index]
    class_mask, predicate_mask = find_listed(model.vocabulary, plan.supervised_datasets[dataset_index].vocabulary)
    rules = model.build_clutter_rules()
    tasks = model.tasks if model.settings.photographs else _get_box_input_tasks(model)
    samples: dict[Task, list[tuple[np.ndarray, ...]]] = {task: [] for task in tasks}
    for ground_truth, by_task in run_inference(model, graphs, tasks, device_config, _RAW_DECODING, cache):
        for task, result in by_task.items():
            graph = GraphFilter(min_score=0)(result.graph, 0, task == "sgdet", rules)
            relatedness = gather_annotated_pairs(ground_truth, result, result.relatedness)
            is_listed = class_mask[graph.labels[graph.relations[:, ::2]]].all(1) & predicate_mask[graph.relations[:, 1]]
            is_correct = find_true_positives(ground_truth, graph)
            samples[task].append((relatedness, graph.relation_scores[is_listed], is_correct[is_listed]))
    fact_count = count_unique_relations(graphs, once_per_pair=rules is not None)  # what a filtered graph can recall
    for task, entries in samples.items():
        relatedness, scores, is_correct = map(np.concatenate, zip(*entries, strict=True))
        model.thresholds[TASKS.index(task)] = fit_threshold(relatedness)
        calibration = fit_calibration(scores, is_correct, fact_count, model.get_calibration(task))
        model.calibration[TASKS.index(task)] = torch.tensor(calibration)
    for task in set(model.tasks) - set(tasks):
        if isinstance(model.vision, OpenVocabularyDetector) and not model.get_calibration(task).threshold:
            model.calibration[TASKS.index(task)] = torch.tensor(_DEFAULT_CALIBRATIONS[task])
    summaries = (f"{task} {model.get_calibration(task).threshold:.2f}" for task in model.tasks)
    logger.info("default relation score thresholds of predict: %s", ", ".join(summaries))


def _get_box_input_tasks(model: SceneGraphModel) -> tuple[Task, ...]:
    """Return the tasks on annotated boxes that `model` can be validated on. SGCls needs images."""
    return ("predcls", "sgcls") if model.settings.photographs else ("predcls",)
