- backward_op : matmul_grad
  forward : matmul (Tensor x, Tensor y, bool transpose_x, bool transpose_y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad, bool transpose_x = false, bool transpose_y = false)
  output : Tensor(x_grad), Tensor(y_grad)
  optional : x_grad, y_grad
  invoke : products:matmul_grad(x, y, out_grad, transpose_x, transpose_y, output_mask)

- backward_op : fused_gemm_epilogue_grad
  forward : fused_gemm_epilogue (Tensor x, Tensor y, Tensor bias, bool trans_x, bool trans_y,
    str activation) -> Tensor(out), Tensor(reserve_space)
  args : (Tensor x, Tensor y, Tensor reserve_space, Tensor out_grad, Tensor reserve_space_grad,
    bool trans_x, bool trans_y, str activation)
  output : Tensor(x_grad), Tensor(y_grad), Tensor(bias_grad)
  optional : reserve_space, reserve_space_grad, x_grad, y_grad, bias_grad
  invoke : products:gemm_epilogue_grad(x, y, reserve_space, out_grad, reserve_space_grad, trans_x,
    trans_y, activation, output_mask)

- backward_op : rms_norm_grad
  forward : rms_norm (Tensor x, Tensor scale, float epsilon) -> Tensor(out), Tensor(inv_var)
  args : (Tensor x, Tensor scale, Tensor inv_var, Tensor out_grad)
  output : Tensor(x_grad), Tensor(scale_grad)
  optional : x_grad, scale_grad
  kernel :
    expr :
      floating : |
        unit = x * inv_var
        x_grad = (out_grad * scale - unit * mean(out_grad * unit * scale, over=n)) * inv_var
        scale_grad = sum(out_grad * unit, over=...)
  backward : rms_norm_double_grad

# The statistics that a norm saves depend on `x`. Its second order accounts for that in `x_grad`.

- backward_op : rms_norm_double_grad
  public : false
  forward : rms_norm_grad (Tensor x, Tensor scale, Tensor inv_var, Tensor grad_out)
    -> Tensor(grad_x), Tensor(grad_scale)
  args : (Tensor x, Tensor scale, Tensor inv_var, Tensor grad_out, Tensor grad_x_grad,
    Tensor grad_scale_grad)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(inv_var_grad), Tensor(grad_out_grad)
  optional : grad_x_grad, grad_scale_grad, inv_var_grad
  invoke : second_order:rms_norm(x, scale, inv_var, grad_out, grad_x_grad, grad_scale_grad)

- backward_op : layer_norm_grad
  forward : layer_norm (Tensor x, Tensor scale, Tensor bias, float epsilon, int begin_norm_axis)
    -> Tensor(out), Tensor(mean), Tensor(variance)
  args : (Tensor x, Tensor scale, Tensor bias, Tensor mean, Tensor variance, Tensor out_grad,
    float epsilon = 1e-5, int begin_norm_axis = 1)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad)
  optional : scale, bias, x_grad, scale_grad, bias_grad
  no_need_buffer : bias
  infer_meta :
    func : LayerNormGradInferMeta
    dtypes :
      scale : [x, accumulate]
      bias : [x, accumulate]
      mean : accumulate
      variance : accumulate
      out_grad : x
  kernel :
    python : rows:layer_norm_grad
    replay : true
    param : [x, scale, bias, mean, variance, out_grad, epsilon, begin_norm_axis, output_mask]
    data_type : x
  backward : layer_norm_double_grad

- backward_op : layer_norm_double_grad
  public : false
  forward : layer_norm_grad (Tensor x, Tensor scale, Tensor bias, Tensor mean, Tensor variance,
    Tensor grad_out, float epsilon, int begin_norm_axis)
    -> Tensor(grad_x), Tensor(grad_scale), Tensor(grad_bias)
  args : (Tensor x, Tensor scale, Tensor grad_out, Tensor grad_x_grad, Tensor grad_scale_grad,
    Tensor grad_bias_grad, float epsilon, int begin_norm_axis)
  output : Tensor(x_grad), Tensor(scale_grad), Tensor(bias_grad), Tensor(mean_grad),
    Tensor(variance_grad), Tensor(grad_out_grad)
  optional : scale, grad_x_grad, grad_scale_grad, grad_bias_grad, mean_grad, variance_grad
  invoke : second_order:layer_norm(x, scale, grad_out, grad_x_grad, grad_scale_grad,
    grad_bias_grad, epsilon, begin_norm_axis)

- backward_op : softmax_grad
  forward : softmax (Tensor x, int axis) -> Tensor(out)
  args : (Tensor out, Tensor out_grad, int axis)
  output : Tensor(x_grad)
  infer_meta :
    spmd_rule : SoftmaxGradInferSpmd
    func : SoftmaxGradInferMeta
  kernel :
    python : rows:softmax_grad
    replay : true
  backward : softmax_double_grad

- backward_op : softmax_double_grad
  forward : softmax_grad (Tensor out, Tensor grad_out, int axis) -> Tensor(grad_x)
  args : (Tensor out, Tensor grad_out, Tensor grad_x_grad, int axis)
  output : Tensor(out_grad), Tensor(grad_out_grad)
  invoke : second_order:softmax

- backward_op : swiglu_grad
  forward : swiglu (Tensor x, Tensor y) -> Tensor(out)
  args : (Tensor x, Tensor y, Tensor out_grad)
  output : Tensor(x_grad), Tensor(y_grad)
  optional : y, y_grad
  kernel :
    python : rows:swiglu_grad
    replay : true
    param : [x, y, out_grad, output_mask]
  backward : swiglu_double_grad

- backward_op : swiglu_double_grad
  public : false
  forward : swiglu_grad (Tensor x, Tensor y, Tensor grad_out) -> Tensor(grad_x), Tensor(grad_y)
  args : (Tensor x, Tensor y, Tensor grad_out, Tensor grad_x_grad, Tensor grad_y_grad)
  output : Tensor(x_grad), Tensor(y_grad), Tensor(grad_out_grad)
  optional : y, grad_y_grad
  invoke : second_order:swiglu(x, y, grad_out, grad_x_grad, grad_y_grad)

- backward_op : fused_rotary_position_embedding_grad
  forward : fused_rotary_position_embedding (Tensor q, Tensor k, Tensor v, Tensor sin, Tensor cos,
    Tensor position_ids, bool use_neox_rotary_style, bool time_major, float rotary_emb_base)
    -> Tensor(out_q), Tensor(out_k), Tensor(out_v)
  args : (Tensor sin, Tensor cos, Tensor position_ids, Tensor out_q_grad, Tensor out_k_grad,
    Tensor out_v_grad, bool use_neox_rotary_style, bool time_major, float rotary_emb_base)
  output : Tensor(q_grad), Tensor(k_grad), Tensor(v_grad)
  optional : sin, cos, position_ids, out_k_grad, out_v_grad, q_grad, k_grad, v_grad
  infer_meta :
    spmd_rule : FusedRopeGradInferSpmd
    func : FusedRopeGradInferMeta
    dtypes :
      out_k_grad : out_q_grad
      out_v_grad : out_q_grad
      sin : floating
      cos : floating
      position_ids : [int32, int64]
  kernel :
    python : rotary:rotate_back
    replay : true
    param : [out_q_grad, out_k_grad, out_v_grad, sin, cos, position_ids, use_neox_rotary_style,
      time_major, rotary_emb_base, output_mask]
    data_type : out_q_grad
  backward : fused_rotary_position_embedding_double_grad

- backward_op : fused_rotary_position_embedding_double_grad
  public : false
  forward : fused_rotary_position_embedding_grad (Tensor sin, Tensor cos, Tensor position_ids,
    Tensor grad_out_q, Tensor grad_out_k, Tensor grad_out_v, bool use_neox_rotary_style,
    bool time_major, float rotary_emb_base) -> Tensor(grad_q), Tensor(grad_k), Tensor(grad_v)
  args : (Tensor grad_q_grad, Tensor grad_k_grad, Tensor grad_v_grad, Tensor sin, Tensor cos,
    Tensor position_ids, bool use_neox_rotary_style, bool time_major, float rotary_emb_base)
  output : Tensor(grad_out_q_grad), Tensor(grad_out_k_grad), Tensor(grad_out_v_grad)
  optional : grad_out_q_grad
  invoke : second_order:rotary(grad_q_grad, grad_k_grad, grad_v_grad, sin, cos, position_ids,
    use_neox_rotary_style, time_major, rotary_emb_base)
