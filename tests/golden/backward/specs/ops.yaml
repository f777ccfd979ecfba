- op : shifted_square
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x * x + y
    dtypes : {cpu : [float32]}
  backward : shifted_square_grad
