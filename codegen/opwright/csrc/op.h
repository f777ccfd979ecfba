// The op table. Its structs mirror the dataclasses in base/op_table.py.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <opwright/abi.h>

#include <array>
#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plan.h"
#include "values.h"

OPWRIGHT_BEGIN_SHARED
namespace opwright {

// The dtype classes, in promotion order.
enum class Kind { Bool, Integer, Floating, Complex };

inline Kind kind_of(c10::ScalarType dtype) {
  if (c10::isFloatingType(dtype)) {
    return Kind::Floating;
  }
  if (c10::isComplexType(dtype)) {
    return Kind::Complex;
  }
  return dtype == at::kBool ? Kind::Bool : Kind::Integer;
}

// The dtype of an output. With none of these, it follows from the output's kind.
struct Stated {
  std::optional<c10::ScalarType> dtype;
  std::optional<size_t> like;  // the position of a tensor
  bool accumulates = false;
  std::optional<size_t> chosen_by = {};  // the position of a DataType attribute
};

// How a formula behaves for one dtype class.
struct Variant {
  std::vector<Kind> outputs;
  std::vector<Stated> dtypes;  // for each output, or empty
  Positions reads;
  Positions masks;
  Positions compared;
  Positions exact;
  bool in_double = false;
};

// One of the numbers that a formula's kernel gets.
struct Attribute {
  enum class Reads { Value, Given, Matches, Dtype, Choice };
  size_t position;
  Reads reads;
  std::string text;
};

struct Op;

struct Formula {
  std::array<std::optional<Variant>, 4> variants;
  std::array<std::optional<Kind>, 4> promotes_to;
  std::vector<Attribute> attributes;
  Positions scalars;  // the attributes that take part in promotion
  Positions models;   // the tensors to whose dtypes it casts, or whose bits it reads
  Positions choices;  // the DataType attributes to which it rounds a value that it computes with
  int64_t cost = 1;
  Positions unpromoted;
  bool has_axes = false;
  Positions overwrites;
  bool writes_positions = false;
  std::vector<std::optional<size_t>> layouts;
  bool batched = false;
  std::vector<size_t> integers;
  std::vector<Positions> exact_sets;
  const Op* exact = nullptr;
  bool widens = false;
};

// A Python function, from an op's arguments to its results.
using Callback = std::function<Stack(Arguments)>;

// As many as compiler/loops/nesting.py makes for a tensor formula.
inline constexpr size_t kMostNestings = 6;

struct DeviceKernels {
  c10::DeviceType device;
  std::vector<c10::ScalarType> dtypes;
  bool takes_any = false;
  Callback python;  // if empty, the kernels are compiled ones
  // Compiles if need be. It is called at the first real use, perhaps by several threads.
  std::function<const KernelList*(size_t nesting)> load;
  mutable std::atomic<const KernelList*> loaded[kMostNestings] = {};
  mutable std::atomic<bool> launcher_fits{false};
};

struct HandWritten {
  std::vector<size_t> data_type;  // the first of these that is given selects the kernel
  Positions promoted;             // failing that, the common dtype of these does
  Positions strided;
  Positions strided_outputs;
  std::optional<c10::ScalarType> fixed_dtype;
  Callback python_in_place;
  bool replays = false;
  bool is_launcher = false;
  bool takes_batch = false;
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

struct Backward {
  const Op* op;
  std::string node_name;
  std::vector<Source> sources;
  std::vector<Gradient> gradients;
  Positions constant_in;
  bool separable;
  Positions taken;                  // the outputs whose gradients it takes
  Positions covered = constant_in;  // the inputs whose gradients it gives, or knows to be zero
  const Op* reader = nullptr;       // the twin of `op` that also takes the saved reductions
  Positions reader_serves;          // the inputs whose gradients read those
  const Op* saver = nullptr;        // see transforms/saved_products.h
};

// What a tensor formula saves for the reader of its backward, or else its gradients.
using Reductions = c10::SmallVector<at::Tensor, 2>;

struct Overload {
  c10::OperatorHandle handle;
  Positions numbers;  // the operands that it takes as Python numbers
  bool is_deferred;   // whether it takes the op's `deferrable` attributes as 0-d tensors
};

// A functional overload returns every output. The other two overwrite the op's targets: one in
// place returns those as well, and a writing one returns only the other outputs.
enum class Form { Functional, InPlace, Writing };

enum class Autocast { Off, Lower, Float32, Widest };

// Ops are never freed: autograd graphs point at them, even after a reload.
struct Op {
  std::string name;
  std::vector<size_t> operands;  // the positions of the tensors, and of the lists of them
  std::array<std::vector<Overload>, 3> forms;
  std::vector<std::optional<size_t>> targets;  // for each output, the input that it overwrites
  Positions written;                           // those inputs
  // With `mutates`, each written input has an output of its own after these.
  size_t num_declared = 0;
  std::optional<size_t> output_mask;
  std::optional<size_t> place;
  Positions unread;      // operands that give only their shape and dtype
  Positions deferrable;  // numbers that compiled code need not know until it runs
  Positions lists;       // attributes that are lists, and not optional
  Positions intermediates;
  Positions views;
  bool is_backward = false;
  bool has_side_effects = false;
  Autocast autocast = Autocast::Off;
  Positions uncast;
  std::optional<Backward> backward;

  // With no `formula`, `item` or `invoke`, it is hand-written.
  std::optional<Formula> formula;
  const Op* item = nullptr;  // the formula that it applies to each position of its lists
  Callback invoke;
  HandWritten hand_written;
  std::vector<std::unique_ptr<DeviceKernels>> devices;
  std::unique_ptr<Planner> planner;
  // If it has requirements, this remembers the calls that have met them. Its plans are empty.
  std::unique_ptr<Planner> checker;
  // For a tensor formula, the op that takes a batch in front of each tensor. It may be this one.
  const Op* batched = nullptr;
  // Forward mode: from the arguments and then the results, a tangent or None for each tensor among
  // those results.
  Callback tangents;
  // The results of a formula by torch's own ops, or none if it has no such form.
  Callback in_torch;
  // Runs the op on DTensors, above autograd, and gives no results if there are none among the
  // arguments. It is set once DTensor has been imported.
  mutable std::atomic<const Callback*> distribute{nullptr};

  const std::vector<Overload>& overloads(Form form) const { return forms[static_cast<int>(form)]; }
  const c10::FunctionSchema& schema() const { return forms.front().front().handle.schema(); }
  size_t num_outputs() const { return targets.size(); }
  bool mutates() const { return num_declared < num_outputs(); }
  const std::string& argument_name(size_t at) const { return schema().arguments()[at].name(); }
  bool is_optional(size_t at) const { return opwright::is_optional(schema().arguments()[at]); }

  // Its tensors all broadcast together, so that a number can stand for one.
  bool is_elementwise() const { return formula && !formula->has_axes; }

  // Whether torch sees the ops that it calls, and not the op itself. A view must be so: torch
  // tracks aliases for its own ops only.
  bool is_composite() const { return views.bits != 0 || (invoke && !backward); }

  Positions wanted_outputs(Arguments arguments) const {
    return {output_mask ? static_cast<uint64_t>(arguments[*output_mask].toInt()) : ~uint64_t{0}};
  }

  // Raises if the arguments fail the op's `choices`, or a line of `require`.
  void check_requirements(Arguments arguments) const {
    if (C10_UNLIKELY(checker != nullptr)) {
      checker->plan(arguments, c10::ScalarType::Undefined);
    }
  }

  // The overload that takes these arguments, if there is one.
  const Overload* find(Arguments arguments, Form form) const;
  // Goes through the whole dispatcher. `stack` holds the arguments, and then the results.
  void call(Stack& stack, Form form = Form::Functional) const;
};

// What the dispatcher passes to a boxed kernel.
struct Call {
  const Op& op;
  Form form;
  const c10::OperatorHandle& handle;
  c10::DispatchKey key;  // as registered. Under the Python dispatcher, `keys` has higher ones.
  c10::DispatchKeySet keys;
  Stack& stack;
  // From `out=`: for each output, None or memory that a backend kernel may use for it.
  Arguments buffers = {};

  bool in_place() const { return form != Form::Functional; }
  size_t num_arguments() const { return handle.schema().arguments().size(); }
  Arguments arguments() const { return torch::jit::last(stack, num_arguments()); }
  Arguments results() const { return torch::jit::last(stack, handle.schema().returns().size()); }
  void redispatch(c10::DispatchKeySet below) const;

  // `results` has one value for each output of the op.
  template <typename Results>
  void finish(Results& results) const {
    torch::jit::drop(stack, num_arguments());
    for (size_t output = 0; output < op.num_outputs(); ++output) {
      if (form != Form::Writing || !op.targets[output]) {
        stack.emplace_back(std::move(results[output]));
      }
    }
  }
};

// Makes `op` the one that the dispatcher runs for each of its overloads.
void install(const Op& op);

// Raises if a tensor that the op reads or writes is sparse or nested, or reaches beyond its memory.
void check_storage(const Op& op, Arguments arguments, bool in_place);

// Other kinds of tensor only wrap the one that has the memory, or have none.
bool has_own_memory(const c10::TensorImpl& tensor);
bool holds_its_elements(const c10::TensorImpl& tensor);

std::optional<int64_t> current_vmap_level();

// Two of the kernels that `install` registers. second_part.h has the others.
void run_formula(const Call& call);
void run_with_autograd(const Call& call);

// Whether it has run the call, which it does for DTensors if `op.distribute` is set.
bool run_distributed(const Call& call);

}  // namespace opwright
OPWRIGHT_END_SHARED
