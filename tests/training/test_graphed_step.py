"""Training on cached features as a CUDA graph: a real one on a GPU, and a simulated one on a CPU."""

from itertools import pairwise

import pytest
import torch
from accelerate import Accelerator
from torch.nn.parallel import DistributedDataParallel

from aggnn.evaluation import inference_loop
from aggnn.inference.runner import InferenceRunner
from aggnn.ops.self_test.accuracy import compute_relative_error
from aggnn.runtime.device_config import DeviceConfig
from aggnn.training import graphed_step, trainer
from aggnn.training.losses import GraphLoss
from aggnn.training.trainer import Trainer
from tests.fake_cuda_graphs import patch_cuda_graphs
from tests.model.factories import make_random_cache, make_random_graph, make_small_model
from tests.training.runs import assert_same_weights, make_train_arguments

SIZES = [3, 1, 40, 7, 2, 33, 5, 9, 1, 1, 70, 4, 6, 32, 32, 32, 32, 8, 2]
SETTINGS = {
    "graph__profiles": True,
    "graph__shortcut": True,
    "graph_stage__vision_learning_rate": 0,
    "graph_stage__subnodes": 4,
    "graph_stage__batch": 4,
    "graph_stage__epochs": 2,
    "graph_stage__optimizer": "sgd",
    "graph_stage__learning_rate": 0.02,
}


def record_training(precision="fp32", **overrides):
    """Train with `overrides` to the settings, and return the losses and the flattened gradient of each step."""
    device_config, graphs = (
        DeviceConfig.from_options(None, precision),
        [make_random_graph(seed, n) for seed, n in enumerate(SIZES)],
    )
    model = make_small_model(**SETTINGS | overrides).to(device_config.device)
    step_trainer = Trainer(
        GraphLoss(model).train(), model.settings.graph_stage, graphs, device_config, make_random_cache(model, graphs)
    )
    results = []
    for step, shard in enumerate(step_trainer.load_shards(0, step_trainer.total_steps)):
        results.append(torch.tensor(list(step_trainer.train_step(step, shard).losses.values())))
        results.append(torch.cat([parameter.grad.flatten() for parameter in model.graph.parameters()]))
    return results


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"graph_stage__micro_batch": 1, "graph__attention": "slot", "graph__rank": "full"},
        {"graph__attention": "uniform", "graph__embedding": False, "graph__profiles": False},
        {"precision": "fp16" if torch.cuda.is_available() else "bf16", "graph_stage__learning_rate": 0},
    ],
)
def test_graphed_steps_match_eager_steps(overrides, monkeypatch):
    monkeypatch.setenv("AGGNN_CUDA_GRAPHS", "0")
    expected = record_training(**overrides)
    captures = patch_cuda_graphs(monkeypatch)
    monkeypatch.setattr(graphed_step, "_MAX_NODES", 69)  # so that some micro-batches are too large
    for result, reference in zip(record_training(**overrides), expected, strict=True):
        assert compute_relative_error(result, reference) < (3e-2 if "precision" in overrides else 1e-4)
    assert len(captures) == 2  # for images of up to 32 nodes, and up to 64


def test_capture_does_not_change_dropout_mask(monkeypatch):
    """A resumed run captures at different steps from an uninterrupted one."""
    patch_cuda_graphs(monkeypatch)
    device_config, graphs = DeviceConfig.from_options(None, "fp32"), [make_random_graph(seed, 5) for seed in range(4)]
    model = make_small_model(**SETTINGS, graph__dropout=0.5).to(device_config.device)
    criterion = GraphLoss(model).train()
    step_trainer = Trainer(
        criterion, model.settings.graph_stage, graphs, device_config, make_random_cache(model, graphs)
    )
    captured, replayed = (step_trainer.compute_gradients(0, next(step_trainer.load_shards(0, 1))) for _ in range(2))
    torch.testing.assert_close(captured, replayed, rtol=0, atol=0)


def test_worker_processes_and_threads_give_identical_weights(aggnn_command, shapes_directory, tmp_path, monkeypatch):
    captures = patch_cuda_graphs(monkeypatch)
    monkeypatch.setattr(
        inference_loop, "InferenceRunner", lambda *arguments, capture: InferenceRunner(*arguments, False)
    )
    assert aggnn_command(*make_train_arguments(shapes_directory, tmp_path / "threads")).status == 0
    monkeypatch.setattr(trainer, "_MIN_STEPS_FOR_WORKERS", 1)
    assert aggnn_command(*make_train_arguments(shapes_directory, tmp_path / "workers")).status == 0
    assert len(captures) == 2
    assert_same_weights(tmp_path / "threads", tmp_path / "workers")


@pytest.mark.filterwarnings("error::FutureWarning")
def test_one_process_under_ddp_captures_nothing_and_broadcasts_no_buffers(monkeypatch, tmp_path):
    """On a GPU, torchrun enables DDP even for a single process."""
    captures = patch_cuda_graphs(monkeypatch)
    wrappers = []

    def wrap_model(accelerator, model, **_):
        wrappers.append(DistributedDataParallel(model, **accelerator.ddp_handler.to_kwargs()))
        return wrappers[-1]

    monkeypatch.setattr(Accelerator, "prepare_model", wrap_model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        assert record_training(graph_stage__epochs=1) and not captures
        assert not wrappers[0].will_sync_module_buffers()
    finally:
        torch.distributed.destroy_process_group()


def test_eager_autograd_graph_is_freed_before_next_micro_batch(monkeypatch):
    patch_cuda_graphs(monkeypatch)
    monkeypatch.setattr(graphed_step, "_MAX_NODES", 30)
    forward, replayed, marks = GraphLoss.forward, graphed_step.GraphedStep.__call__, []

    def get_accumulator_metadata(criterion):
        """Return the metadata of an AccumulateGrad node, which is reset unless a live graph references the node."""
        return torch.autograd.graph.get_gradient_edge(criterion.model.graph.initial.weight).node.metadata

    def mark_accumulator(criterion, micro_batch):
        losses = forward(criterion, micro_batch)
        get_accumulator_metadata(criterion)["eager"] = True
        marks.append("eager")
        return losses

    def record_marks(self, *arguments):
        marks.append(dict(get_accumulator_metadata(self._criterion)))
        return replayed(self, *arguments)

    monkeypatch.setattr(GraphLoss, "forward", mark_accumulator)
    monkeypatch.setattr(graphed_step.GraphedStep, "__call__", record_marks)
    record_training(graph_stage__micro_batch=1, graph_stage__epochs=1)
    assert ("eager", {}) in pairwise(marks) and {"eager": True} not in marks
