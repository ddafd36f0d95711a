// Sigmoid and tanh on strips, accurate to about 1 ulp. They saturate exactly, and propagate NaN.
#pragma once

#include "strip.h"

namespace aggnn::cpu {

AGGNN_INLINE Vector clamp_vector(Vector x, Vector low, Vector high) {
  // GCC emits twice as many instructions for the portable form. The intrinsics return their second operand if NaN.
#if defined(__AVX512F__)
  return _mm512_min_ps(high, _mm512_max_ps(low, x));
#elif defined(__AVX2__)
  return _mm256_min_ps(high, _mm256_max_ps(low, x));
#else
  return x < low ? low : x > high ? high : x;
#endif
}

// Range reduction: exp(x) = scale * (1 + remainder * polynomial), where `scale` is a power of two and
// |remainder| <= ln(2) / 2. x is `input` clamped to [low, high].
struct Exponential {
  Strip scale, remainder, polynomial;

  AGGNN_INLINE Exponential(const Strip& input, float low, float high) {
    // Adding kShift leaves the nearest integer, plus the exponent bias, in the lowest bits.
    constexpr float kShift = 0x1.8p23f + 127;
    const Strip x = Strip::map_vectors(clamp_vector, input, broadcast_strip(low), broadcast_strip(high));
    const Strip shifted = x * 1.44269504f + kShift, exponent = shifted - kShift;
    scale = Strip::map_vectors([](Vector v) { return Vector(VectorU32(v) << 23); }, shifted);
#if defined(__FMA__) || defined(__aarch64__)
    remainder = x - exponent * 0.693147181f;
#else
    remainder = (x - exponent * 0.693359375f) + exponent * 2.12194440e-4f;  // Cody-Waite: the first term is exact
#endif
    // A minimax approximation of expm1(remainder) / remainder.
    polynomial = (0.00138825097f * remainder + 0.00836658012f) * remainder + 0.0416672006f;
    polynomial = ((polynomial * remainder + 0.166665435f) * remainder + 0.49999997f) * remainder + 1.0f;
  }
};

struct Activations {
  using Value = Strip;

  // At the upper bound `scale` is infinite, so the result is 0 rather than a slow subnormal.
  AGGNN_INLINE static Strip sigmoid(const Strip& x) {
    const Exponential e(-0.0f - x, -30.0f, 88.7f);
    return 1.0f / (e.scale * (e.remainder * e.polynomial + 1.0f) + 1.0f);
  }

  // Uses expm1(2x), which avoids cancellation near zero.
  AGGNN_INLINE static Strip tanh(const Strip& x) {
    const Exponential e(x + x, -20.0f, 20.0f);
    const Strip expm1 = (e.scale * e.remainder) * e.polynomial + (e.scale - 1.0f);
    return expm1 / (expm1 + 2.0f);
  }
};

}  // namespace aggnn::cpu
