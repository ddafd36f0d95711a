"""`torch.ops.aggnn.glstm_step`: one step of Eq. 3-5 on a packed batch. docs/operator.md gives the contract.

The public operator applies autocast and validates its arguments, then calls the private operator `_step`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from aggnn.errors import InputError
from aggnn.ops import registration
from aggnn.ops.backends.base import Backend, CellState, get_accumulator_dtype
from aggnn.ops.backends.ragged import check_offsets
from aggnn.ops.registration import LIBRARY, META_BACKEND, OperatorCaller, run_on_backend, run_on_device
from aggnn.ops.steps import FullStep, StepGradients, StepInputs, build_padded_mixes, should_save_activations
from aggnn.ops.validation import FLOAT_DTYPES, apply_autocast, check_is_tensor, check_tensor, prepare_offsets

_WIDTH_NAME = "scores.shape[1]"


def glstm_step(
    h: Tensor, c: Tensor, scores: Tensor, cooccurrence: Tensor, weight: Tensor, bias: Tensor | None, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute one step of the attentive graph LSTM (Eq. 3-5). Call it as `torch.ops.aggnn.glstm_step`.

    The batch is packed: it has N nodes in B images, and each node has C subnodes of H hidden units. `h`, `c`, `weight`
    and `bias` share one dtype (float32, float16, bfloat16 or float64), and follow autocast. All arguments are on one
    device, and may have any strides. Gradients are computed for `h`, `c`, `scores`, `weight` and `bias`.

    Args:
        h: The hidden states, [N, C, H].
        c: The cell states, [N, C, H].
        scores: The attention logits that each node assigns to the nodes of its image, [N, S], in the dtype of `h` or
            in float32. S is at least the node count of the largest image. A node's own entry and the entries past its
            image's node count are ignored, even if NaN. A row or column that is all `-inf` gives a zero message.
        cooccurrence: The class co-occurrence matrix M, [C, C], in the dtype of `h` or in float32. It must not require
            a gradient.
        weight: The gate weights, [4H, 3H]. The rows are the input, forget, cell and output gates, as in
            `nn.LSTMCell`. The columns multiply the incoming message, the outgoing message and `h`.
        bias: The gate bias, [4H], or None for zero.
        offsets: The image boundaries, int32 or int64 [B + 1]. Image b has the nodes `offsets[b]:offsets[b + 1]`, and
            may be empty.

    Returns:
        The next hidden states and the next cell states, both [N, C, H], in the dtype of `h` after autocast.

    Raises:
        InputError: An argument has the wrong type, shape, dtype or device, or `cooccurrence` requires a gradient. On
            a CPU, also if `offsets` does not ascend from 0 to N, or an image has more than S nodes. A GPU does not
            copy `offsets` to the host, and returns NaN instead.
        NotImplementedError: A second derivative or a forward-mode derivative is requested.
    """
    check_is_tensor(h=h, c=c, scores=scores, cooccurrence=cooccurrence, weight=weight, offsets=offsets)
    bias = weight.new_zeros(weight.shape[:1]) if bias is None else bias
    h, c, weight, bias = apply_autocast(h, c, weight, bias)
    check_tensor("h", h, ("N", "C", "H"), FLOAT_DTYPES, h.device)
    node_count, class_count, hidden = h.shape
    if class_count < 1 or hidden < 1:
        raise InputError(f"h must have at least one subnode and one hidden unit, got shape {list(h.shape)}")
    state_dtypes, score_dtypes = (h.dtype,), (h.dtype, torch.float32)
    scores, cooccurrence = (x if x.dtype in score_dtypes else apply_autocast(x)[0] for x in (scores, cooccurrence))
    check_tensor("c", c, (node_count, class_count, hidden), state_dtypes, h.device)
    check_tensor("scores", scores, (node_count, "S"), score_dtypes, h.device)
    check_tensor("cooccurrence", cooccurrence, (class_count, class_count), score_dtypes, h.device)
    check_tensor("weight", weight, (4 * hidden, 3 * hidden), state_dtypes, h.device)
    check_tensor("bias", bias, (4 * hidden,), state_dtypes, h.device)
    offsets = prepare_offsets(offsets, h, scores.shape[1], _WIDTH_NAME)
    if torch.is_grad_enabled() and cooccurrence.requires_grad:
        raise InputError("cooccurrence must have requires_grad=False, since it is a constant: detach it")
    is_training = registration.requires_gradient((h, c, scores, weight, bias))
    keep = is_training and should_save_activations(FullStep.SAVED_ELEMENT_RATIO * h.numel())
    h_next, c_next, *_ = _call_forward(h, c, scores, cooccurrence, weight, bias, offsets, keep)
    return h_next, c_next


def _run_forward(backend: Backend, *values: Any) -> list[Tensor]:
    """Return the next h and c, the attention and the padded mixes, and with `keep` also the messages and the gates."""
    h, c, scores, cooccurrence, weight, bias, offsets, keep = values
    attention = h.new_empty(2, *scores.shape, dtype=get_accumulator_dtype(h.dtype))
    backend.compute_softmax(scores, offsets, attention)
    step = FullStep(backend, weight, bias, offsets, build_padded_mixes(backend, cooccurrence, h.dtype))
    h_next, c_next = torch.empty_like(h), torch.empty_like(c)
    activations = step.allocate_activations(h, *h.shape) if keep else []
    step.forward(StepInputs(attention, h, c, None, activations), CellState(h_next, c_next))
    return [h_next, c_next, attention, step.mixes, *activations]


def _run_backward(backend: Backend, *values: Any) -> list[Tensor]:
    """Return the gradients of h, c, scores, weight and bias."""
    h, c, scores, _, weight, bias, offsets, _, (attention, mixes, *activations), d_outputs = values
    step = FullStep(backend, weight, bias, offsets, mixes)
    d_h, d_c, d_scores = torch.empty_like(h), torch.empty_like(c), torch.empty_like(scores)
    d_logits = backend.allocate_logit_gradient(attention, h, offsets)
    d_weight = step.zero_weight_gradient(h, torch.empty_like(weight))
    d_bias = attention.new_empty(h.shape[0], bias.shape[0])
    gradients = StepGradients(d_h, d_c, d_logits, d_weight, d_bias)
    step.backward(StepInputs(attention, h, c, None, activations), CellState(*d_outputs), gradients)
    backend.compute_softmax_backward(d_logits, offsets, d_scores)
    return [d_h, d_c, d_scores, d_weight.to(h.dtype), d_bias.sum(0).to(h.dtype)]


def _count_flops(h: Tensor, c: Tensor, scores: Tensor, *_: Any) -> int:
    return FullStep.count_flops(h.shape[0], h.shape[1], h.shape[2], scores.shape[1])


def _run_kernel(*values: Any) -> list[Tensor]:
    h, _, scores, *_, offsets, _ = values
    check_offsets(offsets, h.shape[0], scores.shape[1], _WIDTH_NAME)
    return run_on_device(_run_forward, *values)


def _compute_gradients(ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    d_h, d_c, d_scores, d_weight, d_bias = _call_backward(*registration.load_context(ctx), d_outputs[:2])
    return d_h, d_c, d_scores, None, d_weight, d_bias, None, None


_PARAMETERS = "Tensor h, Tensor c, Tensor scores, Tensor cooccurrence, Tensor weight, Tensor bias, Tensor offsets"
LIBRARY.define(f"glstm_step({_PARAMETERS}) -> (Tensor, Tensor)", tags=[torch.Tag.pt2_compliant_tag])
LIBRARY.impl("glstm_step", glstm_step, "CompositeImplicitAutograd")
LIBRARY.impl("glstm_step", glstm_step, registration.TRANSFORM_KEY)

_setup_context = partial(registration.save_context, differentiable_count=2)
LIBRARY.define(f"_step({_PARAMETERS}, bool keep) -> Tensor[]")
LIBRARY.impl("_step", _run_kernel, "CompositeExplicitAutograd")
registration.register_fake("aggnn::_step", partial(run_on_backend, _run_forward, META_BACKEND))
torch.library.register_autograd("aggnn::_step", _compute_gradients, setup_context=_setup_context)
_call_forward = OperatorCaller("_step", _run_kernel, _count_flops, _compute_gradients, _setup_context)

_backward_kernel = partial(run_on_device, _run_backward)
LIBRARY.define(f"_step_backward({_PARAMETERS}, bool keep, Tensor[] saved, Tensor?[] d_outputs) -> Tensor[]")
LIBRARY.impl("_step_backward", _backward_kernel, "CompositeExplicitAutograd")
registration.register_fake("aggnn::_step_backward", partial(run_on_backend, _run_backward, META_BACKEND))
torch.library.register_autograd("aggnn::_step_backward", registration.reject_second_derivative)
_call_backward = OperatorCaller("_step_backward", _backward_kernel, lambda *values: 2 * _count_flops(*values))
