- backward_op : wrong_gradient_grad
  forward : wrong_gradient (Tensor x, float beta) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, float beta)
  output : Tensor(x_grad)
  invoke : kernels:lacks_beta

- backward_op : wrong_gradient_alone_grad
  forward : wrong_gradient_alone (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  invoke : aten::mul(x, out_grad)

- backward_op : variance_grad
  forward : variance (Tensor x, int block) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  invoke : kernels:variance_grad
