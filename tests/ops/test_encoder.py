"""`GraphEncoder`: its low-rank and subnode approximations, its state and its argument validation."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import aggnn
from aggnn.errors import InputError
from aggnn.model.context import encoder as encoder_module
from aggnn.model.context.basis import find_basis
from aggnn.ops import naive
from aggnn.ops.self_test.accuracy import compute_relative_error, run_forward_backward
from tests.ops.cases import (
    DEVICE,
    HALF_DTYPES,
    assert_within,
    make_cooccurrence,
    make_encoder,
    make_module_function,
    make_offsets,
)

KINDS = ["pairwise", "slot", "uniform"]


def run_encoder(encoder, sizes, wrap=lambda module: module):
    """Return the outputs and all gradients of `encoder` for a seeded h0, on images with `sizes` nodes."""
    h0 = torch.randn(sum(sizes), encoder.hidden, generator=torch.Generator().manual_seed(1)).to(encoder.weight)
    _, call = make_module_function(encoder, make_offsets(sizes, h0.device), max(sizes, default=0))
    return run_forward_backward(wrap(call), [h0, *encoder.parameters()])


@pytest.mark.parametrize("kind", KINDS)
def test_full_rank_matches_repeated_glstm_step(kind):
    encoder, n = make_encoder(9, 8, dtype=torch.float64, attention=kind, steps=4), 5
    h0, offsets, m = torch.randn(n, 8).double(), make_offsets([n]), encoder.cooccurrence
    h = h0[:, None].expand(-1, 9, -1)
    c = torch.zeros_like(h)
    for _ in range(4):
        scores = naive.compute_edge_scores(kind, (m.sum(0)[:, None] * h).mean(1), encoder.attention.get_parameters(n))
        h, c = torch.ops.aggnn.glstm_step(h, c, scores, m, encoder.weight, encoder.bias, offsets)
    embedding, attention = encoder(h0, offsets, n)
    torch.testing.assert_close(embedding, h.mean(1), rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(attention, naive.compute_off_diagonal_softmax(scores), rtol=1e-12, atol=1e-14)
    assert not attention.requires_grad


def make_scaled_encoder(m, scale):
    torch.manual_seed(0)
    encoder = aggnn.GraphEncoder(m, 96, basis=find_basis(m, 32))
    with torch.no_grad():
        encoder.weight.normal_(0, scale / (3 * 96) ** 0.5)
        encoder.bias.normal_(0, 0.1)
        encoder.attention.output.normal_(0, 0.5)
    return encoder


def measure_rank_errors(m, scale):
    """Return the relative errors of the embedding and the worst gradient against full rank, at ranks 8, 16 and 32."""
    encoder = make_scaled_encoder(m, scale)
    expected, errors = run_encoder(encoder, (12,)), []
    for rank in 8, 16, 32:
        encoder.set_rank(rank)
        embedding, _, *gradients = map(compute_relative_error, run_encoder(encoder, (12,)), expected)
        errors.append((embedding, max(gradients[:3])))
    return errors


@pytest.mark.parametrize("scale, limits", [(3, (3e-3, 6e-4, 6e-5)), (6, (2e-2, 5e-3, 9e-4))])
def test_low_rank_error_is_small_on_real_statistics(sample_directory, scale, limits):
    m = torch.from_numpy(np.load(sample_directory / "cooccurrence_vg151.npy")).float()
    for (embedding, gradient), limit in zip(measure_rank_errors(m * len(m) / m.sum(), scale), limits, strict=True):
        assert embedding < limit and gradient < 7 * limit


def measure_subnode_errors(m, scale, count):
    """Return the same errors as `measure_rank_errors`, at rank 16 with `count` subnodes."""
    encoder = make_scaled_encoder(m, scale)
    expected = run_encoder(encoder, (12,))
    encoder.set_rank(16)
    encoder.set_subnodes(count)
    embedding, _, *gradients = map(compute_relative_error, run_encoder(encoder, (12,)), expected)
    return embedding, max(gradients[:3])


@pytest.mark.parametrize("scale, bf16_rounding", [(3, 7e-3), (6, 1e-2)])
def test_error_of_32_subnodes_is_below_bf16_rounding(sample_directory, scale, bf16_rounding):
    m = torch.from_numpy(np.load(sample_directory / "cooccurrence_vg151.npy")).float()
    embedding, gradient = measure_subnode_errors(m * len(m) / m.sum(), scale, 32)
    assert embedding < bf16_rounding and gradient < 4 * bf16_rounding


def test_subnodes_are_sampled_only_in_low_rank_training():
    unsampled, sampled = make_encoder(12, 8, rank=4), make_encoder(12, 8, rank=4, subnodes=7)
    assert sampled.subnodes == 7
    assert set(sampled.state_dict()) == set(unsampled.state_dict())
    assert 1e-6 < compute_relative_error(run_encoder(sampled, (4,))[0], run_encoder(unsampled, (4,))[0]) < 0.05
    torch.testing.assert_close(run_encoder(sampled.eval(), (4,)), run_encoder(unsampled, (4,)), rtol=0, atol=0)
    for encoder in unsampled, sampled.train():
        encoder.set_rank(None)
    torch.testing.assert_close(run_encoder(sampled, (4,)), run_encoder(unsampled, (4,)), rtol=0, atol=0)
    assert sampled.subnodes is None and make_encoder(12, 8, rank=4, subnodes=12).subnodes is None


@pytest.mark.parametrize("rank, subnodes, columns", [(16, 32, 10), (16, 9, 8), (4, 32, 4), (16, None, 16)])
def test_subnode_count_caps_training_columns(rank, subnodes, columns):
    assert make_encoder(40, 8, rank=rank, subnodes=subnodes).training_columns == columns


def test_loading_cooccurrence_reselects_subnodes():
    source, target = make_encoder(12, 8, rank=4, subnodes=5), aggnn.GraphEncoder(torch.eye(12), 8, rank=4, subnodes=5)
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(run_encoder(target, (4,)), run_encoder(source, (4,)), rtol=0, atol=0)


def test_error_decreases_with_rank():
    random = np.random.default_rng(0)
    class_distributions = random.dirichlet(30 / np.arange(1, 101), 10)
    m = aggnn.cooccurrence([1 + random.choice(100, 8, p=class_distributions[image % 10]) for image in range(700)], 101)
    (error_8, _), (error_16, _), (error_32, _) = measure_rank_errors(m, 3)
    assert error_32 < error_16 / 3 < error_8 / 9 and error_16 < 1e-3


DEGENERATE = {"zero": torch.zeros(20, 20), "uniform": torch.full((20, 20), 0.05), "identity": torch.eye(20)}


@pytest.mark.parametrize("name", DEGENERATE)
def test_degenerate_cooccurrence_matches_full_rank(name):
    encoder = aggnn.GraphEncoder(DEGENERATE[name], 8)
    expected = run_encoder(encoder, (4,))
    encoder.set_rank(6)
    torch.testing.assert_close(encoder.basis.T @ encoder.basis / 20, torch.eye(6))
    torch.testing.assert_close(run_encoder(encoder, (4,)), expected)
    encoder.set_subnodes(8)
    torch.testing.assert_close(run_encoder(encoder, (4,)), expected)


@pytest.mark.parametrize("classes", [1, 2, 7])
def test_rank_above_class_count_is_exact(classes):
    encoder = make_encoder(classes, 8, dtype=torch.float64)
    expected = run_encoder(encoder, (4, 2))
    encoder.set_rank(16)
    assert encoder.rank == 16 and encoder.basis.shape == (classes, classes)
    torch.testing.assert_close(run_encoder(encoder, (4, 2)), expected)


def test_basis_is_deterministic_nested_and_preserves_rng_state():
    m = make_cooccurrence(30)
    state, basis = torch.get_rng_state(), find_basis(m, 12)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.autocast("cpu"):
        assert torch.equal(find_basis(m, 12), basis)
    torch.testing.assert_close(find_basis(m, 5), basis[:, :5])
    assert (basis[:, 0] == 1).all()
    torch.testing.assert_close(basis[:, :2] @ (basis[:, :2].T @ m.sum(0)) / 30, m.sum(0))


@pytest.mark.parametrize("stored, loaded", [(6, 6), (6, 3), (6, None), (None, 6), (3, 6)])
def test_state_dict_loads_at_any_rank(stored, loaded):
    source, target = make_encoder(12, 8, rank=stored), aggnn.GraphEncoder(torch.eye(12), 8, rank=loaded)
    assert {"cooccurrence", "basis"} < set(source.state_dict())
    target.load_state_dict(source.state_dict())
    source.set_rank(loaded)
    torch.testing.assert_close(run_encoder(target, (4,)), run_encoder(source, (4,)), rtol=0, atol=0)


def test_loading_cooccurrence_without_basis_recomputes_it():
    source, target = make_encoder(12, 8, rank=4), aggnn.GraphEncoder(torch.eye(12), 8, rank=np.int64(4))
    target.load_state_dict({name: x for name, x in source.state_dict().items() if name != "basis"}, strict=False)
    torch.testing.assert_close(run_encoder(target, (4,)), run_encoder(source, (4,)), rtol=0, atol=0)


def test_stored_basis_is_not_recomputed(monkeypatch):
    source = make_encoder(12, 8, rank=6)
    monkeypatch.setattr(encoder_module, "find_basis", None)
    target = aggnn.GraphEncoder(source.cooccurrence, 8, rank=6, basis=source.basis)
    target.load_state_dict(source.state_dict())
    for rank in None, 3, 6:
        target.set_rank(rank)
    torch.testing.assert_close(run_encoder(target, (4,)), run_encoder(source, (4,)), rtol=0, atol=0)


def test_rank_set_in_inference_mode_supports_training():
    encoder = make_encoder(12, 8)
    with torch.inference_mode():
        encoder.set_rank(4)
    torch.testing.assert_close(run_encoder(encoder, (4,)), run_encoder(make_encoder(12, 8, rank=4), (4,)))
    encoder.load_state_dict(encoder.state_dict())


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), st.sampled_from([None, 2]), st.randoms())
def test_output_is_independent_of_node_order_and_batch(sizes, rank, random):
    encoder, n = make_encoder(4, 8, dtype=torch.float64, rank=rank), sizes[-1]
    h0, order = torch.randn(sum(sizes), 8).double(), random.sample(range(n), n)
    embedding, attention = (x[len(x) - n :] for x in encoder(h0, make_offsets(sizes), 9))
    unbatched = encoder(h0[len(h0) - n :][order], make_offsets([n]), n)
    torch.testing.assert_close(unbatched, (embedding[order], attention[order][:, order]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [None, 3])
def test_empty_batch_has_zero_gradients(kind, rank):
    embedding, attention, _, *gradients = run_encoder(make_encoder(5, 8, DEVICE, attention=kind, rank=rank), ())
    assert embedding.shape == (0, 8) and attention.shape == (0, 0)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize("rank", [None, 3])
def test_autocast_matches_fp32(rank, dtype):
    encoder = make_encoder(5, 16, DEVICE, rank=rank)
    with torch.autocast(DEVICE.type, dtype):
        results = run_encoder(encoder, (4, 0, 6))
    assert [x.dtype for x in results] == [dtype] + [torch.float32] * (len(results) - 1)
    assert_within(16 * torch.finfo(dtype).eps, results, run_encoder(encoder, (4, 0, 6)))


@pytest.mark.parametrize("kind, rank", [("pairwise", None), ("slot", 3), ("uniform", 3)])
def test_encoder_compiles_without_graph_breaks(kind, rank):
    encoder = make_encoder(5, 8, DEVICE, attention=kind, rank=rank)
    results = run_encoder(
        encoder, (4, 2), lambda call: torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    )
    torch.testing.assert_close(results, run_encoder(encoder, (4, 2)), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"rank": 1}, "rank must"),
        ({"rank": 2.5}, "rank must"),
        ({"subnodes": 0}, "subnodes must"),
        ({"attention": "dot"}, "attention must"),
        ({"steps": 0}, "steps must"),
        ({"m": torch.ones(3, 4)}, "square"),
        ({"m": torch.full((3, 3), torch.nan)}, "finite"),
        ({"m": torch.ones(3, 3, requires_grad=True)}, "constant"),
        ({"basis": torch.ones(4, 2)}, "basis must"),
        ({"basis": torch.eye(3)}, "basis must"),
    ],
)
def test_constructor_rejects_invalid_arguments(settings, message):
    with pytest.raises(InputError, match=message):
        aggnn.GraphEncoder(**{"m": torch.eye(3), "hidden": 4} | settings)


@pytest.mark.parametrize(
    "h0, max_nodes, message",
    [
        (torch.ones(3, 5), 3, "h0 must have shape"),
        (torch.ones(3, 4).half(), 3, "h0 must be"),
        (torch.ones(3, 4), 2, "max_nodes is only 2"),
        (torch.ones(3, 4), 0, "max_nodes must"),
        (torch.ones(3, 4), 257, "slot attention takes 256"),
    ],
)
def test_forward_rejects_invalid_arguments(h0, max_nodes, message):
    with pytest.raises(InputError, match=message):
        make_encoder(3, 4, attention="slot")(h0, make_offsets([3]), max_nodes)
