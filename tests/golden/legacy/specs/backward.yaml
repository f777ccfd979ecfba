- backward_op : shift_grad
  forward : shift (Tensor x, Scalar by, DataType dtype) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  invoke : aten::clone
  composite : shift_grad(out_grad, x_grad)
