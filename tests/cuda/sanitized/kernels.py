"""Cases that the contract's small shapes do not cover: all tile sizes, races, 64-bit indices and launch errors."""

import math
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aggnn.ops.backends import cuda
from aggnn.ops.backends.base import BackendUnavailableError, CellState
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.self_test import accuracy
from tests.cuda.host_build import ROOT, ThreadOrder
from tests.ops.cases import (
    check_encoder,
    check_step,
    make_encoder,
    make_module_function,
    make_offsets,
    make_step_arguments,
    run_step,
)

STEP_SHAPES = {  # (node count of each image, C, H)
    "151 classes and two tiles of H": ((2,), 151, 136),
    "one large image among small ones": ((1, 67, 2, 0), 2, 136),
    "large images": ((130, 33), 2, 72),
    "split-K logit gradient": ((5, 3), 9, 200),
    "two tiles of 64 classes": ((2,), 101, 8),
}

BARRIERS = [
    f"{path.name}:{number}"
    for path in sorted((ROOT / "csrc/cuda").glob("*.cuh"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if "__syncthreads()" in line or "__syncwarp()" in line
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("shape", STEP_SHAPES)
def test_step_meets_accuracy_bound(make_backend, shape, dtype):
    with force_backend(make_backend()):
        check_step(make_step_arguments(*STEP_SHAPES[shape], dtype=dtype))


@pytest.mark.parametrize("rank", [None, 5, 6, 11, 16, 17])
def test_encoder_at_factor_fragment_boundaries(make_backend, rank):
    with force_backend(make_backend()):
        check_encoder(make_encoder(33, 136, dtype=torch.float16, rank=rank), (3,))


def test_random_shapes_meet_accuracy_bound(make_backend):
    @settings(max_examples=15)
    @given(st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.integers(1, 20), st.integers(8, 70))
    def check_shape(sizes, class_count, hidden_size):
        check_step(make_step_arguments(sizes, class_count, hidden_size, dtype=torch.float16))

    with force_backend(make_backend()):
        check_shape()


def test_softmax_grid_stride_loop(make_backend):
    torch.manual_seed(0)
    offsets, scores = make_offsets([40, 0, 43] * 50), torch.randn(4150, 43)
    attention, expected = torch.empty(2, 2, *scores.shape)
    make_backend().compute_softmax(scores, offsets, attention)
    REFERENCE.compute_softmax(scores, offsets, expected)
    torch.testing.assert_close(attention, expected)

    offsets[100] += 1  # an image of 44 > max_nodes, which a lane reads in its fourth iteration
    make_backend().compute_softmax(scores, offsets, attention)
    assert attention.isnan().all()


def run_node_mix(backend):
    """Return the node mix's outputs and gradients for both tile sizes, with several iterations of each loop."""
    torch.manual_seed(0)
    results = []
    for sizes in (34, 1), (66,):
        node_count, offsets = sum(sizes), make_offsets(sizes)
        attention, d_logits = torch.zeros(2, 2, node_count, sizes[0])
        x, mixed, d_x = (
            torch.randn(node_count, 1, 80).half(),
            *(torch.zeros(node_count, 1, *k, 80).half() for k in ([2], [])),
        )
        REFERENCE.compute_softmax(torch.randn(node_count, sizes[0]), offsets, attention)
        backend.mix_nodes(attention, x, offsets, mixed)
        backend.mix_nodes_backward(attention, x, mixed, offsets, d_x, d_logits)
        results += [mixed, d_x, d_logits]
    return results


def run_encoder(backend, rank=16):
    encoder = make_encoder(18, 64, dtype=torch.float16, rank=rank)
    _, function = make_module_function(encoder, make_offsets([2]), 2)
    with force_backend(backend):
        return accuracy.run_forward_backward(function, [torch.randn(2, 64).half(), *encoder.parameters()])


def make_pair_inputs(node_count, pair_count, kernel_count, window_count, dtype=torch.float16):
    """Return columns, taps, pairs and d_features. Small integers make every fp32 sum exact, and produce ties."""
    torch.manual_seed(0)
    shapes = (node_count, 2, 3, window_count), (kernel_count, 2, 3), (pair_count, kernel_count * window_count)
    columns, taps, d_features = (torch.randint(-2, 3, shape).to(dtype) for shape in shapes)
    return columns, taps, torch.randint(node_count, (pair_count, 2)), d_features


def run_pair_conv(backend, columns, taps, pairs, d_features):
    """Return features, d_columns and d_taps. The gradients are accumulated into tensors of ones."""
    features = torch.full_like(d_features, -1)
    gradients = torch.ones(columns.shape), torch.ones(taps.shape)
    backend.convolve_pairs(columns, taps, pairs, features)
    backend.convolve_pairs_backward(columns, taps, pairs, d_features, *gradients)
    return [features, *gradients]


def check_pair_conv(backend, *inputs):
    expected = run_pair_conv(REFERENCE, *(x.float() if x.is_floating_point() else x for x in inputs))
    torch.testing.assert_close(run_pair_conv(backend, *inputs), expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [(2, 71, 5, 6), (5, 3, 16, 66), (2, 5, 19, 33)],
    ids=["over 32 pairs per node", "unpaired nodes and two tiles of windows", "two tiles of kernels and odd windows"],
)
def test_pair_conv_matches_reference(make_backend, sizes, dtype):
    check_pair_conv(make_backend(), *make_pair_inputs(*sizes, dtype))


@pytest.mark.parametrize("index", [0, 3], ids=["columns", "d_features"])
def test_pair_conv_accepts_unaligned_address(make_backend, index):
    inputs = list(make_pair_inputs(2, 3, 2, 4))
    inputs[index] = inputs[index].new_empty(inputs[index].numel() + 1)[1:].view_as(inputs[index]).copy_(inputs[index])
    check_pair_conv(make_backend(), *inputs)


@pytest.mark.parametrize("invalid_pair", [(2, 3), (-1, 2), (2**32, 2), (2, -(2**40))], ids=str)
def test_out_of_range_pair_gives_nan(make_backend, invalid_pair):
    columns, taps, _, d_features = make_pair_inputs(3, 2, 2, 4)
    pairs = torch.tensor([(0, 1), invalid_pair])
    features, d_columns, d_taps = run_pair_conv(make_backend(), columns, taps, pairs, d_features)
    expected = run_pair_conv(REFERENCE, columns, taps, pairs[:1], d_features[:1])
    assert torch.equal(features[:1], expected[0]) and torch.equal(d_columns[:2], expected[1][:2])
    assert features[1].isnan().all() and d_columns[2].isnan().all() and d_taps.isnan().any()


def test_pair_conv_propagates_nan_from_either_side(make_backend):
    columns, taps, pairs, d_features = make_pair_inputs(1, 1, 1, 3)
    columns[0, 0, 0, 0] = columns[0, 1, 1, 1] = torch.nan
    features, *_ = run_pair_conv(make_backend(), columns, taps, pairs, d_features)
    assert features.isnan().tolist() == [[True, True, False]]


def test_pair_conv_uses_64_bit_offsets(make_backend, tmp_path):
    """Only the last block runs, on sparse files. It covers the last windows of the last pair, or of the last node."""
    columns, taps, _, d_features = make_pair_inputs(1, 1, 6, 4096)
    row_count = 2**31 // columns.numel() + 2

    def make_sparse(last_row):
        path = tmp_path / "sparse"
        x = torch.from_file(str(path), True, row_count * last_row.numel(), dtype=last_row.dtype)
        path.unlink()
        x = x.view(row_count, *last_row.shape[1:])
        x[-1:] = last_row
        return x

    backend, pairs = make_backend(last_block_count=1), torch.arange(row_count)[:, None].repeat(1, 2)
    inputs = make_sparse(columns), taps, pairs
    features, d_columns = make_sparse(torch.zeros_like(d_features)), make_sparse(torch.ones(columns.shape))
    backend.convolve_pairs(*inputs, features)
    backend.convolve_pairs_backward(*inputs, make_sparse(d_features), d_columns, torch.zeros(taps.shape))
    expected = run_pair_conv(REFERENCE, columns, taps, pairs[:1], d_features)
    for actual, reference in zip((features, d_columns), expected[:2], strict=True):
        assert torch.equal(actual[-1].view(6, -1)[:, -64:], reference.view(6, -1)[:, -64:])


WORKLOADS = {
    "pair_conv.cuh": lambda backend: run_pair_conv(backend, *make_pair_inputs(2, 9, 16, 40)),
    "mix.cuh": run_node_mix,
    "logit_gradient.cuh": run_node_mix,
    "factored_cell.cuh": run_encoder,
    "lstm_cell.cuh": lambda backend: run_encoder(backend, None),
}


def has_equal_tensors(first, second):
    return all(torch.equal(x, y) for x, y in zip(first, second, strict=True))


@pytest.mark.parametrize("workload", ["mix.cuh", "factored_cell.cuh", "lstm_cell.cuh", "pair_conv.cuh"])
def test_results_do_not_depend_on_thread_order(make_backend, workload):
    first, *others = (WORKLOADS[workload](make_backend(order)) for order in ThreadOrder)
    assert all(has_equal_tensors(first, other) for other in others)


@pytest.mark.parametrize("barrier", BARRIERS)
def test_removing_barrier_changes_results(make_backend, barrier):
    workload = WORKLOADS[barrier.split(":")[0]]
    expected = workload(make_backend())
    assert not all(
        has_equal_tensors(expected, workload(make_backend(order, removed_barrier=barrier))) for order in ThreadOrder
    )


def test_encoder_kernels_use_64_bit_offsets(make_backend, tmp_path, monkeypatch):
    """Only the last blocks run, on sparse files. Their results must equal those of a batch of only the last image."""
    class_count, hidden_size = 48, 2**14
    backend = make_backend(last_block_count=3)
    monkeypatch.setattr(cuda, "_select_split_count", lambda *_: 128)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)

    def run_kernels(node_count):
        def make_sparse(*shape, is_filled=False):
            path = tmp_path / "sparse"
            x = torch.from_file(str(path), True, node_count * math.prod(shape), dtype=torch.float16).view(
                node_count, *shape
            )
            path.unlink()
            if is_filled:
                x[-3:] = torch.randn(3, *shape)
            return x

        torch.manual_seed(0)
        offsets, attention, d_logits = make_offsets([3] * (node_count // 3)), *torch.zeros(2, 2, node_count, 3)
        attention[:, -3:] = torch.rand(2, 3, 3) * (1 - torch.eye(3))
        x, mixed, gates = (
            make_sparse(class_count, *shape, is_filled=True)
            for shape in ([hidden_size], [2, hidden_size], [4 * hidden_size])
        )
        cell = gates, torch.randn(4 * hidden_size).half()
        bases, pool, d_bias = (
            torch.randn(2, 64, 48).half(),
            torch.rand(class_count),
            torch.zeros(node_count, 4 * hidden_size),
        )
        outputs = [d_logits.transpose(0, 1), d_bias]

        def add_output(x):
            outputs.append(make_sparse(*x.shape[1:]))
            return outputs[-1]

        backend.mix_nodes(attention, x, offsets, add_output(mixed))
        backend.mix_nodes_backward(attention, x, mixed, offsets, add_output(x), d_logits)
        backend.mix_classes(torch.randn(2, 64, 64).half(), mixed, add_output(mixed), False)
        backend.compute_lstm_cell(*cell, x, None, CellState(add_output(x), add_output(x)))
        backend.compute_lstm_cell_backward(*cell, x, None, CellState(x, x), add_output(gates), add_output(x), d_bias)
        backend.compute_factored_cell(*cell, bases[0], None, x, pool, CellState(add_output(x), add_output(x)))
        backend.compute_factored_cell_backward(
            *cell, bases[0], None, x, pool, CellState(x, x), add_output(gates), add_output(x), d_bias
        )
        return [output[-1].clone() for output in outputs]

    expected = run_kernels(3)
    assert all(output.any() for output in expected)
    assert has_equal_tensors(run_kernels(3 * (2**31 // (3 * class_count * hidden_size) + 2)), expected)


def test_sm75_code_rejects_bf16(make_backend):
    with force_backend(make_backend(architecture=75)):
        assert run_step(make_step_arguments((2,), 3, 8, dtype=torch.float16))["h_next"].isfinite().all()
        with pytest.raises(BackendUnavailableError, match=r"bf16 requires .* is for 7\.5: use fp16"):
            run_step(make_step_arguments((2,), 3, 8, dtype=torch.bfloat16))


def test_failed_launch_raises(make_backend, monkeypatch):
    backend, x = make_backend(), torch.zeros(1)
    with pytest.raises(RuntimeError, match="failed to launch kernel class_mix_fwd: invalid configuration"):
        backend.mix_classes(torch.zeros(2, 32, 32), x.expand(2**30, 1, 2, 1), x, False)
    kernel = backend.get_kernel("softmax_fwd")
    monkeypatch.setattr(kernel, "struct", struct.Struct(f"{kernel.struct.format}4x"))  # differs from the C++ size
    with pytest.raises(RuntimeError, match="failed to launch kernel softmax_fwd: invalid argument"):
        backend.compute_softmax(x[None], make_offsets([1]), torch.zeros(2, 1, 1))
