// The LSTM cell of Eq. 3 and its gradient, shared by the CUDA and CPU kernels.
#pragma once

#include "params.h"

namespace aggnn {

constexpr int kGates = 4;

// Pre-activation gates, in the order of nn.LSTMCell.
template <typename Value>
struct alignas(alignof(Value) > 16 ? alignof(Value) : 16) Gates {
  Value i, f, g, o;

  AGGNN_INLINE Gates operator+(Gates other) const { return {i + other.i, f + other.f, g + other.g, o + other.o}; }
};

// `Math` defines `sigmoid` and `tanh` on its `Value`, an fp32 scalar or vector.
template <typename Math>
struct LstmCell {
  using Value = typename Math::Value;

  Value i, f, g, o, c, c_next, tanh_c_next;

  AGGNN_INLINE LstmCell(Gates<Value> gates, Value c_previous)
      : i(Math::sigmoid(gates.i)),
        f(Math::sigmoid(gates.f)),
        g(Math::tanh(gates.g)),
        o(Math::sigmoid(gates.o)),
        c(c_previous),
        c_next(f * c + i * g),
        tanh_c_next(Math::tanh(c_next)) {}

  AGGNN_INLINE Value compute_h_next() const { return o * tanh_c_next; }

  // Returns the gradient of the gates. `d_c` holds the gradient of c_next on entry, and that of c on return.
  AGGNN_INLINE Gates<Value> compute_gradient(Value d_h, Value& d_c) const {
    const Value d_c_next = d_c + d_h * o * (1.0f - tanh_c_next * tanh_c_next);
    d_c = d_c_next * f;
    return {d_c_next * g * i * (1.0f - i), d_c * c * (1.0f - f), d_c_next * i * (1.0f - g * g),
            d_h * tanh_c_next * o * (1.0f - o)};
  }
};

}  // namespace aggnn
