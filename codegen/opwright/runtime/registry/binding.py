"""Gives a table entry the functions that the C++ runtime calls. csrc/table.cpp reads the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NoReturn

import torch

from opwright.axes.sizes import sized_names
from opwright.base.conditions import parse_condition
from opwright.base.op_table import Device, Formula, HandWritten, Op, Requirement
from opwright.base.types import TENSOR
from opwright.jit import targets
from opwright.runtime.adapters import torch_internals
from opwright.runtime.building import native
from opwright.runtime.building.sources import KernelSource
from opwright.runtime.calling.messages import raising_as
from opwright.runtime.calling.operands import invoker, pickers
from opwright.runtime.calling.python_modules import Function, PythonModules


@dataclass(frozen=True, slots=True)
class DeviceKernels:
    device: str
    dtypes: Sequence[torch.dtype]
    python: Function | None
    #: Compiles if need be, and gives the address of the KernelList for one nesting of the loops.
    load: Callable[[int], int] | None
    takes_any: bool


@dataclass(frozen=True, slots=True)
class Binding:
    #: The op's name in messages.
    label: str
    #: The qualified name and the overload name of each schema.
    overloads: Sequence[tuple[str, str]]
    devices: Sequence[DeviceKernels]
    invoke: Function | None
    plan: Function | None
    #: See the fields of these names in csrc/op.h.
    tangents: Function
    in_torch: Function
    #: A collective's own shape function may ask for the size of a ring, which can change.
    remembers_plans: bool = True
    #: The positions of the arguments that no plan depends on.
    unplanned: Sequence[int] = ()
    python_in_place: Function | None = None
    #: Raises if a call fails one of the op's requirements, which read the arguments `checked`.
    check: Function | None = None
    checked: Sequence[int] = ()


def registered_dtypes(device: Device) -> list[torch.dtype]:
    """Return the dtypes whose condition holds for this build of torch."""
    return [
        getattr(torch, name)
        for name in device.dtypes
        if not (condition := device.conditions.get(name))
        or parse_condition(condition).holds(targets.toolchain_versions())
    ]


def _planner(
    label: str, op: Op, first: Any, modules: PythonModules, handles: Mapping[str, object]
) -> Function:
    """The shape rules are imported at the first plan, which keeps a start short."""

    @cache
    def made() -> Function:
        from opwright.runtime.planning.shape_rules import ShapeRule
        from opwright.runtime.planning.tensor_rules import TensorRule

        if isinstance(op.kernel, HandWritten):
            return ShapeRule(label, op, first, modules)
        return TensorRule(label, op, first, modules, handles)

    return lambda *call: made()(*call)  # noqa: PLW0108


def _check_call(
    label: str, op: Op, names: Sequence[str], arguments: Sequence[Any], *_: Any
) -> None:
    from opwright.runtime.planning.shape_rules import check_call

    check_call(label, op, names, arguments)


def _tested(requirements: Sequence[Requirement], names: Sequence[str]) -> list[int]:
    return sorted({names.index(name) for each in requirements for name in each.arguments})


def _refuse_to_plan(label: str, *_: object) -> NoReturn:
    raise NotImplementedError(
        f"{label} has no usable `infer_meta`. Run `opwright check` without --allow-missing."
    )


@dataclass(frozen=True, slots=True)
class Binder:
    modules: PythonModules
    #: The package's ops, which one another may invoke.
    ops: Mapping[str, Function]
    #: Makes the `Derivatives` of the op of this name.
    derivatives: Callable[[str], Any]
    #: The C++ runtime's entry for each op.
    handles: Mapping[str, object]

    def _python_kernel(
        self, label: str, kernels: Formula | HandWritten, name: str, names: list[str]
    ) -> Function | None:
        if not (name and isinstance(kernels, HandWritten)):
            return None
        function = self.modules.lazy(name, is_installed=name in kernels.installed)
        param = pickers(kernels.param, names)
        return raising_as(label, lambda *arguments: function()(*param(arguments)))

    def bind(
        self,
        op: Op,
        label: str,
        overloads: Sequence[tuple[str, str]],
        first: Any,
        sources: Mapping[str, KernelSource],
        invoke: Function | None = None,
    ) -> Binding:
        """`first` is the first overload, as `torch.ops` has it. `invoke` calls its keyed op."""
        types = torch_internals.argument_types(first)
        devices = [
            DeviceKernels(
                torch_internals.privateuse1_name() if device == "privateuse1" else device,
                registered_dtypes(own),
                self._python_kernel(label, op.kernel, own.python, list(types)),
                partial(native.load_kernels, sources[device]) if device in sources else None,
                isinstance(op.kernel, HandWritten) and op.kernel.takes_any_dtype,
            )
            for device, own in op.kernel.devices.items()
        ]
        plan = _planner(label, op, first, self.modules, self.handles) if op.shapes else None
        derivatives = cache(partial(self.derivatives, op.name))
        bound = partial(
            Binding,
            label,
            overloads,
            devices,
            tangents=lambda *call: derivatives().tangents(*call),
            in_torch=lambda *call: derivatives().in_torch(*call),
            check=partial(_check_call, label, op, list(types)) if op.requirements else None,
            checked=_tested(op.requirements, list(types)),
        )
        if isinstance(op.kernel, Formula):
            names = op.shapes.arguments if op.shapes else ()
            tested = _tested(op.shapes.requirements, list(types)) if op.shapes else []
            sizes = sized_names(op.shapes.sizes if op.shapes else {}).union(op.kernel.axes or ())
            unplanned = [
                position
                for position, (name, type_) in enumerate(zip(names, types.values(), strict=False))
                if type_ != TENSOR and name not in sizes and position not in tested
            ]
            return bound(None, plan, unplanned=unplanned)
        if op.kernel.invoke:
            invoke = invoker(label, op, list(types), self.ops, self.modules)
        if not (plan or invoke or op.views or op.item):
            plan = partial(_refuse_to_plan, label)
        asks_ring = bool(op.collective and op.shapes and ":" in (op.shapes.func or ""))
        in_place = self._python_kernel(label, op.kernel, op.kernel.python_in_place, list(types))
        return bound(invoke, plan, remembers_plans=not asks_ring, python_in_place=in_place)
