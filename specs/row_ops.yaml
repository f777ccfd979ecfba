# The formulas behind the layers in model_ops.yaml whose dims depend on their arguments.
# python/rows.py and python/rotary.py choose among them, once a layer's own rule has sharded its
# arguments. So they need no stages for sharded rows.

- op : normalise_rows
  public : false
  args : (Tensor x, Tensor scale, Tensor bias, float epsilon = 1e-5)
  output : Tensor(out), Tensor(centre), Tensor(variance)
  optional : scale, bias
  intermediate : centre, variance
  infer_meta :
    axes : "... n, n, n -> ... n, ..., ..."
    spmd_rule : ReplicatedInferSpmd
    dtypes :
      scale : [x, accumulate]
      bias : [x, accumulate]
      centre : accumulate
      variance : accumulate
  kernel :
    expr : |
      centre = mean(x, over=n)
      variance = mean((x - centre) * (x - centre), over=n)
      unit = (x - centre) * rsqrt(variance + epsilon)
      scaled = unit if scale is None else unit * scale
      out = scaled if bias is None else scaled + bias
  backward : normalise_rows_grad

- op : softmax_rows
  public : false
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
    spmd_rule : ReplicatedInferSpmd
  kernel :
    expr : |
      power = exp(x - max(x, over=n))
      out = power / sum(power, over=n)
  inplace : (x -> out)
  backward : softmax_rows_grad

- op : softmax_columns
  public : false
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n column -> ... n column"
    spmd_rule : ReplicatedInferSpmd
  kernel :
    expr : softmax_rows(x, axes=dict(n=n))
  inplace : (x -> out)
  backward : softmax_columns_grad

- op : gate
  public : false
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  kernel :
    expr : silu(x) * y
  backward : auto

- op : gate_halves
  public : false
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... half*d -> ... d"
    spmd_rule : ReplicatedInferSpmd
  kernel :
    expr : |
      first, second = unstack(x, over=half)
      out = gate(first, second)
  backward : auto

- op : rotate_halves
  doc : With `transposed` it is its own backward, even if a table differs between the halves.
  public : false
  args : (Tensor x, Tensor sin, Tensor cos, Tensor position_ids, bool transposed = false)
  output : Tensor(out)
  optional : position_ids
  infer_meta :
    axes : "... seq h pair*d, positions pair*d, positions pair*d, ... seq -> ... seq h pair*d"
    spmd_rule : ReplicatedInferSpmd
    dtypes : &tables
      sin : [x, accumulate]
      cos : [x, accumulate]
      position_ids : [int32, int64]
  kernel :
    expr : |
      position = index(seq) if position_ids is None else position_ids
      sin_a, sin_b = unstack(take(sin, position, over=positions), over=pair)
      cos_a, cos_b = unstack(take(cos, position, over=positions), over=pair)
      a, b = unstack(x, over=pair)
      from_b, from_a = (sin_b if transposed else -sin_a), (-sin_a if transposed else sin_b)
      out = stack(a * cos_a + b * from_b, b * cos_b + a * from_a, over=pair)

- op : rotate_pairs
  public : false
  args : (Tensor x, Tensor sin, Tensor cos, Tensor position_ids, bool transposed = false)
  output : Tensor(out)
  optional : position_ids
  infer_meta :
    axes : "... seq h d*pair, positions d*pair, positions d*pair, ... seq -> ... seq h d*pair"
    spmd_rule : ReplicatedInferSpmd
    dtypes : *tables
  kernel :
    expr : rotate_halves(x, sin, cos, position_ids, transposed)
