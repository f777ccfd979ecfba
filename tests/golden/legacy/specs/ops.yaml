- op : shift
  args : (Tensor x, Scalar by = 1, DataType dtype = DataType::FLOAT32)
  output : Tensor(out)
  invoke : aten::add(x, by)
  backward : shift_grad
