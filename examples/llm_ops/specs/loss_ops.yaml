# A loss has one value for each row, unless it says otherwise. python/losses.py reduces them.
# Labels and advantages have named axes, since `...` would broadcast them over the rows.

- op : cross_entropy
  doc : |
    Returns the loss, and the square of the log-sum, which a z-loss scales.

    `softcap` bounds the logits unless it is 0, and `weight` has one value for each class.
  args : (Tensor logits, Tensor label, Tensor weight, int ignore_index = -100,
    float smoothing = 0.0, float softcap)
  output : Tensor(loss), Tensor(z_loss)
  optional : weight, softcap
  infer_meta :
    axes : "row n, row, n -> row, row"
    dtypes :
      label : [int64, int32]
      weight : [logits, accumulate]
      loss : accumulate
      z_loss : accumulate
  kernel :
    expr : |
      z = logits if softcap is None or softcap == 0 else softcap * tanh(logits / softcap)
      w = 1 if weight is None else weight
      total = logsumexp(z, over=n)
      own = take(w, label, over=n) * (total - take(z, label, over=n))
      spread = total * mean(w, over=n) - mean(w * z, over=n)
      smoothed = own if smoothing == 0 else (1 - smoothing) * own + smoothing * spread
      loss = where(label == ignore_index, 0, smoothed)
      z_loss = where(label == ignore_index, 0, total * total)
  backward : auto
  test :
    domain : {smoothing : [0, 0.1], softcap : [2]}

- op : relative_entropy
  doc : "One term of a KL divergence. It is 0 where `log_p` is -inf, whatever `log_q` is."
  public : false
  args : (Tensor p, Tensor log_p, Tensor log_q)
  output : Tensor(out)
  kernel :
    expr : |
      unreached = where(log_q == -inf and log_p > -inf, inf, 0)  # where `p` has underflowed
      out = where(p == 0, unreached, p * (log_p - log_q))

- op : kl_div
  doc : "`log_q` holds log-probabilities. `target` gets no gradient."
  args : (Tensor log_q, Tensor target, bool log_target = false, float eps = 1e-10)
  output : Tensor(loss)
  infer_meta :
    axes : "... n, ... n -> ..."
    dtypes : {loss : accumulate}
  kernel :
    expr : |
      t = detach(target)
      log_p = t if log_target else where(t == 0, -inf, log(maximum(t, eps)))
      loss = sum(relative_entropy(exp(t) if log_target else t, log_p, log_q), over=n)
  backward : auto

- op : jsd
  doc : |
    The generalised Jensen-Shannon divergence of two rows of log-probabilities.

    A `beta` of 0 gives the forward KL divergence, and 1 the reverse one.
  args : (Tensor log_q, Tensor log_p, float beta = 0.5)
  output : Tensor(loss)
  infer_meta :
    axes : "... n, ... n -> ..."
    dtypes : {loss : accumulate}
  kernel :
    expr : |
      # The mixture is taken relative to the larger probability, so that it cannot underflow.
      is_p = log_p > log_q
      high, low = where(is_p, log_p, log_q), where(is_p, log_q, log_p)
      gap = low - where(high == -inf, 0, high)
      share = where(is_p, 1 - beta, beta) * exp(gap)
      mixed = where(is_p, beta, 1 - beta) + share
      both = exp(high) * (where(share == 0, 0, share * gap) - mixed * log(mixed))
      forward = relative_entropy(exp(log_p), log_p, log_q)
      reverse = relative_entropy(exp(log_q), log_q, log_p)
      term = forward if beta == 0 else reverse if beta == 1 else both
      loss = sum(term, over=n)
  backward : auto
  test :
    domain : {beta : [0.5, 0, 1, 0.1], log_q : [-5, 0], log_p : [-5, 0]}

- op : tvd
  doc : The total variation distance. `q` gets no gradient.
  args : (Tensor p, Tensor q)
  output : Tensor(loss)
  infer_meta :
    axes : "... n, ... n -> ..."
    dtypes : {loss : accumulate}
  kernel :
    expr : 0.5 * sum(abs(p - detach(q)), over=n)
  backward : auto

- op : log_probability
  doc : That of each `token`, at a temperature.
  args : (Tensor logits, Tensor token, float temperature = 1.0)
  output : Tensor(out)
  infer_meta :
    axes : "b s n, b s -> b s"
    dtypes : {token : [int64, int32], out : accumulate}
  kernel :
    expr : |
      z = logits * (1 / temperature)
      out = take(z, token, over=n) - logsumexp(z, over=n)
  backward : auto

- op : distillation
  doc : The student's cross entropy, and the total variation distance from the teacher.
  args : (Tensor student, Tensor teacher, Tensor label, int ignore_index = -100)
  output : Tensor(loss), Tensor(distance)
  infer_meta :
    axes : "row n, row n, row -> row, row"
    dtypes : {label : [int64, int32], loss : accumulate, distance : accumulate}
  kernel :
    expr : |
      own = logsumexp(student, over=n) - take(student, label, over=n)
      loss = where(label == ignore_index, 0, own)
      distance = where(label == ignore_index, 0, tvd(softmax(student), softmax(teacher)))
  backward : auto

# The losses of a policy, one for each token, from its `log_probability`. With `per_sequence`, the
# tokens that `mask` keeps share one ratio to the `old` policy. `beta` scales the penalty for the
# drift from the `reference`, and `factor` corrects for the sampler. A token that `mask` drops
# may hold any value, even NaN.

- op : log_ratio
  public : false
  args : (Tensor log_p, Tensor mask, Tensor old, bool per_sequence)
  output : Tensor(out)
  optional : old
  infer_meta :
    axes : "... s, ... s, ... s -> ... s"
    dtypes : &mask {mask : bool}
  kernel :
    expr : |
      change = where(mask, log_p - (detach(log_p) if old is None else old), 0)
      shared = sum(change, over=s) / maximum(sum(mask, over=s), 1)
      out = shared if per_sequence else change

- op : policy_term
  public : false
  args : (Tensor gain, Tensor log_p, Tensor mask, Tensor reference, Tensor factor, float beta)
  output : Tensor(loss)
  optional : reference, factor
  kernel :
    expr : |
      require(beta == 0 or reference is not None, "`beta` needs a `reference`")
      drift = 0 if reference is None or beta == 0 else reference - log_p
      scaled = gain if factor is None else gain * detach(factor)
      loss = where(mask, beta * (exp(drift) - drift - 1) - scaled, 0)

- op : grpo_loss
  args : (Tensor log_p, Tensor advantage, Tensor mask, Tensor old, Tensor reference, Tensor factor,
    float low = 0.2, float high = 0.2, float most, float beta = 0.0, bool per_sequence = false)
  output : Tensor(loss)
  optional : old, reference, factor, most
  infer_meta : &policy
    axes : "b s, b, b s, b s, b s, b s -> b s"
    dtypes : *mask
  kernel :
    expr : |
      ratio = exp(log_ratio(log_p, mask, old, per_sequence))
      capped = ratio if most is None else minimum(ratio, most)
      clipped = clamp(ratio, 1 - low, 1 + high)
      # The lesser of the two gains. The ratio is chosen first, since `inf * 0` would be NaN.
      gain = where(advantage < 0, maximum(capped, clipped), minimum(capped, clipped)) * advantage
      loss = policy_term(gain, log_p, mask, reference, factor, beta)
  backward : auto
  test : &near
    domain : {log_p : [-2, -1], old : [-2, -1], reference : [-2, -1], beta : [0.1, 0]}

- op : cispo_loss
  args : (Tensor log_p, Tensor advantage, Tensor mask, Tensor old, Tensor reference, Tensor factor,
    float most = 5.0, float beta = 0.0, bool per_sequence = false)
  output : Tensor(loss)
  optional : old, reference, factor
  infer_meta : *policy
  kernel :
    expr : |
      ratio = exp(log_ratio(log_p, mask, old, per_sequence))
      gain = detach(minimum(ratio, most)) * advantage * log_p
      loss = policy_term(gain, log_p, mask, reference, factor, beta)
  backward : auto
  test : *near

- op : sapo_loss
  doc : The sign of the advantage chooses the temperature.
  args : (Tensor log_p, Tensor advantage, Tensor mask, Tensor old, Tensor reference, Tensor factor,
    float positive = 1.0, float negative = 1.05, float beta = 0.0, bool per_sequence = false)
  output : Tensor(loss)
  optional : old, reference, factor
  infer_meta : *policy
  kernel :
    expr : |
      heat = where(advantage > 0, positive, negative)
      # The gate is flat long before e^80. An infinite ratio would give a gradient of `0 * inf`.
      ratio = exp(minimum(log_ratio(log_p, mask, old, per_sequence), 80))
      gate = sigmoid(heat * (ratio - 1))
      loss = policy_term(4 / heat * gate * advantage, log_p, mask, reference, factor, beta)
  backward : auto
  test : *near

- op : vespo_loss
  doc : "`factor` is the weight of each token."
  args : (Tensor log_p, Tensor advantage, Tensor mask, Tensor factor, Tensor reference,
    float beta = 0.0)
  output : Tensor(loss)
  optional : reference
  infer_meta :
    axes : "b s, b, b s, b s, b s -> b s"
    dtypes : *mask
  kernel :
    expr : policy_term(advantage * log_p, log_p, mask, reference, factor, beta)
  backward : auto
