# The layers of a transformer, for training.

# Activations

- op : relu_squared
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : relu(x) ** 2
  backward : auto

- op : swiglu
  doc : The activation is rounded before the product, as in transformers.
  args : (Tensor gate, Tensor up, float gate_scale = 1.0, float out_scale = 1.0)
  output : Tensor(out)
  kernel :
    expr : cast(silu(gate * gate_scale), gate.dtype) * up * out_scale
  backward : auto

- op : packed_swiglu
  doc : "`swiglu` of the two halves of the last dim."
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... half*d -> ... d"
  kernel :
    expr : |
      gate, up = unstack(x, over=half)
      out = cast(silu(gate), x.dtype) * up
  backward : auto

- op : gelu_tanh
  doc : The tanh approximation of GELU. Half of `1 + tanh(u)` is the sigmoid of `2u`.
  public : false
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3))

- op : geglu
  args : (Tensor gate, Tensor up)
  output : Tensor(out)
  kernel :
    expr : cast(gelu_tanh(gate), gate.dtype) * up
  backward : auto

- op : gated_linear
  doc : A linear layer on `swiglu` or `geglu`, whose result is not saved for the backward.
  args : (Tensor gate, Tensor up, Tensor weight, Tensor bias, str activation = "silu")
  output : Tensor(out)
  optional : bias
  choices : {activation : [silu, gelu_tanh]}
  infer_meta :
    axes : "... h, ... h, d h, d -> ... d"
  kernel :
    expr : |
      opened = silu(gate) if activation == "silu" else gelu_tanh(gate)
      out = dot(cast(opened, gate.dtype) * up, weight, over=h) + bias
  backward : auto

- op : gated_mlp
  doc : The weights lie as in `nn.Linear`. The hidden layer is never stored whole, or saved.
  args : (Tensor x, Tensor gate, Tensor up, Tensor down, str activation = "silu")
  output : Tensor(out)
  choices : {activation : [silu, gelu_tanh]}
  infer_meta :
    axes : "... d, h d, h d, d h -> ... d"
  kernel :
    expr : |
      z = dot(x, gate, over=d)
      opened = silu(z) if activation == "silu" else gelu_tanh(z)
      out = dot(opened * dot(x, up, over=d), down, over=h)
  backward : auto

- op : dyt
  doc : Dynamic tanh, which stands in for a norm. `alpha` has one element.
  args : (Tensor x, Tensor alpha, Tensor gamma, Tensor beta)
  output : Tensor(out)
  optional : beta
  kernel :
    expr : gamma * tanh(alpha * x) + beta
  backward : auto

- op : softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : exp(x - logsumexp(x, over=n))
  backward : auto

# Norms

- op : rms_norm
  doc : Llama rounds before the weight. Gemma does not, and has an `offset` of 1.
  args : (Tensor x, Tensor weight, float eps = 1e-6, float offset = 0.0, bool round_first = true)
  output : Tensor(out)
  optional : weight
  infer_meta :
    axes : "... n, n -> ... n"
    dtypes : {weight : [x, accumulate]}
  kernel :
    expr : |
      unit = x * rsqrt(mean(x * x, over=n) + eps)
      factor = 1 if weight is None else offset + weight
      out = (cast(unit, x.dtype) if round_first else unit) * factor
  backward : auto

- op : add_rms_norm
  args : (Tensor x, Tensor residual, Tensor weight, float eps = 1e-6, float offset = 0.0,
    bool round_first = true)
  output : Tensor(out), Tensor(total)
  infer_meta :
    axes : "... n, ... n, n -> ... n, ... n"
    dtypes : {weight : [x, accumulate]}
  kernel :
    expr : |
      total = cast(x + residual, x.dtype)
      out = rms_norm(total, weight, eps, offset, round_first)
  backward : auto

- op : dropout_add_rms_norm
  doc : "`add_rms_norm`, after each element of `x` is dropped with the chance `p`. It saves no mask."
  args : (Tensor x, Tensor residual, Tensor weight, float p = 0.1, float eps = 1e-6,
    float offset = 0.0, bool round_first = true)
  output : Tensor(out), Tensor(total)
  infer_meta :
    axes : "... n, ... n, n -> ... n, ... n"
    dtypes : {weight : [x, accumulate]}
  kernel :
    expr : |
      require(0 <= p <= 1, "`p` must lie between 0 and 1")
      kept = where(uniform(over=(..., n)) >= p, x * (1 / (1 - p)), 0)
      total = cast(residual + kept, x.dtype)
      out = rms_norm(total, weight, eps, offset, round_first)
  backward : auto

- op : modulated_rms_norm
  doc : One row of `scale` and of `shift` serves all the tokens of a sample.
  args : (Tensor x, Tensor scale, Tensor weight, Tensor shift, float eps = 1e-6, float offset = 0.0,
    bool round_first = true)
  output : Tensor(out)
  optional : weight, shift
  infer_meta :
    axes : "b token n, b n, n, b n -> b token n"
    dtypes : {weight : [x, accumulate]}
  kernel :
    expr : rms_norm(x, weight, eps, offset, round_first) * (1 + scale) + shift
  backward : auto

- op : layer_norm
  args : (Tensor x, Tensor weight, Tensor bias, float eps = 1e-5)
  output : Tensor(out)
  infer_meta :
    axes : "... n, n, n -> ... n"
    dtypes : {weight : [x, accumulate], bias : [x, accumulate]}
  kernel :
    expr : |
      centred = x - mean(x, over=n)
      out = centred * rsqrt(mean(centred * centred, over=n) + eps) * weight + bias
  backward : auto

- op : poly_norm
  args : (Tensor x, Tensor weight, Tensor bias, float eps = 1e-6)
  output : Tensor(out)
  infer_meta :
    axes : "... n, power, () -> ... n"
  kernel :
    expr : |
      cubic, square, linear = unstack(weight, over=power)
      cubic *= rsqrt(mean((x ** 3) ** 2, over=n) + eps)
      square *= rsqrt(mean((x ** 2) ** 2, over=n) + eps)
      linear *= rsqrt(mean(x ** 2, over=n) + eps)
      out = ((cubic * x + square) * x + linear) * x + bias
  backward : auto

- op : group_norm
  doc : The positions of a channel are one dim, so flatten those of an image.
  args : (Tensor x, Tensor weight, Tensor bias, int groups, float eps = 1e-5)
  output : Tensor(out)
  infer_meta :
    axes : "... groups*c position, groups*c, groups*c -> ... groups*c position"
  kernel :
    expr : |
      centred = x - mean(x, over=(c, position))
      out = centred * (rsqrt(mean(centred * centred, over=(c, position)) + eps) * weight) + bias
  backward : auto

# Positions and tokens

- op : turn
  public : false
  args : (Tensor a, Tensor b, Tensor cos, Tensor sin)
  output : Tensor(first), Tensor(second)
  kernel :
    expr : a * cos - b * sin, b * cos + a * sin

- op : rope
  doc : Turns the two halves of the first `2 * d` entries of each head, and passes the others on.
  args : (Tensor q, Tensor k, Tensor cos, Tensor sin)
  output : Tensor(q_out), Tensor(k_out)
  infer_meta :
    axes : "... h half*d+tail, ... g half*d+tail, ... d, ... d
      -> ... h half*d+tail, ... g half*d+tail"
    dtypes : &tables {cos : [q, accumulate], sin : [q, accumulate]}
  kernel :
    expr : |
      a, b = unstack(q, over=half)
      a, b = turn(a, b, cos, sin)
      q_out = stack(a, b, over=half)
      a, b = unstack(k, over=half)
      a, b = turn(a, b, cos, sin)
      k_out = stack(a, b, over=half)
  inplace : (q -> q_out), (k -> k_out)
  backward : auto

- op : interleaved_rope
  doc : The same for neighbouring pairs, as in Llama 4 and GPT-J.
  args : (Tensor q, Tensor k, Tensor cos, Tensor sin)
  output : Tensor(q_out), Tensor(k_out)
  infer_meta :
    axes : "... h d*half+tail, ... g d*half+tail, ... d, ... d
      -> ... h d*half+tail, ... g d*half+tail"
    dtypes : *tables
  kernel :
    expr : rope(q, k, cos, sin)
  backward : auto

- op : multimodal_rope
  doc : As in Qwen2-VL, runs of columns take their angles from the tables of time, height and width.
  args : (Tensor q, Tensor k, Tensor cos, Tensor sin, int time_columns, int height_columns)
  output : Tensor(q_out), Tensor(k_out)
  infer_meta :
    axes : "... h half*d, ... g half*d, ... table d, ... table d -> ... h half*d, ... g half*d"
    dtypes : *tables
  kernel :
    expr : |
      run = (index(d) >= time_columns) * 1 + (index(d) >= time_columns + height_columns)
      time, height, width = unstack(cos, over=table)
      c = where(run == 0, time, where(run == 1, height, width))
      time, height, width = unstack(sin, over=table)
      s = where(run == 0, time, where(run == 1, height, width))
      q_out, k_out = rope(q, k, c, s)
  backward : auto

- op : embedding
  args : (Tensor table, Tensor ids)
  output : Tensor(out)
  infer_meta :
    axes : "v d, ... -> ... d"
    dtypes : {ids : [int64, int32]}
  kernel :
    expr : take(table, ids, over=v)
  backward : auto
