import json
import re

import pytest

from aggnn.config import Settings
from aggnn.data.layouts import open_dataset
from aggnn.evaluation.score import score_file
from aggnn.evaluation.selection import prepare_graphs
from tests.data.layout_files import get_error_message, to_named_graph, write_files, write_image

# The rows of one image are not adjacent, and the second image has only an attribute.
ANNOTATIONS = """\
ImageID,LabelName1,LabelName2,XMin1,XMax1,YMin1,YMax1,XMin2,XMax2,YMin2,YMax2,RelationshipLabel
000a,/m/man,/m/horse,0.25,0.5,0.125,0.75,0,1,0.5,1,ride
000a,/m/man,/m/smile,0.25,0.5,0.125,0.75,0.25,0.5,0.125,0.75,is
000b,/m/hat,/m/wooden,0,1,0,1,0,1,0,1,is
0009,/m/man,/m/man,0.5,1,0,1,0,0.5,0,1,holding_hands
000a,/m/man,/m/hat,0.25,0.5,0.125,0.75,0.25,0.375,0.125,0.25,wears
"""
CLASS_DESCRIPTIONS = '/m/cat,Cat\n/m/man,Man\n/m/horse,Horse\n/m/hat,"Hat, felt"\n'
TEST_FILE, CLASS_FILE = "oidv6-test-annotations-vrd.csv", "class-descriptions-boxable.csv"
EXPECTED = {  # on images of 800 x 400 pixels
    "0009": ([("Man", (0, 0, 400, 400)), ("Man", (400, 0, 800, 400))], [(1, "holding hands", 0)]),
    "000a": (
        [("Hat, felt", (200, 50, 300, 100)), ("Horse", (0, 200, 800, 400)), ("Man", (200, 50, 400, 300))],
        [(2, "ride", 1), (2, "wears", 0)],
    ),
}


def write_csvs(directory, annotations=ANNOTATIONS, descriptions=CLASS_DESCRIPTIONS):
    return write_files(directory, {TEST_FILE: annotations, CLASS_FILE: descriptions}, str.encode)


def read_test_graphs(directory):
    dataset = open_dataset(directory)
    return {
        graph.image: to_named_graph(graph.denormalize((800, 400)), dataset.vocabulary)
        for graph in dataset.get_split("test")
    }


@pytest.mark.parametrize(
    ("subdirectory", "class_file", "header"),
    [("", CLASS_FILE, ""), ("annotations", "oidv6-class-descriptions.csv", "LabelName,DisplayName\n")],
)
def test_reads_released_file_names(tmp_path, caplog, subdirectory, class_file, header):
    files = {f"oidv6-{split}-annotations-vrd.csv": ANNOTATIONS for split in ("train", "validation", "test")}
    write_files(tmp_path / subdirectory, files | {class_file: header + CLASS_DESCRIPTIONS}, str.encode)
    (tmp_path / "train_0").mkdir()
    dataset = open_dataset(tmp_path)
    assert dataset.format == "open-images" and not dataset.find_box_problems()
    assert dataset.vocabulary.classes[1:] == ("Hat, felt", "Horse", "Man")
    assert dataset.vocabulary.predicates[1:] == ("holding hands", "ride", "wears")
    assert caplog.text.count("skipped 2 attribute rows") == 3
    for split, directory in (("train", "train_0"), ("val", "validation"), ("test", "images/test")):
        paths = [write_image(tmp_path / directory / f"{key}.jpg", (800, 400), orientation=6) for key in EXPECTED]
        graphs = dataset.resolve_images(dataset.get_split(split))
        assert [graph.path for graph in graphs] == paths and not any(graph.upright for graph in graphs)
        assert {graph.image: to_named_graph(graph, dataset.vocabulary) for graph in graphs} == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ANNOTATIONS.replace("\n", "\r\n"),
        "sep=;\n" + ANNOTATIONS.replace(",", ";").replace(".", ",") + ";;;\n",
        "Relations, 2020\n\n" + ANNOTATIONS.replace(",", "\t").lower(),
        re.sub(r"[^,\n]+", r' "\g<0>"', ANNOTATIONS),
        "\n".join(",".join(["note", *line.split(",")[::-1]]) for line in ANNOTATIONS.splitlines()),
        ANNOTATIONS + ANNOTATIONS.splitlines()[0],
    ],
    ids=["bom_crlf", "decimal_commas", "title_tabs_lower_case", "quotes", "column_order", "repeated_header"],
)
def test_reads_spreadsheet_dialects(tmp_path, text):
    assert read_test_graphs(write_csvs(tmp_path, text)) == EXPECTED


def test_uses_and_disambiguates_display_names(tmp_path, caplog):
    write_csvs(tmp_path, descriptions="DisplayName;LabelName\nMan;/m/man\nRider;/m/horse\nrider;/m/hat")
    (tmp_path / "oidv6-relationships-description.csv").write_text("ride,riding\n")
    objects, relations = read_test_graphs(tmp_path)["000a"]
    triplets = [(objects[s][0], predicate, objects[o][0]) for s, predicate, o in relations]
    assert triplets == [("Man", "riding", "Rider (/m/horse)"), ("Man", "wears", "rider (/m/hat)")]
    assert 'lacks 2 predicates, such as "holding_hands"' in caplog.text


def test_reads_class_descriptions_with_swapped_columns(tmp_path):
    write_csvs(tmp_path, descriptions='Man,/m/man\nHorse,/m/horse\n"Hat, felt",/m/hat')
    assert read_test_graphs(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("/m/horse,0.25", "/m/horse,200", "line 2: XMin1 must be in [0, 1], got 200"),
        ("/m/horse,0.25", "/m/horse,nan", "line 2: XMin1 must be in [0, 1], got nan"),
        ("/m/horse,0.25", "/m/horse,", 'line 2: XMin1 must be a number, got ""'),
        ("0.5,1,ride", "1,0.5,ride", "line 2: YMin2 1 is greater than YMax2 0.5"),
        ("/m/horse", "/m/zebra", f'line 2: LabelName2 "/m/zebra" is not in {CLASS_FILE}'),
        ("0009", "9.12E+15", 'line 5: ImageID "9.12E+15" was rounded'),
        (",wears", "", "line 6: expected 12 cells as in the header, got 11"),
        ("0.375", "0,375", "line 6: expected 12 cells as in the header, got 13"),
        ("wears", "", "line 6: RelationshipLabel is empty"),
        ("YMax2", "YMin2", "line 1: expected one column named YMin2, got 2"),
        (ANNOTATIONS.splitlines()[0], "", "no header row"),
    ],
)
def test_error_names_invalid_row(tmp_path, old, new, message):
    error = get_error_message(open_dataset, write_csvs(tmp_path, ANNOTATIONS.replace(old, new)))
    assert message in error and TEST_FILE in error


def test_invalid_class_descriptions_are_rejected(tmp_path):
    write_csvs(tmp_path, descriptions=CLASS_DESCRIPTIONS + "/m/man,Boy")
    assert 'line 5: label "/m/man" is named both "Man" and "Boy"' in get_error_message(open_dataset, tmp_path)
    (tmp_path / CLASS_FILE).unlink()
    assert f"{CLASS_FILE} is missing" in get_error_message(open_dataset, tmp_path)


def test_missing_images_default_to_square_size(tmp_path, caplog):
    dataset = open_dataset(write_csvs(tmp_path))
    graph, _ = prepare_graphs(dataset, "test", dataset.get_split("test"), Settings(), requires_images=False)
    assert (graph.boxes / (graph.size * 2)).tolist() == [[0, 0, 0.5, 1], [0.5, 0, 1, 1]]
    assert "2 images have neither a size nor an image file" in caplog.text


def test_scoring_without_images_uses_the_predicted_size(tmp_path):
    dataset, path = open_dataset(write_csvs(tmp_path)), tmp_path / "predictions.jsonl"
    objects, relations = EXPECTED["000a"]
    line = {
        "image": "000a",
        "objects": [{"label": name, "score": 1, "box": box} for name, box in objects],
        "relations": [{"subject": s, "predicate": p, "object": o, "score": 1} for s, p, o in relations],
    }
    path.write_text(json.dumps(line))
    assert 'the size of image "000a" is unknown' in get_error_message(score_file, path, dataset, "test")
    path.write_text(json.dumps(line | {"width": 800, "height": 400}))
    scored = []
    score_file(path, dataset, "test", lambda *graphs: scored.append(graphs))
    assert [to_named_graph(graph, dataset.vocabulary) for graph in scored[0]] == [EXPECTED["000a"]] * 2
