"""Inference-only layers for frozen networks: packed weights, folded batch normalization and reduced precision."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAX_CHUNK_SCORES = 1_500_000  # attention scores that are computed at a time
_DEFAULT_ROW_COUNT = 256  # that packed weights are tuned for, if the input size is unknown
_ACTIVATIONS = {"none": lambda x: x, "swish": functional.silu, "gelu": functional.gelu}


def _can_pack_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether oneDNN has a packed GEMM for `device` and `dtype`. It is twice as fast as `torch.mm` on AMD."""
    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return has_onednn and (dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


class FrozenLinear(nn.Module):
    """Computes `activation(x @ weight.T + bias)` in `dtype`, tuned for inputs of about `rows` rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, rows: int, activation: str = "none"):
        super().__init__()
        self.dtype, self.activation, self.weight = dtype, activation, weight.detach().to(dtype)
        self.bias = None if bias is None else bias.detach().to(dtype)
        if _can_pack_weights(weight.device, dtype):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, rows)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        if self.weight.is_mkldnn:
            algorithm = "none" if self.activation == "gelu" else ""
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, self.activation, [], algorithm)
        return _ACTIVATIONS[self.activation](functional.linear(x, self.weight, self.bias))


def compute_self_attention(qkv: Tensor, head_count: int) -> Tensor:
    """Compute self-attention [B, T, width] with `head_count` heads from `qkv` [B, T, 3 * width]."""
    heads = qkv.unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
    if not (qkv.is_cpu and qkv.dtype == torch.bfloat16):
        return functional.scaled_dot_product_attention(heads[0], heads[1], heads[2]).transpose(1, 2).flatten(2)
    # torch's fused kernel takes 2.3 times as long as oneDNN's GEMMs on a few heads, whose scores stay in the cache.
    chunk_size, scale = max(1, _MAX_CHUNK_SCORES // qkv.shape[1] ** 2), heads.shape[-1] ** -0.5
    chunks = zip(*(x.split(chunk_size) for x in heads.contiguous().flatten(1, 2)), strict=True)
    outputs = [((q * scale) @ k.mT).softmax(2) @ v for q, k, v in chunks]
    return torch.cat(outputs).view(heads.shape[1:]).transpose(1, 2).flatten(2)


def _freeze_convolution(conv: nn.Conv2d, norm: nn.Module | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Return `norm(conv(x))` as one convolution in `dtype`. Packing saves 5%, but is 10 times slower at other sizes."""
    fused = nn.utils.fuse_conv_bn_eval(conv, norm) if isinstance(norm, nn.BatchNorm2d) else conv
    weight = fused.weight.to(dtype, memory_format=torch.channels_last)
    bias = None if fused.bias is None else fused.bias.to(dtype)
    return lambda x: conv._conv_forward(x.to(dtype), weight, bias)


class FrozenForward:
    """A replacement for `module.forward` that runs in `dtype` while gradients are disabled, and returns fp32.

    `example` is a small input, which is traced to find the batch normalizations that can be folded.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype, example: Tensor | None = None) -> None:
        vars(module).pop("forward", None)
        self._original_forward, self._dtype = module.forward, dtype
        self._frozen_module = copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())})
        with torch.no_grad(), torch.autocast(next(module.parameters()).device.type, enabled=False):
            norms = {} if example is None else _find_foldable_norms(self._frozen_module, example)
            for layer in self._frozen_module.modules():
                if type(layer) is nn.Linear:
                    vars(layer)["forward"] = FrozenLinear(layer.weight, layer.bias, dtype, _DEFAULT_ROW_COUNT)
                elif type(layer) is nn.Conv2d:
                    vars(layer)["forward"] = _freeze_convolution(layer, norm := norms.get(layer), dtype)
                    if norm is not None:  # timm's norm layers may include their activation
                        vars(norm)["forward"] = getattr(norm, "act", nn.Identity())

    def __call__(self, x: Tensor) -> Any:
        if torch.is_grad_enabled():
            return self._original_forward(x)
        with torch.autocast(x.device.type, self._dtype, enabled=self._dtype != torch.float32):
            output = self._frozen_module(x)
        return output.float() if isinstance(output, Tensor) else [y.float() for y in output]


class _ReadCounter(TorchFunctionMode):
    """Counts the operations that read each tensor. torch.fx could too, but its tracing affects all other threads."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Tensor] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(x, Tensor) for x in tree_leaves(result)):
            self.counts.update(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        return result


def _find_foldable_norms(network: nn.Module, example: Tensor) -> dict[nn.Module, nn.BatchNorm2d]:
    """Map each convolution in `network` to the batch normalization that is the only reader of its output."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules()):
        return {}
    calls: list[tuple[nn.Module, Tensor, Tensor]] = []
    with ExitStack() as hooks, _ReadCounter() as reads:
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
                hooks.enter_context(layer.register_forward_hook(lambda module, x, y: calls.append((module, x[0], y))))
        reads.counts.update(tree_leaves(network(example)))
    call_counts = Counter(layer for layer, _, _ in calls)
    producers = {y: layer for layer, _, y in calls if isinstance(layer, nn.Conv2d) and call_counts[layer] == 1}
    norms = ((layer, x) for layer, x, _ in calls if isinstance(layer, nn.BatchNorm2d) and call_counts[layer] == 1)
    return {producers[x]: layer for layer, x in norms if x in producers and reads.counts[x] == 1}
