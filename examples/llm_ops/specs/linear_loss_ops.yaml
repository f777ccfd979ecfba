# The last linear layer of a model, together with a loss. None stores the logits whole.
# A loss is one number, which lets the forward compute the gradients from the same blocks.

- op : linear_cross_entropy
  doc : |
    The sum of `cross_entropy` over the rows of a linear layer, whose logits are never stored whole.

    `z_weight` scales the z-loss, and `row_weight` all that a row adds.
  args : (Tensor hidden, Tensor weight, Tensor label, Tensor bias, Tensor class_weight,
    Tensor row_weight, int ignore_index = -100, float smoothing = 0.0, float softcap,
    float z_weight = 0.0)
  output : Tensor(loss)
  optional : bias, class_weight, row_weight, softcap
  infer_meta :
    axes : "row k, n k, row, n, n, row -> ()"
    dtypes :
      label : [int64, int32]
      class_weight : [hidden, accumulate]
      row_weight : [hidden, accumulate]
      loss : accumulate
  kernel :
    expr : |
      logits = dot(hidden, weight, over=k) + bias
      own, z_loss = cross_entropy(logits, label, class_weight, ignore_index, smoothing, softcap)
      each = own if z_weight == 0 else own + z_weight * z_loss
      loss = sum(each if row_weight is None else each * row_weight, over=row)
  backward : auto
  test :
    domain : {smoothing : [0, 0.1], softcap : [2], z_weight : [0, 0.1]}

- op : linear_log_probability
  doc : Returns that of each `token`, and the entropy at its position. Both are 0 if it is ignored.
  args : (Tensor hidden, Tensor weight, Tensor token, Tensor bias, float temperature = 1.0,
    int ignore_index = -100)
  output : Tensor(log_p), Tensor(entropy)
  optional : bias
  infer_meta :
    axes : "b s k, n k, b s, n -> b s, b s"
    dtypes : {token : [int64, int32], log_p : accumulate, entropy : accumulate}
  kernel :
    expr : |
      z = (dot(hidden, weight, over=k) + bias) * (1 / temperature)
      total = logsumexp(z, over=n)
      terms = where(z == -inf, 0, exp(z - total) * (total - z))
      log_p = where(token == ignore_index, 0, take(z, token, over=n) - total)
      entropy = where(token == ignore_index, 0, sum(terms, over=n))
  backward : auto

# Distillation. The teacher gets no gradient.

- op : linear_jsd
  doc : |
    The sum over the rows that are not ignored of `soft` times `jsd` and `hard` times cross entropy.

    Only `jsd` sees the temperature. A `beta` of 0 or 1 gives the forward or reverse KL divergence.
  args : (Tensor hidden, Tensor weight, Tensor teacher_hidden, Tensor teacher_weight, Tensor label,
    Tensor bias, Tensor teacher_bias, float beta = 0.5, float temperature = 1.0, float soft = 1.0,
    float hard = 0.0, int ignore_index = -100)
  output : Tensor(loss)
  optional : bias, teacher_bias
  infer_meta :
    axes : "row k, n k, row j, n j, row, n, n -> ()"
    dtypes : {label : [int64, int32], loss : accumulate}
  kernel :
    expr : |
      logits = dot(hidden, weight, over=k) + bias
      q = logits * (1 / temperature)
      p = detach(dot(teacher_hidden, teacher_weight, over=j) + teacher_bias) * (1 / temperature)
      distance = soft * jsd(q - logsumexp(q, over=n), p - logsumexp(p, over=n), beta)
      own = 0 if hard == 0 else hard * (logsumexp(logits, over=n) - take(logits, label, over=n))
      loss = sum(where(label == ignore_index, 0, distance + own), over=row)
  backward : auto
  test :
    domain : {beta : [0.5, 0, 1]}

- op : linear_kl_div
  doc : The sum of `kl_div` over the rows, but those that `label` marks as ignored.
  args : (Tensor hidden, Tensor weight, Tensor target, Tensor label, Tensor bias,
    float temperature = 1.0, bool log_target = false, float eps = 1e-10, int ignore_index = -100)
  output : Tensor(loss)
  optional : label, bias
  infer_meta :
    axes : "row k, n k, row n, row, n -> ()"
    dtypes : {target : [hidden, accumulate], label : [int64, int32], loss : accumulate}
  kernel :
    expr : |
      z = (dot(hidden, weight, over=k) + bias) * (1 / temperature)
      each = kl_div(z - logsumexp(z, over=n), target, log_target, eps)
      loss = sum(each if label is None else where(label == ignore_index, 0, each), over=row)
  backward : auto

# Preferences. Each loss is a mean over the batch. Its second output, which has no gradient, is the
# log-probability of each sequence, and `reference` is that of the reference model. In a batch of
# pairs, the chosen sequences come first and the rejected ones follow.

- op : score_pairs
  doc : Also gives the mean cross entropy of the chosen tokens. `average` divides by the lengths.
  public : false
  args : (Tensor hidden, Tensor weight, Tensor label, Tensor bias, bool average, int ignore_index)
  output : Tensor(score), Tensor(nll)
  optional : bias
  infer_meta :
    axes : "side*b s k, n k, side*b s, n -> side*b, ()"
    sizes : {side : 2}
    dtypes : {label : [int64, int32]}
  kernel :
    expr : |
      z = dot(hidden, weight, over=k) + bias
      # By its odds against the other classes, a nearly certain token keeps its digits.
      # Its own class is only pushed down, since a whole row at -inf has NaN for a gradient.
      others = logsumexp(where(index(n) == label, detach(z - abs(z)) - 200, z), over=n)
      each = where(label == ignore_index, 0, logsigmoid(take(z, label, over=n) - others))
      total, length = sum(each, over=s), sum(label != ignore_index, over=s)
      score = total / maximum(length, 1) if average else total
      count = sum(where(index(side) == 0, length, 0), over=(side, b))
      nll = -sum(where(index(side) == 0, total, 0) / maximum(count, 1), over=(side, b))

- op : pair_loss
  public : false
  args : (Tensor reward, Tensor nll, float beta, float gamma, float smoothing, float nll_weight)
  output : Tensor(loss)
  infer_meta :
    axes : "side*b, () -> ()"
  kernel :
    expr : |
      chosen, rejected = unstack(reward, over=side)
      margin = beta * (chosen - rejected) - gamma
      pairs = mean((0 if smoothing == 0 else smoothing * margin) - logsigmoid(margin), over=b)
      loss = pairs if nll_weight == 0 else pairs + nll_weight * nll

- op : linear_dpo_loss
  doc : "`nll_weight` scales the mean cross entropy of the chosen tokens."
  args : (Tensor hidden, Tensor weight, Tensor label, Tensor reference, Tensor bias,
    float beta = 0.1, float smoothing = 0.0, float nll_weight = 0.0, int ignore_index = -100)
  output : Tensor(loss), Tensor(log_p)
  optional : reference, bias
  infer_meta :
    axes : "side*b s k, n k, side*b s, side*b, n -> (), side*b"
    dtypes : &scored
      label : [int64, int32]
      reference : [hidden, accumulate]
      loss : accumulate
      log_p : accumulate
  kernel :
    expr : |
      score, nll = score_pairs(hidden, weight, label, bias, false, ignore_index)
      loss = pair_loss(score - detach(reference), nll, beta, 0, smoothing, nll_weight)
      log_p = detach(score)
  backward : auto

- op : linear_cpo_loss
  doc : DPO with no reference, and with the cross entropy of the chosen tokens.
  args : (Tensor hidden, Tensor weight, Tensor label, Tensor bias, float beta = 0.1,
    float smoothing = 0.0, float nll_weight = 1.0, int ignore_index = -100)
  output : Tensor(loss), Tensor(log_p)
  optional : bias
  infer_meta : &pairs
    axes : "side*b s k, n k, side*b s, n -> (), side*b"
    dtypes : {label : [int64, int32], loss : accumulate, log_p : accumulate}
  kernel :
    expr : |
      loss, log_p = linear_dpo_loss(hidden, weight, label, None, bias, beta, smoothing, nll_weight,
        ignore_index)
  backward : auto

- op : linear_simpo_loss
  doc : Its log-probabilities are means over the tokens, and `gamma` is the margin to reach.
  args : (Tensor hidden, Tensor weight, Tensor label, Tensor bias, float beta = 0.1,
    float gamma = 0.5, float smoothing = 0.0, float nll_weight = 0.0, int ignore_index = -100)
  output : Tensor(loss), Tensor(log_p)
  optional : bias
  infer_meta : *pairs
  kernel :
    expr : |
      score, nll = score_pairs(hidden, weight, label, bias, true, ignore_index)
      loss = pair_loss(score, nll, beta, gamma, smoothing, nll_weight)
      log_p = detach(score)
  backward : auto

- op : linear_orpo_loss
  doc : Its log-probabilities are means over the tokens, and `beta` scales the loss of their odds.
  args : (Tensor hidden, Tensor weight, Tensor label, Tensor bias, float beta = 0.1,
    int ignore_index = -100)
  output : Tensor(loss), Tensor(log_p)
  optional : bias
  infer_meta : *pairs
  kernel :
    expr : |
      score, nll = score_pairs(hidden, weight, label, bias, true, ignore_index)
      # A sequence that is certain, or has no tokens, would have infinite odds.
      chosen, rejected = unstack(score - log(maximum(-expm1(score), 1e-12)), over=side)
      loss = nll - beta * mean(logsigmoid(chosen - rejected), over=b)
      log_p = detach(score)
  backward : auto

- op : linear_kto_loss
  doc : It needs no pairs. `kl` is an estimate of the policy's divergence from the reference.
  args : (Tensor hidden, Tensor weight, Tensor label, Tensor is_chosen, Tensor reference, Tensor kl,
    Tensor bias, float beta = 0.1, int ignore_index = -100)
  output : Tensor(loss), Tensor(log_p)
  optional : reference, kl, bias
  infer_meta :
    axes : "b s k, n k, b s, b, b, (), n -> (), b"
    dtypes : {<<: *scored, is_chosen : bool, kl : [hidden, accumulate]}
  kernel :
    expr : |
      each, entropy = linear_log_probability(hidden, weight, label, bias, 1, ignore_index)
      score = sum(each, over=s)
      reward = beta * (score - detach(reference) - detach(kl))
      loss = mean(sigmoid(where(is_chosen, -reward, reward)), over=b)
      log_p = detach(score)
  backward : auto

# A policy

- op : linear_grpo_loss
  doc : |
    The sum of `grpo_loss`, with a ratio for each token. `losses.sequence_weights` gives `share`.

    The second output has no gradient. It is the log-probability of each token that `mask` keeps.
  args : (Tensor hidden, Tensor weight, Tensor token, Tensor advantage, Tensor mask, Tensor share,
    Tensor old, Tensor reference, Tensor factor, Tensor bias, float low = 0.2, float high = 0.2,
    float most, float beta = 0.0, float temperature = 1.0)
  output : Tensor(loss), Tensor(log_p)
  optional : old, reference, factor, bias, most
  infer_meta :
    axes : "b s k, n k, b s, b, b s, b, b s, b s, b s, n -> (), b s"
    dtypes :
      token : [int64, int32]
      advantage : &wide [hidden, accumulate]
      mask : bool
      share : *wide
      old : *wide
      reference : *wide
      factor : *wide
      loss : accumulate
      log_p : accumulate
  kernel :
    expr : |
      require(beta == 0 or reference is not None, "`beta` needs a `reference`")
      kept = where(mask, token, -100)
      own, entropy = linear_log_probability(hidden, weight, kept, bias, temperature)
      before = detach(own if old is None else old)
      each = grpo_loss(own, detach(advantage), mask, before, detach(reference), factor, low, high,
        most, beta)
      loss = sum(each * detach(share), over=(b, s))
      log_p = detach(own)
  backward : auto
  test :
    domain : {old : [-2, -1], reference : [-2, -1], beta : [0.1, 0]}
