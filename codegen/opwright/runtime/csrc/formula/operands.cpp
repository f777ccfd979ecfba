#include "formula/operands.h"

#include "formula/staging.h"
#include "memory.h"

namespace opwright {
namespace {

// What an absent tensor reads. Its pages are never written, and so cost nothing.
constexpr int64_t kZeroElements = 1 << 20;
alignas(64) int64_t zeros[kZeroElements];

// A kernel reads any tensor as it lies, but is faster on adjacent elements of its own dtype. So a
// small one that it reads again and again, such as a weight, is worth a copy.
std::optional<at::Tensor> faster_copy(const at::Tensor& tensor, c10::ScalarType dtype,
                                      int64_t largest) {
  const c10::ScalarType own = tensor.scalar_type();
  if (tensor.dim() == 0 || (own == dtype && (tensor.stride(-1) == 1 || tensor.size(-1) == 1))) {
    return std::nullopt;
  }
  at::DimVector sizes(tensor.sizes());
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    sizes[dim] = tensor.stride(dim) == 0 ? 1 : sizes[dim];
  }
  const int64_t numel = c10::multiply_integers(sizes);
  const bool is_exact = own == dtype || (c10::isFloatingType(own) == c10::isFloatingType(dtype) &&
                                         c10::elementSize(own) < c10::elementSize(dtype));
  if (!is_exact || largest < 2048 || numel > largest / 4 || numel > kZeroElements) {
    return std::nullopt;
  }
  const at::Tensor distinct = tensor.as_strided(sizes, tensor.strides());
  return empty_on_cpu(sizes, dtype).copy_(distinct).expand(tensor.sizes());
}

}  // namespace

TensorOperands::TensorOperands(const Placed& placed, const Kernel& kernel, bool batched)
    : placed_(placed), kernel_(kernel), batched_(batched) {
  strides_.reserve(placed.operands.size() * placed.sizes.size());
  rest_.reserve(placed.operands.size() * placed.rest.size());
}

void TensorOperands::add_output(const at::Tensor* tensor) {
  tensor ? add(*tensor) : add_zeros();
  if (tensor == nullptr) {
    operands_.back().data = nullptr;
  }
}

void TensorOperands::add_input(const at::Tensor* tensor, int64_t largest) {
  if (tensor == nullptr || tensor->numel() == 0) {
    return add_zeros();
  }
  const c10::ScalarType dtype = kernel_.operand_dtypes[operands_.size()];
  const std::optional<at::Tensor> copy = faster_copy(*tensor, dtype, largest);
  add(copy ? copies_.emplace_back(*copy) : *tensor);
}

void TensorOperands::add_zeros() {
  const c10::ScalarType dtype = kernel_.operand_dtypes[operands_.size()];
  const std::vector<Placed::Axis>& axes = placed_.operands[operands_.size()];
  operands_.push_back({reinterpret_cast<char*>(zeros), strides_.end(), dtype});
  batch_strides_.push_back(0);
  strides_.append(axes.size(), 0);
  // Its last axis is likely to be the kernel's innermost. `step` is then the size of that axis.
  if (!axes.empty() && axes.back().dim < 0 && axes.back().step <= kZeroElements) {
    strides_.back() = c10::elementSize(dtype);
  }
}

void TensorOperands::add(const at::Tensor& tensor) {
  const c10::ScalarType dtype = tensor.scalar_type();
  const int64_t bytes = tensor.element_size();
  const c10::IntArrayRef strides = tensor.strides();
  Strided operand{static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())), strides_.end(),
                  dtype, dtype == kernel_.operand_dtypes[operands_.size()] ? nullptr : convert_run};
  if (operand.data == nullptr) {
    operand.data = reinterpret_cast<char*>(zeros);  // an empty output is still wanted
  }
  for (const Placed::Axis& axis : placed_.operands[operands_.size()]) {
    strides_.push_back(axis.rest_dims >= 0 ? join_rest(tensor, axis, operand)
                                           : strides[axis.dim + batched_] * axis.step * bytes);
  }
  operands_.push_back(operand);
  batch_strides_.push_back(batched_ ? strides[0] * bytes : 0);
}

// Returns the stride of `...`. If no single one serves, `operand` gets its dims.
int64_t TensorOperands::join_rest(const at::Tensor& tensor, const Placed::Axis& axis,
                                  Strided& operand) {
  const size_t first = rest_.size();
  const auto rank = static_cast<int64_t>(placed_.rest.size());
  for (int64_t back = 1; back <= rank; ++back) {
    const int64_t size = placed_.rest[rank - back],
                  dim = axis.dim + batched_ + axis.rest_dims - back;
    if (size <= 1) {
      continue;
    }
    const bool moves = back <= axis.rest_dims && tensor.sizes()[dim] != 1;
    const int64_t stride = moves ? tensor.strides()[dim] * tensor.element_size() : 0;
    if (rest_.size() > first && stride == rest_.back().size * rest_.back().stride) {
      rest_.back().size *= size;
    } else {
      rest_.push_back({size, stride});
    }
  }
  if (rest_.size() > first + 1) {
    operand.rest = &rest_[first];
    operand.rest_dims = rest_.size() - first;
  }
  return rest_.size() > first ? rest_[first].stride : tensor.element_size();
}

c10::SmallVector<Strided, 8> TensorOperands::of_sample(int64_t sample) const {
  c10::SmallVector<Strided, 8> moved = operands_;
  for (size_t i = 0; i < moved.size(); ++i) {
    moved[i].data += sample * batch_strides_[i];
  }
  return moved;
}

}  // namespace opwright
