"""The formula language's functions in torch's ops, in the forms that suit Inductor."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)
#: As in vector_math.h, from the highest term down.
_TANH_SERIES = (-0.00571704023, 0.0206505831, -0.0537434969, 0.133314913, -0.333332839, 1.0)


def _tanh(x: Tensor) -> Tensor:
    """Inductor's own is a library call that takes twice as long."""
    if x.dtype != torch.float32:
        return torch.tanh(x)
    square = x * x
    series = square * _TANH_SERIES[0] + _TANH_SERIES[1]
    for term in _TANH_SERIES[2:]:
        series = series * square + term
    far = 1 - 2 / (torch.exp2(x.abs() * (2 * _LOG2_E)) + 1)
    return torch.where(square < 0.625**2, x * series, torch.where(x < 0, -far, far))


Functions = dict[str, Callable[..., Tensor]]

#: Those that `torch` lacks under the same name, or defines otherwise.
_EVERYWHERE: Functions = {
    "equal": torch.eq,
    "clamp": lambda x, low, high: torch.minimum(torch.maximum(x, low), high),
}
_ON_CPU: Functions = {
    **_EVERYWHERE,
    "tanh": _tanh,
    # Inductor's own forms of these two have no correct digit near 0.
    "atanh": lambda x: (torch.log1p(x) - torch.log1p(-x)) / 2,
    "expm1": lambda x: _tanh(x / 2) * (torch.exp(x) + 1),
}
#: Inductor gives an `exp` that is used twice a loop body of its own, and one body without a half
#: type halves the step of the whole kernel. The product's error stays far below a half's rounding.
_ON_CPU_FOR_HALVES: Functions = {
    **_ON_CPU,
    "exp": lambda x: torch.exp2(x * _LOG2_E),
    "sigmoid": lambda x: torch.reciprocal(torch.exp2(x * -_LOG2_E) + 1),
}


def traced_function(name: str, dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    """For a kernel of that dtype. Its arguments have the dtype that the kernel computes in."""
    on_cpu = _ON_CPU_FOR_HALVES if dtype in (torch.float16, torch.bfloat16) else _ON_CPU
    return (on_cpu if device.type == "cpu" else _EVERYWHERE).get(name) or getattr(torch, name)
