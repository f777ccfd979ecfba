- op : sample
  doc : |
    Draws a token from each row. A `temperature` of 0 gives the likeliest one.

    It keeps the best `top_k` tokens, or all if that is 0, and of those the fewest whose
    probabilities reach `top_p`.
  args : (Tensor logits, float temperature = 1.0, int top_k = 0, float top_p = 1.0)
  output : Tensor(token)
  infer_meta :
    axes : "... n -> ..."
    sizes : {kept : "(min(top_k, n) - 1) % n + 1"}
  kernel :
    expr : |
      require(temperature >= 0 and top_k >= 0, "`temperature` and `top_k` cannot be negative")
      require(0 < top_p <= 1, "`top_p` must be above 0 and at most 1")
      best, candidate = topk(logits, over=n, into=kept)
      z = best * (1 / temperature)
      p = exp(z - logsumexp(z, over=kept))
      noisy = z - log(-log(uniform(over=(..., kept))))
      drawn = argmax(where(top_p == 1 or cumsum(p, over=kept) - p < top_p, noisy, -inf), over=kept)
      token = take(candidate, 0 if temperature == 0 else drawn, over=kept)
