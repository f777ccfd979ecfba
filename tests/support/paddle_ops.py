"""The ops of the recorded sharding cases in plain torch, with Paddle's attribute names."""

import torch

from support import layers


def _reduction(function):
    return lambda x, axis, keepdim: [function(x, axis or list(range(x.dim())), keepdim)]


def _lookup(ids, weight, start_index=0, **_):
    rows = ids - start_index
    return (rows[..., None] == torch.arange(len(weight))).double() @ weight


def _layer_norm(x, scale, bias, epsilon, begin_norm_axis):
    rows = x.flatten(begin_norm_axis)
    out = layers.layer_norm(x, scale, bias, epsilon, begin_norm_axis)
    return [out, rows.mean(-1), rows.var(-1, correction=0)]


def _reshape(x, shape):
    return [x.reshape([x.shape[dim] if size == 0 else size for dim, size in enumerate(shape)])]


def _slice(x, axes, starts, ends, infer_flags, decrease_axis):
    for axis, start, end in zip(axes, starts, ends, strict=True):
        x = torch.ops.aten.slice(x, axis, start, end)
    return [x.squeeze(decrease_axis) if decrease_axis else x]


def _split(x, sections, axis):
    rest = x.shape[axis] - sum(sections) - 1
    return [x.split([rest if size == -1 else size for size in sections], axis)]


def _attention(q, k, v, _, mask, causal, **__):
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) + (0 if mask is None else mask)
    if causal:
        scores = scores - 1e4 * torch.ones(scores.shape[-2:]).triu(1)
    shares = scores.softmax(-1)
    return [torch.einsum("bhqk,bkhd->bqhd", shares, v), shares, scores.logsumexp(-1)]


def _rotary(*tensors, use_neox_rotary_style, time_major, rotary_emb_base):
    return layers.rotary(*tensors, use_neox_rotary_style, time_major, rotary_emb_base)


def _cross_entropy(x, label, soft_label, use_softmax, ignore_index, axis, **_):
    return layers.cross_entropy(x, label, soft_label, use_softmax, True, ignore_index, axis)


def _scale(x, scale, bias, bias_after_scale):
    return [x * scale + bias if bias_after_scale else (x + bias) * scale]


_POINTWISE = {
    **{name: getattr(torch, name) for name in ("cos", "sin", "exp", "rsqrt", "add", "multiply")},
    **{name: getattr(torch, name) for name in ("divide", "bitwise_not", "bitwise_and", "where")},
    "silu": torch.nn.functional.silu,
    "elementwise_pow": torch.pow,
    "swiglu": layers.swiglu,
    "equal": torch.eq,
    "not_equal": torch.ne,
}
OPS = {
    **{name: lambda *xs, f=function: [f(*xs)] for name, function in _POINTWISE.items()},
    "matmul": lambda *xs, **attrs: [layers.matmul(*xs, **attrs)],
    "fused_gemm_epilogue": layers.gemm_epilogue,
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "max": _reduction(torch.amax),
    "softmax": lambda x, axis: [x.softmax(axis)],
    "layer_norm": _layer_norm,
    "rms_norm": lambda x, scale, epsilon: [layers.rms_norm(x, scale, epsilon), x.pow(2).mean(-1)],
    "embedding": lambda ids, weight, **attrs: [_lookup(ids, weight, **attrs)],
    "c_embedding": lambda weight, ids, **attrs: [_lookup(ids, weight, **attrs)],
    "transpose": lambda x, perm: [x.permute(perm)],
    "reshape": _reshape,
    "concat": lambda x, axis: [torch.cat(x, axis)],
    "split": _split,
    "split_with_num": lambda x, num, axis: [x.chunk(num, axis)],
    "slice": _slice,
    "cast": lambda x, dtype: [x.to(getattr(torch, dtype))],
    "scale": _scale,
    "cross_entropy_with_softmax": _cross_entropy,
    "flash_attn": _attention,
    "fused_rotary_position_embedding": _rotary,
}


def values_for(op, specs, attrs):
    """Quarters, which add up exactly in every dtype."""

    def make(position, spec):
        if spec is None or isinstance(spec, list):
            return spec and [make(position, each) for each in spec]
        ends = {
            ("embedding", 0): lambda: specs[1].shape[0],
            ("c_embedding", 1): lambda: specs[0].shape[0],
            ("fused_rotary_position_embedding", 5): lambda: 2,
            ("bitwise_not", 0): lambda: 9,
            ("bitwise_and", position): lambda: 9,
        }
        if op == "cross_entropy_with_softmax" and not attrs["soft_label"]:
            ends[op, 1] = lambda: specs[0].shape[attrs["axis"]]
        if (op, position) in ends:
            return torch.randint(ends[op, position](), spec.shape)
        values = torch.randint(1, 9, spec.shape).double() / 4
        if op == "fused_gemm_epilogue":
            return values - 1.25  # so that relu has something to cut
        return values > 1 if (op, position) == ("where", 0) else values

    return [make(*pair) for pair in enumerate(specs)]
