// Warp reductions, bounds-checked access to BatchLayout::offsets, and the base of kernels with one warp per node.
#pragma once

#include "vector.cuh"

namespace aggnn {

AGGNN_DEVICE float reduce_warp_sum(float x) {
#pragma unroll
  for (int delta = kWarpSize / 2; delta > 0; delta /= 2) x += __shfl_xor_sync(kFullMask, x, delta);
  return x;
}

AGGNN_DEVICE float reduce_warp_max(float x) {
#pragma unroll
  for (int delta = kWarpSize / 2; delta > 0; delta /= 2) x = fmaxf(x, __shfl_xor_sync(kFullMask, x, delta));
  return x;
}

// The nodes [start, start + size) of one image.
struct Segment {
  int64_t start;
  int size;
};

// Returns the nodes of `image`, or an empty segment if its offsets are out of bounds.
AGGNN_DEVICE Segment get_segment(const BatchLayout& layout, int64_t image) {
  const int64_t start = layout.offsets[image], end = layout.offsets[image + 1];
  const bool is_in_bounds = 0 <= start && start <= end && end <= layout.node_count && end - start <= layout.max_nodes;
  return is_in_bounds ? Segment{start, int(end - start)} : Segment{0, 0};
}

// Returns the segment that contains `node`, by binary search.
AGGNN_DEVICE Segment find_segment(const BatchLayout& layout, int64_t node) {
  int low = 0, high = int(layout.image_count);
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    (layout.offsets[middle] <= node ? low : high) = middle;
  }
  return get_segment(layout, low);
}

// Returns whether `offsets` increases from 0 to node_count in steps of at most max_nodes. All lanes must call it.
AGGNN_DEVICE bool has_valid_offsets(const BatchLayout& layout) {
  bool is_invalid = layout.offsets[0] != 0 || layout.offsets[layout.image_count] != layout.node_count;
  for (int64_t image = threadIdx.x % kWarpSize; image < layout.image_count; image += kWarpSize) {
    const int64_t size = int64_t(layout.offsets[image + 1]) - layout.offsets[image];
    is_invalid |= size < 0 || size > layout.max_nodes;
  }
  return reduce_warp_max(is_invalid) == 0.0f;
}

// The softmax validates `offsets` for later kernels: node 0's attention to itself is 0, or NaN if they are invalid.
AGGNN_DEVICE bool is_marked_invalid(const float* attention) { return attention[0] != 0.0f; }

// A kernel with kTasksPerNode warp-level tasks per node, one per direction or role. Each warp validates all of
// `offsets`, so the grid is capped and strided. `Derived::process_node` gets an empty segment if they are invalid.
template <typename Derived, template <typename...> class Params, typename T, int kTasksPerNode>
struct NodeKernel : KernelTraits<Params, T, 128, 4> {
  static constexpr int kWarps = 128 / kWarpSize;

  static int64_t get_block_count(const Params<T>& p) {
    return min<int64_t>(ceil_div(kTasksPerNode * p.layout.node_count, kWarps), 2048);
  }

  AGGNN_DEVICE static void run_block(const Params<T>& p, typename NodeKernel::Shared&) {
    const bool is_valid = has_valid_offsets(p.layout);
    const int64_t end = kTasksPerNode * p.layout.node_count;
    for (int64_t task = blockIdx.x * kWarps + threadIdx.x / kWarpSize; task < end; task += gridDim.x * kWarps) {
      const int64_t node = task / kTasksPerNode;
      Derived::process_node(p, node, int(task % kTasksPerNode), is_valid ? find_segment(p.layout, node) : Segment{0, 0},
                            threadIdx.x % kWarpSize);
    }
  }
};

}  // namespace aggnn
