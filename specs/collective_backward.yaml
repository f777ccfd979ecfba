- backward_op : mp_allreduce_sum_grad
  forward : mp_allreduce_sum (Tensor x, int ring_id = 0) -> Tensor(out)
  args : (Tensor out_grad, int ring_id = 0)
  output : Tensor(x_grad)
  invoke : c_identity(out_grad, ring_id, false, false)

- backward_op : c_identity_grad
  forward : c_identity (Tensor x, int ring_id, bool use_calc_stream, bool use_model_parallel)
    -> Tensor(out)
  args : (Tensor out_grad, int ring_id = 0)
  output : Tensor(x_grad)
  invoke : collectives:identity_grad

- backward_op : all_reduce_grad
  forward : all_reduce (Tensor x, int ring_id, int reduce_type) -> Tensor(out)
  args : (Tensor out_grad, int ring_id = 0, int reduce_type = 0)
  output : Tensor(x_grad)
  invoke : collectives:all_reduce_grad

- backward_op : all_gather_grad
  forward : all_gather (Tensor x, int ring_id, int nranks) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, int ring_id = 0, int nranks = 0)
  output : Tensor(x_grad)
  no_need_buffer : x
  invoke : collectives:all_gather_grad

- backward_op : reduce_scatter_grad
  forward : reduce_scatter (Tensor x, int ring_id, int nranks) -> Tensor(out)
  args : (Tensor out_grad, int ring_id = 0, int nranks = 0)
  output : Tensor(x_grad)
  invoke : all_gather(out_grad, ring_id, nranks)

- backward_op : c_split_grad
  forward : c_split (Tensor x, int rank, int nranks, int ring_id, bool use_model_parallel)
    -> Tensor(out)
  args : (Tensor out_grad, int rank = 0, int nranks = 0, int ring_id = 0)
  output : Tensor(x_grad)
  invoke : c_concat(out_grad, rank, nranks, ring_id)

- backward_op : c_concat_grad
  forward : c_concat (Tensor x, int rank, int nranks, int ring_id, bool use_calc_stream,
    bool use_model_parallel) -> Tensor(out)
  args : (Tensor out_grad, int rank = 0, int nranks = 0, int ring_id = 0)
  output : Tensor(x_grad)
  invoke : c_split(out_grad, rank, nranks, ring_id)

- backward_op : bias_once_grad
  forward : bias_once (Tensor bias, int ring_id) -> Tensor(out)
  args : (Tensor out_grad, int ring_id)
  output : Tensor(bias_grad)
  invoke : aten::alias(out_grad)

- backward_op : all_reduce_biased_grad
  forward : all_reduce_biased (Tensor x, Tensor bias, int ring_id) -> Tensor(out)
  args : (Tensor out_grad, int ring_id)
  output : Tensor(x_grad), Tensor(bias_grad)
  optional : x_grad, bias_grad
  invoke : collectives:all_reduce_biased_grad(out_grad, ring_id, output_mask)

- backward_op : reduce_scatter_biased_grad
  forward : reduce_scatter_biased (Tensor x, Tensor bias, int ring_id, int nranks) -> Tensor(out)
  args : (Tensor out_grad, int ring_id, int nranks)
  output : Tensor(x_grad), Tensor(bias_grad)
  optional : x_grad, bias_grad
  invoke : collectives:reduce_scatter_biased_grad(out_grad, ring_id, nranks, output_mask)
