"""The baseline context: self-attention among the nodes of an image."""

import math

import torch
from torch import Tensor, nn

from aggnn.config import GraphSettings
from aggnn.model.context.base import Context
from aggnn.model.regions import Regions


class Transformer(Context):
    """A stack of `graph.steps` pre-norm transformer layers, without positional encoding."""

    def __init__(self, settings: GraphSettings, cooccurrence: Tensor, basis: Tensor | None = None) -> None:
        super().__init__(settings, cooccurrence)
        self.layers = nn.ModuleList(_Layer(settings.hidden) for _ in range(settings.steps))

    def forward(self, h0: Tensor, regions: Regions) -> tuple[Tensor, Tensor]:
        indices, valid = regions.get_padded_indices()
        x, mask = h0[indices], torch.where(valid, 0.0, -1e4)[:, None, None]
        for layer in self.layers:
            x = layer(x, mask)
        return super().forward(x[regions.image_indices, regions.slots], regions)


class _Layer(nn.Module):
    """A transformer layer. `nn.TransformerEncoderLayer` ignores autocast on a CPU, and gives NaN for an empty image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = math.gcd(width, 4)
        self.qkv, self.merge = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask.to(qkv.dtype))
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)
