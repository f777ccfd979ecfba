- op : write_rows
  args : (Tensor cache, Tensor rows, Tensor slots)
  mutates : cache
  infer_meta :
    axes : "s n, t n, t ->"
    dtypes : {slots : int64}
  kernel :
    python : caches:write_rows

- op : with_rows
  args : (Tensor cache, Tensor rows, Tensor slots)
  output : Tensor(out)
  inplace : (cache -> out)
  infer_meta :
    axes : "s n, t n, t -> s n"
    dtypes : {slots : int64}
  kernel :
    func : with_rows
    strided : cache, out
    dtypes : [float32]

- op : adamw
  args : (Tensor[] param, Tensor[] grad, Tensor[] m, Tensor[] v, int step, float lr = 1e-3,
    float beta1 = 0.9, float beta2 = 0.999, float eps = 1e-8, float decay = 0.01)
  mutates : param, m, v
  kernel :
    expr : |
      m = beta1 * m + (1 - beta1) * grad
      v = beta2 * v + (1 - beta2) * grad * grad
      spread = sqrt(v) * (1 - beta2 ** step) ** -0.5 + eps
      param = param * (1 - lr * decay) - lr / (1 - beta1 ** step) * m / spread
    dtypes : [float32, bfloat16]
