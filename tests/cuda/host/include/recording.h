// Records what the threads of a block read and write in global memory, for tests/cuda_model.
//
// With -fsanitize=kernel-address, g++ calls one of the `__asan` functions below for each access.
#pragma once

#include <link.h>
#include <pthread.h>

namespace emulator {

struct Access {
  uint64_t address;
  uint32_t instruction, thread, bytes, is_store;
};

// One launch, of which nothing has run. The observer picks the blocks.
struct Observed {
  void* kernel;
  unsigned blocks, team_size, teams;
  const char* parameters;
  size_t parameter_bytes;
  const Access* accesses;
  // Runs a block, and returns the number of its accesses, or -1 if it fails.
  int64_t (*run)(unsigned block);
};

struct Range {
  uintptr_t begin, end;
};

inline constexpr int64_t kMostAccesses = 1 << 24;
inline Access* accesses;
inline int64_t num_accesses;
// The host's stack, this library, and its shared memory.
inline Range not_global[3];

inline void find_own_memory() {
  pthread_attr_t attributes;
  void* stack;
  size_t bytes;
  pthread_getattr_np(pthread_self(), &attributes);
  pthread_attr_getstack(&attributes, &stack, &bytes);
  pthread_attr_destroy(&attributes);
  not_global[0] = {uintptr_t(stack), uintptr_t(stack) + bytes};
  *reinterpret_cast<volatile char*>(opwright::tensor::team::reserved_memory) = 0;  // allocates it
  const auto look_at = [](dl_phdr_info* library, size_t, void*) {
    Range image{library->dlpi_addr, 0}, shared{uintptr_t(library->dlpi_tls_data), 0};
    for (const auto* each = library->dlpi_phdr; each < library->dlpi_phdr + library->dlpi_phnum;
         ++each) {
      image.end = std::max<uintptr_t>(image.end, image.begin + each->p_vaddr + each->p_memsz);
      shared.end = each->p_type == PT_TLS ? shared.begin + each->p_memsz : shared.end;
    }
    not_global[1] = image, not_global[2] = shared;
    return int(image.begin <= uintptr_t(&accesses) && uintptr_t(&accesses) < image.end);
  };
  dl_iterate_phdr(look_at, nullptr);
}

__attribute__((no_sanitize_address, noinline)) inline void record(uintptr_t address, size_t bytes,
                                                                  bool is_store, void* caller) {
  const auto stack = uintptr_t(threads[current].stack);
  const size_t room = threads[current].stack_bytes;
  if (uintptr_t(__builtin_frame_address(0)) - stack >= room || address - stack < room) {
    return;  // no thread of the kernel is running, or the place is one of its locals
  }
  for (const Range& range : not_global) {
    if (range.begin <= address && address < range.end) {
      return;
    }
  }
  if (num_accesses < kMostAccesses) {
    accesses[num_accesses] = {address, uint32_t(uintptr_t(caller)), uint32_t(current),
                              uint32_t(bytes), is_store};
  }
  ++num_accesses;
}

}  // namespace emulator

extern "C" {

__attribute__((visibility("default"))) void (*emulator_observer)(const emulator::Observed*);

#define EMULATOR_HOOK(name, parameters, bytes, is_store)                                \
  __attribute__((no_sanitize_address)) void __asan_##name##_noabort parameters {        \
    emulator::record(uintptr_t(address), bytes, is_store, __builtin_return_address(0)); \
  }
#define EMULATOR_HOOKS(bytes)                               \
  EMULATOR_HOOK(load##bytes, (void* address), bytes, false) \
  EMULATOR_HOOK(store##bytes, (void* address), bytes, true)
// clang-format off
EMULATOR_HOOKS(1) EMULATOR_HOOKS(2) EMULATOR_HOOKS(4) EMULATOR_HOOKS(8) EMULATOR_HOOKS(16)
EMULATOR_HOOK(loadN, (void* address, long count), count, false)
EMULATOR_HOOK(storeN, (void* address, long count), count, true)
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const void*) {}
void __asan_after_dynamic_init() {}
// clang-format on
}

namespace emulator {

template <typename... Arguments>
cudaError_t hand_to_observer(const cudaLaunchConfig_t& config, void* kernel,
                             const Arguments&... arguments) {
  std::vector<char> parameters;
  const auto add = [&](const auto& argument) {
    const size_t start =
        (parameters.size() + alignof(decltype(argument)) - 1) & -alignof(decltype(argument));
    parameters.resize(start + sizeof(argument));
    std::memcpy(&parameters[start], &argument, sizeof(argument));
  };
  (add(arguments), ...);
  gridDim = config.gridDim, blockDim = config.blockDim;
  find_own_memory();
  const std::unique_ptr<Access[]> room(accesses = new Access[kMostAccesses]);
  const auto run = [](unsigned block) -> int64_t {
    std::minstd_rand random;
    blockIdx = dim3(block, 0, 0), num_accesses = 0, failure = cudaSuccess;
    run_block(random);
    return failure || num_accesses > kMostAccesses ? -1 : num_accesses;
  };
  const Observed observed{
      kernel,   gridDim.x, blockDim.x, blockDim.y, parameters.data(), parameters.size(),
      accesses, run};
  emulator_observer(&observed);
  return cudaSuccess;
}

}  // namespace emulator
