// Registers an existing C++ function. It is included before the file that defines the function.
#pragma once

#include <opwright/launcher_abi.h>
#include <torch/library.h>

// The spec registers the ops now, and torch would abort on a second definition.
#define OPWRIGHT_UNUSED_LIBRARY(library)                                                      \
  [[maybe_unused]] static inline void C10_ANONYMOUS_VARIABLE(unused_library)(torch::Library & \
                                                                             library)
#undef TORCH_LIBRARY
#undef TORCH_LIBRARY_FRAGMENT
#undef TORCH_LIBRARY_IMPL
#define TORCH_LIBRARY(name, library) OPWRIGHT_UNUSED_LIBRARY(library)
#define TORCH_LIBRARY_FRAGMENT(name, library) OPWRIGHT_UNUSED_LIBRARY(library)
#define TORCH_LIBRARY_IMPL(name, key, library) OPWRIGHT_UNUSED_LIBRARY(library)

namespace opwright {

template <typename Function>
Kernel launcher_kernel(Function* function) {
  Kernel kernel{c10::ScalarType::Undefined};
  kernel.launcher = new Launcher{c10::KernelFunction::makeFromUnboxedRuntimeFunction(function),
                                 c10::detail::inferFunctionSchemaFromFunctor<Function*>()};
  return kernel;
}

}  // namespace opwright
