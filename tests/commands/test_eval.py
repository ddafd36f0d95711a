"""`aggnn eval`: pair pruning, name matching and image selection."""

import json
import shutil
import signal

import pytest
import torch
from safetensors.torch import save_file

import aggnn
from aggnn import cli
from aggnn.config import PRESETS
from aggnn.data.layouts import open_dataset
from aggnn.training.trainer import Trainer
from tests.training.grids import write_grids
from tests.training.runs import assert_same_weights, copy_modified_dataset, load_weights, make_train_arguments

FAST_OPTIONS = "--no-detector", "--epochs", 1


@pytest.fixture
def run_eval(aggnn_command):
    def run_command(run, data, *options, task="predcls"):
        result = aggnn_command("eval", run, "--data", data, "--task", task, "--json", *options)
        assert result.status == 0, result.err
        return json.loads(result.out)[task] | {"err": result.err}

    return run_command


def select_recalls(metrics):
    return {
        name: value for name, value in metrics.items() if name.startswith(("R@", "mR@", "ngR@")) and "_" not in name
    }


def convert_to_format_1(run):
    """Rewrite the `run.json` of `run` as release 0.1.0 wrote it, without an image history."""
    metadata = json.loads((run / "run.json").read_text())
    del metadata["history"], metadata["settings"]["graph"]["prune"]
    del metadata["settings"]["detector_stage"]["mirror"]
    (run / "run.json").write_text(json.dumps(metadata | {"format": 1}))
    return run


def test_pruning_fitted_on_small_graphs_keeps_annotated_pairs_of_large_graphs(aggnn_command, run_eval, tmp_path):
    data, run = tmp_path / "grids", tmp_path / "run"
    for split, images, sides in (("train", 40, (2, 3)), ("val", 60, (2, 3)), ("test", 10, (5,))):
        write_grids(data / split, images, sides)
    assert aggnn_command(*make_train_arguments(data, run, "--no-detector", "--prune")).status == 0
    assert load_weights(run)["thresholds"][:2].min() > 0.3
    assert run_eval(run, data)["true_pairs_lost"] <= 2


def test_only_paper_preset_prunes_by_default(aggnn_command, run_eval, stored_run, tmp_path):
    assert [name for name, settings in PRESETS.items() if settings.graph.prune] == ["paper"]
    run = shutil.copytree(stored_run, tmp_path / "run")
    save_file(
        load_weights(stored_run) | {"thresholds": torch.ones(3)}, run / "model.safetensors", {"stage": "finished"}
    )
    write_grids(tmp_path / "test", 1, (5,))
    boxes = [[x, y, x + 20, y + 20] for x in range(3, 110, 25) for y in range(3, 110, 25)]
    (tmp_path / "b.jsonl").write_text(json.dumps({"image": "0", "objects": [{"box": box} for box in boxes]}))

    def run_with_pruning(prune):
        option = {None: [], True: ["--prune"], False: ["--no-prune"]}[prune]
        line = aggnn_command("predict", run, tmp_path / "test", "--boxes", tmp_path / "b.jsonl", *option).out
        assert line == aggnn.load(run, prune=prune).predict(tmp_path / "test" / "0.png", boxes).to_json() + "\n"
        return run_eval(run, tmp_path, *option)["pairs_kept"], line

    unpruned, pruned = run_with_pruning(None), run_with_pruning(True)
    assert unpruned[0] == 100 > 50 > pruned[0] and unpruned[1] != pruned[1]
    (run / "run.json").write_text((run / "run.json").read_text().replace('"steps"', '"prune": true, "steps"'))
    assert (run_with_pruning(None), run_with_pruning(False)) == (pruned, unpruned)


def test_crowd_boxes_do_not_change_metrics(run_eval, stored_run, shapes_directory, tmp_path):
    def add_crowd_boxes(annotations):
        for image in annotations["images"]:
            box = {"id": -image["id"], "image_id": image["id"], "category_id": 1, "bbox": [0, 0, 128, 9], "iscrowd": 1}
            annotations["annotations"].insert(0, box)

    data = copy_modified_dataset(shapes_directory, tmp_path, add_crowd_boxes, "test")
    for task in ("predcls", "sgdet"):
        actual, expected = (run_eval(stored_run, x, task=task) | {"err": ""} for x in (data, shapes_directory))
        assert actual == expected


def test_name_matching_ignores_order_case_and_whitespace(run_eval, stored_run, shapes_directory, tmp_path):
    data = shutil.copytree(shapes_directory / "test", tmp_path / "test").parent
    path = data / "test" / "_annotations.coco.json"
    path.write_text(path.read_text().replace("red circle", " Red  Circle").replace("right of", "RIGHT OF"))
    for task in ("predcls", "sgdet"):
        expected = select_recalls(run_eval(stored_run, shapes_directory, task=task))
        assert select_recalls(run_eval(stored_run, data, task=task)) == pytest.approx(expected)


def test_exact_spelling_takes_priority_over_case_variant(run_eval, stored_run, shapes_directory, tmp_path):
    run, data = shutil.copytree(stored_run, tmp_path / "run"), shutil.copytree(shapes_directory, tmp_path / "data")
    for path in (run / "run.json", *data.glob("*/*.json")):
        path.write_text(path.read_text().replace("pink cross", "Red circle"))
    expected = select_recalls(run_eval(stored_run, shapes_directory, task="sgcls"))
    assert select_recalls(run_eval(run, data, task="sgcls")) == expected
    labels = ["Red circle", "red circle"]
    prediction = aggnn.load(run).predict(run / "photograph.png", [[9, 9, 40, 40], [50, 9, 90, 40]], labels)
    assert [entry.label for entry in prediction.objects] == labels


@pytest.mark.parametrize("task", ["predcls", "sgcls"])
def test_relations_with_unknown_names_count_as_missed(
    task, aggnn_command, run_eval, stored_run, shapes_directory, tmp_path
):
    data = shutil.copytree(shapes_directory / "test", tmp_path / "data" / "test").parent
    path = data / "test" / "_annotations.coco.json"
    path.write_text(path.read_text().replace("red circle", "tomato").replace("inside", "within"))
    file = json.loads(path.read_text())
    tomato_ids = {box["id"] for box in file["annotations"] if box["category_id"] == 1}
    unknown = [
        r for r in file["rel_annotations"] if r["predicate_id"] == 1 or {r["subject_id"], r["object_id"]} & tomato_ids
    ]
    metrics = run_eval(stored_run, data, "--save", tmp_path, task=task)
    assert metrics["unknown_relations"] == len(unknown) > 0 and '"tomato"' in metrics["err"]
    assert metrics["per_predicate"]["within"]["R@100"] == 0 < metrics["R@100"] < 90
    file_metrics = json.loads(aggnn_command("score", tmp_path / f"{task}.jsonl", "--data", data, "--json").out)
    assert file_metrics.items() <= metrics.items()


def test_score_accepts_predict_output(aggnn_command, run_eval, stored_run, shapes_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shapes_directory)
    (tmp_path / "p.jsonl").write_text(aggnn_command("predict", stored_run, "test").out)
    monkeypatch.chdir(tmp_path)
    file_metrics = json.loads(aggnn_command("score", "p.jsonl", "--data", shapes_directory, "--json").out)
    assert file_metrics["R@50"] > 50
    assert file_metrics.items() <= run_eval(stored_run, shapes_directory, task="sgdet").items()


@pytest.fixture(scope="module")
def leaky_run(shapes_directory, tmp_path_factory):
    """A dataset with a validation holdout whose test images are renamed training images, and a run trained on it."""
    data, run = (tmp_path_factory.mktemp("leaky") / name for name in ("data", "run"))
    for split in ("train", "test"):
        shutil.copytree(shapes_directory / "train", data / split)
    for path in data.glob("test/*.png"):
        path.rename(path.with_name(path.name.replace("train_", "copy_")))
    path = data / "test" / "_annotations.coco.json"
    path.write_text(path.read_text().replace("train_", "copy_"))
    training_only = shutil.copytree(data / "train", data.with_name("training only") / "train").parent
    assert cli.run_cli([str(argument) for argument in make_train_arguments(training_only, run, *FAST_OPTIONS)]) == 0
    return data, run


def add_training_image(data, directory):
    """Copy `data` to `directory`, and add a training image whose name displaces one in the validation holdout."""

    def add_annotations(annotations):
        first = annotations["images"][0]
        annotations["images"].append(first | {"id": 99, "file_name": "new 8.png"})
        for key in ("annotations", "rel_annotations"):
            original = [entry for entry in annotations[key] if entry["image_id"] == first["id"]]
            ids = ("id", "subject_id", "object_id")
            annotations[key] += [e | {k: e[k] + 1000 for k in ids if k in e} | {"image_id": 99} for e in original]

    copy_modified_dataset(data, directory, add_annotations)
    shutil.copy(data / "train" / "train_00001.png", directory / "train" / "new 8.png")
    return directory


def test_duplicates_of_training_images_are_counted(aggnn_command, run_eval, leaky_run, shapes_directory, tmp_path):
    data, run = leaky_run
    metrics = run_eval(run, data)
    assert [metrics[key] for key in ("split", "images", "seen_in_training", "images_left_out")] == ["test", 20, 18, 0]
    assert "seen in training: 18; images left out: 0" in aggnn_command("eval", run, "--data", data).out
    assert run_eval(run, shapes_directory)["seen_in_training"] == 0

    # A fine-tuned run inherits the image history of its source run.
    other = shutil.copytree(data / "test", tmp_path / "other" / "test").parent
    shutil.copytree(shapes_directory / "test", other / "train")
    result = aggnn_command(*make_train_arguments(other, tmp_path / "next", *FAST_OPTIONS, "--init", run))
    assert "has already trained on 18 of the 20 images of the test split" in result.err
    assert run_eval(tmp_path / "next", other)["seen_in_training"] == 18


def test_val_split_is_recorded_holdout_after_dataset_grows(aggnn_command, run_eval, leaky_run, tmp_path):
    data, run = leaky_run
    original, extended = run_eval(run, data, "--split", "val"), add_training_image(data, tmp_path / "grown")
    assert (original["images"], original["seen_in_training"]) == (2, 0)
    holdouts = [{graph.image for graph in open_dataset(directory).get_split("val")} for directory in (data, extended)]
    assert holdouts[0] != holdouts[1]
    assert run_eval(run, extended, "--split", "val") == original

    stored = convert_to_format_1(shutil.copytree(run, tmp_path / "stored"))
    assert run_eval(stored, data, "--split", "val") | {"err": original["err"]} == original
    assert run_eval(stored, data)["seen_in_training"] == 18
    assert run_eval(stored, extended)["seen_in_training"] is None
    assert (
        "validation holdout is unknown"
        in aggnn_command("eval", stored, "--data", extended, "--split", "val").get_error_line()
    )


def test_splits_resolving_to_same_files_are_reported(run_eval, leaky_run, shapes_directory, tmp_path):
    def remove_first_image_relations(annotations):
        annotations["rel_annotations"] = [r for r in annotations["rel_annotations"] if r["image_id"] != 1]

    for split in ("train", "test"):
        shutil.copytree(shapes_directory / "train", tmp_path / "data" / split, ignore=shutil.ignore_patterns("*.png"))
    data = copy_modified_dataset(tmp_path / "data", tmp_path / "altered", remove_first_image_relations, "test")
    metrics = run_eval(leaky_run[1], data, "--images", shapes_directory / "train")
    assert "test and train splits resolve to the same files, 20 of them" in metrics["err"]
    assert (metrics["images"], metrics["images_left_out"], metrics["seen_in_training"]) == (19, 1, 18)


def test_run_without_history_resumes_with_identical_weights(aggnn_command, shapes_directory, tmp_path):
    interrupted, uninterrupted, step = tmp_path / "interrupted", tmp_path / "uninterrupted", Trainer.train_step
    config = "detector_stage.mirror = true"

    def run_training(run, *options, **keywords):
        return aggnn_command(*make_train_arguments(shapes_directory, run, "--epochs", 1, *options, **keywords)).status

    assert run_training(uninterrupted, config=config) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", lambda *arguments: signal.raise_signal(signal.SIGINT) or step(*arguments))
        assert run_training(interrupted, config=config) == 130
    assert run_training(convert_to_format_1(interrupted), "--resume") == 0
    assert_same_weights(interrupted, uninterrupted)
    assert (interrupted / "run.json").read_text() == (uninterrupted / "run.json").read_text()


def test_resume_rejects_changed_image_files(aggnn_command, leaky_run, tmp_path):
    data = shutil.copytree(leaky_run[0], tmp_path / "data")
    for path in data.glob("train/*.png"):
        shutil.copy(data / "test" / "copy_00001.png", path)
        path.write_bytes(path.read_bytes() + b"other")
    result = aggnn_command("train", "--data", data, "--out", leaky_run[1], "--resume")
    assert "other images" in result.get_error_line()
