"""Training and evaluation in two processes, compared with one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from aggnn.run.directory import Run
from tests.training import distributed_worker


@pytest.fixture(scope="module")
def results(shapes_directory, stored_run, owl_directory, tmp_path_factory):
    """The output directories of one process, and of two processes with gradient accumulation."""
    single, distributed = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    distributed_worker.run_worker(shapes_directory, stored_run, owl_directory, single, micro_batch=16)
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    paths = shapes_directory, stored_run, owl_directory, distributed
    command = sys.executable, *launch, "--local-addr=127.0.0.1", "-m", distributed_worker.__name__, *paths
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=400)
    return single, distributed


@pytest.mark.parametrize("rank", [0, 1])
def test_distributed_gradient_matches_single_process(results, rank):
    expected, actual = load_file(results[0] / "gradients0"), load_file(results[1] / f"gradients{rank}")
    assert expected.keys() == actual.keys()
    for name, gradient in expected.items():
        assert gradient.any(), name
        assert torch.dist(actual[name], gradient) <= 1e-3 * gradient.norm() + 1e-9, name


def test_evaluation_counts_each_image_once(results):
    expected, actual = (json.loads((directory / "metrics0").read_text()) for directory in results)
    for first, second in zip(expected, actual, strict=True):
        assert second["images"] == 5
        assert (first["R@50"], first["per_predicate"]) == (second["R@50"], second["per_predicate"])
    assert len((results[1] / "saved" / "sgdet.jsonl").read_text().splitlines()) == 5


@pytest.mark.parametrize("run", ["run", "frozen"])
def test_two_processes_train_both_stages(results, run):
    assert Run.from_directory(results[1] / run).read_weights()[1] == "finished"
