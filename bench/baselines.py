"""The baselines of the operator benchmarks: the equations in batched PyTorch, on padded images."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from aggnn import GraphEncoder
from aggnn.ops.backends.registry import load_available_backends
from aggnn.ops.naive import compute_edge_scores, compute_lstm_cell


def run_step(
    h: Tensor, c: Tensor, scores: Tensor, m: Tensor, weight: Tensor, bias: Tensor, ignored: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute Eq. 3-4 on h and c [B, n, C, H] and scores [B, n, n]. `ignored` masks the diagonal and the padding."""

    def compute_message(logits: Tensor, mix: Tensor) -> Tensor:
        attention = logits.masked_fill(ignored, -torch.inf).softmax(2)
        mixed = torch.bmm(mix.expand(h.shape[0] * h.shape[1], -1, -1), h.flatten(0, 1))
        return torch.bmm(attention, mixed.view(*h.shape[:2], -1)).view(h.shape)

    inputs = torch.cat([compute_message(scores, m.T), compute_message(scores.mT, m), h], 3)
    return compute_lstm_cell(functional.linear(inputs, weight, bias).chunk(4, 3), c)


def run_encoder(encoder: GraphEncoder, h0: Tensor, ignored: Tensor) -> Tensor:
    """Run T unfactored steps with the weights of `encoder`, then Eq. 11: h0 [B, n, H] -> [B, n, H]."""
    m, scorer = encoder.cooccurrence.to(h0.dtype), encoder.attention.get_parameters(h0.shape[1])
    h = h0[:, :, None].expand(-1, -1, len(m), -1)
    c = torch.zeros_like(h)
    for _ in range(encoder.steps):
        scores = compute_edge_scores(encoder.attention.kind, (m.sum(0)[:, None] * h).mean(2), scorer)
        h, c = run_step(h, c, scores, m, encoder.weight, encoder.bias, ignored)
    return h.mean(2)


_get_backends = cache(load_available_backends)  # keeps backend discovery out of the timing


@torch.library.custom_op("aggnn_bench::matmul", mutates_args=())
def _compute_matmul(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a), b.shape[1])
    _get_backends(a.device)[0].compute_matmul(a, b, out)
    return out


_compute_matmul.register_fake(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
_compute_matmul.register_autograd(
    lambda ctx, d: (_compute_matmul(d, ctx.saved_tensors[1].T), _compute_matmul(d.T, ctx.saved_tensors[0]).T),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def apply_backend_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `functional.linear` with the preferred backend's matmul."""
    return _compute_matmul(x.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1])
