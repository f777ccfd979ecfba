"""Has torch call us for an op on DTensors, through its public hook for tensor subclasses."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.distributed.tensor import DTensor

from opwright.errors import OpwrightError
from opwright.runtime.adapters.patches import described
from opwright.runtime.registry.loaded import LoadedOps

#: Each takes the positional arguments of a call. torch takes one rule, and a reload needs another.
_rules: dict[Any, Callable[[Any], Any]] = {}


def set_rule(overload: Any, rule: Callable[[Any], Any]) -> None:
    def run(_: Any, __: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        return _rules[overload](arguments)

    if overload not in _rules:
        torch.library.register_torch_dispatch(overload, DTensor, run)
    _rules[overload] = rule


def _refuse(label: str, cause: str, _: Any) -> NoReturn:
    raise OpwrightError(
        f"{label} cannot take DTensors with torch {torch.__version__}, whose internals have "
        f"changed ({cause}). Use a newer Opwright or an older torch."
    )


def refuse_dtensors(loaded: LoadedOps, error: Exception) -> None:
    for entry in loaded.entries.values():
        for overload in (each for form in entry.forms.values() for each in form):
            set_rule(overload, partial(_refuse, entry.label, described(error)))
