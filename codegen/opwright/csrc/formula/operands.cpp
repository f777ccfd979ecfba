#include "formula/operands.h"

#include "formula/converting.h"
#include "tensors/memory.h"

namespace opwright {
namespace {

// What an absent tensor reads. Its pages are never written, and so cost nothing.
constexpr int64_t kZeroElements = 2 * kMostDenseZeros;  // a line may be one of pairs
alignas(64) int64_t zeros[kZeroElements];

// A weight of this size is converted faster at once, even if only one token reads it.
constexpr int64_t kOneRow = 16384;

// In a smaller call, a copy costs more than it saves.
constexpr int64_t kLeastCopied = 2048;
constexpr int64_t kNearBytes = 64;
// An expanded tensor may stand for more elements than any memory holds.
constexpr int64_t kMostRepeated = 1 << 24;

// Gaps between short lines keep a loop from joining them.
bool has_fast_lines(const at::Tensor& tensor) {
  constexpr int64_t kShortLine = 32;
  const int64_t length = tensor.size(-1);
  const bool has_gaps = tensor.dim() > 1 && tensor.size(-2) > 1 && tensor.stride(-2) > length;
  return length == 1 || (tensor.stride(-1) == 1 && !(has_gaps && length < kShortLine));
}

// A kernel reads any tensor as it lies, but is faster on adjacent elements of its own dtype. So a
// small one that it reads again and again, such as a weight, is worth a copy.
std::optional<at::Tensor> faster_copy(const at::Tensor& tensor, c10::ScalarType dtype,
                                      int64_t largest) {
  const c10::ScalarType own = tensor.scalar_type();
  if (tensor.dim() == 0 || (own == dtype && has_fast_lines(tensor))) {
    return std::nullopt;
  }
  at::DimVector sizes(tensor.sizes());
  for (int64_t dim = 0; dim + 1 < tensor.dim(); ++dim) {
    sizes[dim] = tensor.stride(dim) == 0 ? 1 : sizes[dim];
  }
  const int64_t numel = c10::multiply_integers(sizes);
  const bool is_exact = own == dtype || (c10::isFloatingType(own) == c10::isFloatingType(dtype) &&
                                         c10::elementSize(own) < c10::elementSize(dtype));
  const bool is_reused = numel <= largest / 4 && numel <= kZeroElements;
  if (!is_exact || largest < kLeastCopied || !(is_reused || (own != dtype && numel <= kOneRow))) {
    return std::nullopt;
  }
  if (tensor.is_contiguous()) {  // `copy_` would cost more than a call on one token does
    const at::Tensor copy = empty_on_cpu(sizes, dtype);
    convert_run({copy.mutable_data_ptr(), copy.element_size(), dtype},
                {const_cast<void*>(tensor.const_data_ptr()), tensor.element_size(), own}, numel);
    return copy;
  }
  const at::Tensor distinct = tensor.as_strided(sizes, tensor.strides());
  return empty_on_cpu(sizes, dtype).copy_(distinct).expand(tensor.sizes());
}

}  // namespace

TensorOperands::TensorOperands(const Op& op, const Prepared& call, const Kernel& kernel)
    : placed_(call.plan->placed),
      kernel_(kernel),
      batched_(op.formula->batched),
      num_samples_(batched_ ? call.plan->outputs[0]->front().sizes[0].expect_int() : 1) {
  axes_.reserve(placed_.operands.size() * (placed_.sizes.size() + 1));
}

c10::SmallVector<Strided, 8> TensorOperands::of_sample(int64_t sample) const {
  c10::SmallVector<Strided, 8> moved = operands_;
  for (size_t i = 0; i < moved.size(); ++i) {
    moved[i].data += sample * batch_strides_[i];
  }
  return moved;
}

// If the kernel would be slow on the lines of the last operand, this drops it, and returns memory
// for a copy in which they are dense. A dim that only repeats its elements has size 1 there.
std::optional<at::Tensor> CpuOperands::room_for_lines(const at::Tensor& tensor, int64_t largest) {
  const int64_t line = placed_.lines[operands_.size() - 1];
  if (line < 0 || largest < kLeastCopied) {
    return std::nullopt;
  }
  const std::vector<Placed::Axis>& places = placed_.operands[operands_.size() - 1];
  const Axis& axis = operands_.back().axes[line];
  const Placed::Axis& placed = places[line];
  const bool is_near = axis.stride <= kNearBytes && tensor.numel() > largest / 4;
  const bool is_dense = axis.stride == placed.step * tensor.element_size();
  const bool is_last = line + 1 == static_cast<int64_t>(places.size());
  const bool is_spaced = !is_last && placed_.spaced[operands_.size() - 1];
  if (!axis.dims && (is_dense || (is_spaced && (is_near || axis.stride == 0)))) {
    return std::nullopt;
  }
  const int64_t first = placed.dim + batched_, end = first + std::abs(placed.rest_dims);
  at::DimVector sizes(tensor.sizes()), strides(tensor.dim());
  // The dims in front of the line stay next to it in a small tensor, so that they can join it.
  const int64_t last = tensor.numel() <= largest / 4 ? end - 1 : tensor.dim() - 1;
  int64_t step = 1;
  for (const bool is_own : {true, false}) {
    for (int64_t back = 0; back < tensor.dim(); ++back) {
      const int64_t dim = (last - back + tensor.dim()) % tensor.dim();
      if (is_own == (dim >= first && dim < end)) {
        sizes[dim] = is_own || tensor.stride(dim) != 0 ? sizes[dim] : 1;
        strides[dim] = std::exchange(step, step * sizes[dim]);
      }
    }
  }
  if (axis.stride == 0 && step > kMostRepeated) {
    return std::nullopt;
  }
  rest_.resize(rest_before_);
  axes_.resize(axes_.size() - places.size());
  operands_.pop_back();
  batch_strides_.pop_back();
  return empty_on_cpu(sizes, strides, tensor.scalar_type());
}

void CpuOperands::copy_back() const {
  for (const auto& [output, written] : copies_back_) {
    copy_across(output, written);
  }
}

void CpuOperands::add_output(const at::Tensor* tensor, int64_t largest) {
  if (tensor && tensor->numel() > 0) {
    add(*tensor);
    // The kernel leaves a tail alone, which a copy would not.
    if (const auto copy = placed_.tails.empty() ? room_for_lines(*tensor, largest) : std::nullopt) {
      add(copies_back_.emplace_back(*tensor, *copy).second);
    }
    return;
  }
  // Nothing is written here, so it must not keep a loop from its fast way.
  add_zeros();
  operands_.back().data = tensor ? operands_.back().data : nullptr;
}

void CpuOperands::add_input(const at::Tensor* tensor, int64_t largest) {
  if (tensor == nullptr || tensor->numel() == 0) {
    return add_zeros();
  }
  const c10::ScalarType dtype = kernel_.operand_dtypes[operands_.size()];
  const std::optional<at::Tensor> copy = faster_copy(*tensor, dtype, largest);
  const at::Tensor& given = copy ? held_.emplace_back(*copy) : *tensor;
  add(given);
  if (const std::optional<at::Tensor> room = room_for_lines(given, largest)) {
    copy_across(*room, given.as_strided(room->sizes(), given.strides()));
    add(held_.emplace_back(room->expand(tensor->sizes())));
  }
}

void CpuOperands::add_zeros() {
  const c10::ScalarType dtype = kernel_.operand_dtypes[operands_.size()];
  const std::vector<Placed::Axis>& placed = placed_.operands[operands_.size()];
  operands_.push_back({reinterpret_cast<char*>(zeros), axes_.end()});
  batch_strides_.push_back(0);
  axes_.append(std::max<size_t>(placed.size(), 1), {0, false, dtype});
  // A loop reads the same zeros whichever axis it runs along, as far as they reach.
  for (size_t i = 0; i < placed.size(); ++i) {
    axes_.end()[i - placed.size()].is_dense = placed[i].size <= kMostDenseZeros;
  }
  const size_t count = placed.size();
  if (count >= 2 && placed[count - 1].size == 2 && axes_.end()[-2].is_dense) {
    axes_.end()[-2].stride = 2 * c10::elementSize(dtype);  // as in a dim `d*pair`
  }
}

void CpuOperands::add(const at::Tensor& tensor) {
  rest_before_ = rest_.size();
  const c10::ScalarType dtype = tensor.scalar_type();
  const bool converts = dtype != kernel_.operand_dtypes[operands_.size()];
  const int64_t bytes = tensor.element_size();
  const c10::IntArrayRef strides = tensor.strides();
  const std::vector<Placed::Axis>& places = placed_.operands[operands_.size()];
  operands_.push_back(
      {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())), axes_.end()});
  batch_strides_.push_back(batched_ ? strides[0] * bytes : 0);
  const Axis plain{bytes, !converts, dtype, converts ? convert_run : nullptr};
  if (places.empty()) {
    axes_.push_back(plain);
  }
  for (const Placed::Axis& placed : places) {
    Axis& axis = axes_.emplace_back(plain);
    if (placed.rest_dims >= 0) {
      join_rest(tensor, placed, axis);
    } else if (placed.size > 1) {
      axis.stride = strides[placed.dim + batched_] * placed.step * bytes;
    }
    axis.is_dense &= axis.stride == bytes && axis.dims == nullptr;
  }
}

void CpuOperands::join_rest(const at::Tensor& tensor, const Placed::Axis& placed, Axis& axis) {
  const size_t first = rest_.size();
  const auto rank = static_cast<int64_t>(placed_.rest.size());
  for (int64_t back = 1; back <= rank; ++back) {
    const int64_t size = placed_.rest[rank - back];
    const int64_t dim = placed.dim + batched_ + placed.rest_dims - back;
    if (size <= 1) {
      continue;
    }
    const bool moves = back <= placed.rest_dims && tensor.sizes()[dim] != 1;
    const int64_t stride = moves ? tensor.strides()[dim] * tensor.element_size() : 0;
    if (rest_.size() > first && stride == rest_.back().size * rest_.back().stride) {
      rest_.back().size *= size;
    } else {
      rest_.push_back({size, stride});
    }
  }
  if (rest_.size() > first) {
    axis.stride = rest_[first].stride;
  }
  if (rest_.size() > first + 1) {
    axis.dims = &rest_[first];
    axis.num_dims = rest_.size() - first;
  }
}

void run_tensor_formula(const Op& op, Arguments arguments, const Prepared& call) {
  if (runs_in_blocks(call)) {
    return run_in_blocks(op, arguments, call);
  }
  const Kernel& kernel = kernel_of(op, call.promotion, call.plan->placed.nesting);
  (kernel.run ? run_on_cpu : run_on_device)(op, arguments, call, kernel);
}

}  // namespace opwright
