- op : swish_gate
  args : (Tensor x, Tensor y, float beta = 1.0)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(beta * x) * y
  inplace : (x -> out)
  backward : auto

- op : several
  args : (Tensor x, Tensor y)
  output : Tensor(root), Tensor(product), Tensor(larger)
  kernel :
    expr : |
      t = x * y
      root = sqrt(x)
      product = t + t
      larger = x > y
    dtypes : [int32, float32, float64]
  inplace : (x -> root), (y -> product)
  backward : auto

- op : biased
  args : (Tensor x, Tensor bias, Tensor keep)
  output : Tensor(out)
  optional : bias, keep
  kernel :
    expr : where(keep is None or keep, x + bias, 0) * (2 if bias is None else 1)
    dtypes : [float32, float64]
  backward : auto

- op : by_class
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr :
      bool : x ^ y
      integer : x // y
      default : x / y
    dtypes :
      cpu : [bool, int32, float32]
      cuda : [bool, int32, float32, float16]

- op : mixed
  args : (Tensor x, Tensor y, int n = 2, float decay = 0.999999)
  output : Tensor(gap), Tensor(bits), Tensor(count), Tensor(rest)
  kernel :
    expr :
      integer : |
        gap = (x - y) / 4
        bits = (x & 6) << 1
        count = where(x > 0.5, x, y)
        rest = x * 2 ** n
      floating : |
        gap = ((x > y) * 2 - 1) * x
        bits = where(x > 0.1, 1.0, 0.0)
        count = (x > 0) * 3 + n
        rest = x * (1 - decay) * 2 ** -n
    dtypes : [uint8, int64, float16, float32]

- op : phase
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : x * exp(1j * y)
    dtypes : [complex128]
  backward : auto

- op : lambda
  doc : "Keywords \"\"\" and \\ stay text. */ \\"
  args : (Tensor class, Tensor errno, float lambda = 2.0, int default = 1, bool T = true,
    str note = "a,\"b\\", float high = INFINITY)
  output : Tensor(new)
  kernel :
    expr : |
      template = lambda * class
      new = min(template + default, high) * (errno if T else 1)
    dtypes : [float64]
  inplace : (class -> new)
  backward : auto

- op : float
  args : (Tensor x, float by = 2)
  output : Tensor
  kernel :
    expr : x * by
    dtypes : [float64]

- op : axpy
  args : (Tensor x, Tensor y, Tensor z, float a = 3.0)
  output : Tensor(out)
  kernel :
    expr : a * x * x + y + z
    dtypes : [float64]
  backward : axpy_grad
