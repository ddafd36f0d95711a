// The exported functions of the `cuda` backend, which aggnn/ops/backends/cuda.py calls as ../abi.h describes. Each
// returns a cudaError_t, is asynchronous, and allocates nothing.
#include <algorithm>

#include "attention.cuh"
#include "factored_cell.cuh"
#include "logit_gradient.cuh"
#include "mix.cuh"
#include "pair_conv.cuh"

namespace aggnn {

template <typename Params>
cudaError_t call_launcher(cudaError_t (*launcher)(const Params&, cudaStream_t), const void* bytes, int size) {
  Call<Params> call;
  if (!call.read_bytes(bytes, size)) return cudaErrorInvalidValue;
  // This library links its own CUDA runtime, in which a new thread is on device 0 whatever torch has selected.
  if (cudaError_t error = cudaSetDevice(int(call.options.device))) return error;
  return launcher(call.params, reinterpret_cast<cudaStream_t>(call.options.stream));
}

template <typename K1, typename K2>
cudaError_t launch_either(bool use_first, const typename K1::Params& p, cudaStream_t stream) {
  return use_first ? launch_kernel<K1>(p, stream) : launch_kernel<K2>(p, stream);
}

// Two tiles of 80 rows cover Visual Genome's 151 classes. Tiles of 64 rows are used where they need less padding.
template <typename T>
cudaError_t launch_class_mix(const ClassMixParams<T>& p, cudaStream_t stream) {
  const bool use_80_rows = ceil_div(p.class_count, 80) * 80 <= ceil_div(p.class_count, 64) * 64;
  return launch_either<class_mix_fwd_kernel<T, 5>, class_mix_fwd_kernel<T, 4>>(use_80_rows, p, stream);
}

// Selects tiles of 32 or 64 nodes by the mean image size, since the host does not read `offsets`.
template <typename T, template <typename, int> class K>
cudaError_t launch_node_mix(const NodeMixParams<T>& p, cudaStream_t stream) {
  const bool is_small = p.layout.node_count <= 32 * p.layout.image_count;
  cudaError_t error = launch_either<K<T, 2>, K<T, 4>>(is_small, p, stream);
  if (error || !p.d_logits) return error;
  error = launch_either<attention_weights_bwd_kernel<T, 1>, attention_weights_bwd_kernel<T, 2>>(is_small, p, stream);
  return error ? error : launch_kernel<attention_logits_bwd_kernel<T>>(p, stream);
}

template <typename T, template <typename> class Dense, template <typename> class Factored>
cudaError_t launch_lstm_cell(const LstmCellParams<T>& p, cudaStream_t stream) {
  if (!p.read) return launch_kernel<Dense<T>>(p, stream);
  if constexpr (sizeof(T) == 2) {
    if (p.depth <= kMaxDepth && p.rank <= kMmaSize) return launch_kernel<Factored<T>>(p, stream);
  }
  return cudaErrorInvalidValue;
}

template <typename T, template <typename, int> class K>
cudaError_t launch_pair_conv(const PairConvParams<T>& p, cudaStream_t stream) {
  // Element offsets are 64-bit, but the row indices and row sizes that they are computed from are 32-bit.
  const int64_t row_count = std::max(p.node_count * kSides * kInputs, p.pair_count * p.kernel_count);
  const int64_t row_bytes = p.window_count * sizeof(T);
  if (std::max(row_count, row_bytes) > INT32_MAX - kPairThreads) return cudaErrorInvalidConfiguration;
  return launch_either<K<T, 2>, K<T, 1>>(p.vector_width == 2, p, stream);
}

// The second argument is the launcher for dtype `T`.
#define AGGNN_EXPORT(name, ...)                                                          \
  template <typename T>                                                                  \
  constexpr auto name##_launcher = &__VA_ARGS__;                                         \
  AGGNN_EXPORT_FIELDS(name, get_fields(name##_launcher<float>))                          \
  AGGNN_PUBLIC int aggnn_##name(const void* bytes, int size) {                           \
    switch (get_dtype(bytes)) {                                                          \
      case kFloat32: return call_launcher(name##_launcher<float>, bytes, size);          \
      case kFloat16: return call_launcher(name##_launcher<__half>, bytes, size);         \
      case kBFloat16: return call_launcher(name##_launcher<__nv_bfloat16>, bytes, size); \
    }                                                                                    \
    return cudaErrorInvalidValue;                                                        \
  }

AGGNN_EXPORT(softmax_fwd, launch_kernel<softmax_fwd_kernel<T>>)
AGGNN_EXPORT(softmax_bwd, launch_kernel<softmax_bwd_kernel<T>>)
AGGNN_EXPORT(pair_attention_fwd, launch_kernel<pair_attention_fwd_kernel<T>>)
AGGNN_EXPORT(pair_attention_bwd, launch_kernel<pair_attention_bwd_kernel<T>>)
AGGNN_EXPORT(class_mix_fwd, launch_class_mix<T>)
AGGNN_EXPORT(node_mix_fwd, launch_node_mix<T, node_mix_fwd_kernel>)
AGGNN_EXPORT(node_mix_bwd, launch_node_mix<T, node_mix_bwd_kernel>)
AGGNN_EXPORT(lstm_cell_fwd, launch_lstm_cell<T, lstm_cell_fwd_kernel, factored_cell_fwd_kernel>)
AGGNN_EXPORT(lstm_cell_bwd, launch_lstm_cell<T, lstm_cell_bwd_kernel, factored_cell_bwd_kernel>)
AGGNN_EXPORT(pair_conv_fwd, launch_pair_conv<T, pair_conv_fwd_kernel>)
AGGNN_EXPORT(pair_conv_bwd, launch_pair_conv<T, pair_conv_bwd_kernel>)

// Gets the virtual architecture of the code loaded on `device`: 75 for compute_75, even on a newer GPU.
AGGNN_PUBLIC int aggnn_get_architecture(int device, int* architecture) {
  cudaFuncAttributes attributes;
  if (cudaError_t error = cudaSetDevice(device)) return error;
  if (cudaError_t error = cudaFuncGetAttributes(&attributes, run_kernel<softmax_fwd_kernel<float>>)) return error;
  *architecture = attributes.ptxVersion;
  return cudaSuccess;
}

AGGNN_PUBLIC const char* aggnn_get_error_string(int error) { return cudaGetErrorString(cudaError_t(error)); }

}  // namespace aggnn
