// The interface that every CUDA kernel implements, and its launcher.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "../params.h"

#define AGGNN_DEVICE __device__ __forceinline__

// Dynamic shared memory, which every kernel casts to its `Shared` type, so that the launcher knows the size.
extern __shared__ __align__(128) unsigned char shared_bytes[];

namespace aggnn {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

// Turing has no bf16 tensor cores, so its bf16 kernels trap. The caller checks `aggnn_get_architecture` first.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
template <typename T>
constexpr bool kIsSupported = !std::is_same_v<T, __nv_bfloat16>;
#else
template <typename T>
constexpr bool kIsSupported = true;
#endif

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer a, int64_t b) { return (a + Integer(b) - 1) / Integer(b); }

template <typename Integer>
__host__ __device__ constexpr Integer min(Integer a, Integer b) { return a < b ? a : b; }

// A kernel derives from this, and defines `get_block_count(params)`, `run_block(params, shared)` and optionally
// `Shared`. kMinBlocks blocks must fit one multiprocessor, which limits the registers per thread.
template <template <typename...> class KernelParams, typename T, int kBlockSize, int kMinBlocks>
struct KernelTraits {
  using Element = T;
  using Params = KernelParams<T>;
  static constexpr int kThreadCount = kBlockSize, kMinBlocksPerSm = kMinBlocks;
  struct Shared {};
};

template <typename K>
__global__ void __launch_bounds__(K::kThreadCount, K::kMinBlocksPerSm) run_kernel(const typename K::Params params) {
  if constexpr (kIsSupported<typename K::Element>) {
    K::run_block(params, *reinterpret_cast<typename K::Shared*>(shared_bytes));
  } else {
    __trap();
  }
}

// Enqueues kernel K on `stream`. The grid is one-dimensional, because gridDim.y and gridDim.z are limited to 65535.
template <typename K>
cudaError_t launch_kernel(const typename K::Params& params, cudaStream_t stream) {
  constexpr size_t kBytes = std::is_empty_v<typename K::Shared> ? 0 : sizeof(typename K::Shared);
  static_assert(kBytes * K::kMinBlocksPerSm <= 64 * 1024, "a Turing multiprocessor has 64 KB of shared memory");
  static_assert(kBytes <= 48 * 1024, "more than 48 KB of shared memory per block requires an opt-in");
  const int64_t block_count = K::get_block_count(params);
  if (block_count > INT32_MAX) return cudaErrorInvalidConfiguration;
  const cudaLaunchConfig_t config = {dim3(unsigned(block_count)), dim3(K::kThreadCount), kBytes, stream};
  void (*function)(typename K::Params) = run_kernel<K>;
  return cudaLaunchKernelEx(&config, function, params);
}

// Unravels blockIdx.x into coordinates, from the fastest-varying dimension to the slowest, which is left in `outer`.
struct BlockIndex {
  unsigned outer = blockIdx.x;

  AGGNN_DEVICE int pop_coordinate(int64_t extent) {
    const unsigned coordinate = outer % unsigned(extent);
    outer /= unsigned(extent);
    return coordinate;
  }
};

}  // namespace aggnn
