// Eq. 5: the softmax over each image's nodes, in both directions, of input scores or of pairwise scores.
#pragma once

#include "activations.cuh"
#include "batch_layout.cuh"

namespace aggnn {

// Fills `row` with the softmax of get_logit(k) over the nodes k != self of `segment`, and the rest with zeros.
// `row` also holds the intermediate values: each lane reads back only what it wrote.
template <typename Function>
AGGNN_DEVICE void compute_softmax(float* row, int max_nodes, Segment segment, int self, int lane, Function get_logit) {
  float max_logit = -INFINITY;
  for (int k = lane; k < segment.size; k += kWarpSize) {
    if (k != self) max_logit = fmaxf(max_logit, row[k] = get_logit(k));
  }
  max_logit = reduce_warp_max(max_logit);
  if (max_logit == -INFINITY) max_logit = 0.0f;  // a row of -inf gives zero attention
  float sum = 0.0f;
  for (int k = lane; k < segment.size; k += kWarpSize) {
    if (k != self) sum += row[k] = expf(row[k] - max_logit);
  }
  sum = reduce_warp_sum(sum);
  if (sum == 0.0f) sum = 1.0f;
  const float padding = segment.size > 0 ? 0.0f : get_nan();
  for (int k = lane; k < max_nodes; k += kWarpSize) row[k] = k < segment.size && k != self ? row[k] / sum : padding;
}

// Returns the gradient of the score of the edge from `node` to node k of `segment` (role 0), or of its reverse.
AGGNN_DEVICE float get_score_gradient(const float* d_logits, const BatchLayout& layout, Segment segment, int64_t node,
                                      int role, int k) {
  return d_logits[get_row_offset(layout, role, node) + k] +
         d_logits[get_row_offset(layout, 1 - role, segment.start + k) + node - segment.start];
}

template <typename T>
struct SoftmaxParams AGGNN_FIELDS(
  BatchLayout layout;
  T* scores;         // [N, S]; backward writes their gradient here
  float* attention;  // [2, N, S]; backward reads the gradient of the logits here
);

template <typename T>
struct softmax_fwd_kernel : NodeKernel<softmax_fwd_kernel<T>, SoftmaxParams, T, 2> {
  AGGNN_DEVICE static void process_node(const SoftmaxParams<T>& p, int64_t node, int role, Segment segment, int lane) {
    const int self = int(node - segment.start);
    const int64_t max_nodes = p.layout.max_nodes, stride = role == 0 ? 1 : max_nodes;
    const T* scores = p.scores + (role == 0 ? node * max_nodes : segment.start * max_nodes + self);
    compute_softmax(p.attention + get_row_offset(p.layout, role, node), int(max_nodes), segment, self, lane,
                    [&](int k) { return float(scores[k * stride]); });
  }
};

template <typename T>
struct softmax_bwd_kernel : NodeKernel<softmax_bwd_kernel<T>, SoftmaxParams, T, 1> {
  AGGNN_DEVICE static void process_node(const SoftmaxParams<T>& p, int64_t node, int, Segment segment, int lane) {
    const float padding = segment.size > 0 ? 0.0f : get_nan();
    for (int k = lane; k < p.layout.max_nodes; k += kWarpSize) {
      const float d_score = k < segment.size ? get_score_gradient(p.attention, p.layout, segment, node, 0, k) : padding;
      p.scores[node * p.layout.max_nodes + k] = T(d_score);
    }
  }
};

// The [n, n, 64] hidden activations are never stored: each direction, and the backward kernel, recomputes them.
template <typename T>
struct pair_attention_fwd_kernel : NodeKernel<pair_attention_fwd_kernel<T>, PairAttentionParams, T, 2> {
  using Params = PairAttentionParams<T>;

  AGGNN_DEVICE static void process_node(const Params& p, int64_t node, int role, Segment segment, int lane) {
    const T* self = p.projection + (2 * node + role) * kAttentionWidth;
    const auto compute_score = [&](int k) {
      const T* other = p.projection + (2 * (segment.start + k) + 1 - role) * kAttentionWidth;
      FloatVector<T> sums;
#pragma unroll 1
      for (int j = 0; j < kAttentionWidth; j += kVectorSize<T>) {
        const Vector vectors[] = {load_vector(self + j, kVectorSize<T>), load_vector(other + j, kVectorSize<T>),
                                  load_vector(p.vector + j, kVectorSize<T>)};
        const FloatVector<T> a(vectors[0]), b(vectors[1]), weights(vectors[2]);
#pragma unroll
        for (int i = 0; i < kVectorSize<T>; ++i) sums.x[i] += weights.x[i] * Activations<T>::tanh(a.x[i] + b.x[i]);
      }
      float score = 0.0f;
#pragma unroll
      for (int i = 0; i < kVectorSize<T>; ++i) score += sums.x[i];
      return score;
    };
    compute_softmax(p.attention + get_row_offset(p.layout, role, node), int(p.layout.max_nodes), segment,
                    int(node - segment.start), lane, compute_score);
  }
};

// Each node gathers its gradient, as a subject and as an object, so that no scatter is needed.
template <typename T>
struct pair_attention_bwd_kernel : NodeKernel<pair_attention_bwd_kernel<T>, PairAttentionParams, T, 2> {
  using Params = PairAttentionParams<T>;

  AGGNN_DEVICE static void process_node(const Params& p, int64_t node, int role, Segment segment, int lane) {
#pragma unroll 1
    for (int j = lane; j < kAttentionWidth; j += kWarpSize) {
      const int64_t index = (2 * node + role) * kAttentionWidth + j;
      const float self = float(p.projection[index]);
      const T* others = p.projection + (2 * segment.start + 1 - role) * kAttentionWidth + j;
      float d_self = segment.size > 0 ? 0.0f : get_nan(), d_vector = d_self;
#pragma unroll 4
      for (int k = 0; k < segment.size; ++k) {
        const float d_score = get_score_gradient(p.d_logits, p.layout, segment, node, role, k);
        const float hidden = Activations<T>::tanh(self + float(others[int64_t(k) * 2 * kAttentionWidth]));
        d_self += d_score * (1.0f - hidden * hidden);
        d_vector += d_score * hidden;
      }
      p.d_projection[index] = T(d_self * float(p.vector[j]));
      if (role == 0) p.d_vector[node * kAttentionWidth + j] = d_vector;
    }
  }
};

}  // namespace aggnn
