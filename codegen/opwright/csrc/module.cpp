// The runtime's Python module.
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include "callbacks.h"
#include "entry_points.h"
#include "formula/promotion.h"
#include "hand_written/hand_written.h"
#include "table.h"
#include "tensors/layout.h"
#include "tensors/overlap.h"
#include "transforms/forward_mode.h"

namespace py = pybind11;

namespace opwright {
namespace {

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

py::capsule define(py::handle entry, py::handle binding, py::handle backward, py::handle batched,
                   py::handle item, py::handle exact) {
  Op* op = read_op(entry, binding, op_in(backward)).release();
  op->batched = op->formula && op->formula->batched ? op : op_in(batched);
  op->item = op_in(item);
  if (op->formula) {
    op->formula->exact = op_in(exact);
  }
  install(*op);
  return py::capsule(static_cast<const Op*>(op));
}

// For the form that has this qualified name.
py::object entry_point(py::handle capsule, const std::string& name, py::handle general) {
  const Op& op = *op_in(capsule);
  const auto has_name = [&](Form form) {
    return !op.overloads(form).empty() && op.overloads(form)[0].handle.schema().name() == name;
  };
  const Form form = has_name(Form::InPlace)   ? Form::InPlace
                    : has_name(Form::Writing) ? Form::Writing
                                              : Form::Functional;
  return make_entry_point(op, form, general);
}

py::object buffered_entry_point(py::handle capsule, py::handle general, py::handle deliver) {
  return make_buffered_entry_point(*op_in(capsule), general, deliver);
}

void distribute(py::handle capsule, py::handle function) {
  const Op& op = *op_in(capsule);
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

// Raises as a call on these tensors would if its writes overlap. Returns how many pairs it tested.
int64_t check_writes(py::handle capsule, const py::args& given) {
  const Op& op = *op_in(capsule);
  Stack stack(given.size());
  for (const size_t position : op.operands) {
    if (const py::object value = given[position]; THPVariable_Check(value.ptr())) {
      stack[position] = THPVariable_Unpack(value.ptr());
    } else if (py::isinstance<py::list>(value)) {
      stack[position] = torch::jit::toIValue(value, c10::ListType::ofTensors());
    }
  }
  return check_overlaps(op, stack).pairs_tested;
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
  module.def("check_writes", torch::wrap_pybind_function(&opwright::check_writes));
  module.def("set_transposing", &opwright::set_transposing);
  module.def("targets", &opwright::targets);
  module.def("entry_point", &opwright::entry_point);
  module.def("buffered_entry_point", &opwright::buffered_entry_point);
}
