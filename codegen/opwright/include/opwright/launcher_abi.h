// The contract between the runtime and a `kernel.launcher`.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/function_schema.h>
#include <opwright/abi.h>

namespace opwright {

struct Launcher {
  c10::KernelFunction function;
  std::unique_ptr<c10::FunctionSchema> schema;  // as its C++ types spell it
};

}  // namespace opwright
