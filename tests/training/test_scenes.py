"""Synthetic scenes that each need one specific component of the model."""

import aggnn
from aggnn.data.shapes import write_shapes


def train_and_compute_recall(data, output_directory, task, **options):
    run = aggnn.train(
        data,
        output_directory,
        preset="tiny",
        no_detector=True,
        device="cpu",
        config={"graph_stage.batch": 8},
        **options,
    )
    return aggnn.evaluate(run, data, task=task)[task]["R@50"]


def test_encoder_infers_class_from_neighbor(tmp_path):
    # Chance level is 50, with a standard deviation of 50 / sqrt(test). For any weights, 65 is over 4 of those above.
    write_shapes(tmp_path / "data", train=400, val=20, test=200, scene="neighbours")
    assert train_and_compute_recall(tmp_path / "data", tmp_path / "glstm", "sgcls", epochs=3) >= 90
    assert train_and_compute_recall(tmp_path / "data", tmp_path / "none", "sgcls", epochs=3, context="none") < 65


def test_surroundings_detect_cord_between_shapes(tmp_path):
    write_shapes(tmp_path / "data", train=400, val=20, test=60, scene="cords")
    assert train_and_compute_recall(tmp_path / "data", tmp_path / "run", "predcls", epochs=2) >= 90
