// The max pooling and ReLU of Eq. 12 and their gradient, shared by the CUDA and CPU kernels.
//
// `Value` is an fp32 scalar or vector. `first` and `second` are the convolution's outputs on the two sides
// of a pooling window.
#pragma once

#include "params.h"

namespace aggnn {

// Sides of a pooling window, roles in a pair (subject and object), and convolution inputs for each role.
constexpr int kSides = 2, kRoles = 2, kInputs = 3, kTaps = kRoles * kInputs;

// Returns relu(max(first, second)), or NaN if either is NaN.
template <typename Value>
AGGNN_INLINE Value apply_pooled_relu(Value first, Value second) {
  const Value larger = second > first ? second : first;  // NaN if `first` is
  return second != second ? second : larger < 0 ? Value{} : larger;
}

// Returns whether the output's gradient goes to `first`, as a bool or a vector mask. `first` wins a tie.
template <typename Value>
AGGNN_INLINE auto is_first_selected(Value first, Value second) {
  return (first >= second) & (first > 0);
}

template <typename Value>
AGGNN_INLINE auto is_second_selected(Value first, Value second) {
  return (second > first) & (second > 0);
}

}  // namespace aggnn
