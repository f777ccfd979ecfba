- op : shift (shift_v2)
  backward : shift_grad (shift_v2_grad)
  inputs : {x : X}
  outputs : {out : Out}
  attrs : {by : offset}
  scalar :
    by : {data_type : float, tensor_name : Offset}
  extra :
    attrs : [bool use_cudnn = false]

- op : shift (decrement)
  constants : {by : -1}
