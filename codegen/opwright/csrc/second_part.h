// The runtime is two libraries, so that a first call need not wait for all of it to compile. The
// first part serves an elementwise formula on one dtype that records no gradient, and loads the
// second for anything else. The second links to the first, whose shared headers include
// shared.h.
//
// These functions are in the second part. In the first, second_part_stubs.cpp stands for them.
#pragma once

#include "formula/staging.h"
#include "op.h"

namespace opwright {

struct Prepared;

// Kernels that `install` registers.
void run_over_lists(const Call& call);
void run_item_by_item(const Call& call);
void run_hand_written(const Call& call);
void run_composite(const Call& call);
void run_with_autocast(const Call& call);
void run_batched(const Call& call);
void run_legacy_batched(const Call& call);
void run_and_bump_versions(const Call& call);
void run_and_copy_back(const Call& call);

// For a call that autograd must record, or whose results need tangents.
void run_differentiably(const Call& call);

// Runs the kernel of a tensor formula, or its blocks.
void run_tensor_formula(const Op& op, Arguments arguments, const Prepared& call);

// Between an operand in memory and a kernel that takes it in the dtype `wanted`.
Mover converter_of(const Stored& stored, c10::ScalarType wanted);

// Runs the op with `buffers` on offer, which has a tensor or None for each output. A result is
// either its buffer, or still to be copied there. False if it has done nothing, since more of the
// dispatcher than a backend must see this call.
bool run_with_buffers(const Op& op, const Overload& overload, Stack& stack, Stack buffers);

// Results of the right shapes and dtypes, with no values.
Stack empty_results(const Op& op, Stack arguments);

#define OPWRIGHT_FOR_EACH_LATER_KERNEL(X) \
  X(run_over_lists)                       \
  X(run_item_by_item)                     \
  X(run_hand_written)                     \
  X(run_composite)                        \
  X(run_with_autocast)                    \
  X(run_batched)                          \
  X(run_legacy_batched) X(run_and_bump_versions) X(run_and_copy_back) X(run_differentiably)

#define OPWRIGHT_FOR_EACH_LATER_FUNCTION(X) \
  OPWRIGHT_FOR_EACH_LATER_KERNEL(X)         \
  X(run_tensor_formula) X(converter_of) X(run_with_buffers) X(empty_results)

struct SecondPart {
#define OPWRIGHT_POINTER(name) decltype(&opwright::name) name;
  OPWRIGHT_FOR_EACH_LATER_FUNCTION(OPWRIGHT_POINTER)
#undef OPWRIGHT_POINTER
};

// `load` compiles the second part if need be. Several threads may call it.
void set_second_part(std::function<const SecondPart*()> load);

}  // namespace opwright
