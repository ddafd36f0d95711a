"""The image encoder and the heads of OWL-ViT and OWLv2, for inference on the weights that transformers stores.

The implementation in transformers takes two seconds to import and twice as long to run. Tests compare the two.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from aggnn.model.fusion import is_fusion_enabled
from aggnn.model.vision.frozen import FrozenLinear, compute_self_attention
from aggnn.model.vision.owl_files import OwlFiles

_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)  # CLIP's
_QUICK_GELU_SCALE = 1.702  # x * sigmoid(1.702 x) is a swish between two rescaled layers


class _LayerNorm(NamedTuple):
    """A layer normalization with constant parameters."""

    weight: Tensor
    bias: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.bias.shape, *self)

    def add_and_normalize(self, residual: Tensor, update: Tensor, dtype: torch.dtype) -> Tensor:
        """Add `update` to the fp32 `residual` in place, and return the layer norm of the sum in `dtype`."""
        if is_fusion_enabled(residual.device):
            from aggnn.kernels.layer_norm import launch_add_layer_norm

            return launch_add_layer_norm(residual, update, *self, dtype)
        return self(residual.add_(update)).to(dtype)


class _LayerFactory:
    """Builds frozen layers in `dtype`, for inputs of about `rows` rows, from the weights of `files` under `prefix`."""

    def __init__(self, files: OwlFiles, prefix: str, device: torch.device, dtype: torch.dtype, rows: int) -> None:
        self.tensors = {name: tensor.to(device) for name, tensor in files.load_tensors(prefix).items()}
        self.create_linear = partial(FrozenLinear, dtype=dtype, rows=rows)
        self.epsilon = files.vision_config.layer_norm_eps

    def get_parameters(self, *names: str) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the layers `names`, concatenated along the output dimension."""
        weights, biases = ([self.tensors[f"{name}.{key}".lstrip(".")] for name in names] for key in ("weight", "bias"))
        return (torch.cat(weights), torch.cat(biases)) if names[1:] else (weights[0], biases[0])

    def build_linear(self, *names: str, activation: str = "none") -> FrozenLinear:
        """Build one linear layer that computes all the layers `names`."""
        return self.create_linear(*self.get_parameters(*names), activation=activation)

    def build_norm(self, name: str = "") -> _LayerNorm:
        """Build the layer normalization `name`, which defaults to the prefix itself."""
        weight, bias = self.get_parameters(name)
        return _LayerNorm(weight.clone(), bias.clone(), self.epsilon)


class _Block(nn.Module):
    """A pre-norm transformer block whose last residual addition is fused into the next layer normalization."""

    def __init__(self, factory: _LayerFactory, head_count: int, activation: str) -> None:
        super().__init__()
        self.head_count = head_count
        self.norm1, self.norm2 = factory.build_norm("layer_norm1"), factory.build_norm("layer_norm2")
        self.qkv = factory.build_linear(*(f"self_attn.{name}_proj" for name in "qkv"))
        self.out_proj = factory.build_linear("self_attn.out_proj")
        scale, activation = (_QUICK_GELU_SCALE, "swish") if activation == "quick_gelu" else (1, activation)
        self.fc1 = factory.create_linear(*(scale * x for x in factory.get_parameters("mlp.fc1")), activation=activation)
        weight, bias = factory.get_parameters("mlp.fc2")
        self.fc2 = factory.create_linear(weight / scale, bias)

    def forward(self, residual: Tensor, update: Tensor | None) -> Tensor:
        """Add the previous block's `update` and the attention's output to `residual`, and return the MLP's update."""
        x = self.norm1(residual) if update is None else self.norm1.add_and_normalize(residual, update, self.qkv.dtype)
        update = self.out_proj(compute_self_attention(self.qkv(x), self.head_count))
        return self.fc2(self.fc1(self.norm2.add_and_normalize(residual, update, self.fc1.dtype)))


class OwlImageEncoder(nn.Module):
    """The vision transformer and the box head of `files`, on `device`. The transformer's GEMMs run in `dtype`."""

    def __init__(self, files: OwlFiles, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        config, prefix = files.vision_config, f"{files.model_type}.vision_model."
        embeddings = {name: x.to(device) for name, x in files.load_tensors(f"{prefix}embeddings.").items()}
        self.class_embedding, self.positions = embeddings["class_embedding"], embeddings["position_embedding.weight"]
        kernel = embeddings["patch_embedding.weight"]
        self.grid_size = grid_size = config.image_size // kernel.shape[-1]
        factory = partial(_LayerFactory, files, device=device, dtype=dtype, rows=len(self.positions))
        self.mean, self.std = (255 * torch.tensor(x, device=device).repeat(kernel.shape[-1]) for x in (_MEAN, _STD))
        # In half precision this one layer would double the error of the whole network.
        self.patch_embedding = FrozenLinear(kernel.permute(0, 2, 3, 1).flatten(1), None, torch.float32, grid_size**2)
        self.pre_norm, self.post_norm = (factory(f"{prefix}{x}_layernorm.").build_norm() for x in ("pre", "post"))
        layers = (factory(f"{prefix}encoder.layers.{index}.") for index in range(config.num_hidden_layers))
        self.blocks = nn.ModuleList(_Block(layer, config.num_attention_heads, config.hidden_act) for layer in layers)
        self.token_norm = factory("layer_norm.").build_norm()
        box_factory = factory("box_head.", dtype=torch.float32)  # half precision cannot represent the coordinates
        box_layers = (box_factory.build_linear(f"dense{i}", activation="gelu" if i < 2 else "none") for i in range(3))
        self.box_head = nn.Sequential(*box_layers)
        coordinates = torch.arange(1, grid_size + 1, device=device) / grid_size
        anchors = functional.pad(torch.cartesian_prod(coordinates, coordinates).flip(1), (0, 2), value=1 / grid_size)
        self.box_bias = (anchors + 1e-4).log() - (1e-4 - anchors).log1p()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Compute each patch's token [B, T, width] and box [B, T, 4], as fractions of S, from uint8 [B, S, S, 3]."""
        batch_size, size = len(pixels), self.grid_size
        rows = pixels.to(self.mean.device, non_blocking=True).reshape(batch_size, size, -1, size, len(self.mean))
        patches = ((rows.transpose(2, 3).contiguous().float() - self.mean) / self.std).view(batch_size, size**2, -1)
        x = torch.cat([self.class_embedding.expand(batch_size, 1, -1), self.patch_embedding(patches)], 1)
        residual, update = self.pre_norm(x + self.positions), None
        for block in self.blocks:
            update = block(residual, update)
        assert update is not None
        x = self.post_norm.add_and_normalize(residual, update, torch.float32)
        tokens = self.token_norm(x[:, 1:] * x[:, :1])
        centers, sizes = (self.box_head(tokens) + self.box_bias).sigmoid().split(2, 2)
        return tokens, torch.cat([centers - sizes / 2, centers + sizes / 2], 2)


class OwlClassHead(nn.Module):
    """The class head of `files`, in fp32 on `device`, for inputs of about `rows` tokens."""

    def __init__(self, files: OwlFiles, device: torch.device, rows: int) -> None:
        super().__init__()
        factory = _LayerFactory(files, "class_head.", device, torch.float32, rows)
        self.head = factory.build_linear("dense0", "logit_shift", "logit_scale")
        self.text_width = len(factory.tensors["dense0.bias"])

    def forward(self, tokens: Tensor, queries: Tensor) -> Tensor:
        """Compute the logits [..., Q] of `tokens` [..., width] for `queries` [Q, text width]."""
        embeddings, shift, scale = self.head(tokens).split([self.text_width, 1, 1], -1)
        similarities = embeddings / (embeddings.norm(dim=-1, keepdim=True) + 1e-6) @ queries.T
        return (similarities + shift) * (functional.elu(scale) + 1)
