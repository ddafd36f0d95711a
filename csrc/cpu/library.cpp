// The exported functions of the `cpu` backend, which aggnn/ops/backends/cpu.py calls as ../abi.h describes. Each kernel
// returns 0 or an errno. setup.py compiles this file once for each instruction set.
#include <sys/mman.h>

#include <cerrno>
#include <new>

#include "attention.h"
#include "lstm_cell.h"
#include "mix.h"
#include "pair_conv.h"
#include "strided_matmul.h"

namespace aggnn::cpu {

template <typename Params>
int call_kernel(void (*kernel)(const Params&, ThreadPool), const void* bytes, int size) {
  Call<Params> call;
  if (!call.read_bytes(bytes, size)) return EINVAL;
  try {
    kernel(call.params, ThreadPool{call.options.thread_count});
  } catch (const std::bad_alloc&) {
    return ENOMEM;
  }
  return 0;
}

#define AGGNN_EXPORT(name)                                                                       \
  AGGNN_EXPORT_FIELDS(name, get_fields(name##_kernel<float>))                                    \
  AGGNN_PUBLIC int aggnn_##name(const void* bytes, int size) {                                   \
    if (get_dtype(bytes) == kFloat32) return call_kernel(name##_kernel<float>, bytes, size);     \
    if (get_dtype(bytes) == kBFloat16) return call_kernel(name##_kernel<BFloat16>, bytes, size); \
    return EINVAL;                                                                               \
  }

AGGNN_EXPORT(pair_attention_fwd)
AGGNN_EXPORT(pair_attention_bwd)
AGGNN_EXPORT(node_mix_fwd)
AGGNN_EXPORT(node_mix_bwd)
AGGNN_EXPORT(class_mix_fwd)
AGGNN_EXPORT(lstm_cell_fwd)
AGGNN_EXPORT(lstm_cell_bwd)
AGGNN_EXPORT(pair_conv_fwd)
AGGNN_EXPORT(pair_conv_bwd)

AGGNN_EXPORT_FIELDS(strided_matmul, StridedMatmulParams::kFields)
AGGNN_PUBLIC int aggnn_strided_matmul(const void* bytes, int size) {
  return get_dtype(bytes) == kFloat32 ? call_kernel(strided_matmul_kernel, bytes, size) : EINVAL;
}

// A large tensor is newly mapped, and faulting it in with small pages would take longer than writing it.
AGGNN_PUBLIC void aggnn_advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPageSize = 2 << 20;
  const uintptr_t start = (address + kPageSize - 1) / kPageSize * kPageSize;
  const uintptr_t end = (address + size) / kPageSize * kPageSize;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

AGGNN_PUBLIC int aggnn_is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") != 0;
#else
  return 0;
#endif
}

}  // namespace aggnn::cpu
