"""Time and memory of scoring a predictions file, at the size of VG150's test split and at a tenth of it.

    python bench/score_scale.py [--images N]

The annotations and predictions are generated. Memory is what scoring allocates at its peak, beyond the annotations.
"""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

from aggnn.data.dataset import Dataset
from aggnn.evaluation.score import score_file
from aggnn.structures.prediction import to_prediction
from aggnn.structures.scene_graph import BACKGROUND, SceneGraph, ScoredGraph, Vocabulary

TRAINING_IMAGES, TEST_IMAGES = 62_723, 26_446
CLASSES, PREDICATES = 150, 50
BOXES, RELATIONS = 12, 7  # in an image's annotations
DETECTIONS, TRIPLETS = 64, 200  # in its prediction
SIZE = 1024, 768
VOCABULARY = Vocabulary(
    (BACKGROUND, *(f"class {i}" for i in range(CLASSES))), (BACKGROUND, *(f"predicate {i}" for i in range(PREDICATES)))
)


def sample_skewed(rng: np.random.Generator, name_count: int, count: int) -> np.ndarray:
    """Sample `count` indices in [1, name_count] with a long tail, as real labels have."""
    return 1 + (name_count * rng.random(count) ** 4).astype(np.int64)


def sample_relations(rng: np.random.Generator, nodes: int, count: int) -> np.ndarray:
    return np.stack(
        [rng.integers(nodes, size=count), sample_skewed(rng, PREDICATES, count), rng.integers(nodes, size=count)], 1
    )


def generate_annotation(rng: np.random.Generator, key: int) -> SceneGraph:
    origins = rng.uniform(0, 500, (BOXES, 2))
    boxes = np.hstack([origins, origins + rng.uniform(40, 260, (BOXES, 2))]).astype(np.float32)
    return SceneGraph(
        str(key), boxes, sample_skewed(rng, CLASSES, BOXES), sample_relations(rng, BOXES, RELATIONS), SIZE
    )


def generate_prediction(rng: np.random.Generator, ground_truth: SceneGraph) -> ScoredGraph:
    """Return noisy copies of the ground-truth boxes, and the ground-truth relations among random ones."""
    source = np.arange(DETECTIONS) % BOXES
    boxes = (ground_truth.boxes[source] + rng.uniform(-15, 15, (DETECTIONS, 4))).astype(np.float32)
    triplets = np.vstack([ground_truth.relations, sample_relations(rng, DETECTIONS, TRIPLETS - RELATIONS)])
    object_scores, scores = rng.random(DETECTIONS, np.float32), rng.random(TRIPLETS, np.float32)
    return ScoredGraph(boxes, ground_truth.labels[source], object_scores, triplets, scores)


def measure_scoring(images: int, directory: Path) -> float:
    """Print one table row, and return its CPU seconds."""
    rng = np.random.default_rng(0)
    test = [generate_annotation(rng, key) for key in range(images)]
    train = [generate_annotation(rng, images + key) for key in range(images * TRAINING_IMAGES // TEST_IMAGES)]
    stored = {"train": train, "test": test}
    dataset = Dataset("generated", directory, VOCABULARY, stored, {split: [] for split in stored}, apply_holdout=dict)
    path = directory / "predictions.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for ground_truth in test:
            print(
                to_prediction(ground_truth.image, SIZE, generate_prediction(rng, ground_truth), VOCABULARY).to_json(),
                file=file,
            )

    wall, cpu = time.perf_counter(), time.process_time()
    scorer = score_file(path, dataset, "test")
    recall = scorer.compute_metrics()["R@50"]
    scorer.compute_interval(50)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    tracemalloc.start()  # in a pass of its own, as tracing is slow
    score_file(path, dataset, "test")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    megabytes = path.stat().st_size / 1e6
    print(f"{images:>8,} {megabytes:>8.0f} {wall:>8.1f} {cpu:>8.1f} {peak / 1e6:>8.1f} {recall:>8.2f}", flush=True)
    return cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=TEST_IMAGES)
    images = parser.parse_args().images
    print(*(f"{name:>8}" for name in ("images", "file MB", "wall s", "CPU s", "peak MB", "R@50")))
    with tempfile.TemporaryDirectory() as directory:
        tenth, whole = (measure_scoring(count, Path(directory)) for count in (images // 10, images))
    print(f"Ten times the images take {whole / tenth:.1f} times the CPU time.")


if __name__ == "__main__":
    main()
