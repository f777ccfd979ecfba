# Quantisers with one scale for each short block. They give the bits that torchao's do.

- op : to_mxfp8
  args : (Tensor x, int block = 32)
  output : Tensor(q), Tensor(scale)
  infer_meta :
    axes : "... g*block -> ... g*block, ... g"
    dtypes : {q : float8_e4m3fn}
  kernel :
    expr : |
      top = cast(max(abs(x), over=block), float32)
      code = where(isnan(top), 255, maximum((bitcast(top, int32) >> 23) - 8, 0))
      scale = bitcast(cast(code, uint8), float8_e8m0fnu)
      q = clamp(x / bitcast(cast(maximum(code, 1) << 23, int32), float32), -448, 448)

- op : to_mxfp4
  args : (Tensor x, int block = 32)
  output : Tensor(q), Tensor(scale)
  infer_meta :
    axes : "... g*block -> ... g*block, ... g"
    dtypes : {q : float4_e2m1fn_x2}
  kernel :
    expr : |
      top = cast(max(abs(x), over=block), float32)
      code = where(isnan(top), 255, maximum((bitcast(top, int32) >> 23) - 2, 0))
      scale = bitcast(cast(code, uint8), float8_e8m0fnu)
      q = x / bitcast(cast(maximum(code, 1) << 23, int32), float32)

- op : to_nvfp4
  args : (Tensor x, Tensor tensor_scale, int block = 16)
  optional : tensor_scale
  output : Tensor(q), Tensor(scale)
  infer_meta :
    axes : "... g*block, () -> ... g*block, ... g"
    dtypes : {q : float4_e2m1fn_x2, scale : float8_e4m3fn, tensor_scale : float32}
  kernel :
    expr : |
      outer = 1 if tensor_scale is None else maximum(tensor_scale, 2 ** -120)  # no 0 / 0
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
