// Eq. 3 and its gradient, on gates that are in memory or are computed from their factors.
//
// A task processes one strip of one node's H, and iterates over the subnodes in chunks. A chunk's gates, h and their
// gradients stay in the workspace, so the only memory traffic of a factored cell is c and the factors.
#pragma once

#include "activations.h"
#include "gemm.h"
#include "parallel.h"

namespace aggnn::cpu {

constexpr int64_t kChunkSize = 48;

template <typename T>
using CellParams = LstmCellParams<T, float>;

// One task's strips of the tensors.
template <typename T>
struct CellViews {
  const CellParams<T>& p;
  const StripTask task;
  // Gate g of row k is at index 4k + g.
  const StripView<const T> gates = make_view(p.gates, kGates * p.depth), c = make_view(p.c, p.class_count);
  const StripView<T> h_next = make_view(p.h_next, p.write ? p.rank : p.class_count);
  const StripView<T> c_next = make_view(p.c_next, p.class_count);

  CellViews(const CellParams<T>& p, int64_t task_index) : p(p), task(task_index, p.hidden_size) {}

  template <typename U>
  StripView<U> make_view(U* tensor, int64_t row_count) const {
    return {tensor, task.item * row_count * p.hidden_size + task.start, p.hidden_size, task.width};
  }

  AGGNN_INLINE void prefetch_gates(int64_t row) const {
    AGGNN_UNROLL for (int gate = 0; gate < kGates; ++gate) gates.prefetch_row(kGates * row + gate);
  }

  AGGNN_INLINE void prefetch_subnode(int64_t subnode) const {
    c.prefetch_row(subnode);
    c_next.prefetch_row(subnode);
    if (!p.write) h_next.prefetch_row(subnode);
    if (!p.read) prefetch_gates(subnode);
  }
};

// What forward and backward share: the workspace layout, and the computation of each subnode's cell.
template <typename T>
struct CellTask : CellViews<T> {
  using CellViews<T>::p;

  const CellViews<T> next_task;
  const MatrixView read = {p.read, p.basis_width, 1}, write = {p.write, p.basis_width, 1};
  Strip* const chunk;                                   // [4, kChunkSize]: the gates, later their gradient
  Strip* const h = chunk + kGates * kChunkSize;         // [kChunkSize]: h, or its gradient
  Strip* const z = h + kChunkSize;                      // [rank]: write.T @ h, or its gradient
  Strip* const factors = z + p.rank;                    // [4, depth]
  Strip* const d_factors = factors + kGates * p.depth;  // [4, depth]
  const int64_t width = this->task.width;
  Gates<Strip> bias;

  static int64_t count_tasks(const CellParams<T>& p) { return StripTask::count_tasks(p.node_count, p.hidden_size); }

  static int64_t get_workspace_size(const CellParams<T>& p) {
    return (kGates + 1) * kChunkSize + p.rank + 2 * kGates * p.depth;
  }

  CellTask(const CellParams<T>& params, int64_t index, Strip* workspace)
      : CellViews<T>(params, index), next_task(p, std::min(index + 1, count_tasks(p) - 1)), chunk(workspace) {
    const StripView<const T> biases(p.bias, this->task.start, p.hidden_size, width);
    bias = {biases.load_row(0), biases.load_row(1), biases.load_row(2), biases.load_row(3)};
    if (p.read) load_gates(0, p.depth, factors, p.depth);
  }

  void load_gates(int64_t start, int64_t count, Strip* out, int64_t stride) const {
    for (int64_t row = 0; row < count; ++row) {
      for (int g = 0; g < kGates; ++g) out[g * stride + row] = this->gates.load_row(kGates * (start + row) + g);
    }
  }

  void store_gate_gradient(int64_t start, int64_t count, const Strip* values, int64_t stride) const {
    const StripView<T> d_gates = this->make_view(p.d_gates, kGates * p.depth);
    for (int64_t row = 0; row < count; ++row) {
      for (int g = 0; g < kGates; ++g) d_gates.store_row(kGates * (start + row) + g, values[g * stride + row]);
    }
  }

  // Fills `chunk` with the gates of subnodes [start, start + count), without the bias.
  void fill_chunk(int64_t start, int64_t count) const {
    if (!p.read) return load_gates(start, count, chunk, kChunkSize);
    for (int g = 0; g < kGates; ++g) {
      compute_gemm(read.slice_from(start, 0), count, p.depth, factors + g * p.depth, width, chunk + g * kChunkSize);
    }
  }

  // Also prefetches the same row of the next chunk, and one row of the next task's factors.
  AGGNN_INLINE LstmCell<Activations> compute_cell(int64_t start, int64_t row) const {
    const int64_t subnode = start + row, next = subnode + std::min(kChunkSize, p.class_count);
    next < p.class_count ? this->prefetch_subnode(next) : next_task.prefetch_subnode(next - p.class_count);
    if (p.read && subnode < p.depth) next_task.prefetch_gates(subnode);
    const Strip* const x = chunk + row;
    return {Gates<Strip>{x[0], x[kChunkSize], x[2 * kChunkSize], x[3 * kChunkSize]} + bias, this->c.load_row(subnode)};
  }
};

template <typename T>
void lstm_cell_fwd_kernel(const CellParams<T>& p, ThreadPool pool) {
  pool.run_tasks(CellTask<T>::count_tasks(p), CellTask<T>::get_workspace_size(p), [&](int64_t index, Strip* workspace) {
    const CellTask<T> task(p, index, workspace);
    Strip pooled = {};
    for (int64_t start = 0; start < p.class_count; start += kChunkSize) {
      const int64_t count = std::min(kChunkSize, p.class_count - start);
      task.fill_chunk(start, count);
      for (int64_t row = 0; row < count; ++row) {
        const auto cell = task.compute_cell(start, row);
        task.c_next.store_row(start + row, cell.c_next);
        task.h[row] = cell.compute_h_next();
        if (!p.write) task.h_next.store_row(start + row, task.h[row]);
      }
      if (p.write) {
        compute_gemm(task.write.slice_from(start, 0).to_transposed(), p.rank, count, task.h, task.width, task.z, start);
      }
      if (p.pooled) pooled = pooled + compute_weighted_sum(p.pool + start, 1, count, task.h);
    }
    for (int64_t k = 0; k < p.rank; ++k) task.h_next.store_row(k, task.z[k] / float(p.class_count));
    if (p.pooled) task.make_view(p.pooled, 1).store_row(0, pooled / float(p.class_count));
  });
}

template <typename T>
void lstm_cell_bwd_kernel(const CellParams<T>& p, ThreadPool pool) {
  pool.run_tasks(CellTask<T>::count_tasks(p), CellTask<T>::get_workspace_size(p), [&](int64_t index, Strip* workspace) {
    const CellTask<T> task(p, index, workspace);
    const StripView<T> d_c_out = task.make_view(p.d_c, p.class_count);
    const Strip d_pooled = task.make_view(p.pooled, 1).load_row(0) / float(p.class_count);
    for (int64_t k = 0; k < p.rank; ++k) task.z[k] = task.h_next.load_row(k) / float(p.class_count);
    Strip d_bias[kGates] = {};
    for (int64_t start = 0; start < p.class_count; start += kChunkSize) {
      const int64_t count = std::min(kChunkSize, p.class_count - start);
      task.fill_chunk(start, count);
      if (p.write) compute_gemm(task.write.slice_from(start, 0), count, p.rank, task.z, task.width, task.h);
      for (int64_t row = 0; row < count; ++row) {
        const auto cell = task.compute_cell(start, row);
        Strip d_h = p.write ? task.h[row] : task.h_next.load_row(start + row), d_c = task.c_next.load_row(start + row);
        if (p.pooled) d_h = d_h + p.pool[start + row] * d_pooled;
        const Gates<Strip> d = cell.compute_gradient(d_h, d_c);
        d_c_out.store_row(start + row, d_c);
        Strip* const d_gates = task.chunk + row;
        d_gates[0] = d.i, d_gates[kChunkSize] = d.f, d_gates[2 * kChunkSize] = d.g, d_gates[3 * kChunkSize] = d.o;
      }
      for (int g = 0; g < kGates; ++g) {
        static constexpr float kOne = 1;
        const Strip* d_gates = task.chunk + g * kChunkSize;
        if (p.read) {
          const MatrixView read = task.read.slice_from(start, 0).to_transposed();
          compute_gemm(read, p.depth, count, d_gates, task.width, task.d_factors + g * p.depth, start);
        } else {
          d_bias[g] = d_bias[g] + compute_weighted_sum(&kOne, 0, count, d_gates);
        }
      }
      if (!p.read) task.store_gate_gradient(start, count, task.chunk, kChunkSize);
    }
    if (p.read) task.store_gate_gradient(0, p.depth, task.d_factors, p.depth);
    for (int g = 0; g < kGates; ++g) {
      task.make_view(p.d_bias, kGates).store_row(g, p.read ? task.d_factors[g * p.depth + kOnesColumn] : d_bias[g]);
    }
  });
}

}  // namespace aggnn::cpu
