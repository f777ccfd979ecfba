#include "tensors/overlap.h"

#include <c10/util/generic_math.h>

#include <map>

#include "tensors/suspects.h"

namespace opwright {
namespace {

// Views that need more steps than this count as overlapping.
constexpr int64_t kMostSteps = 1 << 20;

// `step` bytes, times any integer from `low` to `high`.
struct Term {
  int64_t step, low, high;
};

// Whether the terms can add up to `total`. The largest step comes first, and so has few choices.
bool reaches(c10::ArrayRef<Term> terms, int64_t total, int64_t& steps_left) {
  if (terms.empty()) {
    return total == 0;
  }
  int64_t least = 0, most = 0;
  for (const Term& term : terms.slice(1)) {
    least += term.step * term.low;
    most += term.step * term.high;
  }
  const auto [step, low, high] = terms.front();
  const int64_t last = std::min(high, c10::div_floor_integer(total - least, step));
  for (int64_t count = std::max(low, -c10::div_floor_integer(most - total, step)); count <= last;
       ++count) {
    if (--steps_left < 0 || reaches(terms.slice(1), total - count * step, steps_left)) {
      return true;
    }
  }
  return false;
}

struct Bytes {
  intptr_t begin, end;
};

bool is_traced(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Functionalize);
}

// A traced tensor has no address, so its bytes count from the start of its storage.
intptr_t address_of(const at::Tensor& tensor) {
  return is_traced(tensor) ? tensor.storage_offset() * tensor.element_size()
                           : reinterpret_cast<intptr_t>(tensor.const_data_ptr());
}

Bytes bytes_of(const at::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.sizes()[dim] - 1) * tensor.strides()[dim];
  }
  const intptr_t begin = address_of(tensor);
  return {begin, begin + (last + 1) * tensor.element_size()};
}

[[noreturn]] void refuse_overlap(const Op& op, Arguments arguments, const Use& written,
                                 const Use& other) {
  const auto name = [&](const Use& use) {
    const std::string whole = op.argument_name(use.position);
    return arguments[use.position].isList() ? c10::str(whole, "[", use.item, "]") : whole;
  };
  TORCH_CHECK(false, op.name, ": cannot write to `", name(written), "`, which overlaps `",
              name(other), "` in memory. Clone one of the two.");
}

c10::SmallVector<Use, 8> uses_of(const Op& op, Arguments arguments) {
  c10::SmallVector<Use, 8> uses;
  for (const size_t position : op.operands) {
    const bool is_written = op.written.has(position);
    size_t item = 0;
    for_each_tensor(arguments[position], [&](const at::Tensor& tensor) {
      const bool is_used = is_written || !op.unread.has(position);
      if (is_used && has_own_memory(*tensor.unsafeGetTensorImpl()) && tensor.numel() > 0) {
        TORCH_CHECK(!is_written || !repeats_elements(tensor), op.name, ": cannot write to `",
                    op.argument_name(position), "`, since more than one of its elements refers to ",
                    "a single memory location. Clone it first.");
        uses.push_back({&tensor, position, item, is_written, address_of(tensor)});
      }
      ++item;
    });
  }
  return uses;
}

// Two storages hold the same memory after a trip through NumPy or DLPack. `is_alias_of` and `data`
// would raise for a tensor from `withhold_values`.
bool storages_meet(const at::Tensor& a, const at::Tensor& b) {
  c10::StorageImpl *first = a.storage().unsafeGetStorageImpl(),
                   *second = b.storage().unsafeGetStorageImpl();
  if (first == second || !has_own_memory(*a.unsafeGetTensorImpl()) ||
      !has_own_memory(*b.unsafeGetTensorImpl())) {
    return first == second;
  }
  const auto start = [](c10::StorageImpl* storage) {
    return reinterpret_cast<uintptr_t>(storage->_mutable_data_ptr_no_checks().get());
  };
  return start(first) < start(second) + second->nbytes() &&
         start(second) < start(first) + first->nbytes();
}

}  // namespace

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0 || a.device() != b.device()) {
    return false;
  }
  const Bytes first = bytes_of(a), second = bytes_of(b);
  if (first.end <= second.begin || second.end <= first.begin) {
    return false;
  }
  std::map<int64_t, Term, std::greater<>> by_step{
      {1, {1, 1 - b.element_size(), a.element_size() - 1}}};
  for (const at::Tensor* tensor : {&a, &b}) {
    for (int64_t dim = 0; dim < tensor->dim(); ++dim) {
      if (const int64_t step = tensor->stride(dim) * tensor->element_size()) {
        Term& term = by_step.try_emplace(step, Term{step, 0, 0}).first->second;
        if (tensor == &a) {
          term.high += tensor->size(dim) - 1;
        } else {
          term.low -= tensor->size(dim) - 1;
        }
      }
    }
  }
  std::vector<Term> terms;
  for (const auto& [step, term] : by_step) {
    terms.push_back(term);
  }
  int64_t steps_left = kMostSteps;
  return reaches(terms, second.begin - first.begin, steps_left);
}

void check_apart(const Op& op, const at::Tensor& target, const at::Tensor& other) {
  TORCH_CHECK(!overlap(target, other), op.name, " in place: some elements of the written tensor ",
              "and of another argument refer to a single memory location. Clone one of the two.");
}

bool has_same_elements(const at::Tensor& a, const at::Tensor& b) {
  return a.const_data_ptr() == b.const_data_ptr() && a.element_size() == b.element_size() &&
         a.sizes() == b.sizes() &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() && has_same_elements(a, b);
}

bool repeats_elements(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> dims;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    dims.emplace_back(tensor.stride(dim), tensor.size(dim));
  }
  std::sort(dims.begin(), dims.end());
  int64_t last = 0;  // the furthest element along the dims with smaller strides
  for (const auto& [stride, size] : dims) {
    if (size > 1 && stride <= last) {
      return true;
    }
    last += stride * (size - 1);
  }
  return false;
}

void check_traced_writes(const Call& call) {
  std::map<const c10::StorageImpl*, c10::SmallVector<Use, 2>> by_storage;
  for (const size_t position : call.op.operands) {
    size_t item = 0;
    for_each_tensor(call.arguments()[position], [&](const at::Tensor& tensor) {
      if (call.op.written.has(position) && is_traced(tensor) &&
          !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && tensor.numel() > 0) {
        by_storage[tensor.storage().unsafeGetStorageImpl()].push_back(
            {&tensor, position, item, /*is_written=*/true, address_of(tensor)});
      }
      ++item;
    });
  }
  for (auto& [storage, uses] : by_storage) {
    for_each_suspect(uses, [&](const Use& first, const Use& second) {
      if (overlap(*first.tensor, *second.tensor)) {
        refuse_overlap(call.op, call.arguments(), first, second);
      }
    });
  }
}

Overlaps check_overlaps(const Op& op, Arguments arguments) {
  c10::SmallVector<Use, 8> uses = uses_of(op, arguments);
  Overlaps found;
  for_each_suspect(uses, [&](const Use& first, const Use& second) {
    const Use &written = first.is_written ? first : second,
              &other = first.is_written ? second : first;
    ++found.pairs_tested;
    if (overlap(*written.tensor, *other.tensor)) {
      if (other.is_written || !is_same_view(*written.tensor, *other.tensor)) {
        refuse_overlap(op, arguments, written, other);
      }
      found.read.add(other.position);
    }
  });
  return found;
}

void separate_written(const Call& call) {
  const Op& op = call.op;
  if (!call.in_place() || !(op.mutates() || op.item)) {
    return;
  }
  const Positions copied = check_overlaps(op, call.arguments()).read;
  // An elementwise kernel reads each element before it writes it.
  for (const size_t position : op.is_elementwise() ? c10::ArrayRef<size_t>() : op.operands) {
    if (copied.has(position)) {
      replace_tensors(torch::jit::peek(call.stack, position, call.num_arguments()),
                      [](const at::Tensor& tensor) { return tensor.clone(); });
    }
  }
}

bool shares_memory(const at::Tensor& tensor, Arguments values) {
  // The wrappers of torch.func have no storage of their own, and may hide a view.
  if (!tensor.has_storage()) {
    return tensor.layout() == at::kStrided;
  }
  bool found = false;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& other) {
      found |= other.has_storage() && storages_meet(tensor, other);
    });
  }
  return found;
}

}  // namespace opwright
