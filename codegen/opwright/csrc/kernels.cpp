#include "kernels.h"

#include <c10/core/DefaultDtype.h>

#include <algorithm>

namespace opwright {

const DeviceKernels* find_kernels(const Op& op, c10::DeviceType device, c10::ScalarType dtype) {
  for (const auto& kernels : op.devices) {
    const std::vector<c10::ScalarType>& dtypes = kernels->dtypes;
    if ((kernels->device == device || device == at::kMeta) &&
        (kernels->takes_any || std::count(dtypes.begin(), dtypes.end(), dtype) > 0)) {
      return kernels.get();
    }
  }
  return nullptr;
}

c10::ScalarType unselected_dtype(const Op& op, Arguments arguments) {
  const c10::ScalarType usual = c10::get_default_dtype_as_scalartype();
  if (op.devices.empty() || find_kernels(op, at::kMeta, usual)) {
    return usual;
  }
  c10::SmallVector<c10::ScalarType, 8> given;
  for (const size_t position : op.operands) {
    for_each_tensor(arguments[position], [&](auto& x) { given.push_back(x.scalar_type()); });
  }
  for (const c10::ScalarType dtype : given) {
    if (find_kernels(op, at::kMeta, dtype)) {
      return dtype;
    }
  }
  if (given.empty()) {
    return usual;
  }
  for (const c10::ScalarType dtype : op.devices.front()->dtypes) {
    if (c10::canCast(given[0], dtype) && c10::elementSize(dtype) > c10::elementSize(given[0])) {
      return dtype;
    }
  }
  return given[0];
}

void refuse_dtype(const Op& op, c10::DeviceType device, c10::ScalarType dtype,
                  c10::ScalarType given) {
  TORCH_CHECK_NOT_IMPLEMENTED(!op.devices.empty(), op.name, " has no kernel. Run `opwright check` ",
                              "without --allow-missing to see what its spec lacks, or select more "
                              "devices and dtypes for its build.");
  std::string listed;
  for (const auto& kernels : op.devices) {
    listed += "\n  " + c10::DeviceTypeName(kernels->device, /*lower_case=*/true) + ":";
    const char* separator = " ";
    for (const c10::ScalarType each : kernels->dtypes) {
      listed.append(std::exchange(separator, ", ")).append(dtype_name(each));
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.name, " has no ", c10::DeviceTypeName(device, /*lower_case=*/true), " kernel for ",
      dtype_name(dtype), dtype == given ? "" : c10::str(" (promoted from ", dtype_name(given), ")"),
      ". Convert the inputs, or add the dtype to `kernel.dtypes` in the op's spec. It has:",
      listed);
}

const Kernel& compiled_kernel(const Op& op, const DeviceKernels& kernels, c10::ScalarType dtype,
                              size_t nesting) {
  const KernelList* list = kernels.loaded[nesting].load(std::memory_order_acquire);
  if (list == nullptr) {
    list = kernels.load(nesting);
    kernels.loaded[nesting].store(list, std::memory_order_release);
  }
  for (const Kernel* kernel = list->kernels; kernel != list->kernels + list->size; ++kernel) {
    if (kernel->dtype == dtype || kernel->launcher) {
      return *kernel;
    }
  }
  TORCH_CHECK(false, op.name, ": its table lists a ", dtype_name(dtype),
              " kernel that its source lacks. Run `opwright generate` again.");
}

c10::ScalarType widened_for_writes(const Op& op, Arguments arguments, Positions unpromoted,
                                   c10::ScalarType dtype) {
  for (const size_t position : Positions{op.written.bits & ~unpromoted.bits}) {
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      const c10::ScalarType own = tensor.scalar_type();
      if (tensor.dim() == 0 && own != at::kBool && !c10::isFloat8Type(own)) {
        dtype = c10::promoteTypes(dtype, own);
      }
    });
  }
  return dtype;
}

}  // namespace opwright
