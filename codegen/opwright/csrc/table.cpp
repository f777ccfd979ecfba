// Reads an entry of a generated package's table.
#include "module.h"

#include "callbacks.h"

namespace py = pybind11;

namespace opwright {
namespace {

Kind read_kind(py::handle name) {
  return read_enum<Kind>(name, {"bool", "integer", "floating", "complex"});
}

// An argument goes by its name or by its position, and an output by its position.
size_t position_in(const c10::FunctionSchema& schema, py::handle name) {
  if (py::isinstance<py::int_>(name)) {
    return name.cast<size_t>();
  }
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
        c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload_name.c_str())};
    const c10::FunctionSchema& schema = overload.handle.schema();
    if (op.forms.front().empty()) {
      read_signature(op, schema, entry.attr("mutates"));
      op.deferrable = read_positions(schema, entry.attr("deferrable"));
    }
    overload.is_deferred =
        op.deferrable.bits != 0 && holds_tensors(schema.arguments()[*op.deferrable.begin()]);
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
  kernels->dtypes = read_each(read_dtype, entry.attr("dtypes"));
  kernels->takes_any = entry.attr("takes_any").cast<bool>();
  kernels->python = kernel_callback(op, entry.attr("python"));
  kernels->load = kernel_loader(entry.attr("load"));
  return kernels;
}

HandWritten read_hand_written(const c10::FunctionSchema& schema, py::handle entry) {
  const py::object fixed = entry.attr("fixed_dtype");
  return {.data_type = read_each(position_in, entry.attr("data_type"), schema),
          .promoted = read_positions(schema, entry.attr("promoted")),
          .strided = read_positions(schema, entry.attr("strided")),
          .strided_outputs = read_positions(schema, entry.attr("strided_outputs")),
          .fixed_dtype = fixed.is_none() ? std::nullopt : std::optional(read_dtype(fixed)),
          .replays = entry.attr("replay").cast<bool>(),
          .is_launcher = entry.attr("is_launcher").cast<bool>(),
          .takes_batch = entry.attr("takes_batch").cast<bool>()};
}

Stated read_stated(const c10::FunctionSchema& schema, py::handle word) {
  const auto text = word.cast<std::string>();
  const auto position = schema.argumentIndexWithName(text);
  if (position && holds_tensors(schema.arguments()[*position])) {
    return {std::nullopt, *position};
  }
  if (position &&
      required_type(schema.arguments()[*position]).kind() == c10::ScalarTypeType::Kind) {
    return {.chosen_by = *position};
  }
  if (text.empty() || text == "accumulate") {
    return {std::nullopt, std::nullopt, !text.empty()};
  }
  return {read_dtype(word)};
}

Attribute read_attribute(const c10::FunctionSchema& schema, py::handle entry) {
  return {position_in(schema, entry.attr("name")),
          read_enum<Attribute::Reads>(entry.attr("reads"),
                                      {"value", "given", "matches", "dtype", "choice"}),
          entry.attr("text").cast<std::string>()};
}

std::optional<size_t> read_model(const c10::FunctionSchema& schema, py::handle name) {
  return py::len(name) ? std::optional(position_in(schema, name)) : std::nullopt;
}

Formula read_formula(const c10::FunctionSchema& schema, py::handle entry) {
  Formula formula{.attributes = read_each(read_attribute, entry.attr("attributes"), schema),
                  .cost = entry.attr("cost").cast<int64_t>(),
                  .unpromoted = read_positions(schema, entry.attr("unpromoted")),
                  .has_axes = !entry.attr("axes").is_none(),
                  .overwrites = read_positions(schema, entry.attr("overwrites")),
                  .writes_positions = entry.attr("writes_positions").cast<bool>(),
                  .layouts = read_each(read_model, entry.attr("layouts"), schema),
                  .batched = entry.attr("batched").cast<bool>(),
                  .integers = read_each(position_in, entry.attr("integers"), schema),
                  .exact_sets = read_each(read_positions, entry.attr("exact_sets"), schema),
                  .widens = entry.attr("widens").cast<bool>()};
  for (const auto [kind, variant] : py::dict(entry.attr("variants"))) {
    formula.variants[static_cast<size_t>(read_kind(kind))] =
        Variant{.outputs = read_each(read_kind, variant.attr("outputs")),
                .dtypes = read_each(read_stated, variant.attr("dtypes"), schema),
                .reads = read_positions(schema, variant.attr("reads")),
                .masks = read_positions(schema, variant.attr("masks")),
                .compared = read_positions(schema, variant.attr("compared")),
                .exact = read_positions(schema, variant.attr("exact")),
                .in_double = variant.attr("in_double").cast<bool>()};
  }
  for (const auto [kind, higher] : py::dict(entry.attr("promotes_to"))) {
    formula.promotes_to[static_cast<size_t>(read_kind(kind))] = read_kind(higher);
  }
  for (const auto& [position, reads, text] : formula.attributes) {
    const c10::TypeKind type = required_type(schema.arguments()[position]).kind();
    if (reads == Attribute::Reads::Dtype) {
      formula.models.add(position);
    } else if (reads == Attribute::Reads::Choice) {
      formula.choices.add(position);
    } else if (reads == Attribute::Reads::Value && type == c10::TypeKind::NumberType) {
      formula.scalars.add(position);
    }
  }
  return formula;
}

Backward read_backward(const c10::FunctionSchema& forward, py::handle entry, const Op& op) {
  Backward backward{.op = &op,
                    .node_name = entry.attr("node").cast<std::string>(),
                    .constant_in = read_positions(forward, entry.attr("constant_in")),
                    .separable = entry.attr("separable").cast<bool>(),
                    .reader_serves = read_positions(forward, entry.attr("reader_serves"))};
  for (const py::handle source : entry.attr("sources")) {
    const c10::TypePtr& type = op.schema().arguments().at(backward.sources.size()).real_type();
    const py::object which = source.attr("which");
    const auto of =
        read_enum<Source::Of>(source.attr("of"), {"input", "output", "output_grad", "constant"});
    backward.sources.push_back(of == Source::Of::Constant
                                   ? Source{of, 0, torch::jit::toIValue(which, type)}
                                   : Source{of, position_in(forward, which)});
    if (of == Source::Of::OutputGrad) {
      backward.taken.add(backward.sources.back().index);
    }
  }
  for (const py::handle gradient : entry.attr("gradients")) {
    backward.gradients.push_back({position_in(forward, gradient.attr("input")),
                                  read_positions(op.schema(), gradient.attr("needs")),
                                  gradient.attr("same_as").cast<std::optional<size_t>>()});
    backward.covered.add(backward.gradients.back().input);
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
  op->intermediates = read_positions(schema, entry.attr("intermediates"));
  op->views = read_positions(schema, entry.attr("views"));
  op->is_backward = entry.attr("is_backward").cast<bool>();
  op->autocast = read_enum<Autocast>(entry.attr("autocast"), {"off", "lower", "float32", "widest"});
  op->uncast = read_positions(schema, entry.attr("uncast"));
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
  op->devices = read_each(read_device, binding.attr("devices"), *op);
  op->invoke = kernel_callback(*op, binding.attr("invoke"));
  op->hand_written.python_in_place = kernel_callback(*op, binding.attr("python_in_place"));
  op->planner =
      make_planner(*op, binding.attr("plan"), binding.attr("remembers_plans").cast<bool>(),
                   read_positions(schema, binding.attr("unplanned")));
  op->checker = make_planner(*op, binding.attr("check"), /*remembers=*/true,
                             {~read_positions(schema, binding.attr("checked")).bits});
  op->tangents = tangents_callback(*op, binding.attr("tangents"));
  op->in_torch = optional_callback(*op, binding.attr("in_torch"));
  if (backward != nullptr) {
    op->backward = read_backward(schema, entry.attr("backward"), *backward);
  }
  return op;
}

}  // namespace opwright
