#include "table.h"

#include <torch/csrc/Dtype.h>

namespace py = pybind11;

// From torch/csrc/jit/python/pybind_utils.h, which would add seconds to the runtime's build.
namespace torch::jit {
TORCH_PYTHON_API c10::IValue toIValue(py::handle object, const c10::TypePtr& type,
                                      std::optional<int32_t> length);
}

namespace opwright {
namespace {

template <typename Enum>
Enum read_enum(py::handle name, std::initializer_list<std::string_view> names) {
  const auto text = name.cast<std::string>();
  const auto found = std::find(names.begin(), names.end(), text);
  TORCH_CHECK_VALUE(found != names.end(), "unknown name in an op table: ", text);
  return static_cast<Enum>(found - names.begin());
}

Kind read_kind(py::handle name) {
  return read_enum<Kind>(name, {"bool", "integer", "floating", "complex"});
}

std::optional<size_t> read_optional(py::handle value) {
  return value.is_none() ? std::nullopt : std::optional(value.cast<size_t>());
}

size_t position_in(const c10::FunctionSchema& schema, py::handle name) {
  const auto position = schema.argumentIndexWithName(name.cast<std::string>());
  TORCH_CHECK_VALUE(position, schema.name(), " has no argument ", name.cast<std::string>());
  return *position;
}

Positions read_positions(const c10::FunctionSchema& schema, py::handle names) {
  Positions positions;
  for (const py::handle name : names) {
    positions.add(position_in(schema, name));
  }
  return positions;
}

bool is_tensor(const c10::Argument& argument) {
  return argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor());
}

void read_overloads(Op& op, py::handle overloads) {
  for (const py::handle pair : overloads) {
    const auto [name, overload_name] = pair.cast<std::pair<std::string, std::string>>();
    Overload overload{
        c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload_name.c_str()), {}};
    const c10::FunctionSchema& schema = overload.handle.schema();
    const std::vector<c10::Argument>& arguments = schema.arguments();
    if (op.functional.empty()) {
      op.targets.resize(schema.returns().size());
      for (size_t position = 0; position < arguments.size(); ++position) {
        if (is_tensor(arguments[position])) {
          op.operands.push_back(position);
        }
      }
    }
    for (const size_t position : op.operands) {
      if (!is_tensor(arguments[position])) {
        overload.numbers.add(position);
      }
      for (size_t output = 0; output < op.num_outputs(); ++output) {
        const c10::AliasInfo* written = arguments[position].alias_info();
        const c10::AliasInfo* returned = schema.returns()[output].alias_info();
        if (written && returned && *written == *returned) {
          op.targets[output] = position;
        }
      }
    }
    (schema.is_mutable() ? op.inplace : op.functional).push_back(overload);
  }
}

std::unique_ptr<DeviceKernels> read_device(py::handle name, py::handle dtypes, py::handle load) {
  auto kernels = std::make_unique<DeviceKernels>();
  const auto device = name.cast<std::string>();
  kernels->device = c10::Device(device).type();
  const py::module_ torch = py::module_::import("torch");
  for (const py::handle dtype_name : dtypes.attr("split")()) {
    const py::object dtype = torch.attr(dtype_name);
    TORCH_CHECK_VALUE(THPDtype_Check(dtype.ptr()), "not a dtype: ", dtype_name.cast<std::string>());
    kernels->dtypes.push_back(reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type);
  }
  // Like the op, this reference is never released.
  kernels->load = [load = load.inc_ref(), device] {
    const py::gil_scoped_acquire gil;
    return reinterpret_cast<const KernelList*>(load(device).cast<uintptr_t>());
  };
  return kernels;
}

Formula read_formula(const c10::FunctionSchema& schema, py::handle entry, py::handle load) {
  Formula formula;
  for (const auto [kind, source] : py::dict(entry.attr("variants"))) {
    Variant& variant = formula.variants[static_cast<size_t>(read_kind(kind))].emplace();
    for (const py::handle output : source.attr("outputs")) {
      variant.outputs.push_back(read_kind(output));
    }
    variant.reads = read_positions(schema, source.attr("reads"));
    variant.masks = read_positions(schema, source.attr("masks"));
    variant.compared = read_positions(schema, source.attr("compared"));
  }
  for (const auto [kind, higher] : py::dict(entry.attr("promotes_to"))) {
    formula.promotes_to[static_cast<size_t>(read_kind(kind))] = read_kind(higher);
  }
  for (const auto [device, dtypes] : py::dict(entry.attr("dtypes"))) {
    formula.devices.push_back(read_device(device, dtypes, load));
  }
  for (const py::handle name : entry.attr("attributes")) {
    const size_t position = position_in(schema, name);
    formula.attributes.push_back(position);
    if (schema.arguments()[position].type()->kind() == c10::TypeKind::NumberType) {
      formula.promoted_attributes.add(position);
    } else if (is_tensor(schema.arguments()[position])) {
      formula.presence_attributes.add(position);
    }
  }
  if (const py::object mask = entry.attr("output_mask"); !mask.is_none()) {
    formula.output_mask = position_in(schema, mask);
  }
  formula.cost = entry.attr("cost").cast<int64_t>();
  return formula;
}

Backward read_backward(const c10::FunctionSchema& forward, py::handle entry, const Op& op) {
  Backward backward{&op,
                    {},
                    {},
                    read_positions(forward, entry.attr("constant_in")),
                    entry.attr("separable").cast<bool>()};
  for (const py::handle written : entry.attr("sources")) {
    const c10::Argument& argument = op.schema().arguments().at(backward.sources.size());
    const py::object which = written.attr("which");
    Source& source = backward.sources.emplace_back();
    source.of =
        read_enum<Source::Of>(written.attr("of"), {"input", "output", "output_grad", "constant"});
    if (source.of == Source::Of::Constant) {
      source.constant = torch::jit::toIValue(which, argument.real_type(), std::nullopt);
    } else {
      source.index =
          source.of == Source::Of::Input ? position_in(forward, which) : which.cast<size_t>();
    }
  }
  for (const py::handle gradient : entry.attr("gradients")) {
    backward.gradients.push_back({position_in(forward, gradient.attr("input")),
                                  read_positions(op.schema(), gradient.attr("needs")),
                                  read_optional(gradient.attr("same_as"))});
  }
  return backward;
}

}  // namespace

std::unique_ptr<Op> read_op(py::handle entry, py::handle overloads, const Op* backward,
                            py::handle load_kernels) {
  auto op = std::make_unique<Op>();
  read_overloads(*op, overloads);
  op->name = op->schema().name();
  op->formula = read_formula(op->schema(), entry.attr("kernel"), load_kernels);
  if (backward != nullptr) {
    const py::object link = entry.attr("backward");
    op->node_name = link.attr("node").cast<std::string>();
    op->backward = read_backward(op->schema(), link, *backward);
  }
  return op;
}

}  // namespace opwright
