# Each of these takes all the parameters of a model in one call.

- op : adamw_update
  public : false
  args : (Tensor param, Tensor grad, Tensor m, Tensor v, int step, float lr, float beta1,
    float beta2, float eps, float decay)
  output : Tensor(new_param), Tensor(new_m), Tensor(new_v)
  kernel :
    expr : |
      require(step > 0, "`step` counts from 1")
      new_m = beta1 * m + (1 - beta1) * grad
      new_v = beta2 * v + (1 - beta2) * grad * grad
      spread = sqrt(new_v) * (1 - beta2 ** step) ** -0.5 + eps
      new_param = param * (1 - lr * decay) - lr / (1 - beta1 ** step) * new_m / spread
  test : &started
    domain : {v : [0.1, 3], step : [1, 7]}

- op : adamw
  doc : One step for all parameters.
  args : &adamw (Tensor[] param, Tensor[] grad, Tensor[] m, Tensor[] v, int step, float lr = 1e-3,
    float beta1 = 0.9, float beta2 = 0.999, float eps = 1e-8, float decay = 0.01)
  mutates : param, m, v
  kernel :
    expr : param, m, v = adamw_update(param, grad, m, v, step, lr, beta1, beta2, eps, decay)
  test : *started

- op : stochastic_adamw
  doc : It rounds at random, so that bfloat16 tensors keep updates that are below their spacing.
  args : *adamw
  mutates : param, m, v
  kernel :
    expr : |
      moved, first, second = adamw_update(param, grad, m, v, step, lr, beta1, beta2, eps, decay)
      param = cast(moved, param.dtype, rounding="stochastic")
      m = cast(first, m.dtype, rounding="stochastic")
      v = cast(second, v.dtype, rounding="stochastic")
  test : *started

- op : clip_grad_norm
  doc : Scales the gradients down to a global norm of `limit`, and returns the norm that they had.
  args : (Tensor[] grad, float limit = 1.0)
  output : Tensor(norm)
  mutates : grad
  kernel :
    expr : |
      total = sqrt(sum(grad * grad, over=list))
      norm = cast(total, float32)
      grad = grad * minimum(limit / (total + 1e-6), 1)
