"""Helpers for short training runs on the shapes dataset."""

import json
import shutil

import torch
from safetensors.torch import load_file

from aggnn.training.checkpoint import Checkpoint
from aggnn.training.trainer import Trainer


def make_train_arguments(data, output_directory, *options, config=""):
    """Return `aggnn train` arguments for 2 epochs of 5 steps per stage, with dropout. `config` holds TOML lines."""
    path = output_directory.with_name(output_directory.name + ".toml")
    path.write_text(f"graph.dropout = 0.2\ndetector_stage.batch = 4\ngraph_stage.batch = 4\n{config}")
    defaults = {"--preset": "tiny", "--epochs": 2, "--device": "cpu", "--config": path}
    common = [argument for option in defaults.items() if option[0] not in options for argument in option]
    return ["train", "--data", data, "--out", output_directory, *common, *options]


def load_weights(run, name="model.safetensors"):
    return load_file(run / name)


def read_progress(run):
    return Checkpoint.from_file(run / "checkpoint.safetensors").progress


def add_step_hook(monkeypatch, count, hook):
    """Call `hook(trainer)` before step `count`, counted from 1 over both stages, and before every later step."""
    train_step, calls = Trainer.train_step, []

    def run_hooked_step(self, *arguments):
        calls.append(None)
        if len(calls) >= count:
            hook(self)
        return train_step(self, *arguments)

    monkeypatch.setattr(Trainer, "train_step", run_hooked_step)


def assert_same_weights(first, second):
    for name in ("model.safetensors", "checkpoint.safetensors"):
        torch.testing.assert_close(load_weights(first, name), load_weights(second, name), rtol=0, atol=0)


def copy_modified_dataset(shapes, directory, modify, split="train"):
    """Copy the dataset `shapes` to `directory`, and apply `modify` to the annotations of `split`."""
    shutil.copytree(shapes, directory, dirs_exist_ok=True)
    path = directory / split / "_annotations.coco.json"
    annotations = json.loads(path.read_text())
    modify(annotations)
    path.write_text(json.dumps(annotations))
    return directory
