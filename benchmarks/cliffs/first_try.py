"""Formulas whose loops, layouts or dtypes are easy to compile badly."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from cliffs.cases import (
    BOTH,
    COMPILED,
    EAGER,
    Case,
    Maker,
    chosen_rows,
    load_ops,
    read_entries,
    run_passes,
)
from measure import Row, gained_bytes, is_chosen

_OPS = read_entries("first_try.yaml")
_ELEMENTS = 2**22
_LIVE, _POSITIONS = 100, 2048
_GROUP = 128


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


def _routed(make: Maker) -> list[Tensor]:
    slot = torch.randperm(4096, device=make.device).view(1024, 4)
    return [make(4096, 1024), slot, make(1024, 4)]


def _tables() -> Iterator[Case]:
    yield Case(
        "combine_experts",
        _OPS["combine_experts"],
        lambda y, slot, prob: (y[slot] * prob[..., None]).sum(1),
        _routed,
        builtin=lambda y, slot, prob: functional.embedding_bag(
            slot, y, mode="sum", per_sample_weights=prob
        ),
    )
    for dtype in ("float32", "bfloat16"):
        yield Case(
            "embedding",
            _OPS["embedding"],
            lambda table, ids: functional.embedding(ids, table),
            lambda make: [make(16384, 1024), make.integers(16384, 2048)],
            dtype,
        )


def _image(make: Maker) -> Tensor:
    return make(8, 128, 64, 64).contiguous(memory_format=torch.channels_last)


def _layouts() -> Iterator[Case]:
    yield Case(
        "transposed sum", _OPS["row_sum"], lambda x: x.sum(-1), lambda make: [make(2048, 2048).T]
    )
    yield Case(
        "transposed rms_norm",
        _OPS["rms_norm"],
        _rms_norm,
        lambda make: [make(2048, 2048).T, make(2048)],
    )
    yield Case(
        "channels-last mean",
        _OPS["average_pool"],
        lambda x: x.mean((2, 3)),
        lambda make: [_image(make)],
    )
    yield Case(
        "channels-last channel_norm",
        _OPS["channel_norm"],
        lambda x, w: x * torch.rsqrt((x * x).mean(1, keepdim=True) + 1e-6) * w[:, None, None],
        lambda make: [_image(make), make(128)],
    )
    yield Case(
        "channels-last group_norm",
        _OPS["group_norm"],
        lambda x, weight, bias: functional.group_norm(x, 32, weight, bias),
        lambda make: [_image(make), make(128), make(128)],
    )
    yield Case(
        "matrix times a column",
        _OPS["matmul"],
        lambda x, w: x @ w,
        lambda make: [make(1024, 4096), make(4096, 1)],
    )


def _bytes(make: Maker, *sizes: int) -> Tensor:
    return make.integers(256, *sizes, dtype=torch.uint8)


def _words(make: Maker, *sizes: int) -> Tensor:
    return make.integers(2**32, *sizes).to(torch.int32)


def _in_fp8(dtype: torch.dtype, make: Maker) -> list[Tensor]:
    return [make(2048, 2048).to(dtype), make(2048)]


def _from_int4(w: Tensor, scale: Tensor) -> Tensor:
    codes = torch.stack([w & 15, w >> 4], -1).view(*scale.shape, -1)
    return ((codes.to(scale.dtype) - 8) * scale[..., None]).flatten(1)


def _from_gptq(w: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=w.device)
    codes = ((w[:, None] >> shifts[:, None]) & 15).view(-1, _GROUP, w.shape[1])
    return ((codes - zero[:, None]) * scale[:, None]).flatten(0, 1)


def _from_awq(w: Tensor, zero: Tensor, scale: Tensor) -> Tensor:
    shifts = w.new_tensor([0, 16, 4, 20, 8, 24, 12, 28])
    codes, zeros = (((each[..., None] >> shifts) & 15).flatten(1) for each in (w, zero))
    return ((codes.view(len(zero), _GROUP, -1) - zeros[:, None]) * scale[:, None]).flatten(0, 1)


def _dequantising() -> Iterator[Case]:
    for name in ("e4m3fn", "e5m2"):
        yield Case(
            f"dequantise {name}",
            _OPS["from_fp8"],
            lambda w, scale: w.to(scale.dtype) * scale[:, None],
            partial(_in_fp8, getattr(torch, f"float8_{name}")),
        )
    yield Case(
        "dequantise int4",
        _OPS["from_int4"],
        _from_int4,
        lambda make: [_bytes(make, 2048, 1024), make(2048, 16)],
    )
    yield Case(
        "dequantise GPTQ",
        _OPS["from_gptq"],
        _from_gptq,
        lambda make: [
            _words(make, 256, 2048),
            make.integers(16, 16, 2048, dtype=torch.int32),
            make(16, 2048),
        ],
    )
    yield Case(
        "dequantise AWQ",
        _OPS["from_awq"],
        _from_awq,
        lambda make: [_words(make, 2048, 256), _words(make, 16, 256), make(16, 2048)],
    )


def _lengths(make: Maker, batch: int) -> Tensor:
    return torch.full([batch], _LIVE, device=make.device)


def _live_attention(query: Tensor, key: Tensor, value: Tensor, length: Tensor) -> Tensor:
    live = key[:, :, :_LIVE], value[:, :, :_LIVE]
    return functional.scaled_dot_product_attention(query[:, :, None], *live)[:, :, 0]


def _causal_softmax(x: Tensor) -> Tensor:
    positions = torch.arange(x.shape[-1], device=x.device)
    return x.masked_fill(positions > positions[:, None], -torch.inf).softmax(-1)


def _masks() -> Iterator[Case]:
    """The peer knows the length, and takes only the live part."""
    yield Case(
        "masked sum",
        _OPS["live_sum"],
        lambda x, length: x[:, :_LIVE].sum(1),
        lambda make: [make(32, _POSITIONS, 256), _lengths(make, 32)],
    )
    yield Case(
        "masked logsumexp",
        _OPS["live_logsumexp"],
        lambda x: x[:, :_LIVE].logsumexp(-1),
        lambda make: [make(4096, _POSITIONS)],
    )
    yield Case(
        "masked attention",
        _OPS["live_attention"],
        _live_attention,
        lambda make: [make(4, 16, 128), *make(2, 4, 16, _POSITIONS, 128), _lengths(make, 4)],
    )
    yield Case(
        "causal mask", _OPS["causal_softmax"], _causal_softmax, lambda make: [make(4, 1024, 1024)]
    )


def _shifted_sum(x: Tensor, taps: Tensor) -> Tensor:
    padded, length = functional.pad(x, (3, 0)), x.shape[-1]
    first, *rest = (padded[..., 3 - w : 3 - w + length] * taps[:, w, None] for w in range(4))
    return sum(rest, first)


def _conv1d(x: Tensor, taps: Tensor) -> Tensor:
    return functional.conv1d(x, taps.flip(-1)[:, None], padding=3, groups=len(taps))[..., :-3]


def _windows() -> Iterator[Case]:
    for name, make_inputs in (
        ("convolution", lambda make: [make(4, 1024, 1024), make(1024, 4)]),
        ("channels-last convolution", lambda make: [make(4, 1024, 1024).mT, make(1024, 4)]),
    ):
        yield Case(name, _OPS["causal_convolution"], _shifted_sum, make_inputs, builtin=_conv1d)
    yield Case(
        "strided convolution",
        _OPS["strided_convolution"],
        lambda x, taps: functional.conv1d(x, taps[:, None], stride=2, groups=len(taps)),
        lambda make: [make(4, 128, 8192), make(128, 4)],
    )
    yield Case(
        "strided mean pool",
        _OPS["mean_pool"],
        lambda x: functional.avg_pool2d(x, 3, 2),
        lambda make: [make(8, 32, 129, 129)],
    )


def _indices() -> Iterator[Case]:
    yield Case(
        "scales by index // 128",
        _OPS["group_scale"],
        lambda x, scale: x * scale.repeat_interleave(128, 1),
        lambda make: [make(1024, 4096), make(1024, 32)],
    )
    yield Case(
        "table[i, j]",
        _OPS["lookup"],
        lambda table, i, j: table[i, j],
        lambda make: [make(256, 4096), make.integers(256, 2**20), make.integers(4096, 2**20)],
    )


def _merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
    lse = torch.logaddexp(a_lse, b_lse)
    merged = a * (a_lse - lse).exp()[..., None] + b * (b_lse - lse).exp()[..., None]
    return merged.to(a.dtype), lse


def _states(make: Maker) -> list[Tensor]:
    return [each for _ in range(2) for each in (make(512, 32, 128), make(512, 32).float())]


def _rows_of_width(width: int) -> Iterator[Case]:
    rows = _ELEMENTS // width
    yield Case(
        f"rms_norm on rows of {width}",
        _OPS["rms_norm"],
        _rms_norm,
        lambda make: [make(rows, width), make(width)],
    )
    yield Case(
        f"softmax on rows of {width}",
        _OPS["softmax"],
        lambda x: x.softmax(-1),
        lambda make: [make(rows, width)],
    )


def _short_rows() -> Iterator[Case]:
    for width in (3, 8, 32, 128):
        yield from _rows_of_width(width)
    for dtype in ("float32", "bfloat16"):
        yield Case("merge_attention", _OPS["merge_attention"], _merge, _states, dtype)
        yield Case(
            "sum_experts",
            _OPS["sum_experts"],
            lambda x, weight: (x * weight[..., None]).sum(-2),
            lambda make: [make(256, 4, 4096), make(256, 4)],
            dtype,
        )


def _functions() -> Iterator[Case]:
    yield Case(
        "elu of positives",
        _OPS["elu"],
        functional.elu,
        lambda make: [make(_ELEMENTS).abs() + 0.01],
    )
    for name in ("elu", "softplus", "gelu"):
        yield Case(name, _OPS[name], getattr(functional, name), lambda make: [make(_ELEMENTS)])


def _quantised_products() -> Iterator[Case]:
    yield Case(
        "int8 product",
        _OPS["int8_linear"],
        lambda x, w, scale: functional.linear(x, w.to(x.dtype)) * scale,
        lambda make: [make(1, 4096), _bytes(make, 4096, 4096).view(torch.int8), make(4096)],
    )
    yield Case(
        "int4 product",
        _OPS["int4_linear"],
        lambda x, w, scale: functional.linear(x, _from_int4(w, scale)),
        lambda make: [make(1, 4096), _bytes(make, 4096, 2048), make(4096, 32)],
    )


_PRODUCTS = [
    replace(case, target=0.333)
    for case in (
        Case(
            "matmul",
            _OPS["matmul"],
            lambda x, w: x @ w,
            lambda make: [make(512, 1024), make(1024, 1024)],
        ),
        Case(
            "linear",
            _OPS["linear"],
            lambda x, w: x @ w.T,
            lambda make: [make(512, 1024), make(1024, 1024)],
        ),
    )
]

CASES = [
    *(
        *_tables(),
        *_layouts(),
        *_dequantising(),
        *_masks(),
        *_windows(),
        *_indices(),
        *_short_rows(),
    ),
    *(*_functions(), *_quantised_products(), *_PRODUCTS),
]


def _scratch_memory(case: Case) -> Row:
    """What both passes store besides their results, against the inputs and the output."""
    inputs, grads = case.operands("cpu", BOTH)
    work = partial(run_passes, load_ops([(case, [BOTH])], "cpu")[0], inputs, grads)
    results = sum(each.nbytes for each in work())
    scratch = max(gained_bytes(work) - results, 1)
    own = sum(each.nbytes for each in (*inputs, *grads))
    return Row("scratch memory", case.label, "its tensors", "cost", 1, [scratch], [own], "B")


def first_try(device: str) -> Iterator[Row]:
    yield from chosen_rows("first try", CASES, device, modes=(EAGER, COMPILED))
    for case in _PRODUCTS:
        if device == "cpu" and is_chosen(case.label, "memory", EAGER):
            yield _scratch_memory(case)
