- op : mean_loss
  args : (Tensor hidden, Tensor weight, Tensor label)
  output : Tensor(loss)
  infer_meta :
    axes : "... k, v k, ... -> ()"
    dtypes : {label : int64, loss : accumulate}
  kernel :
    expr : |
      z = dot(hidden, weight, over=k)
      each = where(label == -100, 0, logsumexp(z, over=v) - take(z, label, over=v))
      loss = sum(each, over=...) / sum(label != -100, over=...)
  backward : auto

- op : capped_loss
  args : (Tensor hidden, Tensor weight, Tensor label, float cap = 30)
  output : Tensor(loss)
  infer_meta :
    axes : "... k, v k, ... -> ()"
    dtypes : {label : int64, loss : accumulate}
  kernel :
    expr : |
      z = cap * tanh(dot(hidden, weight, over=k) / cap)
      each = where(label == -100, 0, logsumexp(z, over=v) - take(z, label, over=v))
      loss = sum(each, over=...) / sum(label != -100, over=...)
  backward : auto

- op : token_loss
  args : (Tensor hidden, Tensor weight, Tensor label)
  output : Tensor(loss), Tensor(entropy)
  infer_meta :
    axes : "... k, v k, ... -> ..., ..."
    dtypes : {label : int64, loss : accumulate, entropy : accumulate}
  kernel :
    expr : |
      z = dot(hidden, weight, over=k)
      log_p = z - logsumexp(z, over=v)
      loss = where(label == -100, 0, -take(log_p, label, over=v))
      entropy = -sum(exp(log_p) * log_p, over=v)
  backward : auto

- op : capped_attention
  args : (Tensor query, Tensor key, Tensor value, float cap = 30)
  output : Tensor(out)
  infer_meta :
    axes : "... q d, ... s d, ... s e -> ... q e"
  kernel :
    expr : |
      z = cap * tanh(dot(query, key, over=d) / sqrt(size(d)) / cap)
      z = where(index(s) <= index(q), z, -inf)
      out = dot(exp(z - logsumexp(z, over=s)), value, over=s)
  backward : auto

- op : linear_gelu
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "... k, n k, n -> ... n"
  kernel :
    expr : gelu(dot(x, weight, over=k) + bias)
  backward : auto

- op : gated_mlp
  args : (Tensor x, Tensor gate, Tensor up, Tensor down)
  output : Tensor(out)
  infer_meta :
    axes : "... d, h d, h d, d h -> ... d"
  kernel :
    expr : dot(silu(dot(x, gate, over=d)) * dot(x, up, over=d), down, over=h)
  backward : auto

- op : saving_mlp
  args : (Tensor x, Tensor gate, Tensor up, Tensor down)
  output : Tensor(out), Tensor(gated), Tensor(raised)
  intermediate : gated, raised
  infer_meta :
    axes : "... d, h d, h d, d h -> ... d, ... h, ... h"
  kernel :
    expr : |
      gated = dot(x, gate, over=d)
      raised = dot(x, up, over=d)
      out = dot(silu(gated) * raised, down, over=h)
  backward : auto

- op : int8_linear
  args : (Tensor x, Tensor weight, Tensor scale)
  output : Tensor(out)
  infer_meta :
    axes : "... k, n k, n -> ... n"
    dtypes : {weight : int8}
  kernel :
    expr : dot(x, weight, over=k) * scale

- op : int4_linear
  args : (Tensor x, Tensor weight, Tensor scale, Tensor zero)
  output : Tensor(out)
  infer_meta :
    axes : "... g*k*pair, n g*k, n g, n g -> ... n"
    dtypes : {weight : uint8}
  kernel :
    expr : dot(x, stack(weight & 15, weight >> 4, over=pair) * scale + zero, over=(g, k, pair))

- op : product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
