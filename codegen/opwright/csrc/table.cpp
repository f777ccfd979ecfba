#include "table.h"

#include "callbacks.h"

namespace py = pybind11;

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

Positions read_indices(py::handle indices) {
  Positions positions;
  for (const py::handle index : indices) {
    positions.add(index.cast<size_t>());
  }
  return positions;
}

// What the functional schema, which comes first, says of the arguments.
void read_signature(Op& op, const c10::FunctionSchema& schema, py::handle mutated) {
  const std::vector<c10::Argument>& arguments = schema.arguments();
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (holds_tensors(arguments[position])) {
      op.operands.push_back(position);
    } else if (required_type(arguments[position]).kind() == c10::TypeKind::DeviceObjType) {
      op.place = op.place.value_or(position);
    } else if (arguments[position].type()->kind() == c10::TypeKind::ListType) {
      op.lists.add(position);
    }
  }
  op.num_declared = schema.returns().size() - py::len(mutated);
  op.targets.resize(op.num_declared);
  for (const py::handle name : mutated) {
    op.targets.push_back(position_in(schema, name));
  }
}

// The schema of an in-place form pairs the outputs with their targets.
Form read_form(Op& op, const c10::FunctionSchema& schema) {
  Form form = schema.is_mutable() ? Form::Writing : Form::Functional;
  for (const size_t position : op.operands) {
    const c10::AliasInfo* written = schema.arguments()[position].alias_info();
    if (!written || !written->isWrite()) {
      continue;
    }
    op.written.add(position);
    for (size_t output = 0; output < schema.returns().size(); ++output) {
      const c10::AliasInfo* returned = schema.returns()[output].alias_info();
      if (returned && *written == *returned) {
        op.targets[output] = position;
        form = Form::InPlace;
      }
    }
  }
  return form;
}

void read_overloads(Op& op, py::handle overloads, py::handle entry) {
  for (const py::handle pair : overloads) {
    const auto [name, overload_name] = pair.cast<std::pair<std::string, std::string>>();
    Overload overload{
        c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload_name.c_str()),
        {},
        false};
    const c10::FunctionSchema& schema = overload.handle.schema();
    if (op.forms.front().empty()) {
      read_signature(op, schema, entry.attr("mutates"));
      op.deferrable = read_positions(schema, entry.attr("deferrable"));
    }
    overload.is_deferred = op.deferrable.bits != 0 &&
                           holds_tensors(schema.arguments()[__builtin_ctzll(op.deferrable.bits)]);
    for (const size_t position : op.operands) {
      if (!holds_tensors(schema.arguments()[position])) {
        overload.numbers.add(position);
      }
    }
    op.forms[static_cast<int>(read_form(op, schema))].push_back(overload);
  }
}

std::unique_ptr<DeviceKernels> read_device(const Op& op, py::handle entry) {
  auto kernels = std::make_unique<DeviceKernels>();
  kernels->device = c10::Device(entry.attr("device").cast<std::string>()).type();
  for (const py::handle dtype : entry.attr("dtypes")) {
    kernels->dtypes.push_back(read_dtype(dtype));
  }
  kernels->takes_any = entry.attr("takes_any").cast<bool>();
  if (const py::object python = entry.attr("python"); !python.is_none()) {
    kernels->python = kernel_callback(op, python);
  } else {
    kernels->load = kernel_loader(entry.attr("load"));
  }
  return kernels;
}

HandWritten read_hand_written(const c10::FunctionSchema& schema, py::handle entry) {
  HandWritten kernel{{},
                     read_positions(schema, entry.attr("promoted")),
                     read_positions(schema, entry.attr("strided")),
                     read_indices(entry.attr("strided_outputs"))};
  if (const py::object fixed = entry.attr("fixed_dtype"); !fixed.is_none()) {
    kernel.fixed_dtype = read_dtype(fixed);
  }
  for (const py::handle name : entry.attr("data_type")) {
    kernel.data_type.push_back(position_in(schema, name));
  }
  kernel.replays = entry.attr("replay").cast<bool>();
  kernel.is_launcher = entry.attr("is_launcher").cast<bool>();
  kernel.takes_batch = entry.attr("takes_batch").cast<bool>();
  return kernel;
}

Stated read_stated(const c10::FunctionSchema& schema, py::handle word) {
  const auto text = word.cast<std::string>();
  const auto position = schema.argumentIndexWithName(text);
  if (position && holds_tensors(schema.arguments()[*position])) {
    return {std::nullopt, *position};
  }
  if (text.empty() || text == "accumulate") {
    return {std::nullopt, std::nullopt, !text.empty()};
  }
  return {read_dtype(py::module_::import("torch").attr(word))};
}

Formula read_formula(const c10::FunctionSchema& schema, py::handle entry) {
  Formula formula;
  for (const auto [kind, source] : py::dict(entry.attr("variants"))) {
    Variant& variant = formula.variants[static_cast<size_t>(read_kind(kind))].emplace();
    for (const py::handle output : source.attr("outputs")) {
      variant.outputs.push_back(read_kind(output));
    }
    for (const py::handle word : source.attr("dtypes")) {
      variant.dtypes.push_back(read_stated(schema, word));
    }
    variant.reads = read_positions(schema, source.attr("reads"));
    variant.masks = read_positions(schema, source.attr("masks"));
    variant.compared = read_positions(schema, source.attr("compared"));
    variant.exact = read_positions(schema, source.attr("exact"));
    variant.in_double = source.attr("in_double").cast<bool>();
  }
  for (const auto [kind, higher] : py::dict(entry.attr("promotes_to"))) {
    formula.promotes_to[static_cast<size_t>(read_kind(kind))] = read_kind(higher);
  }
  for (const py::handle name : entry.attr("attributes")) {
    const size_t position = position_in(schema, name);
    formula.attributes.push_back(position);
    if (required_type(schema.arguments()[position]).kind() == c10::TypeKind::NumberType) {
      formula.promoted_attributes.add(position);
    } else if (holds_tensors(schema.arguments()[position])) {
      formula.presence_attributes.add(position);
    }
  }
  formula.cost = entry.attr("cost").cast<int64_t>();
  for (const py::handle test : entry.attr("tests")) {
    formula.tests.emplace_back(position_in(schema, test[py::int_(0)]),
                               test[py::int_(1)].cast<std::string>());
  }
  for (const py::handle name : entry.attr("models")) {
    formula.models.push_back(position_in(schema, name));
  }
  for (const py::handle name : entry.attr("optional_attributes")) {
    formula.optional_attributes.push_back(position_in(schema, name));
  }
  formula.unpromoted = read_positions(schema, entry.attr("unpromoted"));
  formula.has_axes = !entry.attr("axes").is_none();
  formula.overwrites = read_indices(entry.attr("overwrites"));
  formula.batched = entry.attr("batched").cast<bool>();
  for (const py::handle name : entry.attr("integers")) {
    formula.integers.push_back(position_in(schema, name));
  }
  for (const py::handle names : entry.attr("exact_sets")) {
    formula.exact_sets.push_back(read_positions(schema, names));
  }
  formula.widens = entry.attr("widens").cast<bool>();
  return formula;
}

Backward read_backward(const c10::FunctionSchema& forward, py::handle entry, const Op& op) {
  Backward backward{&op,
                    entry.attr("node").cast<std::string>(),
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
      source.constant = torch::jit::toIValue(which, argument.real_type());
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

std::unique_ptr<Op> read_op(py::handle entry, py::handle binding, const Op* backward) {
  auto op = std::make_unique<Op>();
  read_overloads(*op, binding.attr("overloads"), entry);
  const c10::FunctionSchema& schema = op->schema();
  op->name = binding.attr("label").cast<std::string>();
  op->has_side_effects = entry.attr("side_effects").cast<bool>();
  op->intermediates = read_indices(entry.attr("intermediates"));
  op->views = read_indices(entry.attr("views"));
  op->is_backward = entry.attr("is_backward").cast<bool>();
  op->autocast = read_enum<Autocast>(entry.attr("autocast"), {"off", "lower", "float32", "widest"});
  if (const py::object mask = entry.attr("output_mask"); !mask.is_none()) {
    op->output_mask = position_in(schema, mask);
  }
  if (const py::object kernel = entry.attr("kernel"); py::hasattr(kernel, "variants")) {
    op->formula = read_formula(schema, kernel);
    op->unread.bits = ~uint64_t{0};
    for (const std::optional<Variant>& variant : op->formula->variants) {
      op->unread.bits &= variant ? ~variant->reads.bits : op->unread.bits;
    }
  } else {
    op->hand_written = read_hand_written(schema, kernel);
    op->unread = read_positions(schema, kernel.attr("unread"));
  }
  for (const py::handle device : binding.attr("devices")) {
    op->devices.push_back(read_device(*op, device));
  }
  if (const py::object invoke = binding.attr("invoke"); !invoke.is_none()) {
    op->invoke = kernel_callback(*op, invoke);
  }
  if (const py::object in_place = binding.attr("python_in_place"); !in_place.is_none()) {
    op->hand_written.python_in_place = kernel_callback(*op, in_place);
  }
  if (const py::object plan = binding.attr("plan"); !plan.is_none()) {
    op->planner = make_planner(*op, plan, binding.attr("remembers_plans").cast<bool>(),
                               read_indices(binding.attr("unplanned")));
  }
  if (const py::object check = binding.attr("check"); !check.is_none()) {
    op->checker = make_checker(*op, check, read_indices(binding.attr("checked")));
  }
  op->tangents = tangents_callback(*op, binding.attr("tangents"));
  op->in_torch = optional_callback(*op, binding.attr("in_torch"));
  if (backward != nullptr) {
    op->backward = read_backward(schema, entry.attr("backward"), *backward);
  }
  return op;
}

}  // namespace opwright
