// How a hand-written kernel reaches the process group that a `ring_id` names.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace opwright {

// Raises if there is no such ring. The table is in Python, where groups are made and destroyed.
inline c10::intrusive_ptr<c10d::ProcessGroup> ring(int64_t ring_id) {
  static const c10::OperatorHandle name_of_ring =
      c10::Dispatcher::singleton().findSchemaOrThrow("opwright::name_of_ring", "");
  torch::jit::Stack stack{ring_id};
  name_of_ring.callBoxed(stack);
  return c10d::resolve_process_group(stack.back().toStringRef());
}

}  // namespace opwright
