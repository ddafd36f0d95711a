"""`--report`, and the options of `aggnn score`."""

import json
from base64 import b64decode
from dataclasses import replace
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from aggnn.errors import InputError
from aggnn.evaluation.recall import Scorer
from aggnn.evaluation.report import ReportWriter
from aggnn.structures.scene_graph import BACKGROUND, Vocabulary
from tests.scoring.graphs import BOXES, VOCABULARY, make_ground_truth, make_scored_graph

WEARING = make_ground_truth([[0, 1, 1]])


class ParsedReport(HTMLParser):
    """The start tags and the visible text of `directory/report.html`."""

    def __init__(self, directory):
        super().__init__()
        self.elements, self.text_chunks = [], []
        self.feed((directory / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.text_chunks).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text_chunks.append(data)

    def find_elements(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]

    def get_boxes(self):
        rectangles = [rectangle for rectangle in self.find_elements("rect") if rectangle["class"] == "box"]
        return [[float(rectangle[key]) for key in ("x", "y", "width", "height")] for rectangle in rectangles]


def write_report(directory, *images, vocabulary=VOCABULARY, title="title"):
    report, scorer = ReportWriter(directory), Scorer(vocabulary, [])
    for image in images:
        report.add_image(*image)
        scorer.add_image(*image)
    report.write_report(title, {None: (scorer, None)})
    return ParsedReport(directory)


def test_report_of_worked_example(tmp_path):
    text = write_report(
        tmp_path,
        (make_ground_truth([[0, 1, 1], [0, 2, 2]]), make_scored_graph([[0, 1, 1], [0, 3, 2]])),
        (make_ground_truth([[0, 1, 1]], image="b.jpg"), make_scored_graph([[0, 0, 1]], labels=(1, 0, 3))),
        (make_ground_truth([[0, 1, 1]], image="c.jpg"), None),
    ).text
    for expected in (
        "R@50 is 16.7",
        "over 3 images and 4 ground-truth relations. The file has no line for 1 image,",
        "none matches the object 1 33.3%",
        "with another predicate 1 16.7%",
        "wearing 3 33.3 on 1 0.0",
        "objects hat (another label) 1",
        "relations on near 1",
        "b.jpg 1 of 1 relation missed; no image file",
        "person 1 (another predicate) (another label) 2",
        "person 1 on horse 2 wrong predicate : near person 1 wearing hat 3 recalled",
    ):
        assert expected in text
    assert text.index("b.jpg") < text.index("a.jpg") and "c.jpg" not in text and BACKGROUND not in text


def test_each_task_has_its_own_error_analysis_and_baseline(tmp_path):
    report, scorers = ReportWriter(tmp_path), {}
    for task, predicted in (
        ("predcls", make_scored_graph([[0, 1, 1]])),
        ("sgdet", make_scored_graph([], boxes=[], labels=[])),
    ):
        model, baseline = scorers[task] = Scorer(VOCABULARY, []), Scorer(VOCABULARY, [])
        report.add_image(WEARING, predicted, task)
        model.add_image(WEARING, predicted)
        baseline.add_image(WEARING, make_scored_graph([[0, 1, 1]]) if task == "sgdet" else None)
    report.write_report("title", scorers)
    links, predcls, sgdet = ParsedReport(tmp_path).text.split("The model is given")
    assert "PredCls 100.0 R@50, baseline 0.0 SGDet 0.0 R@50, baseline 100.0" in links
    assert "R and mR 50.0 (0.0)" in predcls and "wearing 1 100.0 0.0" in predcls and "a.jpg" not in predcls
    assert "R and mR 0.0 (50.0)" in sgdet and "hat 2 object not found" in sgdet and "No relation was" in sgdet


def test_names_are_escaped_and_report_is_self_contained(tmp_path):
    def write_named_report(directory, name):
        vocabulary = Vocabulary(*((BACKGROUND, *(f"{name}{i}" for i in range(3))),) * 2)
        graph = replace(make_ground_truth([[0, 1, 1], [0, 2, 2]], image=name), path=tmp_path / "a.png")
        predicted = make_scored_graph([[0, 3, 1]], labels=(1, 2, 1))
        return write_report(tmp_path / directory, (graph, predicted), vocabulary=vocabulary, title=f"{name}\udcff")

    Image.new("RGB", (200, 150)).save(tmp_path / "a.png")
    name = '<b>&"</svg>{{1}}'
    plain, with_markup = write_named_report("plain", "@" * len(name)), write_named_report("marked", name)
    assert with_markup.elements == plain.elements
    assert with_markup.text == plain.text.replace("@" * len(name), name) and f"{name}\\udcff" in with_markup.text
    urls = [
        value for _, attributes in with_markup.elements for key, value in attributes.items() if key in ("href", "src")
    ]
    assert [url[:5] for url in urls] == ["data:", "#imag"] and not with_markup.find_elements("script")


@pytest.mark.parametrize("upright", [False, True])
@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 8])
def test_boxes_align_with_image_in_each_exif_orientation(tmp_path, orientation, upright):
    exif, path = Image.Exif(), tmp_path / "a.png"
    exif[ExifTags.Base.Orientation] = orientation
    ImageDraw.Draw(stored := Image.new("L", (200, 150))).rectangle([20, 10, 79, 49], fill=255)
    stored.save(path, exif=exif)
    annotated = ImageOps.exif_transpose(Image.open(path)) if upright else stored
    graph = make_ground_truth([[0, 1, 0]], [annotated.getbbox()], [1], size=annotated.size)
    report = write_report(
        tmp_path, (replace(graph, path=path, upright=upright), make_scored_graph([[0, 2, 0]], None, graph.boxes, [1]))
    )
    (embedded,) = report.find_elements("image")
    decoded = ImageOps.exif_transpose(Image.open(BytesIO(b64decode(embedded["href"].split(",")[1]))))
    assert decoded.size == (float(embedded["width"]), float(embedded["height"])) and max(decoded.size) == 480
    x1, y1, x2, y2 = Image.fromarray(np.asarray(decoded.convert("L")) > 127).getbbox()
    assert report.get_boxes() == [pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=1.5)] * 2


def test_ground_truth_extent_replaces_missing_size(tmp_path):
    predicted = make_scored_graph([[0, 2, 1]], boxes=[[-50, -50, 1e30, 1e30], *BOXES[1:]])
    report = write_report(
        tmp_path, (make_ground_truth([[0, 1, 1]], [[0, 0, 240, 120], [60, 30, 120, 60]], [1, 2], size=None), predicted)
    )
    assert report.get_boxes() == [[0, 0, 480, 240], [120, 60, 120, 60], [0, 0, 480, 240], [40, 0, 38, 38]]


def test_truncated_image_file_is_omitted(tmp_path, caplog):
    Image.effect_mandelbrot((200, 150), (-2, -1, 1, 1), 50).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:1000])
    report = write_report(tmp_path, (replace(WEARING, path=path), make_scored_graph([])))
    assert not report.find_elements("image") and len(report.get_boxes()) == 2 and "a.jpg: cannot read" in caplog.text


def test_concurrently_created_report_is_not_overwritten(tmp_path):
    report = ReportWriter(tmp_path)
    report.path.write_text("existing")
    with pytest.raises(InputError, match="already exists"):
        report.write_report("title", {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_score_matches_eval_per_predicate_and_writes_report(aggnn_command, stored_run, shapes_directory, tmp_path):
    def run_score(*options):
        return aggnn_command("score", tmp_path / "sgcls.jsonl", "--data", shapes_directory, *options).out

    evaluated = aggnn_command(
        "eval", stored_run, "--data", shapes_directory, "--task", "sgcls", "--json", "--save", tmp_path
    )
    metrics = json.loads(run_score("--json", "--per-predicate", "--report", tmp_path / "a" / "b"))
    assert metrics.items() <= json.loads(evaluated.out)["sgcls"].items() and "per_predicate" not in run_score("--json")
    name, row = next(iter(metrics["per_predicate"].items()))
    assert f"{name} {row['relations']} {row['R@20']:.2f}" in " ".join(run_score("--per-predicate").split())
    text = ParsedReport(tmp_path / "a" / "b").text
    assert f"R@50 is {metrics['R@50']:.1f}" in text and "sgcls.jsonl on the test split of shapes" in text
    assert f"and {sum(row['relations'] for row in metrics['per_predicate'].values())} ground-truth relations" in text


def test_score_rejects_report_directory_before_reading_inputs(aggnn_command, tmp_path):
    (tmp_path / "report.html").write_text("existing")
    for directory, message in (
        (tmp_path, "already exists; choose another"),
        (tmp_path / "report.html", "cannot be written"),
    ):
        result = aggnn_command("score", "absent.jsonl", "--data", "absent", "--report", directory)
        assert message in result.get_error_line()
    assert (tmp_path / "report.html").read_text() == "existing"
