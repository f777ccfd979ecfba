- op : write_cache
  args : (Tensor cache, Tensor key, Tensor slot)
  infer_meta :
    axes : "s h d, t h d, t ->"
    dtypes : {slot : int64}
  kernel :
    expr : cache = put(cache, key, slot, over=s, where=slot >= 0)
  mutates : cache

- op : penalties
  args : (Tensor logits, Tensor token)
  output : Tensor(out)
  infer_meta :
    axes : "b v, b t -> b v"
    dtypes : {token : int64}
  kernel :
    expr : |
      counts = sum(1, over=t, by=token, into=v, where=token >= 0)
      out = logits - 0.5 * counts - 0.25 * (counts > 0)
  backward : auto

- op : segment_sum
  args : (Tensor x, Tensor target, int n = 16384)
  output : Tensor(out)
  infer_meta :
    axes : "e d, e -> n d"
    dtypes : {target : int64}
  kernel :
    expr : sum(x, over=e, by=target, into=n)
  backward : auto

- op : segment_softmax
  args : (Tensor x, Tensor target, int n = 16384)
  output : Tensor(out)
  infer_meta :
    axes : "e h, e -> e h"
    dtypes : {target : int64}
  kernel :
    expr : exp(x - take(logsumexp(x, over=e, by=target, into=n), target, over=n))
  backward : auto

- op : router
  args : (Tensor logits, int k = 8)
  output : Tensor(weight), Tensor(expert)
  infer_meta :
    axes : "t e -> t k, t k"
  kernel :
    expr : |
      best, expert = topk(logits, over=e, into=k)
      weight = exp(best - logsumexp(best, over=k))
  backward : auto

- op : top_p
  args : (Tensor logits)
  output : Tensor(out)
  infer_meta :
    axes : "b v -> b v"
  kernel :
    expr : |
      p = exp(logits - logsumexp(logits, over=v))
      best, token = topk(p, over=v, into=v)
      kept = put(p, 0, token, over=v, where=cumsum(best, over=v) - best > 0.9)
      out = kept / sum(kept, over=v)
  backward : auto
