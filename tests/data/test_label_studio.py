import base64
import codecs
import json
import re
from itertools import pairwise
from xml.etree import ElementTree

import pytest

from aggnn.data.layouts import open_dataset
from aggnn.export.label_studio import build_labeling_config, iterate_task_lines, to_task
from aggnn.structures.prediction import PredictedObject, PredictedRelation, Prediction
from aggnn.structures.scene_graph import BACKGROUND, Vocabulary
from tests.data.label_studio_files import build_box, build_cup_on_tray, build_relation, build_task
from tests.data.layout_files import get_error_message, to_named_graph, write_files, write_image

CUP, TRAY = ("cup", (10, 20, 40, 50)), ("tray", (0, 50, 100, 80))
CUP_ON_TRAY = [CUP, TRAY], [(0, "on", 1)]
NO_SIZE = (None, None)
CLOUD_URI = "s3://bucket/cam1/a~~~.jpg"  # its base64 has padding, and differs between the two alphabets
STANDARD_BASE64, URL_SAFE_BASE64 = (base64.b64encode(CLOUD_URI.encode(), chars).decode() for chars in (b"+/", b"-_"))


def write_export(directory, *tasks):
    return write_files(directory, {"project-1.json": list(tasks)})


def read_graphs(directory, *tasks):
    dataset = open_dataset(write_export(directory, *tasks))
    return [to_named_graph(graph, dataset.vocabulary) for graph in dataset.stored["train"]]


def resolve_image_paths(path, images=None):
    dataset = open_dataset(path, images)
    return [graph.path for graph in dataset.resolve_images(dataset.stored["train"])]


def test_expands_relation_directions_and_labels(tmp_path):
    result = [build_relation("a", "b", "under", direction="left"), *build_cup_on_tray("on")]
    result.append(build_relation("a", "b", "near", "beside", direction="bi"))
    bidirectional = [(0, "near", 1), (0, "beside", 1), (1, "near", 0), (1, "beside", 0)]
    assert read_graphs(tmp_path, build_task("a.jpg", result)) == [
        ([CUP, TRAY], [(1, "under", 0), (0, "on", 1), *bidirectional])
    ]


def test_reads_export_with_bom_crlf_and_quoted_numbers(tmp_path):
    text = json.dumps([build_task("a.jpg", id=7, was_cancelled=False)], indent=1, sort_keys=True)
    text = re.sub(r": (\d+)", r': "\1"', text).replace("\n", "\r\n")
    text = text.replace('"type": "rectanglelabels"', '"type": "RectangleLabels"')
    path = write_files(tmp_path, {"Export.JSON": codecs.BOM_UTF8 + text.encode()}) / "Export.JSON"
    for source in (path, tmp_path):
        dataset = open_dataset(source)
        assert to_named_graph(dataset.stored["train"][0], dataset.vocabulary) == CUP_ON_TRAY


@pytest.mark.parametrize(
    ("degrees", "expected"), [(90, (-20, 20, 10, 50)), (180, (-20, -10, 10, 20)), (315, (10, -1.213, 52.426, 41.213))]
)
def test_box_rotates_in_pixels_about_top_left_corner(tmp_path, caplog, degrees, expected):
    ((objects, _),) = read_graphs(
        tmp_path, build_task("a.jpg", [*build_cup_on_tray(), build_box("c", "pen", rotation=degrees)])
    )
    assert objects[2][1] == pytest.approx(expected, abs=1e-3)
    assert "rotated boxes are replaced by their axis-aligned enclosing box: 1, such as in task 1" in caplog.text


def test_warnings_count_skipped_items(tmp_path, caplog):
    unlabeled = build_box("d", "") | {"type": "rectangle"}
    polygon = {"id": "e", "type": "polygonlabels", "value": {"points": [[0, 0]], "polygonlabels": ["cup"]}}
    extras = [unlabeled, polygon, build_relation("a", "b"), build_relation("b", "a"), build_relation("a", "e", "on")]
    tasks = [
        build_task("a.jpg", [*build_cup_on_tray(), *extras]),
        build_task("b.jpg", id=2, was_cancelled=True),
        {"id": 3, "data": {"image": "c.jpg"}, "annotations": [], "predictions": [{"result": build_cup_on_tray()}]},
        build_task("d.jpg", [polygon], id=4),
    ]
    assert read_graphs(tmp_path, *tasks) == [CUP_ON_TRAY]
    assert [message.removeprefix("project-1.json: ") for message in caplog.messages] == [
        "boxes with no label are skipped: 1, such as in task 1",
        'results of type "polygonlabels" are skipped: 2, such as in task 1',
        "relations with no label are skipped: 2, such as in task 1",
        "relations that do not connect two labeled boxes are skipped: 1, such as in task 1",
        "canceled tasks are skipped: 1, such as in task 2",
        "unlabeled tasks are skipped: 1, such as in task 3",
        "tasks with no labeled box are skipped: 1, such as in task 4",
    ]


def test_merges_rectangle_and_labels_results(tmp_path, caplog):
    shape = build_box("a", "") | {"type": "rectangle"}
    labels = build_box("a", "", rectanglelabels=None, labels=["cup", "red"]) | {"type": "labels"}
    assert read_graphs(tmp_path, build_task("a.jpg", [shape, labels, *build_cup_on_tray()[1:]])) == [CUP_ON_TRAY]
    assert "boxes with several labels use the first: 1" in caplog.text


@pytest.mark.parametrize("is_single_task", [True, False])
@pytest.mark.parametrize(("is_ground_truth", "expected_predicate"), [(False, "late"), (True, "early")])
def test_prefers_ground_truth_then_latest_annotation(
    tmp_path, caplog, is_single_task, is_ground_truth, expected_predicate
):
    late = build_task("a.jpg", build_cup_on_tray("late"), updated_at="2026-02-01T09:00:00Z")
    early = build_task(
        "a.jpg", build_cup_on_tray("early"), id=2, updated_at="2026-01-01T09:00:00Z", ground_truth=is_ground_truth
    )
    late["annotations"].append({"result": [], "was_cancelled": True, "updated_at": "2026-03-01T09:00:00Z"})
    tasks = [late | {"annotations": late["annotations"] + early["annotations"]}] if is_single_task else [late, early]
    assert read_graphs(tmp_path, *tasks) == [([CUP, TRAY], [(0, expected_predicate, 1)])]
    assert "or else their latest annotation: 1" in caplog.text


@pytest.mark.parametrize(
    ("url", "file"),
    [
        ("/data/upload/3/1f9c02ab-desk.jpg", "images/1f9c02ab-desk.jpg"),
        ("/data/upload/3/1f9c02ab-my_desk_1.jpg", "my desk (1).jpg"),
        ("http://localhost:8080/data/upload/3/1f9c02ab-caf%C3%A9.jpg", "café.jpg"),
        ("upload/3/1f9c02ab-desk.jpg", "desk.jpg"),
        ("/data/local-files/?d=cam%201/a%2Bb.jpg", "cam 1/a+b.jpg"),
        ("/data/local-files/?d=image_root/a.jpg", "../image_root/a.jpg"),
        ("https://example.invalid/images/a%20b.jpg?signature=1", "a b.jpg"),
        ("s3://bucket/cam1/a.jpg", "cam1/a.jpg"),
        (f"/tasks/1/presign/?fileuri={URL_SAFE_BASE64}", "cam1/a~~~.jpg"),
        (f"/tasks/1/resolve/?fileuri={STANDARD_BASE64}", "images/a~~~.jpg"),
        (f"https://example.invalid/projects/2/resolve/?fileuri={URL_SAFE_BASE64.rstrip('=')}", "cam1/a~~~.jpg"),
        ("/tasks/1/presign/?fileuri=gs%3A%2F%2Fbucket%2Fcam1%2Fa.jpg", "cam1/a.jpg"),
        ("/storage-data/uploaded/?filepath=upload/3/1f9c02ab-desk.jpg", "desk.jpg"),
        ("C:\\image_root\\a.jpg", "images/a.jpg"),
    ],
)
def test_url_resolves_to_image_file(tmp_path, url, file):
    directory = write_export(
        tmp_path / "export", build_task(url) | {"data": {"file": url, "note": "blurred", "day": 3}}
    )
    expected = write_image(directory / file, (200, 100))
    assert [path.resolve() for path in resolve_image_paths(directory)] == [expected.resolve()]


def test_uploads_with_equal_names_stay_distinct(tmp_path):
    directory = write_export(tmp_path / "export", *(build_task(f"/data/upload/1/{digit * 8}-a.jpg") for digit in "01"))
    write_image(tmp_path / "own/a.jpg", (200, 100))
    assert "resolve to this file" in get_error_message(resolve_image_paths, directory, tmp_path / "own")
    copies = [write_image(tmp_path / f"own/{digit * 8}-a.jpg", (200, 100)) for digit in "01"]
    assert resolve_image_paths(directory, tmp_path / "own") == copies


def test_boxes_refer_to_upright_image(tmp_path):
    write_image(write_export(tmp_path, build_task("a.jpg")) / "a.jpg", (100, 200), orientation=6)
    dataset = open_dataset(tmp_path)
    (graph,) = dataset.resolve_images(dataset.stored["train"])
    assert graph.upright and to_named_graph(graph, dataset.vocabulary) == CUP_ON_TRAY


def test_resolver_url_uses_decoded_uri_as_key(tmp_path):
    dataset = open_dataset(write_export(tmp_path, build_task(f"/tasks/1/presign/?fileuri={URL_SAFE_BASE64}")))
    assert [graph.image for graph in dataset.stored["train"]] == [CLOUD_URI]


@pytest.mark.parametrize("size", [NO_SIZE, (0, 0), (1, 1)])
@pytest.mark.parametrize(("rotation", "expected"), [(0, (10, 20, 40, 50)), (90, (-20, 20, 10, 50))])
def test_missing_size_is_read_from_the_upright_image(tmp_path, size, rotation, expected):
    result = [*build_cup_on_tray(size=size), build_box("c", "pen", size=size, rotation=rotation)]
    write_image(write_export(tmp_path, build_task("a.jpg", result)) / "a.jpg", (100, 200), orientation=6)
    dataset = open_dataset(tmp_path)
    (graph,) = dataset.resolve_images(dataset.stored["train"])
    assert graph.upright and graph.size == (200, 100) and not dataset.find_box_problems()
    assert graph.boxes.ravel() == pytest.approx([*CUP[1], *TRAY[1], *expected], abs=1e-3)


def test_export_without_size_or_images_opens(tmp_path):
    dataset = open_dataset(write_export(tmp_path, build_task("a.jpg", build_cup_on_tray(size=NO_SIZE))))
    assert dataset.summary()["splits"]["train"] == {"images": 1, "boxes": 2, "relations": 1}
    assert not dataset.find_box_problems()


def test_splits_are_stable_when_tasks_are_added(tmp_path):
    def compute_splits(count):
        dataset = open_dataset(write_export(tmp_path, *(build_task(f"{i}.jpg") for i in range(count))))
        assert set(dataset.get_training_triplet_graphs()) == {*dataset.get_split("train"), *dataset.get_split("val")}
        return {name: {graph.image for graph in dataset.get_split(name)} for name in ("train", "val", "test")}

    assignments = [compute_splits(count) for count in (*range(3, 30), 100, 1000)]
    for smaller, larger in pairwise(assignments):
        assert smaller["train"] <= larger["train"]
    assert all(assignments[-2][name] <= assignments[-1][name] for name in ("val", "test"))
    assert [len(keys) for keys in assignments[-1].values()] == [711, 100, 189]


@pytest.mark.parametrize(
    ("invalid_task", "message"),
    [
        (build_task("a.jpg", build_cup_on_tray("")), "no submitted annotation has a labeled relation"),
        (build_task("a.jpg", [*build_cup_on_tray(), build_box("c", "cup", x=None)]), "task 1: a box has no finite x"),
        (
            build_task("a.jpg", [*build_cup_on_tray(), build_box("c", "cup", width="nan")]),
            "task 1: a box has no finite x",
        ),
        (
            build_task("a.jpg", [*build_cup_on_tray(size=NO_SIZE), build_box("c", "cup", size=NO_SIZE, rotation=9)]),
            '"a.jpg" is missing',
        ),
        (
            build_task("a.jpg", [*build_cup_on_tray(), build_box("c", "cup") | {"to_name": "back"}]),
            "on several images",
        ),
        (build_task("a.jpg", [*build_cup_on_tray(), build_box("a", "cup", x=50)]), 'task 1: two boxes have the id "a"'),
        (build_task("data:image/png;base64,AAAA"), "task 1: its image is embedded"),
        (build_task("a.jpg") | {"data": {"left": "a.jpg", "right": "b.jpg"}}, "task 1: 2 fields of its data"),
        (build_task("a.jpg", [build_relation("a", "b", "on", direction="up")]), "entry 1: invalid enum value 'up'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_invalid_task(tmp_path, invalid_task, message):
    assert message in get_error_message(open_dataset, write_export(tmp_path, invalid_task))


def test_rejects_unsupported_or_multiple_exports(tmp_path):
    pre_annotations = {"tasks.json": [{"data": {"image": "a.jpg"}, "predictions": [{"result": build_cup_on_tray()}]}]}
    assert "pre-annotations only" in get_error_message(open_dataset, write_files(tmp_path, pre_annotations))
    assert read_graphs(tmp_path, build_task("a.jpg")) == [CUP_ON_TRAY]
    write_files(tmp_path, {"project-2.json": json.dumps([build_task("a.jpg")]).encode()[:-9]})
    assert "contains 2 Label Studio exports; pass one" in get_error_message(open_dataset, tmp_path)
    assert "truncated" in get_error_message(open_dataset, tmp_path / "project-2.json")
    write_files(tmp_path, {"min.json": [{"image": "a.jpg", "annotation_id": 1, "lead_time": 2}]})
    assert "JSON-MIN" in get_error_message(open_dataset, tmp_path / "min.json")


def test_accepted_pre_annotations_round_trip(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    objects = [PredictedObject(name, 0.9, box_xyxy) for name, box_xyxy in (CUP, TRAY)]
    relations = [PredictedRelation(0, "on", 1, 0.5), PredictedRelation(0, "near", 1, 0.25)]
    names = ["../outside/a.jpg", "image_root/café+1 #&%.jpg"]
    files = [write_image(tmp_path / "work" / name, (200, 100)).resolve() for name in names]
    predictions = [Prediction(name, 200, 100, objects, relations) for name in names]
    tasks = json.loads("\n".join(iterate_task_lines(iter(predictions))))
    assert tasks == list(map(to_task, predictions)) and json.loads("".join(iterate_task_lines([]))) == []
    assert tasks[1]["data"] == {"image": "/data/local-files/?d=image_root/caf%C3%A9%2B1%20%23%26%25.jpg"}
    directory = tmp_path / "work/export"
    assert (
        read_graphs(directory, *({"data": t["data"], "annotations": t["predictions"]} for t in tasks))
        == [CUP_ON_TRAY] * 2
    )
    assert resolve_image_paths(directory) == files


def test_labeling_config_escapes_names():
    view = ElementTree.fromstring(build_labeling_config(Vocabulary((BACKGROUND, "cup", '<b>&"'), (BACKGROUND, "on"))))
    assert [label.get("value") for label in view.findall(".//RectangleLabels[@name='label']/Label")] == ['<b>&"', "cup"]
    assert [label.get("value") for label in view.findall("Relations/Relation")] == ["on"]
    assert view.find(".//Image[@name='image']").get("value") == "$image"
