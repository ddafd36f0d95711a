// The factored cell on tensor cores, for 16-bit types and rank <= 16. It fuses gates = read @ factors, the LSTM cell,
// and z = write.T @ h / C, so that neither the gates nor h are stored in global memory.
//
// A block processes 64 columns of one node, and iterates over its subnodes sixteen at a time. Each of its four warps
// has sixteen columns of all four gates, so no reduction crosses warps. A warp's factors stay in registers: Turing's
// register file is four times the size of its shared memory.
#pragma once

#include "lstm_cell.cuh"

namespace aggnn {

constexpr int kFactorFragments = 3, kMaxDepth = kFactorFragments * kMmaSize;

template <typename T>
using StateTile = SharedTile<T, kMmaSize, CellTile<T>::kColumns>;

template <typename T>
struct FactoredShared {
  StateTile<T> basis;  // sixteen rows of `read`, and from column kMaxDepth on of `write`
  StateTile<T> c;
  union {
    StateTile<T> gates[kGates];          // staging for the factors; in backward, later the gradient of the gates
    typename CellTile<T>::Sums sums[2];  // in forward, later z and the pooled state
  };
  Gates<float> bias[CellTile<T>::kColumns];
  SharedTile<float, kMmaSize, kMmaSize> offset_table;
};

// The computation of the gates, which forward and backward share.
template <typename T>
struct FactoredBlock {
  using Shared = FactoredShared<T>;
  using Tile = StateTile<T>;
  static constexpr int kStride = Tile::kStride;

  const LstmCellParams<T>& p;
  const CellTile<T> tile;
  const int warp_column = threadIdx.x / kWarpSize * kMmaSize;
  FragmentB<T> factors[kFactorFragments][kGates];
  // The offset in a Tile of each fragment element of this lane. WMMA leaves the mapping unspecified, so it is found by
  // loading a matrix of offsets. With it, the gates need no round trip through shared memory.
  int offsets[kFragmentSize];

  AGGNN_DEVICE FactoredBlock(const LstmCellParams<T>& p, Shared& shared) : p(p), tile(p) {
    GateVectors<T> factor_rows[kFactorFragments];
#pragma unroll
    for (int k = 0; k < kFactorFragments; ++k) {
      factor_rows[k] = GateVectors<T>::load_row(p.gates, p.depth, k * kMmaSize + tile.row, tile);
    }
    if (tile.row == 0) {
      const auto bias = GateVectors<T>::load_bias(p, tile);
#pragma unroll
      for (int i = 0; i < kVectorSize<T>; ++i) shared.bias[tile.column + i] = bias[i];
    }
    for (int i = threadIdx.x; i < kMmaSize * kMmaSize; i += kCellThreads) {
      shared.offset_table.data[i / kMmaSize][i % kMmaSize] = float(i / kMmaSize * kStride + i % kMmaSize);
    }
#pragma unroll
    for (int k = 0; k < kFactorFragments; ++k) {
      if (!has_fragment(k)) continue;
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) get_vector(shared.gates[gate]) = factor_rows[k].vectors[gate];
      __syncthreads();
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) load_fragment(factors[k][gate], shared.gates[gate]);
      __syncthreads();
    }
    Accumulator mapping;
    wmma::load_matrix_sync(mapping, shared.offset_table.data[0], shared.offset_table.kStride, wmma::mem_row_major);
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) offsets[e] = int(mapping.x[e]) + warp_column;
  }

  // The first step has depth 3, and skips two of the three fragments.
  AGGNN_DEVICE bool has_fragment(int k) const { return k == 0 || k * kMmaSize < p.depth; }

  // Access this thread's vector, this lane's fragment element e, and this warp's sixteen columns of x.
  AGGNN_DEVICE Vector& get_vector(Tile& x) const { return view_as_vector(x.data[tile.row][tile.column]); }
  AGGNN_DEVICE T& get_element(Tile& x, int e) const { return reinterpret_cast<T*>(&x)[offsets[e]]; }
  AGGNN_DEVICE void load_fragment(FragmentB<T>& fragment, const Tile& x) const {
    wmma::load_matrix_sync(fragment, &x.data[0][warp_column], kStride);
  }

  AGGNN_DEVICE Vector load_basis(int subnode) const {
    const bool is_read = tile.column < kMaxDepth;
    const T* basis = is_read ? p.read : p.write;
    const int column = is_read ? tile.column : tile.column - kMaxDepth;
    const bool is_in_bounds = basis && subnode < p.class_count && column < p.basis_width;
    return load_vector(basis + subnode * p.basis_width + column, is_in_bounds ? kVectorSize<T> : 0);
  }

  // Computes gates = read @ factors, without the bias, for the sixteen subnodes in shared.basis.
  AGGNN_DEVICE void compute_gates(const Shared& shared, Accumulator (&gates)[kGates]) const {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) wmma::fill_fragment(gates[gate], 0.0f);
#pragma unroll
    for (int k = 0; k < kFactorFragments; ++k) {
      if (!has_fragment(k)) continue;
      FragmentA<T> read;
      wmma::load_matrix_sync(read, &shared.basis.data[0][k * kMmaSize], kStride);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) wmma::mma_sync(gates[gate], read, factors[k][gate], gates[gate]);
    }
  }

  AGGNN_DEVICE Cell<T> compute_cell(Shared& shared, const Accumulator (&gates)[kGates], int e) const {
    const Gates<float> values = {gates[0].x[e], gates[1].x[e], gates[2].x[e], gates[3].x[e]};
    return Cell<T>(values + shared.bias[unsigned(offsets[e]) % kStride], float(get_element(shared.c, e)));
  }

  // Rounds `values` to `T`. Call it after all eight cells: a store between two cells would serialize them.
  AGGNN_DEVICE void store_fragment(Tile& x, const Accumulator& values) const {
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) get_element(x, e) = T(values.x[e]);
  }

  // Stores `values` in this warp's columns of `sums`, in fp32.
  AGGNN_DEVICE void store_sums(typename CellTile<T>::Sums& sums, const Accumulator& values) const {
    wmma::store_matrix_sync(&sums.data[0][warp_column], values, sums.kStride, wmma::mem_row_major);
  }
};

template <typename T>
struct factored_cell_fwd_kernel : CellKernel<T, 3> {
  struct Shared : FactoredShared<T> {
    StateTile<T> h;
  };

  AGGNN_DEVICE static void run_block(const LstmCellParams<T>& p, Shared& shared) {
    const FactoredBlock<T> block(p, shared);
    const CellTile<T>& tile = block.tile;
    const int class_count = int(p.class_count);
    Accumulator z;
    wmma::fill_fragment(z, 0.0f);
    FloatVector<T> pooled;
    Vector basis = block.load_basis(tile.row), c = tile.load_row(p.c, class_count, tile.row);
#pragma unroll 1
    for (int subnode = tile.row; subnode - tile.row < class_count; subnode += kMmaSize) {
      block.get_vector(shared.basis) = basis;
      block.get_vector(shared.c) = c;
      __syncthreads();
      basis = block.load_basis(subnode + kMmaSize);
      c = tile.load_row(p.c, class_count, subnode + kMmaSize);
      const float pool_weight = tile.get_pool_weight(p, subnode);

      Accumulator gates[kGates], c_next, h_next;
      block.compute_gates(shared, gates);
#pragma unroll
      for (int e = 0; e < kFragmentSize; ++e) {
        const Cell<T> cell = block.compute_cell(shared, gates, e);
        c_next.x[e] = cell.c_next;
        h_next.x[e] = cell.compute_h_next();
      }
      block.store_fragment(shared.c, c_next);
      block.store_fragment(shared.h, h_next);
      if (p.write) {
        __syncwarp();
        FragmentA<T, wmma::col_major> write;
        FragmentB<T> h;
        wmma::load_matrix_sync(write, &shared.basis.data[0][kMaxDepth], block.kStride);
        block.load_fragment(h, shared.h);
        wmma::mma_sync(z, write, h, z);
      }
      __syncthreads();
      const Vector h = block.get_vector(shared.h);
      tile.store_row(block.get_vector(shared.c), p.c_next, class_count, subnode);
      if (!p.write) tile.store_row(h, p.h_next, class_count, subnode);
      pooled.add_scaled(pool_weight, FloatVector<T>(h));
    }
    if (p.write) {
      block.store_sums(shared.sums[0], z);
      __syncthreads();
      FloatVector<T> mean;
      mean.add_scaled(1.0f / float(class_count), FloatVector<T>(&shared.sums[0].data[tile.row][tile.column]));
      tile.store_row(mean.to_vector(), p.h_next, p.rank, tile.row);
    }
    tile.store_pooled(p, pooled, shared.sums[1]);
  }
};

// Recomputes the gates, and accumulates d_factors = read.T @ d_gates in registers.
template <typename T>
struct factored_cell_bwd_kernel : CellKernel<T, 2> {
  using Params = LstmCellParams<T>;
  using Block = FactoredBlock<T>;
  using Sums = typename CellTile<T>::Sums;
  using Fragments = Accumulator[kFactorFragments][kGates];

  struct LoopShared : FactoredShared<T> {
    StateTile<T> d_c, d_z;
    Sums d_h;  // scaled by C, and without the contribution of d_z
  };

  union Shared {
    LoopShared loop;
    Sums d_factors[kGates];
  };

  AGGNN_DEVICE static void run_block(const Params& p, Shared& shared) {
    const Block block(p, shared.loop);
    Fragments d_factors;
#pragma unroll
    for (int i = 0; i < kFactorFragments * kGates; ++i) wmma::fill_fragment(d_factors[i / kGates][i % kGates], 0.0f);
    process_subnodes(p, block, shared.loop, d_factors);
#pragma unroll
    for (int k = 0; k < kFactorFragments; ++k) {
      if (!block.has_fragment(k)) continue;
      __syncthreads();
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) block.store_sums(shared.d_factors[gate], d_factors[k][gate]);
      __syncthreads();
      store_factor_gradient(p, block.tile, shared.d_factors, k * kMmaSize);
    }
  }

  AGGNN_DEVICE static void process_subnodes(const Params& p, const Block& block, LoopShared& shared,
                                            Fragments& d_factors) {
    const CellTile<T>& tile = block.tile;
    const int class_count = int(p.class_count);
    const float scale = 1.0f / float(class_count);
    const Vector d_pooled = tile.load_row(p.pooled, 1, 0);
    if (p.write) block.get_vector(shared.d_z) = tile.load_row(p.h_next, p.rank, tile.row);

    Vector basis, c, d_c, d_h;
    float pool_weight;
    const auto load_inputs = [&](int subnode) {
      basis = block.load_basis(subnode);
      c = tile.load_row(p.c, class_count, subnode);
      d_c = tile.load_row(p.c_next, class_count, subnode);
      d_h = tile.load_row(p.write ? nullptr : p.h_next, class_count, subnode);
      pool_weight = tile.get_pool_weight(p, subnode);
    };
    load_inputs(tile.row);
#pragma unroll 1
    for (int subnode = tile.row; subnode - tile.row < class_count; subnode += kMmaSize) {
      block.get_vector(shared.basis) = basis;
      block.get_vector(shared.c) = c;
      block.get_vector(shared.d_c) = d_c;
      FloatVector<T> scaled_d_h;
      scaled_d_h.add_scaled(float(class_count), FloatVector<T>(d_h));
      scaled_d_h.add_scaled(pool_weight, FloatVector<T>(d_pooled));
      scaled_d_h.store_shared(&shared.d_h.data[tile.row][tile.column]);
      __syncthreads();
      load_inputs(subnode + kMmaSize);
      compute_gate_gradient(p, block, shared, scale);
      __syncwarp();
      add_factor_gradient(block, shared, d_factors);
      __syncthreads();
      tile.store_row(block.get_vector(shared.d_c), p.d_c, class_count, subnode);
    }
  }

  // Writes the gradient of sixteen subnodes' gates to shared.gates, and replaces shared.d_c with the gradient of c.
  AGGNN_DEVICE static void compute_gate_gradient(const Params& p, const Block& block, LoopShared& shared, float scale) {
    Accumulator gates[kGates], d_h, d_c;
    wmma::load_matrix_sync(d_h, &shared.d_h.data[0][block.warp_column], Sums::kStride, wmma::mem_row_major);
    if (p.write) {
      FragmentA<T> write;
      FragmentB<T> d_z;
      wmma::load_matrix_sync(write, &shared.basis.data[0][kMaxDepth], Block::kStride);
      block.load_fragment(d_z, shared.d_z);
      wmma::mma_sync(d_h, write, d_z, d_h);
    }
    block.compute_gates(shared, gates);
#pragma unroll
    for (int e = 0; e < kFragmentSize; ++e) {
      d_c.x[e] = float(block.get_element(shared.d_c, e));
      const Gates<float> d = block.compute_cell(shared, gates, e).compute_gradient(d_h.x[e] * scale, d_c.x[e]);
      gates[0].x[e] = d.i, gates[1].x[e] = d.f, gates[2].x[e] = d.g, gates[3].x[e] = d.o;
    }
    block.store_fragment(shared.d_c, d_c);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) block.store_fragment(shared.gates[gate], gates[gate]);
  }

  AGGNN_DEVICE static void add_factor_gradient(const Block& block, const LoopShared& shared, Fragments& d_factors) {
    FragmentB<T> d_gates[kGates];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) block.load_fragment(d_gates[gate], shared.gates[gate]);
#pragma unroll
    for (int k = 0; k < kFactorFragments; ++k) {
      if (!block.has_fragment(k)) continue;
      FragmentA<T, wmma::col_major> read;
      wmma::load_matrix_sync(read, &shared.basis.data[0][k * kMmaSize], Block::kStride);
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        wmma::mma_sync(d_factors[k][gate], read, d_gates[gate], d_factors[k][gate]);
      }
    }
  }

  // Stores rows [row_start, row_start + 16) of d_factors. Row kOnesColumn is also the gradient of the bias.
  AGGNN_DEVICE static void store_factor_gradient(const Params& p, const CellTile<T>& tile, Sums* sums, int row_start) {
#pragma unroll 1
    for (int gate = 0; gate < kGates; ++gate) {
      const FloatVector<T> values(&sums[gate].data[tile.row][tile.column]);
      tile.store_row(values.to_vector(), p.d_gates, p.depth, row_start + tile.row, kGates, gate);
      const int column = threadIdx.x, index = tile.start + column;
      if (row_start == 0 && column < CellTile<T>::kColumns && index < tile.hidden_size) {
        p.d_bias[(tile.node * kGates + gate) * tile.hidden_size + index] = sums[gate].data[kOnesColumn][column];
      }
    }
  }
};

}  // namespace aggnn
