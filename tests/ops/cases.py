"""Seeded inputs for the operators, and their comparison with the naive implementation."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch.func import functional_call

import aggnn
from aggnn.model.context.quadrature import find_quadrature
from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops import naive
from aggnn.ops.backends.base import Backend
from aggnn.ops.backends.dispatch import select_backend
from aggnn.ops.backends.ragged import group_as_padded_batch
from aggnn.ops.backends.reference import REFERENCE, ReferenceBackend
from aggnn.ops.backends.registry import list_backend_names
from aggnn.ops.self_test import accuracy

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
HALF_DTYPES = REFERENCE.get_supported_dtypes(DEVICE)[1:]


class Target(NamedTuple):
    """The backend, device and dtype that a contract test runs on."""

    backend: Backend
    device: torch.device
    dtype: torch.dtype


class PaddedReferenceBackend(ReferenceBackend):
    """The reference backend with the padded node mix that it uses on a GPU."""

    def group_nodes(self, attention, offsets):
        return [group_as_padded_batch(attention, offsets)]


def make_offsets(sizes, device="cpu"):
    return torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)


def make_cooccurrence(classes):
    """Return a skewed, asymmetric M, so that a transposed M or permuted subnodes fail the tests."""
    m = torch.rand(classes, classes) ** 4 * torch.rand(classes) ** 2
    return m * classes / m.sum()


def make_step_arguments(sizes, classes, hidden, device="cpu", dtype=torch.float32, *, extra_columns=1, logit_scale=2.0):
    """Return the arguments of `glstm_step` by name, in schema order, for images with `sizes` nodes."""
    torch.manual_seed(0)
    node_count = sum(sizes)
    floats = {
        "h": torch.randn(node_count, classes, hidden).tanh(),
        "c": torch.randn(node_count, classes, hidden),
        "scores": logit_scale * torch.randn(node_count, max(sizes, default=0) + extra_columns),
        "cooccurrence": make_cooccurrence(classes),
        "weight": 2 * torch.randn(4 * hidden, 3 * hidden) / (3 * hidden) ** 0.5,
        "bias": 0.3 * torch.randn(4 * hidden),
    }
    return {name: x.to(device, dtype) for name, x in floats.items()} | {"offsets": make_offsets(sizes, device)}


STEP_LEAVES = ("h", "c", "scores", "weight", "bias")
STEP_RESULTS = ("h_next", "c_next", *STEP_LEAVES)


def make_step_function(step, arguments):
    """Return `step` as a function of its differentiable arguments, and their values in `arguments`."""

    def call_step(h, c, scores, weight, bias):
        return step(h, c, scores, arguments["cooccurrence"], weight, bias, arguments["offsets"])

    return call_step, [arguments[name] for name in STEP_LEAVES]


def run_step(arguments):
    """Return the outputs and gradients of `glstm_step` on `arguments`, by name."""
    results = accuracy.run_forward_backward(*make_step_function(torch.ops.aggnn.glstm_step, arguments))
    return dict(zip(STEP_RESULTS, results, strict=True))


def assert_accurate(names, actual, baseline, inputs):
    """Assert the accuracy rule for the function `actual`. `names` labels its outputs and then the gradients."""
    errors = dict(zip(names, accuracy.measure_errors(actual, baseline, inputs), strict=True))
    failures = {name: error for name, error in errors.items() if not error.is_within_tolerance}
    assert not failures, failures


def assert_within(tolerance, results, expected):
    """Assert that each relative error is below `tolerance`. `max` is not used: it skips a NaN that is not first."""
    errors = [accuracy.compute_relative_error(x, y) for x, y in zip(results, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


def check_step(arguments):
    actual, inputs = make_step_function(torch.ops.aggnn.glstm_step, arguments)
    assert_accurate(STEP_RESULTS, actual, make_step_function(naive.compute_glstm_step, arguments)[0], inputs)


def make_encoder(classes, hidden, device="cpu", dtype=torch.float32, **settings):
    """Return a seeded encoder whose weights are large enough for the attention and every gate to affect the output."""
    torch.manual_seed(0)
    encoder = aggnn.GraphEncoder(make_cooccurrence(classes), hidden, **settings)
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter *= 3
    return encoder.to(device, dtype)


def make_module_function(module, *constants):
    """Return the parameter names of `module`, and `module` as a function of its first input and those parameters."""
    names = [name for name, _ in module.named_parameters()]

    def call_module(x, *parameters):
        out = functional_call(module, dict(zip(names, parameters, strict=True)), (x, *constants))
        return out if isinstance(out, tuple) else (out,)

    return names, call_module


def check_encoder(encoder, sizes):
    """Assert the accuracy rule for `encoder` on images with `sizes` nodes."""
    device, width = encoder.weight.device, max(sizes) + 1
    # The ratio of two errors varies less over many images, which are too slow only in an interpreter or an emulation.
    if select_backend(device).name in list_backend_names(device):
        sizes *= 8
    offsets = make_offsets(sizes, device)
    names, actual = make_module_function(encoder, offsets, width)

    quadrature = find_quadrature(encoder.cooccurrence, encoder.subnodes) if encoder.subnodes else None

    def run_baseline(h0, weight, bias, *scorer):
        scorer = [*scorer[1:], *scorer[:1]]  # the module lists its output weight first
        basis = None if encoder.rank is None else encoder.basis[:, : encoder.training_columns].to(h0.dtype)
        m, kind = encoder.cooccurrence.to(h0.dtype), encoder.attention.kind
        return naive.encode_nodes(h0, offsets, width, m, weight, bias, scorer, kind, encoder.steps, basis, quadrature)

    h0 = torch.randn(sum(sizes), encoder.hidden).to(encoder.weight)
    assert_accurate(["embedding", "attention", "h0", *names], actual, run_baseline, [h0, *encoder.parameters()])


def check_relation_cnn(node_count, pair_count, width, hidden, kernels, device, dtype):
    torch.manual_seed(0)
    cnn = RelationCNN(width, hidden, kernels)
    # Quantized values make the convolution exact in every dtype, and produce many ties. Otherwise a rounding that
    # changes an argmax dominates all other errors, in PyTorch too.
    with torch.no_grad():
        for parameter in cnn.conv.parameters():
            parameter.copy_(torch.randint(-4, 5, parameter.shape) / 4)
    x = (torch.randint(-8, 9, (node_count, width)) / 4).to(device, dtype)
    pairs = torch.randint(node_count, (pair_count, 2)).to(device)
    names, actual = make_module_function(cnn.to(device, dtype), pairs)

    def run_baseline(x, *parameters):
        with torch.backends.cudnn.flags(enabled=False):  # its convolutions use TF32
            return [naive.compute_relation_cnn(x, pairs, *parameters)]

    assert_accurate(["out", "nodes", *names], actual, run_baseline, [x, *cnn.parameters()])
