// The sum over a ring, which is the same code on every device: the process group moves the data.
#pragma once

#include <opwright/ring.h>

namespace kernels {

template <typename T>
void mp_allreduce_sum(const at::Tensor& x, int64_t ring_id, at::Tensor& out) {
  const c10::intrusive_ptr<c10d::ProcessGroup> group = opwright::ring(ring_id);
  if (!out.is_same(x)) {
    out.copy_(x);
  }
  std::vector<at::Tensor> tensors{out};
  c10d::AllreduceOptions options;
  // NCCL then runs on the current stream, with no hop to its own, and may give no work to wait for.
  options.asyncOp = false;
  if (const auto work = group->allreduce(tensors, options)) {
    work->wait();
  }
}

}  // namespace kernels
