# The bundled ops. They have Paddle's names and arguments, and torch's values and dtypes.

# Functions of one tensor

- op : cos
  doc : The cosine of each element.
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : cos(x)
    dtypes : [floating, complex]
  inplace : (x -> out)
  backward : cos_grad

- op : sin
  doc : The sine of each element.
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : sin(x)
    dtypes : [floating, complex]
  inplace : (x -> out)
  backward : auto

- op : exp
  doc : The exponential of each element.
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : exp(x)
    dtypes : [floating, complex]
  inplace : (x -> out)
  backward : exp_grad

- op : rsqrt
  doc : The reciprocal of the square root of each element.
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : rsqrt(x)
    dtypes : [floating, complex]
  inplace : (x -> out)
  backward : rsqrt_grad

- op : scale
  doc : Multiplies by `scale`, and adds `bias` after that or before it.
  args : (Tensor x, Scalar scale = 1.0, Scalar bias = 0.0, bool bias_after_scale = true)
  output : Tensor(out)
  infer_meta :
    spmd_rule : ScaleInferSpmd
  kernel :
    expr : x * scale + bias if bias_after_scale else (x + bias) * scale
    dtypes : [bool, integer, floating, complex, complex32, bcomplex32]
  inplace : (x -> out)
  backward : auto

# Activations

- op : silu
  doc : The sigmoid linear unit.
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(x)
    dtypes : [floating, complex]
  backward : auto

- op : gelu
  doc : The Gaussian error linear unit, or with `approximate` its tanh approximation.
  args : (Tensor x, bool approximate = false)
  output : Tensor(out)
  kernel :
    expr : |
      exact = erf(x * sqrt(0.5))
      fitted = tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))
      out = 0.5 * x * (1 + (fitted if approximate else exact))
  backward : auto

- op : relu
  doc : The rectified linear unit. NaN stays NaN.
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : relu(x)
    dtypes : [integer, uint16, uint32, uint64, floating]
  inplace : (x -> out)
  backward : relu_grad

# Arithmetic

- op : add
  doc : The sum of `x` and `y`. For bools, their logical or.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x + y
    dtypes : [bool, integer, floating, complex, complex32, bcomplex32]
  inplace : (x -> out)
  backward : auto

- op : subtract
  doc : The difference of `x` and `y`.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x - y
    dtypes : [integer, floating, complex, complex32, bcomplex32]
  inplace : (x -> out)
  backward : auto

- op : multiply
  doc : The product of `x` and `y`. For bools, their logical and.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x * y
    dtypes : &every_dtype
      [bool, integer, uint16, uint32, uint64, float8, floating, complex, complex32, bcomplex32]
  inplace : (x -> out)
  backward : auto

- op : divide
  doc : The true quotient of `x` and `y`. Integers and bools give floats.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x / y
    dtypes : [floating, complex]
  inplace : (x -> out)
  backward : divide_grad

- op : elementwise_pow
  doc : Raises `x` to the power `y`.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x ** y
    dtypes : [integer, floating, complex]
  backward : auto

# Bits

- op : bitwise_not
  doc : Flips every bit. For bools, the logical not.
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : ~x
    dtypes : [bool, integer]
  inplace : (x -> out)

- op : bitwise_and
  doc : The bits that `x` and `y` both have. For bools, the logical and.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x & y
    dtypes : [bool, integer, uint16, uint32, uint64]
  inplace : (x -> out)

# Comparison and selection

- op : equal
  doc : Whether `x` equals `y`, as bools. NaN equals nothing.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x == y
    dtypes : *every_dtype
  inplace : (x -> out)

- op : not_equal
  doc : Whether `x` differs from `y`, as bools. NaN differs from everything.
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x != y
    dtypes : *every_dtype
  inplace : (x -> out)

- op : where
  doc : Takes `x` where `condition` holds, and `y` elsewhere.
  args : (Tensor condition, Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : where(condition, x, y)
    dtypes : *every_dtype
  inplace : (x -> out)
  backward : auto
