- op : describe
  args : (Tensor x, Tensor[] many, Tensor maybe, Scalar number = 2, IntArray sizes = {3, 4},
    DataType dtype = DataType::INT16, str text = "abc", float[] reals = {0.5, 1.5},
    bool[] flags = {true}, str[] words = {"a", "bb"})
  output : Tensor(facts), Tensor[](copies){many.size()}, Tensor(echo)
  optional : maybe, echo
  infer_meta :
    axes : "r, n, m -> 12, n, m"
    dtypes :
      facts : float64
      echo : maybe
  kernel :
    func : describe
    param : [many, maybe, number, sizes, dtype, text, reals, flags, words, x.shape(), 7, 'a"b']
    data_type : many
    dtypes : [int32, float64]

- op : count_up
  args : (int size, DataType dtype = DataType::UNDEFINED, Place place = CPUPlace())
  output : Tensor(out)
  infer_meta :
    axes : "-> size"
  kernel :
    func : count_up
    dtypes : [float32, int64 if torch >= 2.11, float64 if torch < 2]

- op : running_sum
  args : (Tensor x, bool reverse = false)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
    replicate : n
  kernel :
    func : running_sum
    python :
      xpu : samples:running_sum
      privateuse1 : samples:running_sum
    dtypes :
      cpu : [float32, float64, int32, int64, float16]
      cuda : [float32, float64, int32, int64, float16,
        bfloat16 if (NCCL >= 2.10 and CUDA >= 11.0) or HIP]
      xpu : [float32, int32, float16]
      privateuse1 : [float32]
  inplace : (x -> out)
  backward : running_sum_grad

- op : project
  args : (Tensor x, Tensor weight, bool transposed = false)
  output : Tensor(out)
  infer_meta :
    axes : "... k, (n k if transposed else k n) -> ... n"
    sum_over : k
  kernel :
    python : samples:project
  autocast : lower
  backward : project_grad

- op : double_each
  args : (Tensor[] xs)
  output : Tensor[](outs){xs.size()}
  infer_meta :
    func : UnchangedMultiInferMeta
  kernel :
    python : samples:double_each
  inplace : (xs -> outs)
  autocast : widest
  backward : double_each_grad

- op : repeat
  args : (Tensor x, int times = 2)
  output : Tensor(out)
  infer_meta :
    func : samples:repeat_shape
  kernel :
    python : samples:repeat
  backward : repeat_grad

- op : misbehave
  args : (Tensor x, str how)
  output : Tensor(out)
  infer_meta :
    func : UnchangedInferMeta
  kernel :
    python : samples:misbehave
    data_type : DataType::INT8
    dtypes : [int8]

- op : step_
  args : (Tensor param, Tensor moment, Tensor grad)
  output : Tensor(param_out), Tensor(moment_out)
  optional : moment, moment_out
  infer_meta :
    func : GeneralBinaryGradInferMeta
  kernel :
    python : samples:step
  inplace : (param -> param_out), (moment -> moment_out)

- op : first_row
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    python : samples:first_row
  view : (x -> out)
  backward : first_row_grad

- op : cube
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x ** 3
    dtypes : [float64]
  backward : cube_grad

- op : hidden
  public : false
  args : (Tensor x, Tensor y, float by = 3.0)
  output : Tensor(spread), Tensor(out)
  intermediate : spread
  invoke : aten::var_mean(x)

- op : average
  args : (Tensor x)
  output : Tensor(out)
  invoke : hidden(x, x, by = 1.0)

- op : fitted_gelu
  args : (Tensor x)
  output : Tensor(out)
  invoke : aten::gelu(x, "tanh")
  inplace : (x -> out)

- op : straight_through
  args : (Tensor x)
  output : Tensor(out)
  invoke : aten::round
  backward : straight_through_grad

- op : transposed_copy
  args : (Tensor x)
  output : Tensor(out)
  invoke : aten::t
