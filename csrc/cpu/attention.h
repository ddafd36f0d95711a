// Eq. 5: the pairwise scores with their softmax, and the gradient. A task processes one node in one direction.
#pragma once

#include "activations.h"
#include "batch_layout.h"
#include "parallel.h"

namespace aggnn::cpu {

// Returns the strip at `start` of the hidden activations between `node`, which has `role`, and `other`.
template <typename T>
AGGNN_INLINE Strip compute_hidden(const T* projection, int64_t node, int role, int64_t other, int64_t start) {
  return Activations::tanh(load_strip(projection + (2 * node + role) * kAttentionWidth + start) +
                           load_strip(projection + (2 * other + 1 - role) * kAttentionWidth + start));
}

template <typename T>
void pair_attention_fwd_kernel(const PairAttentionParams<T>& p, ThreadPool pool) {
  if (!has_valid_offsets(p.layout)) return fill_nan(p.attention, get_row_offset(p.layout, 2, 0));
  const int64_t workspace_size = ceil_div(2 * get_max_segment_size(p.layout), kStripSize);
  pool.run_tasks(2 * p.layout.node_count, workspace_size, [&](int64_t task, Strip* workspace) {
    const int64_t node = task / 2, role = task % 2;
    const auto [first_node, n] = find_segment(p.layout, node);
    float* const row = p.attention + get_row_offset(p.layout, role, node);
    std::fill_n(row, p.layout.max_nodes, 0.0f);
    if (n == 1) return;
    double* const scores = reinterpret_cast<double*>(workspace);
    for (int64_t k = 0; k < n; ++k) {
      scores[k] = first_node + k == node ? -INFINITY : 0;
      for (int64_t i = 0; i < kAttentionWidth; i += kStripSize) {
        const Strip terms = load_strip(p.vector + i) * compute_hidden(p.projection, node, role, first_node + k, i);
        scores[k] += sum_lanes(terms.v[0] + terms.v[1]) + sum_lanes(terms.v[2] + terms.v[3]);
      }
    }
    const double max_score = *std::max_element(scores, scores + n);
    double sum = 0;
    for (int64_t k = 0; k < n; ++k) sum += scores[k] = std::exp(scores[k] - max_score);
    for (int64_t k = 0; k < n; ++k) row[k] = first_node + k == node ? 0.0f : float(scores[k] / sum);
  });
}

template <typename T>
void pair_attention_bwd_kernel(const PairAttentionParams<T>& p, ThreadPool pool) {
  if (!has_valid_offsets(p.layout)) {
    fill_nan(p.d_projection, p.layout.node_count * 2 * kAttentionWidth);
    return fill_nan(p.d_vector, p.layout.node_count * kAttentionWidth);
  }
  pool.run_tasks(2 * p.layout.node_count, 0, [&](int64_t task, Strip*) {
    const int64_t node = task / 2, role = task % 2;
    const auto [first_node, n] = find_segment(p.layout, node);
    for (int64_t i = 0; i < kAttentionWidth; i += kStripSize) {
      Strip d_vector = {}, d_self = {};
      for (int64_t other = first_node; other < first_node + n; ++other) {
        if (other == node) continue;
        const float d_score = p.d_logits[get_row_offset(p.layout, role, node) + other - first_node] +
                              p.d_logits[get_row_offset(p.layout, 1 - role, other) + node - first_node];
        const Strip hidden = compute_hidden(p.projection, node, role, other, i);
        d_vector = d_vector + d_score * hidden;
        d_self = d_self + d_score * (1.0f - hidden * hidden);
      }
      store_masked(p.d_projection + task * kAttentionWidth + i, kStripSize, d_self * load_strip(p.vector + i));
      if (role == 0) store_masked(p.d_vector + node * kAttentionWidth + i, kStripSize, d_vector);
    }
  });
}

}  // namespace aggnn::cpu
