"""Tests that need a GPU, for each available fused backend."""

import pytest
import torch

from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops.backends.dispatch import force_backend
from aggnn.ops.backends.reference import REFERENCE
from aggnn.ops.backends.registry import load_available_backends
from bench.measure import capture_call
from tests.ops.cases import DEVICE, assert_within, make_encoder, make_offsets, make_step_arguments

pytestmark = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@pytest.fixture(
    params=[x for x in load_available_backends(DEVICE) if x is not REFERENCE], ids=lambda x: x.name, autouse=True
)
def backend(request):
    with force_backend(request.param):
        yield request.param


def make_forward_backward(function, leaves):
    def run_forward_backward():
        outputs = function()
        return [outputs[0].detach(), *torch.autograd.grad(outputs[0].square().sum(), leaves)]

    return run_forward_backward


def assert_replays(call, inputs, new_values):
    """Assert that a replay of `call` equals an eager call bitwise, after `inputs` are set to `new_values`."""
    replay = capture_call(call, DEVICE)
    with torch.no_grad():
        for x, values in zip(inputs, new_values, strict=True):
            x.copy_(values)
    torch.testing.assert_close(replay(), call(), rtol=0, atol=0)


def test_step_replays_in_cuda_graph():
    arguments = make_step_arguments((5, 3), 19, 32, DEVICE, torch.float16)
    h, offsets = arguments["h"].requires_grad_(), arguments["offsets"]
    call = make_forward_backward(lambda: torch.ops.aggnn.glstm_step(**arguments), [h])
    assert_replays(call, [h, offsets], [torch.rand_like(h), make_offsets((2, 6))])


@pytest.mark.parametrize("kind", ["pairwise", "slot", "uniform"])
@pytest.mark.parametrize("rank", [None, 16])
def test_encoder_replays_in_cuda_graph(kind, rank):
    encoder = make_encoder(19, 32, DEVICE, torch.float16, attention=kind, rank=rank)
    h0, offsets = torch.randn(8, 32).to(encoder.weight).requires_grad_(), make_offsets((5, 3), DEVICE)
    call = make_forward_backward(lambda: encoder(h0, offsets, 6), [h0, *encoder.parameters()])
    assert_replays(call, [h0, offsets], [torch.randn_like(h0), make_offsets((2, 6))])


def test_relation_cnn_replays_in_cuda_graph():
    cnn, pairs = RelationCNN(32, 20).to(DEVICE, torch.float16), torch.randint(6, (40, 2), device=DEVICE)
    nodes = torch.randn(6, 32).to(cnn.fc.weight).requires_grad_()
    call = make_forward_backward(lambda: [cnn(nodes, pairs)], [nodes, *cnn.parameters()])
    assert_replays(call, [nodes, pairs], [torch.randn_like(nodes), torch.randint_like(pairs, 6)])


def require_gpu_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of GPU memory")


def test_step_messages_exceed_two_to_the_31_elements():
    """All images are identical, so the last one, whose indices exceed 2^31, must match a batch of one image."""
    require_gpu_memory(26)
    n, image_count = 32, 440
    single = make_step_arguments((n,), 151, 512, DEVICE, torch.float16)
    repeated = single | {name: torch.cat([single[name]] * image_count) for name in ("h", "c", "scores")}
    repeated["offsets"] = make_offsets([n] * image_count, DEVICE)
    assert 2 * (repeated["h"].numel() - single["h"].numel()) > 2**31

    def compute_last_image(arguments):
        leaves = [arguments[name].requires_grad_() for name in ("h", "c", "scores")]
        outputs = torch.ops.aggnn.glstm_step(**arguments)
        gradients = torch.autograd.grad(outputs, leaves, [x.detach() for x in leaves[:2]])
        return [x[-n:].detach().clone() for x in (*outputs, *gradients)]

    assert_within(5e-3, compute_last_image(repeated), compute_last_image(single))


def test_encoder_cell_states_exceed_two_to_the_31_elements(backend):
    """The nodes fit in one chunk of the first step, so that its kernel computes indices above 2^31."""
    require_gpu_memory(26)
    n, image_count, classes = 32, 440, 302
    encoder = make_encoder(classes, 512, DEVICE, torch.float16, rank=16, steps=2)
    image = torch.randn(n, 512).to(encoder.weight)
    assert (
        len(backend.split_rows(n * image_count, 12 * 512, DEVICE)) == 1
        and n * (image_count - 1) * classes * 512 > 2**31
    )

    def compute_last_image(count):
        h0 = image.repeat(count, 1).requires_grad_()
        embedding, _ = encoder(h0, make_offsets([n] * count, DEVICE), n)
        return embedding[-n:], torch.autograd.grad(embedding, h0, h0.detach())[0][-n:]

    assert_within(1e-2, compute_last_image(image_count), compute_last_image(1))
