"""`StepLoader` with worker processes: order, errors and signals."""

import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from aggnn.errors import InputError
from aggnn.runtime import profiling
from aggnn.training.data_loader import StepLoader
from tests.training.runs import make_train_arguments, read_progress

ROOT = Path(__file__).parents[2]


class StepDataset:
    def __getitem__(self, step):
        if step == 99:
            raise InputError("image 99 is corrupt")
        with profiling.record_range("load"):
            return step, os.getpid(), torch.zeros(10**5)


def test_workers_persist_across_epochs_and_share_no_state(caplog):
    parent_pid, rng_state = os.getpid(), torch.get_rng_state()

    def check_process(name):
        assert os.getpid() == parent_pid
        return nullcontext()

    loader = StepLoader(StepDataset(), 1, 2)
    with profiling.observe_ranges(check_process):
        items = [*loader.load_steps(range(3, 9)), *loader.load_steps(range(9, 12))]
    steps, pids, tensors = zip(*items, strict=True)
    assert steps == tuple(range(3, 12)) and len(set(pids)) == 2 and parent_pid not in pids
    assert not any(tensor.is_shared() for tensor in tensors) and torch.equal(torch.get_rng_state(), rng_state)

    for start in (95, 98):  # from 98, the error is among the items that are awaited before the first is yielded
        loaded = []
        with pytest.raises(InputError, match=r"^image 99 is corrupt$"):
            loaded.extend(item[0] for item in loader.load_steps(range(start, 102)))
        assert loaded == list(range(start, 99)) and not caplog.text


class TerminatingDataset:
    """Sends SIGTERM to the worker that unpickles it, before the worker has installed its handlers."""

    def __init__(self):
        self.state = True

    def __getitem__(self, step):
        return step

    def __setstate__(self, state):
        signal.raise_signal(signal.SIGTERM)


def test_main_process_takes_over_from_terminated_worker():
    loader = StepLoader(TerminatingDataset(), 1, 1)
    assert [*loader.load_steps(range(3, 6)), *loader.load_steps(range(6, 8))] == [3, 4, 5, 6, 7]


def run_in_new_session(script, *arguments):
    """Run `script` in its own process group. Workers inherit the pipes, so this also waits for them."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90, start_new_session=True)


def test_workers_exit_when_parent_is_killed():
    script = f"""
import os
from {__name__} import StepDataset, StepLoader
for _ in StepLoader(StepDataset(), 1, 1).load_steps(range(50)):
    os.kill(os.getpid(), 9)
"""
    assert run_in_new_session(script).returncode == -signal.SIGKILL


def test_sigterm_to_process_group_saves_checkpoint(shapes_directory, tmp_path):
    """The signal comes from a third process: DataLoader's own handler already accepts one from the parent."""
    script = """
import multiprocessing, os, time, pytest
from aggnn import cli
from aggnn.training import trainer
from tests.fake_cuda_graphs import patch_cuda_graphs

def train_step(self, step, shard, original=trainer.Trainer.train_step):
    if multiprocessing.active_children() and step == 2:
        os.system("kill -s TERM 0")
        time.sleep(1.5)
    return original(self, step, shard)

patch_cuda_graphs(pytest.MonkeyPatch())
trainer._MIN_STEPS_FOR_WORKERS, trainer.Trainer.train_step = 1, train_step
cli.main()
"""
    result = run_in_new_session(script, *make_train_arguments(shapes_directory, tmp_path / "run", "--epochs", 1))
    assert result.returncode == 128 + signal.SIGTERM and "Traceback" not in result.stderr, result.stderr
    progress = read_progress(tmp_path / "run")
    assert (progress.stage, progress.step) == ("graph", 3)
