// Eq. 4: the node mix with its two gradients, and the class mix.
#pragma once

#include "batch_layout.h"
#include "gemm.h"
#include "parallel.h"

namespace aggnn::cpu {

// A task processes one strip of one row of all the nodes of an image.
template <typename T>
struct NodeMixTask : StripTask {
  const NodeMixParams<T>& p;
  const Segment segment = get_segment(p.layout, item / p.row_count);

  NodeMixTask(const NodeMixParams<T>& p, int64_t index) : StripTask(index, p.hidden_size), p(p) {}

  template <typename U>
  StripView<U> make_view(U* tensor, int64_t part_count = 1, int part = 0) const {
    const int64_t row = (segment.start * p.row_count + item % p.row_count) * part_count + part;
    return {tensor, row * p.hidden_size + start, p.row_count * part_count * p.hidden_size, width};
  }

  MatrixView get_attention(int direction) const {
    return {p.attention + get_row_offset(p.layout, direction, segment.start), p.layout.max_nodes, 1};
  }
};

template <typename T>
void node_mix_fwd_kernel(const NodeMixParams<T>& p, ThreadPool pool) {
  const int64_t x_size = p.layout.node_count * p.row_count * p.hidden_size;
  if (!has_valid_offsets(p.layout)) return fill_nan(p.mixed, p.part_count * x_size);
  const int64_t task_count = StripTask::count_tasks(p.layout.image_count * p.row_count, p.hidden_size);
  pool.run_tasks(task_count, 2 * get_max_segment_size(p.layout), [&](int64_t index, Strip* x) {
    const NodeMixTask<T> task(p, index);
    const int64_t n = task.segment.size;
    task.make_view(p.x).load_rows(n, x);
    for (int part = 0; part < p.part_count; ++part) {
      if (part < 2) compute_gemm(task.get_attention(part), n, n, x, task.width, x + n);
      task.make_view(p.mixed, p.part_count, part).store_rows(n, part < 2 ? x + n : x);
    }
  });
}

// Computes d_logits[d, i, k] = d_mixed[i, :, d] . x[segment.start + k] for one tile: kTileRows queries from
// query_start on, where a query is 2 * i + d, and kVectors keys k from key_start on.
template <typename T>
void compute_weight_gradient_tile(const NodeMixParams<T>& p, Segment segment, int64_t query_start, int64_t key_start) {
  // Indices past the end of the image are clamped.
  const auto get_query = [&](int i) { return std::min(query_start + i, 2 * (segment.start + segment.size) - 1); };
  const auto get_key = [&](int j) { return std::min(key_start + j, segment.size - 1); };
  const int64_t size = p.hidden_size, tail_start = size / kLanes * kLanes;
  Vector sums[kTileRows][kVectors] = {};
  for (int64_t row = 0; row < p.row_count; ++row) {
    const T *a[kTileRows], *b[kVectors];
    for (int i = 0; i < kTileRows; ++i) {
      a[i] = p.mixed + ((get_query(i) / 2 * p.row_count + row) * p.part_count + get_query(i) % 2) * size;
    }
    for (int j = 0; j < kVectors; ++j) b[j] = p.x + ((segment.start + get_key(j)) * p.row_count + row) * size;
    Vector row_sums[kTileRows][kVectors] = {};
    const auto add_terms = [&](auto load_operand) __attribute__((always_inline)) {
      Vector d_mixed[kTileRows];
      AGGNN_UNROLL for (int i = 0; i < kTileRows; ++i) d_mixed[i] = load_operand(a[i]);
      AGGNN_UNROLL for (int j = 0; j < kVectors; ++j) {
        const Vector x = load_operand(b[j]);
        AGGNN_UNROLL for (int i = 0; i < kTileRows; ++i) row_sums[i][j] += d_mixed[i] * x;
      }
    };
    for (int64_t k = 0; k < tail_start; k += kLanes) add_terms([&](const T* x) { return load_vector(x + k); });
    if (tail_start < size) add_terms([&](const T* x) { return load_masked(x + tail_start, size - tail_start).v[0]; });
    AGGNN_UNROLL for (int i = 0; i < kTileRows; ++i) {
      AGGNN_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] += row_sums[i][j];
    }
  }
  for (int i = 0; i < kTileRows; ++i) {
    for (int j = 0; j < kVectors; ++j) {
      p.d_logits[get_row_offset(p.layout, get_query(i) % 2, get_query(i) / 2) + get_key(j)] = sum_lanes(sums[i][j]);
    }
  }
}

// There is one task per query. The first query of each tile computes the tile's rows, and the others return.
template <typename T>
void attention_logits_bwd_kernel(const NodeMixParams<T>& p, ThreadPool pool) {
  pool.run_tasks(2 * p.layout.node_count, 0, [&](int64_t start, Strip*) {
    const Segment segment = find_segment(p.layout, start / 2);
    if ((start - 2 * segment.start) % kTileRows) return;
    for (int64_t k = 0; k < segment.size; k += kVectors) compute_weight_gradient_tile(p, segment, start, k);
    for (int64_t query = start; query < std::min(start + kTileRows, 2 * (segment.start + segment.size)); ++query) {
      const float* const weights = p.attention + get_row_offset(p.layout, query % 2, query / 2);
      float* const d = p.d_logits + get_row_offset(p.layout, query % 2, query / 2);
      // The rounded weights do not sum to exactly 1. Normalizing `mean` keeps the sum of the row's gradients at zero.
      double mean = 0, weight_sum = 0;
      for (int64_t k = 0; k < segment.size; ++k) mean += double(weights[k]) * d[k], weight_sum += weights[k];
      mean /= weight_sum;
      for (int64_t k = 0; k < p.layout.max_nodes; ++k) d[k] = weights[k] == 0 ? 0.0f : weights[k] * float(d[k] - mean);
    }
  });
}

template <typename T>
void node_mix_bwd_kernel(const NodeMixParams<T>& p, ThreadPool pool) {
  if (!has_valid_offsets(p.layout)) {
    fill_nan(p.d_logits, get_row_offset(p.layout, 2, 0));
    return fill_nan(p.d_x, p.layout.node_count * p.row_count * p.hidden_size);
  }
  const int64_t task_count = StripTask::count_tasks(p.layout.image_count * p.row_count, p.hidden_size);
  pool.run_tasks(task_count, 2 * get_max_segment_size(p.layout), [&](int64_t index, Strip* d_x) {
    const NodeMixTask<T> task(p, index);
    const int64_t n = task.segment.size;
    (p.part_count == 3 ? task.make_view(p.mixed, 3, 2) : task.make_view(p.d_x)).load_rows(n, d_x);
    for (int direction = 0; direction < 2; ++direction) {
      task.make_view(p.mixed, p.part_count, direction).load_rows(n, d_x + n);
      compute_gemm(task.get_attention(direction).to_transposed(), n, n, d_x + n, task.width, d_x, true);
    }
    task.make_view(p.d_x).store_rows(n, d_x);
  });
  if (p.d_logits) attention_logits_bwd_kernel(p, pool);
}

// A task processes one strip of one node in one direction. With p.transposed, this is also the backward kernel.
template <typename T>
void class_mix_fwd_kernel(const ClassMixParams<T, float>& p, ThreadPool pool) {
  const int64_t task_count = StripTask::count_tasks(2 * p.node_count, p.hidden_size);
  pool.run_tasks(task_count, 2 * p.class_count, [&](int64_t index, Strip* x) {
    const StripTask task(index, p.hidden_size);
    const int64_t direction = task.item % 2;
    const int64_t offset = (task.item / 2 * p.class_count * 2 + direction) * p.hidden_size + task.start;
    const MatrixView mix = {p.mixes + (direction ^ p.transposed) * p.padded_count * p.padded_count, p.padded_count, 1};
    StripView(p.x, offset, 2 * p.hidden_size, task.width).load_rows(p.class_count, x);
    compute_gemm(mix, p.class_count, p.class_count, x, task.width, x + p.class_count);
    StripView(p.out, offset, 2 * p.hidden_size, task.width).store_rows(p.class_count, x + p.class_count);
  });
}

}  // namespace aggnn::cpu
