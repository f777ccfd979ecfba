# yaml-language-server: $schema=../.schemas/ops.schema.json

# A formula gives the kernels, the shapes, the gradients and the sharding rule.
- op : swish_gate
  doc : Gates `y` by the swish of `x`.
  args : (Tensor x, Tensor y, float beta = 1.0)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(beta * x) * y
  inplace : (x -> out)
  backward : auto

# A hand-written op has a function under kernels/ for each device.
- op : center
  doc : Subtracts from each row its mean.
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
    split : ...  # the kernel takes each row alone, so vmap and a mesh may share the rows out
    replicate : n  # on a mesh, a rank needs whole rows
  kernel :
    func : center
  reference : references:center
  backward : center_grad
