// A small CUDA for the host. With this in place of the real header, g++ compiles a generated .cu.
//
// Each thread of a block is a fiber, which runs until it has to wait for others. Blocks and threads
// take their turns in an order that EMULATOR_SEED picks, so a missing barrier gives a wrong result.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ thread_local  // one block runs at a time

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

// An error is its own message.
using cudaError_t = const char*;
using cudaStream_t = void*;
inline constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace opwright::tensor::team {
inline thread_local uint4 reserved_memory[(64 << 10) / sizeof(uint4)];
}

namespace emulator {

inline constexpr int kWarp = 32, kMostThreads = 1024;

// A stack, and the place where it was left. swapcontext would make a system call at each switch.
struct Fiber {
  void* place[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

inline void leaving([[maybe_unused]] const Fiber& next) {
#ifdef __SANITIZE_ADDRESS__
  static void* unused;
  __sanitizer_start_switch_fiber(&unused, next.stack, next.stack_bytes);
#endif
}

inline void arrived([[maybe_unused]] Fiber* from) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, from ? &from->stack : nullptr,
                                  from ? &from->stack_bytes : nullptr);
#endif
}

// These two have frames of their own, which hold the registers that the jump does not restore.
__attribute__((noipa, no_sanitize_address)) inline void jump(Fiber& to, const ucontext_t* start) {
  start ? void(setcontext(start)) : __builtin_longjmp(to.place, 1);
}

__attribute__((noipa, no_sanitize_address)) inline void switch_to(Fiber& to, Fiber& from,
                                                                  const ucontext_t* start) {
  leaving(to);
  if (__builtin_setjmp(from.place) == 0) {
    jump(to, start);
  }
}

struct Thread : Fiber {
  enum class State { Ready, AtBlockBarrier, AtWarpBarrier, Done } state;
  unsigned mask;  // of the lanes that it waits for
  uint64_t offered;
  std::unique_ptr<char[]> memory;
};

inline Fiber scheduler;
inline Thread threads[kMostThreads];
inline int current;
inline std::function<void()> kernel;
inline cudaError_t failure;
inline constexpr size_t kUnaskedSharedBytes = 48 << 10;
inline size_t shared_limit = kUnaskedSharedBytes;  // for the next launch
// As on a GPU, an assertion fails every later launch of the process, in any library.
__attribute__((visibility("default"))) inline bool has_asserted;
inline constexpr cudaError_t kAssertion = "device-side assert triggered";

inline void wait(Thread::State state, unsigned mask = 0) {
  Thread& thread = threads[current];
  thread.state = state;
  thread.mask = mask;
  switch_to(scheduler, thread, nullptr);
  arrived(&scheduler);
}

inline void run_kernels() {
  arrived(&scheduler);
  while (true) {
    try {
      kernel();
    } catch (const std::exception&) {  // code for a device asserts where that for the host throws
      failure = kAssertion;
      has_asserted = true;
    }
    wait(Thread::State::Done);
  }
}

inline void resume(int number) {
  constexpr size_t kStackBytes = 256 << 10;
  Thread& thread = threads[current = number];
  threadIdx = dim3(number % blockDim.x, number / blockDim.x, 0);
  ucontext_t start;
  const bool is_new = !thread.memory;
  if (is_new) {
    thread.memory.reset(new char[kStackBytes]);
    getcontext(&start);
    thread.stack = start.uc_stack.ss_sp = thread.memory.get();
    thread.stack_bytes = start.uc_stack.ss_size = kStackBytes;
    makecontext(&start, run_kernels, 0);
  }
  switch_to(thread, scheduler, is_new ? &start : nullptr);
  arrived(nullptr);
}

// Adds to `ready` the threads that were waiting for this one.
inline void release(int number, int count, int& at_block_barrier, std::vector<int>& ready) {
  const Thread& last = threads[number];
  if (last.state == Thread::State::AtBlockBarrier && ++at_block_barrier == count) {
    at_block_barrier = 0;
    ready.resize(count);
    std::iota(ready.begin(), ready.end(), 0);
  } else if (last.state == Thread::State::AtWarpBarrier) {
    const size_t before = ready.size();
    for (unsigned left = last.mask; left; left &= left - 1) {
      const int other = number / kWarp * kWarp + __builtin_ctz(left);
      if (other >= count || threads[other].state != last.state ||
          threads[other].mask != last.mask) {
        return ready.resize(before);
      }
      ready.push_back(other);
    }
    for (size_t i = before; i < ready.size(); ++i) {
      threads[ready[i]].state = Thread::State::Ready;
    }
  }
}

inline void run_block(std::minstd_rand& random) {
  const int count = blockDim.x * blockDim.y;
  std::vector<int> ready(count);
  std::iota(ready.begin(), ready.end(), 0);
  int done = 0, at_block_barrier = 0;
  while (!ready.empty()) {
    std::swap(ready[random() % ready.size()], ready.back());
    const int number = ready.back();
    ready.pop_back();
    resume(number);
    done += threads[number].state == Thread::State::Done;
    release(number, count, at_block_barrier, ready);
  }
  if (done < count) {
    failure = failure ? failure : "some threads wait at a barrier that the others never reach";
    for (Thread& thread : threads) {
      thread = Thread();  // it starts anew at the next launch
    }
  }
}

inline cudaError_t run_grid(const cudaLaunchConfig_t& config) {
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x - 1 >= INT32_MAX || gridDim.y - 1 >= 65535 ||
      blockDim.x * blockDim.y - 1 >= kMostThreads ||
      config.dynamicSmemBytes > std::exchange(shared_limit, kUnaskedSharedBytes)) {
    return "invalid configuration argument";
  }
  const char* seed = std::getenv("EMULATOR_SEED");
  std::minstd_rand random(seed ? std::atoi(seed) : 1);
  std::vector<uint64_t> blocks(uint64_t{gridDim.x} * gridDim.y);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  failure = has_asserted ? kAssertion : cudaSuccess;
  for (size_t i = 0; i < blocks.size() && !failure; ++i) {
    blockIdx = dim3(blocks[i] % gridDim.x, blocks[i] / gridDim.x, 0);
    std::memset(opwright::tensor::team::reserved_memory, 0xff, config.dynamicSmemBytes);
    run_block(random);
  }
  return failure;
}

}  // namespace emulator

#ifdef EMULATOR_RECORDS
#include "recording.h"
#endif

inline void __syncthreads() { emulator::wait(emulator::Thread::State::AtBlockBarrier); }
inline void __syncwarp(unsigned mask) {
  emulator::wait(emulator::Thread::State::AtWarpBarrier, mask);
}

inline unsigned __shfl_xor_sync(unsigned mask, unsigned value, int distance) {
  emulator::threads[emulator::current].offered = value;
  __syncwarp(mask);
  const int partner = emulator::current ^ distance;
  if (!(mask >> partner % emulator::kWarp & 1)) {
    emulator::failure = "a shuffle reads from a lane outside its mask";
  }
  const unsigned taken = emulator::threads[partner].offered;
  __syncwarp(mask);
  return taken;
}

inline unsigned __shfl_sync(unsigned mask, unsigned value, int lane) {
  return __shfl_xor_sync(mask, value, lane ^ emulator::current % emulator::kWarp);
}

// The lanes of `mask` that offer the same value as this one.
inline unsigned __match_any_sync(unsigned mask, unsigned long long value) {
  emulator::threads[emulator::current].offered = value;
  __syncwarp(mask);
  const emulator::Thread* const warp = &emulator::threads[emulator::current & -emulator::kWarp];
  unsigned same = 0;
  for (unsigned left = mask; left; left &= left - 1) {
    same |= warp[__builtin_ctz(left)].offered == value ? left & -left : 0;
  }
  __syncwarp(mask);
  return same;
}

inline unsigned __ballot_sync(unsigned mask, bool holds) {
  const unsigned same = __match_any_sync(mask, holds);
  return holds ? same : mask & ~same;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments...),
                               const Arguments&... arguments) {
  static_assert((0 + ... + sizeof(Arguments)) <= 4096, "a kernel's parameters must fit in 4 KB");
  const auto call = [&] { kernel(arguments...); };
  emulator::kernel = std::ref(call);
#ifdef EMULATOR_RECORDS
  return emulator::hand_to_observer(*config, reinterpret_cast<void*>(kernel), arguments...);
#endif
  return emulator::run_grid(*config);
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel*, cudaFuncAttribute, size_t bytes) {
  emulator::shared_limit = bytes;
  return bytes > sizeof(opwright::tensor::team::reserved_memory) ? "invalid argument" : cudaSuccess;
}

inline cudaError_t cudaGetLastError() { return std::exchange(emulator::failure, cudaSuccess); }

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  std::memset(memory, value, bytes);
  return cudaSuccess;
}
