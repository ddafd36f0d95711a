"""`--report`: collects the metrics and the error analysis that the HTML report displays."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from aggnn.errors import InputError
from aggnn.evaluation.error_analysis import TOP_K, ErrorAnalysis, ImageComparison, Outcome
from aggnn.evaluation.recall import RECALL_KS, Scorer
from aggnn.evaluation.tables import TASK_NAMES
from aggnn.runtime.files import create_directory, write_atomically
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph
from aggnn.visualization.html_report import render_report
from aggnn.visualization.panels import Node, build_panels

_MAX_CONFUSIONS = 10  # rows per table
_MAX_RELATIONS = 8  # rows per panel

logger = logging.getLogger("aggnn")


class ReportWriter:
    """Writes `directory/report.html`. Create it before evaluating, so that an unusable `directory` fails early."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / "report.html"
        self._analyses: dict[str | None, ErrorAnalysis] = defaultdict(ErrorAnalysis)
        self._check_path_is_free()
        create_directory(directory)

    def add_image(self, ground_truth: SceneGraph, predicted: ScoredGraph | None, task: str | None = None) -> None:
        """Add one image, as for a `Scorer`. `task` is None for a predictions file, whose task is unknown."""
        self._analyses[task].add_image(ground_truth, predicted)

    def write_report(self, title: str, scorers: Mapping[str | None, tuple[Scorer, Scorer | None]]) -> None:
        """Write the report. `scorers` maps each task to the scorers of the model and of the frequency baseline."""
        sections = [_build_section(task, *pair, self._analyses[task]) for task, pair in scorers.items()]
        html = render_report(title, sections, TOP_K, RECALL_KS)
        with write_atomically(self.path) as temporary_path:
            # A non-UTF-8 file name contains surrogates, which must be escaped.
            temporary_path.write_text(html, encoding="utf-8", errors="backslashreplace")
            self._check_path_is_free()  # another process may have created it in the meantime
        logger.info("wrote the report to %s", self.path)

    def _check_path_is_free(self) -> None:
        if os.path.lexists(self.path):
            raise InputError(f"{self.path} already exists; choose another directory for --report")


def _build_section(
    task: str | None, scorer: Scorer, baseline: Scorer | None, analysis: ErrorAnalysis
) -> dict[str, object]:
    """Build one entry of the `sections` of `render_report`."""
    # In a prediction, index 0 stands for any name that the dataset lacks.
    classes = ["(another label)", *scorer.vocabulary.classes[1:]]
    predicates = ["(another predicate)", *scorer.vocabulary.predicates[1:]]
    return {
        "task": task,
        "task_name": task and TASK_NAMES[task],
        "image_count": scorer.image_count,
        "missing_image_count": analysis.missing_image_count,
        "interval": scorer.compute_interval(TOP_K),
        "metrics": scorer.compute_metrics(),
        "baseline_metrics": baseline and baseline.compute_metrics(),
        "predicate_recalls": scorer.compute_predicate_recalls(),
        "baseline_predicate_recalls": baseline and baseline.compute_predicate_recalls(),
        "outcomes": [(x.name, analysis.outcome_counts[x], analysis.compute_percentages()[x]) for x in Outcome],
        "label_confusions": _list_confusions(analysis.label_confusions, classes),
        "predicate_confusions": _list_confusions(analysis.predicate_confusions, predicates),
        "worst_images": [_describe_image(image, classes, predicates) for image in analysis.worst_images],
    }


def _list_confusions(counts: Counter[tuple[int, int]], names: list[str]) -> list[tuple[str, str, int]]:
    return [(names[label], names[wrong], count) for (label, wrong), count in counts.most_common(_MAX_CONFUSIONS)]


def _describe_image(image: ImageComparison, classes: list[str], predicates: list[str]) -> dict[str, object]:
    """Select the relations of `image` to display, and give matching objects of its two graphs the same number."""
    ground_truth, predicted, top = image.ground_truth, image.predicted, image.top_relations[:_MAX_RELATIONS]
    unique_rows = np.unique(ground_truth.relations, axis=0, return_index=True)[1].tolist()
    rows = sorted(unique_rows, key=lambda row: (image.outcomes[row] == Outcome.RECALLED, row))[:_MAX_RELATIONS]
    numbers: dict[int, int] = {}  # by ground-truth object index; each unmatched predicted object has a negative key

    def create_node(label: int, key: int) -> Node:
        return Node(classes[label], numbers.setdefault(key, len(numbers) + 1), is_annotated=key >= 0)

    endpoints = ground_truth.relations[rows, ::2].ravel().tolist()
    annotated_nodes = {i: create_node(ground_truth.labels[i], i) for i in endpoints}
    # A predicted box that matches several ground-truth objects is assigned to one with its own label, if there is one.
    match_scores = image.iou * (1 + (ground_truth.labels[:, None] == predicted.labels))
    keys = np.where(match_scores.any(0), match_scores.argmax(0), -1 - np.arange(len(predicted.labels)))
    nodes = {i: create_node(predicted.labels[i], keys[i]) for i in top[:, ::2].ravel().tolist()}

    annotated_rows = []
    for row in rows:
        (subject, predicate, object_), outcome = ground_truth.relations[row], Outcome(image.outcomes[row])
        wrong_names = [predicates[image.wrong_predicates[row]]] if outcome == Outcome.WRONG_PREDICATE else []
        if outcome == Outcome.WRONG_LABEL:
            wrong_names = [classes[image.wrong_labels[i]] for i in (subject, object_) if i in image.wrong_labels]
        triplet = annotated_nodes[subject], predicates[predicate], annotated_nodes[object_]
        annotated_rows.append((*triplet, outcome.name, wrong_names))
    return {
        "key": ground_truth.image,
        "miss_count": image.miss_count,
        "relation_count": len(image.outcomes),
        "annotated_rows": annotated_rows,
        "predicted_rows": [
            (nodes[subject], predicates[predicate], nodes[object_], Outcome.RECALLED.name if is_correct else None, [])
            for (subject, predicate, object_), is_correct in zip(top, image.is_correct, strict=False)
        ],
        "panels": build_panels(ground_truth, annotated_nodes, predicted.boxes, nodes),
    }
