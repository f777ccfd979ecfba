// A formula's call in two steps, so that all positions of a list are checked before any is written.
#pragma once

#include "formula/promotion.h"

namespace opwright {

struct Prepared {
  Promotion promotion;
  c10::Device device;
  c10::SmallVector<at::Tensor, 4> outputs = {};  // undefined for one that nobody wants
  bool dense = false;                            // as `execute` takes it
  std::shared_ptr<const Plan> plan = nullptr;    // of a tensor formula
};

// These check the arguments, and find memory for the outputs.
Prepared prepare_formula(const Op& op, Arguments arguments, bool in_place, Arguments buffers = {});
Prepared prepare_tensor_formula(const Op& op, Arguments arguments, bool in_place,
                                Arguments buffers = {});

// In place, it leaves the targets among the outputs.
void execute_tensor_formula(const Op& op, Arguments arguments, Prepared& prepared, bool in_place);

// Runs many calls of an elementwise formula: in one parallel region, or in a few launches.
void execute_together(const Op& op, c10::ArrayRef<Stack> arguments, c10::ArrayRef<Prepared> calls);

}  // namespace opwright
