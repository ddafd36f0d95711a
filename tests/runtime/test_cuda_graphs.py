"""Capture and replay: real CUDA graphs on a GPU, and those of tests/fake_cuda_graphs.py on a CPU."""

import weakref
from itertools import count, cycle
from unittest.mock import MagicMock

import pytest
import torch

from aggnn.runtime import cuda_graphs
from aggnn.runtime.cuda_graphs import CaptureError, GraphedFunction, GraphPool, capture_graph
from tests.fake_cuda_graphs import patch_cuda_graphs
from tests.ops.cases import DEVICE


@pytest.fixture
def captures(monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(cuda_graphs.logger, "propagate", False)
    return patch_cuda_graphs(monkeypatch)


def test_graphs_are_enabled_by_default_on_gpu(monkeypatch):
    monkeypatch.delenv("AGGNN_CUDA_GRAPHS", raising=False)
    assert cuda_graphs.is_enabled(torch.device("cuda")) and not cuda_graphs.is_enabled(torch.device("cpu"))
    monkeypatch.setenv("AGGNN_CUDA_GRAPHS", "0")
    assert not cuda_graphs.is_enabled(torch.device("cuda"))


def test_replay_uses_captured_addresses_shapes_and_constants(captures):
    state = {"x": torch.ones(2, device=DEVICE), "scale": 2}
    original, pool = state["x"], GraphPool(DEVICE)
    replay, result = capture_graph(lambda: state["x"] * state["scale"], pool)
    state.update(x=torch.zeros(5, device=DEVICE), scale=7)
    original.fill_(3)
    replay()
    assert result.tolist() == [6, 6]


def test_each_shape_and_constant_is_captured_once_in_any_mode(captures):
    scale = GraphedFunction(lambda x, factor: x * factor, DEVICE)
    with torch.inference_mode():
        assert scale(x=torch.ones(2), factor=2).tolist() == [2, 2]
    for size, value, factor in (2, 5, 2), (3, 1, 2), (2, 1, 3), (3, 4, 2):
        assert scale(x=torch.ones(size) * value, factor=factor).tolist() == [value * factor] * size
    assert len(captures) == 3


def test_shapes_beyond_max_graphs_run_eagerly(captures, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 2)
    total = GraphedFunction(lambda x: x.sum(), DEVICE)
    assert [total(x=torch.ones(size)).item() for size in (1, 2, 3, 4, 1)] == [1, 2, 3, 4, 1]
    assert len(captures) == 2


def test_replay_mismatch_falls_back_with_one_warning(captures, caplog):
    call_numbers = count(1)
    function = GraphedFunction(lambda x: x * next(call_numbers), DEVICE)
    first, second = (function(x=torch.ones(1)).item() for _ in range(2))
    assert second == first + 1 and not function.enabled
    assert caplog.text.count("differs from the eager call") == 1


def test_capture_preserves_generator_state(captures):
    function = GraphedFunction(lambda x: x + torch.rand_like(x), DEVICE)
    torch.manual_seed(0)
    expected = [torch.rand(4, device=DEVICE) for _ in range(2)]
    torch.manual_seed(0)
    torch.testing.assert_close([function(x=torch.zeros(4)).clone() for _ in range(2)], expected)
    assert function.enabled


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_synchronization_is_detected_before_capture():
    with pytest.raises(CaptureError, match=r"test_cuda_graphs\.py"):
        capture_graph(lambda: torch.ones(1, device=DEVICE).item(), GraphPool(DEVICE))


def test_each_pool_owns_a_stream_and_stops_at_its_memory_limit(monkeypatch):
    streams, reserved_bytes = cycle([MagicMock() for _ in range(32)]), count(0, 50)
    cuda = MagicMock(Stream=lambda: next(streams), CUDAGraph=MagicMock, memory_reserved=lambda: next(reserved_bytes))
    cuda.get_device_properties().total_memory = 1000
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(cuda_graphs, "_stream_owners", weakref.WeakValueDictionary())

    def create_pool():
        with (pool := GraphPool(torch.device("cuda"))).use_stream():
            return pool, cuda.stream.call_args.args[0]

    pool, stream = create_pool()
    assert all(create_pool()[1] is not stream for _ in range(70))  # more than torch has streams
    other_pools = [create_pool() for _ in range(31)]
    with pytest.raises(CaptureError, match="streams"):
        create_pool()
    other_pools.clear()
    create_pool()
    assert [pool.capture_function(int) and pool.is_full for _ in range(3)] == [False, False, True]
