"""The tests that every backend must pass. A subclass of `BackendContract` provides a `Target` as fixture `target`."""

from importlib import import_module

import pytest
import torch

from aggnn.ops import steps
from aggnn.ops.backends.chunking import split_into_chunks
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.self_test.primitives import check_backend
from tests.ops.cases import (
    check_encoder,
    check_relation_cnn,
    check_step,
    make_encoder,
    make_offsets,
    make_step_arguments,
    run_step,
)

SHAPES = {  # nodes in each image, C, H
    "ragged": ((0, 3, 1, 0, 2, 5, 0), 7, 24),
    "single node": ((1,), 5, 8),
    "one subnode": ((3,), 1, 3),
    "several tiles of nodes": ((2, 70), 3, 8),
    "many images": ((2, *[0] * 130, 3), 2, 8),
    "151 classes": ((3,), 151, 16),
    "several tiles of H": ((2,), 5, 141),
    "several tiles of C": ((2,), 290, 5),
}

ENCODERS = {  # nodes in each image, C, H, settings
    "pairwise, full": ((0, 4, 1, 3), 11, 24, {}),
    "pairwise, rank 16": ((4, 0), 151, 16, {"rank": 16}),
    "slot, full": ((2, 4), 5, 8, {"attention": "slot"}),
    "slot, rank 3": ((7, 1, 2), 9, 13, {"attention": "slot", "rank": 3}),
    "uniform, full": ((3, 2), 5, 8, {"attention": "uniform", "steps": 2}),
    "uniform, rank 8": ((3,), 40, 72, {"attention": "uniform", "rank": 8}),
    "one step": ((36, 2), 3, 8, {"steps": 1}),
    "rank 32": ((6,), 45, 16, {"rank": 32, "steps": 2}),
    "rank above C": ((6,), 70, 16, {"rank": 100, "steps": 2}),
}

INVALID_OFFSETS = {  # for 6 nodes, with at most 4 in an image
    "nonzero start": [1, 3, 6],
    "end below N": [0, 3, 5],
    "end above N": [0, 3, 7],
    "decreasing": [0, 4, 2, 6],
    "negative": [0, -(2**31), 6],
    "int32 maximum": [0, 2**31 - 1, 6],
    "all images empty": [0, 0],
    "n above S": [0, 1, 6],
}


class BackendContract:
    @pytest.fixture(autouse=True)
    def _use_target(self, target, monkeypatch):
        """Force the backend, and fill every new buffer with NaN, so that an unwritten element fails the test."""

        def wrap_allocator(allocate):
            def allocate_nan(*arguments, **keywords):
                x = allocate(*arguments, **keywords)
                return x.fill_(torch.nan) if x.is_floating_point() else x

            return allocate_nan

        monkeypatch.setattr(torch, "empty_like", wrap_allocator(torch.empty_like))
        monkeypatch.setattr(torch.Tensor, "new_empty", wrap_allocator(torch.Tensor.new_empty))
        with force_backend(target.backend):
            yield

    @pytest.fixture
    def small_chunks(self, target, monkeypatch):
        """Split into chunks of two nodes, whose boundaries fall inside images, and of seven pairs."""
        monkeypatch.setattr(target.backend, "split_rows", lambda rows, *_: split_into_chunks(rows, 1, 2))
        monkeypatch.setattr(target.backend, "split_pairs", lambda pairs, _: split_into_chunks(len(pairs), 1, 7))

    def test_every_primitive_passes_self_test(self, target):
        assert check_backend(*target).failure is None

    @pytest.mark.parametrize("shape", SHAPES)
    def test_step(self, target, shape):
        check_step(make_step_arguments(*SHAPES[shape], *target[1:]))

    def test_matmul_accumulates_unrounded_in_fp32(self, target):
        """1 + 2^-12 is not representable in either 16-bit format."""
        a, b = torch.tensor([[1, 2**-6]]).to(*target[1:]), torch.tensor([[1], [2**-6]]).to(*target[1:])
        total = torch.zeros(1, 1, device=target.device)
        target.backend.compute_matmul(a, b, total, add=True)
        target.backend.compute_matmul(a[None], b[None], total[None], add=True)
        assert total.item() == 2 + 2**-11

    def test_step_with_large_logits(self, target):
        arguments = make_step_arguments((4, 3), 5, 8, *target[1:], extra_columns=0)
        arguments["scores"] = arguments["scores"] + 300
        arguments["scores"][0] = torch.tensor([0, -6e4, -6e4, -6e4])
        arguments["scores"][5, 0] = 6e4
        check_step(arguments)

    def test_negative_infinity_row_or_column_gives_zero_message(self, target):
        arguments = make_step_arguments((4, 3), 5, 8, *target[1:])
        arguments["scores"][0] = arguments["scores"][:4, 0] = arguments["scores"][5] = -torch.inf
        check_step(arguments)
        single_node = {name: arguments[name][:1] for name in ("h", "c", "scores")} | {
            "offsets": make_offsets([1], target.device)
        }
        tolerance = 4 * torch.finfo(target.dtype).eps
        torch.testing.assert_close(
            run_step(arguments)["h_next"][:1], run_step(arguments | single_node)["h_next"], rtol=0, atol=tolerance
        )

    def test_step_with_saturated_gates(self, target):
        arguments = make_step_arguments((3,), 5, 8, *target[1:])
        arguments["bias"][::3] = 200
        arguments["bias"][1::5] = -200
        arguments["c"][0] *= 100
        check_step(arguments)

    def test_step_with_small_values(self, target):
        arguments = make_step_arguments((3,), 5, 16, *target[1:])
        check_step(arguments | {name: arguments[name] / 64 for name in ("h", "c", "bias")})

    def test_step_with_fp32_scores_and_cooccurrence(self, target):
        fp32_arguments = make_step_arguments((4, 2), 5, 8, target.device)
        arguments = make_step_arguments((4, 2), 5, 8, *target[1:])
        check_step(arguments | {"scores": fp32_arguments["scores"], "cooccurrence": fp32_arguments["cooccurrence"]})

    def test_step_with_strided_and_misaligned_inputs(self, target):
        def make_strided(x):
            return torch.stack([x, x], -1)[..., 1] if x.dim() == 1 else x.transpose(0, -1).contiguous().transpose(0, -1)

        def make_misaligned(x):
            return torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x)

        arguments = make_step_arguments((3, 2), 5, 16, *target[1:])
        check_step({name: make_strided(x) for name, x in arguments.items()})
        check_step({name: make_misaligned(x) for name, x in arguments.items()})

    def test_masked_scores_are_ignored_and_results_are_deterministic(self, target):
        sizes = (3, 1, 2)
        arguments = make_step_arguments(sizes, 5, 8, *target[1:])
        ignore_mask = torch.tensor([[k == i or k >= n for k in range(4)] for n in sizes for i in range(n)])
        expected = run_step(arguments)
        arguments["scores"][ignore_mask] = torch.nan
        torch.testing.assert_close(run_step(arguments), expected, rtol=0, atol=0)
        assert not expected["scores"][ignore_mask].any()
        assert expected["scores"][:3][~ignore_mask[:3]].all()

    def test_nan_does_not_propagate_between_images(self, target):
        arguments = make_step_arguments((2, 3, 2), 5, 8, *target[1:])
        arguments["h"][2:5] = arguments["scores"][2:5] = torch.nan
        results = run_step(arguments)
        for name in ("h_next", "c_next", "h", "c", "scores"):
            assert results[name][[0, 1, 5, 6]].isfinite().all(), name
        assert results["h_next"][2:5].isnan().all()

    @pytest.mark.parametrize("output_index", [0, 1])
    def test_gradient_through_one_output(self, target, output_index):
        arguments = make_step_arguments((3,), 5, 8, *target[1:])
        h = arguments["h"].requires_grad_()
        outputs = torch.ops.aggnn.glstm_step(**arguments)
        d_outputs = [torch.full_like(h, index == output_index) for index in range(2)]
        (expected,) = torch.autograd.grad(outputs, h, d_outputs, retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(outputs[output_index].sum(), h)[0], expected)

    @pytest.mark.parametrize("sizes", [(), (0, 0)])
    def test_step_with_empty_batch(self, target, sizes):
        results = run_step(make_step_arguments(sizes, 5, 8, *target[1:]))
        assert results["h_next"].shape == (0, 5, 8)
        assert not results["weight"].any() and not results["bias"].any()

    @pytest.mark.parametrize("case", INVALID_OFFSETS)
    def test_unvalidated_invalid_offsets_give_nan(self, target, case, monkeypatch):
        if target.backend is REFERENCE and target.device.type == "cpu":
            pytest.skip("the reference backend requires validated offsets on a CPU")
        for module in ("glstm_step", "encode"):
            monkeypatch.setattr(import_module(f"aggnn.ops.{module}"), "check_offsets", lambda *_: None)
        # Finite initial values, so that any NaN was written by the kernels.
        monkeypatch.setattr(torch, "empty_like", torch.ones_like)
        monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_ones)
        offsets = torch.tensor(INVALID_OFFSETS[case], dtype=torch.int32, device=target.device)
        results = run_step(make_step_arguments((3, 3), 3, 4, *target[1:]) | {"offsets": offsets})
        assert all(results[name].isnan().all() for name in ("h_next", "c_next", "h", "weight"))
        h0 = torch.ones(6, 4, device=target.device, dtype=target.dtype)
        embedding, attention = make_encoder(3, 4, *target[1:], steps=1)(h0, offsets, 4)
        embedding.sum().backward()
        assert embedding.isnan().all() and attention.isnan().all()

    @pytest.mark.parametrize("case", ENCODERS)
    def test_encoder(self, target, case):
        sizes, classes, hidden, settings = ENCODERS[case]
        check_encoder(make_encoder(classes, hidden, *target[1:], **settings), sizes)

    @pytest.mark.parametrize("subnodes", [5, 32])
    def test_encoder_with_quadrature_subnodes(self, target, subnodes):
        check_encoder(make_encoder(40, 16, *target[1:], rank=16, subnodes=subnodes), (4, 3))

    @pytest.mark.parametrize("rank", [None, 4])
    def test_encoder_output_is_identical_without_gradients(self, target, rank):
        encoder = make_encoder(6, 8, *target[1:], rank=rank)
        arguments = torch.randn(4, 8).to(encoder.weight), make_offsets((3, 1), target.device), 3
        with torch.no_grad():
            actual = encoder(*arguments)
        torch.testing.assert_close(actual, encoder(*arguments), rtol=0, atol=0)

    def test_too_large_cell_state_is_recomputed(self, target, small_chunks, monkeypatch):
        encoder, shapes = make_encoder(60, 8, *target[1:], rank=3), []
        arguments = torch.randn(5, 8).to(encoder.weight), make_offsets((3, 2), target.device), 3
        expected, allocate = encoder(*arguments), torch.Tensor.new_empty

        def record_allocation(x, *shape, **keywords):
            result = allocate(x, *shape, **keywords)
            shapes.append(result.shape)
            return result

        monkeypatch.setattr(steps, "MAX_CELL_STATE_ELEMENTS", 0)
        monkeypatch.setattr(torch.Tensor, "new_empty", record_allocation)
        with torch.no_grad():
            torch.testing.assert_close(encoder(*arguments), expected)
        assert (2, 60, 8) in shapes and (5, 60, 8) not in shapes

    @pytest.mark.parametrize("keep", [True, False], ids=["saved", "recomputed"])
    def test_chunked_step_and_encoder(self, target, keep, small_chunks, monkeypatch):
        monkeypatch.setattr(steps, "MAX_SAVED_ELEMENTS", 2**30 * keep)
        check_step(make_step_arguments((3, 2), 5, 8, *target[1:]))
        for rank in (None, 3):
            check_encoder(make_encoder(5, 8, *target[1:], rank=rank), (5,))

    @pytest.mark.parametrize(
        "nodes, pairs, width, hidden, kernels", [(5, 9, 12, 7, 3), (4, 150, 11, 20, 2), (3, 4, 150, 5, 16)]
    )
    def test_relation_cnn(self, target, nodes, pairs, width, hidden, kernels):
        check_relation_cnn(nodes, pairs, width, hidden, kernels, *target[1:])

    def test_chunked_relation_cnn(self, target, small_chunks):
        check_relation_cnn(6, 20, 8, 5, 2, *target[1:])
