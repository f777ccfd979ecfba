// Calls an existing C++ function as torch's dispatcher would.
#include <opwright/launcher_abi.h>

#include "hand_written/hand_written.h"

namespace opwright {
namespace {

using Parts = c10::ArrayRef<c10::Argument>;

std::string list_types(Parts parts) {
  std::string text;
  for (const c10::Argument& part : parts) {
    text += (text.empty() ? "" : ", ") + part.type()->str();
  }
  return "(" + text + ")";
}

void check_signature(const Op& op, const c10::FunctionSchema& found) {
  const Parts arguments = op.schema().arguments();
  const Parts outputs(op.schema().returns().data(), op.num_declared);
  const Parts taken = arguments.slice(0, arguments.size() - op.output_mask.has_value());
  const auto is_same = [](auto& ours, auto& theirs) { return *ours.type() == *theirs.type(); };
  // An undefined tensor stands for an absent output.
  const auto fits = [](auto& ours, auto& theirs) {
    return required_type(ours) == required_type(theirs);
  };
  TORCH_CHECK_TYPE(std::equal(taken.begin(), taken.end(), found.arguments().begin(),
                              found.arguments().end(), is_same) &&
                       std::equal(outputs.begin(), outputs.end(), found.returns().begin(),
                                  found.returns().end(), fits),
                   op.name, ": its launcher is a function ", list_types(found.arguments()), " -> ",
                   list_types(found.returns()), ", but its spec says ", list_types(taken), " -> ",
                   list_types(outputs));
}

}  // namespace

Stack call_launcher(const Op& op, const DeviceKernels& kernels, const Launcher& launcher,
                    Arguments arguments) {
  if (!kernels.launcher_fits.load(std::memory_order_relaxed)) {
    check_signature(op, *launcher.schema);
    kernels.launcher_fits.store(true, std::memory_order_relaxed);
  }
  Stack stack(arguments.begin(), arguments.end() - op.output_mask.has_value());
  try {
    launcher.function.callBoxed(op.overloads(Form::Functional).front().handle, {}, &stack);
  } catch (c10::Error& error) {
    error.add_context("in the kernel of " + op.name);
    throw;
  }
  return stack;
}

}  // namespace opwright
