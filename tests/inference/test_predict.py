"""`aggnn predict` and `Predictor` on image files: directories, box files, drawings and invalid arguments."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image

import aggnn
from tests.fake_cuda_graphs import patch_cuda_graphs
from tests.training.runs import make_train_arguments

BOXES = [[10, 10, 50, 50], [60, 12, 100, 52]]


@pytest.fixture(scope="module")
def predictor(stored_run):
    return aggnn.load(stored_run, torch.device("cpu"))


@pytest.fixture
def image_directory(stored_run, tmp_path):
    directory = tmp_path / "my phötos"
    (directory / "more").mkdir(parents=True)
    for name in ("a.png", "more/a.png", "B C.PNG"):
        shutil.copy(stored_run / "photograph.png", directory / name)
    (directory / "notes.txt").write_text("not an image")
    return directory


def parse_json_lines(result):
    return [json.loads(line) for line in result.out.splitlines()]


def write_boxes_file(path, *entries):
    path.write_text("".join(json.dumps({"image": str(image), "objects": objects}) + "\n" for image, objects in entries))
    return path


def test_corrupt_image_is_reported_and_skipped(aggnn_command, stored_run, image_directory):
    (image_directory / "Broken.jpg").write_bytes(b"\xff\xd8 half a JPEG")
    result = aggnn_command("predict", stored_run, image_directory)
    expected = [str(image_directory / name) for name in ("B C.PNG", "a.png", "more/a.png")]
    assert [line["image"] for line in parse_json_lines(result)] == expected
    assert result.status == 1 and "Broken.jpg" in result.err and "1 of 4" in result.err


def test_output_boxes_use_upright_original_coordinates(predictor, stored_run, tmp_path):
    original = predictor.predict(stored_run / "photograph.png")
    large = Image.new("RGB", (1280, 1280))
    large.paste(Image.open(stored_run / "photograph.png").resize((1280, 1280), Image.Resampling.NEAREST))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.jpg", quality=98, exif=exif)
    first, second = (
        sorted((entry.label, entry.box) for entry in prediction.objects if entry.score > 0.9)
        for prediction in (original, predictor.predict(tmp_path / "phone.jpg"))
    )
    assert len(first) >= 3
    for (label, box), (large_label, large_box) in zip(first, second, strict=True):
        assert large_label == label and large_box == pytest.approx([10 * x for x in box], abs=30)


def test_input_boxes_and_labels_are_returned_unchanged(aggnn_command, stored_run, image_directory, tmp_path):
    unlabeled = [{"box": box} for box in BOXES]
    labeled = [entry | {"label": "red circle"} for entry in unlabeled]
    file = write_boxes_file(
        tmp_path / "b.jsonl", (image_directory / "a.png", unlabeled), ("more/a.png", labeled), ("B C", [])
    )
    result = aggnn_command("predict", stored_run, image_directory, "--boxes", file, "--batch", 3)
    empty, first, second = parse_json_lines(result)
    assert result.status == 0 and empty["objects"] == empty["relations"] == []
    assert [entry["box"] for entry in first["objects"]] == BOXES
    assert second["objects"] == [entry | {"score": 1} for entry in labeled]
    assert second["relations"][0]["predicate"] in ("left of", "right of")


@pytest.mark.parametrize("label", [{}, {"label": "Red Circle"}])
def test_input_scores_scale_object_and_relation_scores(label, aggnn_command, stored_run, image_directory, tmp_path):
    def run_predict(*scores):
        objects = [{"box": box, "score": score} | label for box, score in zip(BOXES, scores, strict=True)]
        file = write_boxes_file(tmp_path / "b.jsonl", ("a", objects))
        return aggnn_command("predict", stored_run, image_directory / "a.png", "--boxes", file)

    (unscaled,), (scaled,) = parse_json_lines(run_predict(None, 1)), parse_json_lines(run_predict(0.5, 0.25))
    ratios = [
        after["score"] / before["score"] for before, after in zip(unscaled["objects"], scaled["objects"], strict=True)
    ]
    assert ratios == [pytest.approx(0.5), pytest.approx(0.25)]
    assert scaled["relations"][0]["score"] == pytest.approx(unscaled["relations"][0]["score"] / 8)
    assert "score must be in [0, 1], got 87" in run_predict(87, 1).get_error_line()


def test_ambiguous_missing_or_mismatched_box_entries_are_rejected(aggnn_command, stored_run, image_directory, tmp_path):
    def run_predict(*entries):
        file = write_boxes_file(tmp_path / "b.jsonl", *entries)
        return aggnn_command("predict", stored_run, image_directory, "--boxes", file)

    assert "matches both" in run_predict(("a.png", [])).get_error_line()
    result = run_predict(("B C.PNG", []), ("elsewhere.png", []))
    assert result.status == 1 and len(parse_json_lines(result)) == 1
    assert "has no entry for this image" in result.err and "elsewhere.png" in result.err
    (tmp_path / "b.jsonl").write_text('{"image": "a.png", "width": 64, "height": 48, "objects": []}')
    result = aggnn_command("predict", stored_run, image_directory / "a.png", "--boxes", tmp_path / "b.jsonl")
    assert "64 x 48" in result.get_error_line()


def test_drawings_overwrite_no_file_and_are_excluded_from_inputs(aggnn_command, stored_run, image_directory):
    (image_directory / "z").mkdir()
    (image_directory / "z" / "a.graph.png").write_text("existing content")
    result = aggnn_command("predict", stored_run, image_directory, "--draw", image_directory / "z")
    assert result.status == 0 and len(parse_json_lines(result)) == 3
    assert (image_directory / "z" / "a.graph.png").read_text() == "existing content"
    for name in ("a.2.graph.png", "more/a.graph.png", "B C.graph.png"):
        assert Image.open(image_directory / "z" / name).width > 800


def test_path_with_parent_reference_is_drawn_inside_output_directory(
    aggnn_command, stored_run, image_directory, tmp_path
):
    before = set(tmp_path.rglob("*"))
    result = aggnn_command("predict", stored_run, image_directory / "more" / ".." / "a.png", "--draw", tmp_path / "out")
    assert result.status == 0
    assert set(tmp_path.rglob("*")) - before == {tmp_path / "out", tmp_path / "out" / "a.graph.png"}


def test_predict_all_loads_images_lazily(predictor, image_directory, monkeypatch):
    for index in range(30):
        shutil.copy(image_directory / "a.png", image_directory / f"{index}.png")
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path, **options: opened.append(path) or open_image(path, **options))
    assert next(predictor.predict_all(str(image_directory))).image == str(image_directory / "0.png")
    assert len(opened) < 5


def test_predict_accepts_paths_images_and_directories(predictor, image_directory):
    from_path = predictor.predict(str(image_directory / "a.png"))
    assert predictor.predict(Image.open(image_directory / "a.png")).relations == from_path.relations
    assert [prediction.relations for prediction in predictor.predict(image_directory)] == [from_path.relations] * 3
    boxes = torch.tensor(BOXES).bfloat16().requires_grad_()
    assert "-left of->" in str(predictor.predict(image_directory / "a.png", boxes, ["red circle", "blue square"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": ["red circle"]}, "require boxes"),
        ({"boxes": BOXES, "labels": ["red circle"]}, "labels must list 2 labels"),
        ({"classes": ["cat"]}, "--detector"),
        ({"min_score": 7}, r"min_score must be in \[0, 1\], got 7"),
        ({"boxes": [[0.1, 0.1, 0.4, 0.4]]}, "between 0 and 1"),
        ({"boxes": [[0.1, 0.1, 1.0001, 0.4]]}, "between 0 and 1"),
        ({"boxes": [[900, 900, 990, 990]]}, "128 x 128 pixels, and its boxes all lie outside"),
        ({"boxes": [[10, 10, 60, 60], [60, 12, 160, 64]]}, "is in xyxy format"),
        ({"boxes": BOXES, "scores": [1]}, r"scores must have shape \[2\]"),
        ({"boxes": BOXES[:1] * 1001}, "1,000"),
    ],
)
def test_predict_rejects_invalid_arguments(arguments, message, predictor, image_directory):
    with pytest.raises(aggnn.InputError, match=message):
        predictor.predict(image_directory / "a.png", **arguments)


def test_run_without_detector_requires_boxes(aggnn_command, shapes_directory, image_directory, tmp_path):
    arguments = make_train_arguments(shapes_directory, tmp_path / "run", "--no-detector", "--epochs", 1)
    assert aggnn_command(*arguments).status == 0
    assert "--boxes" in aggnn_command("predict", tmp_path / "run", image_directory).get_error_line()
    result = aggnn_command("eval", tmp_path / "run", "--data", shapes_directory, "--task", "sgdet")
    assert "no detector" in result.get_error_line()


@pytest.mark.parametrize("input_path", ["more", "more/a.png", "link"])
def test_boxes_match_image_by_directory_file_or_symlink(
    input_path, aggnn_command, stored_run, image_directory, tmp_path
):
    (image_directory / "link").symlink_to(image_directory / "more")
    image_key = image_directory / "more" / "a.png" if input_path == "link" else "more/a.png"
    file = write_boxes_file(tmp_path / "b.jsonl", ("a.png", [{"box": BOXES[0]}]), (image_key, [{"box": BOXES[1]}]))
    (line,) = parse_json_lines(aggnn_command("predict", stored_run, image_directory / input_path, "--boxes", file))
    assert line["objects"][0]["box"] == BOXES[1]


def test_unreadable_directory_is_reported_and_skipped(aggnn_command, stored_run, image_directory, monkeypatch):
    def scan_directory(path, scandir=os.scandir):
        if Path(path).name == "Locked":
            raise PermissionError
        return scandir(path)

    (image_directory / "Locked").mkdir()
    monkeypatch.setattr(os, "scandir", scan_directory)
    result = aggnn_command("predict", stored_run, image_directory)
    assert result.status == 1 and len(parse_json_lines(result)) == 3 and "Locked" in result.err


def test_concurrent_replays_match_sequential_predictions(owl_run, shapes_directory, monkeypatch):
    paths, captures = sorted(shapes_directory.glob("test/*.png")) * 3, patch_cuda_graphs(monkeypatch)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its packed weights cannot be recorded
    expected = list(map(aggnn.load(owl_run, all=True).predict, paths))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(aggnn.load(owl_run, all=True).predict, paths)) == expected
    assert len(captures) == 2 and expected[0].objects != expected[1].objects


def test_command_logs_device_precision_and_backend_first(aggnn_command, stored_run, shapes_directory):
    for verb, arguments in (
        ("predicting", ["predict", shapes_directory / "test"]),
        ("evaluating", ["eval", "--data", shapes_directory]),
    ):
        result = aggnn_command(arguments[0], stored_run, *arguments[1:], "--device", "cpu")
        assert re.match(rf"{verb} on cpu in fp32, with the \w+ backend", result.err)
