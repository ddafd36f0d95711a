"""Detection of wrong box conventions, in every command that reads boxes."""

import json

import numpy as np
import pytest

from aggnn.data.box_diagnostics import BoxDiagnostics
from aggnn.data.layouts import open_dataset
from aggnn.errors import InputError
from tests.scoring.graphs import write_json_lines
from tests.training.runs import copy_modified_dataset, make_train_arguments

WRONG_CONVENTIONS = {
    "normalized, not pixels": lambda x, y, w, h: [x / 128, y / 128, (128.02 - x) / 128, h / 128],
    "is in xyxy format": lambda x, y, w, h: [x, y, x + w, y + h],
    "far past the border": lambda *box: [3 * value for value in box],
}


@pytest.mark.parametrize("cause", WRONG_CONVENTIONS)
def test_all_commands_reject_wrong_box_convention(cause, aggnn_command, shapes_directory, stored_run, tmp_path):
    def convert_boxes(annotations):
        for box in annotations["annotations"]:
            box["bbox"] = box["bbox"] if box["image_id"] == 1 else WRONG_CONVENTIONS[cause](*box["bbox"])

    def write_predictions(directory):
        detection = {"label": "red circle", "score": 1}
        lines = [
            {
                "image": graph.image,
                "objects": [detection | {"box": box} for box in graph.boxes.tolist()],
                "relations": [],
            }
            for graph in open_dataset(directory).stored["train"]
        ]
        return write_json_lines(tmp_path / f"{directory.name}.jsonl", *lines)

    data, train = copy_modified_dataset(shapes_directory, tmp_path / "data", convert_boxes), ("--split", "train")
    for arguments in (
        make_train_arguments(data, tmp_path / "run"),
        ("eval", stored_run, "--data", data, *train),
        ("score", write_predictions(shapes_directory), "--data", data, *train),
        ("score", write_predictions(data), "--data", shapes_directory, *train),
        ("predict", stored_run, shapes_directory / "train", "--boxes", write_predictions(data)),
    ):
        result = aggnn_command(*arguments)
        assert cause in result.get_error_line() and not result.out
    assert cause in aggnn_command("inspect", data).out
    assert cause in json.loads(aggnn_command("inspect", data, "--json").out)["faults"][0]


def diagnose_normalized_boxes(normalized_count, image_count, size=(100, 100), image_size=None):
    diagnostics = BoxDiagnostics("data", image_size)
    for image in range(image_count):
        diagnostics.add_image(
            str(image), np.float32([[20, 20, 50, 50]]) / (100 if image < normalized_count else 1), size
        )
    return diagnostics


def test_isolated_outliers_only_log_warning(caplog):
    diagnose_normalized_boxes(2, 5).check_boxes()
    diagnose_normalized_boxes(10, 100).check_boxes()
    assert "10 of 100 images" in caplog.text
    with pytest.raises(InputError, match="11 of 100 images"):
        diagnose_normalized_boxes(11, 100).check_boxes()


def diagnose_relative_boxes(scale, size, relative_count, image_count):
    diagnostics = BoxDiagnostics("data")
    for index in range(image_count):
        fractions = np.float32([[0.1, 0.05, 0.5, 0.95], [0.05, 0.45, 0.9, 0.9]])
        diagnostics.add_image(str(index), fractions * (scale if index < relative_count else size * 2), size)
    return diagnostics


def test_percentages_are_rejected():
    with pytest.raises(InputError, match=r"9 of 10 images.* never exceed x = 100 or y = 100"):
        diagnose_relative_boxes(100, (800, 600), 9, 10).check_boxes()


@pytest.mark.parametrize(
    ("scale", "size", "relative_count", "image_count", "warning_count"),
    [
        (100, (800, 600), 1, 1, 1),
        (100, (800, 600), 6, 20, 1),
        (1000, (1920, 1080), 20, 20, 1),
        (100, (800, 600), 2, 20, 0),
        (100, (128, 128), 20, 20, 0),
    ],
)
def test_weak_evidence_of_a_relative_scale_warns(scale, size, relative_count, image_count, warning_count, caplog):
    diagnose_relative_boxes(scale, size, relative_count, image_count).check_boxes()
    assert caplog.text.count(f"never exceed x = {scale} ") == len(caplog.messages) == warning_count


def test_warns_about_tiny_objects(caplog):
    diagnose_normalized_boxes(0, 3, (1000, 800), 592).check_boxes()
    assert not caplog.text
    diagnose_normalized_boxes(0, 3, (4000, 3000), 592).check_boxes()
    assert "3 of 3 objects are under 8 pixels long at vision.image_size = 592" in caplog.text


@pytest.mark.parametrize("name", ["vrd", "vrd_annotations", "vg_h5", "gqa"])
def test_real_data_passes(sample_directory, name, caplog):
    dataset = open_dataset(sample_directory / name)
    for split, graphs in dataset.stored.items():
        dataset.collect_box_diagnostics(
            split, graphs, dataset.resolve_images(graphs, required=False), 592
        ).check_boxes()
    assert "too small" not in caplog.text
    assert ["1 of 3,780 images" in problem for problem in dataset.find_box_problems()] == [True] * (
        name == "vrd_annotations"
    )
