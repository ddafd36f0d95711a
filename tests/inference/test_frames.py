"""Inputs that their producer reuses, closes or deletes while `predict` prefetches."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageSequence

import aggnn


@pytest.fixture(scope="module")
def predictor(stored_run):
    return aggnn.load(stored_run, "cpu")


@pytest.fixture(scope="module")
def paths(shapes_directory):
    return sorted(shapes_directory.glob("test/*.png"))[:3]


@pytest.fixture(scope="module")
def expected(predictor, paths):
    objects = [graph.objects for graph in predictor.predict(paths)]
    assert objects[0] != objects[1] != objects[2]
    return objects


def reuse_image(paths, _):
    image = Image.new("RGB", (128, 128))
    for path in paths:
        image.paste(Image.open(path))
        yield image


def close_image(paths, _):
    for path in paths:
        with Image.open(path) as image:
            yield image


def reuse_memory_of_image(paths, _):
    pixels = np.zeros((128, 128, 4), np.uint8)
    for path in paths:
        pixels[:] = Image.open(path).convert("RGBA")
        yield Image.fromarray(pixels)


def reuse_buffer(paths, _):
    buffer = bytearray()
    for path in paths:
        buffer[:] = path.read_bytes()
        yield buffer


def reuse_file(paths, directory):
    for path in paths:
        yield shutil.copy(path, directory / "frame.png")
        (directory / "frame.png").unlink()


def iterate_animation(paths, directory):
    first, *others = map(Image.open, paths)
    first.save(directory / "clip.png", save_all=True, append_images=others)
    return ImageSequence.Iterator(Image.open(directory / "clip.png"))


@pytest.mark.parametrize(
    "generate", [reuse_image, close_image, reuse_memory_of_image, reuse_buffer, reuse_file, iterate_animation]
)
def test_frames_are_copied_before_the_producer_advances(generate, predictor, paths, expected, tmp_path, caplog):
    assert [graph.objects for graph in predictor.predict(generate(paths, tmp_path))] == expected
    assert not caplog.records


def test_generated_path_appears_in_prediction_and_error(predictor, paths, tmp_path):
    (tmp_path / "empty.jpg").touch()
    graph, error = predictor.predict_all(iter([paths[0], tmp_path / "empty.jpg"]))
    assert graph.image == str(paths[0]) and str(error).startswith(f"{tmp_path / 'empty.jpg'}: ")


def test_multi_frame_image_uses_current_frame_and_warns(predictor, paths, expected, tmp_path, caplog):
    assert predictor.predict(iterate_animation(paths, tmp_path).im).objects == expected[0]
    assert "only the current one is read" in caplog.text


def test_load_copies_class_list(stored_run, paths):
    model = aggnn.load(stored_run, "cpu", classes=(classes := ["red circle"]))
    expected = model.predict(paths[0])
    classes.append("a class that this run cannot detect")
    assert model.predict(paths[0]) == expected
