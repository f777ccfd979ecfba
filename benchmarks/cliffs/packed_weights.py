"""A few rows times int8 or int4 weights, beside torch's own kernels for them."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from cliffs.cases import FORWARD, Case, Maker, load_ops, read_entries, verify
from measure import Row, in_turns, is_chosen

_OPS = read_entries("products.yaml")
_OUTPUTS, _INPUTS, _GROUP = 11008, 4096, 128

#: From the arguments of our op, the same call of torch's kernel. The weights are packed ahead.
_Peer = Callable[..., Callable[[], Tensor]]


def _int8(rows: int, make: Maker) -> list[Tensor]:
    w = make.integers(256, _OUTPUTS, _INPUTS, dtype=torch.uint8).view(torch.int8)
    return [make(rows, _INPUTS), w, make(_OUTPUTS)]


def _int4(rows: int, make: Maker) -> list[Tensor]:
    w = make.integers(256, _OUTPUTS, _INPUTS // 2, dtype=torch.uint8)
    return [make(rows, _INPUTS), w, *make(2, _OUTPUTS, _INPUTS // _GROUP)]


def _codes(w: Tensor) -> Tensor:
    return torch.stack([w & 15, w >> 4], -1).flatten(1)


def _plain_int4(x: Tensor, w: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    weights = _codes(w).view(*scale.shape, -1) * scale[..., None].double() + zero[..., None]
    return (x.double() @ weights.flatten(1).T).to(x.dtype)


def _torch_int8(x: Tensor, w: Tensor, scale: Tensor) -> Callable[[], Tensor]:
    return partial(torch._weight_int8pack_mm, x, w, scale)


def _torch_int4(x: Tensor, w: Tensor, scale: Tensor, zero: Tensor) -> Callable[[], Tensor]:
    packed = torch._convert_weight_to_int4pack_for_cpu(_codes(w).int(), 1)
    both = torch.stack([scale.T, (zero + 8 * scale).T], -1).contiguous()  # it takes 8 off a code
    return partial(torch._weight_int4pack_mm_for_cpu, x, packed, _GROUP, both)


def _cases(rows: int) -> Iterator[tuple[Case, _Peer]]:
    def int8(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
        return (x.double() @ w.double().T * scale).to(x.dtype)

    for name, op, plain, make, peer in (
        ("int8", "int8_linear", int8, _int8, _torch_int8),
        ("int4", "int4_linear", _plain_int4, _int4, _torch_int4),
    ):
        title = f"{rows} row(s) times {name}"
        yield Case(title, _OPS[op], plain, partial(make, rows), "bfloat16", target=0.95), peer


def packed_weights(device: str) -> Iterator[Row]:
    for case, peer in (*_cases(1), *_cases(8)):
        if device == "cpu" and is_chosen(case.label):
            (op,), (inputs, _) = (
                load_ops([(case, [FORWARD])], device),
                case.operands(device, FORWARD),
            )
            verify([op], case.plain, inputs, [])
            ours, theirs = in_turns(partial(op, *inputs), peer(*inputs))
            yield Row("products", case.label, "torch's own op", "speed", case.target, ours, theirs)
