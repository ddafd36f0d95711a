"""Launch configurations of the Triton kernels, by kernel name without `_kernel`.

They are fixed, so the first call compiles each kernel once and nothing is autotuned at run time. `python -m bench.tune`
times the alternatives. The tests compile them for each architecture, and check shared memory and register spills.
"""

type LaunchConfig = dict[str, int]

# For 16-bit tensors on sm_86 and sm_89, which have 99 KB of shared memory per block, as do later GPUs that are not
# listed. The factored cell's `wide` configurations are for ranks 17 to 32.
_BASE: dict[str, LaunchConfig] = {
    "softmax_fwd": {"BLOCK": 32, "num_warps": 4},
    "softmax_bwd": {"BLOCK": 32, "BLOCK_P": 32, "num_warps": 4},
    "pair_attention_bwd": {"BLOCK": 32, "BLOCK_P": 16, "BLOCK_H": 256, "num_warps": 8},
    "reduce_gradients": {"BLOCK_M": 128, "BLOCK_N": 32, "num_warps": 4},
    "pad_batch": {"BLOCK": 512, "num_warps": 2},
    "node_mix_fwd": {"BLOCK_N": 32, "BLOCK_F": 128, "BLOCK_K": 32, "num_warps": 4},
    "node_mix_bwd": {"BLOCK_N": 32, "BLOCK_F": 128, "BLOCK_K": 64, "SPAN": 512, "BLOCK_D": 64, "num_warps": 4},
    "pad_mixes": {"BLOCK": 32, "num_warps": 4},
    "class_mix": {"BLOCK_C": 128, "BLOCK_H": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3},
    "lstm_cell_fwd": {"BLOCK_C": 16, "BLOCK_H": 64, "num_warps": 4},
    "lstm_cell_bwd": {"BLOCK_C": 16, "BLOCK_H": 64, "num_warps": 4},
    "factored_cell_fwd": {"BLOCK_C": 16, "BLOCK_H": 64, "STAGES": 3, "num_warps": 4},
    "factored_cell_bwd": {"BLOCK_C": 16, "BLOCK_H": 64, "STAGES": 2, "num_warps": 4},
    "factored_cell_fwd_wide": {"BLOCK_C": 16, "BLOCK_H": 64, "STAGES": 3, "num_warps": 4},
    "factored_cell_bwd_wide": {"BLOCK_C": 16, "BLOCK_H": 32, "STAGES": 2, "num_warps": 8},
    "pair_features_fwd": {"BLOCK_P": 8, "BLOCK_F": 256, "num_warps": 4},
    "pair_features_bwd": {"BLOCK_F": 1024, "num_warps": 4},
}

_BY_CAPABILITY: dict[tuple[int, int], dict[str, LaunchConfig]] = {
    (9, 0): {
        "node_mix_fwd": {"BLOCK_N": 32, "BLOCK_F": 256, "BLOCK_K": 32, "num_warps": 8},
        "class_mix": {"BLOCK_C": 128, "BLOCK_H": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 4},
        "factored_cell_fwd": {"BLOCK_C": 32, "BLOCK_H": 64, "STAGES": 3, "num_warps": 4},
        "factored_cell_bwd": {"BLOCK_C": 16, "BLOCK_H": 64, "STAGES": 3, "num_warps": 4},
    },
}

# Unless TF32 is allowed, an fp32 matmul is three TF32 matmuls of split operands, so its tiles are smaller.
_FP32: dict[str, LaunchConfig] = {
    "node_mix_fwd": {"BLOCK_N": 32, "BLOCK_F": 64, "BLOCK_K": 16, "num_warps": 4},
    "node_mix_bwd": {"BLOCK_N": 32, "BLOCK_F": 64, "BLOCK_K": 32, "SPAN": 512, "BLOCK_D": 32, "num_warps": 4},
    "pair_attention_bwd": {"BLOCK": 32, "BLOCK_P": 16, "BLOCK_H": 128, "num_warps": 8},
    "reduce_gradients": {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4},
    "matmul": {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3},
    "class_mix": {"BLOCK_C": 128, "BLOCK_H": 64, "BLOCK_K": 16, "num_warps": 8, "num_stages": 3},
    "factored_cell_fwd": {"BLOCK_C": 16, "BLOCK_H": 32, "STAGES": 1, "num_warps": 8},
    "factored_cell_bwd": {"BLOCK_C": 16, "BLOCK_H": 16, "STAGES": 1, "num_warps": 8},
    "factored_cell_fwd_wide": {"BLOCK_C": 16, "BLOCK_H": 16, "STAGES": 1, "num_warps": 8},
    "factored_cell_bwd_wide": {"BLOCK_C": 16, "BLOCK_H": 16, "STAGES": 1, "num_warps": 8},
    "pair_features_bwd": {"BLOCK_F": 512, "num_warps": 4},
}

_FP32_BY_CAPABILITY: dict[tuple[int, int], dict[str, LaunchConfig]] = {
    (9, 0): {
        "matmul": {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 8, "num_stages": 3},
        "factored_cell_fwd": {"BLOCK_C": 16, "BLOCK_H": 64, "STAGES": 2, "num_warps": 4},
        "factored_cell_bwd": {"BLOCK_C": 16, "BLOCK_H": 64, "STAGES": 1, "num_warps": 4},
    },
}

SPLIT_PRECISION = "tf32x3"
# These GPUs have about 8x the fp32 throughput in TF32. On the others, three TF32 matmuls are slower than one in fp32.
FAST_SPLIT_FP32 = {(8, 0), (9, 0), (10, 0)}


def get_launch_configs(capability: tuple[int, int]) -> dict[int, dict[str, LaunchConfig]]:
    """Return each kernel's launch configuration for `capability`, by element size in bytes."""
    return {2: _BASE | _BY_CAPABILITY.get(capability, {}), 4: _BASE | _FP32 | _FP32_BY_CAPABILITY.get(capability, {})}
