// Holds a hand-written kernel to its word, since compiled code trusts what the fake kernel said.
#include <ATen/ExpandUtils.h>

#include <map>

#include "hand_written/hand_written.h"
#include "tensors/overlap.h"

namespace opwright {
namespace {

// The sizes that depend on values, as the first result that has each one gives them.
using FoundSizes = std::map<int64_t, c10::SymInt>;

at::Tensor fit(const Op& op, size_t output, const Meta& meta, c10::Device device, at::Tensor result,
               FoundSizes& found) {
  at::SymDimVector promised = meta.sizes;
  for (int64_t dim = 0; dim < std::min<int64_t>(promised.size(), result.dim()); ++dim) {
    if (Meta::is_unknown(promised[dim])) {
      promised[dim] = found.emplace(promised[dim].expect_int(), result.sym_size(dim)).first->second;
    }
  }
  const c10::SymIntArrayRef sizes = promised;
  if (op.is_backward && result.sym_sizes() != sizes &&
      at::is_expandable_to(sizes, result.sym_sizes())) {
    result = at::sum_to(result, sizes);  // as autograd would
  }
  if (op.is_backward && result.scalar_type() != meta.dtype &&
      c10::canCast(result.scalar_type(), meta.dtype)) {
    result = result.to(meta.dtype);
  }
  TORCH_CHECK(result.sym_sizes() == sizes && result.scalar_type() == meta.dtype &&
                  result.device().type() == device.type(),
              op.name, ": output ", output, " is ", dtype_name(result.scalar_type()),
              result.sym_sizes(), " on ", result.device(), ", but `infer_meta` promises ",
              dtype_name(meta.dtype), sizes, " on ", device);
  return result;
}

}  // namespace

void check_results(const Op& op, const Plan* plan, c10::Device device, Arguments arguments,
                   Stack& results, Positions written) {
  const Positions wanted = op.wanted_outputs(arguments);
  FoundSizes found;
  for (size_t output = 0; output < results.size(); ++output) {
    if (written.has(output)) {
      continue;
    }
    c10::IValue& value = results[output];
    const bool optional = is_optional(op.schema().returns()[output]);
    if ((optional && !wanted.has(output)) || (plan && op.is_backward && !plan->outputs[output])) {
      value = c10::IValue();
    }
    if (!tensor_in(value) && !value.isTensorList()) {
      TORCH_CHECK(optional || (op.is_composite() && !wanted.has(output)), op.name, ": output ",
                  output, " is missing. If that may happen, list it under `optional`.");
      value = optional ? c10::IValue() : c10::IValue(at::Tensor());
      continue;
    }
    if (plan && !op.is_composite()) {
      const size_t promised = plan->outputs[output] ? plan->outputs[output]->size() : 0;
      TORCH_CHECK(items_in(value).size() == promised, op.name, ": output ", output, " has ",
                  items_in(value).size(), " tensor(s), but `infer_meta` promises ", promised);
    }
    Stack earlier;
    for (const c10::IValue& item : items_in(value)) {
      TORCH_CHECK(tensor_in(item) || op.is_composite(), op.name, ": an item of output ", output,
                  " is missing");
    }
    replace_tensors(value, [&](at::Tensor result) {
      if (op.is_composite() && (op.views.has(output) || op.is_backward)) {
        // A view gets a history of its own, so it cannot be its very input.
        const bool is_input = std::any_of(arguments.begin(), arguments.end(), [&](auto& given) {
          return given.isTensor() && given.toTensor().is_same(result);
        });
        return is_input && op.views.has(output) ? result.alias() : result;
      }
      if (plan && !op.is_composite()) {
        result = fit(op, output, (*plan->outputs[output])[earlier.size()], device, result, found);
      }
      const bool misplaced =
          !op.is_composite() && (!result.is_contiguous() || result.sym_storage_offset() != 0);
      if (misplaced || shares_memory(result, arguments) || shares_memory(result, earlier) ||
          shares_memory(result, Arguments(results).slice(0, output))) {
        result = result.clone(at::MemoryFormat::Contiguous);
      }
      earlier.emplace_back(result);
      return result;
    });
  }
}

}  // namespace opwright
