// Batched fp32 matmul for the cases in which oneDNN is slow. oneDNN can neither read nor write a strided matrix, such
// as the factored step's, and it allocates its result. The copies cost up to half as much as the arithmetic.
#pragma once

#include "gemm.h"
#include "parallel.h"

namespace aggnn::cpu {

// out[i] = a[i] @ b[i], or += if `accumulate`. `b` and `out` have a column stride of 1, and `a` has a row or column
// stride of 1.
struct StridedMatmulParams AGGNN_FIELDS(
  const float* a;  // [batch_size, m, k]
  const float* b;  // [batch_size, k, n]
  float* out;      // [batch_size, m, n]
  int64_t a_batch_stride, a_row_stride, a_column_stride, b_batch_stride, b_row_stride, out_batch_stride, out_row_stride;
  int64_t batch_size, m, n, k, accumulate;
);

// A task computes a block of `out` of up to kMStrips x kNStrips strips, and steps through k by kBlockK.
constexpr int64_t kMStrips = 3, kNStrips = 4, kBlockK = 128;

inline void strided_matmul_kernel(const StridedMatmulParams& p, ThreadPool pool) {
  constexpr int64_t kBlockM = kMStrips * kStripSize, kBlockN = kNStrips * kStripSize;
  const int64_t m_blocks = ceil_div(p.m, kBlockM), n_blocks = ceil_div(p.n, kBlockN);
  const int64_t workspace_size = kNStrips * kBlockM + (kMStrips + 1) * kBlockK;
  pool.run_tasks(p.batch_size * m_blocks * n_blocks, workspace_size, [&](int64_t task, Strip* sums) {
    Strip *const packed_b = sums + kNStrips * kBlockM, *const packed_a = packed_b + kBlockK;
    const int64_t batch = task / n_blocks % p.batch_size, m_block = task / n_blocks / p.batch_size;
    const int64_t m_start = p.m * m_block / m_blocks, row_count = p.m * (m_block + 1) / m_blocks - m_start;
    const int64_t n_start = task % n_blocks * kBlockN;
    const int64_t strip_count = std::min(kNStrips, ceil_div(p.n - n_start, kStripSize));
    for (int64_t k = 0; k < p.k; k += kBlockK) {
      const int64_t depth = std::min(kBlockK, p.k - k);
      auto a = MatrixView{p.a + batch * p.a_batch_stride, p.a_row_stride, p.a_column_stride}.slice_from(m_start, k);
      if (a.column_stride != 1) {  // without packing, each term of a dot product would be on a different page
        for (int64_t i = 0; i < depth; ++i) {
          for (int64_t row = 0; row < row_count; row += kStripSize) {
            packed_a[i * kMStrips + row / kStripSize] = load_masked(a.slice_from(row, i).data, row_count - row);
          }
        }
        a = {reinterpret_cast<const float*>(packed_a), 1, kBlockM};
      }
      for (int64_t strip = 0, column = n_start; strip < strip_count; ++strip, column += kStripSize) {
        const StripView b(p.b, batch * p.b_batch_stride + k * p.b_row_stride + column, p.b_row_stride, p.n - column);
        b.load_rows(depth, packed_b);
        compute_gemm(a, row_count, depth, packed_b, b.width, sums + strip * kBlockM, k, kBlockK);
      }
    }
    for (int64_t row = 0; row < row_count; ++row) {
      for (int64_t strip = 0, column = n_start; strip < strip_count; ++strip, column += kStripSize) {
        float* const out = p.out + batch * p.out_batch_stride + (m_start + row) * p.out_row_stride + column;
        const Strip& sum = sums[strip * kBlockM + row];
        store_masked(out, p.n - column, p.accumulate ? load_masked(out, p.n - column) + sum : sum);
      }
    }
  });
}

}  // namespace aggnn::cpu
