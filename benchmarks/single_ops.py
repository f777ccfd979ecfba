"""The cost of a call, single ops beside ATen's, and the bandwidth of a formula."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from formulas import library
from measure import Row, in_turns
from passes import Function

_UNARY = {"exp": torch.exp, "silu": functional.silu, "gelu": functional.gelu}
_BINARY = {"add": torch.add, "multiply": torch.mul}
_SIDES = {"4K": 64, "256K": 512, "4M": 2048}


def _custom_mul() -> Function:
    def multiply(x: Tensor, y: Tensor) -> Tensor:
        return x * y

    op = torch.library.custom_op("bench::multiply", multiply, mutates_args=())
    op.register_autograd(
        lambda context, grad: tuple(grad * each for each in context.saved_tensors[::-1]),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


def calls(device: str) -> Iterator[Row]:
    import opwright_ops as ops

    functions = ops.multiply, torch.mul, _custom_mul()
    for case, requires_grad in (("no gradient", False), ("recording a gradient", True)):
        x, y = (torch.randn(8, device=device, requires_grad=requires_grad) for _ in range(2))
        torch.testing.assert_close(ops.multiply(x, y), x * y)
        ours, built_in, custom = in_turns(*(partial(each, x, y) for each in functions))
        yield Row("call on 8 elements", case, "torch.mul", "cost", 1.25, ours, built_in)
        yield Row("call on 8 elements", case, "custom_op", "cost", 1, ours, custom)


def _layouts(x: Tensor, y: Tensor, is_binary: bool) -> dict[str, tuple[Tensor, ...]]:
    if not is_binary:
        return {"contiguous": (x,), "broadcast": (x[0].expand_as(x),), "transposed": (x.T,)}
    return {
        "contiguous": (x, y),
        "broadcast row": (x, y[0]),
        "broadcast column": (x, y[0, :, None]),
        "transposed": (x.T, y.T),
        "one transposed": (x, y.T),
    }


def single(device: str) -> Iterator[Row]:
    import opwright_ops as ops

    for size, dtype in product(_SIDES, ("float32", "bfloat16")):
        x, y = torch.randn(
            2, _SIDES[size], _SIDES[size], device=device, dtype=getattr(torch, dtype)
        )
        for name, theirs in (*_BINARY.items(), *_UNARY.items()):
            assert callable(theirs)
            for layout, inputs in _layouts(x, y, name in _BINARY).items():
                ours, peer = partial(getattr(ops, name), *inputs), partial(theirs, *inputs)
                torch.testing.assert_close(ours(), peer())
                mine, aten = in_turns(ours, peer)
                yield Row(
                    "single op",
                    f"{name}, {layout}, {size} {dtype}",
                    "ATen",
                    "speed",
                    0.95,
                    mine,
                    aten,
                )


def bandwidth(device: str) -> Iterator[Row]:
    """Each reads 256 MB and writes as much. The system must first clear a new tensor's memory."""
    x, target = torch.ones(2**26, device=device), torch.zeros(2**26, device=device)
    assert bool((library().decay(x) == 1.5).all() and (library().decay_(target) == 1).all())
    in_place, copy, fresh, fresh_copy = in_turns(
        partial(library().decay_, target),
        partial(target.copy_, x),
        partial(library().decay, x),
        lambda: torch.empty_like(x).copy_(x),
        rounds=11,
    )
    title = "formula on 256 MB"
    yield Row(title, "in place", "copy_", "speed", 0.85, in_place, copy)
    yield Row(title, "both into a new tensor", "copy_", "speed", 0.85, fresh, fresh_copy)
    yield Row(title, "ours alone into a new tensor", "copy_", "speed", 0, fresh, copy)
