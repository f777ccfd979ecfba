// The runtime's Python module, with a way into the dispatcher as cheap as a built-in op's.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include "table.h"

namespace py = pybind11;

namespace opwright {
namespace {

enum class Accepts { Operand, OptionalOperand, Number, Float, Int, Bool, Other };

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
      return *argument.type() == *c10::OptionalType::ofTensor() ? Accepts::OptionalOperand
                                                                : Accepts::Other;
  }
}

// Takes only exact built-in types, whose meaning no subclass can have changed.
bool push_plain(Stack& stack, Accepts accepts, PyObject* object) {
  const bool operand = accepts == Accepts::Operand || accepts == Accepts::OptionalOperand;
  const bool number = operand || accepts == Accepts::Number;
  if (operand && THPVariable_CheckExact(object)) {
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

PyObject* wrap_results(Stack& stack) {
  if (stack.size() == 1) {
    return THPVariable_Wrap(std::move(stack[0]).toTensor());
  }
  py::tuple results(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) {
    results[i] = py::reinterpret_steal<py::object>(THPVariable_Wrap(stack[i].toTensor()));
  }
  return results.release().ptr();
}

PyObject* call_entry_point(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const auto& entry = *static_cast<const EntryPoint*>(PyCapsule_GetPointer(self, nullptr));
  bool plain = static_cast<size_t>(count) == entry.arguments.size() &&
               !at::impl::torch_function_mode_enabled();
  Stack stack;
  stack.reserve(count);
  for (Py_ssize_t i = 0; plain && i < count; ++i) {
    plain = push_plain(stack, entry.arguments[i], objects[i]);
  }
  const Overload* overload = plain ? entry.op->find(stack, entry.in_place) : nullptr;
  if (overload == nullptr) {
    return PyObject_Vectorcall(entry.general.ptr(), objects, count, nullptr);
  }
  {
    const py::gil_scoped_release no_gil;
    overload->handle.callBoxed(stack);
  }
  return wrap_results(stack);
  END_HANDLE_TH_ERRORS
}

const Op* op_in(py::handle capsule) {
  return capsule.is_none() ? nullptr : capsule.cast<py::capsule>().get_pointer<const Op>();
}

py::capsule define(py::handle entry, py::handle overloads, py::handle backward,
                   py::handle load_kernels) {
  const Op* op = read_op(entry, overloads, op_in(backward), load_kernels).release();
  install(*op);
  return py::capsule(op);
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

}  // namespace

// The C++ header for this needs a JSON library that torch does not ship, so ask through Python.
std::optional<int64_t> current_vmap_level() {
  const py::gil_scoped_acquire gil;
  const py::object level = py::module_::import("torch._C._functorch").attr("maybe_current_level")();
  return level.is_none() ? std::nullopt : std::optional(level.cast<int64_t>());
}

}  // namespace opwright

PYBIND11_MODULE(opwright_runtime, module) {
  module.def("define", &opwright::define);
  module.def("entry_point", &opwright::entry_point);
}
