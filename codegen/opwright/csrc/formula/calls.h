// A call of any formula has two steps, so that all positions of a list are checked before any is
// written. `execute` hands the call to the driver for its kind of kernel.
#pragma once

#include "formula/promotion.h"
#include "second_part.h"
#include "tensors/layout.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

struct Prepared {
  Promotion promotion;
  c10::Device device;
  c10::SmallVector<at::Tensor, 4> outputs = {};  // undefined for one that nobody wants
  // Whether every tensor, 0-d CPU inputs apart, has the outputs' shape and strides, and no gaps.
  bool dense = false;
  std::shared_ptr<const Plan> plan = nullptr;  // null for an elementwise formula
  Reductions* reductions = nullptr;            // if set, it gets those that the plan saves
};

// Checks the arguments, and finds memory for the outputs.
Prepared prepare(const Op& op, Arguments arguments, bool in_place, Arguments buffers = {});

// Runs the kernel. In place, it leaves the targets among the outputs.
void execute(const Op& op, Arguments arguments, Prepared& call, bool in_place);

// Executes many calls of an elementwise formula: in one parallel region, or in a few launches.
void execute_together(const Op& op, c10::ArrayRef<Stack> arguments, std::vector<Prepared>& calls);

// For each output that is summed, its parts: on the CPU, doubles with a first dim for the threads.
// The output itself is then the first part, expanded. On a device, all offsets must fit in 31 bits.
using Sums = c10::ArrayRef<at::Tensor>;

// The driver of an elementwise formula.
void run_elementwise(const Op& op, Arguments arguments, const Prepared& call, Sums sums = {});

// Integers among the floats need the formula's own kernels. See mixed.h.
inline bool runs_in_blocks(const Prepared& call) {
  return call.plan && call.plan->placed.blocks && !call.promotion.needs_exact_form &&
         !call.promotion.has_wide_integers;
}

// Whether the kernel has anything to do. A tensor formula's always has, as it may check indices.
inline bool has_work(const Prepared& call) {
  const auto has_elements = [](const at::Tensor& each) { return each.defined() && each.numel(); };
  return !call.device.is_meta() &&
         (call.plan || std::any_of(call.outputs.begin(), call.outputs.end(), has_elements));
}

// Null for the CPU, where the tests emulate a device.
void* current_stream(c10::Device device);

// What a kernel of `dtype` gets as its `attributes`.
c10::SmallVector<Number, 4> attributes_of(const Op& op, Arguments arguments, c10::ScalarType dtype);

}  // namespace opwright
OPWRIGHT_END_SHARED
