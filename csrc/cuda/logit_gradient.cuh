// The gradient of the node mix with respect to the attention logits. Each of an image's n x n entries reduces R * H
// terms, so the first kernel is a split-K GEMM. The second adds the partial sums in a fixed order, and applies the
// Jacobian of the softmax.
#pragma once

#include "batch_layout.cuh"
#include "gemm.cuh"

namespace aggnn {

// workspace[split, d, i, k] = d_mixed[i, :, d] . x[k] over one split of R * H. For each direction d, four warps
// compute a square tile of 32 * kM nodes.
template <typename T, int kM>
struct attention_weights_bwd_kernel : KernelTraits<NodeMixParams, T, 256, kM == 1 ? 3 : 2> {
  using Params = NodeMixParams<T>;
  static constexpr int kWarpNodes = kM * kMmaSize, kNodes = 2 * kWarpNodes, kDepth = 8 * kVectorSize<T>;

  union Shared {
    SharedTile<T, kNodes, kDepth> operands[3];  // both directions of d_mixed, then x
    SharedTile<float, kMmaSize, kWarpNodes> results[256 / kWarpSize];
  };

  // Returns the tile count of an image of the mean size. In a larger image, each block computes several tiles.
  __host__ __device__ static int64_t get_blocks_per_split(const BatchLayout& layout) {
    const int64_t tiles_per_side = ceil_div(ceil_div(unsigned(layout.node_count), layout.image_count), kNodes);
    return tiles_per_side * tiles_per_side;
  }

  static int64_t get_block_count(const Params& p) {
    return p.layout.image_count * p.split_count * get_blocks_per_split(p.layout);
  }

  AGGNN_DEVICE static void run_block(const Params& p, Shared& shared) {
    if (is_marked_invalid(p.attention)) return;
    BlockIndex block;
    const int tile_stride = int(get_blocks_per_split(p.layout)), first_tile = block.pop_coordinate(tile_stride);
    const int split = block.pop_coordinate(p.split_count);
    const Segment segment = get_segment(p.layout, block.outer);
    const int tiles_per_side = ceil_div(segment.size, kNodes);
    for (int tile = first_tile; tile < tiles_per_side * tiles_per_side; tile += tile_stride) {
      compute_tile(p, shared, segment, split, tile / tiles_per_side * kNodes, tile % tiles_per_side * kNodes);
    }
  }

  AGGNN_DEVICE static void compute_tile(const Params& p, Shared& shared, Segment segment, int split, int i_start,
                                        int k_start) {
    const int warp = threadIdx.x / kWarpSize, direction = warp / 4;
    const int warp_row = warp / 2 % 2 * kWarpNodes, warp_column = warp % 2 * kWarpNodes;
    const int steps_per_row = ceil_div(int(p.hidden_size), kDepth), step_count = int(p.row_count) * steps_per_row;
    const int64_t stride = p.row_count * p.hidden_size;
    const T* d_mixed = p.mixed + (segment.start + i_start) * stride * p.part_count;
    const T* x = p.x + (segment.start + k_start) * stride;

    TileLoader<T, kNodes, kDepth, 256> loaders[3];
    const auto load_operands = [&](unsigned step) {
      const int row = step / steps_per_row, column = step % steps_per_row * kDepth, count = int(p.hidden_size) - column;
      const int64_t row_offset = int64_t(row) * int(p.hidden_size);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const T* origin = d_mixed + row_offset * p.part_count + i * p.hidden_size + column;
        loaders[i].load_global(origin, stride * p.part_count, segment.size - i_start, count);
      }
      loaders[2].load_global(x + row_offset + column, stride, segment.size - k_start, count);
    };

    // The splits are interleaved, so that concurrent blocks read adjacent memory.
    WarpGemm<T, kM, kM> gemm;
    if (split < step_count) load_operands(split);
    for (int step = split; step < step_count; step += int(p.split_count)) {
#pragma unroll
      for (int i = 0; i < 3; ++i) loaders[i].store_shared(shared.operands[i]);
      __syncthreads();
      if (step + p.split_count < step_count) load_operands(step + int(p.split_count));
      constexpr int kStride = SharedTile<T, kNodes, kDepth>::kStride;
      gemm.template add_matmul<kDepth, wmma::col_major>(shared.operands[direction].data[warp_row], kStride,
                                                        shared.operands[2].data[warp_column], kStride);
      __syncthreads();
    }

    const int column = threadIdx.x % kWarpNodes, k = k_start + warp_column + column;
    auto& results = shared.results[warp];
#pragma unroll
    for (int m = 0; m < kM; ++m) {
      gemm.store_shared(m, results);
      __syncwarp();
#pragma unroll 1
      for (int row = threadIdx.x % kWarpSize / kWarpNodes; row < kMmaSize; row += kWarpSize / kWarpNodes) {
        const int i = i_start + warp_row + m * kMmaSize + row;
        if (i < segment.size && k < segment.size) {
          p.workspace[get_row_offset(p.layout, 2 * split + direction, segment.start + i) + k] =
              results.data[row][column];
        }
      }
      __syncwarp();
    }
    __syncthreads();
  }
};

template <typename T>
struct attention_logits_bwd_kernel : NodeKernel<attention_logits_bwd_kernel<T>, NodeMixParams, T, 2> {
  AGGNN_DEVICE static void process_node(const NodeMixParams<T>& p, int64_t node, int role, Segment segment, int lane) {
    const int64_t row_offset = get_row_offset(p.layout, role, node), split_stride = get_row_offset(p.layout, 2, 0);
    const float* weights = p.attention + row_offset;
    float* d_logits = p.d_logits + row_offset;
    float mean = 0.0f;
    for (int k = lane; k < segment.size; k += kWarpSize) {
      if (weights[k] == 0.0f) continue;
      // Kahan summation, so that the accuracy does not depend on split_count.
      float sum = 0.0f, error = 0.0f;
#pragma unroll 8
      for (int split = 0; split < p.split_count; ++split) {
        const float term = p.workspace[split * split_stride + row_offset + k] - error, next_sum = sum + term;
        error = next_sum - sum - term;
        sum = next_sum;
      }
      d_logits[k] = sum;
      mean += weights[k] * sum;
    }
    mean = reduce_warp_sum(mean);
    // Where there is no edge, the gradient equals the weight: 0, or NaN if `offsets` is invalid.
    for (int k = lane; k < p.layout.max_nodes; k += kWarpSize) {
      d_logits[k] = k < segment.size && weights[k] != 0.0f ? weights[k] * (d_logits[k] - mean) : weights[k];
    }
  }
};

}  // namespace aggnn
