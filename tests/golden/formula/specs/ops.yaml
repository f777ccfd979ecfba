- op : shrink
  doc : Moves each element towards zero.
  args : (Tensor x, float lambda = 0.5, bool hard = false)
  output : Tensor(out), Tensor(kept)
  kernel :
    expr : |
      kept = abs(x) > lambda
      out = where(kept, x if hard else x - sign(x) * lambda, 0)
    dtypes :
      cpu : [float32, float64]
      cuda : [float16]
  inplace : (x -> out)
