// What the first part of the runtime calls in place of the functions of the second.
#include "second_part.h"

namespace opwright {
namespace {

std::function<const SecondPart*()> load_second_part;

// A lock here could wait for a thread that waits for the GIL.
const SecondPart& second_part() {
  static std::atomic<const SecondPart*> loaded{nullptr};
  const SecondPart* part = loaded.load(std::memory_order_acquire);
  if (C10_UNLIKELY(part == nullptr)) {
    loaded.store(part = load_second_part(), std::memory_order_release);
  }
  return *part;
}

}  // namespace

void set_second_part(std::function<const SecondPart*()> load) {
  load_second_part = std::move(load);
}

#define OPWRIGHT_STUB(name) \
  void name(const Call& call) { second_part().name(call); }
OPWRIGHT_FOR_EACH_LATER_KERNEL(OPWRIGHT_STUB)
#undef OPWRIGHT_STUB

void run_tensor_formula(const Op& op, Arguments arguments, const Prepared& call) {
  second_part().run_tensor_formula(op, arguments, call);
}

Mover converter_of(const Stored& stored, c10::ScalarType wanted) {
  return second_part().converter_of(stored, wanted);
}

bool run_with_buffers(const Op& op, const Overload& overload, Stack& stack, Stack buffers) {
  return second_part().run_with_buffers(op, overload, stack, std::move(buffers));
}

Stack empty_results(const Op& op, Stack arguments) {
  return second_part().empty_results(op, std::move(arguments));
}

}  // namespace opwright
