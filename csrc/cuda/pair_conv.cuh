// Eq. 12's convolution, pooling and ReLU for each pair, and the gradient. `pairs` is unchecked: a node index that is
// out of range gives NaN.
//
// The convolution is computed in registers from `columns`, which stays in the L2 cache. A thread processes kWidth
// adjacent windows. kWidth <= 2, because rows of 770 or 98 windows are aligned to only 2 elements.
#pragma once

#include "../pooling.h"
#include "batch_layout.cuh"

namespace aggnn {

constexpr int kPairWarps = 4, kPairThreads = kPairWarps * kWarpSize;
constexpr int kKernelsPerWarp = 4, kKernelsPerBlock = kPairWarps * kKernelsPerWarp;

template <typename T>
AGGNN_DEVICE bool is_valid_node(const PairConvParams<T>& p, int64_t node) { return node >= 0 && node < p.node_count; }

// kWidth adjacent elements in one memory access. Holds a raw word, so that a load does not stall until its use.
template <typename T, int kWidth>
struct Packed {
  static constexpr int kBytes = kWidth * sizeof(T);
  using Word = std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;

  Word word;

  // Reads source[row * stride]. With 32-bit factors, the 64-bit address takes one multiply-add.
  AGGNN_DEVICE static Packed load_row(const T* source, unsigned row, int64_t stride) {
    const uint64_t byte_offset = uint64_t(row) * unsigned(stride * sizeof(T));
    return {*reinterpret_cast<const Word*>(reinterpret_cast<const char*>(source) + byte_offset)};
  }

  AGGNN_DEVICE static void store_elements(T* destination, const T (&elements)[kWidth]) {
    Word word;
    memcpy(&word, elements, kBytes);
    *reinterpret_cast<Word*>(destination) = word;
  }

  AGGNN_DEVICE float operator[](int index) const {
    T elements[kWidth];
    memcpy(elements, &word, kBytes);
    return float(elements[index]);
  }
};

// The taps of one convolution kernel for one role, aligned for a single read from shared memory.
struct alignas(16) RoleTaps {
  float values[kInputs];

  // Returns zeros if kernel_index >= p.kernel_count.
  template <typename T>
  AGGNN_DEVICE static RoleTaps load_taps(const PairConvParams<T>& p, int kernel_index, int role) {
    if (kernel_index >= p.kernel_count) return {};
    const T* source = p.taps + int64_t(kernel_index) * kTaps + role * kInputs;
    return {{float(source[0]), float(source[1]), float(source[2])}};
  }
};

// One node's columns at kWidth adjacent windows.
template <typename T, int kWidth>
struct NodeInputs {
  Packed<T, kWidth> values[kSides][kInputs];

  AGGNN_DEVICE static NodeInputs load_node(const PairConvParams<T>& p, int node, int window) {
    const unsigned first_row = node * kSides * kInputs;
    NodeInputs inputs;
#pragma unroll
    for (int row = 0; row < kSides * kInputs; ++row) {
      inputs.values[row / kInputs][row % kInputs] =
          Packed<T, kWidth>::load_row(p.columns + window, first_row + row, p.window_count);
    }
    return inputs;
  }

  // Returns this node's term of the convolution. Explicit FMAs make the forward pass and both roles of the backward
  // pass round identically, so that they select the same side.
  AGGNN_DEVICE float apply_taps(const RoleTaps& taps, int side, int index) const {
    float sum = taps.values[0] * values[side][0][index];
#pragma unroll
    for (int input = 1; input < kInputs; ++input) sum = fmaf(taps.values[input], values[side][input][index], sum);
    return sum;
  }
};

// A thread computes kKernelsPerBlock kernels at kWidth windows of one pair. A block may span several pairs.
template <typename T, int kWidth>
struct pair_conv_fwd_kernel : KernelTraits<PairConvParams, T, kPairThreads, 6> {
  using Params = PairConvParams<T>;
  using Inputs = NodeInputs<T, kWidth>;
  struct Shared {
    RoleTaps taps[kKernelsPerBlock][kRoles];
  };

  static int64_t get_block_count(const Params& p) {
    const int64_t thread_count = p.pair_count * (p.window_count / kWidth);
    return ceil_div(thread_count, kPairThreads) * ceil_div(p.kernel_count, kKernelsPerBlock);
  }

  AGGNN_DEVICE static void run_block(const Params& p, Shared& shared) {
    BlockIndex block;
    const int first_kernel = block.pop_coordinate(ceil_div(p.kernel_count, kKernelsPerBlock)) * kKernelsPerBlock;
    if (threadIdx.x < kKernelsPerBlock * kRoles) {
      const int k = threadIdx.x / kRoles, role = threadIdx.x % kRoles;
      shared.taps[k][role] = RoleTaps::load_taps(p, first_kernel + k, role);
    }
    __syncthreads();

    const int64_t flat_window = (int64_t(block.outer) * kPairThreads + threadIdx.x) * kWidth;
    const int64_t pair = flat_window / p.window_count;
    if (pair >= p.pair_count) return;
    const int window = int(flat_window - pair * p.window_count);
    const int64_t subject_node = p.pairs[kRoles * pair], object_node = p.pairs[kRoles * pair + 1];
    const bool is_valid = is_valid_node(p, subject_node) && is_valid_node(p, object_node);
    const Inputs subject = Inputs::load_node(p, is_valid ? int(subject_node) : 0, window);
    const Inputs object = Inputs::load_node(p, is_valid ? int(object_node) : 0, window);

    T* output = p.features + (pair * p.kernel_count + first_kernel) * p.window_count + window;
    const int kernel_count = int(min<int64_t>(p.kernel_count - first_kernel, kKernelsPerBlock));
#pragma unroll 4
    for (int k = 0; k < kernel_count; ++k, output += p.window_count) {
      const RoleTaps subject_taps = shared.taps[k][0], object_taps = shared.taps[k][1];
      T features[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float first = subject.apply_taps(subject_taps, 0, i) + object.apply_taps(object_taps, 0, i);
        const float second = subject.apply_taps(subject_taps, 1, i) + object.apply_taps(object_taps, 1, i);
        features[i] = T(apply_pooled_relu(first, is_valid ? second : get_nan()));
      }
      Packed<T, kWidth>::store_elements(output, features);
    }
  }
};

// One thread's gradient of a node's term of the convolution in one role, for kKernelsPerWarp kernels at kWidth windows.
// The constructor sums it over the node's pairs in their order, and must be called by whole warps.
template <typename T, int kWidth>
struct TermGradient {
  using Inputs = NodeInputs<T, kWidth>;
  // Pairs whose loads are in flight together. A larger batch spills registers.
  static constexpr int kBatchSize = Packed<T, kWidth>::kBytes > 4 ? 1 : 2;

  // The inputs from one pair. `partner` is the node in the other role.
  struct Operands {
    Packed<T, kWidth> d_features[kKernelsPerWarp];
    Inputs partner;
  };

  const PairConvParams<T>& p;
  const int window;
  unsigned kernel_rows[kKernelsPerWarp];  // kernels past p.kernel_count repeat the last one's row, with zero taps
  RoleTaps partner_taps[kKernelsPerWarp];
  float terms[kKernelsPerWarp][kSides][kWidth], d_terms[kKernelsPerWarp][kSides][kWidth] = {};
  bool has_invalid_partner = false;

  AGGNN_DEVICE TermGradient(const PairConvParams<T>& params, int node, int role, int first_kernel, int window)
      : p(params), window(window) {
    const Inputs inputs = Inputs::load_node(p, node, window);
#pragma unroll
    for (int k = 0; k < kKernelsPerWarp; ++k) {
      kernel_rows[k] = min(first_kernel + k, int(p.kernel_count) - 1);
      partner_taps[k] = RoleTaps::load_taps(p, first_kernel + k, 1 - role);
      const RoleTaps taps = RoleTaps::load_taps(p, first_kernel + k, role);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        terms[k][0][i] = inputs.apply_taps(taps, 0, i), terms[k][1][i] = inputs.apply_taps(taps, 1, i);
      }
    }
    const int64_t* offsets = p.node_offsets + role * (p.node_count + 1) + node;
    const int end = int(offsets[1]);
    for (int start = int(offsets[0]); start < end; start += kWarpSize) {
      // Each lane reads the indices of one pair, which amortizes the two dependent loads over kWarpSize pairs.
      const int count = min(end - start, kWarpSize);
      const int64_t pair = p.pair_indices[role * p.pair_count + start + min<int>(threadIdx.x % kWarpSize, count - 1)];
      const int64_t partner = p.pairs[kRoles * pair + 1 - role];
      const bool is_valid = is_valid_node(p, partner);
      add_pairs(int(pair), is_valid ? int(partner) : 0, count);
      has_invalid_partner |= reduce_warp_max(is_valid ? 0.0f : 1.0f) > 0.0f;
    }
  }

  // Adds the `count` pairs whose indices the first lanes hold. Each batch is loaded while the previous one is computed.
  AGGNN_DEVICE void add_pairs(int lane_pair, int lane_partner, int count) {
    Operands next[kBatchSize];
    const auto load_batch = [&](int first_lane) {
#pragma unroll
      for (int j = 0; j < kBatchSize; ++j) {
        const int lane = min(first_lane + j, count - 1);
        next[j] = load_operands(__shfl_sync(kFullMask, lane_pair, lane), __shfl_sync(kFullMask, lane_partner, lane));
      }
    };
    load_batch(0);
#pragma unroll 1
    for (int first_lane = 0; first_lane < count; first_lane += kBatchSize) {
      Operands current[kBatchSize];
#pragma unroll
      for (int j = 0; j < kBatchSize; ++j) current[j] = next[j];
      if (first_lane + kBatchSize < count) load_batch(first_lane + kBatchSize);
#pragma unroll
      for (int j = 0; j < kBatchSize; ++j) {
        if (first_lane + j < count) add_pair(current[j]);
      }
    }
  }

  AGGNN_DEVICE Operands load_operands(int pair, int partner) const {
    Operands operands;
#pragma unroll
    for (int k = 0; k < kKernelsPerWarp; ++k) {
      const unsigned row = pair * unsigned(p.kernel_count) + kernel_rows[k];
      operands.d_features[k] = Packed<T, kWidth>::load_row(p.features + window, row, p.window_count);
    }
    operands.partner = Inputs::load_node(p, partner, window);
    return operands;
  }

  AGGNN_DEVICE void add_pair(const Operands& operands) {
#pragma unroll
    for (int k = 0; k < kKernelsPerWarp; ++k) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const float first = terms[k][0][i] + operands.partner.apply_taps(partner_taps[k], 0, i);
        const float second = terms[k][1][i] + operands.partner.apply_taps(partner_taps[k], 1, i);
        const float d_feature = operands.d_features[k][i];
        if (is_first_selected(first, second)) d_terms[k][0][i] += d_feature;
        if (is_second_selected(first, second)) d_terms[k][1][i] += d_feature;
      }
    }
  }

  AGGNN_DEVICE float get_value(int k, int side, int index) const {
    return has_invalid_partner ? get_nan() : d_terms[k][side][index];
  }
};

// A block processes a tile of one node's windows and gathers from that node's pairs, so that no two blocks write the
// same element. The kernels are partitioned among its warps, and the windows among the lanes.
template <typename T, int kWidth>
struct pair_conv_bwd_kernel : KernelTraits<PairConvParams, T, kPairThreads, sizeof(T) == 2 ? 4 : 3> {
  using Params = PairConvParams<T>;
  static constexpr int kTileWindows = kWarpSize * kWidth;
  using InputGradients = float[kSides * kInputs][kTileWindows];
  struct Shared {
    InputGradients d_inputs[kPairWarps];
  };

  static int64_t get_block_count(const Params& p) { return p.node_count * p.tile_count; }

  // Adds the gradient from one role and kKernelsPerWarp kernels to this lane's elements of `d_inputs`, and writes the
  // warp's partial sums of those kernels' d_taps.
  AGGNN_DEVICE static void add_role_gradient(const Params& p, int node, int role, int first_kernel, int first_window,
                                             InputGradients& d_inputs) {
    const int lane = threadIdx.x % kWarpSize;
    // Lanes past the last window repeat the first one's work, so that the loop over pairs needs no mask.
    const bool is_active = first_window + lane * kWidth < p.window_count;
    const int window = first_window + (is_active ? lane * kWidth : 0);
    const TermGradient<T, kWidth> gradient(p, node, role, first_kernel, window);
    const auto inputs = NodeInputs<T, kWidth>::load_node(p, node, window);
    float* d_taps = p.d_taps + (blockIdx.x * p.kernel_count + first_kernel) * kTaps + role * kInputs;
#pragma unroll
    for (int k = 0; k < kKernelsPerWarp; ++k) {
      const RoleTaps taps = RoleTaps::load_taps(p, first_kernel + k, role);
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        float d_tap = 0.0f;
#pragma unroll
        for (int side = 0; side < kSides; ++side) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i) {
            d_inputs[side * kInputs + input][lane * kWidth + i] += taps.values[input] * gradient.get_value(k, side, i);
            d_tap += inputs.values[side][input][i] * gradient.get_value(k, side, i);
          }
        }
        d_tap = reduce_warp_sum(is_active ? d_tap : 0.0f);
        if (lane == 0 && first_kernel + k < p.kernel_count) d_taps[k * kTaps + input] = d_tap;
      }
    }
  }

  AGGNN_DEVICE static void run_block(const Params& p, Shared& shared) {
    BlockIndex block;
    const int first_window = block.pop_coordinate(p.tile_count) * kTileWindows, node = block.outer;
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int row = 0; row < kSides * kInputs; ++row) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) shared.d_inputs[warp][row][lane * kWidth + i] = 0.0f;
    }
#pragma unroll 1
    for (int first_kernel = warp * kKernelsPerWarp; first_kernel < p.kernel_count; first_kernel += kKernelsPerBlock) {
#pragma unroll 1
      for (int role = 0; role < kRoles; ++role) {
        add_role_gradient(p, node, role, first_kernel, first_window, shared.d_inputs[warp]);
      }
    }
    __syncthreads();
    for (int index = threadIdx.x; index < kSides * kInputs * kTileWindows; index += kPairThreads) {
      const int row = index / kTileWindows, column = index % kTileWindows;
      if (first_window + column >= p.window_count) continue;
      float sum = 0.0f;
#pragma unroll
      for (int source = 0; source < kPairWarps; ++source) sum += shared.d_inputs[source][row][column];
      p.d_columns[(int64_t(node) * kSides * kInputs + row) * p.window_count + first_window + column] += sum;
    }
  }
};

}  // namespace aggnn
