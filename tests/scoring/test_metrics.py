"""Detection mAP, the paper's reference metrics, and the terminal tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from aggnn.config import PRESETS, apply_overrides
from aggnn.data.dataset import Dataset
from aggnn.evaluation.detection import DetectionScorer
from aggnn.evaluation.paper import get_paper_metrics
from aggnn.evaluation.recall import Scorer
from aggnn.evaluation.tables import build_metrics_table, build_predicate_table
from aggnn.structures.scene_graph import BACKGROUND, Vocabulary
from tests.scoring.graphs import BOXES, make_ground_truth, make_scored_graph

NO_DETECTIONS = make_scored_graph([], boxes=[], labels=[])
CROWD = replace(make_ground_truth([], [[0, 0, 200, 150]], [1]), crowd=np.array([True]))


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([], 0),
        ([(make_ground_truth([]), NO_DETECTIONS)], 0),
        ([(make_ground_truth([], [], []), make_scored_graph([]))], 0),
        ([(make_ground_truth([]), make_scored_graph([]))], 100),
        ([(make_ground_truth([]), make_scored_graph([], labels=(1, 3, 2)))], 100 / 3),
        # The maximum recall is 0.5, which covers 51 of COCO's 101 recall thresholds.
        ([(make_ground_truth([]), make_scored_graph([])), (make_ground_truth([]), NO_DETECTIONS)], 100 * 51 / 101),
        # A higher-scoring false positive in an image without objects halves the precision.
        (
            [
                (make_ground_truth([]), make_scored_graph([], object_scores=[0.5] * 3)),
                (make_ground_truth([], [], []), make_scored_graph([])),
            ],
            50,
        ),
        # A crowd box is not a false negative, and a detection inside it is not a false positive.
        (
            [
                (make_ground_truth([]), make_scored_graph([], object_scores=[0.5] * 3)),
                (CROWD, make_scored_graph([], boxes=BOXES[:1], labels=[1])),
            ],
            100,
        ),
        ([(CROWD, make_scored_graph([]))], 0),
        # IoU 0.51 and 0.49; classes without ground truth are excluded from the mean.
        (
            [
                (
                    make_ground_truth([], [[0, 0, 100, 100]], [1]),
                    make_scored_graph([], boxes=[[0, 0, 100, 51], *BOXES[1:]]),
                )
            ],
            100,
        ),
        (
            [
                (
                    make_ground_truth([], [[0, 0, 100, 100]], [1]),
                    make_scored_graph([], boxes=[[0, 0, 100, 49], *BOXES[1:]]),
                )
            ],
            0,
        ),
    ],
)
def test_map50_follows_coco_protocol(images, expected, capsys):
    scorer = DetectionScorer()
    for image in images:
        scorer.add_image(*image)
    assert scorer.compute_map50() == pytest.approx(expected)
    assert not capsys.readouterr().out


def make_visual_genome(cleaning, train_count=75_651, test_count=26_446, class_count=150):
    vocabulary = Vocabulary(tuple(map(str, range(class_count + 1))), tuple(map(str, range(51))))
    test = [make_ground_truth([[0, 1, 1]])] * test_count + [make_ground_truth([])] * (32_422 - test_count)
    splits = {"train": [make_ground_truth([])] * train_count, "test": test}
    return Dataset("VG150", Path(), vocabulary, splits, {}, cleaning=cleaning)


PAPER = PRESETS["paper"]


@pytest.mark.parametrize(
    "overrides",
    [
        {"graph.context": "none"},
        {"graph.geometry": True},
        {"graph.attention": "pairwise"},
        {"graph.hidden": 64},
        {"vision.backbone": "resnet50"},
        {"vision.detector": False},
    ],
)
def test_paper_metrics_are_omitted_for_other_models(overrides):
    assert get_paper_metrics(make_visual_genome(None), "test", apply_overrides(PAPER, overrides)) is None


def test_paper_metrics_match_dataset_and_variant():
    expected = {"predcls": {"R@50": 65.1, "R@100": 67.2}, "sgcls": {"R@50": 36.8, "R@100": 38.2}}
    assert get_paper_metrics(make_visual_genome(None), "test", PAPER) == expected
    no_embedding = apply_overrides(PAPER, {"graph.embedding": False})
    metrics = get_paper_metrics(make_visual_genome("cvg", test_count=26_000), "test", no_embedding)
    assert metrics["predcls"]["R@50"] == 63.5
    uniform_attention = apply_overrides(PAPER, {"graph.attention": "uniform"})
    assert get_paper_metrics(make_visual_genome("dcvg"), "test", uniform_attention)["sgcls"]["R@100"] == 37.7


def test_paper_metrics_are_omitted_for_other_datasets():
    assert get_paper_metrics(make_visual_genome(None), "val", PAPER) is None
    others = [
        make_visual_genome("none"),
        make_visual_genome("cvg", train_count=70),
        make_visual_genome("cvg", class_count=200),
    ]
    for dataset in [*others, make_visual_genome(None, test_count=20_000)]:
        assert get_paper_metrics(dataset, "test", PAPER) is None


def render_table(table):
    console = Console(width=80, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return capture.get()


@pytest.mark.parametrize("count", [1, 5, 12])
def test_metrics_table_fits_80_columns_without_truncation(count):
    rows = {f"[red] frequency_baseline_{i}": {"ngmR@100": 100 - i, "R@20": i + 0.125001} for i in range(count)}
    text = render_table(build_metrics_table("[/bold] :smile:", rows | {"paper": {"R@50": 65.1}}))
    numbers = [f"{value:.2f}" for row in rows.values() for value in row.values()]
    assert {*numbers, "65.10", "ngmR@100", "[/bold]", ":smile:", "[red]"} <= set(text.split())
    assert "…" not in text


def test_predicate_table_prints_names_verbatim():
    scorer = Scorer(Vocabulary((BACKGROUND, "a", "b", "c"), (BACKGROUND, "[/on]", "x" * 200, "absent")), [])
    scorer.add_image(make_ground_truth([[0, 1, 1]] * 1200 + [[0, 2, 2]]), make_scored_graph([[0, 1, 1]]))
    text = render_table(build_predicate_table(scorer.compute_predicate_recalls()))
    assert ["[/on]", "1,200", "100.00", "100.00", "100.00"] in [line.split() for line in text.splitlines()]
    assert (text.count("x"), text.split().count("0.00"), text.count("absent")) == (200, 3, 0)
