- op : dropout
  args : (Tensor x, float p = 0.1)
  output : Tensor(out)
  kernel :
    expr : where(uniform() >= p, x * (1 / (1 - p)), 0)
  backward : auto

- op : dropout_add_norm
  args : (Tensor x, Tensor residual, Tensor weight, float p = 0.1)
  output : Tensor(out)
  infer_meta :
    axes : "... n, ... n, n -> ... n"
  kernel :
    expr : |
      total = where(uniform(over=(..., n)) >= p, x / (1 - p), 0) + residual
      out = total * rsqrt(mean(total * total, over=n) + 1e-6) * weight
  backward : auto

- op : round_at_random
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : cast(x, bfloat16, rounding="stochastic")

- op : gumbel_sample
  args : (Tensor logits, float temperature = 0.8)
  output : Tensor(token)
  infer_meta :
    axes : "... v -> ..."
  kernel :
    expr : argmax(logits / temperature - log(-log(uniform(over=(..., v)))), over=v)

- op : add_noise
  args : (Tensor x, float std = 0.1)
  output : Tensor(out)
  kernel :
    expr : x + std * normal()
