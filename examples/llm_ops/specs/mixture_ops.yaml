# A mixture of experts: `route`, `permute`, each expert on its run of rows, and `unpermute`.

- op : route
  doc : |
    Returns the weights and the numbers of each token's best `k` experts.

    `bias` moves the choice but not the weights, as in DeepSeek-V3.
  args : (Tensor logits, int k, Tensor bias, str scoring = "softmax", bool renormalise = true)
  output : Tensor(weight), Tensor(expert)
  optional : bias
  choices : {scoring : [softmax, sigmoid]}
  infer_meta :
    axes : "... e, e -> ... k, ... k"
    dtypes : {bias : [logits, accumulate], weight : accumulate}
  kernel :
    expr : |
      log_score = logits - logsumexp(logits, over=e) if scoring == "softmax" else logsigmoid(logits)
      best, expert = topk(logits if bias is None else exp(log_score) + bias, over=e, into=k)
      chosen = take(log_score, expert, over=e)
      weight = exp(chosen - logsumexp(chosen, over=k) if renormalise else chosen)
  backward : auto
  test :
    domain : {k : [1, 2]}

- op : permute
  doc : |
    Copies each token once for each of its experts, sorted by expert and then by token.

    It also returns the row of each copy, and the number of rows of each expert.
  args : (Tensor x, Tensor expert, int experts)
  output : Tensor(rows), Tensor(place), Tensor(count)
  infer_meta :
    axes : "t d, t k -> r d, t k, experts"
    sizes : {r : "t * k"}
    dtypes : {expert : [int64, int32], place : int64, count : int64}
  kernel :
    expr : |
      flat = take(take(expert, index(r) // size(k), over=t), index(r) % size(k), over=k)
      ordered, source = topk(-flat, over=r, into=r)
      rows = take(x, source // size(k), over=t)
      place = take(put(flat, index(r), source, over=r), index(t) * size(k) + index(k), over=r)
      count = sum(1, over=(t, k), by=expert, into=experts)
  backward : auto

- op : unpermute
  doc : The weighted sum of each token's rows.
  args : (Tensor rows, Tensor place, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "r d, t k, t k -> t d"
    dtypes : {place : [int64, int32], weight : [rows, accumulate]}
  kernel :
    expr : sum(take(rows, place, over=r) * weight, over=k)
  backward : auto
