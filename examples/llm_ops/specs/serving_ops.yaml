# For inference. These write into the caller's buffers, and return nothing.

# Gates on one tensor

- op : silu_and_mul
  args : (Tensor out, Tensor x)
  mutates : out
  infer_meta :
    axes : "... d, ... half*d ->"
  kernel :
    expr : out = packed_swiglu(x)

- op : gelu_and_mul
  args : (Tensor out, Tensor x, bool approximate = false)
  mutates : out
  infer_meta :
    axes : "... d, ... half*d ->"
  kernel :
    expr : |
      gate, up = unstack(x, over=half)
      out = cast(gelu_tanh(gate) if approximate else gelu(gate), x.dtype) * up

- op : clamped_swiglu
  doc : The gate of gpt-oss, on interleaved pairs.
  args : (Tensor out, Tensor x, float alpha = 1.702, float limit = 7.0)
  mutates : out
  infer_meta :
    axes : "... d, ... d*pair ->"
  kernel :
    expr : |
      gate, up = unstack(x, over=pair)
      low = minimum(gate, limit)
      out = low * sigmoid(alpha * low) * (clamp(up, -limit, limit) + 1)

- op : silu_and_mul_fp8
  args : (Tensor out, Tensor x, Tensor scale)
  mutates : out
  infer_meta :
    axes : "... d, ... half*d, () ->"
    dtypes : &fp8 {out : float8_e4m3fn, scale : float32}
  kernel :
    expr : out = to_fp8(packed_swiglu(x), scale)

# Quantisers

- op : to_fp8
  public : false
  args : (Tensor x, Tensor scale)
  output : Tensor(out)
  kernel :
    expr : clamp(x * (1 / scale), -448, 448)

- op : scaled_rows
  public : false
  args : (Tensor x)
  output : Tensor(out), Tensor(scale)
  infer_meta :
    axes : "... n -> ... n, ..."
  kernel :
    expr : |
      scale = maximum(max(abs(x), over=n), 1e-10) / 448
      out = to_fp8(x, scale)

- op : static_fp8
  args : (Tensor out, Tensor x, Tensor scale)
  mutates : out
  infer_meta :
    axes : "..., ..., () ->"
    dtypes : *fp8
  kernel :
    expr : out = to_fp8(x, scale)

- op : per_tensor_fp8
  doc : A batch with no tokens gets the scale of one that is all zeros.
  args : (Tensor out, Tensor x, Tensor scale)
  mutates : out, scale
  infer_meta :
    axes : "... n, ... n, () ->"
    dtypes : *fp8
  kernel :
    expr : |
      top = 0 if size(...) == 0 else max(abs(x), over=(..., n))
      scale = maximum(top, 1e-10) / 448
      out = to_fp8(x, scale)

- op : per_token_fp8
  args : (Tensor out, Tensor x, Tensor scale)
  mutates : out, scale
  infer_meta :
    axes : "... n, ... n, ... ->"
    dtypes : *fp8
  kernel :
    expr : out, scale = scaled_rows(x)

- op : per_group_fp8
  doc : The last dim of `scale` gives the number of groups, such as one for each 128 entries.
  args : (Tensor out, Tensor x, Tensor scale)
  mutates : out, scale
  infer_meta :
    axes : "... group*n, ... group*n, ... group ->"
    dtypes : *fp8
  kernel :
    expr : out, scale = scaled_rows(x)

- op : static_int8
  args : (Tensor out, Tensor x, Tensor scale, Tensor zero)
  optional : zero
  mutates : out
  infer_meta :
    axes : "..., ..., (), () ->"
    dtypes : &int8 {out : int8, scale : float32, zero : int32}
  kernel :
    expr : out = clamp(round(x * (1 / scale)) + zero, -128, 127)

- op : per_token_int8
  doc : With a `zero` it uses the whole range of each row, and else it is symmetric.
  args : (Tensor out, Tensor x, Tensor scale, Tensor zero)
  optional : zero
  mutates : out, scale, zero
  infer_meta :
    axes : "... n, ... n, ..., ... ->"
    dtypes : *int8
  kernel :
    expr : |
      low, high = minimum(min(x, over=n), 0), maximum(max(x, over=n), 0)
      step = maximum(high, -low) / 127 if zero is None else (high - low) / 255
      scale = maximum(step, 1e-12)
      zero = 0 if zero is None else round(-128 - low / scale)
      out = clamp(round(x * (1 / scale)) + zero, -128, 127)

- op : per_group_int8
  args : (Tensor out, Tensor x, Tensor scale)
  mutates : out, scale
  infer_meta :
    axes : "... group*n, ... group*n, ... group ->"
    dtypes : {out : int8, scale : float32}
  kernel :
    expr : |
      scale = maximum(max(abs(x), over=n) / 127, 1e-12)
      out = round(x * (1 / scale))

# Norms. For a plain one, call `rms_norm` with `out=`.

- op : add_rms_norm_in_place
  args : (Tensor x, Tensor residual, Tensor weight, float eps = 1e-6, float offset = 0.0,
    bool round_first = true)
  mutates : x, residual
  infer_meta :
    axes : "... n, ... n, n ->"
    dtypes : {weight : [x, accumulate]}
  kernel :
    expr : x, residual = add_rms_norm(x, residual, weight, eps, offset, round_first)

- op : rms_norm_static_fp8
  doc : If there is a `residual`, `x` is first added to it. So it is in the next two.
  args : (Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor residual, float eps = 1e-6)
  optional : residual
  mutates : out, residual
  infer_meta :
    axes : "... n, ... n, n, (), ... n ->"
    dtypes : *fp8
  kernel :
    expr : |
      normed, residual = add_rms_norm(x, residual, weight, eps)
      out = to_fp8(normed, scale)

- op : rms_norm_per_token_fp8
  args : (Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor residual, float eps = 1e-6)
  optional : residual
  mutates : out, scale, residual
  infer_meta :
    axes : "... n, ... n, n, ..., ... n ->"
    dtypes : *fp8
  kernel :
    expr : |
      normed, residual = add_rms_norm(x, residual, weight, eps)
      out, scale = scaled_rows(normed)

- op : rms_norm_per_group_fp8
  args : (Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor residual, float eps = 1e-6)
  optional : residual
  mutates : out, scale, residual
  infer_meta :
    axes : "... group*n, ... group*n, group*n, ... group, ... group*n ->"
    dtypes : *fp8
  kernel :
    expr : |
      residual = cast(x + residual, x.dtype)
      unit = residual * rsqrt(mean(residual * residual, over=(group, n)) + eps)
      out, scale = scaled_rows(cast(unit, x.dtype) * weight)

# Rotary embeddings. A row of `table` has the cosines of a position, and then its sines.

- op : rotary_embedding
  args : (Tensor position, Tensor q, Tensor k, Tensor table)
  mutates : q, k
  infer_meta :
    axes : "..., ... h half*d+tail, ... g half*d+tail, p wave*d ->"
    dtypes : &rotary {position : [int64, int32], table : [q, accumulate]}
  kernel :
    expr : |
      cos, sin = unstack(take(table, position, over=p), over=wave)
      q, k = rope(q, k, cos, sin)

- op : interleaved_rotary_embedding
  args : (Tensor position, Tensor q, Tensor k, Tensor table)
  mutates : q, k
  infer_meta :
    axes : "..., ... h d*half+tail, ... g d*half+tail, p wave*d ->"
    dtypes : *rotary
  kernel :
    expr : |
      cos, sin = unstack(take(table, position, over=p), over=wave)
      q, k = rope(q, k, cos, sin)

- op : norm_and_rotary_embedding
  doc : As in Qwen3, each head is normalised first.
  args : (Tensor position, Tensor q, Tensor k, Tensor table, Tensor q_weight, Tensor k_weight,
    float eps = 1e-6)
  mutates : q, k
  infer_meta :
    axes : "..., ... h half*d, ... g half*d, p wave*d, half*d, half*d ->"
    dtypes : *rotary
  kernel :
    expr : |
      q = q * rsqrt(mean(q * q, over=(half, d)) + eps) * q_weight
      k = k * rsqrt(mean(k * k, over=(half, d)) + eps) * k_weight
      cos, sin = unstack(take(table, position, over=p), over=wave)
      q, k = rope(q, k, cos, sin)

# Mixtures

- op : sum_experts
  args : (Tensor out, Tensor x, Tensor weight)
  mutates : out
  infer_meta :
    axes : "... n, ... expert n, ... expert ->"
    dtypes : {weight : [x, accumulate]}
  kernel :
    expr : out = sum(x * weight, over=expert)

- op : merge_attention
  doc : Joins the attention over two parts of the keys. A part with no keys has an `lse` of -inf.
  args : (Tensor out, Tensor lse, Tensor a, Tensor a_lse, Tensor b, Tensor b_lse)
  mutates : out, lse
  infer_meta :
    axes : "... d, ..., ... d, ..., ... d, ... ->"
    dtypes : {lse : accumulate, a_lse : accumulate, b_lse : accumulate}
  kernel :
    expr : |
      top = maximum(a_lse, b_lse)
      shift = where(top == -inf, 0, top)
      a_share, b_share = exp(a_lse - shift), exp(b_lse - shift)
      lse = shift + log(a_share + b_share)
      inverse = 1 / maximum(a_share + b_share, 1)
      first = where(a_share == 0, 0, a * (a_share * inverse))
      out = first + where(b_share == 0, 0, b * (b_share * inverse))

# The cache

- op : write_cache
  doc : |
    Writes each token's key and value at its slot. A negative slot marks padding.

    A cache in fp8 gets the values divided by the scale.
  args : (Tensor key_cache, Tensor value_cache, Tensor key, Tensor value, Tensor slot,
    float key_scale = 1.0, float value_scale = 1.0)
  mutates : key_cache, value_cache
  infer_meta :
    axes : "s h d, s h d, t h d, t h d, t ->"
    dtypes :
      key : [key_cache, float16, bfloat16, float32, float64]
      value : key
      value_cache : key_cache
      slot : int64
  kernel :
    expr : |
      is_fp8 = cast(1000, key_cache.dtype) == 448  # a cast saturates
      k = where(is_fp8, key / key_scale, key)
      v = where(is_fp8, value / value_scale, value)
      key_cache = put(key_cache, k, slot, over=s, where=slot >= 0)
      value_cache = put(value_cache, v, slot, over=s, where=slot >= 0)
    dtypes : [floating, float8_e4m3fn]
