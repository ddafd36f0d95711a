"""Interrupted training: every kind of interruption preserves progress, and resuming is exact."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import filelock
import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import aggnn
from aggnn import cli
from aggnn.run.directory import read_tensors
from aggnn.training import train as train_module
from tests.training.runs import (
    add_step_hook,
    assert_same_weights,
    copy_modified_dataset,
    load_weights,
    make_train_arguments,
    read_progress,
)


@pytest.fixture(scope="module")
def uninterrupted_run(shapes_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted") / "run"
    assert cli.run_cli([str(argument) for argument in make_train_arguments(shapes_directory, output_directory)]) == 0
    return output_directory


@pytest.mark.parametrize(
    ("number", "count", "stage", "step"), [(signal.SIGINT, 3, "detector", 3), (signal.SIGTERM, 15, "graph", 5)]
)
def test_signal_saves_checkpoint_and_resume_is_exact(
    number, count, stage, step, aggnn_command, shapes_directory, uninterrupted_run, tmp_path
):
    arguments = make_train_arguments(shapes_directory, tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        add_step_hook(patch, count, lambda _: os.kill(os.getpid(), number))
        stopped = aggnn_command(*arguments)
    assert stopped.status == 128 + number and "--resume" in stopped.err
    assert (read_progress(tmp_path / "run").stage, read_progress(tmp_path / "run").step) == (stage, step)
    resumed = aggnn_command(
        "train", "--data", shapes_directory, "--out", tmp_path / "run", "--resume", "--device", "cpu"
    )
    assert resumed.status == 0
    assert_same_weights(tmp_path / "run", uninterrupted_run)


def test_signal_during_validation_loses_no_step(aggnn_command, shapes_directory, uninterrupted_run, tmp_path):
    arguments = make_train_arguments(shapes_directory, tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_module, "validate_detector", lambda *_: signal.raise_signal(signal.SIGINT))
        assert aggnn_command(*arguments).status == 130
    assert read_progress(tmp_path / "run").step == 5
    assert aggnn_command(*arguments, "--resume").status == 0
    assert_same_weights(tmp_path / "run", uninterrupted_run)


def test_resume_after_sigkill_is_exact(aggnn_command, shapes_directory, uninterrupted_run, tmp_path):
    output_directory = tmp_path / "run"
    arguments = make_train_arguments(shapes_directory, output_directory, config="checkpoint_minutes = 0")
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen([sys.executable, "-m", "aggnn", *map(str, arguments)], env=os.environ | threads) as process:
        while process.poll() is None and not (output_directory / "model.safetensors").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert aggnn_command(*arguments, "--resume").status == 0
    assert_same_weights(output_directory, uninterrupted_run)
    assert not list(output_directory.glob("*.unfinished"))


def test_full_disk_preserves_last_checkpoint(aggnn_command, shapes_directory, uninterrupted_run, tmp_path):
    output_directory, limits = tmp_path / "run", resource.getrlimit(resource.RLIMIT_FSIZE)
    arguments = make_train_arguments(shapes_directory, output_directory)
    try:
        with pytest.MonkeyPatch.context() as patch:
            add_step_hook(patch, 7, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])))
            result = aggnn_command(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be written" in result.get_error_line()
    assert read_progress(output_directory).step == 5 and not list(output_directory.glob("*.unfinished"))
    assert aggnn_command(*arguments, "--resume").status == 0
    assert_same_weights(output_directory, uninterrupted_run)


def test_non_finite_loss_preserves_last_finite_checkpoint(aggnn_command, shapes_directory, tmp_path, monkeypatch):
    output_directory = tmp_path / "run"
    add_step_hook(monkeypatch, 7, lambda trainer: trainer.criterion.model.graph.initial.bias.data.fill_(torch.nan))
    result = aggnn_command(
        *make_train_arguments(shapes_directory, output_directory, "--no-detector", config="checkpoint_minutes = 0")
    )
    assert "not finite" in result.get_error_line()
    assert read_progress(output_directory).step == 6
    for name in ("model.safetensors", "checkpoint.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_weights(output_directory, name).values())


def test_divergence_stops_detector_stage(aggnn_command, shapes_directory, tmp_path):
    result = aggnn_command(
        *make_train_arguments(shapes_directory, tmp_path / "run", config="detector_stage.learning_rate = 1e25")
    )
    assert "detector_stage.learning_rate" in result.get_error_line()
    assert read_progress(tmp_path / "run").step == 0


def test_out_of_memory_names_micro_batch_and_resume_accepts_it(aggnn_command, shapes_directory, tmp_path):
    def raise_out_of_memory(_):
        raise torch.OutOfMemoryError

    with pytest.MonkeyPatch.context() as patch:
        add_step_hook(patch, 1, raise_out_of_memory)
        result = aggnn_command(*make_train_arguments(shapes_directory, tmp_path / "run", "--no-detector"))
    assert "graph_stage.micro_batch" in result.get_error_line()
    smaller = make_train_arguments(
        shapes_directory, tmp_path / "run", "--no-detector", "--resume", config="graph_stage.micro_batch = 1"
    )
    assert aggnn_command(*smaller).status == 0


def test_existing_run_is_never_overwritten(aggnn_command, shapes_directory, uninterrupted_run, tmp_path):
    before = {path: path.read_bytes() for path in uninterrupted_run.glob("*.*")}
    other = copy_modified_dataset(
        shapes_directory, tmp_path / "data", lambda annotations: annotations["rel_annotations"].pop()
    )

    def run_train(data, *options):
        return aggnn_command(*make_train_arguments(data, uninterrupted_run, *options))

    assert "already contains a run" in run_train(shapes_directory).get_error_line()
    assert "seed = 0, got 1" in run_train(shapes_directory, "--resume", "--seed", 1).get_error_line()
    assert "other annotations" in run_train(other, "--resume").get_error_line()
    assert "already finished" in run_train(shapes_directory, "--resume").err
    assert {path: path.read_bytes() for path in uninterrupted_run.glob("*.*")} == before


def test_locked_run_directory_is_rejected(aggnn_command, shapes_directory, tmp_path):
    with filelock.FileLock(tmp_path / "run" / ".lock"):
        result = aggnn_command(*make_train_arguments(shapes_directory, tmp_path / "run"))
    assert "another command" in result.get_error_line()


def test_best_and_last_weights_are_both_saved(aggnn_command, shapes_directory, tmp_path, monkeypatch):
    scores, snapshots = iter([2.0, 1.0]), []

    def record_weights(model, *_):
        snapshots.append(model.graph.initial.weight.detach().clone())
        return next(scores), {}

    monkeypatch.setattr(train_module, "validate_graph", record_weights)
    assert aggnn_command(*make_train_arguments(shapes_directory, tmp_path / "run", "--no-detector")).status == 0
    assert torch.equal(load_weights(tmp_path / "run")["graph.initial.weight"], snapshots[0])
    assert torch.equal(load_weights(tmp_path / "run", "checkpoint.safetensors")["graph.initial.weight"], snapshots[1])
    assert not torch.equal(*snapshots)


def test_tensorboard_reads_logged_scalars(uninterrupted_run):
    events = EventAccumulator(str(uninterrupted_run / "tensorboard" / "graph")).Reload()
    assert [event.step for event in events.Scalars("validation/predcls R@50")] == [5, 10]
    tags = set(events.Tags()["scalars"])
    assert {"loss/object", "loss/relation", "validation/rank error", "validation/sgcls F@50"} <= tags
    assert events.Scalars("optimizer/learning rate")[0].value == pytest.approx(5e-3)


def test_finished_run_continues_with_more_epochs(aggnn_command, shapes_directory, uninterrupted_run, tmp_path):
    run = shutil.copytree(uninterrupted_run, tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        add_step_hook(patch, 2, lambda _: signal.raise_signal(signal.SIGINT))
        assert aggnn_command(*make_train_arguments(shapes_directory, run, "--resume", "--epochs", 3)).status
    result = aggnn_command(*make_train_arguments(shapes_directory, run, "--resume", "--epochs", 3))
    assert "graph, epoch 3 of 3" in result.err and "detector, epoch" not in result.err and read_progress(run).step == 15
    assert (
        "already finished" in aggnn_command(*make_train_arguments(shapes_directory, run, "--resume", "--epochs", 3)).err
    )
    assert "epochs" in aggnn_command(*make_train_arguments(shapes_directory, run, "--resume")).get_error_line()
    with pytest.raises(aggnn.InputError, match="epochs"):  # the preset's 4 epochs are not a request for more
        aggnn.train(shapes_directory, run, preset="tiny", config=run.with_suffix(".toml"), resume=True)


@pytest.mark.parametrize("metric", ["mR", "F"])
def test_select_by_names_the_metric_of_the_best_score(aggnn_command, shapes_directory, tmp_path, metric):
    options = "--no-photographs", "--select-by", metric
    assert aggnn_command(*make_train_arguments(shapes_directory, tmp_path / "run", *options)).status == 0
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard" / "graph")).Reload()
    best, best_recall = (
        max(x.value for x in events.Scalars(f"validation/predcls {name}@50")) for name in (metric, "R")
    )
    assert read_progress(tmp_path / "run").best_score == pytest.approx(best) != best_recall


def test_unfinished_run_is_neither_treated_as_finished_nor_restarted(aggnn_command, shapes_directory, tmp_path):
    unfinished = tmp_path / "unfinished"
    with pytest.MonkeyPatch.context() as patch:
        add_step_hook(patch, 7, lambda _: signal.raise_signal(signal.SIGINT))
        aggnn_command(*make_train_arguments(shapes_directory, unfinished))
    result = aggnn_command(
        *make_train_arguments(shapes_directory, tmp_path / "next", "--init", unfinished, "--epochs", 1)
    )
    assert "had not finished" in result.err and "detector, epoch 1" in result.err

    (unfinished / "checkpoint.safetensors").unlink()
    before = (unfinished / "model.safetensors").read_bytes()
    result = aggnn_command(*make_train_arguments(shapes_directory, unfinished, "--resume"))
    assert "checkpoint.safetensors is missing" in result.get_error_line()
    assert (unfinished / "model.safetensors").read_bytes() == before


def test_image_decoding_error_loses_no_step(aggnn_command, shapes_directory, uninterrupted_run, tmp_path):
    data = copy_modified_dataset(shapes_directory, tmp_path / "data", lambda _: None)
    image_path = next((data / "val").glob("*.png"))
    content = image_path.read_bytes()
    image_path.write_bytes(content[: len(content) // 2])
    assert image_path.name in aggnn_command(*make_train_arguments(data, tmp_path / "run")).get_error_line()
    assert read_progress(tmp_path / "run").step == 5
    image_path.write_bytes(content)
    assert aggnn_command(*make_train_arguments(data, tmp_path / "run", "--resume")).status == 0
    assert_same_weights(tmp_path / "run", uninterrupted_run)


@pytest.mark.parametrize("count", [3, 15])
def test_format_1_checkpoint_resume_is_exact(count, aggnn_command, shapes_directory, uninterrupted_run, tmp_path):
    run = tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:
        add_step_hook(patch, count, lambda _: os.kill(os.getpid(), signal.SIGINT))
        aggnn_command(*make_train_arguments(shapes_directory, run))
    (run / "run.json").write_text((run / "run.json").read_text().replace('"format": 2', '"format": 1'))
    for path in run.glob("*.safetensors"):
        tensors, header = read_tensors(path)
        del header["format"]
        names = (re.sub(r"^vision\.(?=backbone)|context\.", "", name) for name in tensors)
        save_file(
            {n.replace("vision.", "detector."): x.clone() for n, x in zip(names, tensors.values(), strict=True)},
            path,
            header,
        )
    assert aggnn_command(*make_train_arguments(shapes_directory, run, "--resume")).status == 0
    assert_same_weights(run, uninterrupted_run)
