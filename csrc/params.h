// The params structs that the CPU and CUDA kernels share. `Backend`, in aggnn/ops/backends/base.py, specifies each
// operation. A forward and a backward kernel take the same struct.
//
// Shapes: N nodes, at most S per image; C classes; H hidden units; R rows per node. `T` is the dtype of the call.
// `Weight`, the dtype of small constant operands, is `T` on CUDA and float on the CPU.
#pragma once

#include "abi.h"

namespace aggnn {

constexpr int kAttentionWidth = 64;
constexpr int kOnesColumn = 2;  // the column of LstmCellParams::read that is all ones

// A packed batch. `offsets` is unchecked: only the functions of batch_layout.h and batch_layout.cuh read it.
struct BatchLayout AGGNN_FIELDS(
  const int32_t* offsets;  // [image_count + 1]
  int64_t image_count, node_count, max_nodes;
);
AGGNN_EXPORT_FIELDS(BatchLayout, BatchLayout::kFields)

// Returns the offset of row [direction, node] in a [2, N, S] tensor.
AGGNN_INLINE int64_t get_row_offset(const BatchLayout& layout, int direction, int64_t node) {
  return (direction * layout.node_count + node) * layout.max_nodes;
}

template <typename T>
struct PairAttentionParams AGGNN_FIELDS(
  BatchLayout layout;
  const T* projection;         // [N, 2, 64]: as a subject and as an object
  const T* vector;             // [64]
  float* attention = {};       // [2, N, S]; forward only
  const float* d_logits = {};  // [2, N, S]
  T* d_projection = {};
  float* d_vector = {};        // [N, 64]
);

template <typename T>
struct NodeMixParams AGGNN_FIELDS(
  BatchLayout layout;
  const float* attention;  // [2, N, S]
  const T* x;              // [N, R, H]
  T* mixed;                // [N, R, part_count, H]; backward reads its gradient here
  int64_t row_count, part_count, hidden_size;
  T* d_x = {};
  float* d_logits = {};      // [2, N, S], or null to skip it
  float* workspace = {};     // [split_count, 2, N, S]; CUDA only, with d_logits
  int64_t split_count = {};
);

template <typename T, typename Weight = T>
struct ClassMixParams AGGNN_FIELDS(
  const Weight* mixes;  // [2, padded_count, padded_count]
  const T* x;           // [N, C, 2, H]
  T* out;               // [N, C, 2, H]
  int64_t node_count, class_count, padded_count, hidden_size, transposed;
);

template <typename T, typename Weight = T>
struct LstmCellParams AGGNN_FIELDS(
  int64_t node_count, class_count, hidden_size;
  const T* gates;     // [N, depth, 4H]: the gates, or their factors if `read` is not null
  const T* bias;      // [4H]
  const T* c;         // [N, C, H], or null for zero
  const float* pool;  // [C]
  // Forward writes the next three, and backward reads their gradients. Null skips an output, or is a zero gradient.
  T* h_next;           // [N, C, H], or [N, rank, H] if `write` is not null
  T* c_next;           // [N, C, H]
  T* pooled;           // [N, H]
  T* d_gates = {};     // may alias `gates`
  T* d_c = {};         // may alias `c_next`
  float* d_bias = {};  // [N, 4H]
  const Weight* read = {};   // [>= C, basis_width]: gates = read[:C, :depth] @ factors
  const Weight* write = {};  // [>= C, basis_width]: h_next = write[:C, :rank].T @ h / C
  int64_t depth, rank = {}, basis_width = {};
);

template <typename T, typename Weight = T>
struct PairConvParams AGGNN_FIELDS(
  int64_t node_count, pair_count, kernel_count, window_count;
  const T* columns;       // [node_count, kSides, kInputs, window_count]
  const Weight* taps;     // [kernel_count, kRoles, kInputs]
  const int64_t* pairs;   // [pair_count, kRoles]
  T* features;            // [pair_count, kernel_count, window_count]; backward reads their gradient here
  float* d_columns = {};  // accumulated
  float* d_taps = {};     // accumulated on the CPU; CUDA writes one partial sum, shaped like `taps`, per block
  // CUDA only. The two pointers are the results of `group_pairs_by_node` in aggnn/ops/backends/ragged.py.
  const int64_t* pair_indices = {};  // [kRoles, pair_count]
  const int64_t* node_offsets = {};  // [kRoles, node_count + 1]
  int64_t vector_width = {};         // 1 or 2; must divide window_count and the tensors' addresses, in elements
  int64_t tile_count = {};           // blocks per node in backward: ceil(window_count / (kWarpSize * vector_width))
);

}  // namespace aggnn
