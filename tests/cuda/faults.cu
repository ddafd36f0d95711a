// Injects the fault named by argv[1], so that a test can check that the emulation detects it. "none" must succeed.
#include <cuda_fp16.h>
#include <mma.h>

#include <cstdio>
#include <cstring>

extern __shared__ __align__(128) unsigned char shared_bytes[];

namespace wmma = nvcuda::wmma;

void fault_kernel(const char* name) {
  const auto has_fault = [&](const char* expected) { return int(strcmp(name, expected) == 0); };
  shared_bytes[1023 + has_fault("shared")] = 0;
  *reinterpret_cast<uint4*>(shared_bytes + 8 * has_fault("vector")) = {0, 0, 0, 0};
  wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major> tile;
  const int offset = 8 * has_fault("pointer") + 16 * has_fault("lanes") * (threadIdx.x % 2);
  wmma::load_matrix_sync(tile, reinterpret_cast<__half*>(shared_bytes) + offset, 24 - 4 * has_fault("stride"));
  if (!has_fault("barrier") || threadIdx.x < 32) __syncthreads();
}

int main(int, char** arguments) {
  const char* name = arguments[1];
  const cudaLaunchConfig_t config = {dim3(1), dim3(64), strcmp(name, "size") == 0 ? 64 * 1024u : 1024u, nullptr};
  const cudaError_t error = cudaLaunchKernelEx(&config, fault_kernel, name);
  fputs(cudaGetErrorString(error), stderr);
  return error != cudaSuccess;
}
