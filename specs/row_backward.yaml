- backward_op : normalise_rows_grad
  forward : normalise_rows (Tensor x, Tensor scale, Tensor bias, float epsilon)
    -> Tensor(out), Tensor(centre), Tensor(variance)
  args : (Tensor x, Tensor scale, Tensor bias, Tensor centre, Tensor variance, Tensor out_grad,
    float epsilon)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad)
  optional : scale, bias
  no_need_buffer : bias
  kernel :
    expr : |
      inverse = rsqrt(variance + epsilon)
      unit = (x - centre) * inverse
      grad = out_grad if scale is None else out_grad * scale
      x_grad = (grad - mean(grad, over=n) - unit * mean(grad * unit, over=n)) * inverse
      scale_grad = sum(out_grad * unit, over=...)
      bias_grad = sum(out_grad, over=...)

- backward_op : softmax_rows_grad
  forward : softmax_rows (Tensor x) -> Tensor(out)
  args : (Tensor out, Tensor out_grad)
  output : Tensor(x_grad)
  kernel :
    expr : out * (out_grad - sum(out * out_grad, over=n))

- backward_op : softmax_columns_grad
  forward : softmax_columns (Tensor x) -> Tensor(out)
  args : (Tensor out, Tensor out_grad)
  output : Tensor(x_grad)
  kernel :
    expr : out * (out_grad - sum(out * out_grad, over=n))
