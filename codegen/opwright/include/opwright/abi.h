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

// Rows of adjacent elements, for a CPU kernel.
struct Block {
  int64_t columns;
  int64_t rows = 1;
  const int64_t* row_strides = nullptr;  // in bytes, for each operand; unused for one row
  uint64_t repeated = 0;                 // a bit for each operand that has one element a row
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
  // A bit for each output that is summed over the leading dims. It holds `partials` sums in the
  // type that it is computed in, and element `i` is added to number `i % partials`.
  uint64_t summed = 0;
  int64_t partials = 0;
  uint64_t repeated = 0;  // for `launch_together`: a bit for each input that is one element
};

// What a device's kernel reads or writes as it lies. The runtime copies any other tensor.
struct DeviceOperand {
  uint64_t dtypes;  // a bit for each
  // Whether its `...` may have two `dims`.
  bool takes_dims = false;

  bool takes(c10::ScalarType dtype) const { return (dtypes >> static_cast<int>(dtype)) & 1; }
};

// These are in tensor/abi.h.
struct TensorCall;
struct Device;
// This is in launcher_abi.h.
struct Launcher;

// For one dtype: an elementwise formula, with `loop` or `launch`, a hand-written function, with
// `call`, or a tensor formula, with `run` or `run_on_device`. A `launcher` serves every dtype.
struct Kernel {
  c10::ScalarType dtype;
  const c10::ScalarType* operand_dtypes;
  // The operands have the dtypes `operand_dtypes`.
  void (*loop)(const Operands& operands, const Block& block);
  void (*launch)(const Launch& launch);
  // `values` points at each argument of the op, and then at each output.
  void (*call)(void* const* values);
  void (*run)(const TensorCall& call) = nullptr;
  void (*run_on_device)(const TensorCall& call, const Device& device) = nullptr;
  // For a formula over lists. The launches are dense.
  void (*launch_together)(const Launch* launches, int64_t count, void* stream) = nullptr;
  const Launcher* launcher = nullptr;
  // For a formula on a device. For an elementwise one, they hold in dense launches.
  const DeviceOperand* device_operands = nullptr;
};

struct KernelList {
  const Kernel* kernels;
  int64_t size;
};

}  // namespace opwright

#define OPWRIGHT_VERSION(major, minor, patch) ((major) * 1000000 + (minor) * 1000 + (patch))

// clang-format off
// Exports the kernels of an op. They are listed between these two, so that `#if` can guard some.
#define OPWRIGHT_BEGIN_KERNELS(op)                                              \
  extern "C" __attribute__((visibility("default"))) const opwright::KernelList* \
  opwright_kernels_##op() {                                                     \
    static const opwright::Kernel listed[] = {
// The empty entry lets every other one be guarded.
#define OPWRIGHT_END_KERNELS                                                             \
  opwright::Kernel{}};                                                                   \
  static const opwright::KernelList list{listed, sizeof(listed) / sizeof(*listed) - 1}; \
  return &list;                                                                          \
  }
// clang-format on
