"""Runs a function on shards, and lists what the ranks send."""

import torch
from torch.distributed.tensor import Partial, Replicate
from torch.utils._python_dispatch import TorchDispatchMode

from support.nested import tensors_in
from support.tensors import assert_same
from support.threaded_mesh import on_threads, spread

R, P = Replicate(), Partial()


class Traffic(TorchDispatchMode):
    """Lists each collective, with the number of elements that this rank gives it."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.distributed.tensor.DTensor in types:
            return NotImplemented
        name = func.name().partition("::")[2]
        if func.namespace == "_c10d_functional" and not name.startswith(("wait", "_wrap")):
            self.sent.append((name, args[0].numel()))
        return func(*args, **kwargs or {})


def run(function, inputs, placements, ranks=2, **tolerance):
    """Checks values and gradients. Returns the results' placements, and each pass's traffic."""
    expected = tensors_in(function(*inputs))
    grads = [torch.randn_like(each) for each in expected if each.requires_grad]

    def differentiated(results, given, grads):
        leaves = [each for each in given if each.requires_grad]
        used = [each for each in results if each.requires_grad]
        return torch.autograd.grad(used, leaves, grads) if grads else ()

    def on_rank(mesh):
        given = [spread(x, mesh, [at]) for x, at in zip(inputs, placements, strict=True)]
        with Traffic() as forward:
            results = tensors_in(function(*given))
        places = [each.placements[0] for each in results]
        duals = [R if each.placements == (P,) else each.placements[0] for each in results]
        placed = [spread(grad, mesh, [at]) for grad, at in zip(grads, duals, strict=False)]
        with Traffic() as backward:
            results += differentiated(results, given, placed)
        assert_same([each.full_tensor() for each in results], expected, **tolerance)
        return places, forward.sent, backward.sent

    expected += differentiated(expected, inputs, grads)
    return on_threads((ranks,), on_rank)[0]
