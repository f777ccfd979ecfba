- op : global_norm
  args : (Tensor[] grad)
  output : Tensor(norm)
  kernel :
    expr : sqrt(sum(grad * grad, over=list))

- op : clip
  args : (Tensor[] grad, float limit)
  output : Tensor(norm)
  mutates : grad
  kernel :
    expr : |
      norm = sqrt(sum(grad * grad, over=list))
      grad = grad * minimum(limit / (norm + 1e-6), 1)
