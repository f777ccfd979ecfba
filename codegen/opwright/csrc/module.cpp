// The runtime's Python module.
#include <ATen/detail/FunctionTraits.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include "callbacks.h"
#include "formula/promotion.h"
#include "module.h"
#include "second_part.h"
#include "tensors/layout.h"
#include "tensors/overlap.h"
#include "transforms/recording.h"

namespace py = pybind11;

namespace opwright {
namespace {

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

py::object define(py::handle entry, py::handle binding, const Op* backward, const Op* batched,
                  const Op* item, const Op* exact, const Op* reader, const Op* saver) {
  Op* op = read_op(entry, binding, backward).release();
  op->batched = op->formula && op->formula->batched ? op : batched;
  op->item = item;
  if (op->formula) {
    op->formula->exact = exact;
  }
  if (op->backward) {
    op->backward->reader = reader;
    op->backward->saver = saver;
  }
  install(*op);
  return op_object(*op);
}

void distribute(const Op& op, py::handle function) {
  op.distribute = new Callback(optional_callback(op, function));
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

// The tensors and the numbers among the arguments, with None for the others.
Stack operands_in(const Op& op, const py::tuple& given) {
  Stack stack(given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (const py::object value = given[i]; THPVariable_Check(value.ptr())) {
      stack[i] = THPVariable_Unpack(value.ptr());
    } else if (PyNumber_Check(value.ptr())) {
      stack[i] = torch::jit::toIValue(value, c10::NumberType::get());
    } else if (py::isinstance<py::list>(value) && holds_tensors(op.schema().arguments().at(i))) {
      stack[i] = torch::jit::toIValue(value, c10::ListType::ofTensors());
    }
  }
  return stack;
}

// The dtype that selects a formula's kernel. `given` has every argument, with no symbolic number.
py::object kernel_dtype(const Op& op, const py::tuple& given) {
  const Stack stack = operands_in(op, given);
  const c10::Device device = common_device(op, tensor_operands(op, stack));
  return dtype_object(promote(op, stack, device.type()).dtype);
}

// Raises as a call on these tensors would if its writes overlap. Returns how many pairs it tested.
int64_t check_writes(const Op& op, const py::tuple& given) {
  return check_overlaps(op, operands_in(op, given)).pairs_tested;
}

// The fake kernel of an op whose device does not follow from its tensors.
py::object fake(const Op& op, const py::tuple& given) {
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

void load_second_part_by(py::handle function) { set_second_part(second_part_loader(function)); }

std::vector<std::optional<size_t>> targets(const Op& op) { return op.targets; }

template <typename T>
decltype(auto) read_parameter(py::handle given) {
  if constexpr (std::is_same_v<T, const Op*>) {
    return op_in(given);
  } else if constexpr (std::is_same_v<T, const Op&>) {
    TORCH_CHECK_TYPE(!given.is_none(), "an op is needed");
    return *op_in(given);
  } else {
    return given.cast<std::decay_t<T>>();
  }
}

template <typename Result, typename... Parameters, size_t... kAt>
py::object call_with(Result (*function)(Parameters...), c10::ArrayRef<PyObject*> given,
                     std::index_sequence<kAt...>) {
  TORCH_CHECK_TYPE(given.size() == sizeof...(kAt), sizeof...(kAt), " arguments are needed");
  const auto call = [&] { return function(read_parameter<Parameters>(given[kAt])...); };
  if constexpr (std::is_void_v<Result>) {
    call();
    return py::none();
  } else if constexpr (std::is_same_v<Result, py::object>) {
    return call();
  } else {
    return py::cast(call());
  }
}

template <auto kFunction>
PyObject* call_from_python(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  using Traits = function_traits<decltype(kFunction)>;
  return call_with(kFunction, {given, given + count}, std::make_index_sequence<Traits::arity>())
      .release()
      .ptr();
  END_HANDLE_TH_ERRORS
}

// pybind11's own `def` and `class_` would add seconds to the first build.
template <auto kFunction>
PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(call_from_python<kFunction>), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {method<define_schema>("define_schema"),
                         method<load_second_part_by>("set_second_part"),
                         method<define>("define"),
                         method<fake>("fake"),
                         method<distribute>("distribute"),
                         method<share_version>("share_version"),
                         method<kernel_dtype>("kernel_dtype"),
                         method<check_writes>("check_writes"),
                         method<set_transposing>("set_transposing"),
                         method<targets>("targets"),
                         method<make_entry_point>("entry_point"),
                         method<make_buffered_entry_point>("buffered_entry_point"),
                         {}};

PyModuleDef module{PyModuleDef_HEAD_INIT, "opwright_runtime", nullptr, -1, methods};

}  // namespace
}  // namespace opwright

PyMODINIT_FUNC PyInit_opwright_runtime() { return PyModule_Create(&opwright::module); }
