"""Evaluates the text of a formula by torch's own ops. It shares no code with the compiler."""

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from opwright.axes.model import ELLIPSIS, Pattern, Size
from opwright.base.names import KEY
from opwright.base.types import Family
from opwright.compiler.ir.expr import Kind
from opwright.spec.model import Argument, Op, Symbol
from opwright.testing.evaluator import bits, positions, random, text
from opwright.testing.evaluator.entries import Entry, declared_entry
from opwright.testing.evaluator.functions import ALIASES, ROUNDINGS, as_tensor, kind_of
from opwright.testing.evaluator.named_axes import Space, Value, any_invalid
from opwright.testing.evaluator.observer import Observer
from opwright.testing.evaluator.scans import RUNNING
from opwright.testing.tensors import accumulator, is_inexact, widest

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.USub: "negative",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.Invert: "bitwise_not",
    ast.LShift: "shift_left",
    ast.RShift: "shift_right",
    ast.Not: "logical_not",
    ast.And: "logical_and",
    ast.Or: "logical_or",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_CONSTANTS = {
    **{name: getattr(math, name) for name in ("pi", "e", "inf", "nan")},
    "true": True,
    "false": False,
}
_KEEP_WIDTH = ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "shift_right")
_UNSIGNED = (torch.uint16, torch.uint32)
#: How far a kernel may be from the exact value before it rounds that, in units of its epsilon.
_SLACK = 8


@dataclass(frozen=True, slots=True)
class Evaluated:
    #: They have the precision of the arguments, whatever the op would round them to.
    outputs: list[Tensor]
    #: What the op must give. None where promotion alone decides, which is not modelled here.
    dtypes: list[torch.dtype | None]


def _is_integral(x: Any) -> bool:
    return isinstance(x, Tensor) and kind_of(x) == Kind.INTEGER


def _listed(op: Op) -> Mapping[str, tuple[str, ...]]:
    return op.infer_meta.dtypes if op.infer_meta and not op.is_elementwise else {}


@dataclass(frozen=True, slots=True)
class _Call:
    """What a formula shares with those that it calls."""

    library: Mapping[str, Op]
    kind: Kind
    #: The dtype that selects the kernel.
    dtype: torch.dtype
    #: What an absent tensor reads as.
    zero: Tensor
    space: Space | None
    nudge: int
    #: Whether integers are computed in int64, as they are in a tensor formula.
    widens: bool
    #: The axes of `space` that an axis of a called formula stands for, if not its namesake.
    renamed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: The backward entries that are being evaluated, since one may call its own forward.
    entries: tuple[str, ...] = ()
    draws: random.Draws = field(default_factory=random.Draws)
    observer: Observer = field(default_factory=Observer)

    def axes(self, *names: str) -> list[str]:
        return [axis for name in names for axis in self.renamed.get(name, [name])]

    def nudged(self, value: Value) -> Any:
        x = value.data
        if not (self.nudge and isinstance(x, Tensor) and x.is_floating_point()):
            return x
        own = accumulator(self.dtype) if is_inexact(self.dtype) else torch.float32
        sizes = x.detach().abs().nan_to_num(0, 0)
        slack = _SLACK * torch.finfo(own).eps * (sizes + sizes.mean())
        return x if value.is_argument else x + self.nudge * slack

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        x = as_tensor(self.nudged(value))
        if not is_inexact(dtype):
            if x.is_floating_point() and dtype != torch.bool and not x.isfinite().all():
                self.observer.loses_nonfinite(dtype)
            return Value(x.detach().to(dtype), value.invalid, dtype)
        # Rounding behind autograd's back leaves the gradient exact.
        result = x.to(widest(dtype)).clone()
        own = x.detach()
        result.detach().copy_(bits.nearest_float4(own) if dtype == bits.FLOAT4 else own.to(dtype))
        return Value(result, value.invalid, dtype)

    def bitcast(self, value: Value, dtype: torch.dtype) -> Value:
        x = as_tensor(value.data).detach()
        x = x.to(value.dtype or value.taken_from or x.dtype).view(dtype)
        return Value(x.double() if is_inexact(dtype) else x, value.invalid, dtype)

    def function(self, name: str, *given: Value) -> Value:
        may_jump = self.space is not None and name in ROUNDINGS
        operands = [self.nudged(each) if may_jump else each.data for each in given]
        if self.widens and name not in _KEEP_WIDTH:
            operands = [x.long() if _is_integral(x) else x for x in operands]
        elif name != "bitwise_not":  # torch computes little in the dtypes that unsigned bits have
            operands = [x.long() if getattr(x, "dtype", 0) in _UNSIGNED else x for x in operands]
        data = self.observer.apply(name, operands)
        invalid = any_invalid(given)
        if name == "where" and invalid is not None:
            condition, taken, other = given
            chosen = torch.where(as_tensor(condition.data) != 0, taken.mask, other.mask)
            invalid = condition.mask | chosen
        return Value(data, invalid)

    def attribute(self, argument: Argument, value: Value) -> Value:
        if argument.type.single is Family.DTYPE:
            given = value.data.name if isinstance(value.data, Symbol) else value.data
            chosen = getattr(torch, given) if isinstance(given, str) else given
            is_given = isinstance(chosen, torch.dtype)
            return Value(0, dtype=chosen if is_given else self.dtype, is_absent=not is_given)
        if value.is_absent and not argument.is_tensor:
            return Value(0, is_absent=True)
        is_whole = type(value.data) in (bool, int)
        return (
            Value(float(value.data)) if is_whole and argument.type.single is Family.FLOAT else value
        )

    @property
    def absent(self) -> Value:
        return Value(self.zero, is_argument=True, is_absent=True)


class _Walker:
    """Runs the statements of one formula."""

    def __init__(self, op: Op, call: _Call, arguments: Mapping[str, Value]) -> None:
        self._op, self._call = op, call
        self._arguments = {a.name: call.attribute(a, arguments[a.name]) for a in op.arguments}
        self._names = dict(self._arguments)

    def outputs(self) -> list[Value]:
        op, listed = self._op, _listed(self._op)
        declared = [output.name for output in op.declared_outputs]
        for statement in text.statements_of(op, self._call.kind):
            assert isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
            if text.is_requirement(statement, self._call.library):
                continue  # it decides which calls there are, and not what they give
            targets, value = declared, statement.value
            if isinstance(statement, ast.AugAssign):
                targets = [text.name_of(statement.target)]
                value = ast.BinOp(statement.target, statement.op, value)
            elif isinstance(statement, ast.Assign):
                target = statement.targets[0]
                targets = text.names_in(target)
            self._names.update(zip(targets, self._several(value, len(targets)), strict=True))
            self._call.observer.assigned(statement, {name: self._names[name] for name in targets})
        return [
            self._call.cast(self._names[name], self._dtype(listed[output][0]))
            if output in listed
            else self._names[name]
            for name, output in zip([*declared, *op.mutates], op.outputs_by_name, strict=True)
        ]

    def _dtype(self, word: str) -> torch.dtype:
        """For a word of `infer_meta.dtypes`, or the `x` of `x.dtype`."""
        if word == "accumulate":
            return accumulator(self._call.dtype)
        if word in self._arguments and (dtype := self._arguments[word].dtype):
            return dtype
        if (words := _listed(self._op).get(word)) and words[0] != word:
            return self._dtype(words[0])
        if word in self._names or word in self._op.outputs_by_name:
            return self._names.get(word, Value(0)).dtype or self._call.dtype
        named: torch.dtype = getattr(torch, word)
        return named

    def _named_dtype(self, node: ast.expr) -> torch.dtype:
        if isinstance(node, ast.Attribute) and node.attr == "dtype":
            return self._dtype(text.name_of(node.value))
        word = text.name_of(node).removeprefix("torch.")
        if word in self._op.data_types:
            return self._dtype(word)
        named: torch.dtype = bits.FLOAT4 if word == "float4_e2m1fn" else getattr(torch, word)
        return named

    def _several(self, node: ast.expr, count: int) -> list[Value]:
        if isinstance(node, ast.Tuple):
            return list(map(self._value, node.elts))
        if not isinstance(node, ast.Call):
            return [self._value(node)]
        if callee := text.callee_of(node, self._call.library):
            return self._other_formula(callee, node, count)
        name = text.called_by(node, self._call.library)[0]
        if name == "topk":
            assert self._call.space
            axes = self._call.axes(text.name_of(text.keywords_of(node)["into"]))
            axes += self._call.axes(*text.axes_over(node))
            return positions.topk(self._call.space, self._value(node.args[0]), *axes)
        if name == "unstack":
            assert self._call.space
            axes = self._call.axes(*text.axes_over(node))
            return self._call.space.unstack(self._value(node.args[0]), *axes)
        return [self._built_in(name, node)]

    def _other_formula(self, callee: Op, node: ast.Call, count: int) -> list[Value]:
        given = {
            each.name: self._call.absent if each.default is None else Value(each.default)
            for each in callee.arguments
        }
        written = dict(zip(given, node.args, strict=False)) | text.keywords_of(node)
        options = written.keys() - set(callee.passable)
        for key, x in (pair for pair in written.items() if pair[0] not in options):
            is_dtype = key in callee.data_types and ast.unparse(x) != "None"
            given[key] = Value(self._named_dtype(x)) if is_dtype else self._value(x)
        operands = [given[each.name] for each in callee.tensors if each.name not in _listed(callee)]
        kinds = [kind_of(each.data) for each in operands if not each.is_absent]
        kind = max(kinds, default=self._call.kind)
        while callee.formula and kind not in callee.formula.programs:
            kind = callee.formula.promotes_to.get(kind, max(callee.formula.programs))
        own = text.renaming_in(callee, node)
        renamed = {**self._call.renamed, **{k: self._call.axes(*v) for k, v in own.items()}}
        call = replace(self._call, kind=kind, renamed=renamed)
        if call.space and callee.formula and callee.takes_key:
            dims = callee.formula.frame.inputs
            rows = [name for name in callee.tensors_by_name if ELLIPSIS in dims[name]]
            named = call.axes(*(axis for name in rows for axis in dims[name] if axis != ELLIPSIS))
            leading = random.leading_axes(call.space, [given[name].data for name in rows], named)
            rest = renamed[ELLIPSIS] if ELLIPSIS in own else leading
            inner = call.draws.inside(node, call.draws.of(callee, call.library, kind), rest)
            call = replace(call, draws=inner)
        results = _Walker(callee, call, given).outputs()
        if "backward" not in options and (entry := declared_entry(callee, call.library)):
            results = _with_entry(callee, entry, call, given, results)
        return results if len(results) == count else [results[at] for at in callee.visible_outputs]

    def _value(self, node: ast.expr) -> Value:
        return self._call.observer.computed(node, self._computed(node))

    def _computed(self, node: ast.expr) -> Value:
        function = self._call.function
        match node:
            case ast.Constant(value=value):
                return self._call.absent if value is None else Value(value)
            case ast.Name():
                return self._names.get(text.name_of(node)) or Value(_CONSTANTS[text.name_of(node)])
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self._value(operand)
            case ast.UnaryOp(op=op, operand=operand):
                return function(_OPERATORS[type(op)], self._value(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return function(_OPERATORS[type(op)], self._value(left), self._value(right))
            case ast.BoolOp(op=op, values=values):
                return reduce(lambda a, b: self._connect(op, a, b), map(self._value, values))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                condition = function("bool", self._value(test))
                return function("where", condition, self._value(body), self._value(orelse))
            case ast.Compare(left=left, ops=ops, comparators=rest):
                tests = map(self._compare, ops, pairwise([left, *rest]))
                return reduce(lambda a, b: function("bitwise_and", a, b), tests)
            case ast.Call():
                return self._several(node, 1)[0]
        raise SyntaxError(f"`{ast.unparse(node)}` is no formula")

    def _connect(self, op: ast.boolop, left: Value, right: Value) -> Value:
        if isinstance(left.data, Tensor) or isinstance(right.data, Tensor):
            return self._call.function(_OPERATORS[type(op)], left, right)
        return left if bool(left.data) == isinstance(op, ast.Or) else right

    def _compare(self, op: ast.cmpop, sides: tuple[ast.expr, ast.expr]) -> Value:
        left, right = self._value(sides[0]), sides[1]
        if isinstance(op, ast.Is | ast.IsNot):
            is_absent = self._arguments[text.name_of(sides[0])].is_absent
            return Value(is_absent == isinstance(op, ast.Is))
        if isinstance(right, ast.Tuple | ast.List):
            is_in = left.data in [self._value(each).data for each in right.elts]
            return Value(is_in == isinstance(op, ast.In))
        return self._call.function(_OPERATORS[type(op)], left, self._value(right))

    def _random(self, name: str, node: ast.Call) -> Value:
        call, space, rest = self._call, self._call.space, self._call.draws.rest
        assert space
        if name in random.DRAWS:
            named = text.axes_over(node) if node.keywords else [ELLIPSIS]
            axes = [a for each in named for a in (rest if each == ELLIPSIS else call.axes(each))]
            return call.draws.drawn(name, node, space, axes)
        value, dtype = self._value(node.args[0]), self._named_dtype(node.args[1])
        x = as_tensor(call.nudged(value))
        axes = [*rest] if call.draws.is_elementwise else random.varying_axes(space, [x])
        number = call.draws.drawn("uniform", node, space, axes).data
        return call.cast(Value(random.rounded(x, number, dtype), value.invalid, None, True), dtype)

    def _placed(self, name: str, node: ast.Call, given: list[Value], axes: list[str]) -> Value:
        call, keywords = self._call, text.keywords_of(node)
        assert call.space and self._op.formula
        options = {key: self._value(x) for key, x in keywords.items() if key in ("by", "where")}
        if name != "put":
            into = call.axes(text.name_of(keywords["into"]))
            return positions.by_position(call.space, name, given[0], options, [*into, *axes])
        patterns = self._op.formula.frame.inputs
        named = (
            text.name_of(each) for each in ast.walk(node.args[2]) if isinstance(each, ast.Name)
        )
        orders = [call.axes(*patterns[each]) for each in named if each in patterns]
        return positions.put(call.space, given, options, axes[0], orders)

    def _built_in(self, name: str, node: ast.Call) -> Value:
        call, space = self._call, self._call.space
        if name in random.DRAWS or random.is_stochastic(node):
            return self._random(name, node)
        if name in ("cast", "bitcast"):
            convert = call.cast if name == "cast" else call.bitcast
            return convert(self._value(node.args[0]), self._named_dtype(node.args[1]))
        if name in ("index", "size"):
            assert space
            axes = call.axes(text.name_of(node.args[0]))
            return space.index(*axes) if name == "index" else Value(space.count(axes))
        given = list(map(self._value, node.args))
        if not node.keywords:
            return call.function(ALIASES.get(name, name), *given)
        assert space
        axes = call.axes(*text.axes_over(node))
        if "list" in axes and "list" not in space.sizes:
            return call.observer.total(node, given[0])
        if name == "put" or "by" in text.keywords_of(node):
            return self._placed(name, node, given, axes)
        if fill := text.keywords_of(node).get("fill"):
            position, size = given[1], Value(space.count(axes))
            tests = (
                call.function("less", position, Value(0)),
                call.function("greater_equal", position, size),
            )
            taken = space.take(given[0], position, *axes)
            return call.function(
                "where", call.function("bitwise_or", *tests), self._value(fill), taken
            )
        if name in RUNNING:
            options = {
                key: self._value(x) for key, x in text.keywords_of(node).items() if key != "over"
            }
            given += [options.get("start", Value(0))] if name == "scan" else []
            return space.running(
                name, given, *axes, reverse=bool(options.get("reverse", Value(0)).data)
            )
        if name == "take":
            return space.take(given[0], given[1], *axes)
        if name == "dot":
            return space.dot(given[0], given[1], axes)
        if name == "stack":
            return space.stack(given, *axes)
        return space.reduce(name, given[0], axes) if axes else given[0]


def _with_entry(
    callee: Op, entry: Entry, call: _Call, given: Mapping[str, Value], results: list[Value]
) -> list[Value]:
    """Return the results of a called formula, whose gradients are those of its backward entry."""
    if entry.op.name in call.entries:
        return results
    inner = replace(call, entries=(*call.entries, entry.op.name))
    if call.space and not callee.is_elementwise and ELLIPSIS not in call.renamed:
        # Autograd sums a gradient along the leading axes that its input lacks.
        inner = replace(inner, renamed={**call.renamed, ELLIPSIS: []})
    return entry.applied(
        given, results, call.absent, lambda passed: _Walker(entry.op, inner, passed).outputs()
    )


def _promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    kind = max(map(kind_of, dtypes))
    # torch refuses to promote its rarer dtypes, even with a mask.
    rivals = {each for each in dtypes if kind_of(each) >= min(kind, Kind.FLOATING)}
    return reduce(torch.promote_types, rivals)


def _unselected(op: Op, given: Sequence[torch.dtype]) -> torch.dtype:
    """Return the kernel's dtype for a call whose tensors are all listed in `infer_meta.dtypes`."""
    own = [getattr(torch, each.name) for every in op.kernel.dtypes.values() for each in every]
    wider = [d for d in own if torch.can_cast(given[0], d) and d.itemsize > given[0].itemsize]
    return next((d for d in (torch.get_default_dtype(), *given, *wider) if d in own), given[0])


def _space(op: Op, arguments: Mapping[str, Any]) -> Space | None:
    if op.is_elementwise:
        return None
    assert op.formula and op.infer_meta and op.infer_meta.axes
    axes = op.infer_meta.axes
    pairs = zip(axes.inputs, (arguments[each.name] for each in op.tensors), strict=False)
    counts = {each.name: arguments[each.name] for each in op.arguments if each.type.is_integer}
    counts = {name: count for name, count in counts.items() if count is not None}
    unplaced = (Pattern((Size((axis,)),)) for axis in op.formula.frame.unplaced)
    return Space(
        [*axes.inputs, *axes.outputs, *unplaced],
        [(pattern, x) for pattern, x in pairs if x is not None],
        counts,
        op.infer_meta.sizes,
    )


def _output_dtype(value: Value, call: _Call) -> torch.dtype | None:
    if value.dtype not in (None, bits.FLOAT4) and not value.is_argument:
        return value.dtype
    kind = kind_of(value.data)
    if call.space is None or not isinstance(value.data, Tensor):
        return None
    if kind == Kind.BOOL:
        return torch.bool
    return call.dtype if kind == kind_of(call.dtype) >= Kind.FLOATING else None


def _with_tails(
    op: Op, fronts: Sequence[Tensor], tensors: Mapping[str, Tensor]
) -> Iterator[Tensor]:
    assert op.infer_meta and op.infer_meta.axes
    for output, pattern, front in zip(op.outputs, op.infer_meta.axes.outputs, fronts, strict=True):
        inputs = zip(op.tensors_by_name, op.infer_meta.axes.inputs, strict=False)
        alike = [tensors[name] for name, each in inputs if each == pattern and name in tensors]
        if not (pattern.tail and alike):
            yield front
            continue
        source = tensors.get(op.infer_meta.tails.get(output.name, ""), torch.zeros_like(alike[0]))
        tail = source[..., front.shape[-1] :].expand(*front.shape[:-1], -1)
        yield torch.cat([front, tail.to(front.dtype)], -1)


def evaluate(
    op: Op,
    arguments: Mapping[str, Any],
    library: Mapping[str, Op],
    *,
    like: Mapping[str, Any] | None = None,
    nudge: int = 0,
    observer: Observer | None = None,
) -> Evaluated:
    """Compute in the dtypes of `arguments`, which may be wider copies of those of `like`.

    Casts follow the dtypes of `like`. A `nudge` of 1 or -1 rounds up or down each computed value
    that is so near a boundary that a right kernel might land on either side.
    """
    if op.unpacked:
        names, given = bits.packed_names(op), dict(arguments)
        own = {name: x for name, x in given.items() if name in names and x is not None}
        given |= {name: bits.unpacked(x) for name, x in own.items()}
        like = {**(like or arguments), **dict.fromkeys(own, torch.empty(0, dtype=bits.FLOAT4))}
        found = evaluate(op.unpacked, given, library, like=like, nudge=nudge, observer=observer)
        for at in (at for at, name in enumerate(op.outputs_by_name) if name in names):
            found.outputs[at], found.dtypes[at] = bits.packed(found.outputs[at]), torch.uint8
        return found
    kernel = op.formula
    assert kernel
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    dtypes = {name: (like or arguments)[name].dtype for name in tensors}
    promoted = [name for name in tensors if name not in _listed(op)]
    selecting = [dtypes[name] for name in promoted] or [_unselected(op, list(dtypes.values()))]
    dtype = _promoted(selecting)
    numbers = [arguments[name] for name, kind in kernel.attributes.items() if kind is None]
    kind = max(kind_of(each) for each in (dtype, *numbers) if each is not None)
    while kind not in kernel.programs:
        kind = kernel.promotes_to[kind]
    if kind == Kind.FLOATING > kind_of(dtype):
        dtype = torch.get_default_dtype()
    chosen = [arguments.get(each.name) for each in kernel.programs[kind].casts]
    if kind == Kind.FLOATING and any(each is torch.float64 for each in chosen):
        dtype = torch.float64
    given_dtypes = (tensors[name].dtype for name in promoted)
    zero = torch.zeros((), dtype=max(given_dtypes, key=kind_of, default=dtype))
    call = _Call(library, kind, dtype, zero, space := _space(op, arguments), nudge, bool(space))
    if op.takes_key:
        real = accumulator(zero.dtype) if is_inexact(zero.dtype) else torch.float64
        draws = random.Draws(int(arguments[KEY]), kernel.frame.order, real)
        call = replace(call, draws=draws.of(op, library, kind))
    if observer:
        observer.start(kind, space)
        call = replace(call, observer=observer)

    axes = op.infer_meta.axes if op.infer_meta else None
    given = {name: call.absent if x is None else Value(x) for name, x in arguments.items()}
    for at, name in enumerate(op.tensors_by_name):
        if (x := arguments[name]) is not None:
            x = space.spread(x, axes.inputs[at]) if space and axes else as_tensor(x)
            given[name] = Value(x, dtype=dtypes.get(name), is_argument=True)
    values = _Walker(op, call, given).outputs()

    if space and axes:
        if any(value.mask.any() for value in values):
            raise IndexError("an index of `take` is out of range")
        pairs = zip(values, axes.outputs, strict=True)
        outputs = [space.gathered(value.data, pattern, op.is_backward) for value, pattern in pairs]
        if any(map(_is_integral, outputs)):  # each then gets the dtype that torch would give it
            # An integer that `infer_meta.dtypes` lists, like an index, counts as an int64.
            listed = {n: given[n] for n in _listed(op) if n in tensors and _is_integral(tensors[n])}
            longs = {n: replace(each, data=each.data.long()) for n, each in listed.items()}
            narrow = _Walker(op, replace(call, widens=False), given | longs).outputs()
            outputs = [
                x.to(as_tensor(own.data).dtype) if _is_integral(x) else x
                for x, own in zip(outputs, narrow, strict=True)
            ]
        outputs = list(_with_tails(op, outputs, tensors))
    else:
        shape = torch.broadcast_shapes(*(each.shape for each in tensors.values()))
        outputs = [as_tensor(value.data).expand(shape) for value in values]
    return Evaluated(outputs, [_output_dtype(value, call) for value in values])
