"""Standard PyTorch features: flexible argument types, the meta device, FLOP counts and torch.func."""

import numpy as np
import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap
from torch.utils.flop_counter import FlopCounterMode

import aggnn
from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops import naive
from tests.ops.cases import (
    make_cooccurrence,
    make_encoder,
    make_module_function,
    make_offsets,
    make_step_arguments,
    make_step_function,
)

glstm_step = torch.ops.aggnn.glstm_step


@pytest.mark.parametrize("convert", [torch.Tensor.long, torch.Tensor.tolist, torch.Tensor.numpy])
def test_encoder_accepts_any_integer_type_for_offsets_and_max_nodes(convert):
    encoder, h0, offsets = make_encoder(4, 8, rank=3), torch.randn(5, 8), make_offsets((2, 3))
    for max_nodes in 3, np.int64(3), torch.tensor(3):
        torch.testing.assert_close(encoder(h0, convert(offsets), max_nodes), encoder(h0, offsets, 3))


def test_step_accepts_int64_offsets_and_no_bias():
    arguments = make_step_arguments((2, 3), 4, 8)
    expected = glstm_step(**arguments | {"bias": torch.zeros(32)})
    torch.testing.assert_close(glstm_step(**arguments | {"bias": None, "offsets": torch.tensor([0, 2, 5])}), expected)
    with pytest.raises(aggnn.InputError, match="offsets"):
        glstm_step(**arguments | {"offsets": torch.tensor([0, 2 + 2**32, 5])})


@pytest.mark.parametrize(
    "name, call",
    [
        ("h0", lambda: make_encoder(4, 8)([[0.0] * 8], [0, 1], 1)),
        ("offsets", lambda: make_encoder(4, 8)(torch.ones(1, 8), None, 1)),
        ("offsets", lambda: make_encoder(4, 8)(torch.ones(1, 8), [0, [1]], 1)),
        ("max_nodes", lambda: make_encoder(4, 8)(torch.ones(1, 8), [0, 1], 1.5)),
        ("m", lambda: aggnn.GraphEncoder("m.npy")),
        ("hidden", lambda: aggnn.GraphEncoder(torch.eye(3), "8")),
        ("steps", lambda: aggnn.GraphEncoder(torch.eye(3), 8, None)),
        ("attention", lambda: aggnn.GraphEncoder(torch.eye(3), 8, attention=["slot"])),
        ("basis", lambda: aggnn.GraphEncoder(torch.eye(3), 8, basis="svd")),
        ("classes", lambda: aggnn.cooccurrence([[1]], "3")),
        ("labels_per_image", lambda: aggnn.cooccurrence(3, 3)),
        ("labels_per_image", lambda: aggnn.cooccurrence([[1, [2]]], 3)),
    ],
)
def test_error_names_argument_of_wrong_type(name, call):
    with pytest.raises(aggnn.InputError, match=rf"^{name}\b"):
        call()


@pytest.mark.parametrize("assign", [False, True])
def test_encoder_on_meta_device_loads_state_dict(assign):
    settings, m = {"hidden": 8, "rank": 4, "subnodes": 5}, make_cooccurrence(12)
    source, h0 = aggnn.GraphEncoder(m, **settings), torch.randn(3, 8)
    with torch.device("meta"):
        target = aggnn.GraphEncoder(m, **settings)
    assert target(h0.to("meta"), [0, 3], 3)[0].shape == (3, 8)
    (target if assign else target.to_empty(device="cpu")).load_state_dict(source.state_dict(), assign=assign)
    torch.testing.assert_close(target(h0, [0, 3], 3), source(h0, [0, 3], 3))


def count_flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


def test_flop_count_matches_naive_implementation():
    arguments = make_step_arguments((5,), 4, 8, extra_columns=0).values()
    assert count_flops(glstm_step, *arguments) == count_flops(naive.compute_glstm_step, *arguments) > 0

    encoder, h0 = make_encoder(20, 8, attention="uniform", rank=3), torch.randn(5, 8)
    (_, read, write), pools = encoder.tables
    tables, ignore_mask = (read[:20, :9], write[:20, :3], pools), torch.eye(5, dtype=torch.bool)
    expected = count_flops(
        naive.encode_nodes_factored, h0[None], ignore_mask, *tables, *encoder.parameters(), [], "uniform", 3
    )
    assert count_flops(encoder, h0, [0, 5], 5) == expected
    assert count_flops(lambda: encoder(h0, [0, 5], 5)[0].sum().backward()) == 3 * expected


def make_function(subject):
    """Return a scalar-valued function of the operator `subject`, and its inputs. The first has a row for each node."""
    if subject == "step":
        function, inputs = make_step_function(glstm_step, make_step_arguments((2, 3), 4, 8))
    elif subject == "head":
        module = RelationCNN(8, 4, 2)
        function, inputs = make_module_function(module, torch.tensor([[0, 1], [2, 0]]))[1], list(module.parameters())
    else:
        module = make_encoder(4, 8, rank=3)
        function, inputs = make_module_function(module, make_offsets((2, 3)), 3)[1], list(module.parameters())
    inputs = inputs if subject == "step" else [torch.randn(5, 8), *inputs]
    return lambda *x: function(*x)[0].square().sum(), [x.detach() for x in inputs]


def compute_gradients(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves)


@pytest.mark.parametrize("subject", ["step", "encoder", "head"])
def test_grad_jacrev_and_vmap_compose(subject):
    function, (x, *others) = make_function(subject)
    indices, samples = tuple(range(1 + len(others))), torch.stack([x, -x, x / 2])
    in_dims = 0, *[None] * len(others)
    expected = [compute_gradients(function, [sample, *others]) for sample in samples]
    per_sample = tuple(map(torch.stack, zip(*expected, strict=True)))
    torch.testing.assert_close(grad(function, indices)(x, *others), expected[0])
    torch.testing.assert_close(jacrev(function, indices)(x, *others), expected[0])
    _, run_vjp = vjp(function, x, *others)
    with torch.no_grad():
        torch.testing.assert_close(run_vjp(torch.ones(())), expected[0])
    torch.testing.assert_close(vmap(grad(function, indices), in_dims)(samples, *others), per_sample)

    def sum_samples(samples):
        return vmap(function, in_dims)(samples, *others).sum()

    torch.testing.assert_close(grad(sum_samples)(samples), per_sample[0])
    torch.testing.assert_close(compute_gradients(sum_samples, [samples])[0], per_sample[0])
    with pytest.raises(NotImplementedError, match="first derivatives"):
        grad(lambda x: grad(function)(x, *others).sum())(x)


def test_grad_compiles():
    function, inputs = make_function("step")
    compiled = torch.compile(grad(function), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), compute_gradients(function, inputs)[0])
