"""The problems of KernelBench's level 1 that need no product, window or scan, at 16M elements.

They are written anew from their names and their maths. As there, only the forward pass counts.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cliffs.cases import FORWARD, Case, Maker, chosen_rows, read_entries, with_mean
from measure import Row
from passes import Function

_OPS = read_entries("kernelbench.yaml")
_MATRIX, _IMAGES, _STACK = (1024, 16384), (16, 64, 128, 128), (16, 1024, 1023)

Inputs = Callable[[Maker], Sequence[Tensor]]


def _normal(*shapes: Sequence[int]) -> Inputs:
    return lambda make: [make(*shape) for shape in shapes]


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


_ROWS, _IMAGE, _MIDDLE = _normal(_MATRIX), _normal(_IMAGES), _normal(_STACK)
_AFFINE, _PAIR = _normal(_IMAGES, [64], [64]), _normal(_MATRIX, _MATRIX)

#: By the problem's number there: its op, the same in torch, and its inputs.
_PROBLEMS: dict[int, tuple[str, Function, Inputs]] = {
    4: ("matrix_times_column", lambda x, column: x @ column, _normal([128, 2**17], [2**17, 1])),
    5: ("matrix_times_scalar", lambda x: x * 3.14, _ROWS),
    12: ("diagonal_times_matrix", lambda d, x: d[:, None] * x, _normal([4096], [4096, 4096])),
    19: ("relu", lambda x: x.relu(), _ROWS),
    20: ("leaky_relu", functional.leaky_relu, _ROWS),
    21: ("sigmoid", lambda x: x.sigmoid(), _ROWS),
    22: ("tanh", lambda x: x.tanh(), _ROWS),
    23: ("softmax", lambda x: x.softmax(1), _ROWS),
    24: ("log_softmax", lambda x: x.log_softmax(1), _ROWS),
    25: ("swish", functional.silu, _ROWS),
    26: ("gelu", functional.gelu, _ROWS),
    27: ("selu", functional.selu, _ROWS),
    28: ("hard_sigmoid", functional.hardsigmoid, _ROWS),
    29: ("softplus", functional.softplus, _ROWS),
    30: ("softsign", functional.softsign, _ROWS),
    31: ("elu", functional.elu, _ROWS),
    32: ("hard_tanh", functional.hardtanh, _ROWS),
    33: ("batch_norm", lambda x, w, b: functional.batch_norm(x, None, None, w, b, True), _AFFINE),
    34: ("instance_norm", functional.instance_norm, _IMAGE),
    35: ("group_norm", lambda x, w, b: functional.group_norm(x, 8, w, b), _AFFINE),
    36: ("rms_norm", lambda x: x / (x.square().mean(1, keepdim=True) + 1e-5).sqrt(), _IMAGE),
    37: ("frobenius_norm", lambda x: x / torch.linalg.vector_norm(x), _IMAGE),
    38: ("l1_norm", lambda x: x / x.abs().mean(1, keepdim=True), _ROWS),
    39: ("l2_norm", lambda x: x / torch.linalg.vector_norm(x, dim=1, keepdim=True), _ROWS),
    40: (
        "layer_norm",
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        _normal(_IMAGES, _IMAGES[1:], _IMAGES[1:]),
    ),
    47: ("middle_sum", lambda x: x.sum(1), _MIDDLE),
    48: ("middle_mean", lambda x: x.mean(1), _MIDDLE),
    49: ("middle_max", lambda x: x.amax(1), _MIDDLE),
    51: ("middle_argmax", lambda x: x.argmax(1), _MIDDLE),
    52: ("middle_argmin", lambda x: x.argmin(1), _MIDDLE),
    53: ("middle_min", lambda x: x.amin(1), _MIDDLE),
    88: ("tanh_gelu", _tanh_gelu, _ROWS),
    94: ("mse_loss", functional.mse_loss, _PAIR),
    95: (
        "cross_entropy",
        functional.cross_entropy,
        lambda make: [make(4096, 4096), make.integers(4096, 4096)],
    ),
    96: ("huber_loss", functional.smooth_l1_loss, _PAIR),
    98: (
        "kl_div_loss",
        lambda x, target: functional.kl_div(x.log(), target, reduction="batchmean"),
        lambda make: [each.softmax(-1) for each in _PAIR(make)],
    ),
    99: (
        "triplet_loss",
        functional.triplet_margin_loss,
        _normal(*[(4096, 4096)] * 3),
    ),
    100: (
        "hinge_loss",
        lambda x, target: (1 - x * target).clamp(min=0).mean(),
        lambda make: [make(4096, 4096), make(4096).sign()],
    ),
}

CASES = [
    Case(f"{number} {name}", _OPS[name], plain, make_inputs, target=0.85)
    for number, (name, plain, make_inputs) in _PROBLEMS.items()
]


def kernelbench(device: str) -> Iterator[Row]:
    rows = chosen_rows("KernelBench", CASES, device, [FORWARD])
    return with_mean("KernelBench", rows, 1.4)
