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

- op : rotate_pairs
  args : (Tensor x, Tensor position, Tensor cos, Tensor sin)
  output : Tensor(out)
  infer_meta :
    axes : "... h d*pair, ..., p d, p d -> ... h d*pair"
    dtypes : {position : [int32, int64]}
  kernel :
    expr : |
      c, s = take(cos, position, over=p), take(sin, position, over=p)
      even, odd = unstack(x, over=pair)
      out = stack(even * c - odd * s, odd * c + even * s, over=pair)
    dtypes : [float32, bfloat16]
  backward : auto
