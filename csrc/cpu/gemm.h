// The GEMM microkernel that all kernels use: a matrix of scalars times a column of strips.
#pragma once

#include <array>

#include "strip.h"

namespace aggnn::cpu {

struct MatrixView {
  const float* data;
  int64_t row_stride, column_stride;

  MatrixView slice_from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }

  MatrixView to_transposed() const { return {data, column_stride, row_stride}; }
};

// Longer reductions are blocked, which limits their rounding error and keeps their strips in the L1 cache.
constexpr int64_t kBlockDepth = 48;

// Computes only the first kWidth vectors of each strip. The others are zero.
template <int kHeight, int kWidth>
void compute_tiles(MatrixView a, int64_t row_count, int64_t depth, const Strip* b, Strip* out, bool accumulate) {
  for (; row_count >= kHeight; row_count -= kHeight, out += kHeight, a = a.slice_from(kHeight, 0)) {
    Vector sums[kHeight][kVectors] = {};
    const float* column = a.data;
    for (int64_t k = 0; k < depth; ++k, column += a.column_stride) {
      Vector weights[kHeight];
      AGGNN_UNROLL for (int row = 0; row < kHeight; ++row) weights[row] = broadcast_vector(column[row * a.row_stride]);
      AGGNN_UNROLL for (int i = 0; i < kWidth; ++i) {
        AGGNN_UNROLL for (int row = 0; row < kHeight; ++row) sums[row][i] += weights[row] * b[k].v[i];
      }
    }
    AGGNN_UNROLL for (int row = 0; row < kHeight; ++row) {
      AGGNN_UNROLL for (int i = 0; i < kVectors; ++i) {
        out[row].v[i] = accumulate ? out[row].v[i] + sums[row][i] : sums[row][i];
      }
    }
  }
  if constexpr (kHeight > 1) {
    if (row_count) compute_tiles<kHeight - 1, kWidth>(a, row_count, depth, b, out, accumulate);
  }
}

// Returns the sum of weights[k * stride] * b[k] for k < count. Pairwise summation makes it as accurate as torch.sum.
inline Strip compute_weighted_sum(const float* weights, int64_t stride, int64_t count, const Strip* b) {
  if (const int64_t half = count / 2; half > 3) {
    const Strip first_half = compute_weighted_sum(weights, stride, half, b);
    return first_half + compute_weighted_sum(weights + half * stride, stride, count - half, b + half);
  }
  Strip sum = {};
  for (int64_t k = 0; k < count; ++k) sum = sum + weights[k * stride] * b[k];
  return sum;
}

// out[:row_count] = a[:row_count, :depth] @ b[:depth], or += if `accumulate`. `b` must be zero from column `width` on.
__attribute__((noinline)) inline void compute_gemm(MatrixView a, int64_t row_count, int64_t depth, const Strip* b,
                                                   int64_t width, Strip* out, bool accumulate = false,
                                                   int64_t block_depth = kBlockDepth) {
  static constexpr std::array kByWidth = {compute_tiles<kTileRows, 1>, compute_tiles<kTileRows, 2>,
                                          compute_tiles<kTileRows, 3>, compute_tiles<kTileRows, 4>};
  const auto microkernel = kByWidth[std::min<int64_t>(ceil_div(width, kLanes), kVectors) - 1];
  for (int64_t k = 0; k < depth; k += block_depth) {
    microkernel(a.slice_from(0, k), row_count, std::min(block_depth, depth - k), b + k, out, accumulate || k);
  }
}

}  // namespace aggnn::cpu
