// The runtime's Python module.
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

Op* define(py::handle entry, py::handle binding, const Op* backward, const Op* batched,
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
  return op;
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
Stack operands_in(const Op& op, const py::args& given) {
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
py::object kernel_dtype(const Op& op, const py::args& given) {
  const Stack stack = operands_in(op, given);
  const c10::Device device = common_device(op, tensor_operands(op, stack));
  return dtype_object(promote(op, stack, device.type()).dtype);
}

// Raises as a call on these tensors would if its writes overlap. Returns how many pairs it tested.
int64_t check_writes(const Op& op, const py::args& given) {
  return check_overlaps(op, operands_in(op, given)).pairs_tested;
}

// The fake kernel of an op whose device does not follow from its tensors.
py::object fake(const Op& op, const py::args& given) {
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
  py::class_<opwright::Op, std::unique_ptr<opwright::Op, py::nodelete>>(module, "Op",
                                                                        py::module_local());
  module.def("define_schema", torch::wrap_pybind_function(&opwright::define_schema));
  module.def("set_second_part", [](py::handle function) {
    opwright::set_second_part(opwright::second_part_loader(function));
  });
  module.def("define", &opwright::define);
  module.def("fake", torch::wrap_pybind_function(&opwright::fake));
  module.def("distribute", &opwright::distribute);
  module.def("share_version", &opwright::share_version);
  module.def("kernel_dtype", torch::wrap_pybind_function(&opwright::kernel_dtype));
  module.def("check_writes", torch::wrap_pybind_function(&opwright::check_writes));
  module.def("set_transposing", &opwright::set_transposing);
  module.def("targets", [](const opwright::Op& op) { return op.targets; });
  module.def("entry_point", &opwright::make_entry_point);
  module.def("buffered_entry_point", &opwright::make_buffered_entry_point);
}
