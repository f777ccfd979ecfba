# The two mixers of Mamba. Each also returns its last state, from which a later call can `start`.

- op : causal_conv
  doc : Each channel has its own taps, of which the last meets the current token.
  args : (Tensor x, Tensor weight, Tensor bias, Tensor start, bool activate = false)
  output : Tensor(out), Tensor(last)
  optional : bias, start
  infer_meta :
    axes : "b d t, d w, d, b d past -> b d t, b d past"
    sizes : {past : "w - 1", p : "t + w - 1"}
  kernel :
    expr : |
      before = 0 if start is None else take(start, index(p), over=past, fill=0)
      padded = before + take(x, index(p) - size(past), over=t, fill=0)
      total = sum(take(padded, index(t) + index(w), over=p) * weight, over=w) + bias
      out = silu(total) if activate else total
      last = take(padded, size(t) + index(past), over=p)
  backward : auto

- op : selective_scan
  doc : |
    `h = exp(step * A) * h + step * u * B` and `y = (C . h + D * u) * silu(gate)`.

    `step` is `delta + delta_bias`, after a softplus if `positive`.
  args : (Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor D, Tensor gate,
    Tensor delta_bias, Tensor start, bool positive = false)
  output : Tensor(y), Tensor(last)
  optional : D, gate, delta_bias, start
  infer_meta :
    axes : "b d t, b d t, d n, b n t, b n t, d, b d t, d, b d n -> b d t, b d n"
    dtypes :
      A : &wide [u, accumulate]
      D : *wide
      delta_bias : *wide
      start : *wide
      last : accumulate
  kernel :
    expr : |
      step = softplus(delta + delta_bias) if positive else delta + delta_bias
      first = 0 if start is None else start
      h = scan(exp(step * A), step * u * B, over=t, start=first)
      mixed = sum(h * C, over=n) + (0 if D is None else D * u)
      y = mixed if gate is None else mixed * silu(gate)
      last = first if size(t) == 0 else take(h, size(t) - 1, over=t)
  backward : auto
  test :
    domain : {delta : [0.1, 1], delta_bias : [0, 0.5], A : [-2, -0.1]}
