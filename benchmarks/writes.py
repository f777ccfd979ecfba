"""Ops that write to their arguments: rows of a cache, and an optimizer's step."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product

import torch
from torch import Tensor

from formulas import library
from measure import Row, in_turns

_WIDTH, _SLOTS, _STEPS = 1024, 16_384, 20
# The parameters of SmolLM2-135M: its embedding, its last norm, and 30 layers.
_LAYER = [(576,), (576,), *[(576, 576), (192, 576)] * 2, (1536, 576), (1536, 576), (576, 1536)]
_SMOL_LM = [(49_152, 576), (576,), *_LAYER * 30]


@torch.library.custom_op("peer::write_rows", mutates_args=["cache"])
def _peer_write_rows(cache: Tensor, rows: Tensor, slots: Tensor) -> None:
    cache.index_copy_(0, slots, rows)


def _writing(function: Callable[..., object], memory: Tensor, compiled: bool) -> Callable[[], None]:
    """If `memory` has three dims, the cache is a strided view of it."""

    def write(memory: Tensor, rows: Tensor, slots: Tensor) -> None:
        function(memory[:, 1] if memory.dim() == 3 else memory, rows, slots)

    rows, slots = (
        torch.randn(4, _WIDTH).to(memory),
        torch.tensor([9, 0, 4000, 17]).to(memory.device),
    )
    work = partial(torch.compile(write, dynamic=False) if compiled else write, memory, rows, slots)
    work()
    assert torch.equal(memory[slots, 1] if memory.dim() == 3 else memory[slots], rows)
    return work


def _cache_writes(device: str) -> Iterator[Row]:
    ops = library()
    forms = {"mutates": ops.write_rows, "inplace": ops.with_rows_}
    for form, strided, compiled in product(forms, (False, True), (False, True)):
        torch.compiler.reset()
        row = (2, _WIDTH) if strided else (_WIDTH,)
        slots = _SLOTS // (1 + strided)
        small, theirs, large = (torch.zeros(n * slots, *row, device=device) for n in (1, 1, 10))
        ours, peer, larger = in_turns(
            _writing(forms[form], small, compiled),
            _writing(_peer_write_rows, theirs, compiled),
            _writing(forms[form], large, compiled),
        )
        case = f"{form}, {'strided, ' * strided}{'compiled' if compiled else 'eager'}"
        yield Row("4 rows of a 64 MB cache", case, "custom_op", "cost", 1.2, ours, peer)
        yield Row("4 rows of a 640 MB cache", case, "64 MB", "cost", 1.1, larger, ours)


def _adamw(device: str, dtype: torch.dtype) -> Row:
    ops = library()
    ours = [torch.randn(shape, device=device, dtype=dtype) for shape in _SMOL_LM]
    theirs, grads = [each.clone() for each in ours], list(map(torch.randn_like, ours))
    for each, grad in zip(theirs, grads, strict=True):
        each.grad = grad
    optimizer, steps = torch.optim.AdamW(theirs, fused=True), count(1)
    m, v = (list(map(torch.zeros_like, ours)) for _ in range(2))

    def step() -> None:
        ops.adamw(ours, grads, m, v, next(steps))

    for number in range(_STEPS):
        torch._foreach_mul_(grads, (-1.25, 0.75, -1.0)[number % 3])
        step()
        optimizer.step()
    # In bfloat16, a rounding that falls the other way is a whole step.
    rtol, atol = (0.02, 4e-3) if dtype.itemsize < 4 else (None, None)
    torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol)
    own, peer = in_turns(step, optimizer.step, rounds=15)
    case = str(dtype).removeprefix("torch.")
    return Row("AdamW on SmolLM2", case, "fused=True", "speed", 1, own, peer)


def writes(device: str) -> Iterator[Row]:
    if device == "cpu":  # one of the two has only a CPU kernel
        yield from _cache_writes(device)
    yield from (_adamw(device, dtype) for dtype in (torch.float32, torch.bfloat16))
