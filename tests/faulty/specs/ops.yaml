# Each op but the last five has one fault, which `opwright test` must find.

- op : wrong_gradient
  args : (Tensor x, float beta = 1.0)
  output : Tensor(out)
  infer_meta : {axes : "... -> ..."}
  kernel : {python : 'kernels:wrong_gradient', dtypes : [float64]}
  reference : kernels:wrong_gradient
  backward : wrong_gradient_grad

- op : wrong_gradient_alone
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {axes : "... -> ..."}
  kernel : {python : 'kernels:wrong_gradient_alone', dtypes : [float32]}
  backward : wrong_gradient_alone_grad

- op : wrong_values
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {axes : "... -> ..."}
  kernel : {python : 'kernels:wrong_values', dtypes : [float64]}
  reference : kernels:doubled

- op : wrong_shape
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {axes : "... n -> ... 2*n", replicate : n}
  kernel : {python : 'kernels:wrong_shape', dtypes : [float64]}
  reference : kernels:doubled

- op : ignores_strides
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  kernel : {func : ignores_strides, strided : x, dtypes : [float64]}

- op : writes_its_input
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  kernel : {python : 'kernels:writes_its_input', dtypes : [float64]}
  reference : kernels:doubled

- op : partial_through_relu
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta : {axes : "m k, k n -> m n", sum_over : k}
  kernel : {python : 'kernels:partial_through_relu', dtypes : [float64]}

- op : partial_through_square
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta, spmd_rule : ScaleInferSpmd}
  kernel : {python : 'kernels:partial_through_square', dtypes : [float64]}

- op : mixes_a_kept_axis
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {axes : "m n -> m n"}
  kernel : {python : 'kernels:mixes_a_kept_axis', dtypes : [float64]}

- op : fails_when_empty
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  kernel : {python : 'kernels:fails_when_empty', dtypes : [float64]}

- op : crashes
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  kernel : {python : 'kernels:crashes', dtypes : [float64]}

- op : ignores_dim
  args : (Tensor x, int dim = -1)
  output : Tensor(out)
  infer_meta : {func : UnchangedInferMeta}
  kernel : {python : 'kernels:ignores_dim', dtypes : [float64]}
  reference : kernels:running_sum

- op : needs_a_mode
  args : (Tensor x, str mode)
  output : Tensor(out)
  infer_meta : {axes : "... -> ..."}
  kernel : {python : 'kernels:needs_a_mode', dtypes : [float64]}

- op : needs_positives
  args : (Tensor x)
  output : Tensor(out)
  infer_meta : {axes : "... -> ..."}
  kernel : {python : 'kernels:needs_positives', dtypes : [float64]}
  reference : kernels:needs_positives

- op : has_a_domain
  args : (Tensor x, str mode)
  output : Tensor(out)
  infer_meta : {axes : "... -> ..."}
  kernel : {python : 'kernels:has_a_domain', dtypes : [float64]}
  reference : kernels:has_a_domain
  test :
    domain : {x : [10, 20], mode : [sqrt, log]}

- op : variance
  args : (Tensor x, int block = 16)
  output : Tensor(out)
  infer_meta : {axes : "... n -> ..."}
  kernel : {python : 'kernels:variance', dtypes : [float64]}
  reference : kernels:detached_variance
  backward : variance_grad

- op : solve
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta : {axes : "n n, n -> n"}
  kernel : {python : 'kernels:solve', dtypes : [float64]}
  reference : kernels:solve
  test : {skip : empty}
