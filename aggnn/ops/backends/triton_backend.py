"""The `triton` backend: the primitives of `Backend`, each bound to the launcher beside its kernel."""

from typing import Any

import torch
from torch import Tensor

from aggnn.kernels import attention, class_mix, factored_cell, lstm_cell, node_mix, pair_head
from aggnn.kernels.launch import KernelLauncher
from aggnn.kernels.launch_configs import FAST_SPLIT_FP32
from aggnn.kernels.matmul import launch_matmul
from aggnn.kernels.padding import launch_pad_batch
from aggnn.kernels.reduce_gradients import launch_reduce_gradients
from aggnn.ops.backends.base import allows_tf32
from aggnn.ops.backends.reference import ReferenceBackend

_MIN_MATMUL_OUTPUTS = 2**18  # fewer outputs leave the GPU idle, whereas cuBLAS splits the inner dimension


class TritonBackend(KernelLauncher, ReferenceBackend):
    """Runs the Triton kernels, and falls back to the reference for 16-bit GEMMs and for ranks above 32."""

    name = "triton"
    pad_batch = launch_pad_batch
    compute_softmax = attention.launch_softmax
    compute_softmax_backward = attention.launch_softmax_backward
    compute_pair_attention = attention.launch_pair_attention
    compute_pair_scorer_backward = attention.launch_pair_scorer_backward
    reduce_gradients = launch_reduce_gradients
    mix_nodes = node_mix.launch_node_mix
    allocate_logit_gradient = node_mix.allocate_split_logit_gradient
    mix_nodes_backward = node_mix.launch_node_mix_backward
    pad_mixes = class_mix.launch_pad_mixes
    mix_classes = class_mix.launch_class_mix
    compute_lstm_cell = lstm_cell.launch_lstm_cell
    compute_lstm_cell_backward = lstm_cell.launch_lstm_cell_backward
    compute_pair_features = pair_head.launch_pair_features
    compute_pair_features_backward = pair_head.launch_pair_features_backward

    def get_supported_dtypes(self, device: torch.device) -> list[torch.dtype]:
        return [torch.float32, torch.float16, torch.bfloat16][: 3 - self.interpreted]

    def is_preferred(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float32 or self.capability in FAST_SPLIT_FP32

    def compute_matmul(self, a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> None:
        if a.dtype != torch.float32 or allows_tf32(a.dtype) or out.numel() < _MIN_MATMUL_OUTPUTS:
            return super().compute_matmul(a, b, out, add)
        launch_matmul(self, a, b, out, add)

    def compute_pair_attention_backward(self, *inputs: Tensor) -> None:
        self.compute_pair_scorer_backward(inputs)

    def compute_factored_cell(self, *arguments: Any) -> None:
        kernel = factored_cell.factored_cell_fwd_kernel
        if not factored_cell.launch_factored_cell(self, kernel, arguments[:6], *arguments[6:]):
            super().compute_factored_cell(*arguments)

    def compute_factored_cell_backward(self, *arguments: Any) -> None:
        kernel = factored_cell.factored_cell_bwd_kernel
        if not factored_cell.launch_factored_cell(self, kernel, arguments[:6], *arguments[6:]):
            super().compute_factored_cell_backward(*arguments)
