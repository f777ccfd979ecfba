"""Applies an op's `infer_meta` to a call. The runtime remembers the plan for each shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch

from opwright.axes.binding import BoundAxes
from opwright.axes.syntax import parse_axes
from opwright.base.op_table import Op, Ref
from opwright.base.types import Family
from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.runtime.calling.operands import picker, pickers
from opwright.runtime.calling.python_modules import PythonModules
from opwright.runtime.calling.values import map_tensors
from opwright.runtime.planning.dynamic_sizes import DynamicSizes
from opwright.runtime.planning.requirements import Facts, at_each_position
from opwright.shapes.builtins import BUILTINS
from opwright.shapes.general import like_each
from opwright.shapes.plan import Input, Meta, Shape, ShapeError, ShapePlan, accumulator, same_shape


@dataclass(frozen=True, slots=True)
class BoundPlan:
    """A ShapePlan as csrc/callbacks.cpp reads it, with arguments by position."""

    outputs: Sequence[Meta | list[Meta] | None]
    leading: Mapping[int, Shape | None]
    batched_attributes: Mapping[int, object]
    kernel_broadcasts: bool
    #: For a tensor formula on real sizes.
    placed: object = None
    is_dynamic: bool = False


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _described(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Input(name, tuple(value.shape), _name(value.dtype))
    if isinstance(value, list):
        return [_described(f"{name}[{index}]", item) for index, item in enumerate(value)]
    return _name(value) if isinstance(value, torch.dtype) else value


def _on_meta(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def check_call(label: str, op: Op, names: Sequence[str], arguments: Sequence[Any]) -> None:
    """Check the requirements that need no axes, but for those on a number that is not known yet."""
    pairs = list(zip(names, arguments, strict=False))
    unknown = {name for name, x in pairs if name in op.deferrable and isinstance(x, torch.Tensor)}
    named = {name: _described(name, value) for name, value in pairs}
    try:
        for requirement in (each for each in op.requirements if unknown.isdisjoint(each.arguments)):
            read = {name: named[name] for name in requirement.arguments}
            for position in at_each_position(read) if op.item else [read]:
                Facts(position).check(requirement)
    except ShapeError as error:
        raise type(error)(f"{label}: {error}") from None


class ShapeRule:
    """`overload` is the op's first one."""

    def __init__(self, label: str, op: Op, overload: Any, modules: PythonModules) -> None:
        assert op.shapes
        types, shapes = torch_internals.argument_types(overload), op.shapes
        self._label = label
        self._overload = overload
        self._shapes = shapes
        self._written = [shapes.arguments[list(types).index(name)] for name in op.mutates]
        self._declared = len(shapes.outputs) - len(op.mutates)
        self._axes = None if shapes.axes is None else parse_axes(shapes.axes)
        self._names = names = list(types)
        self._param = pickers(shapes.param, names)
        self._counts = [picker(shapes.counts.get(output), names) for output in shapes.outputs]
        pairs = zip(shapes.arguments, types.values(), strict=False)
        self._tensors = [name for name, type_ in pairs if type_.family is Family.TENSOR]
        self._function = modules.lazy(shapes.func) if shapes.func and ":" in shapes.func else None

    def _meta(self, value: object) -> Meta:
        if not isinstance(value, torch.Tensor):
            message = f"`{self._shapes.func}` must return tensors, not {type(value).__name__}"
            raise TypeError(f"{self._label}: {message}")
        return Meta(tuple(value.shape), _name(value.dtype))

    def _output(self, value: object) -> Meta | list[Meta] | None:
        if isinstance(value, tuple | list):
            return list(map(self._meta, value))
        return None if value is None else self._meta(value)

    def _from_function(self, arguments: Sequence[Any], dynamic: DynamicSizes) -> ShapePlan:
        assert self._function
        function, passed, count = self._function(), self._param(arguments), self._declared
        with torch_internals.outside_tracing(), compiler_internals.giving_context(dynamic):
            returned = function(*map_tensors(_on_meta, passed))
        if count > 1 and not (isinstance(returned, tuple | list) and len(returned) == count):
            raise TypeError(f"{self._label}: `{self._shapes.func}` must return {count} outputs")
        return ShapePlan(list(map(self._output, returned if count > 1 else [returned] * count)))

    def _apply_rule(
        self, arguments: Sequence[Any], named: Mapping[str, Any], dtype: str, dynamic: DynamicSizes
    ) -> ShapePlan:
        shapes = self._shapes
        if self._axes:
            counts = [count(arguments) for count in self._counts]
            if any(count is not None and count < 0 for count in counts):
                raise ShapeError("a list of outputs cannot have a negative length")
            sizes = {**shapes.sizes, **{axis: dynamic.for_axis() for axis in shapes.dynamic}}
            return BoundAxes(self._axes, self._tensors, named, sizes).plan(counts, dtype)
        if self._function:
            return self._from_function(arguments, dynamic)
        labels = [
            shapes.arguments[self._names.index(each.name)] if isinstance(each, Ref) else ""
            for each in shapes.param
        ]
        rule = BUILTINS[shapes.func].function if shapes.func else like_each
        return rule(dtype, *map(_described, labels, self._param(arguments)))

    def _with_written(self, plan: ShapePlan, named: Mapping[str, Any]) -> ShapePlan:
        """The new value of a written argument is like the old, and so that cannot broadcast."""
        outputs = list(plan.outputs[: self._declared])
        for name, planned in zip_longest(self._written, plan.outputs[self._declared :]):
            if not isinstance(given := named[name], Input):
                outputs.append(given and [Meta(each.shape, each.dtype) for each in given])
                continue
            if isinstance(planned, Meta) and not same_shape(planned.shape, given.shape):
                raise ShapeError(f"{given} is written, so it must have shape {list(planned.shape)}")
            is_batched = isinstance(planned, Meta) and planned.batched
            outputs.append(Meta(given.shape, given.dtype, is_batched))
        return replace(plan, outputs=outputs)

    def _declared_dtypes(self, name: str, named: Mapping[str, Any], dtype: str) -> list[str]:
        def resolve(word: str) -> str:
            if word not in named:
                return accumulator(dtype) if word == "accumulate" else word
            return str(getattr(named[word], "dtype", named[word]) or dtype)

        return list(dict.fromkeys(map(resolve, self._shapes.dtypes.get(name, ()))))

    def _check_dtypes(self, named: Mapping[str, Any], dtype: str) -> None:
        for name in self._tensors:
            allowed, value = self._declared_dtypes(name, named, dtype), named[name]
            for tensor in value if isinstance(value, list) else filter(None, [value]):
                if allowed and tensor.dtype not in allowed:
                    found = f"`{tensor.name}` has dtype {tensor.dtype}"
                    raise ShapeError(f"{found}, but must be {' or '.join(allowed)}")

    def _bind(
        self, plan: ShapePlan, named: Mapping[str, Any], dtype: str, dynamic: DynamicSizes
    ) -> BoundPlan:
        shapes = self._shapes

        def bound(name: str, output: Meta | Sequence[Meta] | None) -> Any:
            if not isinstance(output, Meta):
                return output and [bound(name, each) for each in output]
            chosen = next(iter(self._declared_dtypes(name, named, dtype)), output.dtype)
            return Meta(dynamic.marked(output.shape), chosen, output.batched)

        passed = {index: shapes.param[index] for index in plan.batched_attributes}
        changed = {
            self._names.index(each.name): plan.batched_attributes[index]
            for index, each in passed.items()
            if isinstance(each, Ref)
        }
        leading = {shapes.arguments.index(name): shape for name, shape in plan.leading.items()}
        outputs = list(map(bound, shapes.outputs, plan.outputs))
        if len(changed) < len(passed):  # a constant cannot follow the batch
            outputs = [replace(o, batched=False) if isinstance(o, Meta) else o for o in outputs]
        return BoundPlan(outputs, leading, changed, plan.kernel_broadcasts, None, dynamic.count > 0)

    def _plan(
        self, arguments: Sequence[Any], named: Mapping[str, Any], dtype: str, dynamic: DynamicSizes
    ) -> BoundPlan:
        plan = self._with_written(self._apply_rule(arguments, named, dtype, dynamic), named)
        return self._bind(plan, named, dtype, dynamic)

    def described(self, arguments: Sequence[Any]) -> dict[str, Any]:
        names = self._shapes.arguments
        return dict(zip(names, map(_described, names, arguments), strict=False))

    def check_sizes(self, arguments: Sequence[Any]) -> None:
        dynamic = DynamicSizes(self._label, self._overload, arguments, is_fake=False)
        self._plan(arguments, self.described(arguments), "float32", dynamic)

    def __call__(self, arguments: Sequence[Any], dtype: torch.dtype, is_fake: bool) -> BoundPlan:
        dynamic = DynamicSizes(self._label, self._overload, arguments, is_fake)
        try:
            self._check_dtypes(named := self.described(arguments), _name(dtype))
            return self._plan(arguments, named, _name(dtype), dynamic)
        except ShapeError as error:
            raise type(error)(f"{self._label}: {error}") from None
