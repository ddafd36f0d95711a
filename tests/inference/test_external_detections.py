"""The reader of external detections, tested on fakes that have the fields of each library's output."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.tv_tensors import BoundingBoxes

from aggnn.errors import InputError
from aggnn.evaluation.external_detections import align_detections
from aggnn.inference.external_detections import DetectionReader
from aggnn.inference.inputs import match_detections
from aggnn.inference.label_names import LabelDecoder, read_names
from aggnn.limits import MAX_BOXES
from aggnn.run.directory import Run
from aggnn.structures.scene_graph import BACKGROUND
from tests.scoring.graphs import make_ground_truth, write_json_lines

SIZE = 200, 100
BOXES, LABELS, CLASS_IDS, SCORES = [[10, 20, 50, 60], [60, 10, 100, 90]], ["person", "tie"], [0, 27], [0.5, 0.75]
XYWH, CXCYWH = [[10, 20, 40, 40], [60, 10, 40, 80]], [[30, 40, 40, 40], [80, 50, 40, 80]]
COLUMNS = {"labels": CLASS_IDS, "scores": SCORES}
HAT = {"box": [1, 2, 3, 4], "label": "hat"}


class UltralyticsBoxes:
    xyxy = property(lambda self: self.data[:, :4])
    conf = property(lambda self: self.data[:, 4])
    cls = property(lambda self: self.data[:, 5])

    def __init__(self):
        self.data, self.orig_shape = torch.tensor(np.column_stack([BOXES, SCORES, CLASS_IDS])), (100, 200)


class Detectron2Instances:
    image_size = 100, 200

    def get_fields(self):
        boxes = SimpleNamespace(tensor=torch.tensor(BOXES))
        return {"pred_boxes": boxes, "scores": torch.tensor(SCORES), "pred_classes": torch.tensor(CLASS_IDS)}

    pred_boxes = property(lambda self: self.get_fields()["pred_boxes"])


def make_records(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def name_coordinates(names, boxes=BOXES):
    return [dict(zip(names.split(), box, strict=True)) for box in boxes]


def make_tv_tensor(boxes, box_format, canvas_size=(100, 200)):
    return COLUMNS | {"boxes": BoundingBoxes(np.float32(boxes), format=box_format, canvas_size=canvas_size)}


def read_output(output, names="coco80", classes=(BACKGROUND,)):
    return DetectionReader().read_output("predict", output, LabelDecoder(names, classes)).resize("predict", SIZE)


def read_file(path, names=None):
    return DetectionReader().read_file(path, LabelDecoder(names))


def assert_expected_detections(detections):
    np.testing.assert_allclose(detections.boxes, BOXES, atol=1e-4)
    assert (detections.labels, detections.scores.tolist()) == (LABELS, SCORES)


ULTRALYTICS_JSON = make_records(
    name=LABELS, confidence=SCORES, box=name_coordinates("x1 y1 x2 y2"), **{"class": CLASS_IDS}
)
JSON_OUTPUTS = {
    "ultralytics": ULTRALYTICS_JSON,
    "pipeline": make_records(label=LABELS, score=SCORES, box=name_coordinates("xmin ymin xmax ymax")),
    "supervision": [
        box | entry
        for box, entry in zip(
            name_coordinates("x_min y_min x_max y_max"),
            make_records(class_id=CLASS_IDS, confidence=SCORES, tracker_id=["", ""]),
            strict=True,
        )
    ],
    "mmdetection": COLUMNS | {"bboxes": BOXES},
    "coco": make_records(bbox=XYWH, category_id=CLASS_IDS, score=SCORES),
    "detectron2 mode": make_records(bbox=BOXES, bbox_mode=[0, 0], category_id=CLASS_IDS, score=SCORES),
    "declared format": {"format": "XYWH", "objects": make_records(box=XYWH, label=LABELS, score=SCORES)},
    "declared size": COLUMNS | {"width": 400, "height": 200, "boxes": (2 * np.array(BOXES)).tolist()},
    "normalized": COLUMNS | {"box_format": "yolo", "boxes": (np.array(CXCYWH) / (SIZE * 2)).tolist()},
}
PYTHON_OUTPUTS = {
    "tv_tensors xywh": make_tv_tensor(XYWH, "XYWH"),
    "tv_tensors cxcywh": make_tv_tensor(CXCYWH, "CXCYWH"),
    "tv_tensors resized": make_tv_tensor(np.array(BOXES) / 2, "XYXY", (50, 100)),
    "ultralytics boxes": UltralyticsBoxes(),
    "ultralytics results": [SimpleNamespace(boxes=UltralyticsBoxes(), names={0: "person", 27: "tie"}, masks=None)],
    "ultralytics string": json.dumps(ULTRALYTICS_JSON),
    "detectron2": {"instances": Detectron2Instances()},
    "mmdetection sample": SimpleNamespace(pred_instances=SimpleNamespace(bboxes=torch.tensor(BOXES), **COLUMNS)),
    "mmdetection inferencer": {"predictions": [JSON_OUTPUTS["mmdetection"]], "visualization": []},
    "mmdetection 2": [np.column_stack([BOXES, SCORES])[np.equal(CLASS_IDS, index)] for index in range(80)],
    "pipeline batch": [JSON_OUTPUTS["pipeline"]],
}


@pytest.mark.parametrize("name", JSON_OUTPUTS | PYTHON_OUTPUTS)
def test_output_is_read_without_warning(name, caplog):
    assert_expected_detections(read_output((JSON_OUTPUTS | PYTHON_OUTPUTS)[name]))
    assert not caplog.text


@pytest.mark.parametrize("name", JSON_OUTPUTS)
def test_file_and_directory_match_python(name, tmp_path):
    output, image = JSON_OUTPUTS[name], tmp_path / "a.jpg"
    (tmp_path / "a.json").write_text(json.dumps(output, indent=1))
    line = {"image": "a.jpg"} | (output if isinstance(output, dict) else {"objects": output})
    for path in (tmp_path / "a.json", tmp_path, write_json_lines(tmp_path / "boxes.jsonl", line)):
        assert_expected_detections(match_detections([image], read_file(path, "coco80"))[image].resize("a", SIZE))
    with pytest.raises(InputError, match="names no image, but there are 2 images"):
        match_detections([image, tmp_path / "b.jpg"], read_file(tmp_path / "a.json", "coco80"))


@pytest.mark.parametrize(
    ("declared_size", "expected"),
    [({}, [20, 50, 60, 90]), ({"width": 200, "height": 100}, [10, 20, 50, 60])],
)
def test_eval_takes_upright_boxes_unless_the_stored_size_is_declared(declared_size, expected, stored_run, tmp_path):
    exif, model = Image.Exif(), Run.from_directory(stored_run).load_model(None)
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", SIZE).save(tmp_path / "a.jpg", exif=exif)
    graph = replace(make_ground_truth([]), path=tmp_path / "a.jpg", size=SIZE, upright=False)
    path = write_json_lines(tmp_path / "boxes.jsonl", {"image": "a.jpg", "boxes": BOXES[:1]} | declared_size)
    _, boxes = align_detections(read_file(path), [graph], model, model.vocabulary)
    assert boxes[graph].boxes_xyxy.tolist() == [expected]


@pytest.mark.parametrize("key", [" a 1.jpg ", "a\xa01.jpg", "left/a 1"])
def test_image_name_matches_despite_whitespace_or_missing_extension(key, tmp_path):
    file = read_file(write_json_lines(tmp_path / "boxes.jsonl", {"image": key, "objects": [HAT]}))
    assert [x.labels for x in match_detections([tmp_path / "left/a 1.jpg"], file).values()] == [["hat"]]


@pytest.mark.parametrize("output", [[], [[]], "[]", {"objects": []}, {"boxes": torch.ones(0, 4), "labels": []}])
def test_output_without_detections(output):
    assert read_output(output).boxes.shape == (0, 4)


def test_rotated_box_is_converted_to_enclosing_box(caplog):
    assert_expected_detections(read_output(make_tv_tensor([[30, 40, 40, 40, 0], [80, 50, 80, 40, 90]], "CXCYWHR")))
    diamond = name_coordinates("x1 y1 x2 y2 x3 y3 x4 y4", [[30, 20, 50, 40, 30, 60, 10, 40]])
    assert read_output(make_records(box=diamond)).boxes.tolist() == BOXES[:1]
    assert caplog.text.count('ignored fields: "rotation"') == 2


def test_unused_fields_are_reported_once(tmp_path, caplog):
    reader, objects = DetectionReader(), [HAT | {"track_id": 3, "name": "Bob"}]
    lines = [{"image": index, "units": "mm", "objects": objects} for index in range(3)]
    reader.read_file(write_json_lines(tmp_path / "boxes.jsonl", *lines), LabelDecoder())
    for _ in range(2):
        reader.read_output("predict", {"boxes": BOXES, "masks": torch.ones(2, 1, 4, 4)}, LabelDecoder())
    assert [message.partition("ignored fields: ")[2] for message in caplog.messages] == [
        '"name", "track_id", "units"',
        '"masks"',
    ]


@pytest.mark.parametrize("label", [27, 27.0, "27", " 27 ", "27.0", "LABEL_27", "class27", b"27", np.str_("27")])
def test_class_id_never_becomes_a_class(label):
    output = {"boxes": BOXES[:1], "labels": [label]}
    assert read_output(output).labels == ["tie"]
    with pytest.raises(InputError, match="is a class id"):
        read_output(output, None)


def test_digits_are_a_name_if_the_run_has_that_class():
    output = {"boxes": BOXES, "labels": ["7", float("nan")]}
    assert read_output(output, None, (BACKGROUND, "7")).labels == ["7", None]


@pytest.mark.parametrize(
    "content",
    [
        ["a", "b"],
        {"1": "b", "0": "a"},
        {"id2label": {"0": "a", "1": "b"}},
        {"categories": make_records(id=[1, 0], name="ba")},
    ],
)
def test_read_names_accepts_each_file_format(content, tmp_path):
    (tmp_path / "names.json").write_text(json.dumps(content))
    assert read_names(tmp_path / "names.json").labels == {0: "a", 1: "b"}


@pytest.mark.parametrize(
    ("output", "message"),
    [
        *[(x, "4 numbers") for x in ([1, 2, 3, 4], [[1, 2, 3, 4], [1]], [["a"] * 4], np.zeros((4, 6)), None, 3)],
        ({"instances": Detectron2Instances()}, "class ids start at 0.*coco80"),
        ({"logits": torch.ones(1, 2, 3), "pred_boxes": torch.ones(1, 2, 4)}, "post_process_object_detection"),
        (make_records(bbox=BOXES, label=LABELS), "bbox has no declared format"),
        (make_records(box=name_coordinates("x y width height")), "has the keys x, y, width, height"),
        (make_records(box=BOXES, format=["xyxy", "xywh"]), "format must be the same"),
        ({"boxes": BOXES, "format": "polar"}, "format must be one of .* got 'polar'"),
        ({"boxes": BOXES, "normalized": True}, r"normalized coordinates must be in \[0, 1\], got 100"),
        ({"boxes": BOXES, "width": 100, "height": 200}, "refer to 100 x 200"),
        ({"boxes": BOXES, "labels": [["a"], ["b"]]}, "labels must hold class names"),
        ("boxes.jsonl", "use predict_all for a file"),
    ],
)
def test_ambiguous_output_is_rejected(output, message):
    with pytest.raises(InputError, match=message):
        read_output(output, "coco")


def test_file_with_bom_crlf_and_quoted_numbers(tmp_path):
    lines = [
        {"image": "a.jpg", "objects": [HAT, {"box": ["5", 5, 5, 5], "label": "person", "id": 7}]},
        {"image": 17, "width": 40, "height": "30", "objects": [{"box": [1, 2, 3.5, 4], "label": None}]},
        {"image": "c.jpg", "objects": []},
    ]
    (path := tmp_path / "boxes.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    a, b, c = (by_image := read_file(path).by_image).values()
    assert list(by_image) == ["a.jpg", "17", "c.jpg"]
    assert (a.boxes.tolist(), a.labels, a.size) == ([[1, 2, 3, 4], [5, 5, 5, 5]], ["hat", "person"], None)
    assert (b.boxes.tolist(), b.labels, b.size) == ([[1, 2, 3.5, 4]], [None], (40, 30))
    assert c.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"image": "a.jpg"}, 'duplicate entry for image "a.jpg"'),
        ({"image": None}, "only some entries name their image"),
        ({"objects": [HAT | {"label": 3}]}, "label 3 is a class id; .*--names"),
        ({"objects": [HAT, HAT | {"box": [50, 50, 20, 60]}]}, r"objects\[1\].* is inverted"),
        ({"objects": [{"box": [0, 0, "nan", 1]}]}, "is not finite"),
        ({"objects": [{"box": [0, 0, 1e300, 1]}]}, "is not finite"),
        ({"objects": [{"box": [0, 0, 1]}]}, r"objects\[0\].box"),
        ({"objects": [HAT, {"label": "hat"}]}, r"objects\[1\].box"),
        ({"objects": [HAT] * (MAX_BOXES + 1)}, "exceed the limit"),
    ],
)
def test_error_names_the_line(tmp_path, line, cause):
    first = {"image": "a.jpg", "objects": [HAT]}
    with pytest.raises(InputError, match=f"boxes.jsonl, line 2: .*{cause}"):
        read_file(write_json_lines(tmp_path / "boxes.jsonl", first, first | {"image": "b.jpg"} | line))
