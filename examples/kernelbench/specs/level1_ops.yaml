# The 100 problems of KernelBench's level 1. An op's name starts with its problem's number.

- op : p1_square_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p2_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p3_batched_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "... m k, ... k n -> ... m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p4_matrix_times_column
  args : (Tensor x, Tensor column)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(x, column, over=k)
  backward : auto

- op : p5_matrix_times_scalar
  args : (Tensor x, float factor = 3.14)
  output : Tensor(out)
  kernel :
    expr : x * factor
  backward : auto

- op : p6_long_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p7_short_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p8_irregular_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p9_tall_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p10_product_of_3d
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "... k, k n -> ... n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p11_product_of_4d
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "... k, k n -> ... n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p12_diagonal_times_matrix
  args : (Tensor diagonal, Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "m, m n -> m n"
  kernel :
    expr : diagonal * x
  backward : auto

- op : p13_symmetric_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p14_upper_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : where(index(n) >= index(m), dot(a, b, over=k), 0)
  backward : auto

- op : p15_lower_product
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, k n -> m n"
  kernel :
    expr : where(index(n) <= index(m), dot(a, b, over=k), 0)
  backward : auto

- op : p16_product_a_transposed
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "k m, k n -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p17_product_b_transposed
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "m k, n k -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p18_product_both_transposed
  args : (Tensor a, Tensor b)
  output : Tensor(out)
  infer_meta :
    axes : "k m, n k -> m n"
  kernel :
    expr : dot(a, b, over=k)
  backward : auto

- op : p19_relu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : relu(x)
  backward : auto

- op : p20_leaky_relu
  args : (Tensor x, float slope = 0.01)
  output : Tensor(out)
  kernel :
    expr : where(x > 0, x, slope * x)
  backward : auto

- op : p21_sigmoid
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : sigmoid(x)
  backward : auto

- op : p22_tanh
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : tanh(x)
  backward : auto

- op : p23_softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : exp(x - logsumexp(x, over=n))
  backward : auto

- op : p24_log_softmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : x - logsumexp(x, over=n)
  backward : auto

- op : p25_swish
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x * sigmoid(x)
  backward : auto

- op : p26_gelu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : gelu(x)
  backward : auto

- op : p27_selu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : 1.0507009873554805 * where(x > 0, x, 1.6732632423543772 * expm1(x))
  backward : auto

- op : p28_hard_sigmoid
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : clamp(x / 6 + 0.5, 0, 1)
  backward : auto

- op : p29_softplus
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : softplus(x)
  backward : auto

- op : p30_softsign
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : x / (1 + abs(x))
  backward : auto

- op : p31_elu
  args : (Tensor x, float alpha = 1.0)
  output : Tensor(out)
  kernel :
    expr : where(x > 0, x, alpha * expm1(x))
  backward : auto

- op : p32_hard_tanh
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : clamp(x, -1, 1)
  backward : auto

- op : p33_batch_norm
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c, c -> b c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(b, h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(b, h, w)) + 1e-5) * weight + bias
  backward : auto

- op : p34_instance_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(h, w)) + 1e-5)
  backward : auto

- op : p35_group_norm
  args : (Tensor x, Tensor weight, Tensor bias, int groups = 8)
  output : Tensor(out)
  infer_meta :
    axes : "b groups*c h w, groups*c, groups*c -> b groups*c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(c, h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(c, h, w)) + 1e-5) * weight + bias
  backward : auto

- op : p36_rms_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c h w"
  kernel :
    expr : x / sqrt(mean(x ** 2, over=c) + 1e-5)
  backward : auto

- op : p37_frobenius_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c h w"
  kernel :
    expr : x / sqrt(sum(x ** 2, over=(b, c, h, w)))
  backward : auto

- op : p38_l1_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : x / mean(abs(x), over=n)
  backward : auto

- op : p39_l2_norm
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... n -> ... n"
  kernel :
    expr : x / sqrt(sum(x ** 2, over=n))
  backward : auto

- op : p40_layer_norm
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c h w, c h w -> b c h w"
  kernel :
    expr : |
      centred = x - mean(x, over=(c, h, w))
      out = centred * rsqrt(mean(centred ** 2, over=(c, h, w)) + 1e-5) * weight + bias
  backward : auto

- op : p41_max_pool1d
  args : (Tensor x, int width = 8, int stride = 1, int padding = 4, int dilation = 3)
  output : Tensor(out)
  infer_meta :
    axes : "b c t -> b c o"
    sizes :
      r : width
      o : "(t + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
  kernel :
    expr : |
      window = take(x, index(o) * stride + index(r) * dilation - padding, over=t, fill=-inf)
      out = max(window, over=r)
  backward : auto

- op : p42_max_pool2d
  args : (Tensor x, int width = 4, int stride = 1, int padding = 1, int dilation = 1)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c i j"
    sizes :
      r : width
      s : width
      i : "(h + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
      j : "(w + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
  kernel :
    expr : |
      rows = take(x, index(i) * stride + index(r) * dilation - padding, over=h, fill=-inf)
      window = take(rows, index(j) * stride + index(s) * dilation - padding, over=w, fill=-inf)
      out = max(window, over=(r, s))
  backward : auto

- op : p43_max_pool3d
  args : (Tensor x, int width = 3, int stride = 2, int padding = 1, int dilation = 3)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w -> b c o i j"
    sizes :
      q : width
      r : width
      s : width
      o : "(d + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
      i : "(h + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
      j : "(w + 2 * padding - dilation * (width - 1) - 1) // stride + 1"
  kernel :
    expr : |
      planes = take(x, index(o) * stride + index(q) * dilation - padding, over=d, fill=-inf)
      rows = take(planes, index(i) * stride + index(r) * dilation - padding, over=h, fill=-inf)
      window = take(rows, index(j) * stride + index(s) * dilation - padding, over=w, fill=-inf)
      out = max(window, over=(q, r, s))
  backward : auto

- op : p44_mean_pool1d
  args : (Tensor x, int width = 8, int stride = 1, int padding = 4)
  output : Tensor(out)
  infer_meta :
    axes : "b c t -> b c o"
    sizes :
      r : width
      o : "(t + 2 * padding - width) // stride + 1"
  kernel :
    expr : |
      window = take(x, index(o) * stride + index(r) - padding, over=t, fill=0)
      out = mean(window, over=r)
  backward : auto

- op : p45_mean_pool2d
  args : (Tensor x, int width = 11, int stride = 11, int padding = 0)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w -> b c i j"
    sizes :
      r : width
      s : width
      i : "(h + 2 * padding - width) // stride + 1"
      j : "(w + 2 * padding - width) // stride + 1"
  kernel :
    expr : |
      rows = take(x, index(i) * stride + index(r) - padding, over=h, fill=0)
      window = take(rows, index(j) * stride + index(s) - padding, over=w, fill=0)
      out = mean(window, over=(r, s))
  backward : auto

- op : p46_mean_pool3d
  args : (Tensor x, int width = 3, int stride = 2, int padding = 1)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w -> b c o i j"
    sizes :
      q : width
      r : width
      s : width
      o : "(d + 2 * padding - width) // stride + 1"
      i : "(h + 2 * padding - width) // stride + 1"
      j : "(w + 2 * padding - width) // stride + 1"
  kernel :
    expr : |
      planes = take(x, index(o) * stride + index(q) - padding, over=d, fill=0)
      rows = take(planes, index(i) * stride + index(r) - padding, over=h, fill=0)
      window = take(rows, index(j) * stride + index(s) - padding, over=w, fill=0)
      out = mean(window, over=(q, r, s))
  backward : auto

- op : p47_middle_sum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : sum(x, over=m)
  backward : auto

- op : p48_middle_mean
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : mean(x, over=m)
  backward : auto

- op : p49_middle_max
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : max(x, over=m)
  backward : auto

- op : p50_conv2d
  args : (Tensor x, Tensor weight, Tensor bias)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c r s, n -> b n i j"
  kernel :
    expr : conv2d(x, weight, stride=4, padding_h=2, padding_w=2) + bias
  backward : auto

- op : p51_middle_argmax
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : argmax(x, over=m)

- op : p52_middle_argmin
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : argmin(x, over=m)

- op : p53_middle_min
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "b m n -> b n"
  kernel :
    expr : min(x, over=m)
  backward : auto

- op : p54_conv3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, n c q r s -> b n o i j"
  kernel :
    expr : conv3d(x, weight)
  backward : auto

- op : p55_conv2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c r s -> b n i j"
  kernel :
    expr : conv2d(x, weight)
  backward : auto

- op : p56_conv2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c r s -> b n i j"
  kernel :
    expr : conv2d(x, weight)
  backward : auto

- op : p57_transposed2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c n r s -> b n i j"
  kernel :
    expr : transposed2d(x, weight)
  backward : auto

- op : p58_transposed3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, c n q r s -> b n o i j"
  kernel :
    expr : transposed3d(x, weight)
  backward : auto

- op : p59_conv3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, n c q r s -> b n o i j"
  kernel :
    expr : conv3d(x, weight)
  backward : auto

- op : p60_conv3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, n c q r s -> b n o i j"
  kernel :
    expr : conv3d(x, weight)
  backward : auto

- op : p61_transposed3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, c n q r s -> b n o i j"
  kernel :
    expr : transposed3d(x, weight)
  backward : auto

- op : p62_conv2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c r s -> b n i j"
  kernel :
    expr : conv2d(x, weight)
  backward : auto

- op : p63_conv2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c r s -> b n i j"
  kernel :
    expr : conv2d(x, weight)
  backward : auto

- op : p64_transposed1d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, c n r -> b n o"
  kernel :
    expr : transposed1d(x, weight)
  backward : auto

- op : p65_transposed2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c n r s -> b n i j"
  kernel :
    expr : transposed2d(x, weight)
  backward : auto

- op : p66_conv3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, n c q r s -> b n o i j"
  kernel :
    expr : conv3d(x, weight)
  backward : auto

- op : p67_conv1d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, n c r -> b n o"
  kernel :
    expr : conv1d(x, weight)
  backward : auto

- op : p68_transposed3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, c n q r s -> b n o i j"
  kernel :
    expr : transposed3d(x, weight)
  backward : auto

- op : p69_transposed2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c n r s -> b n i j"
  kernel :
    expr : transposed2d(x, weight)
  backward : auto

- op : p70_transposed3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, c n q r s -> b n o i j"
  kernel :
    expr : transposed3d(x, weight)
  backward : auto

- op : p71_transposed2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c n r s -> b n i j"
  kernel :
    expr : transposed2d(x, weight)
  backward : auto

- op : p72_transposed3d
  args : (Tensor x, Tensor weight, int g = 4)
  output : Tensor(out)
  infer_meta :
    axes : "b g*c d h w, g*c n q r s -> b g*n o i j"
  kernel :
    expr : transposed3d(x, weight, stride=2, padding_d=1, padding_h=2, padding_w=3, extra=1)
  backward : auto

- op : p73_transposed3d
  args : (Tensor x, Tensor weight, int g = 4)
  output : Tensor(out)
  infer_meta :
    axes : "b g*c d h w, g*c n q r s -> b g*n o i j"
  kernel :
    expr : transposed3d(x, weight, stride=2, padding_d=1, padding_h=1, padding_w=1)
  backward : auto

- op : p74_transposed1d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, c n r -> b n o"
  kernel :
    expr : transposed1d(x, weight, dilation=3)
  backward : auto

- op : p75_transposed2d
  args : (Tensor x, Tensor weight, int g = 4)
  output : Tensor(out)
  infer_meta :
    axes : "b g*c h w, g*c n r s -> b g*n i j"
  kernel :
    expr : transposed2d(x, weight, stride_h=2, stride_w=3, padding_h=1, padding_w=2, dilation_h=2)
  backward : auto

- op : p76_conv1d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, n c r -> b n o"
  kernel :
    expr : conv1d(x, weight, stride=3, dilation=4)
  backward : auto

- op : p77_transposed3d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, c n q r s -> b n o i j"
  kernel :
    expr : transposed3d(x, weight, stride=2, padding_d=1, padding_h=1, padding_w=1, dilation=2)
  backward : auto

- op : p78_transposed2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c n r s -> b n i j"
  kernel :
    expr : transposed2d(x, weight, padding_h=1, padding_w=3)
  backward : auto

- op : p79_transposed1d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, c n r -> b n o"
  kernel :
    expr : transposed1d(x, weight, stride=2, padding=1, dilation=2)
  backward : auto

- op : p80_conv2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c r s -> b n i j"
  kernel :
    expr : conv2d(x, weight, padding_h=2, padding_w=4, dilation_h=2, dilation_w=3)
  backward : auto

- op : p81_transposed2d
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c n r s -> b n i j"
  kernel :
    expr : transposed2d(x, weight, stride_h=5, stride_w=5, padding_h=1, padding_w=1, dilation_h=2, dilation_w=2)
  backward : auto

- op : p82_depthwise
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c 1 r s -> b c i j"
  kernel :
    expr : depthwise(x, weight)
  backward : auto

- op : p83_depthwise
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c 1 r s -> b c i j"
  kernel :
    expr : depthwise(x, weight)
  backward : auto

- op : p84_depthwise
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c 1 r s -> b c i j"
  kernel :
    expr : depthwise(x, weight)
  backward : auto

- op : p85_depthwise
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c 1 r s -> b c i j"
  kernel :
    expr : depthwise(x, weight)
  backward : auto

- op : p86_separable
  args : (Tensor x, Tensor weight, Tensor mix)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c 1 r s, n c 1 1 -> b n i j"
  kernel :
    expr : dot(depthwise(x, weight, padding=1), mix, over=c)
  backward : auto

- op : p87_pointwise
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c 1 1 -> b n h w"
  kernel :
    expr : dot(x, weight, over=c)
  backward : auto

- op : p88_tanh_gelu
  args : (Tensor x)
  output : Tensor(out)
  kernel :
    expr : 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))
  backward : auto

- op : p89_cumsum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... t -> ... t"
  kernel :
    expr : cumsum(x, over=t)
  backward : auto

- op : p90_cumprod
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... t -> ... t"
  kernel :
    expr : cumprod(x, over=t)
  backward : auto

- op : p91_reverse_cumsum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... t -> ... t"
  kernel :
    expr : cumsum(x, over=t, reverse=true)
  backward : auto

- op : p92_exclusive_cumsum
  args : (Tensor x)
  output : Tensor(out)
  infer_meta :
    axes : "... t -> ... t"
  kernel :
    expr : cumsum(take(x, index(t) - 1, over=t, fill=0), over=t)
  backward : auto

- op : p93_masked_cumsum
  args : (Tensor x, Tensor mask)
  output : Tensor(out)
  infer_meta :
    axes : "... t, ... t -> ... t"
    dtypes : {mask : bool}
  kernel :
    expr : cumsum(x * mask, over=t)
  backward : auto

- op : p94_mse_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n -> ()"
  kernel :
    expr : mean((x - target) ** 2, over=(b, n))
  backward : auto

- op : p95_cross_entropy
  args : (Tensor x, Tensor label)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b -> ()"
    dtypes : {label : int64}
  kernel :
    expr : mean(logsumexp(x, over=n) - take(x, label, over=n), over=b)
  backward : auto

- op : p96_huber_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n -> ()"
  kernel :
    expr : |
      gap = abs(x - target)
      out = mean(where(gap < 1, 0.5 * gap ** 2, gap - 0.5), over=(b, n))
  backward : auto

- op : p97_attention
  args : (Tensor query, Tensor key, Tensor value)
  output : Tensor(out)
  infer_meta :
    axes : "... q d, ... s d, ... s e -> ... q e"
  kernel :
    expr : |
      z = dot(query, key, over=d) / sqrt(size(d))
      out = dot(exp(z - logsumexp(z, over=s)), value, over=s)
  backward : auto

- op : p98_kl_div_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n -> ()"
  kernel :
    expr : mean(sum(where(target > 0, target * (log(target) - log(x)), 0), over=n), over=b)
  backward : auto

- op : p99_triplet_loss
  args : (Tensor anchor, Tensor positive, Tensor negative)
  output : Tensor(out)
  infer_meta :
    axes : "b n, b n, b n -> ()"
  kernel :
    expr : |
      near = sqrt(sum((anchor - positive + 1e-6) ** 2, over=n))
      far = sqrt(sum((anchor - negative + 1e-6) ** 2, over=n))
      out = mean(relu(near - far + 1), over=b)
  backward : auto

- op : p100_hinge_loss
  args : (Tensor x, Tensor target)
  output : Tensor(out)
  infer_meta :
    axes : "b n, n -> ()"
  kernel :
    expr : mean(relu(1 - x * target), over=(b, n))
  backward : auto

# The convolutions that the problems call

- op : conv1d
  public : false
  args : (Tensor x, Tensor weight, int stride = 1, int dilation = 1)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, n c r -> b n o"
    sizes :
      o : "(t - dilation * (r - 1) - 1) // stride + 1"
  kernel :
    expr : |
      window = take(x, index(o) * stride + index(r) * dilation, over=t)
      out = dot(window, weight, over=(c, r))

- op : conv2d
  public : false
  args : (Tensor x, Tensor weight, int stride = 1, int padding_h = 0, int padding_w = 0,
    int dilation_h = 1, int dilation_w = 1)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, n c r s -> b n i j"
    sizes :
      i : "(h + 2 * padding_h - dilation_h * (r - 1) - 1) // stride + 1"
      j : "(w + 2 * padding_w - dilation_w * (s - 1) - 1) // stride + 1"
  kernel :
    expr : |
      rows = take(x, index(i) * stride + index(r) * dilation_h - padding_h, over=h, fill=0)
      window = take(rows, index(j) * stride + index(s) * dilation_w - padding_w, over=w, fill=0)
      out = dot(window, weight, over=(c, r, s))

- op : conv3d
  public : false
  args : (Tensor x, Tensor weight)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, n c q r s -> b n o i j"
    sizes :
      o : "d - q + 1"
      i : "h - r + 1"
      j : "w - s + 1"
  kernel :
    expr : |
      planes = take(x, index(o) + index(q), over=d)
      rows = take(planes, index(i) + index(r), over=h)
      window = take(rows, index(j) + index(s), over=w)
      out = dot(window, weight, over=(c, q, r, s))

- op : transposed1d
  public : false
  args : (Tensor x, Tensor weight, int stride = 1, int padding = 0, int dilation = 1)
  output : Tensor(out)
  infer_meta :
    axes : "b c t, c n r -> b n o"
    sizes :
      o : "(t - 1) * stride - 2 * padding + dilation * (r - 1) + 1"
  kernel :
    expr : |
      at = index(o) + padding - index(r) * dilation
      window = where(at % stride == 0, take(x, at // stride, over=t, fill=0), 0)
      out = dot(window, weight, over=(c, r))

- op : transposed2d
  public : false
  args : (Tensor x, Tensor weight, int stride_h = 1, int stride_w = 1, int padding_h = 0,
    int padding_w = 0, int dilation_h = 1, int dilation_w = 1)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c n r s -> b n i j"
    sizes :
      i : "(h - 1) * stride_h - 2 * padding_h + dilation_h * (r - 1) + 1"
      j : "(w - 1) * stride_w - 2 * padding_w + dilation_w * (s - 1) + 1"
  kernel :
    expr : |
      at = index(i) + padding_h - index(r) * dilation_h
      rows = where(at % stride_h == 0, take(x, at // stride_h, over=h, fill=0), 0)
      at = index(j) + padding_w - index(s) * dilation_w
      window = where(at % stride_w == 0, take(rows, at // stride_w, over=w, fill=0), 0)
      out = dot(window, weight, over=(c, r, s))

- op : transposed3d
  doc : Each axis of the result is longer by `extra`, which is torch's `output_padding`.
  public : false
  args : (Tensor x, Tensor weight, int stride = 1, int padding_d = 0, int padding_h = 0,
    int padding_w = 0, int dilation = 1, int extra = 0)
  output : Tensor(out)
  infer_meta :
    axes : "b c d h w, c n q r s -> b n o i j"
    sizes :
      o : "(d - 1) * stride - 2 * padding_d + dilation * (q - 1) + 1 + extra"
      i : "(h - 1) * stride - 2 * padding_h + dilation * (r - 1) + 1 + extra"
      j : "(w - 1) * stride - 2 * padding_w + dilation * (s - 1) + 1 + extra"
  kernel :
    expr : |
      at = index(o) + padding_d - index(q) * dilation
      planes = where(at % stride == 0, take(x, at // stride, over=d, fill=0), 0)
      at = index(i) + padding_h - index(r) * dilation
      rows = where(at % stride == 0, take(planes, at // stride, over=h, fill=0), 0)
      at = index(j) + padding_w - index(s) * dilation
      window = where(at % stride == 0, take(rows, at // stride, over=w, fill=0), 0)
      out = dot(window, weight, over=(c, q, r, s))

- op : depthwise
  public : false
  args : (Tensor x, Tensor weight, int padding = 0)
  output : Tensor(out)
  infer_meta :
    axes : "b c h w, c 1 r s -> b c i j"
    sizes :
      i : "h + 2 * padding - r + 1"
      j : "w + 2 * padding - s + 1"
  kernel :
    expr : |
      rows = take(x, index(i) + index(r) - padding, over=h, fill=0)
      window = take(rows, index(j) + index(s) - padding, over=w, fill=0)
      out = sum(window * weight, over=(r, s))
