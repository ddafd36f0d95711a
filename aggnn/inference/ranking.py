"""Triplet scoring in chunks, and per-image top-k ranking, on the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from aggnn.structures.boxes import sort_descending

_CHUNK_PAIRS = {"cpu": 4096, "cuda": 32_768}  # on a CPU, a chunk fits in the caches
_CHUNK_TRIPLETS = 2**21
_MAX_STORED_TRIPLETS = 2**23  # above this, the top pairs' scores are computed a second time instead of stored


class Ranking(NamedTuple):
    """The triplets of B images by descending score. Equal scores keep the order of their pairs."""

    triplets: Tensor  # int64 [B, K, 3]: subject slot, predicate, object slot
    scores: Tensor  # [B, K]; negative in the unused rows, which come last


def rank_triplets(
    score_pairs: Callable[[Tensor], Tensor],
    predicate_count: int,
    nodes: Tensor,
    mask: Tensor,
    top_k: int | None,
    static: bool,
) -> Ranking:
    """Score each image's pairs in chunks of bounded memory, and rank their triplets.

    Args:
        score_pairs: maps pairs of nodes [m, 2] to their triplets' scores [m, predicate_count].
        predicate_count: the number of predicates, without the background.
        nodes: int64 [B, S], the node in each slot.
        mask: bool [B, S, S], the pairs to rank.
        top_k: keeps the union of the `top_k` triplets with the graph constraint and the `top_k` without it. None keeps
            every pair, with its best predicate.
        static: also scores the pairs outside `mask`, so that no shape depends on a value.

    Returns:
        The ranking. If a pair in `mask` has a NaN score, so does the ranking.
    """
    (batch_size, slot_count), device = nodes.shape, nodes.device
    chunk_size = min(_CHUNK_PAIRS[device.type], _CHUNK_TRIPLETS // predicate_count)
    pairs = torch.stack(torch.broadcast_tensors(nodes[:, :, None], nodes[:, None]), 3).view(-1, 2)
    mask, rows = mask.flatten(1), None
    if not static:
        # Row 0 is a placeholder for all pairs outside `mask`.
        pairs, rows = torch.cat([pairs[:1], pairs[mask.flatten()]]), mask.flatten().cumsum(0).view_as(mask) * mask
    tables = map(score_pairs, pairs.split(chunk_size))
    stored = None
    if top_k is not None and len(pairs) * predicate_count <= _MAX_STORED_TRIPLETS:
        stored = _concatenate_chunks(list(tables))
    maxima = [table.max(1) for table in (tables if stored is None else [stored])]
    columns = (_concatenate_chunks(list(column)) for column in zip(*maxima, strict=True))
    best_scores, best_predicates = (x.view_as(mask) if rows is None else x[rows] for x in columns)
    if top_k is None:
        return rank_pairs(best_scores, best_predicates, mask, slot_count)

    scores, indices = (x[:, :top_k] for x in sort_descending(best_scores.where(mask, -1)))
    if rows is None:
        top_rows = indices + slot_count**2 * torch.arange(batch_size, device=device)[:, None]
    else:
        top_rows = rows.gather(1, indices)
    if stored is None:
        stored = _concatenate_chunks([score_pairs(chunk) for chunk in pairs[top_rows.flatten()].split(chunk_size)])
        table = stored.view(batch_size, -1, predicate_count)
    else:
        table = stored[top_rows]
    scores, entries = _merge_rankings(table.masked_fill(scores[..., None] < 0, -1), top_k)
    indices = indices.gather(1, entries // predicate_count)
    return Ranking(_stack_triplets(indices, entries % predicate_count, slot_count), scores)


def rank_pairs(scores: Tensor, predicates: Tensor, mask: Tensor, slot_count: int) -> Ranking:
    """Rank the pairs in `mask` by the `scores` of their best `predicates` (0-based). All three are [B, S * S]."""
    scores, indices = sort_descending(scores.where(mask, -1))
    return Ranking(_stack_triplets(indices, predicates.gather(1, indices), slot_count), scores)


def _merge_rankings(table: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Rank the union of each row's maximum and the `top_k` entries of `table` [B, K, P]; return scores and indices."""
    _, row_count, predicate_count = table.shape
    flat = table.flatten(1)
    maxima = table.argmax(2) + torch.arange(0, row_count * predicate_count, predicate_count, device=table.device)
    entries = torch.cat([maxima, sort_descending(flat)[1][:, :top_k]], 1).sort().values
    is_duplicate = entries.diff(prepend=entries[:, :1] - 1) == 0
    scores, order = sort_descending(flat.gather(1, entries).masked_fill(is_duplicate, -1))
    return scores, entries.gather(1, order)


def _stack_triplets(pair_indices: Tensor, predicates: Tensor, slot_count: int) -> Tensor:
    """Convert flat `pair_indices` and 0-based `predicates`, both [B, K], to `Ranking.triplets`."""
    subjects = pair_indices // slot_count
    return torch.stack([subjects, predicates + 1, pair_indices - subjects * slot_count], 2)


def _concatenate_chunks(chunks: list[Tensor]) -> Tensor:
    return torch.cat(chunks) if len(chunks) > 1 else chunks[0]
