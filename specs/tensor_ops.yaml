# Conversions, reductions and shapes. These invoke ATen, and autograd follows them there.

- op : cast
  doc : A copy of `x` in another dtype.
  args : (Tensor x, DataType dtype)
  output : Tensor(out)
  infer_meta :
    spmd_rule : CastInferSpmd
  invoke : aten::to.dtype(x, dtype)
  reference : references:cast
  test :
    domain : {dtype : [DataType::FLOAT64]}

- op : sum
  doc : The sum over `axis`, or over all dims if it is empty. Integers and bools give int64.
  args : (Tensor x, IntArray axis = {}, DataType dtype = DataType::UNDEFINED, bool keepdim = false)
  output : Tensor(out)
  infer_meta :
    spmd_rule : ReductionSumInferSpmdDynamic
  invoke : aten::sum.dim_IntList(x, axis, keepdim, dtype = dtype)
  reference : references:sum_
  test :
    domain : {axis : ["{}", "{0}", "{-1}"]}

- op : mean
  doc : The mean over `axis`, or over all dims if it is empty.
  args : (Tensor x, IntArray axis = {}, bool keepdim = false)
  output : Tensor(out)
  infer_meta :
    spmd_rule : ReductionMeanInferSpmdDynamic
  invoke : aten::mean.dim(x, axis, keepdim)
  reference : references:mean
  test :
    domain : {axis : ["{}", "{0}", "{-1}"]}

- op : max
  doc : The largest value over `axis`, or over all dims if it is empty. Ties share the gradient.
  args : (Tensor x, IntArray axis = {}, bool keepdim = false)
  output : Tensor(out)
  infer_meta :
    spmd_rule : ReductionMaxInferSpmdDynamic
  invoke : aten::amax(x, axis, keepdim)
  reference : references:max_
  test :
    domain : {axis : ["{}", "{0}", "{-1}"]}

- op : reshape
  doc : "`x` in another shape, as a view if it can be. A 0 keeps that dim, and a -1 takes the rest."
  args : (Tensor x, IntArray shape)
  output : Tensor(out)
  infer_meta :
    spmd_rule : ReshapeInferSpmd
  invoke : views:reshape
  view : (x -> out)
  reference : references:reshape
  test :
    samples : samples:reshape

- op : transpose
  doc : A view of `x` whose dim `i` is dim `perm[i]` of `x`.
  args : (Tensor x, int[] perm)
  output : Tensor(out)
  infer_meta :
    spmd_rule : TransposeInferSpmd
  invoke : aten::permute(x, perm)
  view : (x -> out)
  reference : references:transpose
  test :
    samples : samples:transpose

- op : concat
  doc : Joins tensors along `axis`.
  args : (Tensor[] x, Scalar axis = 0)
  output : Tensor(out)
  infer_meta :
    spmd_rule : ConcatInferSpmdDynamic
  invoke : views:concat
  reference : references:concat
  test :
    domain : {axis : [0, -1]}

- op : split
  doc : Views of `x` that have the sizes `sections` along `axis`. One size may be -1, for the rest.
  args : (Tensor x, IntArray sections, Scalar(int) axis = 0)
  output : Tensor[](out){sections.size()}
  infer_meta :
    spmd_rule : SplitInferSpmdDynamic
  invoke : views:split
  view : (x -> out)
  reference : references:split
  test :
    samples : samples:split

- op : split_with_num
  doc : Views of `num` equal parts of `x` along `axis`.
  args : (Tensor x, int num, Scalar(int) axis = 0)
  output : Tensor[](out){num}
  infer_meta :
    spmd_rule : SplitWithNumInferSpmdDynamic
  invoke : views:split_with_num
  view : (x -> out)
  reference : references:split_with_num

- op : slice
  doc : |
    A view of `input` from `starts` up to `ends` along `axes`, with the bounds of Python's slices.

    The dims in `decrease_axis` must be left with size 1, and are dropped. `infer_flags` is unused.
  args : (Tensor input, int64_t[] axes, IntArray starts, IntArray ends, int64_t[] infer_flags = {},
    int64_t[] decrease_axis = {})
  output : Tensor(out)
  infer_meta :
    spmd_rule : SliceInferSpmdDynamic
  invoke : views:slice_(input, axes, starts, ends, decrease_axis)
  view : (input -> out)
  reference : references:slice_
  test :
    samples : samples:slice_
