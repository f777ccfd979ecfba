// Python functions with a way into the dispatcher that is as cheap as a built-in op's.
#include "module.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>

#include "callbacks.h"
#include "tensors/buffers.h"

namespace py = pybind11;

namespace opwright {
namespace {

using c10::TypeKind;

struct EntryPoint {
  const Op* op;
  Form form;
  py::handle general;  // takes every other call, and words the errors
  py::handle deliver;
  std::vector<TypeKind> types;  // of the arguments, without the `?`
};

bool has_torch_function(PyObject* object) {
  static const py::handle disabled =
      py::object(py::module_::import("torch._C").attr("_disabled_torch_function_impl")).release();
  return py::type::handle_of(object).attr("__torch_function__").ptr() != disabled.ptr();
}

// A subclass counts if it leaves calls alone until they reach the dispatcher, as DTensor does.
bool is_plain_tensor(PyObject* object) {
  return (THPVariable_CheckExact(object) ||
          (THPVariable_Check(object) && !has_torch_function(object))) &&
         !THPVariable_Unpack(object).is_nested();
}

// Takes only exact built-in types, whose meaning no subclass can have changed.
bool push_plain(Stack& stack, TypeKind type, PyObject* object) {
  const bool operand = type == TypeKind::TensorType;
  const bool number = operand || type == TypeKind::NumberType;
  const bool real = type == TypeKind::FloatType;
  if (operand && is_plain_tensor(object)) {
    stack.emplace_back(THPVariable_Unpack(object));
  } else if (PyFloat_CheckExact(object) && (number || real)) {
    stack.emplace_back(PyFloat_AS_DOUBLE(object));
  } else if (PyBool_Check(object) && (number || type == TypeKind::BoolType)) {
    stack.emplace_back(object == Py_True);
  } else if (PyLong_CheckExact(object) && (number || real || type == TypeKind::SymIntType)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    real ? stack.emplace_back(static_cast<double>(value)) : stack.emplace_back(value);
    return overflow == 0;
  } else {
    return false;
  }
  return true;
}

bool is_plain(bool takes_tensors, PyObject* object) {
  if (PyList_CheckExact(object) || PyTuple_Check(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(object), [&](PyObject* item) {
      return takes_tensors ? is_plain_tensor(item)
                           : PyLong_CheckExact(item) || PyFloat_CheckExact(item);
    });
  }
  return THPDtype_Check(object) || PyUnicode_CheckExact(object);
}

// Lists, strings and dtypes, by torch's own conversion.
bool push_converted(Stack& stack, const c10::Argument& declared, PyObject* object) {
  const bool is_text = required_type(declared).kind() == TypeKind::StringType;
  if (!is_plain(is_tensor_list(declared), object) || PyUnicode_CheckExact(object) != is_text) {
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

// The overload that takes these objects, which it has put on `stack`. Null if one is unusual.
const Overload* push_arguments(const EntryPoint& entry, c10::ArrayRef<PyObject*> objects,
                               Stack& stack) {
  bool plain = objects.size() == entry.types.size() && !at::impl::torch_function_mode_enabled();
  stack.reserve(objects.size());
  for (size_t i = 0; plain && i < objects.size(); ++i) {
    const TypeKind type = entry.types[i];
    if (objects[i] == Py_None && entry.op->is_optional(i)) {
      stack.emplace_back();
    } else if (type == TypeKind::ListType || type == TypeKind::StringType ||
               type == TypeKind::ScalarTypeType || type == TypeKind::DeviceObjType) {
      plain = push_converted(stack, entry.op->schema().arguments()[i], objects[i]);
    } else {
      plain = push_plain(stack, type, objects[i]);
    }
  }
  return plain ? entry.op->find(stack, entry.form) : nullptr;
}

// Dropping the last C++ reference to a tensor takes the GIL, so these must outlive a call.
c10::SmallVector<at::Tensor, 6> tensors_on(const Op& op, const Stack& stack) {
  c10::SmallVector<at::Tensor, 6> held;
  for (const size_t position : op.operands) {
    for_each_tensor(stack[position], [&](const at::Tensor& tensor) { held.push_back(tensor); });
  }
  return held;
}

const EntryPoint& entry_point_in(PyObject* capsule) {
  return *static_cast<const EntryPoint*>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject* call_entry_point(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const EntryPoint& entry = entry_point_in(self);
  Stack stack;
  const Overload* overload = push_arguments(entry, {objects, objects + count}, stack);
  if (overload == nullptr) {
    return PyObject_Vectorcall(entry.general.ptr(), objects, count, nullptr);
  }
  const auto held = tensors_on(*entry.op, stack);
  {
    const py::gil_scoped_release no_gil;
    overload->handle.callBoxed(stack);
  }
  return wrap_results(stack).release().ptr();
  END_HANDLE_TH_ERRORS
}

// A value for each output, or none unless `out` has a plain tensor for each one that callers see.
Stack buffers_in(const Op& op, PyObject* const& out) {
  c10::ArrayRef<PyObject*> given(out);
  if (PyTuple_CheckExact(out) && PyTuple_GET_SIZE(out) > 1) {
    given = {PySequence_Fast_ITEMS(out), static_cast<size_t>(PyTuple_GET_SIZE(out))};
  }
  Stack buffers(op.num_outputs());
  for (size_t output = 0; output < buffers.size(); ++output) {
    if (op.intermediates.has(output)) {
      continue;
    }
    if (given.empty() || !THPVariable_CheckExact(given.front())) {
      return {};
    }
    buffers[output] = THPVariable_Unpack(given.front());
    given = given.slice(1);
  }
  return given.empty() ? buffers : Stack();
}

PyObject* call_buffered_entry_point(PyObject* self, PyObject* const* objects, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  const EntryPoint& entry = entry_point_in(self);
  Stack stack;
  const Stack buffers = count > 0 ? buffers_in(*entry.op, objects[0]) : Stack();
  const Overload* overload =
      buffers.empty() ? nullptr : push_arguments(entry, {objects + 1, objects + count}, stack);
  bool has_run = false;
  if (overload != nullptr) {
    const auto held = tensors_on(*entry.op, stack);
    const py::gil_scoped_release no_gil;
    has_run = run_with_buffers(*entry.op, *overload, stack, buffers);
  }
  if (!has_run) {
    return PyObject_Vectorcall(entry.general.ptr(), objects, count, nullptr);
  }
  const auto is_done = [](auto& buffer, auto& result) {
    return buffer.isNone() || buffer.is(result);
  };
  const py::handle out(objects[0]);
  return std::equal(buffers.begin(), buffers.end(), stack.begin(), is_done)
             ? out.inc_ref().ptr()
             : entry.deliver(out, wrap_results(stack)).release().ptr();
  END_HANDLE_TH_ERRORS
}

template <auto kCall>
py::object function_for(EntryPoint* entry) {
  static PyMethodDef method{"call", reinterpret_cast<PyCFunction>(kCall), METH_FASTCALL, nullptr};
  for (const c10::Argument& argument : entry->op->schema().arguments()) {
    entry->types.push_back(required_type(argument).kind());
  }
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, py::capsule(entry).ptr()));
}

}  // namespace

py::object make_entry_point(const Op& op, const std::string& name, py::handle general) {
  const auto has_name = [&](Form form) {
    return !op.overloads(form).empty() && op.overloads(form)[0].handle.schema().name() == name;
  };
  const Form form = has_name(Form::InPlace)   ? Form::InPlace
                    : has_name(Form::Writing) ? Form::Writing
                                              : Form::Functional;
  return function_for<call_entry_point>(new EntryPoint{&op, form, general.inc_ref()});
}

py::object make_buffered_entry_point(const Op& op, py::handle general, py::handle deliver) {
  return function_for<call_buffered_entry_point>(
      new EntryPoint{&op, Form::Functional, general.inc_ref(), deliver.inc_ref()});
}

py::object wrap_results(Stack& stack) {
  if (stack.size() <= 1) {
    return stack.empty() ? py::none() : wrap_result(stack[0]);
  }
  py::tuple results(stack.size());
  for (size_t i = 0; i < stack.size(); ++i) {
    results[i] = wrap_result(stack[i]);
  }
  return results;
}

}  // namespace opwright
