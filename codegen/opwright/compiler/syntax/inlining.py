"""Puts another formula of the library in the place of its call."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from opwright.axes.model import ELLIPSIS
from opwright.axes.sizes import Term, equations, names_in, substituted
from opwright.compiler.checks.requirements import Requirement
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms import leaves
from opwright.compiler.forms.bits import BITS_OF, FROM_BITS, checked_width, dtype_of
from opwright.compiler.forms.cast import CAST, cast
from opwright.compiler.forms.contract import DOT
from opwright.compiler.forms.random import NORMAL, UNIFORM, Draw
from opwright.compiler.forms.rules import RESULT, RULED, SEED, placeholder
from opwright.compiler.forms.stack import STACK
from opwright.compiler.ir.dtypes import DTYPES
from opwright.compiler.ir.expr import Expr, Kind, interned, postorder
from opwright.compiler.ir.primitive import Primitive, RefusedError
from opwright.compiler.syntax.callee_axes import AxisBinder, AxisMap, named_axes
from opwright.compiler.syntax.form_calls import FixedSizes, NeedsAxesError
from opwright.compiler.syntax.scope import Callee, Scope
from opwright.diagnostics import MistakeError, Span, suggest

_MOST_NODES = 20_000
_ARGUMENTS = (leaves.INPUT, leaves.ATTRIBUTE)
_SIZE_SYMBOLS: dict[Primitive, str] = {
    fn.ADD: "+",
    fn.SUBTRACT: "-",
    fn.MULTIPLY: "*",
    fn.FLOOR_DIVIDE: "//",
    fn.REMAINDER: "%",
    fn.MINIMUM: "min",
    fn.MAXIMUM: "max",
}
_CONVERTED_BY = {Kind.BOOL: fn.BOOL, Kind.FLOATING: fn.FLOAT}


@dataclass(frozen=True, slots=True)
class OwnString:
    """A `str` attribute of the caller."""

    name: str


@dataclass(frozen=True, slots=True)
class PassedDtype:
    """A dtype, or else the `name` of the caller's tensor or attribute that gives it."""

    text: str
    name: str = ""


#: What a call passes for one argument.
Passed = Expr | str | OwnString | PassedDtype | None


class Inliner:
    """`passed` has the arguments that the call gives, each with its position in the spec."""

    def __init__(
        self,
        callee: Callee,
        caller: Scope,
        passed: Mapping[str, tuple[Passed, Span]],
        renamed: AxisMap,
        span: Span,
        site: str = "",
    ) -> None:
        self.name, self.frame = callee.name, callee.scope.frame
        self.renamed, self.span = renamed, span
        #: Tells this call from every other one in the caller.
        self.site = site or f"{span.start}-{span.end}"
        self._scope = callee.scope
        self.caller = caller
        self._passed = passed
        self.arguments = {each: self._argument(each) for each in callee.scope.arguments}
        self.tensors = {
            each: value
            for each, value in self.arguments.items()
            if isinstance(value, Expr) and each not in callee.scope.attributes
        }
        self._formula = callee.formula_for(self.tensors)
        conditions = (each.condition for each in self._formula.requirements)
        self._nodes = postorder([*self._formula.outputs, *conditions])
        self._new: dict[Expr, Expr] = {}
        self._first_place = caller.places.take(self._formula.places)
        #: Each axis that the callee names, with the form that names it.
        self.uses = {(axis, node.op) for node in self._nodes for axis in named_axes(node)}
        if set(self.frame.order) <= {ELLIPSIS, *(axis for axis, _ in self.uses)}:
            self.uses -= {(ELLIPSIS, UNIFORM), (ELLIPSIS, NORMAL)}  # it is clear what is left
        self.named_axes = {axis for axis, _ in self.uses}
        #: The callee's sizes that hold for an axis of the caller.
        self._sizes = [each for each in equations(self._formula.sizes) if self._is_shared(each[0])]
        sources = (self._resolved(term) for _, term in self._sizes)
        self.uses |= {(n, leaves.SIZE) for n in names_in(*sources) if not self._is_attribute(n)}
        self.binder = None
        if self.frame.has_axes and caller.has_axes:
            self.binder = AxisBinder(self.name, self.frame, caller.frame, self.tensors, span)

    def _mistake(self, message: str, hint: str, argument: str = "") -> MistakeError:
        span = self._passed[argument][1] if argument in self._passed else self.span
        return MistakeError("formula-call", message, span, hint)

    def _argument(self, name: str) -> Passed:
        scope, leaf = self._scope, self._scope.arguments[name]
        if name not in self._passed:
            if (default := scope.defaults.get(name)) is not None:
                return default if isinstance(default, str) else leaves.constant(default)
            if scope.data_types.get(name):
                return PassedDtype(scope.data_types[name])
            if name in scope.optional or not (leaf or name in {*scope.strings, *scope.data_types}):
                return None
            hint = f"it takes ({', '.join(scope.arguments)})"
            raise self._mistake(f"`{self.name}` needs `{name}`", hint)
        value = self._passed[name][0]
        if value is None and name in scope.optional:
            return None
        if name in scope.strings:
            fits, wanted = isinstance(value, str | OwnString), "a string"
        elif name in scope.data_types:
            fits, wanted = isinstance(value, PassedDtype), "a dtype"
        elif name in scope.attributes:
            fits, wanted = isinstance(value, Expr) and value.uniform, "a number"
        else:
            fits, wanted = isinstance(value, Expr), "a tensor"
        if not fits:
            message = f"`{self.name}` takes {wanted} for `{name}`"
            raise self._mistake(message, f"it takes ({', '.join(scope.arguments)})", name)
        if isinstance(value, str) and value not in scope.choices.get(name, [value]):
            message = f"`{self.name}` does not accept `{value}` for `{name}`"
            raise self._mistake(message, str(suggest(value, scope.choices[name])), name)
        return value

    def check_axes(self) -> None:
        if self.binder:
            self.binder.check(self.uses, self.renamed)
        elif self.named_axes:
            axis = min(self.named_axes)
            message = f"`{self.name}` works along the axis `{axis}`, which this op lacks"
            hint = f"name `{axis}` in this op's `infer_meta.axes`"
            raise NeedsAxesError("formula-axes", message, self.span, hint)

    def _axes(self, *axes: str) -> tuple[str, ...]:
        return tuple(each for axis in axes for each in self.renamed.get(axis, (axis,)))

    def _is_attribute(self, name: str) -> bool:
        return self._scope.attributes.get(name) == Kind.INTEGER

    def _is_shared(self, axis: str) -> bool:
        """Whether the callee names this axis, or one of the caller's tensors has it."""
        placed = set(self.caller.axes).difference(self.caller.frame.unplaced)
        is_own = axis not in self.frame.order or axis in self.frame.unplaced
        is_carried = not is_own and not placed.isdisjoint(self._axes(axis))
        return axis in self.named_axes or is_carried

    def _resolved(self, term: Term) -> Term:
        """Replace each name that the callee has only for the sake of its sizes."""
        sizes, axes = self._formula.sizes, self.frame.order
        return substituted(
            term, lambda n: self._resolved(sizes[n]) if n in sizes and n not in axes else n
        )

    def _as_size(self, value: Passed, name: str) -> Term:
        """Return `value`, which is passed for the callee's `name`, in the caller's names."""
        if isinstance(value, Expr):
            if value.op is leaves.CONSTANT and type(value.value) is int:
                return value.value
            is_int = self.caller.attributes.get(value.name) == Kind.INTEGER
            if value.op is leaves.ATTRIBUTE and is_int and value.name not in self.caller.optional:
                return value.name
            if value.op is leaves.SIZE and value.name != ELLIPSIS:
                return int(value.name) if value.name.isdigit() else value.name
            if value.op in _SIZE_SYMBOLS:
                left, right = (self._as_size(each, name) for each in value.args)
                return _SIZE_SYMBOLS[value.op], left, right
        hint = "compute it from integers, `int` attributes and the sizes of named axes"
        raise self._mistake(f"`{self.name}` needs `{name}` for the size of an axis", hint, name)

    def _own_size(self, name: str) -> Term:
        if self._is_attribute(name):
            return self._as_size(self.arguments[name], name)
        return self._as_size(reduce(fn.MULTIPLY, map(leaves.size, self._axes(name))), name)

    def _sized_axis(self, axis: str) -> str | None:
        """Return the caller's name for an axis whose size the callee gives, if it has that axis."""
        own, *others = self._axes(axis) or (None,)
        if others:
            raise self._mistake(f"`{self.name}` gives `{axis}` a size", f"give `{axis}` one axis")
        return own if own in self.caller.axes else None

    def _fix_sizes(self, fixed: FixedSizes) -> None:
        """An axis is the caller's, so an attribute that gives its size must agree with that."""
        for axis, term in self._sizes:
            if own := self._sized_axis(axis):
                size = substituted(self._resolved(term), self._own_size)
                fixed.fix(own, size, self.span, is_stacked=term == self._formula.counts.get(axis))
        for axis in filter(self._is_shared, sorted(self._scope.axes)):
            value = self.arguments.get(axis)
            if self._scope.attributes.get(axis) != Kind.INTEGER or not isinstance(value, Expr):
                continue
            if not (own := self._sized_axis(axis)):
                continue
            is_own = value.op in (leaves.SIZE, leaves.ATTRIBUTE) and value.name == own
            if value.op is leaves.CONSTANT and type(value.value) is int:
                if axis not in self._passed and self.caller.attributes.get(own) == Kind.INTEGER:
                    message = f"both this op and the default of `{self.name}` give `{own}` a size"
                    raise self._mistake(message, f"pass `{axis}={own}`, or a number")
                fixed.fix(own, value.value, self.span, is_stacked=False)
            elif axis in self.frame.unplaced and not is_own:
                fixed.fix(own, self._as_size(value, axis), self.span, is_stacked=False)
            elif not is_own:
                message = (
                    f"`{axis}` is the size of an axis, which `{self.name}` shares with this op"
                )
                raise self._mistake(message, f"pass a number, or this op's own `{own}`", axis)
            self.arguments[axis] = leaves.size(own)

    def _leaf(self, node: Expr) -> Expr:
        value = self.arguments.get(node.name)
        if node.op is leaves.MATCHES:
            if isinstance(value, OwnString):
                return leaves.matches(value.name, node.text)
            return leaves.constant(value == node.text)
        if node.op is leaves.PRESENT:
            is_named = isinstance(value, PassedDtype) and value.name in self.caller.data_types
            is_named |= isinstance(value, Expr) and value.op in _ARGUMENTS
            if isinstance(value, OwnString) or (is_named and isinstance(value, Expr | PassedDtype)):
                is_optional = value.name in self.caller.optional
                return leaves.present(value.name) if is_optional else leaves.TRUE
            return leaves.FALSE if value is None else leaves.TRUE
        if node.op not in _ARGUMENTS:
            return node
        if not isinstance(value, Expr):
            return leaves.constant(0)
        kind = self._scope.attributes.get(node.name)
        return _CONVERTED_BY[kind](value) if kind in _CONVERTED_BY else value

    def _cast_like(self, value: Expr, argument: str) -> Expr:
        """A value that was computed on the way has the kernel's dtype, as it would in torch."""
        model = self.arguments[argument]
        is_typed = isinstance(model, Expr) and model.op in (leaves.INPUT, CAST)
        if isinstance(model, PassedDtype) or (is_typed and isinstance(model, Expr)):
            return cast(value, dtype=model.text, like=model.name)
        return cast(value)

    def _with_bits_like(self, node: Expr, value: Expr) -> Expr:
        """For a part of a `bitcast` that takes its dtype from one of the callee's tensors."""
        model = self.arguments[node.name]
        try:
            text, name = dtype = dtype_of(
                model if isinstance(model, Expr) else value, self.caller.frame
            )
            checked_width(dtype, ("", ""), int(node.value.real))
        except RefusedError as refusal:
            message = f"`{self.name}` reads the bits of `{node.name}`, and {refusal}"
            raise self._mistake(message, refusal.hint, node.name) from None
        return interned(node.op, (value,), name, node.value, text)

    def _stored(self, value: Expr, output: str) -> Expr:
        """`value` with the axes and the dtype of that output."""
        if not self.frame.has_axes:
            return value
        given = frozenset[str]().union(*(each.axes for each in self.tensors.values()))
        lacking = given.intersection(self._axes(*self.frame.outputs[output])) - value.axes
        for axis in sorted(lacking):
            value = fn.WHERE(fn.GREATER_EQUAL(leaves.index(axis), leaves.constant(0)), value, value)
        words = self.frame.dtypes.get(output, ())
        if words and words[0] in self._scope.data_types:
            return self._cast_like(value, words[0])
        return cast(value, dtype=words[0]) if words and words[0] in DTYPES else value

    def _along(self, node: Expr, args: list[Expr]) -> Expr:
        """Return a form that names axes, with the caller's names."""
        axes = self._axes(*named_axes(node))
        if node.op is leaves.SIZE:
            return reduce(fn.MULTIPLY, map(leaves.size, axes)) if axes else leaves.constant(1)
        if node.op is STACK and any(axes[0] in arg.axes for arg in args):
            message = f"`{self.name}` stacks along `{axes[0]}`, which an argument has"
            raise self._mistake(message, "rename one of the two axes, or pass `axes=`")
        if not axes and node.op is not DOT:
            return args[0]
        over = axes if node.op.has_ordered_axes else tuple(sorted(axes))
        return interned(node.op, tuple(args), value=node.value, over=over)

    def _of_inner_call(self, node: Expr, args: list[Expr]) -> Expr:
        """Each use of the callee has its own copy of the rules of the calls in it."""
        site = f"{self.site}/{node.name}"
        if node.op is RULED:
            return interned(RULED, tuple(args), name=site, text=node.text)
        value = next(n.args[0] for n in self._nodes if n.op is RULED and n.name == node.name)
        return placeholder(node.op, site, self._new[value])

    def _drawn_along(self, node: Expr) -> Iterator[str]:
        """A draw's `...` covers all leading axes of the passed values, so none share numbers."""
        for axis in node.over:
            if axis == ELLIPSIS and axis not in self.renamed and self.binder:
                yield from self.binder.leading_axes(self.renamed)
            else:
                yield from self._axes(axis)

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        if isinstance(node.op, Draw):
            return node.op(self._first_place + int(node.value.real), self._drawn_along(node))
        if named_axes(node):
            return self._along(node, args)
        if node.op in (RULED, SEED, RESULT):
            return self._of_inner_call(node, args)
        if node.op is CAST and node.name:
            return self._cast_like(args[0], node.name)
        if node.op in (BITS_OF, FROM_BITS) and node.name:
            return self._with_bits_like(node, args[0])
        return node.with_args(args) if args else self._leaf(node)

    def results(self, fixed: FixedSizes) -> list[Expr]:
        if len(self._nodes) > _MOST_NODES:
            message, hint = f"`{self.name}` is too large to inline", "split the formula"
            raise MistakeError("limit", message, self.span, hint)
        self._fix_sizes(fixed)
        for node in self._nodes:
            self._new[node] = self._node(node, [self._new[arg] for arg in node.args])
        pairs = zip(self._formula.outputs, self._scope.outputs, strict=True)
        return [self._stored(self._new[value], output) for value, output in pairs]

    def _choices(self) -> Iterator[Requirement]:
        for name, texts in self._scope.choices.items():
            if isinstance(own := self.arguments[name], OwnString):
                tests = [leaves.matches(own.name, text) for text in texts]
                if name in self._scope.optional and own.name in self.caller.optional:
                    tests.append(fn.LOGICAL_NOT(leaves.present(own.name)))
                message = f"`{self.name}` accepts only {', '.join(map(repr, texts))}"
                yield Requirement(reduce(fn.OR, tests), message, self.span)

    def requirements(self) -> list[Requirement]:
        """Return what the callee requires, in the caller's terms. Call `results` first."""
        own = self._formula.requirements
        inlined = (Requirement(self._new[each.condition], each.message, self.span) for each in own)
        return [*self._choices(), *inlined]
