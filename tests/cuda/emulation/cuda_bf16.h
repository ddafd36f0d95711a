// bfloat16, with rounding to nearest even. See cuda_runtime.h.
#pragma once

#include "cuda_runtime.h"

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;

  explicit __nv_bfloat16(float value) {
    const uint32_t word = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fff : uint16_t((word + 0x7fff + (word >> 16 & 1)) >> 16);
  }

  explicit operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};
