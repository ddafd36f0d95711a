// Replaces CUDA's header of this name in tests, so that g++ compiles the kernels of csrc/cuda/ unchanged.
//
// Each CUDA thread is a fiber that runs uninterrupted until a barrier or a warp-wide operation. A data race therefore
// reads stale data or NaN under at least one thread order.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// -fsanitize=alignment makes a misaligned access fault, as it does on a GPU.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorLaunchFailure = 719,
};

using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

struct cudaFuncAttributes {
  int ptxVersion;
};

namespace emulation {

constexpr int kLanes = 32;

using WarpOperation = void (*)(void* const* operands_by_lane);

extern int architecture;

cudaError_t launch_grid(void (*thread)(void*), void* context, dim3 grid, dim3 block, size_t shared_bytes);

// Waits for the block. All threads must be at the same `site`.
void sync_block(const char* site);

// Waits for the warp, then runs `operation` once. All lanes must be at the same `site`.
void sync_warp(const char* site, unsigned mask, WarpOperation operation = nullptr, void* operands = nullptr);

// Records a `value` that must be equal in all lanes. The next warp barrier compares them.
void expect_uniform(uintptr_t value);

// Aborts the launch, which returns an error whose message is `reason`.
[[noreturn]] void fail_launch(const char* reason);

template <typename T>
T shuffle_xor(const char* site, unsigned mask, T value, int distance) {
  struct Exchange {
    T sent, received;
    int distance;
  } exchange{value, value, distance};
  const auto exchange_values = [](void* const* lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      auto& receiver = *static_cast<Exchange*>(lanes[lane]);
      receiver.received = static_cast<Exchange*>(lanes[(lane ^ receiver.distance) % kLanes])->sent;
    }
  };
  sync_warp(site, mask, exchange_values, &exchange);
  return exchange.received;
}

}  // namespace emulation

#define EMULATION_STRINGIFY(line) #line
#define EMULATION_SITE(line) __FILE__ ":" EMULATION_STRINGIFY(line)
#define __syncthreads() emulation::sync_block(EMULATION_SITE(__LINE__))
#define __trap() emulation::fail_launch("trap")
#define __syncwarp() emulation::sync_warp(EMULATION_SITE(__LINE__), ~0u)
#define __shfl_xor_sync(...) emulation::shuffle_xor(EMULATION_SITE(__LINE__), __VA_ARGS__)
#define __shfl_sync(mask, value, lane) __shfl_xor_sync(mask, value, (threadIdx.x ^ (lane)) % emulation::kLanes)

// The same operations as on the hardware, so the error grows equally with the argument.
#define __expf(x) exp2f((x) * 1.442695041f)
#define __fdividef(a, b) ((a) * (1.0f / (b)))

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

const char* cudaGetErrorString(cudaError_t error);

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = emulation::architecture;
  return cudaSuccess;
}

template <typename Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params), const Params& params) {
  static_assert(sizeof(Params) <= 4096, "kernel parameters are limited to 4 KB");
  auto thread = [&] { kernel(params); };
  const auto run_thread = [](void* context) { (*static_cast<decltype(thread)*>(context))(); };
  return emulation::launch_grid(run_thread, &thread, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}
