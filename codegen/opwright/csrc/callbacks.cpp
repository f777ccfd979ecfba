#include "callbacks.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>

#include "tensors/overlap.h"

namespace py = pybind11;

namespace opwright {
namespace {

constexpr char kOpName[] = "opwright.Op";

// Holds the GIL, and keeps Dynamo from tracing what is called meanwhile as a frame of its own.
class InPython {
 public:
  InPython() : dynamo_(set_eval_frame()(py::none())) {}
  ~InPython() {
    if (!dynamo_.is_none()) {
      set_eval_frame()(dynamo_);
    }
  }

 private:
  static py::handle set_eval_frame() {
    static py::handle function;  // the GIL guards it
    if (!function) {
      const py::object frames = py::module_::import("torch._C").attr("_dynamo").attr("eval_frame");
      function = py::object(frames.attr("set_eval_frame")).release();
    }
    return function;
  }

  py::gil_scoped_acquire gil_;
  py::object dynamo_;
};

py::tuple python_arguments(const Op& op, Arguments arguments) {
  py::tuple objects(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_dtype =
        !arguments[i].isNone() &&
        required_type(op.schema().arguments()[i]).kind() == c10::TypeKind::ScalarTypeType;
    objects[i] =
        is_dtype ? dtype_object(arguments[i].toScalarType()) : torch::jit::toPyObject(arguments[i]);
  }
  return objects;
}

bool is_sequence(py::handle object) {
  return PyTuple_Check(object.ptr()) || PyList_Check(object.ptr());
}

// An iterator would hold a reference to each.
c10::ArrayRef<PyObject*> borrowed_items(py::handle sequence) {
  return {PySequence_Fast_ITEMS(sequence.ptr()),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr()))};
}

// `is_kept` says that the kernel still holds what `object` is a part of.
c10::IValue read_result(const Op& op, size_t output, py::handle object, bool is_list, bool is_kept,
                        Arguments arguments) {
  if (object.is_none()) {
    return {};
  }
  is_kept |= object.ref_count() > 1;
  TORCH_CHECK_TYPE(is_list ? is_sequence(object) : THPVariable_Check(object.ptr()), op.name,
                   ": output ", output, " must be a ", is_list ? "list of tensors" : "tensor",
                   ", but it is of type ", Py_TYPE(object.ptr())->tp_name);
  if (!is_list) {
    // Callers may overwrite a result, so one that the kernel keeps, as in a cache, is copied.
    const at::Tensor& result = THPVariable_Unpack(object.ptr());
    is_kept |= result.use_count() > 1 || (result.has_storage() && result.storage().use_count() > 1);
    // A recording holds every result too, and its kernel has promised to keep none.
    const bool is_target = op.targets[output] && arguments[*op.targets[output]].is(result);
    const bool stays = !is_kept || is_target || op.is_composite() || op.hand_written.replays;
    return stays ? result : result.clone(at::MemoryFormat::Contiguous);
  }
  Stack items;
  for (const py::handle item : borrowed_items(object)) {
    items.push_back(read_result(op, output, item, /*is_list=*/false, is_kept, arguments));
    TORCH_CHECK_TYPE(items.back().isTensor(), op.name, ": output ", output, " holds a None");
  }
  return tensor_list(items);
}

// A new tensor is most likely a result that was meant to be written, as from `index_copy`.
void check_nothing_is_lost(const Op& op, py::handle returned, Arguments arguments) {
  if (!THPVariable_Check(returned.ptr())) {
    return;
  }
  const at::Tensor& result = THPVariable_Unpack(returned.ptr());
  TORCH_CHECK_TYPE(shares_memory(result, arguments), op.name, " has no output, but its kernel ",
                   "returned a new tensor. Write that to an argument, or declare an `output`.");
}

Stack read_results(const Op& op, py::handle returned, Arguments arguments) {
  const c10::ArrayRef<c10::Argument> declared(op.schema().returns().data(), op.num_declared);
  if (declared.empty()) {
    check_nothing_is_lost(op, returned, arguments);
    return {};
  }
  if (declared.size() == 1) {
    return {
        read_result(op, 0, returned, is_tensor_list(declared[0]), /*is_kept=*/false, arguments)};
  }
  TORCH_CHECK_TYPE(is_sequence(returned) && py::len(returned) == declared.size(), op.name, " has ",
                   declared.size(), " outputs, so its kernel must return a tuple of as many");
  Stack results;
  for (const py::handle each : borrowed_items(returned)) {
    const bool is_list = is_tensor_list(declared[results.size()]);
    results.push_back(
        read_result(op, results.size(), each, is_list, returned.ref_count() > 1, arguments));
  }
  return results;
}

at::SymDimVector read_sizes(py::handle shape) {
  at::SymDimVector sizes;
  for (const py::handle size : shape) {
    sizes.push_back(size.cast<c10::SymInt>());
  }
  return sizes;
}

Placed read_placed(py::handle given) {
  Placed placed{given.attr("sizes").cast<std::vector<int64_t>>(),
                given.attr("rest").cast<std::vector<int64_t>>()};
  for (const py::handle operand : given.attr("operands")) {
    auto& axes = placed.operands.emplace_back();
    for (const py::handle axis : operand) {
      const auto [size, dim, step, rest_dims] = axis.cast<std::array<int64_t, 4>>();
      axes.push_back({size, dim, step, rest_dims});
    }
  }
  for (const py::handle tail : given.attr("tails")) {
    const auto [output, start, source] = tail.cast<std::array<int64_t, 3>>();
    placed.tails.push_back({output, start, source});
  }
  placed.may_overwrite = given.attr("may_overwrite").cast<bool>();
  placed.nesting = given.attr("nesting").cast<size_t>();
  placed.lines = given.attr("lines").cast<std::vector<int64_t>>();
  placed.spaced = given.attr("spaced").cast<std::vector<bool>>();
  for (const py::handle meta : given.attr("saved")) {
    placed.saved.push_back({read_sizes(meta.attr("shape")), read_dtype(meta.attr("dtype"))});
  }
  if (const py::object blocks = given.attr("blocks"); !blocks.is_none()) {
    placed.blocks = read_block_plan(blocks);
  }
  return placed;
}

Plan read_plan(const Op& op, py::handle given) {
  Plan plan;
  for (const py::handle output : given.attr("outputs")) {
    auto& metas = plan.outputs.emplace_back();
    bool batched = true;
    if (!output.is_none()) {
      metas.emplace();
      const py::object alone = py::make_tuple(output);
      for (const py::handle meta : is_sequence(output) ? output : py::handle(alone)) {
        metas->push_back({read_sizes(meta.attr("shape")), read_dtype(meta.attr("dtype"))});
        batched &= meta.attr("batched").cast<bool>();
      }
    }
    if (batched) {
      plan.batched_outputs.add(plan.outputs.size() - 1);
    }
  }
  for (const auto [position, shape] : py::dict(given.attr("leading"))) {
    plan.leading.emplace_back(position.cast<size_t>(),
                              shape.is_none() ? std::nullopt : std::optional(read_sizes(shape)));
  }
  for (const auto [key, value] : py::dict(given.attr("batched_attributes"))) {
    const auto position = key.cast<size_t>();
    plan.batched_attributes.emplace_back(
        position, torch::jit::toIValue(value, op.schema().arguments().at(position).real_type()));
  }
  plan.is_dynamic = given.attr("is_dynamic").cast<bool>();
  plan.kernel_broadcasts = given.attr("kernel_broadcasts").cast<bool>();
  if (const py::object placed = given.attr("placed"); !placed.is_none()) {
    plan.placed = read_placed(placed);
  }
  return plan;
}

}  // namespace

py::object dtype_object(c10::ScalarType dtype) {
  return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype)));
}

c10::ScalarType read_dtype(py::handle dtype) {
  if (py::isinstance<py::str>(dtype)) {
    return read_dtype(py::module_::import("torch").attr(dtype));
  }
  TORCH_CHECK_TYPE(THPDtype_Check(dtype.ptr()), "not a dtype: ", std::string(py::repr(dtype)));
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

py::object op_object(const Op& op) {
  return py::reinterpret_steal<py::object>(PyCapsule_New(const_cast<Op*>(&op), kOpName, nullptr));
}

const Op* op_in(py::handle object) {
  if (object.is_none()) {
    return nullptr;
  }
  TORCH_CHECK_TYPE(PyCapsule_IsValid(object.ptr(), kOpName), "not an op");
  return static_cast<const Op*>(PyCapsule_GetPointer(object.ptr(), kOpName));
}

Callback kernel_callback(const Op& op, py::handle function) {
  const auto call = [&op, function = function.inc_ref()](Arguments arguments) {
    const InPython in_python;
    return read_results(op, function(*python_arguments(op, arguments)), arguments);
  };
  return function.is_none() ? Callback() : call;
}

Callback optional_callback(const Op& op, py::handle function) {
  return [&op, function = function.inc_ref()](Arguments arguments) {
    const InPython in_python;
    const py::object returned = function(*python_arguments(op, arguments));
    const std::vector<c10::Argument>& declared = op.schema().returns();
    if (returned.ptr() == Py_NotImplemented) {
      return Stack();
    }
    Stack results(std::max<size_t>(declared.size(), 1));
    for (size_t i = 0; i < declared.size(); ++i) {
      const py::object result = declared.size() == 1 ? returned : returned[py::int_(i)];
      results[i] = torch::jit::toIValue(result, declared[i].type());
    }
    return results;
  };
}

Callback tangents_callback(const Op& op, py::handle function) {
  return [&op, function = function.inc_ref()](Arguments values) {
    const InPython in_python;
    const size_t count = op.schema().arguments().size();
    py::list results;
    for (const c10::IValue& result : values.slice(count)) {
      results.append(torch::jit::toPyObject(result));
    }
    Stack tangents;
    for (const py::handle each : function(python_arguments(op, values.slice(0, count)), results)) {
      tangents.push_back(torch::jit::toIValue(each, c10::OptionalType::ofTensor()));
    }
    return tangents;
  };
}

std::unique_ptr<Planner> make_planner(const Op& op, py::handle function, bool remembers,
                                      Positions ignored) {
  const auto infer = [&op, function = function.inc_ref()](Arguments arguments,
                                                          c10::ScalarType dtype, bool is_fake) {
    const InPython in_python;
    const py::object selected =
        dtype == c10::ScalarType::Undefined ? py::none() : dtype_object(dtype);
    const py::object plan = function(python_arguments(op, arguments), selected, is_fake);
    return plan.is_none() ? Plan() : read_plan(op, plan);
  };
  return function.is_none()
             ? nullptr
             : std::make_unique<Planner>(infer, remembers, op.formula.has_value(), ignored);
}

std::function<const KernelList*(size_t)> kernel_loader(py::handle function) {
  return [function = function.inc_ref()](size_t nesting) {
    const InPython in_python;
    return reinterpret_cast<const KernelList*>(function(nesting).cast<uintptr_t>());
  };
}

std::function<const SecondPart*()> second_part_loader(py::handle function) {
  return [function = function.inc_ref()] {
    const InPython in_python;
    return reinterpret_cast<const SecondPart*>(function().cast<uintptr_t>());
  };
}

// The C++ header for this needs a JSON library that torch does not ship, so ask through Python.
std::optional<int64_t> current_vmap_level() {
  const py::gil_scoped_acquire gil;
  const py::object level = py::module_::import("torch._C._functorch").attr("maybe_current_level")();
  return level.is_none() ? std::nullopt : std::optional(level.cast<int64_t>());
}

}  // namespace opwright
