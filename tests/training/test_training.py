"""Pair sampling, augmentation, presets, edge-case annotations and input validation in training."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from aggnn.config import PRESETS, GraphStage, apply_overrides, flatten_settings
from aggnn.data.layouts import open_dataset
from aggnn.data.statistics import compute_statistics
from aggnn.inference.batching import ImageLoader
from aggnn.model.model import SceneGraphModel
from aggnn.model.vision.base import ResizeTransform
from aggnn.runtime.device_config import DeviceConfig
from aggnn.training.losses import DetectorLoss, GraphLoss, MicroBatch, flip_horizontally
from aggnn.training.pair_sampling import sample_pairs, sample_targets
from aggnn.training.plan import TrainingRequest, create_plan
from aggnn.training.trainer import StepResult, Trainer
from tests.model.factories import make_random_graph, make_small_model
from tests.training.runs import copy_modified_dataset, load_weights, make_train_arguments


@given(st.integers(0, 99), st.integers(1, 7), st.lists(st.integers(-1, 6), max_size=9), st.integers(1, 40))
def test_sampled_pairs_have_annotated_predicates(seed, boxes, matches, max_pairs):
    graph, matches = make_random_graph(seed, boxes), np.array([match for match in matches if match < boxes], np.intp)
    pairs, targets = sample_pairs(graph, matches, max_pairs, 5, np.random.default_rng(seed))
    assert len(pairs) == len({*map(tuple, pairs)}) <= max_pairs and (pairs[:, 0] != pairs[:, 1]).all()
    assert len(pairs) or len(matches) < 2
    for pair, target in zip(matches[pairs], targets, strict=True):
        predicates = [p for s, p, o in graph.relations if [s, o] == pair.tolist() and s != o] or [0]
        np.testing.assert_allclose(target, np.bincount(predicates, minlength=5) / len(predicates))


@pytest.mark.parametrize("even", [False, True])
def test_even_pairs_selects_per_pair_or_per_image_weights(even):
    graphs, stage = [make_random_graph(0, 2), make_random_graph(1, 9)], GraphStage(pairs=20, even_pairs=even)
    rngs = [np.random.default_rng(seed) for seed in (0, 1)]
    targets = sample_targets(graphs, [np.arange(2), np.arange(9)], rngs, stage, 5)
    assert (targets.pairs[:2] < 2).all() and (targets.pairs[2:] >= 2).all()
    assert targets.pair_weights.tolist() == pytest.approx([1 / 20 if even else 1 / 2] * 2 + [1 / 20] * 20)


def test_horizontal_flip_moves_boxes_with_pixels(shapes_directory):
    dataset = open_dataset(shapes_directory)
    batch = ImageLoader(ResizeTransform(128))(dataset.resolve_images(dataset.get_split("val")[:2]))
    images, ground_truths = flip_horizontally(batch.images, batch.boxes, [True, False])
    (x1, y1, x2, y2), (a1, b1, a2, b2) = (t[0].boxes_xyxy[0].int() for t in (batch.boxes, ground_truths))
    assert torch.equal(images.pixels[0, b1:b2, a1:a2], batch.images.pixels[0, y1:y2, x1:x2].flip(1))
    assert torch.equal(images.pixels[1], batch.images.pixels[1])


@pytest.mark.parametrize("overrides", [{}, {"detector_stage__mirror": True}])
def test_images_are_flipped_only_if_mirror_is_set(overrides, shapes_directory):
    dataset, model, backbone_inputs = open_dataset(shapes_directory), make_small_model(detector=True, **overrides), []
    graphs = [replace(g, labels=np.ones_like(g.labels)) for g in dataset.resolve_images(dataset.get_split("val"))]
    model.vision.backbone.register_forward_pre_hook(lambda _, inputs: backbone_inputs.append(inputs[0]))
    micro_batch = MicroBatch(
        ImageLoader(model.vision.transform)(graphs), [np.random.default_rng(seed) for seed in range(4)]
    )
    DetectorLoss(model).train()(micro_batch)
    assert torch.equal(backbone_inputs[0], micro_batch.batch.images.pixels) == (not overrides)
    assert not any(settings.detector_stage.mirror for settings in PRESETS.values())


def test_paper_preset_matches_published_settings():
    expected = {
        "vision": {"backbone": "vgg16", "proposals": 256, "pooling": "max", "grid": 7, "features": 1024},
        "graph": {"hidden": 512, "relation_hidden": 500, "attention": "slot", "rank": "full", "appearance": 1.0},
        "detector_stage": {"optimizer": "sgd", "learning_rate": 1e-4, "batch": 16, "weight_decay": 1e-4},
        "graph_stage": {"optimizer": "adam", "learning_rate": 1e-4, "vision_learning_rate": 1e-6, "batch": 8}
        | {"weight_decay": 1e-4, "object_weight": 0.7, "relation_weight": 0.3},
    }
    settings = flatten_settings(PRESETS["paper"])
    assert {table: {key: settings[f"{table}.{key}"] for key in keys} for table, keys in expected.items()} == expected
    assert not settings["graph.geometry"] and not settings["graph.frequency"]


@pytest.mark.parametrize(
    ("stage", "nodes"), [("detector", "annotated"), ("graph", "annotated"), ("graph", "proposals")]
)
def test_paper_preset_stages_give_gradients_to_all_trainable_parameters(stage, nodes, shapes_directory):
    narrow = {"vision.backbone": "test_resnet", "vision.image_size": 128, "vision.features": 16, "graph.hidden": 8}
    settings = apply_overrides(PRESETS["paper"], narrow | {"vision.proposals": 32, "graph_stage.nodes": nodes})
    dataset = open_dataset(shapes_directory)
    graphs = dataset.resolve_images(dataset.get_split("val"))
    torch.manual_seed(0)
    model = SceneGraphModel(settings, dataset.vocabulary, compute_statistics(graphs, dataset.vocabulary))
    criterion = (DetectorLoss if stage == "detector" else GraphLoss)(model).train()
    trainer = Trainer(criterion, getattr(settings, f"{stage}_stage"), graphs, DeviceConfig.from_options("cpu"))
    assert trainer.train_step(0, next(trainer.load_shards(0, 1))).is_applied
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == (stage == "detector" and name.startswith("graph.")), name
        # timm initializes the last scale of each residual branch to zero, so that branch gets a zero gradient.
        assert parameter.grad is None or parameter.grad.any() or name.startswith("vision.backbone.network.layer"), name


FAST_EXTRAS = "graph.profiles = true\ngraph.shortcut = true\ngraph_stage.even_pairs = true\ngraph_stage.subnodes = 4"


def add_edge_cases(annotations):
    """Add images with no box, one box and no relation; empty and out-of-bounds boxes; duplicate and self-relations."""
    empty, single_box, unrelated = (image["id"] for image in annotations["images"][:3])
    boxes, relations = annotations["annotations"], annotations["rel_annotations"]
    kept_box = next(box for box in boxes if box["image_id"] == single_box)
    boxes[:] = [box for box in boxes if box["image_id"] not in (empty, single_box) or box is kept_box]
    relations[:] = [relation for relation in relations if relation["image_id"] not in (empty, single_box, unrelated)]
    relations += [relations[0], relations[0] | {"object_id": relations[0]["subject_id"]}]
    boxes[-1]["bbox"], boxes[-2]["bbox"], boxes[-3]["bbox"] = [9, 9, 0, 0], [-20, 100, 300, 90], [200, 200, 9, 9]


@pytest.mark.parametrize(
    ("options", "config"),
    [
        ([], "graph_stage.micro_batch = 1"),
        (["--nodes", "proposals", "--precision", "bf16"], FAST_EXTRAS),
        ([], FAST_EXTRAS),
        (["--nodes", "proposals", "--attention", "slot"], "graph_stage.vision_learning_rate = 1e-4"),
        (["--nodes", "proposals", "--no-embedding", "--attention", "uniform"], "detector_stage.micro_batch = 1"),
        (["--nodes", "proposals", "--precision", "bf16"], "graph_stage.vision_learning_rate = 1e-4"),
        (["--no-detector", "--rank", "full"], "graph_stage.micro_batch = 1"),
    ],
)
def test_edge_case_images_are_reported_and_train_without_error(
    options, config, aggnn_command, shapes_directory, tmp_path
):
    data = copy_modified_dataset(shapes_directory, tmp_path / "data", add_edge_cases)
    shutil.rmtree(data / "val")
    shutil.copytree(data / "train", data / "val")
    for path in data.glob("val/*.png"):  # an exact copy would be excluded from training
        ImageOps.invert(Image.open(path)).save(path)
    result = aggnn_command(*make_train_arguments(data, tmp_path / "run", *options, "--epochs", 1, config=config))
    assert result.status == 0 and "not finite" not in result.err
    assert ("error in training" in result.err) == (config == FAST_EXTRAS)
    for message in ("no box are skipped: 1", "self-relations are skipped: 1", "boxes are clipped: 2", "no area"):
        assert message in result.err
    summaries = json.loads(aggnn_command("eval", tmp_path / "run", "--data", data, "--split", "val", "--json").out)
    assert {metrics["images"] for metrics in summaries.values()} == {17}


def test_init_reuses_detector_and_logs_it(aggnn_command, shapes_directory, tmp_path):
    first, second = tmp_path / "detector", tmp_path / "run"
    (tmp_path / "detector.toml").write_text("detector_stage.epochs = 1\ngraph_stage.epochs = 0\nvision.features = 24")
    arguments = (
        "--data",
        shapes_directory,
        "--preset",
        "tiny",
        "--device",
        "cpu",
        "--config",
        tmp_path / "detector.toml",
    )
    assert aggnn_command("train", "--out", first, *arguments).status == 0
    assert "only its detector" in aggnn_command("eval", first, "--data", shapes_directory).get_error_line()

    result = aggnn_command(*make_train_arguments(shapes_directory, second, "--init", first, "--seed", 1))
    assert (
        "detector, 6 classes and 6 predicates; new: graph network" in result.err and "detector, epoch" not in result.err
    )
    assert (
        "already finished"
        in aggnn_command(*make_train_arguments(shapes_directory, second, "--resume", "--seed", 1)).err
    )
    for name, tensor in load_weights(first).items():
        assert name.startswith(("graph.", "thresholds", "calibration")) or torch.equal(
            load_weights(second)[name], tensor
        )


def test_init_with_new_classes_retrains_detector(aggnn_command, shapes_directory, stored_run, tmp_path):
    data = tmp_path / "data"
    shutil.copytree(shapes_directory, data)
    for path in data.glob("*/*.json"):
        path.write_text(path.read_text().replace("red circle", "tomato"))
    result = aggnn_command(*make_train_arguments(data, tmp_path / "run", "--init", stored_run, "--epochs", 1))
    assert '1 class ("tomato")' in result.err and "detector, epoch" in result.err


def test_init_ignores_order_and_spelling_of_names(shapes_directory, stored_run, tmp_path):
    data = shutil.copytree(shapes_directory, tmp_path / "data")
    for path in data.glob("*/*.json"):
        path.write_text(path.read_text().replace("red circle", "Red  Circle").replace("below", "BELOW"))
    plans = [
        create_plan(TrainingRequest([directory], tmp_path / "run", preset="tiny", init=stored_run))
        for directory in (shapes_directory, data)
    ]
    assert plans[1].run.metadata == plans[0].run.metadata


def test_invalid_input_is_rejected_before_any_write(aggnn_command, shapes_directory, tmp_path):
    output_directory = tmp_path / "run"

    def get_error(data, *options, config=""):
        result = aggnn_command(*make_train_arguments(data, output_directory, *options, config=config))
        assert not output_directory.exists() and len(result.err.splitlines()) == 1
        return result.get_error_line()

    def normalize_boxes(annotations):
        for box in annotations["annotations"]:
            box["bbox"] = [x / 128 for x in box["bbox"]]

    def add_boxes(annotations):
        annotations["annotations"] += [annotations["annotations"][0] | {"id": 9000 + n} for n in range(300)]

    assert "nowhere" in get_error(tmp_path / "nowhere")
    assert "77" in get_error(
        copy_modified_dataset(shapes_directory, tmp_path / "a", lambda a: a["annotations"][0].update(category_id=77))
    )
    assert "gone.png" in get_error(
        copy_modified_dataset(shapes_directory, tmp_path / "b", lambda a: a["images"][0].update(file_name="gone.png"))
    )
    assert "slot attention takes 256" in get_error(
        copy_modified_dataset(shapes_directory, tmp_path / "c", add_boxes), "--attention", "slot"
    )
    assert "no relation" in get_error(
        copy_modified_dataset(shapes_directory, tmp_path / "d", lambda a: a["rel_annotations"].clear(), "val")
    )
    assert "between 0 and 1" in get_error(copy_modified_dataset(shapes_directory, tmp_path / "e", normalize_boxes))
    assert "'graph.hidden'" in get_error(shapes_directory, config="graph.hiden = 3")
    assert "needs a detector" in get_error(shapes_directory, "--no-detector", "--nodes", "proposals")
    assert "random backbone" in get_error(
        shapes_directory, "--no-detector", config="graph_stage.vision_learning_rate = 0"
    )
    assert "--rank" in get_error(shapes_directory, "--rank", "1")
    assert "--epochs" in get_error(shapes_directory, "--epochs", "many")
    assert "not a run directory" in get_error(shapes_directory, "--init", shapes_directory)


def test_faster_rcnn_on_small_dataset_suggests_frozen_detector(aggnn_command, shapes_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    monkeypatch.setattr(Trainer, "train_step", lambda *_: signal.raise_signal(signal.SIGINT) or StepResult({}, True))
    for backbone in ("test_resnet", "tiny"):
        options = "--backbone", backbone
        result = aggnn_command(*make_train_arguments(shapes_directory, tmp_path / backbone, *options))
        assert ("--detector google/owlvit-base-patch32" in result.err) == (backbone != "tiny")
