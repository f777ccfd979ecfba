# The layers of a transformer.

- op : matmul
  doc : |
    The matrix product, as `torch.matmul` has it.

    A transpose swaps the last two dims of its operand, and leaves a vector as it is.
  args : (Tensor x, Tensor y, bool transpose_x = false, bool transpose_y = false)
  output : Tensor(out)
  infer_meta :
    spmd_rule : MatmulInferSpmd
    func : MatmulInferMeta
    dtypes :
      y : x
  kernel :
    python : products:matmul
    uses : matvec
    data_type : x
    dtypes :
      cpu : [integer, floating, complex]
      cuda : [floating, complex]
  autocast : lower
  backward : matmul_grad
  flops : products:matmul_flops
  reference : references:matmul
  test :
    samples : samples:matmul

- op : matvec
  doc : "`x @ matrix.T`, which `matmul` calls for a few rows on the CPU."
  public : false
  args : (Tensor x, Tensor matrix)
  output : Tensor(out)
  infer_meta :
    axes : "... k, n k -> ... n"
  kernel :
    expr : dot(x, matrix, over=k)
    dtypes :
      cpu : [float32, bfloat16]

- op : fused_gemm_epilogue
  doc : |
    `activation(x @ y + bias)`, where `activation` is "none", "relu" or "gelu".

    `reserve_space` is the value before the activation, or None if there is no activation.
  args : (Tensor x, Tensor y, Tensor bias, bool trans_x = false, bool trans_y = false,
    str activation = "none")
  output : Tensor(out), Tensor(reserve_space)
  optional : reserve_space
  infer_meta :
    spmd_rule : FusedGemmEpilogueInferSpmd
    func : FusedGemmEpilogueInferMeta
    dtypes :
      y : x
      bias : x
  kernel :
    python : products:gemm_epilogue
    uses : matmul, bias_activation, relu, gelu
    data_type : x
  autocast : lower
  backward : fused_gemm_epilogue_grad
  flops : products:gemm_epilogue_flops
  reference : references:gemm_epilogue
  test :
    samples : samples:gemm_epilogue

- op : bias_activation
  doc : The one pass that follows the product in `fused_gemm_epilogue`.
  public : false
  args : (Tensor x, Tensor bias, bool gelu)
  output : Tensor(out), Tensor(biased)
  kernel :
    expr : |
      biased = x + bias
      out = 0.5 * biased * (1 + erf(biased * sqrt(0.5))) if gelu else relu(biased)
  inplace : (x -> biased)

- op : rms_norm
  doc : |
    Divides each row by its root mean square, and multiplies it by `scale`.

    Beside a half `x`, `scale` may be float32. The result has the dtype of `x`.
  args : (Tensor x, Tensor scale, float epsilon = 1e-6)
  output : Tensor(out), Tensor(inv_var)
  intermediate : inv_var
  infer_meta :
    axes : "... n, n -> ... n, ..."
    spmd_rule : RmsNormInferSpmd
    dtypes :
      scale : [x, accumulate]
      inv_var : accumulate
  kernel :
    expr :
      floating : |
        inv_var = rsqrt(mean(x * x, over=n) + epsilon)
        out = x * inv_var * scale
  backward : rms_norm_grad
  reference : references:rms_norm

- op : layer_norm
  doc : |
    Normalises over the dims from `begin_norm_axis` on, then applies `scale` and `bias`.

    Those two have the shape of these dims, or are flat. Beside a half `x`, they may be float32.
  args : (Tensor x, Tensor scale, Tensor bias, float epsilon = 1e-5, int begin_norm_axis = 1)
  output : Tensor(out), Tensor(mean), Tensor(variance)
  optional : scale, bias
  intermediate : mean, variance
  infer_meta :
    spmd_rule : LayerNormInferSpmd
    func : LayerNormInferMeta
    dtypes :
      scale : [x, accumulate]
      bias : [x, accumulate]
  kernel :
    python : rows:layer_norm
    uses : normalise_rows
    replay : true
    data_type : x
  backward : layer_norm_grad
  reference : references:layer_norm
  test :
    samples : samples:layer_norm

- op : softmax
  doc : The softmax along `axis`.
  args : (Tensor x, int axis = -1)
  output : Tensor(out)
  infer_meta :
    spmd_rule : SoftmaxInferSpmd
    func : SoftmaxInferMeta
  kernel :
    python : rows:softmax
    python_in_place : rows:softmax_
    uses : softmax_rows, softmax_columns
    replay : true
  inplace : (x -> out)
  backward : softmax_grad
  reference : references:softmax
  test :
    domain : {axis : [-1, 0]}

- op : swiglu
  doc : "`silu(x) * y`. With no `y`, the two halves of the last dim of `x` take their places."
  args : (Tensor x, Tensor y)
  output : Tensor(out)
  optional : y
  infer_meta :
    spmd_rule : SwiGLUInferSpmd
    axes : "... (2*d if y is None else d), ... d -> ... d"
    split : ...
    dtypes :
      y : x
  kernel :
    python : rows:swiglu
    uses : gate, gate_halves
    replay : true
    data_type : x
  backward : swiglu_grad
  reference : references:swiglu

- op : fused_rotary_position_embedding
  doc : |
    Rotates `q`, and `k` and `v` if they are given, by angles that depend on the position.

    Each is [batch, seq, heads, head_dim], or [seq, batch, ...] if `time_major`, and has its own
    number of heads. As in Paddle, `use_neox_rotary_style` rotates adjacent elements together.
    Without it the two halves of a head are, as in transformers' LLaMA.

    `sin` and `cos` are [positions, head_dim] or [1, positions, 1, head_dim]. Without them the
    angles come from `rotary_emb_base`. `position_ids` is [batch, seq] or [1, seq].
  args : (Tensor q, Tensor k, Tensor v, Tensor sin, Tensor cos, Tensor position_ids,
    bool use_neox_rotary_style = true, bool time_major = false, float rotary_emb_base = 10000.0)
  output : Tensor(out_q), Tensor(out_k), Tensor(out_v)
  optional : k, v, sin, cos, position_ids, out_k, out_v
  infer_meta :
    spmd_rule : FusedRopeInferSpmd
    func : FusedRopeInferMeta
    dtypes :
      k : q
      v : q
      sin : floating
      cos : floating
      position_ids : [int32, int64]
  kernel :
    python : rotary:rotate
    uses : rotate_pairs, rotate_halves
    replay : true
    data_type : q
  backward : fused_rotary_position_embedding_grad
  reference : references:rotary
  test :
    samples : samples:rotary

- op : embedding
  doc : |
    The rows of `weight` that `x` names.

    The row `padding_idx` reads as zeros and gets no gradient; -1 means that there is none.
  args : (Tensor x, Tensor weight, int64_t padding_idx = -1, bool sparse = false)
  output : Tensor(out)
  infer_meta :
    spmd_rule : EmbeddingInferSpmdUnsupportVocabParallel
  invoke : layers:embedding
  reference : references:embedding
  test :
    samples : samples:embedding

- op : cross_entropy_with_softmax
  doc : |
    The softmax of `input` along `axis`, and its cross entropy with `label`, with size 1 there.

    `label` holds classes, or with `soft_label` probabilities. Without `use_softmax`, `input` holds
    probabilities already. The result is stable whatever `numeric_stable_mode` is.
  args : (Tensor input, Tensor label, bool soft_label = false, bool use_softmax = true,
    bool numeric_stable_mode = true, int ignore_index = -100, int axis = -1)
  output : Tensor(softmax), Tensor(loss)
  infer_meta :
    spmd_rule : CrossEntropyWithSoftmaxInferSpmd
  invoke : layers:cross_entropy(input, label, soft_label, use_softmax, ignore_index, axis)
  autocast : float32
  inplace : (input -> softmax)
  reference : references:cross_entropy
  test :
    samples : samples:cross_entropy

- op : dropout
  doc : |
    Zeroes each element with probability `p`.

    "upscale_in_train" divides the others by `1 - p`, and "downgrade_in_infer" multiplies by that
    when `is_test`. The mask comes from torch's generator, or from `seed_tensor` if it is given, or
    from `seed` if `fix_seed`.
  args : (Tensor x, Tensor seed_tensor, Scalar p = 0.5, bool is_test = false,
    str mode = "upscale_in_train", int seed = 0, bool fix_seed = false)
  output : Tensor(out), Tensor(mask)
  optional : seed_tensor
  intermediate : mask
  infer_meta :
    spmd_rule : invoked
  invoke : layers:dropout
  reference : references:dropout_at_inference
  test :
    samples : samples:dropout_at_inference

- op : seeded_mask
  doc : The mask of a `dropout` that has a seed of its own.
  public : false
  capturable : false  # it reads its seed on the host
  args : (Tensor x, Tensor seed_tensor, float keep, int seed)
  output : Tensor(mask)
  optional : seed_tensor
  infer_meta :
    spmd_rule : ReplicatedInferSpmd
    func : CreateLikeInferMeta
    param : [x, DataType::BOOL]
  kernel :
    python : layers:seeded_mask
    data_type : x
  test :
    samples : samples:seeded_mask
