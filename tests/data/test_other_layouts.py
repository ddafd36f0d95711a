"""Flat COCO, RelTR, PSG, PySGG and extracted VRD, and the suggestions for a directory that matches no layout."""

import codecs
import json
import re

import pytest

from aggnn.data.layouts import open_dataset
from tests.data.layout_files import (
    CLASSES,
    MAN_WITH_HAT,
    PREDICATES,
    SMALL_DATASET,
    build_coco,
    build_gqa,
    build_vrd,
    get_error_message,
    set_nested_value,
    to_named_graph,
    write_files,
    write_image,
)


def build_flat_coco(splits):
    return {f"{name.split('/')[0]}_relations.json": file for name, file in build_coco(splits).items()}


def build_reltr(splits, names=("__background__", *PREDICATES)):
    files = {"rel.json": {"rel_categories": list(names)}}
    for (split, images), file in zip(splits.items(), build_coco(splits).values(), strict=True):
        del file["rel_categories"], file["rel_annotations"]
        for annotation in file["annotations"]:  # endpoints index the annotations in file order, not by id
            annotation["id"] = 90 - annotation["id"]
        files[f"{split}.json"] = file
        files["rel.json"][split] = {
            str(id): [[s, o, names.index(p)] for s, p, o in relations]
            for id, (_, relations) in enumerate(images.values())
        }
    return files


def build_psg(splits):
    data = [
        {
            "image_id": image,
            "file_name": f"{split}2017/{image}.jpg",
            "segments_info": [{"iscrowd": 0} for _ in objects],
            "annotations": [{"bbox": list(box), "category_id": CLASSES.index(name)} for name, box in objects],
            "relations": [[s, o, PREDICATES.index(p)] for s, p, o in relations],
        }
        for split, images in splits.items()
        for image, (objects, relations) in images.items()
    ]
    names = {"thing_classes": CLASSES[:2], "stuff_classes": CLASSES[2:], "predicate_classes": PREDICATES}
    return {"psg.json": names | {"data": data, "test_image_ids": list(map(int, splits["test"]))}}


def build_pysgg(splits):
    files = {"annotations/categories_dict.json": {"obj": CLASSES, "rel": PREDICATES}}
    for split, images in splits.items():
        files[f"annotations/vrd-{split}-anno.json"] = [
            {
                "img_fn": image,
                "img_size": [1024, 512],
                "bbox": [list(box) for _, box in objects],
                "det_labels": [CLASSES.index(name) for name, _ in objects],
                "rel": [[s, o, PREDICATES.index(p)] for s, p, o in relations],
            }
            for image, (objects, relations) in images.items()
        ]
    return files


def build_extracted_vrd(splits):
    return {f"json_dataset/{name}": file for name, file in build_vrd(splits).items()}


def encode_nonstandard_json(value):
    text = re.sub(r"(?m) (\d+)(,?)$", r' "\1"\2', json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False))
    return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()


@pytest.mark.parametrize(
    "encode", [lambda value: json.dumps(value).encode(), encode_nonstandard_json], ids=["clean", "nonstandard"]
)
@pytest.mark.parametrize(
    ("layout", "format", "file"),
    [
        (build_flat_coco, "coco-flat", "images/3.jpg"),
        (build_reltr, "reltr", "images/3.jpg"),
        (build_psg, "psg", "coco/test2017/3.jpg"),
        (build_pysgg, "pysgg", "images/3.jpg"),
        (build_extracted_vrd, "vrd", "sg_dataset/sg_test_images/3.jpg"),
    ],
)
def test_reads_graphs_splits_and_images(tmp_path, caplog, layout, format, file, encode):
    expected = write_image(write_files(tmp_path, layout(SMALL_DATASET), encode) / file)
    dataset = open_dataset(tmp_path)
    assert dataset.format == format
    assert (dataset.vocabulary.classes[1:], dataset.vocabulary.predicates[1:]) == (tuple(CLASSES), tuple(PREDICATES))
    stored = {
        split: [to_named_graph(graph, dataset.vocabulary) for graph in graphs]
        for split, graphs in dataset.stored.items()
    }
    assert stored == {"train": [MAN_WITH_HAT] * 2, "test": [MAN_WITH_HAT]}
    assert [graph.path for graph in dataset.resolve_images(dataset.get_split("test"))] == [expected]
    assert not caplog.text


@pytest.mark.parametrize(
    ("layout", "key_path", "value", "message"),
    [
        (
            build_reltr,
            ("rel.json", "train", "1", 0, 1),
            2,
            'train image "1": object index 2 is out of range for the image\'s boxes (2',
        ),
        (build_reltr, ("rel.json", "train", "1", 0, 0), -1, "subject index -1 is out of range"),
        (
            build_reltr,
            ("rel.json", "test", "0", 0, 2),
            4,
            "predicate index 4 is out of range for rel_categories (4 entries",
        ),
        (build_reltr, ("rel.json", "test", "7"), [], "test.json has no image with this id"),
        (
            build_psg,
            ("psg.json", "data", 1, "relations", 0, 2),
            3,
            'image "2": predicate index 3 is out of range for predicate_classes',
        ),
        (build_psg, ("psg.json", "data", 1, "relations", 0, 0), -1, "subject index -1 is out of range for annotations"),
        (
            build_psg,
            ("psg.json", "data", 1, "annotations", 0, "category_id"),
            4,
            "category_id index 4 is out of range for thing_classes",
        ),
        (build_psg, ("psg.json", "data", 1, "annotations", 0, "bbox"), [50, 50, 9, 9], "write it as [x1, y1, x2, y2]"),
        (build_psg, ("psg.json", "data", 1, "segments_info"), [{}], "1 segments_info but 2 annotations"),
        (build_psg, ("psg.json", "data", 1, "image_id"), 1, 'image "1": the image is listed twice'),
        (
            build_pysgg,
            ("annotations/vrd-test-anno.json", 0, "det_labels"),
            [0],
            "bbox has 2 entries but det_labels has 1",
        ),
        (
            build_pysgg,
            ("annotations/vrd-test-anno.json", 0, "rel", 0, 2),
            3,
            "predicate index 3 is out of range for categories_dict.json",
        ),
        (build_pysgg, ("annotations/vrd-train-anno.json", 1, "img_fn"), 1, 'image "1": the image is listed twice'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_invalid_entry(tmp_path, layout, key_path, value, message):
    line = get_error_message(
        open_dataset, write_files(tmp_path, set_nested_value(layout(SMALL_DATASET), key_path, value))
    )
    assert message in line and key_path[0] in line


@pytest.mark.parametrize("names", [("N/A", "on", "wears"), ("on", "wears")])
def test_reltr_treats_unused_first_predicate_as_background(tmp_path, names):
    dataset = open_dataset(write_files(tmp_path, build_reltr(SMALL_DATASET, names)))
    assert dataset.vocabulary.predicates[1:] == ("on", "wears")
    assert to_named_graph(dataset.stored["test"][0], dataset.vocabulary) == MAN_WITH_HAT


def test_reltr_warns_about_unmatched_images_and_splits(tmp_path, caplog):
    content = build_reltr(SMALL_DATASET)
    del content["test.json"], content["rel.json"]["train"]["1"]
    assert [len(graph.relations) for graph in open_dataset(write_files(tmp_path, content)).stored["train"]] == [2, 0]
    assert "lacks 1 images of train.json" in caplog.text and "there is no test.json" in caplog.text


def test_psg_reads_crowd_flags_and_duplicate_file_names(tmp_path):
    content = build_psg(SMALL_DATASET)
    first, second, _ = content["psg.json"]["data"]
    first["segments_info"][1]["iscrowd"], second["file_name"] = 1, first["file_name"]
    file = write_image(write_files(tmp_path, content) / first["file_name"])
    dataset = open_dataset(tmp_path)
    graphs = dataset.resolve_images(dataset.stored["train"])
    assert [graph.path for graph in graphs] == [file] * 2 and graphs[0].crowd.tolist() == [False, True]


@pytest.mark.parametrize("from_subdirectory", [False, True])
@pytest.mark.parametrize(
    ("files", "subdirectory", "image_path"),
    [
        (build_psg(SMALL_DATASET), "psg", "coco/test2017/3.jpg"),
        (
            {"psg_train_val.json": build_psg(SMALL_DATASET)["psg.json"], "psg_val_test.json": {}},
            "psg",
            "coco/test2017/3.jpg",
        ),
        ({"psg_val_test.json": build_psg({"test": SMALL_DATASET["test"]})["psg.json"]}, "psg", "coco/test2017/3.jpg"),
        (build_gqa({"train": SMALL_DATASET["train"], "val": SMALL_DATASET["test"]}), "sceneGraphs", "images/3.jpg"),
        (build_vrd(SMALL_DATASET), "json_dataset", "sg_dataset/sg_test_images/3.jpg"),
        (
            {name.split("/")[1]: file for name, file in build_pysgg(SMALL_DATASET).items()},
            "annotations",
            "images/3.jpg",
        ),
    ],
    ids=["psg", "psg_train_val", "psg_val_test", "gqa", "vrd", "pysgg"],
)
def test_released_directory_tree_opens(tmp_path, files, subdirectory, image_path, from_subdirectory):
    write_files(tmp_path / subdirectory, files)
    expected_path = write_image(tmp_path / image_path)
    dataset = open_dataset(tmp_path / subdirectory if from_subdirectory else tmp_path)
    (graph,) = dataset.resolve_images(dataset.get_split("test"))
    assert graph.path == expected_path and to_named_graph(graph, dataset.vocabulary) == MAN_WITH_HAT


def test_layout_precedence_resolves_converted_copies(tmp_path):
    assert (
        open_dataset(write_files(tmp_path / "a", build_coco(SMALL_DATASET) | build_reltr(SMALL_DATASET))).format
        == "coco"
    )
    assert (
        open_dataset(write_files(tmp_path / "c", build_pysgg(SMALL_DATASET) | build_reltr(SMALL_DATASET))).format
        == "reltr"
    )
    assert "contains both RelTR" in get_error_message(
        open_dataset, write_files(tmp_path / "b", build_psg(SMALL_DATASET) | build_reltr(SMALL_DATASET))
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train.json", "val.json"], '"train.json", "val.json"; the closest layout is RelTR, which requires rel.json'),
        (["objects.json", "predicates.json"], "the closest layout is VRD, which requires annotations_train.json"),
        (
            ["train/annotations.json"],
            '"train/"; the closest layout is COCO with relations, which requires train/_annot',
        ),
        (["psg_train.json"], "the closest layout is PSG, which requires psg.json"),
        (["unzipped/psg.json"], "unzipped, so pass that directory"),
        ([f"{i}.jpg" for i in range(9)], '"5.jpg" and 3 more; expected one of COCO with relations'),
    ],
)
def test_error_suggests_closest_layout(tmp_path, files, message):
    assert message in get_error_message(open_dataset, write_files(tmp_path, dict.fromkeys(files, b"{}")))
