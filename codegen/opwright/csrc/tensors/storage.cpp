// Refuses a tensor whose elements are not where its sizes and strides say. FSDP, for one, frees a
// weight by shrinking its storage, and leaves the tensor its sizes.
#include <ATen/EmptyTensor.h>

#include "op.h"

namespace opwright {
namespace {

size_t bytes_spanned(const c10::TensorImpl& tensor) {
  return tensor.is_contiguous()
             ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
             : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                tensor.storage_offset());
}

void check_dense(const Op& op, size_t position, const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_nested() && tensor.layout() == at::kStrided, op.name,
                              " takes only dense tensors, so `", op.argument_name(position),
                              "` is not supported: it is ",
                              tensor.is_nested()   ? "a jagged or nested"
                              : tensor.is_mkldnn() ? "an mkldnn"
                                                   : "a sparse",
                              " tensor");
}

}  // namespace

bool has_own_memory(const c10::TensorImpl& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers{
      Key::Python,           Key::Functionalize,        Key::ZeroTensor,
      Key::FuncTorchBatched, Key::FuncTorchGradWrapper, Key::Batched};
  const c10::DispatchKeySet keys = tensor.key_set();
  return keys.has(Key::Dense) && !tensor.is_nested() &&
         (keys & kWrappers).highestFunctionalityKey() == Key::Undefined &&
         (tensor.is_cpu() || tensor.is_cuda() || tensor.is_xpu()) && tensor.has_storage();
}

bool holds_its_elements(const c10::TensorImpl& tensor) {
  return tensor.unsafe_storage().nbytes() >= bytes_spanned(tensor);
}

void check_storage(const Op& op, Arguments arguments, bool in_place) {
  for (const size_t position : op.operands) {
    const bool is_used = !op.unread.has(position) || (in_place && op.written.has(position));
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
      if (!has_own_memory(impl)) {
        if (!op.is_composite() || op.planner) {  // torch's own ops take what they can
          check_dense(op, position, tensor);
        }
      } else if (is_used && impl.numel() > 0) {
        TORCH_CHECK(holds_its_elements(impl), op.name, ": the storage of `",
                    op.argument_name(position), "` was freed or shrunk. It has ",
                    impl.unsafe_storage().nbytes(), " bytes, where its shape ", impl.sizes(),
                    " needs ", bytes_spanned(impl));
      }
    });
  }
}

}  // namespace opwright
