"""The paper's equations in plain PyTorch.

The literal form, which processes one image at a time, is the reference for testing every backend. The factored form is
what the kernels compute, and is the baseline of the benchmarks.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional


def compute_off_diagonal_softmax(scores: Tensor) -> Tensor:
    """Return the row-wise softmax of `scores` [n, n] without the diagonal. n = 1 or a row of -inf gives zeros."""
    masked = scores.masked_fill(torch.eye(len(scores), dtype=torch.bool, device=scores.device), -torch.inf)
    ignore_mask = masked == -torch.inf
    return masked.masked_fill(ignore_mask.all(1, keepdim=True), 0).softmax(1).masked_fill(ignore_mask, 0)


def aggregate_messages(h: Tensor, attention: Tensor, mix: Tensor) -> Tensor:
    """Compute Eq. 4 for one direction of one image: h [n, C, H], attention [n, n], mix [C, C] -> [n, C, H]."""
    return (attention.to(h.dtype) @ (mix.to(h.dtype) @ h).flatten(1)).view_as(h)


def compute_lstm_cell(gates: Iterable[Tensor], c: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute Eq. 3: return the next h and c from the four pre-activation `gates` and `c`, which is None for zero."""
    i, f, g, o = gates
    c = i.sigmoid() * g.tanh() if c is None else f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def compute_image_step(
    h: Tensor, c: Tensor, scores: Tensor, m: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute Eq. 3-4 for one image: return the next `h` and `c` [n, C, H], with `scores` [n, n] and `m` [C, C]."""
    incoming = aggregate_messages(h, compute_off_diagonal_softmax(scores), m.T)
    outgoing = aggregate_messages(h, compute_off_diagonal_softmax(scores.T), m)
    return compute_lstm_cell(functional.linear(torch.cat([incoming, outgoing, h], 2), weight, bias).chunk(4, 2), c)


def compute_glstm_step(
    h: Tensor, c: Tensor, scores: Tensor, m: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute `torch.ops.aggnn.glstm_step`, whose docstring describes the arguments. `m` is its `cooccurrence`."""
    states = [
        compute_image_step(h[start:end], c[start:end], scores[start:end, : end - start], m, weight, bias)
        for start, end in pairwise(offsets.tolist())
    ]
    return torch.cat([h for h, _ in states]), torch.cat([c for _, c in states])


def compute_edge_scores(kind: str, query: Tensor, scorer: list[Tensor]) -> Tensor:
    """Compute Eq. 5: return the logits [..., n, n] for `query` [..., n, H], the attention `kind` and its parameters."""
    n = query.shape[-2]
    if kind == "uniform":
        return query.new_zeros(*query.shape[:-1], n)
    weight, bias, output = scorer
    hidden = functional.linear(query, weight, bias)
    if kind == "slot":
        return hidden.tanh() @ output[:n].T
    subjects, objects = hidden.chunk(2, -1)
    return (subjects.unsqueeze(-2) + objects.unsqueeze(-3)).tanh() @ output


def encode_nodes(
    h0: Tensor,
    offsets: Tensor,
    max_nodes: int,
    m: Tensor,
    weight: Tensor,
    bias: Tensor,
    scorer: list[Tensor],
    kind: str,
    steps: int,
    basis: Tensor | None,
    quadrature: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `GraphEncoder.forward`: return the embedding [N, H] and the attention [N, max_nodes] for `h0` [N, H].

    With `basis` [C, r], each step's h is projected onto it. With `quadrature`, which holds K subnode indices and
    weights
    [C, K], the h of all subnodes is interpolated from theirs.
    """
    embeddings, attentions = [], []
    for start, end in pairwise(offsets.tolist()):
        h = h0[start:end, None].expand(-1, len(m), -1)
        c, state = torch.zeros_like(h), h
        for _ in range(steps):
            scores = compute_edge_scores(kind, (m.sum(0)[:, None] * h).mean(1), scorer)
            h, c = compute_image_step(state, c, scores, m, weight, bias)
            if quadrature is not None:
                h = quadrature[1].to(h) @ h[:, quadrature[0]]
            state = h if basis is None else basis @ (basis.T @ h / len(m))
        embeddings.append(h.mean(1))
        attentions.append(functional.pad(compute_off_diagonal_softmax(scores), (0, max_nodes - (end - start))))
    return torch.cat(embeddings), torch.cat(attentions).detach()


def encode_nodes_factored(
    h0: Tensor,
    ignore_mask: Tensor,
    read: Tensor,
    write: Tensor,
    pools: Tensor,
    weight: Tensor,
    bias: Tensor,
    scorer: list[Tensor],
    kind: str,
    steps: int,
    linear: Callable[[Tensor, Tensor], Tensor] = functional.linear,
) -> Tensor:
    """Compute the embedding [B, n, H] of `encode_nodes` at rank r, for a padded batch `h0` [B, n, H].

    `ignore_mask` [B, n, n] is true for non-edges. h is stored as r coordinates, so the gate GEMM has r rows for each
    node.
    `read` [C, 3r] expands its output to the gates of C subnodes, and `write` [C, r] projects their h to coordinates.
    Both
    come from `derive_tables`, as does `pools`.
    """
    x, c, query = h0[:, :, None], None, pools[2, 0] * h0
    for step in range(steps):
        scores = compute_edge_scores(kind, query, scorer)
        messages = [s.masked_fill(ignore_mask, -torch.inf).softmax(2) @ x.flatten(2) for s in (scores, scores.mT)]
        parts = [linear(part.view_as(x), w) for part, w in zip([*messages, x], weight.chunk(3, 1), strict=True)]
        parts[2] = parts[2] + bias * (torch.arange(x.shape[2], device=x.device) == 0)[:, None]  # read[:, 2] is ones
        factors = torch.stack(parts, 3).view(-1, 3 * x.shape[2], len(bias))
        read_basis = read[:, : factors.shape[1]].expand(factors.shape[0], -1, -1)
        h, c = compute_lstm_cell([torch.bmm(read_basis, gate) for gate in factors.chunk(4, 2)], c)
        query = (pools[int(step == steps - 1), :, None] * h).mean(1).view_as(h0)
        if step < steps - 1:
            x = torch.bmm((write.T / len(write)).expand(h.shape[0], -1, -1), h).unflatten(0, h0.shape[:2])
    return query


def compute_relation_cnn(
    nodes: Tensor, pairs: Tensor, taps: Tensor, shift: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """Compute `RelationCNN.forward` for `nodes` [N, width] and `pairs` [P, 2]: Eq. 12, with a convolution per pair."""
    maps = functional.conv2d(nodes[pairs][:, None], taps, shift).relu()
    return functional.linear(functional.max_pool2d(maps, (1, 2), ceil_mode=True).flatten(1), weight, bias)
