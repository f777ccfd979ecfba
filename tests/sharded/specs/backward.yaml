- backward_op : project_grad
  forward : project (Tensor x, Tensor weight, bool transposed) -> Tensor(out)
  args : (Tensor x, Tensor weight, Tensor out_grad, bool transposed)
  output : Tensor(x_grad), Tensor(weight_grad)
  kernel :
    python : kernels:project_grad

- backward_op : flipped_grad
  forward : flipped (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  no_need_buffer : x
  invoke : flipped(out_grad)
