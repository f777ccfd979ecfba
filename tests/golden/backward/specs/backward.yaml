- backward_op : shifted_square_grad
  forward : shifted_square (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  kernel :
    expr : 2 * x * out_grad, out_grad
    dtypes : {cpu : [float32]}
