"""Loading a stored run: format 1, and invalid files."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import aggnn
from aggnn.run.directory import Run


@pytest.fixture
def run(stored_run, tmp_path):
    return shutil.copytree(stored_run, tmp_path / "moved é")


def test_format_1_run_reproduces_stored_predictions(run):
    expected = json.loads((run / "expected.jsonl").read_text())
    prediction = aggnn.load(run, "cpu", all=True).predict(run / "photograph.png")
    assert [entry.label for entry in prediction.objects] == [entry["label"] for entry in expected["objects"]]
    for entry, stored in zip(prediction.objects, expected["objects"], strict=True):
        assert entry.box == pytest.approx(stored["box"], abs=0.01)
    scores = {(r.subject, r.predicate, r.object): r.score for r in prediction.relations}
    for stored in expected["relations"][:20]:
        assert scores[stored["subject"], stored["predicate"], stored["object"]] == pytest.approx(
            stored["score"], abs=1e-3
        )


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda weights: weights.pop("graph.initial.bias"), "graph.initial.bias is missing"),
        (lambda weights: weights.pop("graph.encoder.basis"), "graph.context.encoder.basis is missing"),
        (lambda weights: weights.update(extra=torch.ones(1)), "extra is unexpected"),
        (lambda weights: weights.update(thresholds=torch.ones(2)), "thresholds has shape [2], expected [3]"),
    ],
)
def test_mismatched_weights_are_rejected(modify, message, run, aggnn_command):
    weights = {name: tensor.clone() for name, tensor in load_file(run / "model.safetensors").items()}
    modify(weights)
    save_file(weights, run / "model.safetensors", {"stage": "finished"})
    assert message in aggnn_command("predict", run, run / "photograph.png").get_error_line()


def test_truncated_weights_file_is_rejected(run, aggnn_command):
    (run / "model.safetensors").write_bytes((run / "model.safetensors").read_bytes()[:-9])
    assert "model.safetensors: cannot be read" in aggnn_command("predict", run, run / "photograph.png").get_error_line()


def test_newer_format_is_rejected(run, aggnn_command):
    (run / "run.json").write_text('{"format": 3, "something": "new"}')
    assert "upgrade aggnn" in aggnn_command("predict", run, run / "photograph.png").get_error_line()


@pytest.mark.parametrize(("name", "mirrored"), [("red circle", True), ("Left hand", False)])
def test_format_1_mirror_setting_is_inferred_from_class_names(name, mirrored, run):
    (run / "run.json").write_text((run / "run.json").read_text().replace("red circle", name))
    settings = Run.from_directory(run).metadata.settings
    assert settings.detector_stage.mirror == mirrored and not settings.graph.prune


def test_load_preserves_global_rng_state(run):
    before = torch.get_rng_state()
    aggnn.load(run)
    assert torch.equal(torch.get_rng_state(), before)
