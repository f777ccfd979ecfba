# Linear layers whose weights are integers, and whose inputs stay floats.

- op : to_int8
  doc : Each row of `weight` is about `q * scale`.
  args : (Tensor weight)
  output : Tensor(q), Tensor(scale)
  infer_meta :
    axes : "n k -> n k, n"
    dtypes : {q : int8, scale : accumulate}
  kernel :
    expr : |
      scale = maximum(max(abs(weight), over=k) / 127, 1e-12)
      q = round(weight / scale)

- op : int8_linear
  args : (Tensor x, Tensor q, Tensor scale, Tensor bias)
  output : Tensor(out)
  optional : bias
  infer_meta :
    axes : "... k, n k, n, n -> ... n"
    dtypes : {q : int8, scale : [x, accumulate]}
  kernel :
    expr : dot(x, q, over=k) * scale + bias
  backward : auto

- op : to_int4
  doc : |
    Each `group` entries of a row are about `code * scale + low`, with codes from 0 to 15.

    A byte of `q` has two codes, the first in its low bits.
  args : (Tensor weight, int group = 32)
  output : Tensor(q), Tensor(scale), Tensor(low)
  infer_meta :
    axes : "n g*k*pair -> n g*k, n g, n g"
    sizes : {k : "group // 2"}
    dtypes : {q : uint8, scale : accumulate, low : accumulate}
  kernel :
    expr : |
      require(group > 0 and group % 2 == 0, "`group` must be positive and even")
      low = min(weight, over=(k, pair))
      scale = maximum((max(weight, over=(k, pair)) - low) / 15, 1e-12)
      first, second = unstack(round((weight - low) / scale), over=pair)
      q = first + 16 * second
  test :
    domain : {group : [32, 2]}

- op : int4_linear
  args : (Tensor x, Tensor q, Tensor scale, Tensor low, Tensor bias)
  output : Tensor(out)
  optional : bias
  infer_meta :
    axes : "... g*k*pair, n g*k, n g, n g, n -> ... n"
    dtypes : {q : uint8, scale : [x, accumulate], low : [x, accumulate]}
  kernel :
    expr : dot(x, stack(q & 15, q >> 4, over=pair) * scale + low, over=(g, k, pair)) + bias
  backward : auto
