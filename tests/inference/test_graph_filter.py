"""Graph filtering, score calibration, and the bundled starter run."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import aggnn
from aggnn.config import VisionSettings
from aggnn.inference.graph_filter import GraphFilter
from aggnn.model.calibration import Calibration, calibrate_scores
from aggnn.model.vision.owl_files import OwlFiles
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph
from aggnn.training.calibration import find_true_positives, fit_calibration

STARTER = Path(aggnn.__file__).with_name("starter")
RANKING = ScoredGraph(
    np.array([[0, 0, 50, 50], [1, 1, 50, 50], [60, 0, 90, 30], [0, 60, 20, 90], [60, 60, 90, 90]], np.float32),
    np.array([1, 2, 3, 4, 5]),
    np.array([0.9, 0.6, 0.2, 0.1, 0.8], np.float32),
    np.array([[0, 1, 2], [1, 1, 2], [0, 2, 2], [4, 1, 0], [3, 1, 0]]),
    np.array([0.5, 0.4, 0.3, 0.2, 0.01], np.float32),
)


@pytest.mark.parametrize(
    ("graph_filter", "detected", "labels", "relations"),
    [
        (GraphFilter(), True, [1, 3, 5], [[0, 1, 1], [2, 1, 0]]),
        (GraphFilter(min_score=0.6), True, [1, 5], []),
        (GraphFilter(min_object_score=0.5), True, [1, 5], [[1, 1, 0]]),
        (GraphFilter(min_object_score=0.05), True, [1, 3, 4, 5], [[0, 1, 1], [3, 1, 0]]),
        (GraphFilter(all=True, min_object_score=0.7), False, [1, 5], [[1, 1, 0]]),
        (GraphFilter(top=1), True, [1, 3, 5], [[0, 1, 1]]),
        (GraphFilter(top=9), True, [1, 3, 4, 5], [[0, 1, 1], [3, 1, 0], [2, 1, 0]]),
        # A requested class survives a higher-scoring box of another class, and still suppresses a lower-scoring one.
        (GraphFilter(requested_labels=(2,)), True, [1, 2, 3, 5], [[0, 1, 2], [1, 1, 2], [3, 1, 0]]),
        (GraphFilter(requested_labels=(1,)), True, [1, 3, 5], [[0, 1, 1], [2, 1, 0]]),
        (GraphFilter(), False, [1, 2, 3, 4, 5], [[0, 1, 2], [1, 1, 2], [4, 1, 0]]),
        (GraphFilter(all=True), True, [1, 2, 3, 4, 5], RANKING.relations.tolist()),
        (GraphFilter(all=True, min_score=0.25), True, [1, 2, 3, 4, 5], RANKING.relations[:3].tolist()),
    ],
)
def test_filter_selects_objects_and_relations(graph_filter, detected, labels, relations):
    graph = graph_filter(RANKING, 0.1, detected)
    assert (graph.labels.tolist(), graph.relations.tolist()) == (labels, relations)


@pytest.mark.parametrize(("object_score", "expected"), [(0.5, [[0, 1, 1]]), (0.01, [])])
def test_best_relation_of_confident_objects_replaces_an_empty_graph(object_score, expected):
    ranking = replace(RANKING, object_scores=np.float32([0.9, 0.6, object_score, 0.01, 0.01]))
    assert GraphFilter()(ranking, 0.9, True).relations.tolist() == expected


def test_requested_class_has_no_duplicates_or_self_relations():
    ranking = replace(RANKING, relations=np.array([[0, 1, 1], [1, 1, 4]]), relation_scores=np.float32([0.5, 0.4]))
    assert GraphFilter(requested_labels=(1, 2))(ranking, 0.1, True).relations.tolist() == [[1, 1, 2]]
    duplicated = replace(ranking, labels=np.array([2, 2, 3, 4, 5]))
    assert GraphFilter(requested_labels=(2,))(duplicated, 0.1, True).labels.tolist() == [2, 5]


def test_requested_labels_include_known_and_novel_classes(owl_run):
    request = aggnn.load(owl_run)._build_request({"classes": ["Red  Circle", "cat"]})
    classes = request.model.vocabulary.classes
    assert [classes[label] for label in request.graph_filter.requested_labels] == ["red circle", "cat"]


def test_long_class_name_embedding_uses_all_tokens(owl_directory, caplog):
    files, prefix = (
        OwlFiles(VisionSettings(detector=str(owl_directory))),
        "abcdefg hijklmn",
    )  # the 14 tokens of one window
    prefix_query, suffix_query = files.encode_queries([prefix, "opqrstu vwxyzab"])
    assert not caplog.records
    cat, dog, both, short = files.encode_queries(
        [f"{prefix} cat", f"{prefix} dog", f"{prefix} opqrstu vwxyzab", prefix]
    )
    assert f"{prefix} cat" in caplog.text and "14 tokens" in caplog.text
    assert not torch.allclose(cat, dog, atol=1e-4) and torch.allclose(short, prefix_query, atol=1e-6)
    assert torch.allclose(both, torch.nn.functional.normalize(prefix_query + suffix_query, dim=0), atol=0.02)


def test_ground_truth_relation_is_matched_once():
    ground_truth = SceneGraph("", RANKING.boxes[[0, 2]], np.array([1, 3]), np.array([[0, 1, 1]]))
    duplicated = ScoredGraph(
        RANKING.boxes, np.array([1, 1, 3, 4, 5]), RANKING.object_scores, RANKING.relations, RANKING.relation_scores
    )
    assert find_true_positives(ground_truth, duplicated).tolist() == [True, False, False, False, False]


def test_calibration_recovers_parameters_and_maximizes_f1():
    rng = np.random.default_rng(0)
    scores = (rng.random(50_000) ** 8 / 4).astype(np.float32)
    probabilities = calibrate_scores(torch.from_numpy(scores), 0.7, 1.0).numpy()
    is_correct = rng.random(len(scores)) < probabilities
    fitted = fit_calibration(scores, is_correct, int(is_correct.sum()), Calibration())
    assert fitted[:2] == pytest.approx((0.7, 1.0), abs=0.06)
    f1 = [
        2 * is_correct[probabilities >= t].sum() / ((probabilities >= t).sum() + is_correct.sum())
        for t in (fitted.threshold, *np.arange(1, 10) / 20)
    ]
    assert f1[0] > max(f1) - 0.005
    small_sample_fit = fit_calibration(scores[:30], ~is_correct[:30], 3, fitted)
    assert small_sample_fit.slope > 0 and small_sample_fit.threshold == pytest.approx(fitted.threshold, abs=0.02)


def test_format_1_run_has_raw_scores_and_no_threshold(aggnn_command, stored_run):
    def predict_scores(*options):
        line = json.loads(aggnn_command("predict", stored_run, stored_run / "photograph.png", *options).out)
        return [relation["score"] for relation in line["relations"]]

    filtered, unfiltered = predict_scores(), predict_scores("--all")
    assert filtered[0] == unfiltered[0] and min(filtered) < 0.01 and len(filtered) < len(unfiltered)
    assert predict_scores("--top", 2) == filtered[:2] and min(predict_scores("--min-score", 0.5)) >= 0.5


def test_threshold_applies_to_predict_but_not_to_eval(owl_run, shapes_directory, tmp_path):
    model, image_path = aggnn.load(owl_run), shapes_directory / "test" / "test_00001.png"
    assert model._thresholds["predcls"] == model.model.get_calibration("predcls").threshold > 0
    model._clutter_rules = None
    boxes = [[10 * i, 9 * i, 10 * i + 20, 9 * i + 20] for i in range(11)]
    ranking = model.predict(image_path, boxes, ["red circle"] * 11, all=True).best_relations()
    threshold = model._thresholds["predcls"] = (ranking[9].score + ranking[10].score) / 2
    assert model.predict(image_path, boxes, ["red circle"] * 11).relations == [
        r for r in ranking if r.score >= threshold
    ]
    assert len(model.predict(image_path, boxes, top=105).relations) == 105
    aggnn.evaluate(owl_run, shapes_directory, task="sgdet", save=tmp_path)
    saved = json.loads((tmp_path / "sgdet.jsonl").read_text().splitlines()[0])
    assert len(saved["relations"]) == len(model.predict(image_path, all=True).relations) >= 100


def test_ranking_contains_every_triplet_above_min_score(owl_run, shapes_directory):
    model, path = aggnn.load(owl_run, all=True), shapes_directory / "test" / "test_00001.png"
    expected = model.predict(path, top=1000).relations
    assert model.predict(path, min_score=expected[900].score).relations[:901] == expected[:901]


def test_confident_detections_are_not_limited_by_the_slot_count(owl_run, stored_run, monkeypatch, caplog):
    path, model = stored_run / "photograph.png", aggnn.load(owl_run, all=True)
    objects = model.predict(path).objects
    monkeypatch.setattr("aggnn.inference.graph_filter.MIN_OBJECT_SCORE", objects[-1].score / 1.001)
    more_objects = model.predict(path).objects
    assert len(objects) == 32 and len(more_objects) > 32 and more_objects[:32] == objects
    assert more_objects[-1].score < objects[-1].score and not caplog.records
    monkeypatch.setattr("aggnn.inference.truncation.MAX_ATTENTION_SLOTS", 32)
    assert model.predict(path).objects == objects and f"{path}: the detector reached its limit of 32" in caplog.text


def test_output_formats_and_version_option(aggnn_command, stored_run):
    image_path = stored_run / "photograph.png"
    text = aggnn_command("predict", stored_run, image_path, "--format", "text").out
    assert text == f"{aggnn.load(stored_run).predict(image_path)}\n\n"
    (task,) = json.loads(aggnn_command("predict", stored_run, image_path, "--format", "label-studio", "--top", 1).out)
    assert [entry["type"] for entry in task["predictions"][0]["result"]].count("relation") == 1
    assert aggnn_command("--version").out.startswith("aggnn 0.")


@pytest.mark.skipif(not STARTER.is_dir(), reason="the starter has been removed")
def test_starter_is_small_and_contains_no_image_paths():
    assert sorted(path.name for path in STARTER.iterdir()) == ["model.safetensors", "run.json"]
    assert sum(path.stat().st_size for path in STARTER.iterdir()) <= 10_000_000
    assert ".jpg" not in (STARTER / "run.json").read_text()
    assert all(tensor.isfinite().all() for tensor in load_file(STARTER / "model.safetensors").values())


def test_local_starter_directory_replaces_missing_bundled_run(aggnn_command, stored_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("aggnn.run.directory._STARTER_DIRECTORY", tmp_path / "removed" / "starter")
    assert "has no starter" in aggnn_command("predict", "starter", stored_run / "photograph.png").get_error_line()
    (tmp_path / "starter").symlink_to(stored_run)
    assert "red circle" in aggnn.load("starter").vocabulary.classes
