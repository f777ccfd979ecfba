# A complex gradient is the incoming one times the conjugate of the derivative, as in torch.
# For real dtypes, `conj` does nothing.

- backward_op : cos_grad
  forward : cos (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  kernel :
    expr : -out_grad * conj(sin(x))
    dtypes : [floating, complex]
  backward : cos_double_grad

- backward_op : cos_double_grad
  forward : cos_grad (Tensor x, Tensor grad_out) -> Tensor(grad_x)
  args : (Tensor x, Tensor grad_out, Tensor grad_x_grad)
  output : Tensor(x_grad), Tensor(grad_out_grad)
  kernel :
    expr : |
      x_grad = -conj(grad_x_grad) * grad_out * conj(cos(x))
      grad_out_grad = -grad_x_grad * sin(x)
    dtypes : [floating, complex]

- backward_op : divide_grad
  forward : divide (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  kernel :
    expr : |
      x_grad = out_grad / conj(y)
      y_grad = -out_grad * conj(x / y / y)
    dtypes : [floating, complex]
  backward : divide_double_grad

- backward_op : divide_double_grad
  forward : divide_grad (Tensor x, Tensor y, Tensor grad_out) -> Tensor(grad_x), Tensor(grad_y)
  args : (Tensor x, Tensor y, Tensor grad_out, Tensor grad_x_grad, Tensor grad_y_grad)
  output : Tensor(x_grad), Tensor(y_grad), Tensor(grad_out_grad)
  optional : grad_x_grad, grad_y_grad
  kernel :
    # An absent gradient reads as zero, but zero times an infinite quotient would be NaN.
    expr : |
      through_y = 0 if grad_y_grad is None else grad_y_grad * (x / y)
      weight = grad_out / conj(y) / conj(y)
      x_grad = 0 if grad_y_grad is None else -conj(grad_y_grad) * weight
      y_grad = conj(2 * through_y - grad_x_grad) * weight
      grad_out_grad = (grad_x_grad - through_y) / y
    dtypes : [floating, complex]

# These three keep the result and not the input, as torch does, so their in-place forms copy nothing.

- backward_op : exp_grad
  forward : exp (Tensor x) -> Tensor(out)
  args : (Tensor out, Tensor out_grad)
  output : Tensor(x_grad)
  kernel :
    expr : out_grad * conj(out)
    dtypes : [floating, complex]
  backward : auto

- backward_op : relu_grad
  forward : relu (Tensor x) -> Tensor(out)
  args : (Tensor out, Tensor out_grad)
  output : Tensor(x_grad)
  kernel :
    expr : where(out <= 0, 0, out_grad)
  backward : auto

- backward_op : rsqrt_grad
  forward : rsqrt (Tensor x) -> Tensor(out)
  args : (Tensor out, Tensor out_grad)
  output : Tensor(x_grad)
  kernel :
    expr : -0.5 * out_grad * conj(out ** 3)
    dtypes : [floating, complex]
  backward : auto
