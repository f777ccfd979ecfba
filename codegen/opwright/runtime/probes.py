"""For each patch of torch, a program that goes wrong without it. None needs our C++ runtime.

`adapters/probing.py` runs this module with the names of some probes. Each returns whether its
results are right.
"""

import json
import sys
import uuid
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.adapters import compiler_internals, patches, shared_memory
from opwright.runtime.adapters.probing import ANSWER

# torch's disk caches then know none of these ops.
_NAMESPACE = f"opwright_probe_{uuid.uuid4().hex}"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")


def _op(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, kernel, "CPU")
    _library.impl(name, fake, "Meta")
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def _compiled(function: Callable[..., Any], *, is_cached: bool = False) -> Callable[..., Any]:
    options: dict[str, Any] = {"fx_graph_cache": is_cached, "compile_threads": 1}
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def _agrees(function: Callable[..., Any], *makers: Callable[[], list[Tensor]]) -> bool:
    """Whether it gives and writes the same when compiled, for each list of arguments in turn."""
    compiled = _compiled(function)
    for make in makers:
        found, expected = ([*f(*(given := make())), *given] for f in (compiled, function))
        if not all(map(torch.equal, found, expected)):
            return False
    return True


def _numbers() -> list[Tensor]:
    return [torch.arange(64.0)]


@torch.library.custom_op(f"{_NAMESPACE}::reverse", mutates_args=["target"])
def _reverse(target: Tensor, source: Tensor) -> None:
    for at in range(len(target)):
        target[at] = source[-1 - at]


def cache_keys() -> bool:
    scale = _op("scale(Tensor x, float by) -> Tensor", torch.mul, torch.mul)
    slopes, current = [], [0.0]
    torch.library.register_autograd(scale, lambda _, grad: (scale(grad, *current), None))
    for slope in (2.0, 3.0):
        torch.compiler.reset()
        current[0] = slope
        compiler_internals.tag_compile_caches(_NAMESPACE, slope.__repr__)
        x = torch.ones((), requires_grad=True)
        _compiled(lambda x: scale(x, 1.0), is_cached=True)(x).backward()
        slopes.append(x.grad)
    return slopes == [2, 3]


def equal_calls() -> bool:
    numbers = count()
    draw = _op("draw(Tensor x) -> Tensor", lambda x: x + next(numbers), torch.clone)
    compiler_internals.never_merge(draw)
    # torch merges calls in a graph that has a backward, unless it returns their results.
    function = _compiled(lambda x, y: (draw(x) - draw(x)) * y)
    return bool(function(torch.ones(1), torch.ones(1, requires_grad=True)) != 0)


def call_order() -> bool:
    calls: list[int] = []

    def record(x: Tensor, number: int) -> Tensor:
        calls.append(number)
        return x[:1].clone()

    send = _op("send(Tensor x, int number) -> Tensor", record, lambda x, _: x.new_empty(1))
    grow = _op("grow(Tensor x, int times) -> Tensor", Tensor.repeat, Tensor.repeat)
    compiler_internals.keep_every_call(send, is_compiled=True)

    def function(x: Tensor) -> tuple[Tensor, ...]:
        # To save memory, Inductor would be done with one large tensor before it makes the other.
        first, second = grow(x, 2000), grow(x, 1000)
        return send(first, 0), send(second, 1), send(first, 2), send(second, 3)

    _compiled(function)(torch.ones(8))
    return calls == [0, 1, 2, 3]


def overlaps() -> bool:
    def function(target: Tensor, source: Tensor, other: Tensor) -> list[Tensor]:
        before = other + 1
        _reverse(target, source)
        return [before * other]

    def overlapping() -> list[Tensor]:
        return [(x := torch.zeros(6))[:4], torch.ones(4), x[2:]]

    return _agrees(function, lambda: [torch.zeros(4), torch.ones(4), torch.zeros(4)], overlapping)


def copies() -> bool:
    def function(x: Tensor) -> list[Tensor]:
        _reverse(x, x.clone())
        return []

    def saving(x: Tensor, state: Tensor) -> Tensor:
        total = (x * state.clone()).sum()
        state.add_(1)
        return total

    x = torch.ones(3, requires_grad=True)
    (grad,) = torch.autograd.grad(_compiled(saving)(x, torch.zeros(3)), x)
    return _agrees(function, _numbers) and not grad.any()


def scatters() -> bool:
    def function(x: Tensor, positions: Tensor) -> list[Tensor]:
        x.copy_(x.index_put((positions,), x))
        return []

    return _agrees(function, lambda: [*_numbers(), torch.arange(64).flip(0)])


def views() -> bool:
    def function(x: Tensor) -> list[Tensor]:
        x[1:].copy_(x.flip(0)[:-1])
        return []

    return _agrees(function, _numbers)


def local_views() -> bool:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor

    from opwright.runtime.distributed import gathered
    from opwright.runtime.distributed.read_only import ReadOnlyLocal
    from opwright.runtime.distributed.recording import simulated_world

    gathered.guard_from_local()
    with simulated_world(2):
        local = ReadOnlyLocal.of(torch.ones(2), ())
        whole = DTensor.from_local(local, init_device_mesh("cpu", (2,)))
        return isinstance(whole, gathered.GatheredView)


def _fault(patch: patches.Patch) -> str:
    try:
        is_right = globals()[patch.name]()
    except Exception as error:
        return patch.failure or f"its probe raised {patches.described(error)}"
    return patch.failure or ("" if is_right else "its probe gave a wrong result")


if __name__ == "__main__":
    shared_memory.protect_writes(_NAMESPACE)
    for chosen in (each for each in patches.PATCHES if each.name in sys.argv[1:]):
        print(ANSWER + json.dumps([chosen.name, _fault(chosen)]), flush=True)
