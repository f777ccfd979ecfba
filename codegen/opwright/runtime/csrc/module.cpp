// The runtime's Python module, with a way into the dispatcher as cheap as a built-in op's.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include "callbacks.h"
#include "formula/promotion.h"
#include "hand_written/hand_written.h"
#include "layout.h"
#include "table.h"

namespace py = pybind11;

namespace opwright {
namespace {

enum class Accepts { Operand, OptionalOperand, Number, Float, Int, Bool, Tensors, Other };

struct EntryPoint {
  const Op* op;
  bool in_place;
  std::vector<Accepts> arguments;
  py::handle general;  // takes every other call, and words the errors
};

Accepts accepted_by(const c10::Argument& argument) {
  switch (argument.real_type()->kind()) {
    case c10::TypeKind::TensorType:
      return Accepts::Operand;
    case c10::TypeKind::NumberType:
      return Accepts::Number;
    case c10::TypeKind::FloatType:
      return Accepts::Float;
    case c10::TypeKind::SymIntType:
      return Accepts::Int;
    case c10::TypeKind::BoolType:
      return Accepts::Bool;
    default:
      return is_tensor_list(argument)  ? Accepts::Tensors
             : holds_tensors(argument) ? Accepts::OptionalOperand
                                       : Accepts::Other;
  }
}

bool has_torch_function(PyObject* object) {
  static const py::handle disabled =
      py::object(py::module_::import("torch._C").attr("_disabled_torch_function_impl")).release();
  return py::type::handle_of(object).attr("__torch_function__").ptr() != disabled.ptr();
}

// A subclass counts if it leaves calls alone until they reach the dispatcher, as DTensor does.
bool is_plain_tensor(PyObject* object) {
  return THPVariable_CheckExact(object) ||
         (THPVariable_Check(object) && !has_torch_function(object));
}

// Takes only exact built-in types, whose meaning no subclass can have changed.
bool push_plain(Stack& stack, Accepts accepts, PyObject* object) {
  const bool operand = accepts == Accepts::Operand || accepts == Accepts::OptionalOperand;
  const bool number = operand || accepts == Accepts::Number;
  if (operand && is_plain_tensor(object)) {
    stack.emplace_back(THPVariable_Unpack(object));
  } else if (PyFloat_CheckExact(object) && (number || accepts == Accepts::Float)) {
    stack.emplace_back(PyFloat_AS_DOUBLE(object));
  } else if (PyBool_Check(object) && (number || accepts == Accepts::Bool)) {
    stack.emplace_back(object == Py_True);
  } else if (PyLong_CheckExact(object) &&
             (number || accepts == Accepts::Int || accepts == Accepts::Float)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    accepts == Accepts::Float ? stack.emplace_back(static_cast<double>(value))
                              : stack.emplace_back(value);
    return overflow == 0;
  } else if (object == Py_None && accepts == Accepts::OptionalOperand) {
    stack.emplace_back();
  } else {
    return false;
  }
  return true;
}

bool is_plain(Accepts accepts, PyObject* object) {
  if (PyList_CheckExact(object) || PyTuple_Check(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object), [&](PyObject* item) {
      return accepts == Accepts::Tensors ? is_plain_tensor(item)
                                         : PyLong_CheckExact(item) || PyFloat_CheckExact(item);
    });
  }
  return object == Py_None || THPDtype_Check(object) || PyUnicode_CheckExact(object);
}

// Lists, strings and dtypes, by torch's own conversion.
bool push_converted(Stack& stack, Accepts accepts, const c10::Argument& declared,
                    PyObject* object) {
  const bool is_text = required_type(declared).kind() == c10::TypeKind::StringType;
  if (!is_plain(accepts, object) || PyUnicode_CheckExact(object) != is_text) {
    return false;
  }
  try {
    stack.push_back(torch::jit::toIValue(object, declared.real_type()));
    return true;
  } catch (const std::exception&) {
    return false;  // the general call says what is wrong
  }
}

py::object wrap_result(c10::IValue& result) {
  return result.isTensor()
             ? py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(result).toTensor()))
             : torch::jit::toPyObject(std::move(result));
}

py::object wrap_results(Stack& stack) {
  if (stack.size() == 1) {
    return wrap_result(stack[0]);
  }
  py::tuple results(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) {
    results[i] = wrap_result(stack[i]);
  }
  return results;
}

PyObject* call_entry_point(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto& entry = *static_cast<const EntryPoint*>(PyCapsule_GetPointer(self, nullptr));
  bool plain = static_cast<size_t>(count) == entry.arguments.size() &&
               !at::impl::torch_function_mode_enabled();
  Stack stack;
  stack.reserve(count);
  for (Py_ssize_t i = 0; plain && i < count; ++i) {
    const Accepts accepts = entry.arguments[i];
    plain = accepts == Accepts::Tensors || accepts == Accepts::Other
                ? push_converted(stack, accepts, entry.op->schema().arguments()[i], objects[i])
                : push_plain(stack, accepts, objects[i]);
  }
  const Overload* overload = plain ? entry.op->find(stack, entry.in_place) : nullptr;
  if (overload == nullptr) {
    return PyObject_Vectorcall(entry.general.ptr(), objects, count, nullptr);
  }
  // Dropping the last C++ reference to a tensor takes the GIL, so these outlive the call.
  c10::SmallVector<at::Tensor, 6> held;
  for (const size_t position : entry.op->operands) {
    for_each_tensor(stack[position], [&](const at::Tensor& tensor) { held.push_back(tensor); });
  }
  {
    const py::gil_scoped_release no_gil;
    overload->handle.callBoxed(stack);
  }
  return wrap_results(stack).release().ptr();
  END_HANDLE_TH_ERRORS
}

const Op* op_in(py::handle capsule) {
  return capsule.is_none() ? nullptr : capsule.cast<py::capsule>().get_pointer<const Op>();
}

// The schema stays for good. torch aborts if it removes one of two overloads that look alike.
void define_schema(const std::string& text, const py::dict& defaults, bool uncapturable) {
  const c10::FunctionSchema parsed = torch::jit::parseSchema(text);
  std::vector<c10::Argument> arguments = parsed.arguments();
  // Only a run of arguments at the end can have defaults.
  for (auto each = arguments.rbegin(); each != arguments.rend(); ++each) {
    if (each->default_value()) {
      continue;
    }
    const py::str name(each->name());
    if (!defaults.contains(name) || (defaults[name].is_none() && !is_optional(*each))) {
      break;
    }
    *each =
        c10::Argument(each->name(), each->type(), each->real_type(), each->N(),
                      torch::jit::toIValue(defaults[name], each->real_type()), /*kwarg_only=*/false,
                      each->alias_info() ? std::optional(*each->alias_info()) : std::nullopt);
  }
  c10::FunctionSchema schema = parsed.cloneWithArguments(std::move(arguments));
  schema.setAliasAnalysis(c10::AliasAnalysisKind::FROM_SCHEMA);
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>();
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  if (uncapturable) {
    tags.push_back(at::Tag::cudagraph_unsafe);
  }
  handles.push_back(
      c10::Dispatcher::singleton().registerDef(std::move(schema), "opwright runtime", tags));
}

py::capsule define(py::handle entry, py::handle binding, py::handle backward, py::handle batched) {
  Op* op = read_op(entry, binding, op_in(backward)).release();
  op->batched = op->formula && op->formula->batched ? op : op_in(batched);
  install(*op);
  return py::capsule(static_cast<const Op*>(op));
}

py::object entry_point(py::handle op, bool in_place, py::handle general) {
  static PyMethodDef method{"call", reinterpret_cast<PyCFunction>(call_entry_point), METH_FASTCALL,
                            nullptr};
  auto* entry = new EntryPoint{op_in(op), in_place, {}, general.inc_ref()};
  for (const c10::Argument& argument : entry->op->schema().arguments()) {
    entry->arguments.push_back(accepted_by(argument));
  }
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, py::capsule(entry).ptr()));
}

void distribute(py::handle capsule, py::handle function) {
  const Op& op = *op_in(capsule);
  op.distribute = new Callback(distribution_callback(op, function));
}

// From now on, autograd takes a write to either tensor for a write to both.
void share_version(py::handle tensor, py::handle source) {
  const at::Tensor& follower = THPVariable_Unpack(tensor.ptr());
  const at::Tensor& leader = THPVariable_Unpack(source.ptr());
  if (!follower.is_inference() && !leader.is_inference()) {
    follower.unsafeGetTensorImpl()->set_version_counter(
        leader.unsafeGetTensorImpl()->version_counter());
  }
}

// For each output, the position of the argument that it overwrites in place, or None.
py::list targets(py::handle capsule) {
  py::list positions;
  for (const std::optional<size_t>& position : op_in(capsule)->targets) {
    positions.append(position ? py::object(py::int_(*position)) : py::none());
  }
  return positions;
}

// The dtype that selects a formula's kernel. `given` has every argument, with no symbolic number.
py::object kernel_dtype(py::handle capsule, const py::args& given) {
  Stack stack;
  for (const py::handle value : given) {
    if (THPVariable_Check(value.ptr())) {
      stack.emplace_back(THPVariable_Unpack(value.ptr()));
    } else if (PyNumber_Check(value.ptr())) {
      stack.push_back(torch::jit::toIValue(value, c10::NumberType::get()));
    } else {
      stack.emplace_back();
    }
  }
  const Op& op = *op_in(capsule);
  const c10::Device device = common_device(op, tensor_operands(op, stack));
  return dtype_object(promote(op, stack, device.type()).dtype);
}

// The fake kernel of an op whose device does not follow from its tensors.
py::object fake(py::handle capsule, const py::args& given) {
  const Op& op = *op_in(capsule);
  Stack stack;
  for (const c10::Argument& declared : op.schema().arguments()) {
    // torch drops trailing arguments that equal their defaults.
    stack.push_back(stack.size() < given.size()
                        ? torch::jit::toIValue(given[stack.size()], declared.real_type())
                        : declared.default_value().value());
  }
  stack = empty_results(op, std::move(stack));
  return wrap_results(stack);
}

}  // namespace
}  // namespace opwright

PYBIND11_MODULE(opwright_runtime, module) {
  module.def("define_schema", torch::wrap_pybind_function(&opwright::define_schema));
  module.def("define", &opwright::define);
  module.def("fake", torch::wrap_pybind_function(&opwright::fake));
  module.def("distribute", &opwright::distribute);
  module.def("share_version", &opwright::share_version);
  module.def("kernel_dtype", torch::wrap_pybind_function(&opwright::kernel_dtype));
  module.def("targets", &opwright::targets);
  module.def("entry_point", &opwright::entry_point);
}
