// WMMA's 16 x 16 x 16 matrix compute_mma-accumulate. See cuda_runtime.h.
//
// A fragment's elements are mapped to lanes in an order that no GPU uses, so code that assumes a layout fails.
// Loads and stores do not synchronize the warp, because CUDA does not guarantee that they order memory.
#pragma once

#include <type_traits>

#include "cuda_runtime.h"

namespace emulation {

constexpr int kSize = 16;
constexpr int kFragmentSize = kSize * kSize / kLanes;

// Returns the row-major index of element `index` of `lane`. An odd `multiplier` makes this a permutation.
constexpr int get_matrix_index(int multiplier, int lane, int index) {
  return ((lane * kFragmentSize + index) * multiplier + 11) % (kSize * kSize);
}

struct MmaOperands {
  float* result;
  const float *a, *b, *addend;
};

void compute_mma(void* const* operands_by_lane);

// Returns this lane's element `index` of the matrix at `origin`.
template <typename Use, typename T>
T& get_element(T* origin, unsigned stride, bool is_row_major, int index) {
  const int flat_index = get_matrix_index(Use::kMultiplier, threadIdx.x % kLanes, index);
  const int row = flat_index / kSize, column = flat_index % kSize;
  return is_row_major ? origin[row * stride + column] : origin[column * stride + row];
}

template <typename T>
void check_matrix(const T* origin, unsigned stride) {
  if (reinterpret_cast<uintptr_t>(origin) % 32) fail_launch("a WMMA pointer is not aligned to 32 bytes");
  if (stride * sizeof(T) % 16 || stride < kSize) fail_launch("a WMMA leading dimension is < 16 or not 16-byte aligned");
  expect_uniform(reinterpret_cast<uintptr_t>(origin) + stride);
}

}  // namespace emulation

namespace nvcuda::wmma {

struct matrix_a {
  static constexpr int kMultiplier = 37;
};
struct matrix_b {
  static constexpr int kMultiplier = 101;
};
struct accumulator {
  static constexpr int kMultiplier = 75;
};
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <typename Use, int M, int N, int K, typename T, typename Layout = void>
struct fragment {
  static_assert(M == emulation::kSize && N == M && K == M);
  static_assert(sizeof(T) == (std::is_same_v<Use, accumulator> ? 4 : 2), "16-bit operands, fp32 accumulators");
  static constexpr int num_elements = emulation::kFragmentSize;
  float x[num_elements] = {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN};
};

using Accumulator = fragment<accumulator, 16, 16, 16, float>;

inline void fill_fragment(Accumulator& tile, float value) {
  for (float& element : tile.x) element = value;
}

template <typename Use, typename T, typename Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& tile, const T* origin, unsigned stride,
                      layout_t layout = std::is_same_v<Layout, row_major> ? mem_row_major : mem_col_major) {
  emulation::check_matrix(origin, stride);
  for (int i = 0; i < tile.num_elements; ++i) {
    tile.x[i] = float(emulation::get_element<Use>(origin, stride, layout == mem_row_major, i));
  }
}

inline void store_matrix_sync(float* origin, const Accumulator& tile, unsigned stride, layout_t layout) {
  emulation::check_matrix(origin, stride);
  for (int i = 0; i < tile.num_elements; ++i) {
    emulation::get_element<accumulator>(origin, stride, layout == mem_row_major, i) = tile.x[i];
  }
}

template <typename T, typename LayoutA, typename LayoutB>
void mma_sync(Accumulator& result, const fragment<matrix_a, 16, 16, 16, T, LayoutA>& a,
              const fragment<matrix_b, 16, 16, 16, T, LayoutB>& b, const Accumulator& addend,
              int line = __builtin_LINE()) {
  emulation::MmaOperands operands{result.x, a.x, b.x, addend.x};
  emulation::expect_uniform(line);
  emulation::sync_warp("mma_sync", ~0u, emulation::compute_mma, &operands);
}

}  // namespace nvcuda::wmma
