from statistics import fmean

import numpy as np
import pytest
from hypothesis import given

from aggnn.evaluation.recall import Scorer, paired_difference
from tests.scoring.graphs import BOXES, VOCABULARY, generate_graph_pairs, make_ground_truth, make_scored_graph


def score_images(*images, training=()):
    scorer = Scorer(VOCABULARY, training)
    for ground_truth, predicted in images:
        scorer.add_image(ground_truth, predicted)
    return scorer


def compute_reference_metrics(images, training):
    """Compute the metrics by a direct, unvectorized implementation of the protocol."""

    def compute_iou(a, b):
        def compute_area(box):
            return max(box[2] - box[0] + 1, 0) * max(box[3] - box[1] + 1, 0)

        intersection = compute_area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])])
        return intersection / (compute_area(a) + compute_area(b) - intersection)

    def list_triplets(graph):
        labels, boxes = graph.labels.tolist(), graph.boxes.tolist()
        return [((labels[s], p, labels[o]), boxes[s], boxes[o], (s, o)) for s, p, o in graph.relations.tolist()]

    def match_triplets(ground_truth, predicted, k, constrained):
        top, pairs = [], set()
        for _, triplet in sorted(
            zip(predicted.relation_scores, list_triplets(predicted), strict=True), key=lambda e: -e[0]
        ):
            if not (constrained and triplet[3] in pairs):
                top.append(triplet)
            pairs.add(triplet[3])
        return [
            (
                labels,
                any(labels == t[0] and compute_iou(s, t[1]) >= 0.5 and compute_iou(o, t[2]) >= 0.5 for t in top[:k]),
            )
            for labels, s, o, _ in list_triplets(ground_truth)
        ]

    def compute_recall(results, is_selected):
        selected = [[hit for labels, hit in image if is_selected(labels)] for image in results]
        return 100 * fmean(fmean(image) for image in selected if image) if any(selected) else None

    seen = {triplet[0] for graph in training for triplet in list_triplets(graph)}
    metrics = {}
    for k in (20, 50, 100):
        for prefix in ("ng", ""):
            results = [match_triplets(*image, k, constrained=not prefix) for image in images]
            metrics[f"{prefix}R@{k}"] = compute_recall(results, lambda _: True)
            metrics[f"{prefix}mR@{k}"] = (
                sum(compute_recall(results, lambda t, p=p: t[1] == p) or 0 for p in (1, 2, 3)) / 3
            )
        r, mr = metrics[f"R@{k}"], metrics[f"mR@{k}"]
        metrics[f"F@{k}"] = 2 * r * mr / (r + mr) if r + mr else 0
        metrics[f"zR@{k}"] = compute_recall(results, lambda labels: labels not in seen)
    return {name: value for name, value in metrics.items() if value is not None}


@given(generate_graph_pairs())
def test_metrics_match_reference_implementation(images):
    training = [images[0][0]]
    assert score_images(*images, training=training).compute_metrics() == pytest.approx(
        compute_reference_metrics(images, training)
    )


def test_metrics_of_worked_example():
    scorer = score_images(
        (make_ground_truth([[0, 1, 1], [0, 1, 1], [0, 2, 2]]), make_scored_graph([[0, 1, 1], [0, 3, 2], [0, 2, 2]])),
        (make_ground_truth([[0, 2, 2]], image="b.jpg"), None),
        (make_ground_truth([], image="c.jpg"), make_scored_graph([[0, 1, 1]])),
        training=[make_ground_truth([[0, 1, 1]])],
    )
    at_50 = {name: value for name, value in scorer.compute_metrics().items() if name.endswith("@50")}
    constrained = {"R@50": 100 / 3, "mR@50": 100 / 3, "F@50": 100 / 3}
    assert at_50 == pytest.approx(constrained | {"ngR@50": 50, "ngmR@50": 50, "zR@50": 0})
    assert scorer.compute_predicate_recalls() == {
        "wearing": {"relations": 2, "R@20": 100, "R@50": 100, "R@100": 100},
        "on": {"relations": 2, "R@20": 0, "R@50": 0, "R@100": 0},
    }


def test_f_is_harmonic_mean_of_recall_and_mean_recall():
    graph = make_ground_truth([[0, 1, 1]])
    metrics = score_images((graph, make_scored_graph([[0, 1, 1]]))).compute_metrics()
    assert metrics["F@50"] == pytest.approx(50)  # R is 100 and mR is 33.3
    assert score_images((graph, None)).compute_metrics()["F@50"] == 0


@pytest.mark.parametrize(("right", "recall"), [(49, 100), (48.9, 0)])
def test_iou_threshold_is_inclusive_and_counts_boundary_pixels(right, recall):
    predicted = make_scored_graph([[0, 1, 1]], boxes=[[0, 0, right, 99], *BOXES[1:]])
    assert score_images((make_ground_truth([[0, 1, 1]]), predicted)).compute_metrics()["R@20"] == recall


@pytest.mark.parametrize("k", [20, 50, 100])
def test_recall_includes_exactly_top_k_triplets(k):
    for before, recall in ((k - 1, 100), (k, 0)):
        predicted = make_scored_graph([[2, 3, 0]] * before + [[0, 1, 1]], scores=[0.5] * (before + 1))
        assert score_images((make_ground_truth([[0, 1, 1]]), predicted)).compute_metrics()[f"ngR@{k}"] == recall


def test_metric_without_images_is_omitted():
    assert (
        score_images((make_ground_truth([], [], []), make_scored_graph([], boxes=[], labels=[]))).compute_metrics()
        == {}
    )
    graph = make_ground_truth([[0, 1, 1]], boxes=[[5, 5, 5, 5]] * 3)
    metrics = score_images(
        (graph, make_scored_graph([[0, 1, 1]], boxes=graph.boxes)), training=[graph]
    ).compute_metrics()
    assert metrics["R@50"] == 100
    assert "zR@50" not in metrics


def test_create_empty_keeps_only_training_triplets():
    graph = make_ground_truth([[0, 1, 1]])
    first = score_images((make_ground_truth([[0, 2, 2]]), None), training=[graph])
    second = first.create_empty()
    second.add_image(graph, make_scored_graph([[0, 1, 1]]))
    assert (first.image_count, first.compute_metrics()["R@50"]) == (1, 0)
    assert (second.image_count, second.compute_metrics()["R@50"]) == (1, 100)
    assert "zR@50" not in second.compute_metrics()


def score_binary_outcomes(correct_indices, order):
    return score_images(
        *(
            (
                make_ground_truth([[0, 1, 1]], image=str(i)),
                make_scored_graph([[0, 1, 1]]) if i in correct_indices else None,
            )
            for i in order
        )
    )


def test_interval_matches_binomial_and_is_deterministic():
    scorer = score_binary_outcomes(range(200), range(400))
    assert scorer.compute_interval(50) == pytest.approx((50 - 1.96 * 2.5, 50 + 1.96 * 2.5), abs=0.5)
    assert scorer.compute_interval(50) == score_binary_outcomes(range(200), reversed(range(400))).compute_interval(50)


def test_paired_difference_is_independent_of_insertion_order():
    better, worse = score_binary_outcomes(range(60), range(100)), score_binary_outcomes(range(50), reversed(range(100)))
    mean, low, high = paired_difference(better.image_recalls(50), worse.image_recalls(50))
    assert mean == 10
    assert (low, high) == pytest.approx((10 - 1.96 * 3, 10 + 1.96 * 3), abs=1.2)  # the unpaired standard error is 7
    with pytest.raises(ValueError, match="same images"):
        paired_difference(np.zeros(1), np.zeros(3))


def test_image_recalls_rejects_unsupported_k():
    with pytest.raises(ValueError, match=r"k must be one of \(20, 50, 100\), got 10"):
        score_images().image_recalls(10)
