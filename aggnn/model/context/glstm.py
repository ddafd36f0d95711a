"""The paper's context, which adapts `GraphEncoder` to the `Context` interface."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from aggnn.config import GraphSettings, GraphStage, Rank
from aggnn.model.context.base import Context
from aggnn.model.context.encoder import GraphEncoder
from aggnn.model.regions import Regions
from aggnn.ops.naive import encode_nodes_factored

_MAX_COMPARED_SUBNODES = 32_000  # above this, the comparison with full rank omits a crowded image's smallest boxes


class GLSTM(Context):
    """The graph LSTM over subnodes, Eq. 3-5 and 11."""

    def __init__(self, settings: GraphSettings, cooccurrence: Tensor, basis: Tensor | None = None) -> None:
        super().__init__(settings, cooccurrence)
        self.encoder = GraphEncoder(cooccurrence, settings.hidden, settings.steps, settings.attention, basis=basis)
        self.set_rank(settings.rank)

    def forward(self, h0: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        if (
            torch.compiler.is_exporting()
        ):  # a masked batch of one, in plain PyTorch. An isolated node's messages are NaN
            nodes = torch.arange(h0.shape[0])
            mask = (nodes[:, None] == nodes) | (regions.image_indices[:, None] != regions.image_indices)
            embedding = run_factored_encoder(self.encoder, h0[None], mask, lambda x, w: linear(x.nan_to_num(), w))
            return embedding[0], mask
        return self.encoder(h0, regions.offsets, regions.max_nodes)

    def set_rank(self, rank: Rank) -> None:
        self.encoder.set_rank(None if rank == "full" else rank)

    def configure_training(self, stage: GraphStage) -> None:
        self.encoder.set_subnodes(None if stage.subnodes == "all" else stage.subnodes)

    @property
    def is_approximate(self) -> bool:
        return self.encoder.rank is not None

    @torch.no_grad()
    def measure_errors(self, h0: Tensor, regions: Regions) -> dict[str, float]:
        """Return the embedding's relative error against full rank, in evaluation and (with subnodes) in training."""
        count = min(len(h0), _MAX_COMPARED_SUBNODES // len(self.encoder.cooccurrence))
        inputs = h0[:count], regions.offsets.clamp(max=count), min(regions.max_nodes, count)
        encoder = copy.deepcopy(self.encoder)
        embeddings = {"rank error": encoder.eval()(*inputs)[0]}
        if encoder.subnodes:
            embeddings["error in training"] = encoder.train()(*inputs)[0]
        encoder.set_rank(None)
        exact = encoder(*inputs)[0]
        return {name: float((embedding - exact).norm() / exact.norm()) for name, embedding in embeddings.items()}


def run_factored_encoder(encoder: GraphEncoder, h0: Tensor, ignored: Tensor, linear: Callable = linear) -> Tensor:
    """Run `encode_nodes_factored` on `h0` [B, n, H] with the weights, rank and current subnodes of `encoder`.

    `ignored` masks the edges that carry no message, and `linear` computes the gates' matmul.
    """
    bases, pools = (table.to(h0.dtype) for table in encoder.tables)
    subnode_count, rank, attention = pools.shape[1], encoder.columns, encoder.attention
    tables = bases[1, :subnode_count, : 3 * rank], bases[2, :subnode_count, :rank], pools
    parameters = encoder.weight, encoder.bias, attention.get_parameters(1)
    return encode_nodes_factored(h0, ignored, *tables, *parameters, attention.kind, encoder.steps, linear)
