#include "tensors/layout.h"

#include <numeric>

namespace opwright {
namespace {

// Comparing SymInts goes through a library call, even for plain numbers.
bool are_plain(const c10::SymInt& a, const c10::SymInt& b) {
  return !a.is_heap_allocated() && !b.is_heap_allocated();
}

C10_ALWAYS_INLINE bool known_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return are_plain(a, b) ? a.as_int_unchecked() == b.as_int_unchecked()
                         : TORCH_GUARD_OR_FALSE(a.sym_eq(b));
}

C10_ALWAYS_INLINE bool known_greater(const c10::SymInt& a, const c10::SymInt& b) {
  return are_plain(a, b) ? a.as_int_unchecked() > b.as_int_unchecked()
                         : TORCH_GUARD_OR_FALSE(a.sym_gt(b));
}

// For a size that depends on data, this becomes an assertion in the traced program.
bool expect_equal(const c10::SymInt& a, const c10::SymInt& b) {
  return are_plain(a, b) ? a.as_int_unchecked() == b.as_int_unchecked()
                         : a.sym_eq(b).expect_true(__FILE__, __LINE__);
}

std::string list_shapes(const Tensors& tensors) {
  std::string text;
  for (const at::Tensor* tensor : tensors) {
    text += c10::str(text.empty() ? "" : ", ", tensor->sym_sizes());
  }
  return text;
}

bool is_row_major(const at::Tensor& tensor, c10::SymIntArrayRef sizes) {
  if (static_cast<size_t>(tensor.dim()) != sizes.size()) {
    return false;
  }
  c10::SymInt expected = 1;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    if (known_equal(sizes[dim], 1)) {
      continue;
    }
    if (!known_equal(tensor.sym_sizes()[dim], sizes[dim]) ||
        !known_equal(tensor.sym_strides()[dim], expected)) {
      return false;
    }
    expected *= sizes[dim];
  }
  return true;
}

// The stride of `tensor` along output dim `dim`, or zero where it is broadcast.
c10::SymInt stride_along(const at::Tensor& tensor, c10::SymIntArrayRef sizes, int64_t dim) {
  const int64_t own = dim - (static_cast<int64_t>(sizes.size()) - tensor.dim());
  if (own < 0 || (known_equal(tensor.sym_sizes()[own], 1) && !known_equal(sizes[dim], 1))) {
    return 0;
  }
  return tensor.sym_strides()[own];
}

// Whether dim `a` lies outside dim `b`, according to the first input with an opinion.
std::optional<bool> is_outer(const Tensors& tensors, c10::SymIntArrayRef sizes, int64_t a,
                             int64_t b) {
  for (const at::Tensor* tensor : tensors) {
    const c10::SymInt stride_a = stride_along(*tensor, sizes, a);
    const c10::SymInt stride_b = stride_along(*tensor, sizes, b);
    if (known_equal(stride_a, 0) || known_equal(stride_b, 0)) {
      continue;
    }
    if (known_greater(stride_b, stride_a)) {
      return false;
    }
    if (known_greater(stride_a, stride_b) ||
        (known_equal(stride_a, stride_b) && known_greater(sizes[a], sizes[b]))) {
      return true;
    }
  }
  return std::nullopt;
}

}  // namespace

Tensors tensor_operands(const Op& op, Arguments arguments) {
  Tensors tensors;
  for (const size_t position : op.operands) {
    for (const c10::IValue& item : items_in(arguments[position])) {
      if (const at::Tensor* tensor = tensor_in(item)) {
        tensors.push_back(tensor);
        continue;
      }
      // torch.ops turns None into an undefined tensor, even where the schema does not allow it.
      TORCH_CHECK(is_number(item) || (op.is_optional(position) && !arguments[position].isList()),
                  op.name, ": `", op.argument_name(position), "` must be a tensor, but it is None");
    }
  }
  return tensors;
}

c10::Device common_device(const Op& op, const Tensors& tensors) {
  std::optional<c10::Device> device;
  for (const at::Tensor* tensor : tensors) {
    if (!is_cpu_scalar(*tensor)) {
      TORCH_CHECK(!device || *device == tensor->device(), op.name,
                  ": expected all tensors to be on the same device, but found ", *device, " and ",
                  tensor->device());
      device = tensor->device();
    }
  }
  return device.value_or(at::kCPU);
}

void move_cpu_scalars(const Op& op, Stack& arguments, c10::Device device) {
  for (const size_t position : device.is_cpu() ? c10::ArrayRef<size_t>() : op.operands) {
    replace_tensors(arguments[position], [&](const at::Tensor& tensor) {
      return is_cpu_scalar(tensor) ? tensor.to(device) : tensor;
    });
  }
}

at::SymDimVector broadcast_sizes(const Op& op, const Tensors& tensors) {
  int64_t rank = 0;
  for (const at::Tensor* tensor : tensors) {
    rank = std::max(rank, tensor->dim());
  }
  at::SymDimVector sizes(rank, c10::SymInt(1));
  for (const at::Tensor* tensor : tensors) {
    int64_t dim = rank - tensor->dim();
    for (const c10::SymInt& size : tensor->sym_sizes()) {
      if (known_equal(sizes[dim], 1)) {
        sizes[dim] = size;
      } else if (!known_equal(size, 1)) {
        TORCH_CHECK(expect_equal(sizes[dim], size), op.name, ": shapes ", list_shapes(tensors),
                    " do not broadcast: size ", sizes[dim], " must match size ", size, " at dim ",
                    dim);
      }
      ++dim;
    }
  }
  return sizes;
}

at::SymDimVector output_strides(const Tensors& tensors, c10::SymIntArrayRef sizes) {
  at::DimVector order(sizes.size());  // innermost first
  std::iota(order.rbegin(), order.rend(), 0);
  const bool row_major = std::all_of(tensors.begin(), tensors.end(), [&](const at::Tensor* tensor) {
    return is_row_major(*tensor, sizes);
  });
  // An insertion sort that skips undecided pairs gives the order that torch's own ops have.
  for (size_t next = 1; !row_major && next < order.size(); ++next) {
    size_t moving = next;
    for (size_t other = next; other-- > 0;) {
      const std::optional<bool> outer = is_outer(tensors, sizes, order[other], order[moving]);
      if (outer == false) {
        break;
      }
      if (outer == true) {
        std::swap(order[other], order[std::exchange(moving, other)]);
      }
    }
  }
  at::SymDimVector strides(sizes.size());
  c10::SymInt step = 1;
  for (const int64_t dim : order) {
    strides[dim] = step;
    step *= sizes[dim].max(1);
  }
  return strides;
}

bool are_channels_last(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides) {
  c10::SymInt step = 1;
  for (size_t turn = 0; turn < sizes.size(); ++turn) {
    const size_t dim = turn == 0 ? 1 : turn + 1 == sizes.size() ? 0 : sizes.size() - turn;
    if (!known_equal(sizes[dim], 1) && !known_equal(strides[dim], step)) {
      return false;
    }
    step *= sizes[dim];
  }
  return true;
}

void check_target(const Op& op, const at::Tensor& target, size_t position,
                  c10::SymIntArrayRef sizes, c10::ScalarType dtype) {
  const c10::SymIntArrayRef own = target.sym_sizes();
  const char* form = op.mutates() ? "" : " in place";
  TORCH_CHECK(std::equal(own.begin(), own.end(), sizes.begin(), sizes.end(), expect_equal), op.name,
              form, ": `", op.argument_name(position), "` has shape ", own,
              ", which doesn't match the broadcast shape ", sizes);
  TORCH_CHECK(c10::canCast(dtype, target.scalar_type()), op.name, form, ": result type ",
              dtype_name(dtype), " can't be cast to the dtype of `", op.argument_name(position),
              "`, ", dtype_name(target.scalar_type()));
}

}  // namespace opwright
