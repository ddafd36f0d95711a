"""`Predictor` with external detections and with in-memory images."""

import json
import shutil
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import aggnn
from aggnn.inference.label_names import read_names

BOXES, LABELS, SCORES = [[10, 10, 50, 50], [60, 12, 100, 52]], ["red circle", "blue square"], [0.5, 0.75]
NAMES = ["__background__", *LABELS]
TENSORS = {"boxes": torch.tensor(BOXES).float(), "labels": torch.tensor([1, 2]), "scores": torch.tensor(SCORES)}
SUPERVISION = {"xyxy": np.array(BOXES), "class_id": np.array([1, 2]), "confidence": np.array(SCORES)}


@pytest.fixture(scope="module")
def model(stored_run):
    return aggnn.load(stored_run, "cpu")


@pytest.fixture(scope="module")
def image(stored_run):
    return Image.open(stored_run / "photograph.png").convert("RGB").crop((0, 0, 128, 100))


@pytest.mark.parametrize(
    ("result", "names"),
    [
        (TENSORS, NAMES),
        ([TENSORS], {"1": LABELS[0], 2: LABELS[1]}),
        (TENSORS | {"text_labels": LABELS}, None),
        (SimpleNamespace(**SUPERVISION, data={}), NAMES),
        (SimpleNamespace(**SUPERVISION, data={"class_name": np.array(LABELS)}), None),
        (
            [
                {"box": dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)), "label": label, "score": score}
                for box, label, score in zip(BOXES, LABELS, SCORES, strict=True)
            ],
            None,
        ),
    ],
)
def test_predict_accepts_detector_outputs(result, names, model, image):
    assert model.predict(image, result, names=names) == model.predict(image, BOXES, LABELS, SCORES)


@pytest.mark.parametrize(
    ("result", "names", "message"),
    [
        (TENSORS, None, "label 1 is a class id"),
        (TENSORS, NAMES[:2], "label 2 is not in names"),
        (TENSORS | {"labels": [0, 1]}, "coco", "label 0 is not in names.*coco80"),
        ([TENSORS] * 2, NAMES, "2 images"),
        ({"regions": BOXES}, None, "no field holds boxes .got regions"),
    ],
)
def test_predict_rejects_ambiguous_detector_outputs(result, names, message, model, image):
    with pytest.raises(aggnn.InputError, match=message):
        model.predict(image, result, names=names)


def test_coco_names_match_torchvision():
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights as Weights

    assert list(read_names("coco").labels.values()) == Weights.COCO_V1.meta["categories"][1:]


def test_unknown_label_is_predicted_and_reported_once(stored_run, image, caplog):
    model = aggnn.load(stored_run)
    partially_labeled = model.predict(image, BOXES, ["pink cross", None])
    assert partially_labeled.objects[0].label == "pink cross"
    assert partially_labeled.objects[1] == model.predict(image, BOXES).objects[1]
    assert [model.predict(image, BOXES, ["pink cross", "cat"]) for _ in range(2)] == [partially_labeled] * 2
    assert caplog.text.count('"cat"') == 1


@pytest.fixture
def coco_arguments(shapes_directory, tmp_path):
    """`--boxes` and `--names` for the test split's ground truth as COCO results, without its last image."""
    ground_truth = json.loads((shapes_directory / "test" / "_annotations.coco.json").read_text())
    entries = [entry | {"score": "0.9"} for entry in ground_truth["annotations"] if entry["image_id"] != 5]
    (tmp_path / "results.json").write_text(json.dumps(entries, indent=1), "utf-8-sig", newline="\r\n")
    return "--boxes", tmp_path / "results.json", "--names", shapes_directory / "test" / "_annotations.coco.json"


def test_predict_accepts_coco_results(aggnn_command, stored_run, shapes_directory, coco_arguments, tmp_path):
    command = "predict", stored_run, shapes_directory / "test"
    result = aggnn_command(*command, *coco_arguments)
    lines = [json.loads(line) for line in result.out.splitlines()]
    x, y, width, height = json.loads(coco_arguments[1].read_text("utf-8-sig"))[0]["bbox"]
    assert lines[0]["objects"][0]["box"] == [x, y, x + width, y + height] and lines[4]["objects"] == []
    assert result.status == 0 and "have no detection" in result.err
    assert "--names" in aggnn_command(*command, *coco_arguments[:2]).get_error_line()
    assert "none of its images" in aggnn_command(*command, *coco_arguments[:3], "coco").get_error_line()
    shutil.copy(shapes_directory / "test" / "test_00001.png", tmp_path / "000000000001.jpg")
    result = aggnn_command("predict", stored_run, tmp_path / "000000000001.jpg", *coco_arguments[:3], "coco")
    assert len(json.loads(result.out)["objects"]) == len(lines[0]["objects"])
    assert "labels not in the run's vocabulary" in result.err


def test_eval_scores_sgdet_on_external_detections(aggnn_command, stored_run, shapes_directory, coco_arguments):
    result = aggnn_command("eval", stored_run, "--data", shapes_directory, *coco_arguments, "--json")
    (metrics,) = json.loads(result.out).values()
    assert metrics["R@100"] == pytest.approx(80, abs=5) and 60 < metrics["mAP@50"] < 100
    assert (
        "only --task sgdet"
        in aggnn_command(
            "eval", stored_run, "--data", shapes_directory, *coco_arguments, "--task", "sgcls"
        ).get_error_line()
    )


def test_all_frame_types_yield_equal_predictions(model, image, tmp_path):
    array, expected = np.asarray(image), model.predict(image)
    image.save(tmp_path / "a.png")
    tensor = torch.tensor(array).permute(2, 0, 1)
    frames = [array, tensor, tensor / 255, array / 255, array[..., ::-1][..., ::-1], (tmp_path / "a.png").read_bytes()]
    assert [model.predict(frame) for frame in frames] == model.predict(frames) == [expected] * 6
    assert list(model.predict_all(np.stack([array] * 2))) == list(model.predict(iter([array] * 2))) == [expected] * 2


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (np.full((9, 9, 3), 200.0), r"floats in \[0, 1\]"),
        (np.zeros((9, 9, 7), np.uint8), "shape"),
        (b"text", "format"),
        (7, "got int"),
    ],
)
def test_invalid_frame_yields_error_at_its_index(frame, message, model, image):
    with pytest.raises(aggnn.InputError, match=message):
        model.predict(frame)
    assert [type(result).__name__ for result in model.predict_all([frame, image])] == ["InputError", "Prediction"]


def test_infinite_generator_with_reused_buffer_is_streamed(model, image):
    frames = [np.asarray(image), np.asarray(image)[:, ::-1]]
    buffer, indices = np.empty((100, 128, 3), np.uint8), count()

    def generate_frames():
        for index in indices:
            buffer[:] = frames[index % 2]
            yield buffer

    graphs = model.predict_all(generate_frames())
    assert [next(graphs) for _ in range(4)] == model.predict(frames) * 2 and next(indices) < 9


def test_image_sequence_yields_one_prediction_per_frame(model, image, tmp_path):
    frames = [image, image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), image.rotate(180)]
    image.save(tmp_path / "a.png", save_all=True, append_images=frames[1:])
    assert list(model.predict(ImageSequence.Iterator(Image.open(tmp_path / "a.png")))) == model.predict(frames)
