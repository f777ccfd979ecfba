#include "cuda/blocks.cuh"
#include "rotation.h"

namespace kernels {

// How two elements that turn together make two results.
template <typename Real>
struct Turn {
  Real own[2];
  Real other[2];
};

template <typename Real>
__device__ Turn<Real> turn_of(const Angles<Real>& angles, int64_t position, int64_t pair, int64_t i,
                              int64_t j) {
  Turn<Real> turn;
  if (angles.sin) {
    const int64_t row = position * angles.head_dim;
    turn = {{angles.cos[row + i], angles.cos[row + j]},
            {-angles.sin[row + i], angles.sin[row + j]}};
  } else {
    const double angle = position * angles.frequency(pair);
    const Real cos = std::cos(angle), sin = std::sin(angle);
    turn = {{cos, cos}, {-sin, sin}};
  }
  return angles.backward ? Turn<Real>{{turn.own[0], turn.own[1]}, {turn.other[1], turn.other[0]}}
                         : turn;
}

template <typename T>
__device__ void rotate_heads(const Heads<T>& heads, const Angles<Acc<T>>& angles, int64_t token,
                             int64_t i, int64_t j, Turn<Acc<T>> turn) {
  const T* source = angles.source_of(heads, token);
  T* target = heads.target + token * heads.count * angles.head_dim;
  for (int64_t head = 0; head < heads.count;
       ++head, source += heads.strides[3], target += angles.head_dim) {
    const Acc<T> first = source[i], second = source[j];
    target[i] = static_cast<T>(first * turn.own[0] + second * turn.other[0]);
    target[j] = static_cast<T>(second * turn.own[1] + first * turn.other[1]);
  }
}

// Each thread finds one angle of one token, and turns every head by it.
template <typename T>
void rotate(const Rotation<T>& call) {
  const Angles<Acc<T>> angles = call.angles;
  const Heads<T> q = call.heads[0], k = call.heads[1], v = call.heads[2];
  const int64_t half = angles.head_dim / 2;
  for_each_thread(call.tokens * half, [=] __device__(int64_t index) {
    const int64_t token = index / half, pair = index % half, position = angles.position(token);
    // As in torch's own indexing, the host learns of it at its next synchronisation.
    CUDA_KERNEL_ASSERT(angles.has(position) && "a position id is out of range");
    const int64_t i = angles.pairs ? 2 * pair : pair, j = angles.pairs ? i + 1 : i + half;
    const Turn<Acc<T>> turn = turn_of(angles, position, pair, i, j);
    rotate_heads(q, angles, token, i, j, turn);
    rotate_heads(k, angles, token, i, j, turn);
    rotate_heads(v, angles, token, i, j, turn);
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
