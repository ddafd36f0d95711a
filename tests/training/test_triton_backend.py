"""Training on the Triton kernels: on a GPU if there is one, else in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from aggnn.config import apply_overrides, build_preset_settings
from aggnn.data.layouts import open_dataset
from aggnn.data.statistics import compute_statistics
from aggnn.model.model import SceneGraphModel
from aggnn.ops.backends.dispatch import select_backend
from aggnn.runtime.device_config import DeviceConfig
from aggnn.training.losses import GraphLoss
from aggnn.training.trainer import Trainer

ON_GPU = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
DEVICE = "cuda" if ON_GPU else "cpu"
SETTINGS = {
    "vision.features": 16,
    "graph.hidden": 16,
    "graph.relation_hidden": 16,
    "graph.frequency": False,
    "graph.appearance": 1,
    "graph_stage.batch": 1,
    "graph_stage.optimizer": "sgd",
    "graph_stage.schedule": "constant",
    "graph_stage.learning_rate": 0.3,
    "graph_stage.vision_learning_rate": 0,
}


def run_training_steps(shapes, rank):
    """Train three steps at `rank`, and return their losses and the last step's gradients."""
    device_config, dataset = DeviceConfig.from_options(DEVICE, "fp32"), open_dataset(shapes)
    graphs = dataset.resolve_images(dataset.get_split("train"))
    settings = apply_overrides(build_preset_settings("tiny", False), SETTINGS | {"graph.rank": rank})
    torch.manual_seed(0)
    model = SceneGraphModel(settings, dataset.vocabulary, compute_statistics(graphs, dataset.vocabulary))
    for parameter in (*model.graph.context.parameters(), model.graph.initial.weight):
        parameter.data *= 4  # makes the losses sensitive to the encoder
    trainer = Trainer(GraphLoss(model.to(DEVICE)).train(), settings.graph_stage, graphs, device_config)
    losses = [
        list(trainer.train_step(step, shard).losses.values()) for step, shard in enumerate(trainer.load_shards(0, 3))
    ]
    results = {"losses": torch.tensor(losses)} | {name: p.grad for name, p in model.graph.named_parameters()}
    return {f"rank {rank}: {name}": value.cpu().contiguous() for name, value in results.items()}


def test_losses_and_gradients_match_reference_backend(shapes_directory, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    environment = os.environ | {"AGGNN_BACKEND": "triton", "TRITON_INTERPRET": "0" if ON_GPU else "1"}
    command = sys.executable, "-m", __name__, shapes_directory, tmp_path
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
    monkeypatch.setenv("AGGNN_BACKEND", "reference")
    reference, kernels = (
        run_training_steps(shapes_directory, 4) | run_training_steps(shapes_directory, "full"),
        load_file(tmp_path / "triton"),
    )
    for name, expected in reference.items():
        assert torch.dist(kernels[name], expected) <= (1e-5 if "losses" in name else 1e-3) * expected.norm(), name


if __name__ == "__main__":
    data, output_directory = map(Path, sys.argv[1:])
    save_file(
        run_training_steps(data, 4) | run_training_steps(data, "full"),
        output_directory / select_backend(torch.device(DEVICE)).name,
    )
