"""The host's work in an eager call, counted without a GPU."""

import cProfile
import pstats
from unittest.mock import MagicMock

import pytest
import torch

pytest.importorskip("triton")

from aggnn.kernels import launch
from aggnn.ops import encoder_graphs
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.triton_backend import TritonBackend
from tests.ops.cases import make_encoder, make_offsets


def test_a_replayed_forward_and_backward_takes_at_most_300_python_calls(monkeypatch):
    """Launches and replays do nothing here, but a launch still builds its cache key."""
    replays = []
    monkeypatch.setattr(torch._C, "_cuda_getDevice", int, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", int, raising=False)
    monkeypatch.setattr(launch, "_compiled_kernels", MagicMock(get=lambda key: ({(8, 1, 1): lambda *_, stream: 0}, [])))
    monkeypatch.setattr(encoder_graphs, "is_enabled", lambda device: True)
    monkeypatch.setattr(encoder_graphs, "_is_only_thread", lambda: True)
    monkeypatch.setattr(encoder_graphs, "capture_graph", lambda function, pool: (lambda: replays.append(1), function()))
    encoder, h0, offsets = make_encoder(19, 16, rank=16), torch.randn(4, 16, requires_grad=True), make_offsets([4])
    leaves, seed, backend = [h0, *encoder.parameters()], torch.ones(4, 16), TritonBackend((9, 0))

    def run_forward_backward():
        torch.autograd.grad(encoder(h0, offsets, 4)[0], leaves, seed)

    with force_backend(backend), cProfile.Profile() as profile:
        profile.disable()
        with monkeypatch.context() as patch:
            patch.setattr(backend, "launch", lambda *_, **__: None)
            run_forward_backward()
            run_forward_backward()
        replays.clear()
        profile.runcall(run_forward_backward)
    assert len(replays) == 2 and pstats.Stats(profile).total_calls <= 300


def test_a_launch_is_cached_for_each_specialization_and_asks_for_fma_contraction(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", int, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 7, raising=False)
    monkeypatch.setattr(launch, "_compiled_kernels", {})
    kernel, x = MagicMock(constexprs=[2, 3], arg_names=["x", "size", "WIDTH", "BLOCK"]), torch.zeros(8)
    launch.launch_kernel(kernel, (2,), x, 3, 5, BLOCK=32, num_warps=4)
    launch.launch_kernel(kernel, (9,), x[4:], 7, 5, BLOCK=32, num_warps=4)
    kernel.run.assert_called_once()
    assert kernel.run.call_args.kwargs["enable_fp_fusion"]
    kernel.run.return_value.__getitem__.assert_called_once_with((9, 1, 1))
    kernel.run.return_value[0].assert_called_once_with(x[4:].data_ptr(), 7, 5, 32, stream=7)
    variants = [(x[1:], 3, 5), (x.half(), 3, 5), (None, 3, 5), (x, 1, 5), (x, 32, 5), (x, 2**31 + 1, 5), (x, 3, 6)]
    for arguments in variants:
        launch.launch_kernel(kernel, (2,), *arguments, BLOCK=32, num_warps=4)
    launch.launch_kernel(kernel, (2,), x, 3, 5, BLOCK=32, num_warps=8)
    assert kernel.run.call_count == 2 + len(variants)
