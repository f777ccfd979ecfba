"""Walks the text of a formula, and of those that it calls."""

import ast
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from itertools import pairwise

import torch
from torch import Tensor

from opwright.axes.model import ELLIPSIS
from opwright.spec.model import Op
from opwright.testing.evaluator import bits, positions, random, text
from opwright.testing.evaluator.calls import Call, listed_dtypes
from opwright.testing.evaluator.entries import Entry, declared_entry
from opwright.testing.evaluator.functions import ALIASES, as_tensor, kind_of
from opwright.testing.evaluator.named_axes import Value
from opwright.testing.evaluator.scans import RUNNING
from opwright.testing.tensors import accumulator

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


class Walker:
    """Runs the statements of one formula."""

    def __init__(self, op: Op, call: Call, arguments: Mapping[str, Value]) -> None:
        self._op, self._call = op, call
        self._arguments = {a.name: call.attribute(a, arguments[a.name]) for a in op.arguments}
        self._names = dict(self._arguments)

    def outputs(self) -> list[Value]:
        op, listed = self._op, listed_dtypes(self._op)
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
        if (words := listed_dtypes(self._op).get(word)) and words[0] != word:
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
        operands = [
            given[each.name] for each in callee.tensors if each.name not in listed_dtypes(callee)
        ]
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
        results = Walker(callee, call, given).outputs()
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
    callee: Op, entry: Entry, call: Call, given: Mapping[str, Value], results: list[Value]
) -> list[Value]:
    """Return the results of a called formula, whose gradients are those of its backward entry."""
    if entry.op.name in call.entries:
        return results
    inner = replace(call, entries=(*call.entries, entry.op.name))
    if call.space and not callee.is_elementwise and ELLIPSIS not in call.renamed:
        # Autograd sums a gradient along the leading axes that its input lacks.
        inner = replace(inner, renamed={**call.renamed, ELLIPSIS: []})
    return entry.applied(
        given, results, call.absent, lambda passed: Walker(entry.op, inner, passed).outputs()
    )
