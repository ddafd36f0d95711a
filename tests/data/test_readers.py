import json
import unicodedata

import h5py
import numpy as np
import pytest

from aggnn.data.layouts import open_dataset
from aggnn.limits import MAX_BOXES, MAX_CLASSES, MAX_PREDICATES
from aggnn.structures.scene_graph import Vocabulary
from tests.data.layout_files import (
    MAN_WITH_HAT,
    SMALL_DATASET,
    build_coco,
    build_gqa,
    build_raw_vg,
    build_vg150,
    build_vrd,
    get_error_message,
    set_nested_value,
    to_named_graph,
    write_files,
)

COCO = "train/_annotations.coco.json"
VRD = "annotations_train.json"
GQA = "train_sceneGraphs.json"
H5 = "VG-SGG.h5"
DICTS = "VG-SGG-dicts.json"


def read_first_graph(directory, content):
    dataset = open_dataset(write_files(directory, content))
    return to_named_graph(dataset.stored["train"][0], dataset.vocabulary)


@pytest.mark.parametrize(
    ("name", "format", "classes", "predicates", "splits"),
    [
        ("vrd", "vrd", 100, 70, {"train": (650, 4352, 4886), "test": (150, 1050, 1250)}),
        ("vg_h5", "vg150", 109, 39, {"train": (70, 1009, 608), "test": (30, 401, 166)}),
        ("gqa", "gqa", 422, 61, {"val": (100, 1580, 4729)}),
    ],
)
def test_summary_counts_match_real_samples(sample_directory, name, format, classes, predicates, splits):
    counts = {split: dict(zip(("images", "boxes", "relations"), n, strict=True)) for split, n in splits.items()}
    expected = {"format": format, "classes": classes, "predicates": predicates, "splits": counts}
    assert json.loads(json.dumps(open_dataset(sample_directory / name).summary())) == expected


@pytest.mark.parametrize(
    ("layout", "key_path", "value", "message"),
    [
        (
            build_vrd,
            (VRD, "2.jpg", 0, "predicate"),
            3,
            'image "2.jpg": predicate index 3 is out of range for predicates.json (3 entries',
        ),
        (
            build_vrd,
            (VRD, "2.jpg", 0, "object", "category"),
            -1,
            'image "2.jpg": category index -1 is out of range for objects.json',
        ),
        (build_vrd, (VRD, "2.jpg", 0, "object", "bbox"), [30, 10, 70, 40], "write it as [ymin, ymax, xmin, xmax]"),
        (build_vrd, (VRD, "2.jpg", 1, "object", "bbox"), [1, 2, 3], 'image "2.jpg": expected `array` of length 4'),
        (build_vrd, ("objects.json", 0), "man", '"man" occurs 2 times in the classes'),
        (build_vrd, ("objects.json",), list(map(str, range(MAX_CLASSES + 1))), "exceed the limit of 4,000"),
        (build_vrd, ("predicates.json",), list(map(str, range(MAX_PREDICATES + 1))), "exceed the limit of 1,000"),
        (
            build_gqa,
            (GQA, "2", "objects", "90", "relations", 0, "object"),
            5,
            'image "2": object "90" has a relation to "5"',
        ),
        (build_gqa, (GQA, "2", "objects", "89", "w"), "inf", 'image "2": box number 2 is not finite'),
        (build_coco, (COCO, "annotations", 2, "bbox", 0), 1e39, 'image "2.jpg": box number 1 is not finite'),
        (build_coco, (COCO, "annotations", 2, "category_id"), 9, "annotation 2: category_id 9 is not in categories"),
        (build_coco, (COCO, "annotations", 2, "image_id"), 9, "annotation 2: image_id 9 is not in images"),
        (build_coco, (COCO, "annotations", 2, "id"), "1", "annotations contains id '1' twice"),
        (build_coco, (COCO, "images", 1, "id"), 0, "images contains id 0 twice"),
        (build_coco, (COCO, "categories", 1, "id"), 0, "categories contains id 0 twice"),
        (build_coco, (COCO, "images", 1, "file_name"), "1.jpg", 'image "1.jpg": two entries of images'),
        (build_coco, (COCO, "rel_annotations", 3, "predicate_id"), 9, "rel_annotations[3]: predicate_id 9 is not in"),
        (build_coco, (COCO, "rel_annotations", 3, "object_id"), 0, "object_id 0 is not in the annotations of image 1"),
        (build_vg150, (H5, "labels", 3), [5], "labels row 3: 5 is not in label_to_idx"),
        (build_vg150, (H5, "predicates", 0), [0], "predicates row 0: 0 is not in predicate_to_idx"),
        (build_vg150, (H5, "relationships", 2), [0, 3], "image 2: a relation refers to a box of another image"),
        (build_vg150, (H5, "img_to_last_box", 2), 6, "image 3: its boxes are rows 4 to 6 of 6"),
        (build_vg150, (H5, "boxes_1024", 1, 2), -4, "boxes_1024 row 1: -4 is not"),
        (build_vg150, (H5, "boxes_1024"), [[1, 1, 2, 2]], "boxes_1024 must have shape (6, 4), got (1, 4)"),
        (build_vg150, (DICTS, "label_to_idx", "cat"), 2, "label_to_idx has a gap or a duplicate"),
        (build_vg150, ("image_data.json", slice(2, None)), [], "it has 3 images but image_data.json lists 2"),
        (build_vg150, ("image_data.json", 0, "image_id"), 2, "image 2 is listed twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_invalid_entry(tmp_path, layout, key_path, value, message):
    line = get_error_message(
        open_dataset, write_files(tmp_path, set_nested_value(layout(SMALL_DATASET), key_path, value))
    )
    assert message in line and key_path[0] in line


@pytest.mark.parametrize("layout", [build_vrd, build_gqa, build_coco, build_vg150])
def test_enforces_box_count_limit(tmp_path, layout):
    def build_with_box_count(n):
        return layout(
            {"train": {"1": ([("cat", (i, 0, i + 2, 2)) for i in range(n)], [(i, "on", 0) for i in range(n)])}}
        )

    assert len(read_first_graph(tmp_path, build_with_box_count(MAX_BOXES))[0]) == MAX_BOXES
    assert "1,001 boxes exceed the limit" in get_error_message(
        open_dataset, write_files(tmp_path, build_with_box_count(MAX_BOXES + 1))
    )


def test_rejects_directories_without_exactly_one_dataset(tmp_path):
    assert "no such directory" in get_error_message(open_dataset, tmp_path / "absent")
    assert "no dataset in this directory" in get_error_message(open_dataset, tmp_path)
    assert "`aggnn prepare`" in get_error_message(
        open_dataset, write_files(tmp_path / "raw", build_raw_vg([MAN_WITH_HAT]))
    )
    assert "contains both VRD" in get_error_message(
        open_dataset, write_files(tmp_path / "both", build_vrd(SMALL_DATASET) | build_gqa(SMALL_DATASET))
    )
    coco_directory = write_files(tmp_path / "own", build_coco(SMALL_DATASET))
    assert "this is one split" in get_error_message(open_dataset, coco_directory / "train")
    assert "this is a file" in get_error_message(open_dataset, coco_directory / COCO)
    assert "images: no such directory" in get_error_message(open_dataset, coco_directory, tmp_path / "images")
    duplicate_splits = build_coco({"val": SMALL_DATASET["test"], "valid": SMALL_DATASET["test"]})
    assert "both val and valid" in get_error_message(open_dataset, write_files(coco_directory, duplicate_splits))


def test_reads_roboflow_export(tmp_path):
    """The validation split is called valid, and category 0 is a supercategory whose name may equal a class name."""
    content = build_coco({"train": SMALL_DATASET["train"], "valid": SMALL_DATASET["test"]})
    for file, project in zip(content.values(), ["my-project", "cat"], strict=True):
        children = [c | {"id": c["id"] + 1, "supercategory": project} for c in file["categories"]]
        file["categories"] = [{"id": 0, "name": project, "supercategory": "none"}, *children]
        for annotation in file["annotations"]:
            annotation["category_id"] += 1
    dataset = open_dataset(write_files(tmp_path, content))
    assert dataset.vocabulary.classes[1:] == ("cat", "hat", "man", "tasse à café")
    assert [to_named_graph(dataset.stored[split][0], dataset.vocabulary) for split in ("train", "val")] == [
        MAN_WITH_HAT
    ] * 2


def test_coco_accepts_background_category_and_negative_sides(tmp_path):
    content = build_coco(SMALL_DATASET)
    content[COCO]["rel_categories"].append({"id": -1, "name": "__background__"})
    content[COCO]["annotations"][0]["bbox"] = [110, 220, -100, -200]
    assert read_first_graph(tmp_path, content) == MAN_WITH_HAT


@pytest.mark.parametrize("layout", [build_vrd, build_gqa, build_coco])
def test_normalizes_whitespace_and_unicode_in_names(tmp_path, layout):
    graph = [("tasse à café", (0, 0, 2, 2))], [(0, "next to", 0)]
    content = layout({"train": {"1": graph}, "test": {"2": graph}})
    clean = open_dataset(write_files(tmp_path, content))
    for name, value in list(content.items())[:-1]:
        text = json.dumps(value, ensure_ascii=False).replace("next to", " next\xa0 to ")
        (tmp_path / name).write_bytes(unicodedata.normalize("NFD", text).encode())
    dataset = open_dataset(tmp_path)
    assert dataset.vocabulary == clean.vocabulary
    assert [to_named_graph(graphs[0], dataset.vocabulary) for graphs in dataset.stored.values()] == [graph, graph]


def test_warns_about_name_missing_from_train(tmp_path, caplog):
    content = build_coco(SMALL_DATASET)
    content["test/_annotations.coco.json"]["categories"][0]["name"] = "hats"
    assert {"hat", "hats"} < set(open_dataset(write_files(tmp_path, content)).vocabulary.classes)
    assert 'no earlier split does, such as "hats"' in caplog.text


@pytest.mark.parametrize("layout", [build_vrd, build_gqa, build_coco, build_vg150])
def test_merges_name_variants_unless_run_has_both(tmp_path, layout, caplog):
    graph = [("hat", (0, 0, 4, 4)), ("hat", (2, 2, 8, 8)), ("cat", (4, 4, 8, 8))], [(0, "on", 1), (1, "wears", 2)]

    def encode_with_variants(value):
        return json.dumps(value).replace('"cat"', '" Hat"').replace('"wears"', '"ON"').encode()

    dataset = open_dataset(write_files(tmp_path, layout({"train": {"1": graph}}), encode_with_variants))
    objects, relations = to_named_graph(dataset.stored["train"][0], dataset.vocabulary)
    assert [name for name, _ in objects] == ["hat"] * 3 and relations == [(0, "on", 1), (1, "on", 2)]
    assert [name.strip().lower() for name in dataset.vocabulary.classes].count("hat") == 1
    assert 'Hat" is read as "hat"' in caplog.text and "earlier split" not in caplog.text

    dataset = open_dataset(tmp_path, run=Vocabulary((), ("-", "ON", "on")))
    assert to_named_graph(dataset.stored["train"][0], dataset.vocabulary)[1] == [(0, "on", 1), (1, "ON", 2)]


@pytest.mark.parametrize("true_value", [1, True, "1", 1.0])
def test_a_crowd_is_a_node_only_if_it_has_a_relation(tmp_path, true_value):
    objects = [("cat", (0, 0, 90, 90)), *MAN_WITH_HAT[0]]
    content = build_coco({"train": {"1": (objects, [(1, "wears", 2), (2, "on", 1)])}})
    for annotation, iscrowd in zip(
        content[COCO]["annotations"], (true_value, true_value, type(true_value)(0)), strict=True
    ):
        annotation["iscrowd"] = iscrowd
    dataset = open_dataset(write_files(tmp_path, content))
    (graph,) = dataset.stored["train"]
    assert (
        graph.crowd.tolist() == [True, True, False]
        and to_named_graph(graph.drop_crowd_boxes(), dataset.vocabulary) == MAN_WITH_HAT
    )


def test_coco_requires_relations_in_some_split(tmp_path, caplog):
    content = build_coco(SMALL_DATASET)
    del content[COCO]["rel_annotations"], content[COCO]["rel_categories"]
    assert read_first_graph(tmp_path / "partly", content) == (MAN_WITH_HAT[0], [])
    assert "has no rel_annotations" in caplog.text
    assert "plain COCO has no relations" in get_error_message(
        open_dataset, write_files(tmp_path / "plain", {COCO: content[COCO]})
    )


def test_vg150_accepts_attribute_files_and_listed_corrupt_images(tmp_path):
    content = build_vg150(SMALL_DATASET)
    content[DICTS]["label_to_idx"]["__background__"] = 0
    content["image_data.json"][1:1] = [{"image_id": id, "width": 9, "height": 9} for id in (1592, 1722, 4616, 4617)]
    content["VG-SGG-with-attri.h5"], content["VG-SGG-dicts-with-attri.json"] = content.pop(H5), content.pop(DICTS)
    assert read_first_graph(tmp_path, content) == MAN_WITH_HAT
    assert [graph.image for graph in open_dataset(tmp_path).stored["train"]] == ["1", "2"]


@pytest.mark.parametrize(("key", "scale"), [("boxes_1024", 0.5), ("boxes_512", 1)])
def test_vg150_box_decoding_matches_published_code(tmp_path, key, scale):
    content = build_vg150({"train": {"1": MAN_WITH_HAT}})
    content["image_data.json"][0] |= {"width": 300, "height": 512}
    del content[H5]["boxes_1024"]
    content[H5][key] = [[10, 20, 5, 8], [2, 2, 5, 5]]
    boxes = [box for _, box in read_first_graph(tmp_path, content)[0]]
    assert boxes == [tuple(scale * value for value in box) for box in [(7, 16, 12, 24), (0, 0, 5, 5)]]


def test_vg150_keeps_valid_image_with_corrupt_image_id(tmp_path):
    dataset = open_dataset(write_files(tmp_path, build_vg150({"train": {"1591": MAN_WITH_HAT, "1592": MAN_WITH_HAT}})))
    assert [graph.image for graph in dataset.stored["train"]] == ["1591", "1592"]


def test_vg150_reads_float_arrays(tmp_path):
    def write_float_arrays(**arrays):
        with h5py.File(write_files(tmp_path, build_vg150({"train": {"1": MAN_WITH_HAT}})) / H5, "a") as file:
            for key, values in arrays.items():
                del file[key]
                file[key] = np.array(values, np.float32)
        return tmp_path

    dataset = open_dataset(write_float_arrays(boxes_1024=[[10.5, 20, 5, 8.5], [2, 2, 3, 3]], labels=[[3], [2]]))
    objects, _ = to_named_graph(dataset.stored["train"][0], dataset.vocabulary)
    assert objects == [("man", (8, 15.75, 13, 24.25)), ("hat", (0.5, 0.5, 3.5, 3.5))]
    assert "not finite" in get_error_message(open_dataset, write_float_arrays(boxes_1024=[[1, 1, 2, np.nan]] * 2))
    assert "not an integer" in get_error_message(open_dataset, write_float_arrays(labels=[[1.5], [2]]))


def test_vg150_rejects_truncated_file(tmp_path):
    path = write_files(tmp_path, build_vg150(SMALL_DATASET)) / H5
    path.write_bytes(path.read_bytes()[:2000])
    assert "VG-SGG.h5: cannot be read as HDF5" in get_error_message(open_dataset, tmp_path)
