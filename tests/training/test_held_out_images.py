"""Held-out images are excluded from training, and a run records which images it was trained on."""

import shutil
from dataclasses import replace

import msgspec
import pytest

from aggnn import InputError
from aggnn.data.layouts import open_dataset
from aggnn.evaluation.selection import select_images
from aggnn.run.directory import Run
from aggnn.training.plan import TrainingRequest, create_plan

WITHOUT_IMAGES = {"photographs": False}


def write_plan(data, output_directory, **options):
    """Plan a run, and write its metadata as training does."""
    plan = create_plan(TrainingRequest([data], output_directory, preset="tiny", **options))
    output_directory.mkdir(exist_ok=True)
    plan.run.write_metadata()
    return plan


def copy_splits(shapes, data, ignore=(), **sources):
    for split, source in sources.items():
        shutil.copytree(shapes / source, data / split, ignore=shutil.ignore_patterns(*ignore))
    return data


def count_seen_images(run, data):
    metadata = Run.from_directory(run).metadata
    return select_images(open_dataset(data), "test", metadata.settings, metadata, True).seen_count


@pytest.fixture
def overlapping(shapes_directory, tmp_path):
    """Training images 1 and 2 are copies of a validation and a test image."""
    data = shutil.copytree(shapes_directory, tmp_path / "data")
    for source, target in zip(("val", "test"), sorted(data.glob("train/*.png"))[1:3], strict=True):
        shutil.copy(min(data.glob(f"{source}/*.png")), target)
    return data


def test_held_out_images_are_excluded_also_on_resume(overlapping, tmp_path, caplog):
    expected = [
        graph.image for index, graph in enumerate(open_dataset(overlapping).get_split("train")) if index not in (1, 2)
    ]
    plan = write_plan(overlapping, tmp_path / "run")
    assert [graph.image for graph in plan.train_graphs] == expected and len(plan.val_graphs) == 4
    assert "2 of the 20 training images" in caplog.text and count_seen_images(tmp_path / "run", overlapping) == 0
    shutil.copy(max(overlapping.glob("train/*.png")), min(overlapping.glob("test/*.png")))
    assert [graph.image for graph in write_plan(overlapping, tmp_path / "run", resume=True).train_graphs] == expected


def test_run_without_excluded_indices_resumes_on_all_images(overlapping, tmp_path):
    run = write_plan(overlapping, tmp_path / "run").run
    replace(run, metadata=msgspec.structs.replace(run.metadata, excluded_indices=(), history=None)).write_metadata()
    assert len(write_plan(overlapping, tmp_path / "run", resume=True).train_graphs) == 20


@pytest.mark.parametrize("overrides", [{}, WITHOUT_IMAGES])
def test_training_split_of_only_held_out_images_is_rejected(shapes_directory, tmp_path, overrides):
    data = copy_splits(
        shapes_directory, tmp_path / "data", ["*.png"] * bool(overrides), train="train", val="val", test="train"
    )
    with pytest.raises(InputError, match="20 of the 20 training images"):
        write_plan(data, tmp_path / "run", overrides=overrides)


@pytest.mark.parametrize(("ignore", "expected_unseen"), [([], 0), (["*.png"], None)])
def test_seen_count_survives_fine_tuning(shapes_directory, tmp_path, ignore, expected_unseen):
    first = copy_splits(shapes_directory, tmp_path / "first", ignore, train="train", val="val", test="val")
    write_plan(first, tmp_path / "source", overrides=WITHOUT_IMAGES)
    write_plan(
        copy_splits(shapes_directory, tmp_path / "second", train="val"), tmp_path / "tuned", init=tmp_path / "source"
    )
    assert count_seen_images(tmp_path / "tuned", copy_splits(shapes_directory, tmp_path / "seen", test="train")) == 20
    assert count_seen_images(tmp_path / "tuned", shapes_directory) == expected_unseen


def test_seen_count_is_unknown_without_source_history(shapes_directory, stored_run, tmp_path):
    write_plan(shapes_directory, tmp_path / "tuned", init=stored_run)
    assert count_seen_images(tmp_path / "tuned", shapes_directory) is None
