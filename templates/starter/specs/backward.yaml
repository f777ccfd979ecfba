# yaml-language-server: $schema=../.schemas/backward.schema.json

- backward_op : center_grad
  forward : center (Tensor x) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  invoke : center(out_grad)
