"""`aggnn export`: the ONNX model's outputs compared with those of `Predictor`."""

import json
import logging
import warnings

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import aggnn
from aggnn.export.onnx import _ignore_known_warnings

RESNET_CONFIG = {"vision.pretrained": False, "vision.padding": False, "vision.image_size": 100, "graph.rank": "full"}


def export_and_load(aggnn_command, run, directory):
    result = aggnn_command("export", run, "--out", directory / "model.onnx")
    assert (result.status, result.out, result.err) == (0, "", "")
    assert b"site-packages" not in (directory / "model.onnx").read_bytes()
    return onnxruntime.InferenceSession(directory / "model.onnx"), aggnn.load(run, "cpu", "fp32", all=True)


def assert_onnx_matches_predictor(session, model, image, box_count, labeled_count=0):
    rng = np.random.default_rng(box_count)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["aggnn"])
    starts = rng.uniform(0, 0.6, (box_count, 2))
    boxes = (np.hstack([starts, starts + rng.uniform(0.1, 0.4, (box_count, 2))]) * (image.size * 2)).astype(np.float32)
    labels = rng.integers(1, 7, box_count) * (np.arange(box_count) < labeled_count)
    box_inputs = {"boxes": boxes, "labels": labels} if box_count else {}
    pixels = np.asarray(model.model.vision.transform.load_image(image, upright=True)[0])
    object_boxes, object_labels, object_scores, triplets, scores = session.run(
        None, {"pixels": pixels, "size": np.array(image.size)} | box_inputs
    )

    label_names = [metadata["classes"][label] if label else None for label in labels]
    expected = model.predict(image, boxes, label_names) if box_count else model.predict(image)
    assert [metadata["classes"][label] for label in object_labels] == [entry.label for entry in expected.objects]
    np.testing.assert_allclose(object_boxes, [entry.box for entry in expected.objects], atol=0.01)
    np.testing.assert_allclose(object_scores, [entry.score for entry in expected.objects], rtol=1e-3)
    best = expected.best_relations(100)
    np.testing.assert_allclose(scores, [relation.score for relation in best], rtol=1e-3)
    by_triplet = {(r.subject, r.predicate, r.object): r.score for r in expected.relations}
    for (subject, predicate, object_), score in zip(triplets[:20], scores, strict=False):
        assert by_triplet[subject, metadata["predicates"][predicate], object_] == pytest.approx(score, rel=1e-3)


def test_export_with_frozen_detector_matches_predictor(aggnn_command, owl_run, stored_run, tmp_path):
    session, model = export_and_load(aggnn_command, owl_run, tmp_path)
    image = Image.open(stored_run / "photograph.png").resize((200, 120))
    for count, labeled_count in (0, 0), (1, 0), (2, 2), (7, 0), (60, 30):
        assert_onnx_matches_predictor(session, model, image, count, labeled_count)
    pixels = np.asarray(model.model.vision.transform.load_image(image, upright=True)[0])
    no_boxes = {"pixels": pixels, "size": np.array(image.size), "boxes": np.zeros((0, 4), np.float32)}
    assert [x.shape for x in session.run(None, no_boxes)] == [(0, 4), (0,), (0,), (0, 3), (0,)]
    assert "already exists" in aggnn_command("export", owl_run, "--out", tmp_path / "model.onnx").get_error_line()


@pytest.mark.parametrize(
    "options",
    [
        {"backbone": "test_resnet", "config": RESNET_CONFIG, "attention": "slot"},
        {"no_photographs": True, "context": "transformer"},
    ],
    ids=["backbone", "no_images"],
)
def test_export_without_detector_matches_predictor(options, aggnn_command, shapes_directory, stored_run, tmp_path):
    run = aggnn.train(shapes_directory, tmp_path / "run", preset="tiny", no_detector=True, epochs=1, **options)
    session, model = export_and_load(aggnn_command, run, tmp_path)
    for size, count in ((200, 120), 3), ((40, 300), 12), ((128, 128), 1):
        assert_onnx_matches_predictor(
            session, model, Image.open(stored_run / "photograph.png").resize(size), count, labeled_count=2
        )


def test_export_suppresses_only_known_warnings(caplog, recwarn):
    logger = logging.getLogger("onnx_ir._convenience")
    known_message = "Attribute type is ambiguous because it is an empty sequence."
    with _ignore_known_warnings():
        for message in "ONNX export for RoIAlign with a non-zero sampling_ratio is not supported.", "new warning":
            warnings.warn(message, stacklevel=1)
        logger.warning(known_message)
        logger.warning("new message")
    logger.warning(known_message)
    assert [str(warning.message) for warning in recwarn] == ["new warning"]
    assert caplog.messages == ["new message", known_message]


def test_export_rejects_faster_rcnn(aggnn_command, stored_run, tmp_path):
    assert "Faster R-CNN" in aggnn_command("export", stored_run, "--out", tmp_path / "model.onnx").get_error_line()
    assert not list(tmp_path.iterdir())
