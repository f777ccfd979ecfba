# The names that old programs have for the bundled ops. An op that is not here has its own.

- op : cos
  backward : cos_double_grad
  <<: &unary
    inputs : {x : X}
    outputs : {out : Out}
    extra :
      attrs :
        - bool use_cudnn = false
        - bool use_mkldnn = false
        - bool use_quantizer = false
        - str mkldnn_data_type = "float32"

- {op : sin, backward : sin_double_grad, <<: *unary}
- {op : exp, backward : exp_double_grad, <<: *unary}
- {op : silu, backward : silu_double_grad, <<: *unary}
- {op : gelu, backward : gelu_double_grad, <<: *unary}
- {op : bitwise_not, <<: *unary}
- {op : relu, backward : relu_double_grad (relu_grad_grad), <<: *unary}
- {op : rsqrt, backward : rsqrt_double_grad (rsqrt_grad_grad), <<: *unary}

- op : scale
  <<: *unary
  scalar :
    scale : {tensor_name : ScaleTensor}
    bias : {tensor_name : BiasTensor}

# Two operands, of which `axis` lines up the one with fewer dims

- op : add (elementwise_add)
  backward : add_grad (elementwise_add_grad), add_double_grad (elementwise_add_grad_grad)
  adapt : {add : &align mappings:align, add_grad : *align}
  <<: &binary
    inputs : {x : X, y : Y}
    outputs : {out : Out}
    extra :
      attrs :
        - bool force_cpu = false
        - bool use_mkldnn = false
        - bool use_quantizer = false
        - str mkldnn_data_type = "float32"
        - str x_data_format = ""
        - str y_data_format = ""
        - float Scale_x = 1.0
        - float Scale_y = 1.0
        - float Scale_out = 1.0

- op : subtract (elementwise_sub)
  backward : subtract_grad (elementwise_sub_grad)
  adapt : {subtract : *align, subtract_grad : *align}
  <<: *binary

- op : multiply (elementwise_mul)
  backward : multiply_grad (elementwise_mul_grad)
  adapt : {multiply : *align, multiply_grad : *align}
  <<: *binary

- op : divide (elementwise_div)
  backward : divide_grad (elementwise_div_grad)
  adapt : {divide : *align, divide_grad : *align}
  <<: *binary

- op : elementwise_pow
  adapt : {elementwise_pow : *align, elementwise_pow_grad : *align}
  <<: *binary

- {op : equal, adapt : *align, <<: *binary}
- {op : not_equal, adapt : *align, <<: *binary}
- {op : bitwise_and, <<: *binary}

- op : where
  inputs : {condition : Condition, x : X, y : Y}
  outputs : {out : Out}

# Layers

- op : matmul (matmul_v2)
  backward : matmul_grad (matmul_v2_grad)
  inputs : {x : X, y : Y}
  outputs : {out : Out}
  attrs : {transpose_x : trans_x, transpose_y : trans_y}
  extra :
    attrs : [bool use_mkldnn = false, bool force_fp32_output = false, str mkldnn_data_type]

- op : fused_gemm_epilogue
  inputs : {x : X, y : Y, bias : Bias}
  outputs : {out : Out, reserve_space : ReserveSpace}
  signature :
    fused_gemm_epilogue_grad : mappings:gemm_epilogue_grad_signature

- op : layer_norm
  inputs : {x : X, scale : Scale, bias : Bias}
  outputs : {out : Y, mean : Mean, variance : Variance}
  extra : &layer_extras
    attrs :
      - bool is_test = false
      - bool use_cudnn = true
      - bool use_mkldnn = false
      - str data_format = "AnyLayout"
      - str mkldnn_data_type = "float32"

- {op : softmax, <<: *unary, extra : *layer_extras}

- op : embedding (lookup_table_v2)
  inputs : {x : Ids, weight : W}
  outputs : {out : Out}
  attrs : {sparse : is_sparse}
  extra :
    # These say how a parameter server holds the table.
    attrs : [bool is_distributed, bool remote_prefetch, int trainer_id, int slot,
      "int64_t[] height_sections", "str[] epmap", "str[] table_names"]

- op : cross_entropy_with_softmax (softmax_with_cross_entropy)
  inputs : {input : Logits, label : Label}
  outputs : {softmax : Softmax, loss : Loss}

- op : dropout
  inputs : {x : X, seed_tensor : Seed}
  outputs : {out : Out, mask : Mask}
  attrs : {p : dropout_prob, mode : dropout_implementation}

# Conversions, reductions and shapes

- op : cast
  <<: *unary
  attrs : {dtype : out_dtype}
  extra :
    attrs : [int in_dtype, bool use_mkldnn = false, str mkldnn_data_type = "float32"]

- op : sum (reduce_sum)
  attrs : {axis : dim, keepdim : keep_dim, dtype : out_dtype}
  adapt : mappings:reduce_all
  <<: &reduction
    inputs : {x : X}
    outputs : {out : Out}
    extra :
      attrs : [int in_dtype, bool use_mkldnn = false, str mkldnn_data_type = "float32"]

- op : mean (reduce_mean)
  attrs : {axis : dim, keepdim : keep_dim}
  adapt : mappings:cast_and_reduce_all
  <<: *reduction

- op : max (reduce_max)
  attrs : {axis : dim, keepdim : keep_dim}
  adapt : mappings:cast_and_reduce_all
  <<: *reduction

# The old `mean` is retired. It took the mean of everything.
- op : mean
  constants : {axis : [], keepdim : false}
  <<: *unary

- op : reshape (reshape2)
  <<: *unary
  int_array :
    shape : {tensor_name : Shape, tensors_name : ShapeTensor}
  signature : mappings:reshape_signature
  adapt : mappings:reshape

- op : transpose (transpose2)
  <<: *unary
  attrs : {perm : axis}
  extra : *layer_extras
  adapt : mappings:record_shape

- op : concat
  <<: *unary
  scalar :
    axis : {tensor_name : AxisTensor}

- op : split
  <<: *unary
  signature : mappings:split_signature
  adapt : mappings:split

- {op : split_with_num, <<: *unary}

- op : slice
  <<: *unary
  inputs : {input : Input}

# Collectives

- op : mp_allreduce_sum
  signature : mappings:mp_allreduce_sum_signature
  <<: &collective
    inputs : {x : X}
    outputs : {out : Out}
    extra :
      attrs : [bool use_calc_stream = false, bool use_model_parallel = false]

- op : all_reduce (c_allreduce_sum)
  constants : {reduce_type : 0}
  adapt : mappings:warn_of_model_parallel_gradient
  <<: *collective

- {op : c_identity, <<: *collective}
- {op : c_split, <<: *collective}
- {op : c_concat, <<: *collective}

- op : c_embedding
  inputs : {weight : W, x : Ids}
  outputs : {out : Out}

- op : c_softmax_with_cross_entropy
  inputs : {logits : Logits, label : Label}
  outputs : {softmax : Softmax, loss : Loss}
