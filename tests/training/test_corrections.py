"""Fine-tuning relearns what the annotations correct, and keeps the classes that they do not list."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import aggnn
from aggnn.data.layouts import open_dataset
from aggnn.export.label_studio import to_task
from aggnn.inference.batching import ImageLoader
from aggnn.model.regions import Boxes
from aggnn.run.directory import FineTuningState, Run
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.scene_graph import SceneGraph, ScoredGraph
from aggnn.training import validation
from aggnn.training.datasets import DatasetSpec
from aggnn.training.fine_tuning import get_damped_views
from aggnn.training.plan import TrainingPlan
from aggnn.training.source_predictions import SourcePrediction, compare_predictions
from tests.model.factories import make_small_model

BOXES = np.array([[0, 0, 30, 30], [40, 0, 70, 30], [0, 40, 30, 70]], np.float32)
RELATIONS = np.array([[0, 1, 1], [1, 2, 0], [0, 3, 2]])
PREDICTED = ScoredGraph(BOXES, np.array([1, 2, 3]), np.full(3, 0.75, np.float32), RELATIONS, np.ones(3, np.float32))
UNCHANGED = SceneGraph("image", BOXES, PREDICTED.labels, RELATIONS, (100, 100))
DELETED = replace(UNCHANGED, boxes=BOXES[:2], labels=PREDICTED.labels[:2], relations=RELATIONS[:2])
HAND_DRAWN = replace(DELETED, boxes=DELETED.boxes + 1)


def compare_with_predicted(graphs, listed=()):
    is_listed = np.isin(np.arange(6), [*listed, *np.concatenate([graph.labels for graph in graphs])])
    return compare_predictions(graphs, [SourcePrediction(PREDICTED, PREDICTED)] * len(graphs), is_listed)


@pytest.mark.parametrize(
    ("graphs", "listed", "expected_classes", "expected_predicates"),
    [
        pytest.param([UNCHANGED] * 8, (), (), (), id="accepted"),
        pytest.param([DELETED] * 8, (), (3,), (), id="class deleted"),
        pytest.param([DELETED] * 7 + [UNCHANGED], (), (3,), (), id="class mostly deleted"),
        pytest.param([DELETED] * 3 + [UNCHANGED] * 20, (), (), (), id="isolated errors"),
        pytest.param([replace(UNCHANGED, labels=np.array([1, 2, 5]))] * 8, (), (3, 5), (), id="class replaced"),
        pytest.param([replace(UNCHANGED, relations=RELATIONS[1:])] * 8, (), (), (1,), id="predicate deleted"),
        pytest.param([replace(UNCHANGED, relations=np.array([[2, 4, 1]]))] * 8, (), (), (), id="only boxes imported"),
        pytest.param([HAND_DRAWN] * 8, (), (), (), id="class not listed"),
        pytest.param([HAND_DRAWN] * 8, (3,), (3,), (), id="class listed but absent"),
    ],
)
def test_comparison_finds_corrected_names(graphs, listed, expected_classes, expected_predicates):
    assert compare_with_predicted(graphs, listed)[:2] == (expected_classes, expected_predicates)


def test_pseudo_labels_cover_unlisted_classes_but_not_deleted_boxes():
    assert compare_with_predicted([HAND_DRAWN, DELETED]).pseudo_labels.tolist() == [
        [0, *BOXES[2], 3, 0.75],
        [1, *BOXES[2], 3, 0],
    ]
    assert len(compare_with_predicted([DELETED] * 8).pseudo_labels) == 0


def test_only_rows_of_corrected_names_are_undamped(owl_run):
    model = Run.from_directory(owl_run).load_model().requires_grad_()
    shapes = {name: list(parameter.shape) for name, parameter in model.named_parameters()}
    for view in get_damped_views(model, FineTuningState(shapes, 0.1, (1, 2, 6), (3,))):
        view.fill_(torch.nan)
    assert model.vision.adapter.by_class.bias.isfinite().nonzero().flatten().tolist() == [0, 1, 5]
    assert model.graph.relation_head.classifier.weight.isfinite().any(1).nonzero().flatten().tolist() == [3]
    assert model.graph.initial.weight.isnan().all()


def load_image_batch(model, shapes):
    dataset = open_dataset(shapes)
    batch = ImageLoader(model.vision.transform)(dataset.resolve_images(dataset.get_split("val")[:1]))
    return batch.with_feature_maps(model).images


def test_frozen_detector_uses_pseudo_label_scores_as_targets(owl_run, shapes_directory):
    vision = (model := Run.from_directory(owl_run).load_model().requires_grad_()).vision
    images = load_image_batch(model, shapes_directory)
    detected = vision.detect_objects(images)[0].output
    label, score = detected.labels[:1], detected.scores[:1].detach()

    def compute_gradient(target_score):
        ground_truth = Boxes(detected.boxes_xyxy[:1], detected.size, label, target_score)
        loss = vision.compute_losses(images, [ground_truth], torch.arange(7) != label)["detection_label"]
        return torch.autograd.grad(loss, vision.adapter.by_class.bias)[0][label - 1].item()

    assert compute_gradient(score) == pytest.approx(0, abs=1e-6)
    assert compute_gradient(score * 0) == pytest.approx(score.item() / 8, rel=1e-3)


def test_faster_rcnn_trains_on_confident_unannotated_pseudo_labels(shapes_directory, monkeypatch):
    vision = (model := make_small_model(detector=True).train()).vision
    images, targets, select_samples = (
        load_image_batch(model, shapes_directory),
        [],
        vision.sampler.select_training_samples,
    )
    monkeypatch.setattr(
        vision.sampler, "select_training_samples", lambda *args: targets.extend(args[1]) or select_samples(*args)
    )
    ground_truth = Boxes.from_arrays(BOXES[[0, 0, 1, 2]], images.sizes[0], [1, 2, 3, 4], [1, 0.9, 0.9, 0.05])
    samples = vision.sample_proposals(images, [ground_truth], torch.arange(6) < 2)
    assert targets[0]["labels"].tolist() == [1, 3]
    assert set(samples.matches.tolist()) == {-1, 0} and set(samples.regions.labels.tolist()) == {0, 1}


def test_calibration_ignores_unlisted_predicates(stored_run, shapes_directory):
    model, dataset = Run.from_directory(stored_run).load_model(), open_dataset(shapes_directory)
    expected, names = model.calibration.clone(), replace(model.vocabulary, predicates=("-", "unknown"))
    plan = TrainingPlan(
        Run.from_directory(stored_run),
        None,
        [],
        dataset.resolve_images(dataset.get_split("val")[:1]),
        [DatasetSpec(names)],
    )
    validation.fit_thresholds(model, plan, DeviceConfig.from_options("cpu"), None)
    assert torch.equal(model.calibration, expected)


def test_class_deleted_in_label_studio_is_unlearned(stored_run, shapes_directory, tmp_path, monkeypatch):
    def count_objects(predictions):
        labels = [entry.label for prediction in predictions for entry in prediction.objects]
        return labels.count("red circle"), len(labels) - labels.count("red circle")

    monkeypatch.chdir(shapes_directory)
    before, tasks = aggnn.load(stored_run).predict("train"), []
    for task in map(to_task, before):
        results = [result for result in task["predictions"][0]["result"] if "red circle" not in str(result)]
        tasks.append({"annotations": [{"result": results}], "data": task["data"]})
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    config = {"detector_stage.epochs": 3, "detector_stage.batch": 4, "graph_stage.epochs": 1}
    run = aggnn.train(
        tmp_path / "export.json", tmp_path / "run", images=shapes_directory, init=stored_run, config=config
    )
    (deleted_before, others_before), (deleted, others) = map(count_objects, (before, aggnn.load(run).predict("train")))
    assert deleted < deleted_before / 2 and others > 0.8 * others_before
