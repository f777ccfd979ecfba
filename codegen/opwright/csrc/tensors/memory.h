// Allocates the outputs of CPU kernels. As torch's own kernels do, it skips the dispatcher.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

namespace opwright {

// A kernel writes all of an output, so huge pages waste nothing. With small ones, faulting in fresh
// memory takes longer than most formulas do.
inline at::Tensor with_huge_pages(at::TensorBase tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  if (const size_t bytes = tensor.nbytes(); bytes >= 2 * kPage) {
    static const char* const setting = std::getenv("OPWRIGHT_HUGE_PAGES");
    const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const uintptr_t first = (start + kPage - 1) / kPage * kPage,
                    end = (start + bytes) / kPage * kPage;
    if (setting == nullptr || std::strcmp(setting, "0") != 0) {
      madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);  // it is only advice
    }
  }
#endif
  return tensor;
}

inline at::Tensor empty_on_cpu(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  return with_huge_pages(at::detail::empty_cpu(sizes, dtype));
}

inline at::Tensor empty_on_cpu(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                               c10::ScalarType dtype) {
  return with_huge_pages(at::detail::empty_strided_cpu(sizes, strides, dtype));
}

}  // namespace opwright
