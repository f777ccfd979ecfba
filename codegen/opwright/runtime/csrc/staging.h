// Feeds a CPU kernel from operands of any strides and dtypes. Operands that it cannot use as
// they lie pass through buffers that stay in the L1 cache, so no whole tensor is ever copied.
#pragma once

#include <c10/util/ArrayRef.h>
#include <opwright/abi.h>

namespace opwright {

// An operand that lies in memory.
struct Stored {
  size_t operand;  // its index among the kernel's operands
  c10::ScalarType dtype;
  bool is_output;
};

// Runs `kernel` on `rows` by `columns` elements. `data` and `strides` are laid out as
// TensorIterator passes them to a 2-D loop, with one entry for each of `stored`.
void run_staged(const Kernel& kernel, const Operands& operands, size_t num_operands,
                c10::ArrayRef<Stored> stored, char** data, const int64_t* strides, int64_t columns,
                int64_t rows);

// Whether operands can have this dtype.
bool is_supported(c10::ScalarType dtype);

Number read_number(const void* source, c10::ScalarType dtype);

// `number` as a tensor of `dtype` would hold it.
Number round_number(const Number& number, c10::ScalarType dtype);

}  // namespace opwright
