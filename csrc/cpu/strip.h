// SIMD vectors of the target instruction set's width, and the strip of four vectors into which all kernels strip-mine
// their rows. Arithmetic is in fp32.
#pragma once

#include <algorithm>

#include "../lstm_cell.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

// Loops over register arrays must be unrolled before the compiler decides which variables stay in memory.
#define AGGNN_UNROLL _Pragma("GCC unroll 16")

namespace aggnn::cpu {

// kTileRows is the height of a GEMM's register tile: as many accumulator strips as fit beside the operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileRows = 6;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileRows = 3;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileRows = 6;
#else
constexpr int kLanes = 4, kTileRows = 2;
#endif

constexpr int kVectors = 4, kStripSize = kVectors * kLanes;

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef uint32_t VectorU32 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t VectorU16 __attribute__((vector_size(2 * kLanes)));

struct BFloat16 {
  uint16_t bits;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

AGGNN_INLINE Vector broadcast_vector(float x) { return x - Vector{}; }

AGGNN_INLINE Vector load_vector(const float* source) {
  Vector x;
  memcpy(&x, source, sizeof(x));
  return x;
}

AGGNN_INLINE Vector load_vector(const BFloat16* source) {
  VectorU16 x;
  memcpy(&x, source, sizeof(x));
  return Vector(__builtin_convertvector(x, VectorU32) << 16);
}

AGGNN_INLINE void store_vector(float* destination, Vector x) { memcpy(destination, &x, sizeof(x)); }

// Rounds to nearest even. NaN is handled separately, because rounding it could carry into the sign and give zero.
AGGNN_INLINE void store_vector(BFloat16* destination, Vector x) {
  const VectorU32 bits = VectorU32(x), rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : ~VectorU32{};
  const VectorU16 upper_bits = __builtin_convertvector(rounded >> 16, VectorU16);
  memcpy(destination, &upper_bits, sizeof(upper_bits));
}

// Sums in double, because the results are logits or their gradients, and a softmax depends on their differences.
AGGNN_INLINE double sum_lanes(Vector x) {
  typedef double VectorF64 __attribute__((vector_size(8 * kLanes)));
  const VectorF64 lanes = __builtin_convertvector(x, VectorF64);
  double partials[4] = {};
  AGGNN_UNROLL for (int lane = 0; lane < kLanes; ++lane) partials[lane % 4] += lanes[lane];
  return (partials[0] + partials[1]) + (partials[2] + partials[3]);
}

// The four vectors form independent dependency chains, which hides instruction latency.
struct Strip {
  Vector v[kVectors];

  template <typename Function, typename... Strips>
  AGGNN_INLINE static Strip map_vectors(Function function, const Strips&... x) {
    return {{function(x.v[0]...), function(x.v[1]...), function(x.v[2]...), function(x.v[3]...)}};
  }
};

AGGNN_INLINE Strip broadcast_strip(float x) {
  return {{broadcast_vector(x), broadcast_vector(x), broadcast_vector(x), broadcast_vector(x)}};
}

#define AGGNN_OPERATOR(op)                                                                    \
  AGGNN_INLINE Strip operator op(const Strip& a, const Strip& b) {                            \
    return {{a.v[0] op b.v[0], a.v[1] op b.v[1], a.v[2] op b.v[2], a.v[3] op b.v[3]}};        \
  }                                                                                           \
  AGGNN_INLINE Strip operator op(float a, const Strip& b) { return broadcast_strip(a) op b; } \
  AGGNN_INLINE Strip operator op(const Strip& a, float b) { return a op broadcast_strip(b); }
AGGNN_OPERATOR(+)
AGGNN_OPERATOR(-)
AGGNN_OPERATOR(*)
AGGNN_OPERATOR(/)
#undef AGGNN_OPERATOR

template <typename T>
AGGNN_INLINE Strip load_strip(const T* source) {
  return {{load_vector(source), load_vector(source + kLanes), load_vector(source + 2 * kLanes),
           load_vector(source + 3 * kLanes)}};
}

// Copies count < kStripSize elements. If zero_pad is set, fills the rest of the strip at `destination` with zeros.
template <typename T>
AGGNN_INLINE void copy_tail(const T* source, int64_t count, T* destination, bool zero_pad) {
#if defined(__AVX512BW__) && !defined(__SANITIZE_ADDRESS__)  // AddressSanitizer does not check masked accesses
  constexpr int64_t kStep = 64 / sizeof(T);
  AGGNN_UNROLL for (int64_t i = 0; i < kStripSize; i += kStep) {
    const int64_t byte_count = std::clamp<int64_t>(count - i, 0, kStep) * sizeof(T);
    if (!byte_count && !zero_pad) break;
    const __mmask64 mask = byte_count == 64 ? ~0ull : (1ull << byte_count) - 1;
    const __m512i data = byte_count ? _mm512_maskz_loadu_epi8(mask, source + i) : _mm512_setzero_si512();
    zero_pad ? _mm512_storeu_si512(destination + i, data) : _mm512_mask_storeu_epi8(destination + i, mask, data);
  }
#else
  std::fill(std::copy_n(source, count, destination), destination + (zero_pad ? kStripSize : count), T{});
#endif
}

// Returns the first `count` elements at `source`, zero-padded.
template <typename T>
AGGNN_INLINE Strip load_masked(const T* source, int64_t count) {
  if (__builtin_expect(count >= kStripSize, 1)) return load_strip(source);
  alignas(Vector) T buffer[kStripSize];
  copy_tail(source, count, buffer, true);
  return load_strip(buffer);
}

// Writes at most `count` elements of x.
template <typename T>
AGGNN_INLINE void store_masked(T* destination, int64_t count, const Strip& x) {
  alignas(Vector) T buffer[kStripSize];
  T* target = count < kStripSize ? buffer : destination;
  AGGNN_UNROLL for (int i = 0; i < kVectors; ++i) store_vector(target + i * kLanes, x.v[i]);
  if (__builtin_expect(count < kStripSize, 0)) copy_tail(buffer, count, destination, false);
}

// The same strip of every row of a matrix. If `matrix` is null, loads return zeros and stores do nothing.
template <typename T>
struct StripView {
  T* data;
  int64_t stride, width;  // `width` counts the elements from the strip's start to the row's end

  StripView(T* matrix, int64_t offset, int64_t stride, int64_t width)
      : data(matrix ? matrix + offset : nullptr), stride(stride), width(width) {}

  AGGNN_INLINE Strip load_row(int64_t row) const { return data ? load_masked(data + row * stride, width) : Strip{}; }

  AGGNN_INLINE void store_row(int64_t row, const Strip& x) const {
    if (data) store_masked(data + row * stride, width, x);
  }

  void load_rows(int64_t row_count, Strip* strips) const {
    for (int64_t row = 0; row < row_count; ++row) strips[row] = load_row(row);
  }

  void store_rows(int64_t row_count, const Strip* strips) const {
    for (int64_t row = 0; row < row_count; ++row) store_row(row, strips[row]);
  }

  // The stride is too large for the hardware prefetcher.
  AGGNN_INLINE void prefetch_row(int64_t row) const {
    if (!data) return;
    const char* bytes = reinterpret_cast<const char*>(data + row * stride);
    AGGNN_UNROLL for (size_t i = 0; i < kStripSize * sizeof(T); i += 64) __builtin_prefetch(bytes + i, 0, 2);
  }
};

}  // namespace aggnn::cpu
