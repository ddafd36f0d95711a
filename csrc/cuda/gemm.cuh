// GEMM on shared-memory tiles: tensor cores for fp16 and bf16, scalar FMAs for fp32.
#pragma once

#include <mma.h>

#include "vector.cuh"

namespace aggnn {

namespace wmma = nvcuda::wmma;

constexpr int kMmaSize = 16;  // M, N and K of one tensor-core operation
constexpr int kFragmentSize = kMmaSize * kMmaSize / kWarpSize;

template <typename T, typename Layout = wmma::row_major>
using FragmentA = wmma::fragment<wmma::matrix_a, kMmaSize, kMmaSize, kMmaSize, T, Layout>;
template <typename T, typename Layout = wmma::row_major>
using FragmentB = wmma::fragment<wmma::matrix_b, kMmaSize, kMmaSize, kMmaSize, T, Layout>;
using Accumulator = wmma::fragment<wmma::accumulator, kMmaSize, kMmaSize, kMmaSize, float>;

// A matrix in shared memory. One vector of padding per row avoids bank conflicts among eight rows of a column.
template <typename T, int kRows, int kColumns>
struct alignas(32) SharedTile {
  static constexpr int kStride = kColumns + kVectorSize<T>;
  T data[kRows][kStride];
};

// Copies a tile from global to shared memory through the block's registers. Turing has no asynchronous copy, so the
// latency is hidden by loading the next tile before multiplying the current one.
template <typename T, int kRows, int kColumns, int kThreads>
struct TileLoader {
  static constexpr int kThreadsPerRow = kColumns / kVectorSize<T>, kRowsPerPass = kThreads / kThreadsPerRow;
  static constexpr int kPasses = ceil_div(kRows, kRowsPerPass);
  static_assert(kThreads % kThreadsPerRow == 0);

  Vector vectors[kPasses];

  AGGNN_DEVICE static int get_row(int pass) { return pass * kRowsPerPass + threadIdx.x / kThreadsPerRow; }
  AGGNN_DEVICE static int get_column() { return threadIdx.x % kThreadsPerRow * kVectorSize<T>; }

  // Loads at most row_count x column_count elements from `origin`, and zero-pads the rest of the tile.
  AGGNN_DEVICE void load_global(const T* origin, int64_t stride, int row_count, int column_count) {
    const T* source = origin + get_row(0) * stride + get_column();
    const int count = column_count - get_column(), remaining_rows = count > 0 ? min(row_count, kRows) - get_row(0) : 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) vectors[pass] = {0, 0, 0, 0};
    // One alignment check for all passes, instead of one per `load_vector`.
    if (can_vectorize(source, count) && stride % kVectorSize<T> == 0) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += kRowsPerPass * stride) {
        if (pass * kRowsPerPass < remaining_rows) vectors[pass] = *reinterpret_cast<const Vector*>(source);
      }
    } else {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += kRowsPerPass * stride) {
        if (pass * kRowsPerPass < remaining_rows) vectors[pass] = load_elements(source, count);
      }
    }
  }

  AGGNN_DEVICE void store_shared(SharedTile<T, kRows, kColumns>& tile) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = get_row(pass);
      if (kRows % kRowsPerPass == 0 || row < kRows) view_as_vector(tile.data[row][get_column()]) = vectors[pass];
    }
  }
};

// One warp's kM x kN output fragments, accumulated in fp32 registers.
template <typename T, int kM, int kN>
struct WarpGemm {
  Accumulator sums[kM][kN];

  AGGNN_DEVICE WarpGemm() {
#pragma unroll
    for (int i = 0; i < kM * kN; ++i) wmma::fill_fragment(sums[i / kN][i % kN], 0.0f);
  }

  // Accumulates a[kM * 16, kDepth] @ b[kDepth, kN * 16].
  template <int kDepth, typename LayoutB>
  AGGNN_DEVICE void add_matmul(const T* a, int a_stride, const T* b, int b_stride) {
    constexpr bool kIsRowMajor = std::is_same_v<LayoutB, wmma::row_major>;
#pragma unroll
    for (int k = 0; k < kDepth; k += kMmaSize) {
      FragmentB<T, LayoutB> b_fragments[kN];
#pragma unroll
      for (int j = 0; j < kN; ++j) {
        const int offset = kIsRowMajor ? k * b_stride + j * kMmaSize : j * kMmaSize * b_stride + k;
        wmma::load_matrix_sync(b_fragments[j], b + offset, b_stride);
      }
#pragma unroll
      for (int i = 0; i < kM; ++i) {
        FragmentA<T> a_fragment;
        wmma::load_matrix_sync(a_fragment, a + i * kMmaSize * a_stride + k, a_stride);
#pragma unroll
        for (int j = 0; j < kN; ++j) wmma::mma_sync(sums[i][j], a_fragment, b_fragments[j], sums[i][j]);
      }
    }
  }

  // Stores row i of the fragments in `tile`.
  AGGNN_DEVICE void store_shared(int i, SharedTile<float, kMmaSize, kN * kMmaSize>& tile) const {
#pragma unroll
    for (int j = 0; j < kN; ++j) {
      wmma::store_matrix_sync(&tile.data[0][j * kMmaSize], sums[i][j], tile.kStride, wmma::mem_row_major);
    }
  }
};

// The fp32 specialization, without TF32. Per fragment, a lane holds four adjacent columns of two rows, eight apart.
template <int kM, int kN>
struct WarpGemm<float, kM, kN> {
  float sums[2 * kM][4 * kN] = {};

  AGGNN_DEVICE static int get_row(int i) { return i * 8 + threadIdx.x % kWarpSize / 4; }
  AGGNN_DEVICE static int get_column(int j) { return j / 4 * kMmaSize + threadIdx.x % 4 * 4 + j % 4; }

  template <int kDepth, typename LayoutB>
  AGGNN_DEVICE void add_matmul(const float* a, int a_stride, const float* b, int b_stride) {
    constexpr bool kIsRowMajor = std::is_same_v<LayoutB, wmma::row_major>;
#pragma unroll 2
    for (int k = 0; k < kDepth; ++k) {
      float b_values[4 * kN];
#pragma unroll
      for (int j = 0; j < 4 * kN; ++j) {
        b_values[j] = b[kIsRowMajor ? k * b_stride + get_column(j) : get_column(j) * b_stride + k];
      }
#pragma unroll
      for (int i = 0; i < 2 * kM; ++i) {
        const float a_value = a[get_row(i) * a_stride + k];
#pragma unroll
        for (int j = 0; j < 4 * kN; ++j) sums[i][j] = fmaf(a_value, b_values[j], sums[i][j]);
      }
    }
  }

  AGGNN_DEVICE void store_shared(int i, SharedTile<float, kMmaSize, kN * kMmaSize>& tile) const {
#pragma unroll
    for (int j = 0; j < 4 * kN; ++j) {
      tile.data[get_row(0)][get_column(j)] = sums[2 * i][j];
      tile.data[get_row(1)][get_column(j)] = sums[2 * i + 1][j];
    }
  }
};

}  // namespace aggnn
