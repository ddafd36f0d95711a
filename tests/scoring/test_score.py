import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from PIL import ExifTags, Image, ImageDraw, ImageOps

from aggnn.data.dataset import Dataset
from aggnn.data.layouts import open_dataset
from aggnn.errors import InputError
from aggnn.evaluation.recall import Scorer
from aggnn.evaluation.score import score_file
from aggnn.structures.prediction import to_prediction
from tests.scoring.graphs import (
    BOXES,
    VOCABULARY,
    generate_graph_pairs,
    make_ground_truth,
    make_scored_graph,
    write_json_lines,
)

LINE = json.loads(to_prediction("a.jpg", (200, 150), make_scored_graph([[0, 1, 1]]), VOCABULARY).to_json())
RELATION = LINE["relations"][0]


def make_dataset(*graphs, image_directories=()):
    stored = {"train": [make_ground_truth([])], "test": list(graphs)}
    return Dataset("test", Path("data"), VOCABULARY, stored, {"test": list(image_directories)})


def compute_recall(tmp_path, *lines, dataset=None):
    dataset = dataset or make_dataset(make_ground_truth([[0, 1, 1]]), make_ground_truth([[0, 1, 1]], image="17"))
    return score_file(write_json_lines(tmp_path / "p.jsonl", *lines), dataset, "test").compute_metrics()["R@50"]


@pytest.mark.parametrize("task", ["predcls", "sgdet"])
def test_metrics_match_reference_evaluators(sample_directory, task):
    expected = json.loads((sample_directory / "protocol/expected.json").read_text())[task]
    scorer = score_file(sample_directory / f"protocol/{task}.jsonl", open_dataset(sample_directory / "vrd"), "test")
    assert {name: scorer.compute_metrics()[name] for name in expected} == pytest.approx(expected, abs=1e-4)


@given(generate_graph_pairs())
def test_saved_predictions_reproduce_metrics_exactly(tmp_path_factory, images):
    direct, path = Scorer(VOCABULARY, []), tmp_path_factory.getbasetemp() / "direct.jsonl"
    for ground_truth, predicted in images:
        direct.add_image(ground_truth, predicted)
    path.write_text("\n".join(to_prediction(t.image, t.size, p, VOCABULARY).to_json() for t, p in images))
    assert (
        score_file(path, make_dataset(*(ground_truth for ground_truth, _ in images)), "test").compute_metrics()
        == direct.compute_metrics()
    )


def test_missing_image_has_zero_recall_and_is_reported(tmp_path, caplog):
    assert compute_recall(tmp_path, LINE, LINE | {"image": 17}) == 100
    assert not caplog.text
    assert compute_recall(tmp_path, LINE) == 50
    assert "1 of 2 images have relations but no line" in caplog.text


@pytest.mark.parametrize(("wrong", "correct"), [(1e-70, 1e-60), (0.5, 0.5 + 1e-12), (1e60, 1e70), (-9, -2)])
def test_ranking_preserves_float64_score_order(tmp_path, wrong, correct):
    relations = [RELATION | {"predicate": "on", "score": wrong}, RELATION | {"score": correct}]
    assert compute_recall(tmp_path, LINE | {"relations": relations}) == 50


def test_declared_box_format_is_applied_and_unused_fields_are_reported(tmp_path, caplog):
    objects = [
        entry | {"box": [x1 / 200, y1 / 150, (x2 - x1) / 200, (y2 - y1) / 150], "track_id": 1}
        for entry, (x1, y1, x2, y2) in zip(LINE["objects"], BOXES, strict=True)
    ]
    line = LINE | {"objects": objects, "box_format": "xywh", "normalized": True}
    assert compute_recall(tmp_path, line, line | {"image": 17}) == 100
    assert caplog.messages == [f'{tmp_path / "p.jsonl"}: ignored fields: "track_id"']


def test_json_list_scores_as_json_lines(tmp_path):
    assert compute_recall(tmp_path, [LINE, LINE | {"image": 17}]) == 100


def test_boxes_are_rescaled_to_annotated_size(tmp_path, caplog):
    graph = make_scored_graph([[0, 1, 1]], boxes=[[x * 2.96 for x in box] for box in BOXES])
    assert compute_recall(tmp_path, json.loads(to_prediction("a.jpg", (592, 443), graph, VOCABULARY).to_json())) == 50
    assert "1 of 2 images have another size" in caplog.text


def test_image_file_supplies_missing_annotated_size(tmp_path, caplog):
    dataset = make_dataset(make_ground_truth([[0, 1, 1]], size=None), image_directories=[tmp_path])
    assert compute_recall(tmp_path, LINE, dataset=dataset) == 100
    assert "boxes were not rescaled" in caplog.text
    Image.new("RGB", (150, 200)).save(tmp_path / "a.jpg")
    with pytest.raises(
        InputError, match=r"200 x 150 pixels, but the annotations to 150 x 200; .* annotated orientation"
    ):
        compute_recall(tmp_path, LINE, dataset=dataset)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"image": "17"}, 'image "17" duplicates line 1'),
        ({"image": "b.jpg"}, 'image "b.jpg" is not in the test split .* "a.jpg"'),
        ({"height": 200}, "200 x 200 pixels, but the annotations to 200 x 150"),
        ({"relations": [RELATION, RELATION | {"object": 3}]}, r"relations\[1\] refers to object 3"),
        ({"relations": [RELATION | {"subject": -1}]}, r"relations\[0\].subject"),
        ({"relations": [RELATION | {"subject": 2**63}]}, r"relations\[0\].subject"),
        ({"relations": [RELATION | {"score": "nan"}]}, r"relations\[0\].score must be finite, got nan"),
    ],
)
def test_invalid_record_error_names_its_line(tmp_path, overrides, message):
    with pytest.raises(InputError, match=f"p.jsonl, line 2: .*{message}"):
        compute_recall(tmp_path, LINE | {"image": "17"}, LINE | overrides)


def test_records_for_excluded_images_without_relations_are_ignored(tmp_path, caplog):
    stored = make_dataset(
        make_ground_truth([[0, 1, 1]]),
        make_ground_truth([], image="bare"),
        make_ground_truth([[0, 1, 1]], image="held"),
    )
    dataset = replace(stored, apply_holdout=lambda splits: {"test": splits["test"][:1]})
    assert compute_recall(tmp_path, LINE | {"image": "bare"}, LINE, dataset=dataset) == 100
    assert "ignored 1 lines" in caplog.text
    with pytest.raises(InputError, match="not in the test split"):
        compute_recall(tmp_path, LINE | {"image": "held"}, LINE, dataset=dataset)


@pytest.mark.parametrize(("stored", "written"), [("caf\xe9", "cafe\u0301"), ("cafe\u0301", "caf\xe9")])
def test_names_match_across_unicode_normalization_forms(tmp_path, stored, written):
    vocabulary = replace(VOCABULARY, predicates=("", stored))
    dataset = replace(make_dataset(make_ground_truth([[0, 1, 1]], image=stored)), vocabulary=vocabulary)
    line = LINE | {"image": written, "relations": [RELATION | {"predicate": written}]}
    assert compute_recall(tmp_path, line, dataset=dataset) == 100


def test_names_ignore_case_and_unknown_names_count_as_wrong(tmp_path, caplog):
    def make_line(image, predicate):
        return LINE | {"image": image, "relations": [RELATION | {"predicate": predicate}]}

    assert compute_recall(tmp_path, make_line("a.jpg", " Wearing"), make_line(17, "wear")) == 50
    assert "1 of 2 predicates count as wrong" in caplog.text and '"wear" is not among' in caplog.text
    with pytest.raises(InputError, match=r'no predicate is in the .*"wear"'):
        compute_recall(tmp_path, make_line("a.jpg", "wear"))


def test_path_suffix_distinguishes_equal_file_names(tmp_path):
    graphs = [make_ground_truth([[0, 1, 1]], image=name) for name in ("a.jpg", "cam1/b.jpg")]
    directories = {split: [tmp_path / split] for split in ("train", "test")}
    dataset = Dataset(
        "test", tmp_path, VOCABULARY, {"train": [make_ground_truth([[0, 1, 1]])], "test": graphs}, directories
    )
    paths = "/moved/test/a.jpg", "C:\\images\\cam1\\b.jpg"
    assert compute_recall(tmp_path, *(LINE | {"image": path} for path in paths), dataset=dataset) == 100
    for other in ("/moved/train/a.jpg", "test/cam2/b.jpg"):
        with pytest.raises(InputError, match="not in the test split"):
            compute_recall(tmp_path, LINE | {"image": other}, dataset=dataset)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_upright_boxes_are_converted_to_stored_orientation(tmp_path, orientation):
    exif, upright = Image.Exif(), []
    exif[ExifTags.Base.Orientation] = orientation
    for box in BOXES:
        ImageDraw.Draw(image := Image.new("L", (200, 150))).rectangle(box, fill=255)
        image.save(tmp_path / "a.png", exif=exif)
        upright.append((transposed := ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))).getbbox())
    line = to_prediction(
        str(tmp_path / "a.png"), transposed.size, make_scored_graph([[0, 1, 1]], boxes=upright), VOCABULARY
    )
    dataset = make_dataset(make_ground_truth([[0, 1, 1]], image="a.png", size=None), image_directories=[tmp_path])
    assert compute_recall(tmp_path, json.loads(line.to_json()), dataset=dataset) == 100


def test_predictions_are_not_retained_in_memory(tmp_path):
    def measure_peak_memory(image_count):
        dataset = make_dataset(*(make_ground_truth([[0, 1, 1]], image=str(i)) for i in range(image_count)))
        path = write_json_lines(
            tmp_path / "p", *(LINE | {"image": i, "relations": [RELATION] * 100} for i in range(image_count))
        )
        tracemalloc.start()
        try:
            score_file(path, dataset, "test")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # As arrays, an image's relations alone would take 2,800 bytes.
    assert (measure_peak_memory(220) - measure_peak_memory(20)) / 200 < 500


def test_empty_file_and_split_without_relations_are_rejected(tmp_path):
    with pytest.raises(InputError, match="no line for any image"):
        compute_recall(tmp_path)
    with pytest.raises(InputError, match="no relation to recall"):
        compute_recall(tmp_path, LINE, dataset=make_dataset(make_ground_truth([])))
