// Stands in for the real header, so that g++ can compile a CUDA kernel and run it on the host.
#pragma once

#include <cstdint>

namespace opwright::cuda {

template <typename Body>
void launch(const Body& body, int64_t threads, void*) {
  static_assert(sizeof(Body) + sizeof(threads) <= 4096, "a kernel's parameters must fit in 4 KB");
  // Backwards, since a GPU promises no order.
  for (int64_t thread = threads - 1; thread >= 0; --thread) {
    body(thread);
  }
}

}  // namespace opwright::cuda
