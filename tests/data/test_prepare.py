import errno
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from aggnn.data.layouts import open_dataset
from aggnn.data.vg.prepare import prepare_visual_genome
from tests.data.layout_files import (
    MAN_WITH_HAT,
    build_raw_vg,
    get_error_message,
    to_named_graph,
    write_files,
    write_image,
)

# Output of `prepare --clean dcvg` in release 0.1.0, for three synthetic images. Never regenerate it.
PREPARED_V1_DIRECTORY = Path(__file__).parent / "prepared_v1"

A, B, C, D = ((x, 101, x + 100, 201) for x in (101, 301, 501, 701))


@pytest.fixture
def convert(tmp_path):
    """A function that prepares raw files, and returns the graphs (with 1-based coordinates) and the change counts."""

    def run_prepare(content, clean, **lists):
        vocabulary = {f"{name}.txt": text.encode() for name, text in lists.items()}
        raw = write_files(tmp_path / "raw", content | vocabulary)
        changes = prepare_visual_genome(raw, tmp_path / "out", clean, raw if lists else None)
        dataset = open_dataset(tmp_path / "out")
        assert dataset.cleaning == clean
        graphs = [to_named_graph(graph, dataset.vocabulary) for stored in dataset.stored.values() for graph in stored]
        return [([(name, tuple(v + 1 for v in box)) for name, box in objects], r) for objects, r in graphs], changes

    return run_prepare


def test_cvg_equals_the_published_converter_on_real_annotations(sample_directory, tmp_path):
    prepare_visual_genome(
        sample_directory / "vg_raw_v1.2", tmp_path / "out", "cvg", sample_directory / "vg150_vocabulary"
    )
    with (
        h5py.File(tmp_path / "out" / "VG-SGG.h5") as actual,
        h5py.File(sample_directory / "vg_h5" / "VG-SGG.h5") as expected,
    ):
        assert set(actual) == set(expected)
        for key in expected:
            np.testing.assert_array_equal(actual[key][:], expected[key][:], key, strict=True)
    assert open_dataset(tmp_path / "out").vocabulary == open_dataset(sample_directory / "vg_h5").vocabulary


@pytest.mark.parametrize("clean", ["none", "cvg", "dcvg"])
@pytest.mark.parametrize(("release", "objects"), [("1.2", 3671), ("1.4", 2484)])
def test_change_counts_cover_all_real_annotations(sample_directory, tmp_path, release, objects, clean):
    changes = prepare_visual_genome(sample_directory / f"vg_raw_v{release}", tmp_path / "out", clean)
    summary = open_dataset(tmp_path / "out").summary()

    def sum_changes(*prefixes):
        return sum(count for rule, count in changes.items() if rule.startswith(prefixes))

    train, test = summary["splits"].values()
    assert (summary["classes"], summary["predicates"], train["images"], test["images"]) == (150, 50, 70, 30)
    assert train["boxes"] + test["boxes"] == objects + sum_changes("objects added") - sum_changes(
        "objects dropped", "objects merged"
    )
    assert train["relations"] + test["relations"] == 2615 - sum_changes("relations dropped")


def test_clean_none_only_lowercases_names(convert):
    objects = [("Man", A), ("man", A), (" T-Shirt", (11, 11, 13, 13))]
    graphs, _ = convert(build_raw_vg([(objects, [(0, "WEARS.", 2), (0, "is", 0)])]), "none", object_alias="person,man")
    assert graphs == [([("man", A), ("man", A), ("t-shirt", (11, 11, 13, 13))], [(0, "wears.", 2), (0, "is", 0)])]


def test_selects_most_frequent_names(convert, monkeypatch):
    monkeypatch.setattr("aggnn.data.vg.prepare.MAX_CLASS_COUNT", 2)
    monkeypatch.setattr("aggnn.data.vg.prepare.MAX_PREDICATE_COUNT", 1)
    objects = [("ant", A), (("hat", "man"), B), ("man", C), ("hat", D)]
    relations = [(0, "on", 1), (3, "on", 1), (1, "near", 2)]
    graphs, changes = convert(
        build_raw_vg([(objects, relations), ([("man", A), ("!", B), ("?", C), ("", D)], [])]), "cvg"
    )
    assert graphs == [([("man", B), ("man", C), ("hat", D)], [(2, "on", 0)]), ([("man", A)], [])]
    assert (
        changes["relations dropped: lost an end"] == changes["relations dropped: predicate outside the vocabulary"] == 1
    )


def test_unicode_forms_of_a_name_match(convert):
    files = build_raw_vg([([("cafe\u0301", A), ("man\u2019s hat", B)], [(0, "on", 1)])])
    graphs, _ = convert(files, "cvg", object_list="caf\u00e9\nman's hat")
    assert graphs == [([("caf\u00e9", A), ("mans hat", B)], [(0, "on", 1)])]


def test_reads_release_1_2_file_names(convert):
    files = build_raw_vg([([("man", A), ("hat", B)], [(0, "wears", 1)])])
    files["objects_v1_2.json"] = files.pop("objects.json")
    files["relationships_v1_2.json/relationships.json"] = files.pop("relationships.json")
    graphs, _ = convert(files, "cvg", relationship_alias="wearing,wears")
    assert graphs == [([("man", A), ("hat", B)], [(0, "wearing", 1)])]


def test_reads_word_lists_with_bom_and_crlf(convert):
    graphs, changes = convert(
        build_raw_vg([([("Bikes!", A), ("cycle", B), ("T-shirt", C), ("tree", D)], [(0, "Next to", 1), (2, "on", 1)])]),
        "cvg",
        object_alias="\ufeffbike, Bikes,\r\n\r\nbikes,cycle\r\n",
        object_list="\ufeffbike \r\n\r\nT-Shirt\r\nzebra",
        predicate_alias="near,next to",
    )
    assert graphs == [([("bike", A), ("bike", B), ("tshirt", C)], [(0, "near", 1), (2, "on", 1)])]
    assert changes["object names replaced by their alias"] == 2
    assert changes["classes left out: listed, but they never occur"] == 1


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (("dog", A), [("cat", A)]),
        (("dog", (105, 101, 205, 201)), [("cat", (103, 101, 203, 201))]),  # 0.92: the mean
        (("cat", (121, 101, 221, 201)), [("cat", (101, 101, 221, 201))]),  # 0.67 and the same name: the enclosing box
        (("cat", (111, 111, 151, 151)), [("cat", A)]),  # inside
        (("dog", (121, 101, 221, 201)), None),
        (("dog", (111, 111, 151, 151)), None),
        (("cat", (114, 114, 214, 214)), None),  # 0.61 of the union, but 0.59 of the enclosing rectangle
        (("cat", (301, 1, 335, 33)), None),  # 0.21% of the image
        (("cat", (301, 1, 333, 33)), [("cat", A)]),  # 0.195%
    ],
)
def test_cvg_merges_duplicates_and_drops_small_boxes(convert, second, expected):
    graphs, _ = convert(build_raw_vg([([("cat", A), second], [(0, "near", 1)]), MAN_WITH_HAT]), "cvg")
    assert graphs[0] == ((expected, []) if expected else ([("cat", A), second], [(0, "near", 1)]))


def test_endpoints_resolve_to_merged_and_unlisted_objects(convert):
    content = build_raw_vg([([("man", A), ("hat", B), ("cap", C), ("man", A)], [(3, "wears", 2), (0, "near", 1)] * 2)])
    man, hat, cap, duplicate = content["objects.json"][0]["objects"]
    content["objects.json"][0]["objects"] = [
        man,
        duplicate,
        hat | {"object_id": 7, "merged_object_ids": [hat["object_id"]]},
    ]
    content["relationships.json"][0]["relationships"][0]["object"] = cap  # with `names`, as release 1.4 has some
    graphs, changes = convert(content, "cvg")
    assert graphs == [([("man", A), ("hat", B), ("cap", C)], [(0, "wears", 2), (0, "near", 1)] * 2)]
    assert changes["objects added: ends of relations that objects.json lacks"] == 1


@pytest.mark.parametrize(
    "lists",
    [{}, {"object_list": "cat\neyes\nrail\nrailing", "predicate_list": "has\nof\nwatches"}],
    ids=["counted", "listed"],
)
def test_dcvg_rules_run_before_vocabulary_selection(convert, monkeypatch, lists):
    monkeypatch.setattr("aggnn.data.vg.prepare.MAX_CLASS_COUNT", 4)
    monkeypatch.setattr("aggnn.data.vg.prepare.MAX_PREDICATE_COUNT", 2)
    first = [("cat", A), ("eye", B), ("eye", C), ("eyes", D)], [(0, "has", 1), (0, "has", 2), (3, "of", 0)]
    second = [("cat", A), ("rail", B), ("railing", C)], [(0, "watches", 1), (0, "watching", 2)]
    graphs, changes = convert(build_raw_vg([first, second]), "dcvg", **lists)
    assert graphs == [
        ([("cat", A), ("eye", B), ("eye", C), ("eye", D)], [(0, "has", 1), (0, "has", 2), (0, "has", 3)]),
        (second[0], [(0, "watching", 1), (0, "watching", 2)]),
    ]
    assert [count for rule, count in changes.items() if "turned into" in rule] == [1, 1, 1]


def test_corrupt_images_are_dropped_before_the_split(convert, tmp_path):
    _, changes = convert(build_raw_vg([MAN_WITH_HAT] * 11, range(1590, 1601)), "cvg")
    stored = open_dataset(tmp_path / "out").stored
    assert [graph.image for graph in stored["train"]] == ["1590", "1591", "1593", "1594", "1595", "1596", "1597"]
    assert len(stored["test"]) == 3 and changes["images dropped: known to be corrupt, or not in image_data.json"] == 1


def test_image_file_size_overrides_listed_size(convert, tmp_path):
    content = build_raw_vg([([("cat", A), ("dog", D)], [(0, "near", 1)])])
    content["image_data.json"][0] |= {"width": 500, "height": 375}
    write_image(tmp_path / "raw" / "VG_100K_2" / "1.jpg")
    assert convert(content, "cvg")[0] == [([("cat", A), ("dog", D)], [(0, "near", 1)])]


@pytest.mark.parametrize(
    ("corrupt_files", "message"),
    [
        (lambda content: content.pop("objects.json"), "objects.json is missing"),
        (lambda content: content["objects.json"].pop(), "objects.json: image 2 of image_data.json is missing"),
        (lambda content: content["objects.json"].extend(content["objects.json"]), "image 1 is listed twice"),
        (lambda content: content["objects.json"][1]["objects"][0].update(w="nan"), "objects.json, entry 2: expected"),
        (lambda content: content.update(build_raw_vg([([("cat", A)], [])])), "no relation remains"),
        (
            lambda content: content.update(build_raw_vg([([("cat", A)] * 1001, [])])),
            "image 1: 1,001 boxes exceed the limit",
        ),
    ],
)
def test_invalid_input_creates_no_output(tmp_path, corrupt_files, message):
    content = build_raw_vg([MAN_WITH_HAT] * 2)
    corrupt_files(content)
    raw = write_files(tmp_path / "raw", content)
    assert message in get_error_message(prepare_visual_genome, raw, tmp_path / "out", "cvg")
    assert list(tmp_path.iterdir()) == [raw]


def test_output_is_atomic_and_never_overwrites(tmp_path, monkeypatch):
    raw, out = write_files(tmp_path / "raw", build_raw_vg([MAN_WITH_HAT])), tmp_path / "out"
    assert "none of object_alias.txt" in get_error_message(prepare_visual_genome, raw, out, "cvg", raw)
    assert "never overwritten" in get_error_message(prepare_visual_genome, raw, raw, "cvg")
    assert "never overwritten" in get_error_message(prepare_visual_genome, raw, raw / "objects.json", "cvg")
    assert "not a writable directory" in get_error_message(
        prepare_visual_genome, raw, raw / "objects.json" / "out", "cvg"
    )

    def simulate_full_disk(path, data, write_bytes=Path.write_bytes):
        if path.suffix == ".json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", simulate_full_disk)
        assert "No space left on device" in get_error_message(prepare_visual_genome, raw, out, "cvg")
    assert list(out.iterdir()) == []

    monkeypatch.chdir(out)
    changes = prepare_visual_genome(raw, Path(), "cvg")
    assert json.loads(Path("prepared.json").read_text())["changes"] == changes
    assert len(list(out.iterdir())) == 4


def test_opens_format_version_1():
    dataset = open_dataset(PREPARED_V1_DIRECTORY)
    assert (dataset.format, dataset.cleaning) == ("vg150", "dcvg")
    assert [len(dataset.get_split(name)) for name in ("train", "val", "test")] == [1, 1, 1]
    graph = dataset.get_split("test")[0]
    assert (graph.image, graph.size) == ("3", (1024, 512))
    assert to_named_graph(graph, dataset.vocabulary) == (
        [("man", (100, 100, 200, 200)), ("hat", (300, 100, 400, 200))],
        [(0, "wearing", 1)],
    )


def test_rejects_newer_format_version(tmp_path):
    directory = write_files(
        shutil.copytree(PREPARED_V1_DIRECTORY, tmp_path / "data"), {"prepared.json": {"format_version": 2}}
    )
    assert "format_version must be at most 1, got 2; upgrade aggnn" in get_error_message(open_dataset, directory)
