- op : row_sum
  args : (Tensor x, DataType dtype = DataType::UNDEFINED)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ..."
  kernel :
    func : row_sum
    param : [x]
    dtypes :
      cpu : [float32]
      cuda : [float32, bfloat16 if (nccl >= 2.10 and cuda >= 11.0) or hip]

- op : row_total
  args : (Tensor x)
  output : Tensor(out)
  invoke : row_sum(x, x.dtype())
