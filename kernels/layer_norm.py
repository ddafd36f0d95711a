"""A Transformer's residual addition, layer norm and cast in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from aggnn.kernels.launch import launch_kernel


@triton.jit
def add_layer_norm_fwd_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add `update` to `residual`, and write the layer norm of the sum to `output`. Grid: rows."""
    column = tl.arange(0, BLOCK)
    mask, offset = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    accumulator = tl.load(residual + offset, mask, 0.0) + tl.load(update + offset, mask, 0.0).to(tl.float32)
    tl.store(residual + offset, accumulator, mask)
    deviation = tl.where(mask, accumulator - tl.sum(accumulator) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(deviation * deviation) / WIDTH + EPSILON) * tl.load(weight + column, mask, 0.0)
    tl.store(output + offset, deviation * scale + tl.load(bias + column, mask, 0.0), mask)


def launch_add_layer_norm(
    residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """Add `update` to the contiguous fp32 `residual` in place, and return the sum's layer norm in `dtype`."""
    output, width = torch.empty_like(residual, dtype=dtype), residual.shape[-1]
    arguments = residual, update.contiguous(), weight, bias, output, epsilon, width, triton.next_power_of_2(width)
    with torch.cuda.device_of(residual):
        launch_kernel(add_layer_norm_fwd_kernel, (residual.numel() // width,), *arguments)
    return output
