# The formulas of ../kernelbench.py. Each is loaded by itself, so none may call another.

- op : matrix_times_column
  args : (Tensor x, Tensor column)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : sum(x * column, over=k)

- op : matrix_times_scalar
  args : (Tensor x, float factor = 3.14)
  output : Tensor(out)
  kernel :
    expr : x * factor

- op : diagonal_times_matrix
  args : (Tensor diagonal, Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "m, m n -> m n"
  kernel :
    expr : diagonal * x

- op : relu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : relu(x)

- op : leaky_relu
  args : (Tensor x, float slope = 0.01)
  output : Tensor(out)
  kernel :
    expr : where(x > 0, x, slope * x)

- op : sigmoid
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : sigmoid(x)

- op : tanh
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : tanh(x)

- op : softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : exp(x - logsumexp(x, over=n))

- op : log_softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : x - logsumexp(x, over=n)

- op : swish
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(x)

- op : gelu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : gelu(x)

- op : selu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : 1.0507009873554805 * where(x > 0, x, 1.6732632423543772 * expm1(x))

- op : hard_sigmoid
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : clamp(x / 6 + 0.5, 0, 1)

- op : softplus
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : softplus(x)

- op : softsign
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x / (1 + abs(x))

- op : elu
  args : (Tensor x, float alpha = 1.0)
  output : Tensor(out)
  kernel :
    expr : where(x > 0, x, alpha * expm1(x))

- op : hard_tanh
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : clamp(x, -1, 1)

- op : batch_norm
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c, c -> b c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(b, h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(b, h, w)) + 1e-5) * weight + bias

- op : instance_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(h, w)) + 1e-5)

- op : group_norm
  args : (Tensor x, Tensor weight, Tensor bias, int groups = 8)
  output : Tensor(out)
  infer_meta :
    axes : "b groups*c h w, groups*c, groups*c -> b groups*c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(c, h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(c, h, w)) + 1e-5) * weight + bias

- op : rms_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c h w"
  kernel :
    expr : x / sqrt(mean(x ** 2, over=c) + 1e-5)

- op : frobenius_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c h w"
  kernel :
    expr : x / sqrt(sum(x ** 2, over=(b, c, h, w)))

- op : l1_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : x / mean(abs(x), over=n)

- op : l2_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : x / sqrt(sum(x ** 2, over=n))

- op : layer_norm
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c h w, c h w -> b c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(c, h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(c, h, w)) + 1e-5) * weight + bias

- op : middle_sum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : sum(x, over=m)

- op : middle_mean
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : mean(x, over=m)

- op : middle_max
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : max(x, over=m)

- op : middle_argmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : argmax(x, over=m)

- op : middle_argmin
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : argmin(x, over=m)

- op : middle_min
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : min(x, over=m)

- op : tanh_gelu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))

- op : mse_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n -> ()"
  kernel :
    expr : mean((x - target) ** 2, over=(b, n))

- op : cross_entropy
  args : (Tensor x, Tensor label)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b -> ()"
    dtypes : {label : int64}
  kernel :
    expr : mean(logsumexp(x, over=n) - take(x, label, over=n), over=b)

- op : huber_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n -> ()"
  kernel :
    expr : |
      gap = abs(x - target)
      out = mean(where(gap < 1, 0.5 * gap ** 2, gap - 0.5), over=(b, n))

- op : kl_div_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n -> ()"
  kernel :
    expr : mean(sum(where(target > 0, target * (log(target) - log(x)), 0), over=n), over=b)

- op : triplet_loss
  args : (Tensor anchor, Tensor positive, Tensor negative)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n, b n -> ()"
  kernel :
    expr : |
      near = sqrt(sum((anchor - positive + 1e-6) ** 2, over=n))
      far = sqrt(sum((anchor - negative + 1e-6) ** 2, over=n))
      out = mean(relu(near - far + 1), over=b)

- op : hinge_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, n -> ()"
  kernel :
    expr : mean(relu(1 - x * target), over=(b, n))
