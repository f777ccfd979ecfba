- op : gated_recurrence
  args : (Tensor gate, Tensor x)
  output : Tensor(h)
  infer_meta :
    axes : "b t d, b t d -> b t d"
  kernel :
    expr : |
      z = sigmoid(gate)
      h = scan(1 - z, z * x, over=t)
  backward : auto

- op : gae
  args : (Tensor reward, Tensor value, Tensor done, float gamma = 0.99, float lam = 0.95)
  output : Tensor(advantage)
  infer_meta :
    axes : "b t, b t, b t -> b t"
  kernel :
    expr : |
      discount = where(done, 0, gamma)
      delta = reward + discount * take(value, index(t) + 1, over=t, fill=0) - value
      advantage = scan(discount * lam, delta, over=t, reverse=true)
  backward : auto

- op : selective_scan
  args : (Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C)
  output : Tensor(y)
  infer_meta :
    axes : "b d t, b d t, d n, b n t, b n t -> b d t"
  kernel :
    expr : sum(scan(exp(delta * A), delta * u * B, over=t) * C, over=n)
  backward : auto

- op : selective_scan_by_token
  args : (Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C)
  output : Tensor(y)
  infer_meta :
    axes : "b t d, b t d, d n, b t n, b t n -> b t d"
  kernel :
    expr : sum(scan(exp(delta * A), delta * u * B, over=t) * C, over=n)
  backward : auto

- op : sum_of_rows
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b t -> b t"
  kernel :
    expr : cumsum(x, over=t)

- op : sum_of_columns
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b t d -> b t d"
  kernel :
    expr : cumsum(x, over=t)

- op : scan_of_rows
  args : (Tensor a, Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b t, b t -> b t"
  kernel :
    expr : scan(a, x, over=t)

- op : scan_of_columns
  args : (Tensor a, Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b t d, b t d -> b t d"
  kernel :
    expr : scan(a, x, over=t)

- op : returns_of_rows
  args : (Tensor x, float gamma = 0.9375)
  output : Tensor(out)
  infer_meta :
    axes : "b t -> b t"
  kernel :
    expr : scan(gamma, x, over=t, reverse=true)
