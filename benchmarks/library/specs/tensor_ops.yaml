# The formulas that benchmarks/tensor_formulas.py times.

- op : rms_norm
  args : (Tensor x, Tensor weight, float eps = 1e-6)
  output : Tensor(out)
  infer_meta :
    axes : "... n, n -> ... n"
  kernel :
    expr : x * rsqrt(mean(x * x, over=n) + eps) * weight
    dtypes : [float32, bfloat16]
  backward : auto

- op : layer_norm
  args : (Tensor x, Tensor weight, Tensor bias, float eps = 1e-5)
  output : Tensor(out)
  infer_meta :
    axes : "... n, n, n -> ... n"
  kernel :
    expr : |
      centred = x - mean(x, over=n)
      out = centred * rsqrt(mean(centred * centred, over=n) + eps) * weight + bias
    dtypes : [float32, bfloat16]
  backward : auto

- op : softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : exp(x - logsumexp(x, over=n))
    dtypes : [float32, bfloat16]
  backward : auto

- op : swiglu
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... half*d -> ... d"
  kernel :
    expr : |
      gate, up = unstack(x, over=half)
      out = silu(gate) * up
    dtypes : [float32, bfloat16]
  backward : auto

- op : rotate_halves
  args : (Tensor x, Tensor cos, Tensor sin)
  output : Tensor(out)
  infer_meta :
    axes : "... h half*d, ... d, ... d -> ... h half*d"
  kernel :
    expr : |
      a, b = unstack(x, over=half)
      out = stack(a * cos - b * sin, b * cos + a * sin, over=half)
    dtypes : [float32, bfloat16]
  backward : auto

- op : cross_entropy
  args : (Tensor logits, Tensor label, int ignore_index = -100)
  output : Tensor(loss)
  infer_meta :
    axes : "... v, ... -> ..."
    dtypes : {label : [int32, int64], loss : accumulate}
  kernel :
    expr : where(label == ignore_index, 0, logsumexp(logits, over=v) - take(logits, label, over=v))
    dtypes : [bfloat16, float32]
  backward : auto
