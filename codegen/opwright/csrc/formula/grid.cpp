#include "formula/grid.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

namespace opwright {
namespace {

constexpr int64_t kShares = 4096;
// Threads part at multiples of this, so that they share neither a vector nor a cache line.
constexpr int64_t kAlignment = 64;

// Calls `body(first, end)` for runs of shares. at::parallel_for is inline code, which would tie the
// runtime to the compiler's OpenMP, so this goes through a loop that is compiled into torch.
void share_out(int64_t least, c10::function_ref<void(int64_t, int64_t)> body) {
  static at::TensorIterator& shares = *new at::TensorIterator(
      at::TensorIteratorConfig()
          .add_owned_const_input(at::detail::empty_cpu({kShares}, at::kByte))
          .build());
  const char* const origin = static_cast<const char*>(shares.data_ptr(0));
  shares.for_each([&](char** data, const int64_t*, int64_t count,
                      int64_t) { body(data[0] - origin, data[0] - origin + count); },
                  least);
}

}  // namespace

Grid::Grid(c10::ArrayRef<const at::Tensor*> tensors) {
  for (const at::Tensor* tensor : tensors) {
    data_.push_back(static_cast<char*>(const_cast<void*>(tensor->const_data_ptr())));
  }
  const c10::IntArrayRef sizes = tensors[0]->sizes();
  for (int64_t back = 1; back <= static_cast<int64_t>(sizes.size()); ++back) {
    if (sizes[sizes.size() - back] == 1) {
      continue;
    }
    sizes_.push_back(sizes[sizes.size() - back]);
    for (const at::Tensor* tensor : tensors) {
      const int64_t dim = tensor->dim() - back;
      const bool moves = dim >= 0 && tensor->sizes()[dim] != 1;
      strides_.push_back(moves ? tensor->strides()[dim] * tensor->element_size() : 0);
    }
  }
  sort_dims();
  join_dims();
  sizes_.resize(std::max<size_t>(sizes_.size(), 2), 1);
  strides_.resize(sizes_.size() * data_.size(), 0);
}

// According to the first tensor that moves along both.
bool Grid::is_inside(size_t dim, size_t other) {
  for (size_t i = 0; i < data_.size(); ++i) {
    if (const int64_t own = strides_of(dim)[i], others = strides_of(other)[i]; own && others) {
      return own < others;
    }
  }
  return false;
}

void Grid::sort_dims() {
  for (size_t next = 1; next < sizes_.size(); ++next) {
    for (size_t dim = next; dim > 0 && is_inside(dim, dim - 1); --dim) {
      std::swap(sizes_[dim], sizes_[dim - 1]);
      std::swap_ranges(strides_of(dim - 1), strides_of(dim), strides_of(dim));
    }
  }
}

void Grid::join_dims() {
  for (size_t dim = sizes_.size(); dim-- > 1;) {
    int64_t* const outer = strides_of(dim);
    const auto continues = [&](int64_t inner, int64_t step) {
      return inner * sizes_[dim - 1] == step;
    };
    if (std::equal(strides_of(dim - 1), outer, outer, continues)) {
      sizes_[dim - 1] *= sizes_[dim];
      sizes_.erase(sizes_.begin() + dim);
      strides_.erase(outer, outer + data_.size());
    }
  }
}

void Grid::run(int64_t begin, int64_t end, Body body) const {
  const size_t count = data_.size();
  while (begin < end) {
    c10::SmallVector<char*, 8> data = data_;
    int64_t left[2] = {sizes_[0], sizes_[1]};
    int64_t rest = begin;
    for (size_t dim = 0; rest > 0; rest /= sizes_[dim++]) {
      const int64_t index = rest % sizes_[dim];
      for (size_t i = 0; i < count; ++i) {
        data[i] += index * strides_[dim * count + i];
      }
      if (dim < 2) {
        left[dim] -= index;
      }
    }
    const int64_t columns = std::min(left[0], end - begin);
    const int64_t rows = columns < sizes_[0] ? 1 : std::min(left[1], (end - begin) / columns);
    body(data.data(), strides_.data(), columns, rows);
    begin += columns * rows;
  }
}

void share_tasks(int64_t count, int64_t most, c10::function_ref<void(int64_t, int64_t)> body) {
  const auto start_of = [count](int64_t share) {
    return count / kShares * share + (count % kShares * share + kShares / 2) / kShares;
  };
  share_out(at::divup(kShares, most),
            [&](int64_t first, int64_t end) { body(start_of(first), start_of(end)); });
}

void on_threads(int64_t numel, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  if (numel <= grain || at::get_num_threads() == 1) {
    return body(0, numel);
  }
  const auto run_shares = [numel, body](int64_t first, int64_t end) {
    const auto start_of = [&](int64_t share) {
      const int64_t exact = numel / kShares * share + numel % kShares * share / kShares;
      return share == kShares ? numel : exact / kAlignment * kAlignment;
    };
    body(start_of(first), start_of(end));
  };
  share_out(std::max<int64_t>(grain * kShares / numel, 1), run_shares);
}

}  // namespace opwright
