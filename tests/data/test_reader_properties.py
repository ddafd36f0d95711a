"""Property tests: annotations round-trip in any JSON formatting, and corrupt files are rejected or read validly."""

import json
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aggnn.data.layouts import open_dataset
from aggnn.data.vg.prepare import prepare_visual_genome
from aggnn.errors import InputError
from tests.data import layout_files as files
from tests.data.layout_files import CLASSES, MAN_WITH_HAT, PREDICATES, SMALL_DATASET, to_named_graph, write_files

LAYOUTS = [files.build_vrd, files.build_gqa, files.build_coco, files.build_vg150]

coordinates, sides = st.integers(-20, 1100), st.integers(0, 300).map(lambda half: 2 * half)  # out of bounds or empty
boxes = st.builds(lambda x, y, w, h: (x, y, x + w, y + h), coordinates, coordinates, sides, sides)


@st.composite
def generate_graphs(draw):
    objects = draw(st.lists(st.tuples(st.sampled_from(CLASSES), boxes), max_size=4))
    endpoints = st.integers(0, max(len(objects) - 1, 0))
    relations = st.lists(st.tuples(endpoints, st.sampled_from(PREDICATES), endpoints), max_size=5 if objects else 0)
    return objects, sorted(draw(relations), key=lambda relation: relation[0])  # GQA groups them by subject


@st.composite
def generate_datasets(draw):
    ids = iter(range(1, 100))
    splits = draw(st.lists(st.sampled_from(["train", "val", "test"]), min_size=1, unique=True))
    return {
        split: {str(next(ids)): g for g in draw(st.lists(generate_graphs(), min_size=1, max_size=3))}
        for split in splits
    }


@st.composite
def generate_json_encoders(draw):
    rng = draw(st.randoms(use_true_random=True))
    has_bom, indent, ascii_only = draw(st.booleans()), draw(st.sampled_from([None, 2, "\t"])), draw(st.booleans())
    newline = draw(st.sampled_from(["\n", "\r\n", "\r\n\r\n"]))

    def perturb_value(value):
        if isinstance(value, dict):
            is_record = value.keys() & {"id", "image_id", "images", "name", "bbox", "width", "label_to_idx"}
            unknown = {"note": [None, {"by": "me"}]} if is_record and rng.random() < 0.5 else {}
            return unknown | {key: perturb_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(perturb_value, value))
        return rng.choice([int, str, float])(value) if isinstance(value, int) else value

    def encode_json(value):
        text = f"\n{json.dumps(perturb_value(value), indent=indent, ensure_ascii=ascii_only)}\n"
        return text.replace("\n", newline).encode("utf-8-sig" if has_bom else "utf-8")

    return encode_json


def resolve_endpoints(objects, relations):
    return [(objects[s], p, objects[o]) for s, p, o in relations]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(generate_datasets(), generate_json_encoders())
def test_annotations_are_read_as_stored(layout, splits, encode):
    with TemporaryDirectory() as directory:
        dataset = open_dataset(write_files(Path(directory), layout(splits), encode))
    assert dataset.format == layout.__name__.removeprefix("build_")
    assert dataset.stored.keys() == splits.keys()
    for split, images in splits.items():
        assert [graph.image.removesuffix(".jpg") for graph in dataset.stored[split]] == list(images)
        for graph, expected in zip(dataset.stored[split], images.values(), strict=True):
            objects, relations = to_named_graph(graph, dataset.vocabulary)
            if layout is files.build_vrd:  # VRD stores only the distinct endpoints of relations
                triplets = resolve_endpoints(*expected)
                assert resolve_endpoints(objects, relations) == triplets
                assert sorted(objects) == sorted({end for s, _, o in triplets for end in (s, o)})
            else:
                assert (objects, relations) == expected


@settings(max_examples=15)
@given(st.lists(generate_graphs(), max_size=3), generate_json_encoders(), st.sampled_from(["none", "cvg", "dcvg"]))
def test_prepare_output_is_independent_of_json_formatting(graphs, encode, clean):
    raw = files.build_raw_vg([MAN_WITH_HAT, *graphs])
    with TemporaryDirectory() as name:
        directory = Path(name)
        prepare_visual_genome(write_files(directory / "clean", raw), directory / "a", clean)
        raw["objects.json"].reverse()
        prepare_visual_genome(write_files(directory / "saved", raw, encode), directory / "b", clean)
        assert {p.name: p.read_bytes() for p in (directory / "a").iterdir()} == {
            p.name: p.read_bytes() for p in (directory / "b").iterdir()
        }
        assert_valid_dataset(open_dataset(directory / "a"))


def assert_valid_dataset(dataset):
    classes, predicates = dataset.vocabulary.classes, dataset.vocabulary.predicates
    assert len(set(classes)) == len(classes) and len(set(predicates)) == len(predicates)
    for stored in dataset.stored.values():
        assert len({graph.image for graph in stored}) == len(stored)
        for graph in stored:
            n = len(graph.labels)
            assert (graph.boxes.dtype, graph.labels.dtype, graph.relations.dtype) == (np.float32, np.int64, np.int64)
            assert graph.boxes.shape == (n, 4) and graph.relations.shape[1:] == (3,)
            assert np.isfinite(graph.boxes).all() and (graph.boxes[:, 2:] >= graph.boxes[:, :2]).all()
            assert ((graph.labels > 0) & (graph.labels < len(classes))).all()
            assert ((graph.relations >= (0, 1, 0)) & (graph.relations < (n, len(predicates), n))).all()
    for name in dataset.stored:
        dataset.resolve_images(dataset.stored[name], required=False)
        with suppress(InputError):
            assert dataset.get_split(name)


def iterate_keys(value):
    """Yield every (container, key) in the nested lists and dicts of `value`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_keys(value[key])


DELETE_KEY = object()
NUMBERS = [-200, -1, 0, 1, 2, 3, 7, 2**31 - 1]
INVALID_VALUES = [
    *NUMBERS,
    DELETE_KEY,
    None,
    True,
    0.5,
    1e39,
    10**30,
    "nan",
    "-inf",
    "",
    " ",
    "a\nb",
    "\0",
    "__background__",
    [],
    {},
]


def corrupt_value(content, rng):
    """Replace or delete one random value in `content`, and return `content`."""
    name = rng.choice(list(content))
    container, key = rng.choice(list(iterate_keys(content[name])))
    if name.endswith(".h5") and isinstance(container[key], int):
        container[key] = rng.choice(NUMBERS)
    elif name.endswith(".h5"):
        del (content[name] if isinstance(container, dict) else container)[key]
    elif (replacement := rng.choice(INVALID_VALUES)) is DELETE_KEY:
        del container[key]
    else:
        container[key] = replacement
    return content


@pytest.mark.parametrize("layout", [*LAYOUTS, files.build_raw_vg])
@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_corrupt_input_is_rejected_or_yields_valid_dataset(layout, rng):
    with TemporaryDirectory() as name:
        directory = Path(name)
        try:
            if layout is files.build_raw_vg:
                raw = write_files(directory / "raw", corrupt_value(layout([MAN_WITH_HAT] * 2), rng))
                prepare_visual_genome(raw, directory / "data", rng.choice(["none", "cvg", "dcvg"]))
            else:
                dataset = open_dataset(write_files(directory / "data", corrupt_value(layout(SMALL_DATASET), rng)))
        except InputError as error:
            assert str(error).startswith(name) and len(str(error).splitlines()) == 1
        else:
            assert_valid_dataset(open_dataset(directory / "data") if layout is files.build_raw_vg else dataset)
