// Feeds a CPU kernel from operands of any strides and dtypes. Operands that it cannot use as
// they lie pass through buffers that stay in the L1 cache, so no whole tensor is ever copied.
#pragma once

#include <c10/util/ArrayRef.h>
#include <opwright/tensor/abi.h>

#include "formula/movers.h"
#include "shared.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

// An operand that lies in memory.
struct Stored {
  size_t operand;  // its index among the kernel's operands
  c10::ScalarType dtype;
  bool is_output;
  // For an output that is added to doubles, whatever `dtype` says, and not stored.
  bool is_summed = false;
  // For one that is summed, or that a CPU kernel takes in another dtype.
  Mover converter = {};
};

// Runs `kernel` on `rows` by `columns` elements. `data` has an entry for each of `stored`. So has
// `strides` for the columns, and then again for the rows, in bytes.
void run_staged(const Kernel& kernel, const Operands& operands, size_t num_operands,
                c10::ArrayRef<Stored> stored, char** data, const int64_t* strides, int64_t columns,
                int64_t rows);

// Whether operands can have this dtype.
bool is_supported(c10::ScalarType dtype);

Number read_number(const void* source, c10::ScalarType dtype);

// `number` as a tensor of `dtype` would hold it.
Number round_number(const Number& number, c10::ScalarType dtype);

}  // namespace opwright
OPWRIGHT_END_SHARED
