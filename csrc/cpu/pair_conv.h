// Eq. 12's convolution, pooling and ReLU for each pair, and the gradient. The operator has validated `pairs`.
//
// Computing a pair's convolution is faster than reading its nodes' precomputed terms, so those are never stored.
#pragma once

#include <vector>

#include "../pooling.h"
#include "gemm.h"
#include "parallel.h"

namespace aggnn::cpu {

// One strip of a pair's windows.
template <typename T>
struct PairStrip {
  const PairConvParams<T, float>& p;
  const int64_t pair, start, width = p.window_count - start;
  const StripView<T> features = {p.features, pair * p.kernel_count * p.window_count + start, p.window_count, width};
  Strip inputs[kSides][kTaps];

  // Writes the convolution to conv[side * kernel_count + kernel].
  PairStrip(const PairConvParams<T, float>& p, int64_t pair, int64_t start, Strip* conv)
      : p(p), pair(pair), start(start) {
    for (int side = 0; side < kSides; ++side) {
      for (int role = 0; role < kRoles; ++role) {
        make_view(p.columns, side, role).load_rows(kInputs, inputs[side] + role * kInputs);
      }
      compute_gemm({p.taps, kTaps, 1}, p.kernel_count, kTaps, inputs[side], width, conv + side * p.kernel_count);
    }
  }

  template <typename U>
  StripView<U> make_view(U* columns, int side, int role) const {
    const int64_t offset = (p.pairs[kRoles * pair + role] * kSides + side) * kInputs * p.window_count + start;
    return {columns, offset, p.window_count, width};
  }
};

template <typename T>
void pair_conv_fwd_kernel(const PairConvParams<T, float>& p, ThreadPool pool) {
  const auto pool_sides = [](Vector first, Vector second) { return apply_pooled_relu(first, second); };
  const int64_t task_count = StripTask::count_tasks(p.pair_count, p.window_count);
  pool.run_tasks(task_count, kSides * p.kernel_count, [&](int64_t index, Strip* conv) {
    const StripTask task(index, p.window_count);
    const PairStrip<T> strip(p, task.item, task.start, conv);
    for (int64_t k = 0; k < p.kernel_count; ++k) {
      strip.features.store_row(k, Strip::map_vectors(pool_sides, conv[k], conv[p.kernel_count + k]));
    }
  });
}

// A task processes one strip of every pair, so that no two tasks accumulate into the same element.
template <typename T>
void pair_conv_bwd_kernel(const PairConvParams<T, float>& p, ThreadPool pool) {
  const auto mask_first = [](Vector a, Vector b, Vector d) { return is_first_selected(a, b) ? d : 0; };
  const auto mask_second = [](Vector a, Vector b, Vector d) { return is_second_selected(a, b) ? d : 0; };
  const int64_t task_count = ceil_div(p.window_count, kStripSize), tap_count = p.kernel_count * kTaps;
  std::vector<double> partials(task_count * tap_count);
  pool.run_tasks(task_count, tap_count + kSides * p.kernel_count, [&](int64_t task, Strip* d_taps) {
    Strip* const conv = std::fill_n(d_taps, tap_count, Strip{});  // overwritten with its gradient
    for (int64_t pair = 0; pair < p.pair_count; ++pair) {
      const PairStrip<T> strip(p, pair, task * kStripSize, conv);
      for (int64_t k = 0; k < p.kernel_count; ++k) {
        if (pair + 1 < p.pair_count) strip.features.prefetch_row(p.kernel_count + k);
        const Strip first = conv[k], second = conv[p.kernel_count + k], d = strip.features.load_row(k);
        const Strip d_first = Strip::map_vectors(mask_first, first, second, d);
        const Strip d_second = Strip::map_vectors(mask_second, first, second, d);
        conv[k] = d_first, conv[p.kernel_count + k] = d_second;
        AGGNN_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
          Strip& sum = d_taps[k * kTaps + tap];
          sum = sum + d_first * strip.inputs[0][tap] + d_second * strip.inputs[1][tap];
        }
      }
      for (int side = 0; side < kSides; ++side) {
        Strip d_inputs[kTaps];
        compute_gemm({p.taps, 1, kTaps}, kTaps, p.kernel_count, conv + side * p.kernel_count, strip.width, d_inputs);
        for (int tap = 0; tap < kTaps; ++tap) {
          const StripView<float> d_columns = strip.make_view(p.d_columns, side, tap / kInputs);
          d_columns.store_row(tap % kInputs, d_columns.load_row(tap % kInputs) + d_inputs[tap]);
        }
      }
    }
    for (int64_t tap = 0; tap < tap_count; ++tap) {
      for (const Vector& vector : d_taps[tap].v) partials[task * tap_count + tap] += sum_lanes(vector);
    }
  });
  for (int64_t tap = 0; tap < tap_count; ++tap) {
    double sum = p.d_taps[tap];
    for (int64_t task = 0; task < task_count; ++task) sum += partials[task * tap_count + tap];
    p.d_taps[tap] = float(sum);
  }
}

}  // namespace aggnn::cpu
