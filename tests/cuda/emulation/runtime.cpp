// Runs a grid on one OS thread, block after block. See cuda_runtime.h.
//
// This file is built without sanitizers: it switches stacks, and it is not the code under test.
#include <cuda_runtime.h>
#include <mma.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <vector>

// The shared memory per block that every GPU provides without an opt-in.
constexpr size_t kMaxSharedBytes = 48 * 1024;

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(128) unsigned char shared_bytes[2 * kMaxSharedBytes];

namespace emulation {

int architecture = 80;

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 * 1024;

enum ThreadOrder { kAscending, kDescending, kShuffled };
enum class StopReason { kWarp, kBlock, kEnd, kFailed };

// For __builtin_setjmp, which unlike swapcontext makes no system call. Its users are `noipa`, so that their callers
// assume nothing about registers.
struct JumpBuffer {
  void* words[5];
};

struct Fiber {
  JumpBuffer start, resume;
  StopReason stop;
  const char* site;
  uintptr_t uniform;
  WarpOperation operation;
  void* operands;
};

Fiber fibers[kMaxThreads];
unsigned fiber_count = 0;
JumpBuffer scheduler;
void (*thread_body)(void*);
void* thread_context;

ThreadOrder order = kShuffled;
unsigned last_block_count = 0;
std::minstd_rand generator;
std::string removed_barrier, failure;

[[noreturn, gnu::noipa]] void restore_context(JumpBuffer& to) { __builtin_longjmp(to.words, 1); }

[[gnu::noipa]] void switch_context(JumpBuffer& from, JumpBuffer& to) {
  if (!__builtin_setjmp(from.words)) restore_context(to);
}

void suspend_fiber(StopReason reason, const char* site) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.stop = reason;
  fiber.site = site;
  switch_context(fiber.resume, scheduler);
}

// Never returns, so that each block can re-enter this frame wherever the previous block suspended the fiber.
void run_fiber() {
  if (!__builtin_setjmp(fibers[fiber_count].start.words)) restore_context(scheduler);
  thread_body(thread_context);
  suspend_fiber(StopReason::kEnd, "the end of the kernel");
}

[[gnu::noipa]] void create_fiber() {
  static ucontext_t context;
  getcontext(&context);
  // Varying the size maps the tops of the stacks to different cache sets.
  context.uc_stack.ss_size = kStackBytes - fiber_count % 61 * 576;
  context.uc_stack.ss_sp = new char[kStackBytes];
  makecontext(&context, run_fiber, 0);
  if (!__builtin_setjmp(scheduler.words)) setcontext(&context);
}

std::vector<unsigned> get_schedule(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == kDescending) std::reverse(indices.begin(), indices.end());
  if (order == kShuffled) std::shuffle(indices.begin(), indices.end(), generator);
  return indices;
}

bool check_converged(const Fiber& a, const Fiber& b) {
  if (a.site == b.site) return true;
  failure = std::string("divergent barrier: threads wait at ") + a.site + " and at " + b.site;
  return false;
}

// Runs `warp` until it reaches a block barrier or the end of the kernel. Returns false on a failure.
bool run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * kLanes;
  const std::vector<unsigned> lane_order = get_schedule(kLanes);
  while (true) {
    void* operands[kLanes];
    for (unsigned lane : lane_order) {
      threadIdx.x = warp * kLanes + lane;
      switch_context(scheduler, lanes[lane].resume);
      if (lanes[lane].stop == StopReason::kFailed) return false;
      operands[lane] = lanes[lane].operands;
    }
    for (int lane = 1; lane < kLanes; ++lane) {
      if (!check_converged(lanes[0], lanes[lane])) return false;
      if (lanes[0].uniform != lanes[lane].uniform) {
        failure = "the lanes of a warp disagree on a WMMA call";
        return false;
      }
    }
    if (lanes[0].stop != StopReason::kWarp) return true;
    if (lanes[0].operation) lanes[0].operation(operands);
  }
}

bool run_block() {
  const unsigned warp_count = blockDim.x / kLanes;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    fibers[thread].resume = fibers[thread].start;
    fibers[thread].uniform = 0;
  }
  do {
    for (unsigned warp : get_schedule(warp_count)) {
      if (!run_warp(warp)) return false;
    }
    for (unsigned warp = 1; warp < warp_count; ++warp) {
      if (!check_converged(fibers[0], fibers[warp * kLanes])) return false;
    }
  } while (fibers[0].stop != StopReason::kEnd);
  return true;
}

bool is_removed(std::string_view site) { return !removed_barrier.empty() && site.ends_with(removed_barrier); }

}  // namespace

cudaError_t launch_grid(void (*thread)(void*), void* context, dim3 grid, dim3 block, size_t shared) {
  const bool is_1d = grid.y == 1 && grid.z == 1 && block.y == 1 && block.z == 1;
  const bool has_full_warps = block.x > 0 && block.x % kLanes == 0 && block.x <= kMaxThreads;
  if (!is_1d || !has_full_warps || grid.x == 0 || grid.x > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (shared > kMaxSharedBytes) return cudaErrorInvalidValue;
  for (; fiber_count < block.x; ++fiber_count) create_fiber();
  thread_body = thread;
  thread_context = context;
  gridDim = grid;
  blockDim = block;
  __asan_unpoison_memory_region(shared_bytes, shared);
  __asan_poison_memory_region(shared_bytes + shared, sizeof(shared_bytes) - shared);
  const unsigned block_count = last_block_count ? std::min(last_block_count, grid.x) : grid.x;
  for (unsigned index : get_schedule(block_count)) {
    blockIdx.x = grid.x - block_count + index;
    memset(shared_bytes, 0xff, shared);  // NaN in fp32, fp16 and bf16
    if (!run_block()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}

void sync_block(const char* site) {
  if (!is_removed(site)) suspend_fiber(StopReason::kBlock, site);
}

void sync_warp(const char* site, unsigned mask, WarpOperation operation, void* operands) {
  if (mask != ~0u) fail_launch("warp barriers require the full mask");
  if (!operation && is_removed(site)) return;
  fibers[threadIdx.x].operation = operation;
  fibers[threadIdx.x].operands = operands;
  suspend_fiber(StopReason::kWarp, site);
}

void expect_uniform(uintptr_t value) { fibers[threadIdx.x].uniform = fibers[threadIdx.x].uniform * 31 + value; }

void fail_launch(const char* reason) {
  failure = reason;
  fibers[threadIdx.x].stop = StopReason::kFailed;
  restore_context(scheduler);
}

void compute_mma(void* const* lanes) {
  using namespace nvcuda::wmma;
  float a[kSize * kSize], b[kSize * kSize], sums[kSize * kSize];
  for (int lane = 0; lane < kLanes; ++lane) {
    const MmaOperands& operands = *static_cast<MmaOperands*>(lanes[lane]);
    for (int i = 0; i < kFragmentSize; ++i) {
      a[get_matrix_index(matrix_a::kMultiplier, lane, i)] = operands.a[i];
      b[get_matrix_index(matrix_b::kMultiplier, lane, i)] = operands.b[i];
      sums[get_matrix_index(accumulator::kMultiplier, lane, i)] = operands.addend[i];
    }
  }
  for (int row = 0; row < kSize; ++row) {
    for (int k = 0; k < kSize; ++k) {
      for (int column = 0; column < kSize; ++column) {
        sums[row * kSize + column] += a[row * kSize + k] * b[k * kSize + column];
      }
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* result = static_cast<MmaOperands*>(lanes[lane])->result;
    for (int i = 0; i < kFragmentSize; ++i) result[i] = sums[get_matrix_index(accumulator::kMultiplier, lane, i)];
  }
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    default: return emulation::failure.c_str();
  }
}

// `order` applies to blocks, warps and lanes. cudaFuncGetAttributes reports `architecture`. `removed_barrier` is the
// "file:line" of a barrier to skip, or "". Only the last `last_block_count` blocks of a grid run, or all if it is 0.
extern "C" void configure_emulation(int order, int architecture, const char* removed_barrier, int last_block_count) {
  emulation::last_block_count = last_block_count;
  emulation::order = emulation::ThreadOrder(order);
  emulation::architecture = architecture;
  emulation::removed_barrier = removed_barrier;
  emulation::generator.seed();
}
