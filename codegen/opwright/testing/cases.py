"""The call that a check is at, and the code that repeats it."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwright.base.names import python_name
from opwright.project import Project
from opwright.runtime.calling.values import tensors_in
from opwright.spec.model import Op
from opwright.testing.evaluator.bits import FLOAT4, packed_names
from opwright.testing.samples import Sample
from opwright.testing.tensors import widest

_MOST_PRINTED = 64


@dataclass(frozen=True, slots=True)
class Backward:
    #: The arguments that require a gradient.
    inputs: Sequence[str]
    #: For each of the op's outputs its gradient, a list of them, or None.
    seeds: Sequence[Any]


@dataclass(frozen=True, slots=True)
class Case:
    sample: Sample
    in_place: bool = False
    backward: Backward | None = None
    #: Whether its values were chosen to be equal to something, so that they must not be nudged.
    is_exact: bool = False
    #: Whether it has ties, at which an index or a gradient may go to any of the equal elements.
    has_ties: bool = False


def _literal(value: Tensor) -> str:
    options = f"dtype={value.dtype}" + f', device="{value.device}"' * (not value.is_cpu)
    if not value.numel():
        return f"torch.empty({list(value.shape)}, {options})"
    data = value.detach().to(torch.bool if value.dtype == torch.bool else widest(value.dtype))
    text = f"torch.tensor({data.tolist()}, {options})"
    if value.is_contiguous() and not value.storage_offset():
        return text
    room = value.untyped_storage().nbytes() // value.element_size()
    layout = f"{list(value.shape)}, {list(value.stride())}, {value.storage_offset()}"
    return f"torch.zeros({room}, {options}).as_strided({layout}).copy_({text})"


class _Speller:
    """Spells values as Python code. Large tensors go into a file."""

    def __init__(self) -> None:
        self.saved: list[Tensor] = []

    def __call__(self, value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self, value))}]"
        if not isinstance(value, Tensor):
            return repr(str(value) if isinstance(value, torch.device) else value)
        if value.numel() <= _MOST_PRINTED and 0 not in value.stride():
            return _literal(value)
        self.saved.append(value.detach())
        return f"_saved[{len(self.saved) - 1}]"

    def loading(self) -> Iterator[str]:
        if self.saved:
            with tempfile.NamedTemporaryFile(
                prefix="opwright-", suffix=".pt", delete=False
            ) as file:
                torch.save(self.saved, file)
            listed = ", ".join(
                f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in self.saved
            )
            yield f"_saved = torch.load({file.name!r})  # {listed}"


def named_tensors(name: str, value: Any) -> list[tuple[str, Tensor]]:
    """Return each tensor of an argument or an output, after the code that picks it."""
    if isinstance(value, list | tuple):
        return [(f"{name}[{at}]", x) for at, x in enumerate(value) if x is not None]
    return [(name, value)] if isinstance(value, Tensor) else []


def _backward_lines(
    case: Case, shown: Sequence[int], call: str, spell: Callable[[Any], str]
) -> Iterator[str]:
    """`shown` has the outputs that `call` returns."""
    assert case.backward
    inputs = [
        text
        for name in case.backward.inputs
        for text, _ in named_tensors(python_name(name), case.sample[name])
    ]
    seeds: dict[str, Tensor] = {}
    for place, at in enumerate(shown):
        result = f"_results[{place}]" if len(shown) > 1 else "_results"
        seeds.update(named_tensors(result, case.backward.seeds[at]))
    yield from (f"{each}.requires_grad_()" for each in inputs)
    yield f"_results = {call}"
    yield f"_seeds = {spell(list(seeds.values()))}"
    listed = f"[{', '.join(seeds)}], [{', '.join(inputs)}]"
    yield f"torch.autograd.grad({listed}, _seeds, materialize_grads=True)"


def spelt(case: Case, op: Op, project: Project) -> str:
    """Return a program whose last line is the call."""
    form, spell = op.forms[1] if case.in_place else op.invoked_form, _Speller()
    lines = [f"{python_name(name)} = {spell(value)}" for name, value in case.sample.items()]
    given = (
        python_name(n) for n in sorted(packed_names(op)) if torch.is_tensor(case.sample.get(n))
    )
    lines += (f"{name} = {name}.view({FLOAT4})" for name in given)
    function = (
        f"_ops.{form.wrapper}"
        if form.wrapper
        else f"torch.ops.{project.namespace}.{form.torch_name}"
    )
    call = f"{function}({', '.join(map(python_name, case.sample))})"
    shown = op.visible_outputs if form.wrapper else range(len(op.declared_outputs))
    lines.append("torch.manual_seed(0)")
    has_backward = case.backward and tensors_in([case.backward.seeds[at] for at in shown])
    lines += _backward_lines(case, shown, call, spell) if has_backward else [call]
    is_usual = project.specs == project.root / project.settings.specs
    more = f", specs={str(project.specs.resolve())!r}" * (not is_usual)
    more += ", allow_missing=True" * project.allow_missing
    opening = [
        "import opwright, torch",
        *["from math import inf, nan"] * any("inf" in x or "nan" in x for x in lines),
        f"_ops = opwright.load({str(project.root.resolve())!r}, {project.package!r}{more})",
    ]
    return "\n".join([*opening, *spell.loading(), *lines])
