"""Splits, holdout rules, and the alignment of annotations with image files."""

import unicodedata

import pytest

from aggnn.data.layouts import open_dataset
from tests.data.layout_files import (
    MAN_WITH_HAT,
    SMALL_DATASET,
    build_coco,
    build_gqa,
    build_vg150,
    build_vrd,
    get_error_message,
    to_named_graph,
    write_files,
    write_image,
)

WITHOUT_RELATIONS = (MAN_WITH_HAT[0], [])


def build_images(start, stop, graph=MAN_WITH_HAT):
    return {str(id): graph for id in range(start, stop)}


def get_image_keys(graphs):
    return [graph.image.removesuffix(".jpg") for graph in graphs]


def test_three_stored_splits_are_unchanged(tmp_path):
    splits = {
        "train": build_images(0, 20),
        "val": build_images(20, 22),
        "test": build_images(22, 25, WITHOUT_RELATIONS),
    }
    dataset = open_dataset(write_files(tmp_path, build_coco(splits)))
    assert {name: get_image_keys(dataset.get_split(name)) for name in splits} == {
        name: list(splits[name]) for name in splits
    }
    assert get_image_keys(dataset.get_training_triplet_graphs()) == list(splits["train"])


@pytest.mark.parametrize(("layout", "held_out"), [(build_vrd, "test"), (build_gqa, "val"), (build_coco, "val")])
def test_default_holdout_takes_ten_percent_of_train(tmp_path, layout, held_out):
    train = build_images(0, 80, WITHOUT_RELATIONS) | build_images(80, 100)
    dataset = open_dataset(write_files(tmp_path / "a", layout({"train": train, held_out: build_images(100, 103)})))
    holdout = get_image_keys(dataset.get_split("val"))
    assert (len(holdout), sum(train[key] == MAN_WITH_HAT for key in holdout)) == (10, 2)
    assert get_image_keys(dataset.get_split("train")) == [key for key in train if key not in holdout]
    assert get_image_keys(dataset.get_split("test")) == ["100", "101", "102"]
    assert get_image_keys(dataset.get_training_triplet_graphs()) == list(train)
    assert dataset.summary()["splits"]["train"]["images"] == 100

    reordered = open_dataset(write_files(tmp_path / "b", layout({"train": dict(reversed(train.items()))})))
    assert get_image_keys(reordered.get_split("val")) == holdout[::-1]


def test_rejects_missing_and_empty_splits(tmp_path):
    dataset = open_dataset(write_files(tmp_path / "a", build_gqa({"val": build_images(0, 3)})))
    assert len(dataset.get_split("test")) == 3 and dataset.get_training_triplet_graphs() == []
    assert "no images for the train split (it has 3 in val)" in get_error_message(dataset.get_split, "train")
    assert "no images for the val split" in get_error_message(dataset.get_split, "val")
    assert 'split must be train, val or test, got "dev"' in get_error_message(dataset.get_split, "dev")

    dataset = open_dataset(
        write_files(tmp_path / "b", build_coco({"train": build_images(0, 2), "val": {}, "test": {}}))
    )
    assert len(dataset.get_split("train")) == len(dataset.get_split("val")) == 1
    assert "no images for the test split" in get_error_message(dataset.get_split, "test")


@pytest.mark.parametrize(("relation_image_count", "holdout"), [(39, 3), (70, 5)])
def test_vg150_validates_on_the_first_training_images_with_relations(
    tmp_path, monkeypatch, caplog, relation_image_count, holdout
):
    monkeypatch.setattr("aggnn.data.readers.vg150.MAX_VALIDATION_IMAGES", 5)
    train, test = (
        build_images(0, 2, WITHOUT_RELATIONS) | build_images(2, 2 + relation_image_count),
        {"200": WITHOUT_RELATIONS, "201": MAN_WITH_HAT},
    )
    dataset = open_dataset(write_files(tmp_path, build_vg150({"train": train, "test": test})))
    assert get_image_keys(dataset.get_split("val")) == list(train)[2 : 2 + holdout]
    assert get_image_keys(dataset.get_split("train")) == list(train)[2 + holdout :]
    assert get_image_keys(dataset.get_split("test")) == ["201"]
    assert "2 in train, 1 in test" in caplog.text


def resolve_first_graph(directory, content, images=None):
    dataset = open_dataset(write_files(directory, content), images)
    graph = dataset.resolve_images(dataset.stored["train"])[0]
    return graph, to_named_graph(graph, dataset.vocabulary)[0][0][1]


SINGLE_IMAGE_DATASET = {"train": {"1": MAN_WITH_HAT}}


@pytest.mark.parametrize("use_image_root", [False, True])
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (build_vrd, "sg_train_images/1.jpg"),
        (build_vrd, "sg_train_images/1.png"),
        (build_gqa, "images/1.jpg"),
        (build_vg150, "VG_100K/1.jpg"),
        (build_vg150, "VG_100K_2/1.jpg"),
        (build_vg150, "1.jpg"),
        (build_coco, "train/1.jpg"),
        (build_coco, "train/images/1.jpg"),
    ],
)
def test_resolves_image_directories_of_each_layout(tmp_path, layout, name, use_image_root):
    root = tmp_path / ("image_root" if use_image_root else "data")
    path = write_image(root / name)
    graph, box = resolve_first_graph(tmp_path / "data", layout(SINGLE_IMAGE_DATASET), root if use_image_root else None)
    assert (graph.path, graph.size, box) == (path, (1024, 512), (10, 20, 110, 220))


@pytest.mark.parametrize(
    ("annotated_name", "actual"),
    [
        ("day 1/é", "day 1/é.jpg"),
        ("day 1\\a", "day 1/a.jpg"),
        ("C:\\Users\\me\\a", "a.jpg"),
        ("/no/such/host/day 1/a", "day 1/a.jpg"),
        ("train/a", "a.jpg"),
        ("train/a", "images/a.jpg"),
        ("img_1", "IMG_1.JPG"),
        ("é", unicodedata.normalize("NFD", "é.jpg")),
        ("a_jpg.rf.0123", "a_jpg.rf.0123.jpg"),
    ],
)
def test_resolves_paths_from_another_host(tmp_path, annotated_name, actual):
    path = write_image(tmp_path / "train" / actual)
    graph, _ = resolve_first_graph(tmp_path, build_coco({"train": {annotated_name: MAN_WITH_HAT}}))
    assert graph.path.samefile(path) and graph.image == f"{annotated_name}.jpg"


def test_rejects_ambiguous_image_files(tmp_path):
    write_image(tmp_path / "train" / "a.jpg")
    content = build_coco({"train": {"left/a": MAN_WITH_HAT, "right/a": MAN_WITH_HAT}})
    assert 'both "left/a.jpg" and "right/a.jpg" resolve to this file' in get_error_message(
        resolve_first_graph, tmp_path, content
    )
    write_image(tmp_path / "train" / "1.png")
    write_image(tmp_path / "train" / "1.webp")
    assert "no image file for 1 of 1" in get_error_message(
        resolve_first_graph, tmp_path, build_coco(SINGLE_IMAGE_DATASET)
    )


@pytest.mark.parametrize("similar_name", ["1.jpg", "1.png", "images/1.jpg"])
@pytest.mark.parametrize("annotated_name", ["cam1/1", "CAM1\\1", "/elsewhere/cam1/1"])
def test_search_stops_at_annotated_directory(tmp_path, annotated_name, similar_name):
    write_image(tmp_path / "train" / similar_name)
    write_image(tmp_path / "train" / "cam1" / "2.jpg")
    content = build_coco({"train": {annotated_name: MAN_WITH_HAT}})
    assert "no image file for 1 of 1" in get_error_message(resolve_first_graph, tmp_path, content)
    expected_path = write_image(tmp_path / "train" / "cam1" / "1.PNG")
    assert resolve_first_graph(tmp_path, content)[0].path == expected_path


def test_image_root_overrides_absolute_path_with_warning(tmp_path, caplog):
    stale, current = (write_image(tmp_path / directory / "1.jpg") for directory in ("stale", "named"))
    content = build_coco({"train": {str(stale.with_suffix("")): MAN_WITH_HAT}})
    assert resolve_first_graph(tmp_path / "data", content, stale.parent)[0].path == stale and not caplog.text
    assert resolve_first_graph(tmp_path / "data", content, current.parent)[0].path == current
    assert "1 of 1 images do not match their annotated path" in caplog.text and str(current) in caplog.text
    assert resolve_first_graph(tmp_path / "data", content)[0].path == stale


def test_vg150_uses_listed_file_name(tmp_path):
    content = build_vg150(SINGLE_IMAGE_DATASET)
    content["image_data.json"][0]["file_name"] = "2.jpg"
    _, expected_path = (write_image(tmp_path / "images" / name) for name in ("1.jpg", "2.jpg"))
    graph, _ = resolve_first_graph(tmp_path, content)
    assert (graph.image, graph.path) == ("1", expected_path)


@pytest.mark.parametrize("layout", [build_gqa, build_vg150])
def test_rejects_only_systematic_aspect_ratio_mismatch(tmp_path, layout, caplog):
    dataset = open_dataset(write_files(tmp_path, layout({"train": build_images(0, 4)})))
    for key in range(4):
        write_image(tmp_path / f"{key}.jpg", (256, 128) if key else (512, 1024))
    assert dataset.resolve_images(dataset.stored["train"])[1].boxes[0].tolist() == [2.5, 5, 27.5, 55]
    assert "3 of 4 images are larger or smaller than declared, so their boxes were scaled" in caplog.text
    for key in range(4):
        write_image(tmp_path / f"{key}.jpg", (256, 256))
    assert "4 of 4 images differ from the declared aspect ratio" in get_error_message(
        dataset.resolve_images, dataset.stored["train"]
    )


def test_equal_file_names_resolve_per_split(tmp_path):
    paths = [write_image(tmp_path / split / "1.jpg") for split in ("train", "test")]
    dataset = open_dataset(
        write_files(tmp_path, build_coco(SINGLE_IMAGE_DATASET | {"test": SINGLE_IMAGE_DATASET["train"]}))
    )
    assert [
        graph.path for graph in dataset.resolve_images(dataset.get_split("train") + dataset.get_split("test"))
    ] == paths


@pytest.mark.parametrize(
    ("layout", "stored", "orientation", "size", "upright", "box"),
    [
        (build_vrd, (1024, 512), 6, (1024, 512), False, (10, 20, 110, 220)),
        (build_gqa, (1024, 512), 6, (1024, 512), False, (10, 20, 110, 220)),
        (build_vg150, (512, 1024), 6, (512, 1024), False, (10, 20, 110, 220)),  # a listed size with its sides swapped
        (build_vg150, (512, 300), 1, (512, 300), False, (5, 10, 55, 110)),
        (build_coco, (1024, 512), 6, (1024, 512), False, (10, 20, 110, 220)),
        (build_coco, (512, 1024), 6, (1024, 512), True, (10, 20, 110, 220)),
        (
            build_coco,
            (1024, 512),
            3,
            (1024, 512),
            True,
            (10, 20, 110, 220),
        ),  # the declared size matches both orientations
        (build_coco, (256, 512), 8, (512, 256), True, (5, 10, 55, 110)),  # a copy at half the size
    ],
)
def test_aligns_boxes_with_image_size_and_orientation(tmp_path, layout, stored, orientation, size, upright, box):
    write_image(tmp_path / "1.jpg", stored, orientation)
    graph, first_box = resolve_first_graph(tmp_path, layout(SINGLE_IMAGE_DATASET))
    assert (graph.size, graph.upright, first_box) == (size, upright, box)


@pytest.mark.parametrize("unknown_size", [None, 0, -1])
def test_coco_without_a_size_is_upright(tmp_path, unknown_size):
    write_image(tmp_path / "1.jpg", (300, 400), 6)
    content = build_coco(SINGLE_IMAGE_DATASET)
    content["train/_annotations.coco.json"]["images"][0] |= {"width": unknown_size, "height": unknown_size}
    graph, box = resolve_first_graph(tmp_path, content)
    assert (graph.size, graph.upright, box) == ((400, 300), True, (10, 20, 110, 220))


def test_coco_rejects_aspect_ratio_mismatch(tmp_path):
    write_image(tmp_path / "1.jpg", (512, 1024))
    assert "is 512 x 1024 but its annotation declares 1024 x 512" in get_error_message(
        resolve_first_graph, tmp_path, build_coco(SINGLE_IMAGE_DATASET)
    )


def test_error_counts_missing_and_corrupt_images(tmp_path, caplog):
    dataset = open_dataset(write_files(tmp_path, build_vrd(SMALL_DATASET)))
    graphs = dataset.stored["train"] + dataset.stored["test"]
    path = write_image(tmp_path / "sg_train_images" / "1.jpg")
    message = get_error_message(dataset.resolve_images, graphs)
    assert 'no image file for 2 of 3 images, such as "2.jpg"' in message and "--images" in message

    write_files(tmp_path, {"sg_train_images/2.jpg": b"<html>"})
    message = get_error_message(dataset.resolve_images, graphs[:2])
    assert "2.jpg: not an image" in message and "1 of 2 images" in message

    resolved, *others = dataset.resolve_images(graphs, required=False)
    assert resolved.path == path and others == graphs[1:] and "2.jpg" in caplog.text
