# Quantisers with one scale for each short block. They give the bits that torchao's do.

- op : mx_scale
  doc : The power of two that brings `top` below `2 ** (power + 1)`, and what to divide by.
  public : false
  args : (Tensor top, int power)
  output : Tensor(scale), Tensor(divisor)
  kernel :
    expr : |
      exponent = (bitcast(cast(top, float32), int32) >> 23) & 255
      code = where(isnan(top), 255, maximum(exponent - power, 0))
      scale = bitcast(cast(code, uint8), float8_e8m0fnu)
      divisor = bitcast(cast(maximum(code, 1) << 23, int32), float32)
    dtypes : [float32]

- op : to_mxfp8
  args : (Tensor x, int block = 32)
  output : Tensor(q), Tensor(scale)
  infer_meta :
    axes : "... g*block -> ... g*block, ... g"
    dtypes : {q : float8_e4m3fn, scale : float8_e8m0fnu}
  kernel :
    expr : |
      scale, divisor = mx_scale(max(abs(x), over=block), 8)
      q = clamp(x / divisor, -448, 448)
    dtypes : &quantised [float16, bfloat16, float32]

- op : to_mxfp4
  args : (Tensor x, int block = 32)
  output : Tensor(q), Tensor(scale)
  infer_meta :
    axes : "... g*block -> ... g*block, ... g"
    dtypes : {q : float4_e2m1fn_x2, scale : float8_e8m0fnu}
  kernel :
    expr : |
      scale, divisor = mx_scale(max(abs(x), over=block), 2)
      q = x / divisor
    dtypes : *quantised

- op : to_nvfp4
  args : (Tensor x, Tensor tensor_scale, int block = 16)
  optional : tensor_scale
  output : Tensor(q), Tensor(scale)
  infer_meta :
    axes : "... g*block, () -> ... g*block, ... g"
    dtypes : {q : float4_e2m1fn_x2, scale : float8_e4m3fn, tensor_scale : float32}
  kernel :
    expr : |
      outer = 1 if tensor_scale is None else tensor_scale
      scale = cast(clamp(max(abs(x), over=block) / 6 / outer, 2 ** -6, 448), float8_e4m3fn)
      q = x * (1 / outer / scale)

- op : from_mxfp8
  args : (Tensor q, Tensor scale, DataType dtype = DataType::BFLOAT16)
  output : Tensor(out)
  infer_meta :
    axes : "... g*block, ... g -> ... g*block"
    dtypes : {q : float8_e4m3fn, scale : float8_e8m0fnu, out : dtype}
  kernel :
    expr : q * scale
    dtypes : [float32]

- op : from_mxfp4
  args : (Tensor q, Tensor scale, DataType dtype = DataType::BFLOAT16)
  output : Tensor(out)
  infer_meta :
    axes : "... g*block, ... g -> ... g*block"
    dtypes : {q : float4_e2m1fn_x2, scale : float8_e8m0fnu, out : dtype}
  kernel :
    expr : q * scale
    dtypes : [float32]

- op : from_nvfp4
  args : (Tensor q, Tensor scale, Tensor tensor_scale, DataType dtype = DataType::BFLOAT16)
  optional : tensor_scale
  output : Tensor(out)
  infer_meta :
    axes : "... g*block, ... g, () -> ... g*block"
    dtypes : {q : float4_e2m1fn_x2, scale : float8_e4m3fn, tensor_scale : float32, out : dtype}
  kernel :
    expr : q * (scale if tensor_scale is None else scale * tensor_scale)
    dtypes : [float32]
