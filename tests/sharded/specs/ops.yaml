- op : project
  args : (Tensor x, Tensor weight, bool transposed = false)
  output : Tensor(out)
  infer_meta :
    axes : "... k, (n k if transposed else k n) -> ... n"
    sum_over : k
  kernel :
    python : kernels:project
  backward : project_grad

- op : running_sum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
    replicate : n
  invoke : aten::cumsum(x, -1)
  inplace : (x -> out)

- op : wrongly_running_sum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    spmd_rule : ElementwiseUnaryInferSpmd
  invoke : aten::cumsum(x, -1)

- op : numbered_rows
  args : (Tensor x, int first = 0)
  output : Tensor(out)
  infer_meta :
    spmd_rule : kernels:numbered_rows_rule
  invoke : kernels:numbered_rows

- op : flipped
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    func : UnchangedInferMeta
  kernel :
    python : kernels:flipped
  backward : flipped_grad

- op : project_transposed
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  invoke : project(x, weight, true)

- op : affine
  args : (Tensor bias, Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "n, m k, k n -> m n"
    sum_over : k
    addends : bias
  invoke : aten::addmm
