"""The formula language's functions in torch's ops, in the forms that suit Inductor."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_LOG2_E = math.log2(math.e)
# Polynomials in the square of x, from the highest term down. The first is that of vector_math.h,
# and the others are a minimax fit of erf(x) / x up to where erf rounds to 1.
_TANH = (-0.00571704023, 0.0206505831, -0.0537434969, 0.133314913, -0.333332839, 1.0)
_ERF_ABOVE = (2.05008321e-6, 0.000284883917, 0.00376565869, 0.0527488518, 0.190407405, 1.12837915)
_ERF_BELOW = (3.80917355e-5, 0.00116254612, 0.0149692996, 0.114109504, 0.50207691, 1.0)


def _polynomial(x: Tensor, terms: Sequence[float]) -> Tensor:
    total = x * terms[0] + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def _tanh(x: Tensor) -> Tensor:
    """Right to 2 ulps. Inductor's own is a library call that takes twice as long."""
    if x.dtype != torch.float32:
        return torch.tanh(x)
    square, far = x * x, 1 - 2 / (torch.exp2(x.abs() * (2 * _LOG2_E)) + 1)
    near = x * _polynomial(square, _TANH)
    return torch.where(square < 0.625**2, near, torch.where(x < 0, -far, far))


def _erf(x: Tensor) -> Tensor:
    """Right to 7 ulps."""
    if x.dtype != torch.float32:
        return torch.erf(x)
    square = x * x
    near = x * (_polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW))
    return torch.where(square > 3.92**2, x, near).clamp(-1, 1)


Functions = dict[str, Callable[..., Tensor]]

#: Those that `torch` lacks under the same name, or defines otherwise.
_EVERYWHERE: Functions = {
    "equal": torch.eq,
    "clamp": lambda x, low, high: torch.minimum(torch.maximum(x, low), high),
}
_ON_CPU: Functions = {
    **_EVERYWHERE,
    "tanh": _tanh,
    # Inductor's own forms of these three have no correct digit near 0.
    "erf": _erf,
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


#: Each comparison's name in torch, and that of the one which takes the sides in the other order.
COMPARISONS = {
    "equal": ("eq", "eq"),
    "not_equal": ("ne", "ne"),
    "less": ("lt", "gt"),
    "less_equal": ("le", "ge"),
    "greater": ("gt", "lt"),
    "greater_equal": ("ge", "le"),
}


def compare(name: str, left: Tensor | float, right: Tensor | float, *, in_backward: bool) -> Tensor:
    """In a form that is computed again in the backward, since Inductor is slow to store a mask.

    torch saves a mask that both passes share if its inputs have more than four times its bytes. So
    a number stays one, and a backward writes two tensors the other way round.
    """
    is_turned = not isinstance(left, Tensor) or (in_backward and isinstance(right, Tensor))
    function: Callable[..., Tensor] = getattr(torch, COMPARISONS[name][is_turned])
    return function(right, left) if is_turned else function(left, right)
