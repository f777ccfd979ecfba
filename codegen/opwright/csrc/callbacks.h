// Calls from the dispatcher back into Python.
#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/Export.h>

#include "second_part.h"

// From torch/csrc/jit/python/pybind_utils.h, which would add seconds to the runtime's build.
namespace torch::jit {
TORCH_PYTHON_API c10::IValue toIValue(pybind11::handle object, const c10::TypePtr& type,
                                      std::optional<int32_t> length = std::nullopt);
TORCH_PYTHON_API pybind11::object toPyObject(c10::IValue value);
}  // namespace torch::jit

namespace opwright {

pybind11::object dtype_object(c10::ScalarType dtype);
// It takes a torch.dtype, or the name of one.
c10::ScalarType read_dtype(pybind11::handle dtype);

// Python holds an op as a capsule. None stands for null.
pybind11::object op_object(const Op& op);
const Op* op_in(pybind11::handle object);

// `names` are in the order of the enum.
template <typename Enum>
Enum read_enum(pybind11::handle name, std::initializer_list<std::string_view> names) {
  const auto text = name.cast<std::string>();
  const auto found = std::find(names.begin(), names.end(), text);
  TORCH_CHECK_VALUE(found != names.end(), "unknown name in an op table: ", text);
  return static_cast<Enum>(found - names.begin());
}

BlockPlan read_block_plan(pybind11::handle given);

// `read(context..., item)` for each of the items.
template <typename Read, typename... Context>
auto read_each(const Read& read, pybind11::handle items, const Context&... context) {
  std::vector<decltype(read(context..., items))> values;
  for (const pybind11::handle item : items) {
    values.push_back(read(context..., item));
  }
  return values;
}

// Each of these keeps its function alive for good, as ops are.

// `function(*arguments)` returns the op's results. The callback is empty if `function` is None.
Callback kernel_callback(const Op& op, pybind11::handle function);

// The same, but it may return NotImplemented, and only then gives no value. Nothing is copied.
Callback optional_callback(const Op& op, pybind11::handle function);

// `function(arguments, results)` returns a list of tangents, in which any may be None.
Callback tangents_callback(const Op& op, pybind11::handle function);

// `function(arguments, dtype, is_fake)` returns a Plan, or None if it only checks the arguments.
// The planner is null if `function` is None.
std::unique_ptr<Planner> make_planner(const Op& op, pybind11::handle function, bool remembers,
                                      Positions ignored);

// `function()` returns the address of a KernelList.
std::function<const KernelList*(size_t)> kernel_loader(pybind11::handle function);

// `function()` returns the address of a SecondPart.
std::function<const SecondPart*()> second_part_loader(pybind11::handle function);

}  // namespace opwright
