// Eq. 3 on gates in global memory, and the tiling over a node's subnodes that the factored cell also uses.
#pragma once

#include "activations.cuh"
#include "gemm.cuh"

namespace aggnn {

constexpr int kCellThreads = 128;

// A block processes 128 bytes of one node's H, sixteen rows at a time, so each thread holds one vector of each tensor.
template <typename T>
struct CellTile {
  using Params = LstmCellParams<T>;
  static constexpr int kThreadsPerRow = kCellThreads / kMmaSize, kColumns = kThreadsPerRow * kVectorSize<T>;
  using Sums = SharedTile<float, kMmaSize, kColumns>;

  int64_t node;
  int hidden_size, start, row, column;  // `start` is the block's first index in H; the thread has `row` and `column`

  AGGNN_DEVICE explicit CellTile(const Params& p) : hidden_size(int(p.hidden_size)) {
    BlockIndex block;
    start = block.pop_coordinate(ceil_div(hidden_size, kColumns)) * kColumns;
    node = block.outer;
    row = threadIdx.x / kThreadsPerRow;
    column = threadIdx.x % kThreadsPerRow * kVectorSize<T>;
  }

  // Returns this thread's vector of x[node, index, part], where x is [N, row_count, part_count, H]. Returns zeros if x
  // is null or index >= row_count.
  AGGNN_DEVICE Vector load_row(const T* x, int64_t row_count, int index, int part_count = 1, int part = 0) const {
    return load_vector(x + get_offset(row_count, index, part_count, part), x && index < row_count ? get_width() : 0);
  }

  AGGNN_DEVICE void store_row(Vector data, T* x, int64_t row_count, int index, int part_count = 1, int part = 0) const {
    store_vector(x + get_offset(row_count, index, part_count, part), x && index < row_count ? get_width() : 0, data);
  }

  // Sums `partials` over the sixteen rows of the block, and calls store_sum(index in H, sum) for each column.
  template <typename Function>
  AGGNN_DEVICE void reduce_rows(const FloatVector<T>& partials, Sums& shared, Function store_sum) const {
    partials.store_shared(&shared.data[row][column]);
    __syncthreads();
    const int thread = threadIdx.x;
    if (thread < kColumns && start + thread < hidden_size) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kMmaSize; ++i) sum += shared.data[i][thread];
      store_sum(start + thread, sum);
    }
  }

  AGGNN_DEVICE void store_pooled(const Params& p, const FloatVector<T>& partials, Sums& shared) const {
    if (!p.pooled) return;
    reduce_rows(partials, shared, [&](int i, float sum) { p.pooled[node * hidden_size + i] = T(sum / p.class_count); });
  }

  AGGNN_DEVICE static float get_pool_weight(const Params& p, int subnode) {
    return p.pooled && subnode < p.class_count ? p.pool[subnode] : 0.0f;
  }

  AGGNN_DEVICE int get_width() const { return hidden_size - start - column; }

  AGGNN_DEVICE int64_t get_offset(int64_t row_count, int index, int part_count, int part) const {
    return ((node * row_count + index) * part_count + part) * hidden_size + start + column;
  }
};

template <typename T, int kMinBlocks>
struct CellKernel : KernelTraits<LstmCellParams, T, kCellThreads, kMinBlocks> {
  static int64_t get_block_count(const LstmCellParams<T>& p) {
    return p.node_count * ceil_div(p.hidden_size, CellTile<T>::kColumns);
  }
};

// One thread's vectors of the four gates or of their biases.
template <typename T>
struct GateVectors {
  Vector vectors[kGates];

  AGGNN_DEVICE static GateVectors load_bias(const LstmCellParams<T>& p, const CellTile<T>& tile) {
    GateVectors bias;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      bias.vectors[gate] = load_vector(p.bias + gate * p.hidden_size + tile.start + tile.column, tile.get_width());
    }
    return bias;
  }

  AGGNN_DEVICE static GateVectors load_row(const T* gates, int64_t row_count, int index, const CellTile<T>& tile) {
    GateVectors row;
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) row.vectors[gate] = tile.load_row(gates, row_count, index, kGates, gate);
    return row;
  }

  AGGNN_DEVICE Gates<float> operator[](int i) const {
    return {FloatVector<T>(vectors[0]).x[i], FloatVector<T>(vectors[1]).x[i], FloatVector<T>(vectors[2]).x[i],
            FloatVector<T>(vectors[3]).x[i]};
  }
};

template <typename T>
struct lstm_cell_fwd_kernel : CellKernel<T, 3> {
  using Shared = typename CellTile<T>::Sums;

  AGGNN_DEVICE static void run_block(const LstmCellParams<T>& p, Shared& shared) {
    const CellTile<T> tile(p);
    const auto bias = GateVectors<T>::load_bias(p, tile);
    FloatVector<T> pooled;
#pragma unroll 1
    for (int subnode = tile.row; subnode < p.class_count; subnode += kMmaSize) {
      const auto gates = GateVectors<T>::load_row(p.gates, p.class_count, subnode, tile);
      const float pool_weight = tile.get_pool_weight(p, subnode);
      FloatVector<T> c(tile.load_row(p.c, p.class_count, subnode)), h;
#pragma unroll
      for (int i = 0; i < kVectorSize<T>; ++i) {
        const Cell<T> cell(gates[i] + bias[i], c.x[i]);
        c.x[i] = cell.c_next;
        h.x[i] = cell.compute_h_next();
      }
      tile.store_row(c.to_vector(), p.c_next, p.class_count, subnode);
      tile.store_row(h.to_vector(), p.h_next, p.class_count, subnode);
      pooled.add_scaled(pool_weight, h);
    }
    tile.store_pooled(p, pooled, shared);
  }
};

template <typename T>
struct lstm_cell_bwd_kernel : CellKernel<T, 2> {
  struct Shared {
    typename CellTile<T>::Sums d_bias[kGates];
  };

  AGGNN_DEVICE static void run_block(const LstmCellParams<T>& p, Shared& shared) {
    const CellTile<T> tile(p);
    const auto bias = GateVectors<T>::load_bias(p, tile);
    const Vector d_pooled = tile.load_row(p.pooled, 1, 0);
    FloatVector<T> d_bias[kGates];
#pragma unroll 1
    for (int subnode = tile.row; subnode < p.class_count; subnode += kMmaSize) {
      const auto gates = GateVectors<T>::load_row(p.gates, p.class_count, subnode, tile);
      const Vector vectors[] = {tile.load_row(p.c, p.class_count, subnode),
                                tile.load_row(p.c_next, p.class_count, subnode),
                                tile.load_row(p.h_next, p.class_count, subnode)};
      FloatVector<T> c(vectors[0]), d_c(vectors[1]), d_h(vectors[2]), d_gates[kGates];
      d_h.add_scaled(tile.get_pool_weight(p, subnode) / float(p.class_count), FloatVector<T>(d_pooled));
#pragma unroll
      for (int i = 0; i < kVectorSize<T>; ++i) {
        const Gates<float> d = Cell<T>(gates[i] + bias[i], c.x[i]).compute_gradient(d_h.x[i], d_c.x[i]);
        d_gates[0].x[i] = d.i, d_gates[1].x[i] = d.f, d_gates[2].x[i] = d.g, d_gates[3].x[i] = d.o;
      }
      tile.store_row(d_c.to_vector(), p.d_c, p.class_count, subnode);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        tile.store_row(d_gates[gate].to_vector(), p.d_gates, p.class_count, subnode, kGates, gate);
        d_bias[gate].add_scaled(1.0f, d_gates[gate]);
      }
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      float* out = p.d_bias + (tile.node * kGates + gate) * p.hidden_size;
      tile.reduce_rows(d_bias[gate], shared.d_bias[gate], [&](int index, float sum) { out[index] = sum; });
    }
  }
};

}  // namespace aggnn
