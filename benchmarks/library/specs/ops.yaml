# The formulas that benchmarks/formulas.py times.

- op : swish_gate
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(1.5 * x) * y
    dtypes : [float32, bfloat16]
  backward : auto

- op : bias_gelu
  args : (Tensor x, Tensor bias)
  output : Tensor(out)
  kernel :
    expr : 0.5 * (x + bias) * (1 + erf((x + bias) * sqrt(0.5)))
    dtypes : [float32, bfloat16]
  backward : auto

- op : geglu
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) * y
    dtypes : [float32, bfloat16]
  backward : auto

- op : soft_cap
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : 30 * tanh(x / 30)
    dtypes : [float32, bfloat16]
  backward : auto

- op : squared_relu_gate
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : relu(x) ** 2 * y
    dtypes : [float32, bfloat16]
  backward : auto

- op : blend
  args : (Tensor x, Tensor y, Tensor weight)
  output : Tensor(out)
  kernel :
    expr : x + weight * (y - x)
    dtypes : [float32, bfloat16]
  backward : auto

- op : huber
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : where(abs(x - y) < 1, 0.5 * (x - y) ** 2, abs(x - y) - 0.5)
    dtypes : [float32, bfloat16]
  backward : auto

- op : decay
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : 0.5 * x + 1
    dtypes : [float32, bfloat16]
  inplace : (x -> out)
