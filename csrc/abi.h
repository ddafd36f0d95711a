// The calling convention of the CPU and CUDA libraries, which include no header of torch or Python.
//
// Each kernel has two symbols. `aggnn_NAME(bytes, size)` takes a `Call` and returns 0 or an error code.
// `aggnn_NAME_fields` is the source text of its params struct, from which aggnn/ops/backends/native.py derives the
// name and offset of each field. The struct is therefore the only definition of its layout.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define AGGNN_INLINE __device__ __forceinline__
#else
#define AGGNN_INLINE inline __attribute__((always_inline))
#endif

#define AGGNN_PUBLIC extern "C" __attribute__((visibility("default")))

// The body of a struct that Python fills. Each field is a pointer (one per declaration), an int64_t, or a struct that
// is exported with AGGNN_EXPORT_FIELDS. Python must pass every field by name, except those initialized with `= {}`.
#define AGGNN_FIELDS(...) {__VA_ARGS__ static constexpr const char* kFields = #__VA_ARGS__;}
#define AGGNN_EXPORT_FIELDS(name, fields) AGGNN_PUBLIC const char* const aggnn_##name##_fields = fields;

namespace aggnn {

enum Dtype { kFloat32, kFloat16, kBFloat16 };

struct LaunchOptions AGGNN_FIELDS(
  int64_t dtype;
  int64_t thread_count = {};         // CPU only
  int64_t device = {}, stream = {};  // CUDA only
);
AGGNN_EXPORT_FIELDS(LaunchOptions, LaunchOptions::kFields)

template <typename Params>
struct Call {
  LaunchOptions options;
  Params params;

  // Copies `bytes` into this struct. Returns false if `size` differs, as it does if a field is not 64 bits wide.
  bool read_bytes(const void* bytes, int size) { return size == sizeof(Call) && memcpy(this, bytes, sizeof(Call)); }
};

inline int64_t get_dtype(const void* bytes) { return static_cast<const LaunchOptions*>(bytes)->dtype; }

template <typename Result, typename Params, typename Executor>
constexpr const char* get_fields(Result (*)(const Params&, Executor)) { return Params::kFields; }

}  // namespace aggnn
