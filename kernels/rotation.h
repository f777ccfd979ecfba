// What the rotary embedding's kernels share on every device.
#pragma once

#include <array>
#include <cmath>

#include "extents.h"

namespace kernels {

using OptionalTensor = std::optional<at::Tensor>;

struct RotaryOptions {
  const OptionalTensor& sin;
  const OptionalTensor& cos;
  const OptionalTensor& position_ids;
  bool pairs;  // adjacent elements turn together, and not the two halves of a head
  bool time_major;
  double base;
  bool backward;
};

// One of q, k and v. A token is a place in the batch and in the sequence.
template <typename T>
struct Heads {
  const T* source = nullptr;
  T* target = nullptr;
  int64_t count = 0;
  int64_t strides[4] = {};  // of `source`: further batches, the two dims of a token, and heads
};

// Which angle each element of each token turns by.
template <typename Real>
struct Angles {
  const Real* sin;  // null if they come from `base`
  const Real* cos;
  const int64_t* ids;  // null if the position is the place in the sequence
  int64_t ids_stride;
  int64_t positions;
  int64_t dims[2];  // of a token
  int64_t head_dim;
  double base;
  bool pairs;
  bool time_major;
  bool backward;

  C10_HOST_DEVICE int64_t position(int64_t token) const {
    const int64_t first = token / dims[1] % dims[0], second = token % dims[1];
    const int64_t seq = time_major ? first : second;
    return ids ? ids[(time_major ? second : first) * ids_stride + seq] : seq;
  }

  C10_HOST_DEVICE bool has(int64_t position) const {
    return sin == nullptr || (position >= 0 && position < positions);
  }

  C10_HOST_DEVICE double frequency(int64_t pair) const {
    return std::pow(base, -2.0 * pair / head_dim);
  }

  template <typename T>
  C10_HOST_DEVICE const T* source_of(const Heads<T>& heads, int64_t token) const {
    const int64_t outer = token / dims[1];
    return heads.source + outer / dims[0] * heads.strides[0] + outer % dims[0] * heads.strides[1] +
           token % dims[1] * heads.strides[2];
  }
};

// The operands of one call. It owns the copies that some of them need.
template <typename T>
class Rotation {
 public:
  Rotation(const std::array<OptionalTensor, 3>& sources,
           const std::array<OptionalTensor, 3>& targets, const RotaryOptions& options) {
    const at::Tensor& q = *sources[0];
    tokens = rows_of(q, -2).count;
    const at::Tensor* sin = keep(options.sin, c10::CppTypeToScalarType<Acc<T>>::value);
    const at::Tensor* cos = keep(options.cos, c10::CppTypeToScalarType<Acc<T>>::value);
    const at::Tensor* ids = keep(options.position_ids, at::kLong);
    angles = {sin ? sin->const_data_ptr<Acc<T>>() : nullptr,
              cos ? cos->const_data_ptr<Acc<T>>() : nullptr,
              ids ? ids->const_data_ptr<int64_t>() : nullptr,
              ids && ids->size(0) != 1 ? ids->size(1) : 0,
              sin ? sin->size(sin->dim() == 4 ? 1 : 0) : 0,
              {q.size(-4), q.size(-3)},
              q.size(-1),
              options.base,
              options.pairs,
              options.time_major,
              options.backward};
    if (tokens == 0 || angles.head_dim == 0) {
      tokens = 0;
      return;
    }
    TORCH_CHECK(sin || options.base > 0, "`rotary_emb_base` must be positive");
    TORCH_CHECK_INDEX(!sin || angles.positions > 0,
                      "`position_ids` are out of range: `sin` is empty");
    for (size_t i = 0; i < sources.size(); ++i) {
      if (sources[i] && targets[i]) {
        heads[i] = read(*sources[i], *targets[i]);
      }
    }
  }

  int64_t tokens;
  Angles<Acc<T>> angles;
  Heads<T> heads[3];

 private:
  const at::Tensor* keep(const OptionalTensor& tensor, at::ScalarType dtype) {
    return tensor ? &(kept_[count_++] = tensor->to(dtype)) : nullptr;
  }

  Heads<T> read(at::Tensor source, const at::Tensor& target) {
    if (source.dim() > 5) {
      source = source.flatten(0, -5);
    }
    const at::Tensor& x = kept_[count_++] = source.stride(-1) == 1 ? source : source.contiguous();
    return {x.const_data_ptr<T>(),
            target.mutable_data_ptr<T>(),
            x.size(-2),
            {x.dim() == 5 ? x.stride(0) : 0, x.stride(-4), x.stride(-3), x.stride(-2)}};
  }

  std::array<at::Tensor, 6> kept_;
  size_t count_ = 0;
};

}  // namespace kernels
