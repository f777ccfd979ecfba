- op : rms_norm
  args : (Tensor x, Tensor weight, float eps = 1e-6)
  output : Tensor(out)
  infer_meta :
    axes : "... n, n -> ... n"
    dtypes : {weight : [x, accumulate]}
  kernel :
    expr : |
      scale = rsqrt(mean(x * x, over=n) + eps)
      out = x * scale * weight
  backward : auto
