#include "rotation.h"
#include "vectors.h"

namespace kernels {

// For one token: a result is its element times `own`, plus that element's partner times `other`.
template <typename Real>
class Factors {
 public:
  explicit Factors(const Angles<Real>& angles)
      : own(angles.head_dim), other(angles.head_dim), angles_(angles) {
    for (int64_t pair = 0; !angles.sin && pair < angles.head_dim / 2; ++pair) {
      frequencies_.push_back(angles.frequency(pair));
    }
  }

  void move_to(int64_t position) {
    TORCH_CHECK_INDEX(angles_.has(position), "position id ", position,
                      " is out of range for `sin` and `cos`, which have ", angles_.positions,
                      " positions");
    const int64_t size = angles_.head_dim, half = size / 2;
    const int64_t step = angles_.pairs ? 2 : 1, apart = angles_.pairs ? 1 : half;
    if (angles_.sin == nullptr) {
      // In double, since a float32 angle is off by 0.004 at position 65,536.
      for (int64_t pair = 0, i = 0; pair < half; ++pair, i += step) {
        const double angle = position * frequencies_[pair];
        own[i] = own[i + apart] = std::cos(angle);
        other[i + apart] = angles_.backward ? -std::sin(angle) : std::sin(angle);
        other[i] = -other[i + apart];
      }
      return;
    }
    const Real* sin = angles_.sin + position * size;
    std::copy_n(angles_.cos + position * size, size, own.data());
    Real* const first = other.data() + (angles_.backward ? apart : 0);
    Real* const second = other.data() + (angles_.backward ? 0 : apart);
    for (int64_t i = 0; i < half * step; i += step) {
      first[i] = -sin[i];
      second[i] = sin[i + apart];
    }
  }

  std::vector<Real> own;
  std::vector<Real> other;

 private:
  const Angles<Real>& angles_;
  std::vector<double> frequencies_;
};

template <typename T>
void rotate_pairs(const T* source, T* target, const Acc<T>* own, const Acc<T>* other,
                  int64_t size) {
  for_each_vector<T>(size, [&](int64_t i, auto n) {
    const Vector<T> x = load(source + i, n);
    const auto [even, odd] = at::vec::deinterleave2(x[0], x[1]);
    const auto [low, high] = at::vec::interleave2(odd, even);
    store(target + i, x * load(own + i, n) + Vector<T>(low, high) * load(other + i, n), n);
  });
}

template <typename T>
void rotate_halves(const T* source, T* target, const Acc<T>* own, const Acc<T>* other,
                   int64_t size) {
  for_each_vector<T>(size / 2, [&](int64_t i, auto n) {
    const int64_t j = i + size / 2;
    const Vector<T> first = load(source + i, n), second = load(source + j, n);
    store(target + i, first * load(own + i, n) + second * load(other + i, n), n);
    store(target + j, second * load(own + j, n) + first * load(other + j, n), n);
  });
}

template <typename T>
void rotate(const Rotation<T>& call) {
  const Angles<Acc<T>>& angles = call.angles;
  const int64_t size = angles.head_dim;
  const int64_t all_heads = call.heads[0].count + call.heads[1].count + call.heads[2].count;
  const auto rotate_head = angles.pairs ? rotate_pairs<T> : rotate_halves<T>;
  for_each_run({call.tokens, all_heads * size}, [&](int64_t first, int64_t end) {
    Factors<Acc<T>> factors(angles);
    for (int64_t token = first; token < end; ++token) {
      factors.move_to(angles.position(token));
      for (const Heads<T>& heads : call.heads) {
        const T* const source = angles.source_of(heads, token);
        for (int64_t head = 0; head < heads.count; ++head) {
          rotate_head(source + head * heads.strides[3],
                      heads.target + (token * heads.count + head) * size, factors.own.data(),
                      factors.other.data(), size);
        }
      }
    }
  });
}

template <typename T>
void fused_rotary_position_embedding(const at::Tensor& q, const OptionalTensor& k,
                                     const OptionalTensor& v, const OptionalTensor& sin,
                                     const OptionalTensor& cos, const OptionalTensor& position_ids,
                                     bool pairs, bool time_major, double base, at::Tensor& out_q,
                                     OptionalTensor& out_k, OptionalTensor& out_v) {
  rotate(Rotation<T>({q, k, v}, {out_q, out_k, out_v},
                     {sin, cos, position_ids, pairs, time_major, base, /*backward=*/false}));
}

template <typename T>
void fused_rotary_position_embedding_grad(const OptionalTensor& sin, const OptionalTensor& cos,
                                          const OptionalTensor& position_ids, const at::Tensor& q,
                                          const OptionalTensor& k, const OptionalTensor& v,
                                          bool pairs, bool time_major, double base,
                                          OptionalTensor& q_grad, OptionalTensor& k_grad,
                                          OptionalTensor& v_grad) {
  rotate(Rotation<T>({q, k, v}, {q_grad, k_grad, v_grad},
                     {sin, cos, position_ids, pairs, time_major, base, /*backward=*/true}));
}

}  // namespace kernels
