#include "products/multiply.h"

#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "products/panels.h"

namespace opwright {
namespace {

// An operand of another dtype is converted in tiles of this many elements, which stay in a cache.
constexpr int64_t kMostConverted = 1 << 20;
constexpr int64_t kLongestSide = 4096;

// The axes that become one dim of a matrix, the slowest first.
using Group = at::DimVector;

// The order is that of `first`, so that at least this tensor needs no copy.
Group group_of(uint64_t axes, const Region& first, c10::IntArrayRef extents) {
  Group group;
  for (const size_t axis : Positions{axes}) {
    if (extents[axis] > 1) {
      group.push_back(static_cast<int64_t>(axis));
    }
  }
  std::stable_sort(group.begin(), group.end(),
                   [&](int64_t a, int64_t b) { return first.strides[a] > first.strides[b]; });
  return group;
}

// A region, seen as a batch of matrices.
class Matrices {
 public:
  Matrices(const Region& region, std::array<const Group*, 3> groups, c10::IntArrayRef extents)
      : region_(region), extents_(extents) {
    for (const Group* group : groups) {
      int64_t size = 1;
      const int64_t stride = group->empty() ? 1 : region.strides[group->back()];
      for (auto axis = group->rbegin(); axis != group->rend(); size *= extents[*axis++]) {
        is_view_ &= region.strides[*axis] == stride * size;
      }
      sizes_.push_back(size);
      strides_.push_back(stride);
      axes_.append(*group);
    }
  }

  bool is_view() const { return is_view_; }
  c10::IntArrayRef sizes() const { return sizes_; }
  at::Tensor by_axes() const { return region_.view(axes_, extents_); }

  // It has two dims if there is no batch, and is a copy unless it `is_view`.
  at::Tensor tensor() const {
    const size_t first = sizes_[0] == 1;
    const c10::IntArrayRef sizes = c10::IntArrayRef(sizes_).slice(first);
    return is_view_ ? region_.base->as_strided(sizes, c10::IntArrayRef(strides_).slice(first),
                                               region_.offset)
                    : by_axes().reshape(sizes);
  }

 private:
  const Region& region_;
  c10::IntArrayRef extents_;
  at::DimVector sizes_, strides_, axes_;
  bool is_view_ = true;
};

// The operands have the dtype `factors`, and the sum has `sum`.
struct Dtypes {
  c10::ScalarType factors, sum;
};

void call_blas(const at::Tensor& a, const at::Tensor& b, at::Tensor c, bool adds, Dtypes dtypes) {
  const bool is_batch = a.dim() == 3;
  if (suits_panels(a, b, c)) {
    multiply_in_panels(a, b, c, adds);
  } else if (dtypes.factors == c.scalar_type() && adds) {
    is_batch ? c.baddbmm_(a, b) : c.addmm_(a, b);
  } else if (dtypes.factors == c.scalar_type()) {
    is_batch ? at::bmm_out(c, a, b) : at::mm_out(c, a, b);
  } else if (dtypes.factors != dtypes.sum && !adds && c.is_contiguous()) {
    is_batch ? at::bmm_out(c, a, b, dtypes.sum) : at::mm_out(c, a, b, dtypes.sum);
  } else {
    const at::Tensor part = at::empty(c.sizes(), c.options().dtype(dtypes.sum));
    call_blas(a, b, part, /*adds=*/false, dtypes);
    adds ? c.add_(part.to(c.scalar_type())) : c.copy_(part);
  }
}

enum Side { kBatch, kRows, kColumns, kTerms };

// The dim along which the CPU should halve a product and its size, which is 1 if there is none.
std::pair<Side, int64_t> dim_to_halve(const at::Tensor& a, const at::Tensor& b, Dtypes dtypes) {
  std::pair<Side, int64_t> longest{kBatch, 1};
  const auto consider = [&](const at::Tensor& x, std::array<Side, 3> dims) {
    const bool is_large = x.scalar_type() != dtypes.factors && x.numel() > kMostConverted;
    for (int64_t back = 1; is_large && back <= x.dim(); ++back) {
      if (x.size(-back) > longest.second) {
        longest = {dims[3 - back], x.size(-back)};
      }
    }
  };
  consider(a, {kBatch, kRows, kTerms});
  consider(b, {kBatch, kTerms, kColumns});
  // MKL is about a tenth faster on the parts of a very long result than on the whole.
  const int64_t rows = a.size(-2), columns = b.size(-1), terms = a.size(-1);
  const auto is_middling = [](int64_t size) { return size >= 256 && size <= 1024; };
  if (std::max(rows, columns) > kLongestSide && is_middling(std::min(rows, columns)) &&
      is_middling(terms)) {
    return {rows > columns ? kRows : kColumns, std::max(rows, columns)};
  }
  return longest;
}

void multiply_in_tiles(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c, bool adds,
                       Dtypes dtypes) {
  if (suits_panels(a, b, c)) {
    return multiply_in_panels(a, b, c, adds);
  }
  Side longest = kBatch;
  int64_t size = 1;
  if (a.is_cpu()) {
    std::tie(longest, size) = dim_to_halve(a, b, dtypes);
  }
  if (size == 1) {
    return call_blas(a.to(dtypes.factors), b.to(dtypes.factors), c, adds, dtypes);
  }
  const int64_t half = size >= 128 ? (size / 2 + 63) / 64 * 64 : size / 2;
  for (const int64_t start : {int64_t{0}, half}) {
    const auto part = [&](const at::Tensor& x, std::array<Side, 3> dims) {
      const int64_t at = std::find(dims.begin(), dims.end(), longest) - dims.begin();
      return at == 3 ? x : x.narrow(at - 3, start, start ? size - half : half);
    };
    multiply_in_tiles(part(a, {kBatch, kRows, kTerms}), part(b, {kBatch, kTerms, kColumns}),
                      part(c, {kBatch, kRows, kColumns}), adds || (longest == kTerms && start),
                      dtypes);
  }
}

// A CPU without bfloat16 instructions is much faster in float32. A GPU needs its tensor cores.
Dtypes dtypes_for(const at::Tensor& result, c10::ScalarType kernel) {
  const c10::ScalarType sum = result.is_floating_point() ? result.scalar_type() : at::kDouble;
  const bool is_half = kernel == at::kHalf || kernel == at::kBFloat16;
  return {result.is_cuda() && is_half && sum == at::kFloat ? kernel : sum, sum};
}

}  // namespace

at::Tensor Region::view(c10::IntArrayRef dims, c10::IntArrayRef extents) const {
  at::DimVector own_sizes, own_strides;
  for (const int64_t axis : dims) {
    own_sizes.push_back(extents[axis]);
    own_strides.push_back(strides[axis]);
  }
  return base->as_strided(own_sizes, own_strides, offset);
}

void multiply(const Region& left, const Region& right, const Region& result,
              c10::IntArrayRef extents, bool adds, c10::ScalarType dtype) {
  const uint64_t l = left.axes.bits, r = right.axes.bits, kept = result.axes.bits;
  const Region& larger = left.base->numel() > right.base->numel() ? left : right;
  const Group batch = group_of(l & r & kept, larger, extents),
              rows = group_of(l & ~r, left, extents), columns = group_of(r & ~l, right, extents),
              terms = group_of(l & ~kept, larger, extents);
  const at::Tensor a = Matrices(left, {&batch, &rows, &terms}, extents).tensor(),
                   b = Matrices(right, {&batch, &terms, &columns}, extents).tensor();
  const Matrices target(result, {&batch, &rows, &columns}, extents);
  const Dtypes dtypes = dtypes_for(*result.base, dtype);
  if (target.is_view()) {
    return multiply_in_tiles(a, b, target.tensor(), adds, dtypes);
  }
  const at::Tensor part = at::empty(target.sizes().slice(3 - a.dim()), result.base->options());
  multiply_in_tiles(a, b, part, /*adds=*/false, dtypes);
  const at::Tensor whole = target.by_axes();
  adds ? whole.add_(part.view(whole.sizes())) : whole.copy_(part.view(whole.sizes()));
}

}  // namespace opwright
