// IEEE half precision, rounding to nearest even. See cuda_runtime.h.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;

  __half() = default;

  explicit __half(float value) {
    const float magnitude = fabsf(value);
    const uint32_t word = __builtin_bit_cast(uint32_t, magnitude);
    if (value != value) {
      bits = 0x7fff;
    } else if (magnitude >= 65520.0f) {
      bits = 0x7c00;
    } else if (magnitude < 0x1p-14f) {
      bits = uint16_t(lrintf(magnitude * 0x1p24f));
    } else {
      bits = uint16_t((word - ((127 - 15) << 23) + 0xfff + (word >> 13 & 1)) >> 13);
    }
    bits |= __builtin_bit_cast(uint32_t, value) >> 16 & 0x8000;
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & 0x7fff;
    const uint32_t bias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
    const float value = magnitude < 0x400 ? magnitude * 0x1p-24f : __int_as_float((magnitude << 13) + (bias << 23));
    return copysignf(value, int16_t(bits));
  }
};
