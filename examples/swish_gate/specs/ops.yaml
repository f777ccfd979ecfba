- op : swish_gate
  args : (Tensor x, Tensor y, float beta = 1.0)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(beta * x) * y
  inplace : (x -> out)
  backward : auto
