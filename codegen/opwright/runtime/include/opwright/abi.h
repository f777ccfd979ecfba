// The contract between the runtime and a compiled kernel library.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace opwright {

// A Python number, a 0-d CPU tensor or an attribute, at full width.
struct Number {
  double real = 0;
  double imag = 0;
  int64_t integer = 0;
};

// The operands of a formula: its outputs, then its inputs.
struct Operands {
  // Null for an output that nobody wants, and for an input that `numbers` holds.
  char* const* data;
  const Number* numbers;
  const Number* attributes;
};

// The whole of one call on an accelerator.
struct Launch {
  Operands operands;
  const c10::ScalarType* dtypes;  // as stored, which may differ from the kernel's
  int64_t numel;
  // If false, `ndim`, `sizes` and `strides` apply, and every byte offset fits in 31 bits.
  bool dense;
  int ndim;
  const int64_t* sizes;    // fastest dim first
  const int64_t* strides;  // in bytes, indexed [dim][operand]
  void* stream;
};

// One formula, instantiated for one dtype. It has either `loop` or `launch`.
struct Kernel {
  c10::ScalarType dtype;
  const c10::ScalarType* operand_dtypes;
  // Computes `count` adjacent elements, whose dtypes are `operand_dtypes`.
  void (*loop)(const Operands& operands, int64_t count);
  void (*launch)(const Launch& launch);
};

struct KernelList {
  const Kernel* kernels;
  int64_t size;
};

}  // namespace opwright

// Defines the one symbol that a kernel library exports.
#define OPWRIGHT_REGISTER_KERNELS(...)                                                     \
  extern "C" __attribute__((visibility("default"))) const opwright::KernelList*            \
  opwright_kernels() {                                                                     \
    static const opwright::Kernel kernels[] = {__VA_ARGS__};                               \
    static const opwright::KernelList list{kernels, sizeof(kernels) / sizeof(kernels[0])}; \
    return &list;                                                                          \
  }
