"""`RelationCNN` against the naive convolution over pairs."""

import pytest
import torch

from aggnn.errors import InputError
from aggnn.model.relation_cnn import RelationCNN
from aggnn.ops import naive
from aggnn.ops.self_test.accuracy import run_forward_backward
from tests.ops.cases import DEVICE, HALF_DTYPES, assert_accurate, make_module_function


def make_case(node_count, pair_count, width, dtype=torch.float32):
    """Return a seeded `RelationCNN` as a function, random pairs, and the function's inputs."""
    torch.manual_seed(0)
    cnn = RelationCNN(width, 12, 4).to(DEVICE, dtype)
    pairs = torch.randint(max(1, node_count), (pair_count, 2), device=DEVICE)
    return (
        make_module_function(cnn, pairs)[1],
        pairs,
        [torch.randn(node_count, width).to(DEVICE, dtype), *cnn.parameters()],
    )


def test_default_sizes_match_the_paper():
    assert RelationCNN(1540).fc.weight.shape == (500, 12320)


@pytest.mark.parametrize("width", [2, 3, 8, 9])
def test_output_and_gradients_match_naive_convolution(width):
    run_module, pairs, inputs = make_case(5, 30, width, torch.float64)
    expected = run_forward_backward(lambda x, *parameters: [naive.compute_relation_cnn(x, pairs, *parameters)], inputs)
    torch.testing.assert_close(run_forward_backward(run_module, inputs), expected)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_error_is_bounded_by_naive_error(dtype):
    """The inputs are large enough that rounding changes a similar fraction of the argmaxes in both forms."""
    run_module, pairs, inputs = make_case(40, 600, 200, dtype)
    parameters = [x.detach() for x in inputs[1:3]]

    def run_naive(x, *rest):
        return [naive.compute_relation_cnn(x, pairs, *(p.to(x.dtype) for p in parameters), *rest)]

    names = ["out", "nodes", "weight", "bias"]
    assert_accurate(names, lambda x, *rest: run_module(x, *parameters, *rest), run_naive, [inputs[0], *inputs[3:]])


@pytest.mark.parametrize("node_count", [0, 3])
def test_empty_pairs_have_zero_gradients(node_count):
    run_module, _, inputs = make_case(node_count, 0, 8)
    out, *gradients = run_forward_backward(run_module, inputs)
    assert out.shape == (0, 12) and not any(gradient.any() for gradient in gradients)


def test_results_are_deterministic_and_match_compiled():
    run_module, _, inputs = make_case(4, 300, 8)
    compiled = torch.compile(run_module, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(
        run_forward_backward(run_module, inputs), run_forward_backward(run_module, inputs), rtol=0, atol=0
    )
    torch.testing.assert_close(run_forward_backward(compiled, inputs), run_forward_backward(run_module, inputs))


def test_autocast_matches_fp32():
    run_module, _, inputs = make_case(4, 9, 8)
    with torch.autocast(DEVICE.type, torch.float16):
        out, *gradients = run_forward_backward(run_module, inputs)
    assert out.dtype == torch.float16 and {gradient.dtype for gradient in gradients} == {torch.float32}
    torch.testing.assert_close(out.float(), run_module(*inputs)[0], rtol=0, atol=5e-3)


@pytest.mark.parametrize("pairs", [[[0, 3]], [[-1, 0]], [[0, 1, 2]], [[0.0, 1.0]]])
def test_invalid_pairs_are_rejected(pairs):
    with pytest.raises(InputError, match=r"^pairs must"):
        RelationCNN(8)(torch.ones(3, 8), torch.tensor(pairs))
