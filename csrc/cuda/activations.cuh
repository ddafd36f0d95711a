// Sigmoid and tanh in fp32, for results that are stored as `T`.
#pragma once

#include "../lstm_cell.h"
#include "launch.cuh"

namespace aggnn {

// 16-bit types use the hardware's approximate exponential and reciprocal, whose relative error is about 2^-21.
template <typename T>
struct Activations {
  using Value = float;

  AGGNN_DEVICE static float sigmoid(float x) {
    return std::is_same_v<T, float> ? 1.0f / (1.0f + expf(-x)) : __fdividef(1.0f, 1.0f + __expf(-x));
  }

  AGGNN_DEVICE static float tanh(float x) {
    if constexpr (std::is_same_v<T, float>) return tanhf(x);
    // Near zero the subtraction cancels and x is more accurate. Both branches have a relative error below 4e-5.
    const float from_sigmoid = 2.0f * sigmoid(2.0f * x) - 1.0f;
    return fabsf(x) < 0.01f ? x : from_sigmoid;
  }
};

template <typename T>
using Cell = LstmCell<Activations<T>>;

}  // namespace aggnn
