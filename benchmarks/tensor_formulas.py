"""What a tensor formula costs for a call, and in memory."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from formulas import library
from measure import Row, gained_bytes, in_turns
from passes import both_passes, outputs


def _peak_memory(name: str, *shapes: Sequence[int]) -> Row:
    function = getattr(library(), name)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grads = [torch.randn_like(each) for each in outputs(function, inputs)]
    needed = sum(each.nbytes for each in (*inputs, *grads, *both_passes(function, inputs, grads)))
    peak = gained_bytes(partial(both_passes, function, inputs, grads))
    peak += sum(each.nbytes for each in (*inputs, *grads))
    return Row("peak memory", f"{name} formula", "its tensors", "cost", 1.05, [peak], [needed], "B")


def tensor_formulas(device: str) -> Iterator[Row]:
    if device != "cpu":
        return
    for case, requires_grad in (("no gradient", False), ("recording a gradient", True)):
        x, weight = (torch.randn(shape, requires_grad=requires_grad) for shape in ([1, 64], [64]))
        ours, peer = in_turns(
            *(partial(each, x, weight) for each in (library().rms_norm, torch.mul))
        )
        yield Row("norm of one short row", case, "torch.mul", "cost", 1.5, ours, peer)
    yield _peak_memory("rms_norm", (4096, 4096), (4096,))
    yield _peak_memory("layer_norm", (4096, 4096), (4096,), (4096,))
    yield _peak_memory("softmax", (4096, 4096))
