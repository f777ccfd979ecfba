# The problems of KernelBench's level 2 that have no convolution. Each starts with a linear layer.
# An op's name starts with its problem's number.

- op : p9_shift_scale_relu
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : relu((dot(x, weight, over=k) + bias - 2) * 1.5)
  backward : auto

- op : p12_scale_leaky_relu
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : leaky_relu((dot(x, weight, over=k) + bias) * 2, 0.1)
  backward : auto

- op : p14_halve_sum_scale
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k -> b 1"
  kernel :
    expr : sum(dot(x, weight, over=k) / 2, over=n) * 1.5
  backward : auto

- op : p18_sum
  doc : The problem goes on to reduce a dim of size 1 four times, which changes nothing.
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b 1"
  kernel :
    expr : sum(dot(x, weight, over=k) + bias, over=n)
  backward : auto

- op : p22_clamp_logsumexp_mish
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b 1"
  kernel :
    expr : |
      y = (dot(x, weight, over=k) + bias) * 2
      total = logsumexp(clamp(y + y, -10, 10), over=n)
      out = total * mish(total)
  backward : auto

- op : p28_instance_norm_add_multiply
  args : (Tensor x, Tensor weight, Tensor bias, Tensor other)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, b n -> b n"
  kernel :
    expr : (standardise(dot(x, weight, over=k) + bias) + other) * other
  backward : auto

- op : p29_mish_mish
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : mish(mish(dot(x, weight, over=k) + bias))
  backward : auto

- op : p30_group_norm_hardtanh
  args : (Tensor x, Tensor weight, Tensor bias, Tensor gamma, Tensor beta, int n = 512)
  output : Tensor(out)
  infer_meta :
    axes : "b k, g*n k, g*n, g*n, g*n -> b g*n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = clamp(standardise(y) * gamma + beta, -2, 2)
  backward : auto

- op : p33_scale_batch_norm
  args : (Tensor x, Tensor weight, Tensor bias, Tensor scale, Tensor gamma, Tensor beta)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, n, n, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = standardise(y * scale, axes=dict(n=b)) * gamma + beta
  backward : auto

- op : p37_swish_add_group_norm
  args : (Tensor x, Tensor weight, Tensor bias, Tensor shift, Tensor gamma, Tensor beta, int n = 64)
  output : Tensor(out)
  infer_meta :
    axes : "b k, g*n k, g*n, g*n, g*n, g*n -> b g*n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = standardise(silu(y) + shift) * gamma + beta
  backward : auto

- op : p39_scale_batch_norm
  args : (Tensor x, Tensor weight, Tensor bias, Tensor scale, Tensor gamma, Tensor beta)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, n, n, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = standardise(y * scale, axes=dict(n=b)) * gamma + beta
  backward : auto

- op : p40_scale_residual
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = y * 0.5 + detach(y)
  backward : auto

- op : p41_batch_norm_gelu_relu
  args : (Tensor x, Tensor weight, Tensor bias, Tensor gamma, Tensor beta)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, n, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = relu(gelu(standardise(y, axes=dict(n=b)) * gamma + beta))
  backward : auto

- op : p45_sigmoid_linear_logsumexp
  args : (Tensor x, Tensor weight, Tensor bias, Tensor last_weight, Tensor last_bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, h k, h, n h, n -> b"
  kernel :
    expr : |
      hidden = sigmoid(dot(x, weight, over=k) + bias)
      out = logsumexp(dot(hidden, last_weight, over=h) + last_bias, over=n)
  backward : auto

- op : p51_subtract_mean_gelu_residual
  doc : The problem also takes a `logsumexp` of the one mean, which changes nothing.
  args : (Tensor x, Tensor weight, Tensor bias, Tensor shift)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, n -> b k"
  kernel :
    expr : gelu(mean(dot(x, weight, over=k) + bias - shift, over=n)) + detach(x)
  backward : auto

- op : p53_scale_hardtanh_gelu
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : gelu(clamp((dot(x, weight, over=k) + bias) * 0.5, -2, 2))
  backward : auto

- op : p55_max_pool_sum_scale
  args : (Tensor x, Tensor weight, Tensor bias, int w = 2)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n*w k, n*w -> b"
  kernel :
    expr : sum(max(dot(x, weight, over=k) + bias, over=w), over=n) * 0.5
  backward : auto

- op : p56_sigmoid_sum
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b 1"
  kernel :
    expr : sum(sigmoid(dot(x, weight, over=k) + bias), over=n)
  backward : auto

- op : p59_swish_scale
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : silu(dot(x, weight, over=k) + bias) * 2
  backward : auto

- op : p62_group_norm_leaky_relu_double
  args : (Tensor x, Tensor weight, Tensor bias, Tensor gamma, Tensor beta, int n = 16)
  output : Tensor(out)
  infer_meta :
    axes : "b k, g*n k, g*n, g*n, g*n -> b g*n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      z = leaky_relu(standardise(y) * gamma + beta)
      out = z + z
  backward : auto

- op : p63_relu_divide
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : relu(dot(x, weight, over=k) + bias) / 2
  backward : auto

- op : p64_logsumexp_activations
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b 1"
  kernel :
    expr : |
      total = logsumexp(dot(x, weight, over=k) + bias, over=n)
      out = gelu(gelu(leaky_relu(leaky_relu(total))))
  backward : auto

- op : p66_dropout_softmax
  args : (Tensor x, Tensor weight, Tensor bias, float p = 0.2)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      z = where(uniform(over=(b, n)) >= p, y / (1 - p), 0)
      out = exp(z - logsumexp(z, over=n))
  backward : auto

- op : p68_minimum_subtract
  args : (Tensor x, Tensor weight, Tensor bias, Tensor limit)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, () -> b n"
  kernel :
    expr : minimum(dot(x, weight, over=k) + bias, limit) - limit
  backward : auto

- op : p70_sigmoid_scale_residual
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = sigmoid(y) * 2 + y
  backward : auto

- op : p75_group_norm_min_add
  args : (Tensor x, Tensor weight, Tensor bias, Tensor gamma, Tensor beta, Tensor shift, int n = 16)
  output : Tensor(out)
  infer_meta :
    axes : "b k, g*n k, g*n, g*n, g*n, 1 c 1 1 -> 1 c b 1"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = min(standardise(y, axes=dict(n=n)) * gamma + beta, over=(g, n)) + shift
  backward : auto

- op : p76_relu
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : relu(dot(x, weight, over=k) + bias)
  backward : auto

- op : p80_max_centre_gelu
  doc : The problem subtracts the mean of the one maximum, so its result is 0.
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b 1"
  kernel :
    expr : |
      top = max(dot(x, weight, over=k) + bias, over=n)
      out = gelu(top - top)
  backward : auto

- op : p81_swish_clamp_tanh
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = clamp(tanh(clamp(silu(y) / 2, -1, 1)), -1, 1)
  backward : auto

- op : p84_batch_norm_scale_softmax
  args : (Tensor x, Tensor weight, Tensor bias, Tensor gamma, Tensor beta, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, n, n, 1 -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = softmax(scale * (standardise(y, axes=dict(n=b)) * gamma + beta))
  backward : auto

- op : p86_divide_gelu
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : gelu((dot(x, weight, over=k) + bias) / 10)
  backward : auto

- op : p88_group_norm_swish_scale_swish
  args : (Tensor x, Tensor weight, Tensor bias, Tensor gamma, Tensor beta, Tensor scale, int n = 32)
  output : Tensor(out)
  infer_meta :
    axes : "b k, g*n k, g*n, g*n, g*n, g*n -> b g*n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = silu(silu(standardise(y) * gamma + beta) * scale)
  backward : auto

- op : p94_add_hardtanh_mish_group_norm
  args : (Tensor x, Tensor weight, Tensor bias, Tensor shift, Tensor gamma, Tensor beta, int n = 32)
  output : Tensor(out)
  infer_meta :
    axes : "b k, g*n k, g*n, g*n, g*n, g*n -> b g*n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = standardise(mish(clamp(y + shift, -1, 1))) * gamma + beta
  backward : auto

- op : p95_add_activations
  args : (Tensor x, Tensor weight, Tensor bias, Tensor shift)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, n -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = clamp(gelu(tanh(silu(y + shift))), -1, 1)
  backward : auto

- op : p97_batch_norm_add_divide_swish
  args : (Tensor x, Tensor weight, Tensor bias, Tensor gamma, Tensor beta, Tensor shift,
    float divisor = 1.0)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n, n, n, 1 -> b n"
  kernel :
    expr : |
      y = dot(x, weight, over=k) + bias
      out = silu((standardise(y, axes=dict(n=b)) * gamma + beta + shift) / divisor)
  backward : auto

- op : p98_mean_pool_gelu_scale_max
  args : (Tensor x, Tensor weight, Tensor bias, int w = 16)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n*w k, n*w -> b"
  kernel :
    expr : max(gelu(mean(dot(x, weight, over=k) + bias, over=w)) * 2, over=n)
  backward : auto

- op : p99_gelu_softmax
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b k, n k, n -> b n"
  kernel :
    expr : softmax(gelu(dot(x, weight, over=k) + bias))
  backward : auto

# The functions that the problems call

- op : leaky_relu
  public : false
  args : (Tensor x, float slope = 0.01)
  output : Tensor(out)
  kernel :
    expr : where(x > 0, x, slope * x)

- op : mish
  public : false
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x * tanh(softplus(x))

- op : softmax
  public : false
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : exp(x - logsumexp(x, over=n))

- op : standardise
  public : false
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : |
      centred = x - mean(x, over=n)
      out = centred * rsqrt(mean(centred ** 2, over=n) + 1e-5)
