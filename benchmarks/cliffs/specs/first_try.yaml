# The formulas of ../first_try.py. Each is loaded by itself, so none may call another.

- op : combine_experts
  args : (Tensor y, Tensor slot, Tensor prob)
  output : Tensor(out)
  infer_meta :
    axes : "m d, t k, t k -> t d"
    dtypes : {slot : int64}
  kernel :
    expr : sum(take(y, slot, over=m) * prob, over=k)
  backward : auto

# Layouts and short rows

- op : row_sum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ..."
  kernel :
    expr : sum(x, over=n)
  backward : auto

- op : rms_norm
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "... n, n -> ... n"
  kernel :
    expr : x * rsqrt(mean(x * x, over=n) + 1e-6) * weight
  backward : auto

- op : softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : exp(x - logsumexp(x, over=n))
  backward : auto

- op : average_pool
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c"
  kernel :
    expr : mean(x, over=(h, w))
  backward : auto

- op : channel_norm
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c -> b c h w"
  kernel :
    expr : x * rsqrt(mean(x * x, over=c) + 1e-6) * weight
  backward : auto

- op : group_norm
  args : (Tensor x, Tensor weight, Tensor bias, int groups = 32)
  output : Tensor(out)
  infer_meta :
    axes : "b groups*c h w, groups*c, groups*c -> b groups*c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(c, h, w))
      out = centred * rsqrt(mean(centred * centred, over=(c, h, w)) + 1e-5) * weight + bias
  backward : auto

- op : merge_attention
  args : (Tensor a, Tensor a_lse, Tensor b, Tensor b_lse)
  output : Tensor(out), Tensor(lse)
  infer_meta :
    axes : "... d, ..., ... d, ... -> ... d, ..."
    dtypes : {lse : accumulate, a_lse : accumulate, b_lse : accumulate}
  kernel :
    expr : |
      top = maximum(a_lse, b_lse)
      lse = top + log(exp(a_lse - top) + exp(b_lse - top))
      out = a * exp(a_lse - lse) + b * exp(b_lse - lse)
  backward : auto

- op : sum_experts
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "... expert n, ... expert -> ... n"
  kernel :
    expr : sum(x * weight, over=expert)
  backward : auto

# Products

- op : matmul
  args : (Tensor x, Tensor w)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : sum(x * w, over=k)
  backward : auto

- op : linear
  args : (Tensor x, Tensor w)
  output : Tensor(out)
  infer_meta :
    axes : "... k, n k -> ... n"
  kernel :
    expr : sum(x * w, over=k)
  backward : auto

- op : int8_linear
  args : (Tensor x, Tensor w, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "... k, n k, n -> ... n"
    dtypes : {w : int8}
  kernel :
    expr : sum(x * w, over=k) * scale
  backward : auto

- op : int4_linear
  args : (Tensor x, Tensor w, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "... g*k*pair, n g*k, n g -> ... n"
    dtypes : {w : uint8}
  kernel :
    expr : sum(x * ((stack(w & 15, w >> 4, over=pair) - 8) * scale), over=(g, k, pair))
  backward : auto

# Dequantising

- op : from_fp8
  args : (Tensor w, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "n k, n -> n k"
    dtypes : {w : [float8_e4m3fn, float8_e5m2]}
  kernel :
    expr : w * scale
  backward : auto

- op : from_int4
  args : (Tensor w, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "n g*k, n g -> n g*k*pair"
    dtypes : {w : uint8}
  kernel :
    expr : (stack(w & 15, w >> 4, over=pair) - 8) * scale
  backward : auto

- op : from_gptq
  doc : Each word holds eight rows of one column.
  args : (Tensor w, Tensor zero, Tensor scale, int nibble = 8)
  output : Tensor(out)
  infer_meta :
    axes : "g*k n, g n, g n -> g*k*nibble n"
    dtypes : {w : int32, zero : int32}
  kernel :
    expr : (((w >> 4 * index(nibble)) & 15) - zero) * scale
  backward : auto

- op : from_awq
  doc : Each word holds eight columns of one row, the even ones first.
  args : (Tensor w, Tensor zero, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "g*k n, g n, g n*nibble -> g*k n*nibble"
    dtypes : {w : int32, zero : int32}
  kernel :
    expr : |
      shift = stack(0, 16, 4, 20, 8, 24, 12, 28, over=nibble)
      out = (((w >> shift) & 15) - ((zero >> shift) & 15)) * scale
  backward : auto

# Masks and windows

- op : live_sum
  args : (Tensor x, Tensor length)
  output : Tensor(out)
  infer_meta :
    axes : "b s d, b -> b d"
    dtypes : {length : int64}
  kernel :
    expr : sum(where(index(s) < length, x, 0), over=s)
  backward : auto

- op : live_logsumexp
  args : (Tensor x, int length = 100)
  output : Tensor(out)
  infer_meta :
    axes : "... s -> ..."
  kernel :
    expr : logsumexp(where(index(s) < length, x, -inf), over=s)
  backward : auto

- op : live_attention
  args : (Tensor query, Tensor key, Tensor value, Tensor length)
  output : Tensor(out)
  infer_meta :
    axes : "b h d, b h s d, b h s e, b -> b h e"
    dtypes : {length : int64}
  kernel :
    expr : |
      score = where(index(s) < length, sum(query * key, over=d) / sqrt(size(d)), -inf)
      weight = exp(score - logsumexp(score, over=s))
      out = sum(where(index(s) < length, weight * value, 0), over=s)
  backward : auto

- op : causal_softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... q s -> ... q s"
  kernel :
    expr : |
      score = where(index(s) <= index(q), x, -inf)
      out = exp(score - logsumexp(score, over=s))
  backward : auto

- op : causal_convolution
  args : (Tensor x, Tensor taps)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, c w -> b c t"
  kernel :
    expr : sum(where(index(t) >= index(w), take(x, index(t) - index(w), over=t), 0) * taps, over=w)
  backward : auto

- op : strided_convolution
  args : (Tensor x, Tensor taps)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, c w -> b c o"
    sizes : {o : "(t - w) // 2 + 1"}
  kernel :
    expr : sum(take(x, 2 * index(o) + index(w), over=t) * taps, over=w)
  backward : auto

- op : mean_pool
  args : (Tensor x, int r = 3, int s = 3)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c i j"
    sizes : {i : "(h - r) // 2 + 1", j : "(w - s) // 2 + 1"}
  kernel :
    expr : |
      rows = take(x, 2 * index(i) + index(r), over=h)
      out = mean(take(rows, 2 * index(j) + index(s), over=w), over=(r, s))
  backward : auto

# Indices

- op : group_scale
  args : (Tensor x, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "m n, m g -> m n"
  kernel :
    expr : x * take(scale, index(n) // 128, over=g)
  backward : auto

- op : lookup
  args : (Tensor table, Tensor i, Tensor j)
  output : Tensor(out)
  infer_meta :
    axes : "h w, t, t -> t"
    dtypes : {i : int64, j : int64}
  kernel :
    expr : take(take(table, i, over=h), j, over=w)
  backward : auto

# Slow functions, and a table

- op : elu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : where(x > 0, x, expm1(x))
  backward : auto

- op : softplus
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : softplus(x)
  backward : auto

- op : gelu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : gelu(x)
  backward : auto

- op : embedding
  args : (Tensor table, Tensor ids)
  output : Tensor(out)
  infer_meta :
    axes : "v d, ... -> ... d"
    dtypes : {ids : int64}
  kernel :
    expr : take(table, ids, over=v)
  backward : auto
