"""The encoder's CUDA graph replay: real graphs on a GPU, and those of tests/fake_cuda_graphs.py on a CPU."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from aggnn.ops import encoder_graphs
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.backends.registry import load_available_backends
from aggnn.runtime.cuda_graphs import CaptureError
from tests.fake_cuda_graphs import patch_cuda_graphs
from tests.ops.cases import DEVICE, HALF_DTYPES, PaddedReferenceBackend, assert_within, make_encoder, make_offsets
from tests.ops.contract import INVALID_OFFSETS

IS_GPU = DEVICE.type == "cuda"
BACKENDS = [x for x in load_available_backends(DEVICE) if x is not REFERENCE] if IS_GPU else [PaddedReferenceBackend()]
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def captures(request, monkeypatch):
    monkeypatch.setattr(encoder_graphs, "is_enabled", lambda device: True)
    monkeypatch.setattr(encoder_graphs, "_is_only_thread", lambda: True)
    with force_backend(request.param):
        yield patch_cuda_graphs(monkeypatch)


@pytest.fixture
def encoder(captures):
    return make_encoder(9, 16, DEVICE, rank=3)


def make_batch(sizes, seed=0):
    h0 = torch.randn(sum(sizes), 16, generator=torch.Generator().manual_seed(seed))
    return h0.to(DEVICE).requires_grad_(), make_offsets(sizes, DEVICE), max(sizes)


def run_forward_backward(encoder, batch, outputs=None, **options):
    embedding, attention = outputs or encoder(*batch)
    gradients = torch.autograd.grad(embedding, [batch[0], *encoder.parameters()], batch[0].detach().cos(), **options)
    return [embedding.detach(), attention, *gradients]


def run_without_graphs(encoder, batch):
    """Run forward and backward on a copy of `encoder`, which has no graphs and so launches the kernels."""
    return run_forward_backward(copy.deepcopy(encoder), batch)


def warm_up_graphs(encoder, *batches):
    for batch in batches * 2:
        run_forward_backward(encoder, batch)


@pytest.mark.parametrize("kind, rank", [("pairwise", 3), ("pairwise", None), ("slot", 3), ("uniform", 3)])
def test_replay_matches_launch_bitwise_for_all_sizes_in_bucket(captures, kind, rank, monkeypatch):
    encoder = make_encoder(9, 16, DEVICE, attention=kind, rank=rank)
    batches = [make_batch(sizes, seed) for seed, sizes in enumerate([(4, 5), (4, 5), (1, 14), (11, 0)])]
    results = [run_forward_backward(encoder, batch) for batch in batches]
    assert_equal(results, [run_without_graphs(encoder, batch) for batch in batches])
    assert len(captures) == 2  # forward and backward
    monkeypatch.setattr(encoder_graphs, "is_enabled", lambda device: False)
    for result, batch in zip(results, batches, strict=True):
        torch.testing.assert_close(result, run_forward_backward(encoder, batch), rtol=1e-4, atol=1e-5)


def test_interleaved_calls_and_repeated_backward_give_correct_gradients(encoder, captures):
    batches = [make_batch((4, 5)), make_batch((3, 8), 1), make_batch((20, 4), 2)]
    warm_up_graphs(encoder, *batches)
    outputs = [encoder(*batch) for batch in batches]
    with torch.no_grad():
        encoder(*batches[0])
    for index in 2, 0, 1, 1, 0:
        results = run_forward_backward(encoder, batches[index], outputs[index], retain_graph=True)
        assert_equal(results, run_without_graphs(encoder, batches[index]))
    assert len(captures) == 4


def test_replay_reads_updated_and_replaced_parameters(encoder):
    warm_up_graphs(encoder, batch := make_batch((4, 5)))
    encoder.weight.data.mul_(0.5)
    assert_equal(run_forward_backward(encoder, batch), run_without_graphs(encoder, batch))
    encoder.bias.data = encoder.bias.data + 1
    assert_equal(run_forward_backward(encoder, batch), run_without_graphs(encoder, batch))
    encoder.set_rank(5)
    assert_equal(run_forward_backward(encoder, batch), run_without_graphs(encoder, batch))
    assert_equal(run_forward_backward(pickle.loads(pickle.dumps(encoder)), batch), run_without_graphs(encoder, batch))


def test_backward_rejects_parameter_modified_in_place(encoder):
    warm_up_graphs(encoder, batch := make_batch((4, 5)))
    outputs = encoder(*batch)
    with torch.no_grad():
        encoder.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run_forward_backward(encoder, batch, outputs)


def test_autocast_is_replayed_with_fp32_gradients(encoder, captures):
    batch = make_batch((4, 5))
    with torch.autocast(DEVICE.type, HALF_DTYPES[-1]):
        warm_up_graphs(encoder, batch)
        encoder.weight.data.mul_(0.5)
        results = run_forward_backward(encoder, batch)
        assert_equal(results, run_without_graphs(encoder, batch))
    assert len(captures) == 2 and [x.dtype for x in results] == [HALF_DTYPES[-1]] + [torch.float32] * 7
    assert_within(16 * torch.finfo(HALF_DTYPES[-1]).eps, results, run_without_graphs(encoder, batch))


def test_graph_captured_in_inference_mode_replays_under_no_grad(encoder, captures):
    batch = make_batch((4, 5))
    with torch.inference_mode():
        results = [encoder(*batch) for _ in range(2)]
    with torch.no_grad():
        results.append(encoder(*batch))
    assert_equal(results, [run_without_graphs(encoder, batch)[:2]] * 3)
    assert len(captures) == 1


def test_activation_checkpointing_mixes_launch_and_replay(encoder):
    batch = make_batch((4, 5))
    outputs = checkpoint(encoder, *batch, use_reentrant=False)
    assert_equal(run_forward_backward(encoder, batch, outputs), run_without_graphs(encoder, batch))


def test_second_derivative_is_rejected(encoder):
    warm_up_graphs(encoder, batch := make_batch((4, 5)))
    with pytest.raises(NotImplementedError, match="first derivatives"):
        run_forward_backward(encoder, batch, create_graph=True)[2].sum().backward()


@pytest.mark.parametrize("case", INVALID_OFFSETS)
def test_invalid_offsets_give_nan_after_padding(encoder, case, monkeypatch):
    monkeypatch.setattr(encoder_graphs, "check_arguments", lambda _: None)
    offsets = torch.tensor(INVALID_OFFSETS[case], dtype=torch.int32, device=DEVICE)
    for _ in range(3):
        assert all(x.isnan().all() for x in encoder(make_batch((6,))[0], offsets, 4))


def test_threads_replay_same_graphs(encoder, captures):
    batches = [make_batch((4, 5), seed) for seed in range(4)]
    expected = [run_without_graphs(encoder, batch) for batch in batches]
    warm_up_graphs(encoder, batches[0])
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(partial(run_forward_backward, encoder), batches * 5)), expected * 5)
    assert len(captures) == 2


def test_other_thread_prevents_capture():
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(encoder_graphs._is_only_thread).result() and not encoder_graphs._is_only_thread()


def test_failed_capture_is_not_retried(encoder, monkeypatch):
    attempts = []

    def raise_capture_error(*_):
        attempts.append(1)
        raise CaptureError("a replay differs")

    monkeypatch.setattr(encoder_graphs, "capture_graph", raise_capture_error)
    batch = make_batch((4, 5))
    assert_equal([run_forward_backward(encoder, batch) for _ in range(4)], [run_without_graphs(encoder, batch)] * 4)
    assert len(attempts) == 1


@pytest.mark.skipif(not IS_GPU, reason="needs a GPU")
def test_streams_have_separate_memory_pools(encoder, captures):
    batches, streams = [make_batch((40, 50), seed) for seed in range(2)], [torch.cuda.Stream() for _ in range(2)]
    expected, results = [run_without_graphs(encoder, batch) for batch in batches], []
    torch.cuda.synchronize()
    for batch, stream in [*zip(batches, streams, strict=True)] * 10:
        with torch.cuda.stream(stream):
            results.append(run_forward_backward(encoder, batch))
    torch.cuda.synchronize()
    assert_equal(results, expected * 10)
    assert len(captures) == 4


@pytest.mark.skipif(not IS_GPU, reason="needs a GPU")
def test_enclosing_capture_records_kernel_launches(encoder):
    batch, graph, stream = make_batch((4, 5)), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        warm_up_graphs(encoder, batch)
    original_h0 = batch[0].detach().clone()
    with torch.cuda.graph(graph, stream=stream):
        results = run_forward_backward(encoder, batch)
    batch[0].data.copy_(2 * original_h0)
    graph.replay()
    assert_equal(results, run_without_graphs(encoder, batch))
