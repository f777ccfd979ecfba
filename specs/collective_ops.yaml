# Collectives. `ring_id` names a process group: 0 is the default one.
# With `nranks` 0, it and `rank` are the ring's own. Other values are checked against the ring.

- op : mp_allreduce_sum
  doc : |
    The sum of `x` over the ring. It ends a model-parallel region.

    Every rank goes on with the same computation, so its gradient is the identity.
  args : (Tensor x, int ring_id = 0)
  output : Tensor(out)
  infer_meta :
    axes : "... -> ..."
    split : ...
  kernel :
    func : mp_allreduce_sum
    python :
      xpu : collectives:all_reduce
    dtypes :
      cpu : [float32, float64, int32, int64, float16, bfloat16]
      cuda : [float32, float64, int32, int64, float16,
        bfloat16 if (nccl >= 2.10 and cuda >= 11.0) or hip]
      xpu : [float32, int32, float16]
  collective : all_reduce
  traits : pir::SideEffectTrait
  inplace : (x -> out)
  backward : mp_allreduce_sum_grad
  reference : references:on_one_rank

- op : c_identity
  doc : |
    A copy of `x`, whose gradient is summed over the ring. It starts a model-parallel region.

    The two flags have no effect.
  args : (Tensor x, int ring_id = 0, bool use_calc_stream = true, bool use_model_parallel = true)
  output : Tensor(out)
  infer_meta :
    axes : "... -> ..."
    split : ...
  kernel :
    python : collectives:identity
    param : [x, ring_id]
    dtypes : &movable [bool, integer, floating, complex, float8]
  collective : local
  traits : pir::SideEffectTrait
  inplace : (x -> out)
  backward : c_identity_grad
  reference : references:on_one_rank

- op : all_reduce
  doc : |
    Reduces `x` over the ring. `reduce_type` is 0 sum, 1 max, 2 min, 3 product or 4 average.

    The gradient of a sum or an average is the same reduction of the ranks' gradients.
  args : (Tensor x, int ring_id = 0, int reduce_type = 0)
  output : Tensor(out)
  infer_meta :
    axes : "... -> ..."
    split : ...
  kernel :
    python : collectives:all_reduce
    dtypes : &reducible [bool, integer, floating, complex]
  collective : all_reduce
  traits : pir::SideEffectTrait
  inplace : (x -> out)
  backward : all_reduce_grad
  reference : references:on_one_rank

- op : all_gather
  doc : Joins the ranks' `x` along the first dim. Its gradient is a `reduce_scatter`.
  args : (Tensor x, int ring_id = 0, int nranks = 0)
  output : Tensor(out)
  infer_meta :
    func : collectives:all_gather_shape
  kernel :
    python : collectives:all_gather
    dtypes : *movable
  collective : all_gather
  traits : pir::SideEffectTrait
  backward : all_gather_grad
  reference : references:on_one_rank

- op : reduce_scatter
  doc : This rank's part, along the first dim, of the sum of `x`. Its gradient is an `all_gather`.
  args : (Tensor x, int ring_id = 0, int nranks = 0)
  output : Tensor(out)
  infer_meta :
    func : collectives:reduce_scatter_shape
  kernel :
    python : collectives:reduce_scatter
    dtypes : *reducible
  collective : reduce_scatter
  traits : pir::SideEffectTrait
  backward : reduce_scatter_grad
  reference : references:on_one_rank

- op : c_split
  doc : This rank's part of `x`, along the last dim. Its gradient is a `c_concat`.
  args : (Tensor x, int rank = 0, int nranks = 0, int ring_id = 0, bool use_model_parallel = true)
  output : Tensor(out)
  infer_meta :
    func : collectives:split_shape
    param : [x, nranks, ring_id]
  kernel :
    python : collectives:split
    param : [x, rank, nranks, ring_id]
    dtypes : *movable
  collective : local
  traits : pir::SideEffectTrait
  backward : c_split_grad
  reference : references:on_one_rank

- op : c_concat
  doc : Joins the ranks' `x` along the last dim. Its gradient is a `c_split`.
  args : (Tensor x, int rank = 0, int nranks = 0, int ring_id = 0, bool use_calc_stream = true,
    bool use_model_parallel = true)
  output : Tensor(out)
  infer_meta :
    func : collectives:concat_shape
    param : [x, nranks, ring_id]
  kernel :
    python : collectives:concat
    param : [x, rank, nranks, ring_id]
    dtypes : *movable
  collective : all_gather
  traits : pir::SideEffectTrait
  backward : c_concat_grad
  reference : references:on_one_rank

# A vocabulary that is split over the ranks

- op : c_embedding
  doc : |
    Looks `x` up in `weight`, which holds the rows of a table from `start_index` on.

    Other rows read as zeros, so the ranks' results sum to the whole lookup. An id that is negative,
    or past `vocab_size` if that is not -1, is an error.
  args : (Tensor weight, Tensor x, int64_t start_index = 0, int64_t vocab_size = -1)
  output : Tensor(out)
  infer_meta :
    spmd_rule : CEmbeddingInferSpmd
  invoke : vocabulary:embedding
  reference : references:c_embedding
  test :
    samples : samples:c_embedding

- op : c_softmax_with_cross_entropy
  doc : |
    This rank's part of the softmax of `logits` along the last dim, and the whole cross entropy.

    The ranks hold the classes in order, in parts of any size. Each has the same `label`.
  args : (Tensor logits, Tensor label, int64_t ignore_index = -100, int ring_id = 0, int rank = 0,
    int nranks = 0)
  output : Tensor(softmax), Tensor(loss)
  invoke : vocabulary:cross_entropy
  collective : local
  traits : pir::SideEffectTrait
  autocast : float32
  reference : references:cross_entropy_on_one_rank
  test :
    samples : samples:classes

# What `passes.FusedLinearPromotion` puts in a graph

- op : bias_once
  doc : The bias on the ring's first rank, and zeros on the others. Each gets the whole gradient.
  public : false
  args : (Tensor bias, int ring_id)
  output : Tensor(out)
  infer_meta :
    axes : "... -> ..."
    split : ...
  kernel :
    python : collectives:bias_once
  collective : local
  backward : bias_once_grad
  reference : references:on_one_rank

- op : all_reduce_biased
  doc : The sum of an `x` that already holds `bias`, which gets its gradient as if added after it.
  public : false
  args : (Tensor x, Tensor bias, int ring_id)
  output : Tensor(out)
  infer_meta :
    axes : "... n, n -> ... n"
    split : ...
  invoke : all_reduce(x, ring_id)
  kernel :
    data_type : x
  collective : all_reduce
  traits : pir::SideEffectTrait
  backward : all_reduce_biased_grad
  reference : references:on_one_rank
  test :
    samples : samples:with_bias

- op : reduce_scatter_biased
  doc : Like `all_reduce_biased`, for a `reduce_scatter`.
  public : false
  args : (Tensor x, Tensor bias, int ring_id, int nranks = 0)
  output : Tensor(out)
  infer_meta :
    func : collectives:reduce_scatter_shape
    param : [x, ring_id, nranks]
  invoke : reduce_scatter(x, ring_id, nranks)
  kernel :
    data_type : x
  collective : reduce_scatter
  traits : pir::SideEffectTrait
  backward : reduce_scatter_biased_grad
  reference : references:on_one_rank
  test :
    samples : samples:with_bias
