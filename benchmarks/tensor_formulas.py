"""What a tensor formula costs for a call, and in memory. layers.py times its kernels."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from formulas import library
from measure import Row, in_turns
from passes import both_passes, outputs


def _resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _peak_memory(name: str, *shapes: Sequence[int]) -> Row:
    """What the process gains at its peak, so that a kernel's own buffers count too."""
    function = getattr(library(), name)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    grads = [torch.randn_like(each) for each in outputs(function, inputs)]
    needed = sum(each.nbytes for each in (*inputs, *grads, *both_passes(function, inputs, grads)))
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _resident_bytes("VmRSS")
    both_passes(function, inputs, grads)
    peak = _resident_bytes("VmHWM") - before + sum(each.nbytes for each in (*inputs, *grads))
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
