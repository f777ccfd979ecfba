# It renames the forward's arguments, gives no gradient for the third, and has no backward itself.
- backward_op : axpy_grad
  forward : axpy (Tensor first, Tensor second, Tensor third, float factor) -> Tensor(result)
  args : (Tensor first, Tensor second, Tensor result_grad, float factor, int two = 2)
  output : Tensor(second_grad), Tensor(first_grad)
  no_need_buffer : second
  kernel :
    expr : |
      first_grad = two * factor * first * result_grad
      second_grad = result_grad * 1.0 + 0
    dtypes : [float64]
