"""Says which of the caller's axes each axis of a called formula stands for."""

from collections.abc import Iterable, Mapping, Sequence

from opwright.axes.model import ELLIPSIS
from opwright.compiler.forms.leaves import INDEX, INPUT, SIZE
from opwright.compiler.ir.expr import Expr, postorder
from opwright.compiler.ir.frame import Dims, Frame
from opwright.compiler.ir.primitive import Primitive
from opwright.diagnostics import MistakeError, Span

#: For an axis of the callee, one or more of the caller's. An axis that it lacks binds by name.
AxisMap = Mapping[str, tuple[str, ...]]


class UndeclaredAxisError(MistakeError):
    """A callee works along an axis that none of its tensors has, and that the caller lacks."""

    axis: str


def named_axes(node: Expr) -> tuple[str, ...]:
    """Return the axes that the call of this node names."""
    if node.op is SIZE:
        return (node.name,)
    return node.over if node.args or node.op is INDEX else ()


def _spelt(axes: Sequence[str]) -> str:
    return axes[0] if len(axes) == 1 else f"({', '.join(axes)})"


def _keyword(axis: str, axes: Sequence[str]) -> str:
    if any(map(str.isdigit, axes)):
        named = ["name" if each.isdigit() else each for each in axes]
        return f"{_keyword(axis, named)}, once that dim has a name"
    if axis == ELLIPSIS:
        return f"`axes={{...: {_spelt(axes)}}}`"
    return f"`axes=dict({axis}={_spelt(axes)})`"


def _dims_of(value: Expr, frame: Frame) -> Dims:
    """A computed value has the dims of a tensor in it that has all its axes, as in torch."""
    own = [node.name for node in postorder([value]) if node.op is INPUT]
    for name in (*own, *frame.dims):
        dims = tuple(tuple(a for a in dim if a in value.axes) for dim in frame.dims[name])
        if sum(map(len, dims)) == len(value.axes):
            return frame.dims[name] if value.op is INPUT else tuple(filter(None, dims))
    joined: list[tuple[str, ...]] = []
    factored = [set(dim) for dims in frame.dims.values() for dim in dims]
    for axis in frame.ordered(value.axes):
        if joined and any({joined[-1][-1], axis} <= dim for dim in factored):
            joined[-1] += (axis,)
        else:
            joined.append((axis,))
    return tuple(joined)


def _counterpart(axis: str, wanted: Dims, given: Dims) -> tuple[str, ...]:
    """Return the dim of `given` that torch would line up with the dim of `axis` in `wanted`."""
    at = next(at for at, dim in enumerate(wanted) if axis in dim)
    if (ELLIPSIS,) not in wanted[at:]:
        at += len(given) - len(wanted)
    return given[at] if 0 <= at < len(given) else ()


class AxisBinder:
    """Checks one call. `tensors` has the value that it passes for each tensor argument."""

    def __init__(
        self, name: str, callee: Frame, caller: Frame, tensors: Mapping[str, Expr], span: Span
    ) -> None:
        self._name, self._callee, self._caller, self._span = name, callee, caller, span
        self._tensors = {each: value for each, value in tensors.items() if value.axes}

    def _mistake(self, message: str, hint: str) -> MistakeError:
        return MistakeError("formula-axes", message, self._span, hint)

    def _passed_along(self, axis: str) -> dict[str, Expr]:
        return {k: value for k, value in self._tensors.items() if axis in self._callee.inputs[k]}

    def _meant(self, axis: str, argument: str) -> tuple[str, ...]:
        given = _dims_of(self._tensors[argument], self._caller)
        return _counterpart(axis, self._callee.dims[argument], given)

    def _check_place(self, axis: str) -> None:
        passed = self._passed_along(axis)
        holders = [name for name, value in passed.items() if axis in value.axes]
        for argument in holders or passed:
            if axis in (meant := self._meant(axis, argument)):
                continue
            hint = f"pass {_keyword(axis, [axis])} to mean this op's `{axis}`"
            if meant:
                hint += f", or {_keyword(axis, meant)} to mean the dim that torch would take"
            place = "has in another dim" if holders else "lacks"
            message = (
                f"`{self._name}` works along `{axis}`, which the value for `{argument}` {place}"
            )
            raise self._mistake(message, hint)

    def _stands_for(self, axis: str, argument: str, renamed: AxisMap) -> tuple[str, ...]:
        """An axis that the callee only carries may have any name in the caller."""
        meant = renamed.get(axis) or self._meant(axis, argument)
        return (axis,) if axis in meant and axis not in renamed else meant

    def _named(self, argument: str, renamed: AxisMap) -> set[str]:
        """Return the axes of a passed value that the callee's named axes stand for."""
        own = (axis for axis in self._callee.inputs[argument] if axis != ELLIPSIS)
        return {each for axis in own for each in self._stands_for(axis, argument, renamed)}

    def leading_axes(self, renamed: AxisMap) -> tuple[str, ...]:
        """Return the axes of the passed values that the callee's `...` stands for."""
        passed = self._passed_along(ELLIPSIS)
        taken = {axis for name in passed for axis in self._named(name, renamed)} - {ELLIPSIS}
        return self._caller.ordered(axis for each in passed.values() for axis in each.axes - taken)

    def _check_rest(self, renamed: AxisMap) -> None:
        if any(ELLIPSIS in self._named(name, renamed) for name in self._passed_along(ELLIPSIS)):
            message = (
                f"`{self._name}` works along `...`, which here also has the dims that it names"
            )
            hint = f"name those dims in this op's axes, or pass {_keyword(ELLIPSIS, [ELLIPSIS])}"
            raise self._mistake(message, hint)
        leading = set(self.leading_axes(renamed))
        for value in self._passed_along(ELLIPSIS).values():
            for dim in _dims_of(value, self._caller):
                if not leading.issuperset(dim):  # the other factors of a dim that the callee names
                    leading -= set(dim)
        if omitted := self._caller.ordered(leading - {ELLIPSIS}):
            whole = self._caller.ordered(leading)
            hint = f"pass {_keyword(ELLIPSIS, whole)} to mean all leading dims, as torch would"
            if ELLIPSIS in self._caller.order:
                hint += f", or {_keyword(ELLIPSIS, [ELLIPSIS])} to mean only this op's `...`"
            message = f"`{self._name}` works along `...`, which here omits `{omitted[0]}`"
            raise self._mistake(message, hint)

    def _check_unplaced(self, axis: str, meant: Sequence[str]) -> None:
        for argument, value in self._tensors.items():
            if shared := sorted(value.axes.intersection(meant)):
                message = (
                    f"`{self._name}` has an axis `{axis}` of its own, "
                    f"but the value for `{argument}` has `{shared[0]}` already"
                )
                hint = f"state another under `infer_meta.sizes`, and pass `axes=dict({axis}=...)`"
                raise self._mistake(message, hint)
        if not set(meant).issubset(self._caller.order):
            message = f"`{self._name}` works along the axis `{axis}`, which this op lacks"
            hint = f"give `{axis}` a size under this op's `infer_meta.sizes`"
            error = UndeclaredAxisError("formula-axes", message, self._span, hint)
            error.axis = axis
            raise error

    def _check_exists(self, axis: str) -> None:
        if axis not in self._caller.order:
            hint = f"name `{axis}` in this op's `infer_meta.axes`"
            if meant := next((self._meant(axis, each) for each in self._passed_along(axis)), ()):
                hint = f"pass {_keyword(axis, meant)}, or {hint}"
            message = f"`{self._name}` works along the axis `{axis}`, which this op lacks"
            raise self._mistake(message, hint)

    def check(self, uses: Iterable[tuple[str, Primitive]], renamed: AxisMap) -> None:
        """Raise unless each axis that is used means what a reader who knows torch expects."""
        users: dict[str, set[Primitive]] = {}
        for axis, op in uses:
            users.setdefault(axis, set()).add(op)
        owners: dict[str, str] = {}
        for axis in sorted(users):
            meant = renamed.get(axis, (axis,))
            if len(meant) > 1 and not all(op.takes_several or op is SIZE for op in users[axis]):
                message = f"`{self._name}` needs positions along `{axis}`"
                raise self._mistake(message, f"give `{axis}` one axis")
            for each in meant:
                if owners.setdefault(each, axis) != axis:
                    message = f"`{owners[each]}` and `{axis}` would both stand for `{each}`"
                    raise self._mistake(message, "give each its own axis under `axes=`")
            if axis in self._callee.unplaced:
                self._check_unplaced(axis, meant)
            if axis == ELLIPSIS and axis not in renamed:
                self._check_rest(renamed)
            if axis not in renamed:
                self._check_exists(axis)
            if axis != ELLIPSIS and axis not in renamed:
                self._check_place(axis)
