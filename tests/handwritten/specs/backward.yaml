- backward_op : running_sum_grad
  forward : running_sum (Tensor x, bool reverse) -> Tensor(out)
  args : (Tensor out_grad, bool reverse)
  output : Tensor(x_grad)
  invoke : gradients:running_sum_grad

- backward_op : project_grad
  forward : project (Tensor a, Tensor b, bool flag) -> Tensor(out)
  args : (Tensor a, Tensor b, Tensor out_grad, bool flag)
  output : Tensor(a_grad), Tensor(b_grad)
  kernel :
    python : samples:project_grad

- backward_op : double_each_grad
  forward : double_each (Tensor[] xs) -> Tensor[](outs)
  args : (Tensor[] outs_grad)
  output : Tensor[](xs_grad)
  invoke : double_each(outs_grad)

- backward_op : repeat_grad
  forward : repeat (Tensor x, int times) -> Tensor(out)
  args : (Tensor x, Tensor out_grad, int times)
  output : Tensor(x_grad)
  no_need_buffer : x
  kernel :
    python : samples:repeat_grad
    param : [out_grad, times]

- backward_op : first_row_grad
  forward : first_row (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  no_need_buffer : x
  invoke : samples:first_row_grad

- backward_op : cube_grad
  forward : cube (Tensor x) -> Tensor(out)
  args : (Tensor x, Tensor out_grad)
  output : Tensor(x_grad)
  kernel :
    python : samples:cube_grad

- backward_op : straight_through_grad
  forward : straight_through (Tensor x) -> Tensor(out)
  args : (Tensor out_grad)
  output : Tensor(x_grad)
  invoke : aten::mul(out_grad, 0.5)
