// The op table. Each struct mirrors the dataclass of the same name in table.py.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <opwright/abi.h>

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace opwright {

using Arguments = c10::ArrayRef<c10::IValue>;
using Stack = torch::jit::Stack;

// A set of argument positions.
struct Positions {
  uint64_t bits = 0;

  bool has(size_t position) const { return position < 64 && (bits >> position & 1); }
  void add(size_t position) { bits |= uint64_t{1} << position; }
};

// The dtype classes, in promotion order.
enum class Kind { Bool, Integer, Floating, Complex };

// How a formula behaves for one dtype class.
struct Variant {
  std::vector<Kind> outputs;
  Positions reads;
  Positions masks;
  Positions compared;
};

struct DeviceKernels {
  c10::DeviceType device;
  std::vector<c10::ScalarType> dtypes;
  // Compiles if need be. It is called at the first real use, perhaps by several threads.
  std::function<const KernelList*()> load;
  mutable std::atomic<const KernelList*> loaded{nullptr};
};

struct Formula {
  std::array<std::optional<Variant>, 4> variants;
  std::array<std::optional<Kind>, 4> promotes_to;
  std::vector<std::unique_ptr<DeviceKernels>> devices;
  std::vector<size_t> attributes;
  Positions promoted_attributes;  // the Scalars
  Positions presence_attributes;  // optional tensors, as in `x is None`
  std::optional<size_t> output_mask;
  int64_t cost = 1;
};

// Where an argument of a backward op comes from.
struct Source {
  enum class Of { Input, Output, OutputGrad, Constant };
  Of of;
  size_t index = 0;
  c10::IValue constant;
};

struct Gradient {
  size_t input;
  Positions needs;
  std::optional<size_t> same_as;
};

struct Op;

struct Backward {
  const Op* op;
  std::vector<Source> sources;
  std::vector<Gradient> gradients;
  Positions constant_in;
  bool separable;
};

struct Overload {
  c10::OperatorHandle handle;
  Positions numbers;  // the operands that it takes as Python numbers
};

// Ops are never freed: autograd graphs point at them, even after a reload.
struct Op {
  std::string name;
  std::string node_name;
  std::vector<size_t> operands;  // the positions of the tensor arguments
  std::vector<Overload> functional;
  std::vector<Overload> inplace;
  std::vector<std::optional<size_t>> targets;  // for each output, the input that it overwrites
  Formula formula;
  std::optional<Backward> backward;

  const c10::FunctionSchema& schema() const { return functional.front().handle.schema(); }
  size_t num_outputs() const { return targets.size(); }
  const std::string& argument_name(size_t at) const { return schema().arguments()[at].name(); }
  bool is_optional(size_t at) const {
    return schema().arguments()[at].type()->kind() == c10::TypeKind::OptionalType;
  }

  // The overload that takes these arguments, if there is one.
  const Overload* find(Arguments arguments, bool in_place) const;
  // Goes through the whole dispatcher. `stack` holds the arguments, and then the results.
  void call(Stack& stack, bool in_place) const;
};

// What the dispatcher passes to a boxed kernel.
struct Call {
  const Op& op;
  bool in_place;
  const c10::OperatorHandle& handle;
  c10::DispatchKeySet keys;
  Stack& stack;

  size_t num_arguments() const { return handle.schema().arguments().size(); }
  Arguments arguments() const { return torch::jit::last(stack, num_arguments()); }
  Arguments results() const { return torch::jit::last(stack, op.num_outputs()); }
  void redispatch(c10::DispatchKeySet below) const;

  template <typename Results>
  void finish(Results& results) const {
    torch::jit::drop(stack, num_arguments());
    for (auto& result : results) {
      stack.emplace_back(std::move(result));
    }
  }
};

// The tensor in `value`, or null for a number or an absent tensor.
inline const at::Tensor* tensor_in(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() ? &value.toTensor() : nullptr;
}

inline std::string_view dtype_name(c10::ScalarType dtype) {
  return c10::getDtypeNames(dtype).first;
}

// Makes `op` the one that the dispatcher runs for each of its overloads.
void install(const Op& op);

std::optional<int64_t> current_vmap_level();

// The kernels that `install` registers.
void run_formula(const Call& call);
void run_with_autograd(const Call& call);
void run_batched(const Call& call);
void run_and_bump_versions(const Call& call);
void run_and_copy_back(const Call& call);

}  // namespace opwright
