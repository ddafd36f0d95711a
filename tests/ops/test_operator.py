"""The PyTorch integration of `glstm_step`: errors, opcheck, torch.compile, autocast and export."""

import subprocess
import sys
from functools import partial
from itertools import product

import pytest
import torch
from torch.autograd import forward_ad

from aggnn.errors import InputError
from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops.self_test.accuracy import run_forward_backward
from tests.ops.cases import (
    DEVICE,
    HALF_DTYPES,
    STEP_LEAVES,
    make_encoder,
    make_offsets,
    make_step_arguments,
    make_step_function,
    run_step,
)
from tests.ops.contract import INVALID_OFFSETS

glstm_step = torch.ops.aggnn.glstm_step

INVALID_ARGUMENTS = [
    ("h", lambda x: x[0]),
    ("h", lambda x: x.long()),
    ("h", lambda x: x[:, :0]),
    ("c", lambda x: x[:, 1:]),
    ("c", lambda x: x.half()),
    ("scores", lambda x: x[1:]),
    ("scores", lambda x: x.half()),
    ("cooccurrence", lambda x: x[1:]),
    ("cooccurrence", lambda x: x.requires_grad_()),
    ("weight", lambda x: x.T),
    ("weight", lambda x: x.bfloat16()),
    ("bias", lambda x: x[None]),
    ("bias", lambda x: x.to("meta")),
    ("offsets", lambda x: x.float()),
    ("offsets", lambda x: None),
    ("scores", lambda x: None),
    ("offsets", lambda x: x[:1]),
    ("offsets", lambda x: x[None]),
]


@pytest.mark.parametrize("name, corrupt", INVALID_ARGUMENTS)
def test_error_names_invalid_argument(name, corrupt):
    arguments = make_step_arguments((2, 3), 4, 8, DEVICE)
    with pytest.raises(InputError, match=f"^{name} "):
        glstm_step(**arguments | {name: corrupt(arguments[name])})


@pytest.mark.parametrize("case", INVALID_OFFSETS)
def test_invalid_offsets_raise_on_cpu(case):
    offsets = torch.tensor(INVALID_OFFSETS[case], dtype=torch.int32)
    with pytest.raises(InputError, match=r"^offsets "):
        glstm_step(**make_step_arguments((3, 3), 3, 4) | {"offsets": offsets})


def test_single_node_matches_torch_lstm_cell():
    arguments = make_step_arguments((1,), 5, 8)
    h, c, _, _, weight, bias, _ = arguments.values()
    expected = torch.lstm_cell(h[0, :, :0], (h[0], c[0]), weight[:, :0], weight[:, 16:], bias, 0 * bias)
    torch.testing.assert_close([x[0] for x in glstm_step(**arguments)], list(expected))


def test_gradients_match_finite_differences():
    function, inputs = make_step_function(glstm_step, make_step_arguments((3, 1), 2, 2, dtype=torch.float64))
    assert torch.autograd.gradcheck(function, [x.requires_grad_() for x in inputs])


def test_second_derivative_is_rejected():
    arguments = make_step_arguments((3,), 2, 2)
    h = arguments["h"].requires_grad_()
    (gradient,) = torch.autograd.grad(glstm_step(**arguments)[0].sum(), h, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        gradient.sum().backward()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(requires_grad):
    arguments = make_step_arguments((2, 0, 3), 4, 8, DEVICE)
    for name in STEP_LEAVES:
        arguments[name].requires_grad_(requires_grad)
    assert set(torch.library.opcheck(glstm_step.default, tuple(arguments.values())).values()) == {"SUCCESS"}


def test_compiles_to_one_graph_with_dynamic_shapes():
    compiled = torch.compile(lambda *arguments: glstm_step(*arguments), fullgraph=True, dynamic=True)
    for sizes, stance in ((2, 3), "default"), ((6, 1, 4), "fail_on_recompile"):
        arguments = make_step_arguments(sizes, 7, 8, DEVICE)
        arguments["h"] = arguments["h"].mT.contiguous().mT
        with torch.compiler.set_stance(stance):
            results = run_forward_backward(*make_step_function(compiled, arguments))
        torch.testing.assert_close(results, list(run_step(arguments).values()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_autocast_selects_dtype(dtype):
    arguments = make_step_arguments((2, 3), 4, 8, DEVICE)
    expected = run_step(arguments | {name: arguments[name].to(dtype) for name in ("h", "c", "weight", "bias")})
    with torch.autocast(DEVICE.type, dtype):
        results = run_step(arguments)
    assert (results["h_next"].dtype, results["weight"].dtype) == (dtype, torch.float32)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_dtype=False)


def make_unary_function(subject):
    if subject == "step":
        arguments = make_step_arguments((3,), 4, 8)
        return lambda h: glstm_step(**arguments | {"h": h})[0], arguments["h"]
    if subject == "head":
        cnn = RelationCNN(8, 4, 2).requires_grad_(False)
        return lambda nodes: cnn(nodes, torch.tensor([[0, 1]])), torch.randn(3, 8)
    encoder = make_encoder(4, 8, rank=3).requires_grad_(subject == "encoder")
    return lambda h0: encoder(h0, make_offsets([3]), 3)[0], torch.randn(3, 8)


@pytest.mark.parametrize("subject", ["step", "encoder", "frozen encoder", "head"])
def test_forward_mode_derivative_is_rejected(subject):
    function, x = make_unary_function(subject)

    def call_with_dual_tensor():
        with forward_ad.dual_level():
            function(forward_ad.make_dual(x, x))

    for attempt in (
        partial(torch.func.jvp, function, (x,), (x,)),
        partial(torch.func.jacfwd(function), x),
        call_with_dual_tensor,
    ):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            attempt()
    # Forward mode works if no tangent passes through the operator.
    _, tangent = torch.func.jvp(lambda scale: scale * function(x), (torch.ones(()),), (torch.ones(()),))
    torch.testing.assert_close(tangent, function(x))


class EncoderAndStep(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.encoder = make_encoder(4, 8, rank=rank)

    def forward(self, h0, scores, offsets):
        encoder = self.encoder
        h = encoder(h0, offsets, scores.shape[1])[0][:, None].expand(-1, 4, -1)
        return glstm_step(h, h, scores, encoder.cooccurrence, encoder.weight, encoder.bias, offsets)[0]


@pytest.mark.parametrize("rank, strict", [(None, False), (3, False), (3, True)])
def test_exports_with_dynamic_shapes(rank, strict):
    def make_batch(*sizes):
        return torch.randn(sum(sizes), 8), torch.randn(sum(sizes), max(sizes)), make_offsets(sizes)

    module, (nodes, width, ends) = EncoderAndStep(rank), torch.export.dims("nodes", "width", "ends")
    shapes = {0: nodes}, {0: nodes, 1: width}, {0: ends}
    exported = torch.export.export(module, make_batch(3, 4), dynamic_shapes=shapes, strict=strict)
    for program, other in product([exported, exported.run_decompositions()], [make_batch(9, 1, 30, 2), make_batch(1)]):
        torch.testing.assert_close(program.module()(*other), module(*other))


def test_import_and_call_load_no_slow_modules():
    script = """
import sys, torch, aggnn
aggnn.GraphEncoder(torch.rand(5, 5), 8, rank=3)(torch.ones(2, 8), torch.tensor([0, 2]).int(), 2)[0].sum().backward()
print(*{"triton", "torch._dynamo", "timm", "h5py", "matplotlib", "typer"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
