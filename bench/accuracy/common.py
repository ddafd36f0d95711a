"""Shared code of the accuracy benchmarks: options, training, evaluation and the comparison of runs."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import aggnn
from aggnn.config import Rank, Task
from aggnn.data.layouts import open_dataset
from aggnn.evaluation.evaluate import TaskResult, evaluate_model
from aggnn.evaluation.recall import Scorer, paired_difference
from aggnn.inference.batching import BatchLoader
from aggnn.inference.pipeline import DecodingConfig
from aggnn.model.model import SceneGraphModel
from aggnn.run.directory import Run
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.scene_graph import SceneGraph
from aggnn.training.cache import FeatureCache

DETECTOR = "google/owlvit-base-patch32"
# The studies of R@K turn off what trades it for mR@K.
RECALL_CONFIG = {"graph.tail_boost": 0.0, "graph_stage.select_by": "R"}
STARTER_CONFIG = {"graph.hidden": 64, "graph.dropout": 0.1, "graph.surroundings": False, "graph_stage.subnodes": 16}


def create_parser(description: str | None, repeat_data: bool = False) -> argparse.ArgumentParser:
    """Enable logging, and return a parser with `description` and the dataset options."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("aggnn").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, action="append" if repeat_data else "store")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--split", default="test")
    return parser


def train_or_resume(data: Path | Sequence[Path], directory: Path, **options: Any) -> Path:
    """Train on `data` with the `options` of `aggnn.train`, resuming the run in `directory` if there is one."""
    return aggnn.train(data, directory, resume=directory.exists(), **options)


def create_cache(model: SceneGraphModel, graphs: Sequence[SceneGraph]) -> BatchLoader:
    """Return a loader of the features of `graphs`. All runs with the frozen extractor of `model` share them."""
    return FeatureCache(model, [graphs], DeviceConfig.from_options()).load_with_detector_inputs


def evaluate_run(
    directory: Path,
    arguments: argparse.Namespace,
    rank: Rank | None = None,
    balance: float = 0,
    tasks: Sequence[Task] = ("predcls", "sgcls"),
) -> list[TaskResult]:
    """Evaluate the run in `directory` and its baseline on `tasks`, on the split that `arguments` names."""
    device_config, run = DeviceConfig.from_options(), Run.from_directory(directory)
    dataset = open_dataset(arguments.data, arguments.images, run.metadata.vocabulary)
    model, decoding = run.load_model(rank).to(device_config.device), DecodingConfig(balance=balance, baseline=True)
    cache = None if model.settings.graph_stage.vision_learning_rate else create_cache
    return evaluate_model(model, dataset, arguments.split, tasks, device_config, decoding, None, cache, run.metadata)


def compare_variants(results: dict[str, list[TaskResult]], reference: str, metrics: Sequence[str]) -> list[list[str]]:
    """Return a table row for the frequency baseline and for each variant in `results`, which has one result per seed.

    A row has the mean and standard deviation of each of `metrics`, and the R@50 gain of the variant `reference`, with
    the interval of a paired bootstrap over images.
    """
    scorers = {"frequency baseline": [result.baseline_scorer for result in results[reference]]}
    scorers |= {name: [result.model_scorer for result in seeds] for name, seeds in results.items()}
    recalls = {name: np.mean([scorer.image_recalls(50) for scorer in seeds], 0) for name, seeds in scorers.items()}
    rows = []
    for name, seeds in scorers.items():
        gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*paired_difference(recalls[reference], recalls[name]))
        rows.append([name, *(_format_mean_std(seeds, metric) for metric in metrics), "" if name == reference else gain])
    return rows


def _format_mean_std(scorers: list[Scorer], metric: str) -> str:
    values = [scorer.compute_metrics()[metric] for scorer in scorers]
    return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")


def to_xywh(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    """Convert a box to COCO's format."""
    return [x1, y1, x2 - x1, y2 - y1]
