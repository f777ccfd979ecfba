"""Turns the text of a formula into an expression graph. Nothing in it is executed."""

import ast
import math
from collections.abc import Sequence
from functools import cache, partial, reduce
from itertools import pairwise

from opwright.compiler.checks.requirements import Requirement
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import INPUT, constant, matches, present, tensor
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.forms.reductions import SUM
from opwright.compiler.forms.segments import BY_POSITION
from opwright.compiler.forms.stack import UNSTACK
from opwright.compiler.forms.table import FORMS
from opwright.compiler.forms.topk import TOP
from opwright.compiler.ir.expr import Expr, Number, postorder, substitute
from opwright.compiler.ir.frame import Frame
from opwright.compiler.syntax.calls import Calls, Inlined, called_name, requirements_of
from opwright.compiler.syntax.form_calls import FixedSizes, FormCall
from opwright.compiler.syntax.hints import (
    NAME_THE_FACTOR,
    assignment_hint,
    integer_hint,
    lacking_hint,
    refuse_running_positions,
    refuse_torch_form,
)
from opwright.compiler.syntax.inlining import OwnString, Passed
from opwright.compiler.syntax.scope import Callee, Formula, Scope
from opwright.compiler.syntax.snippet import Snippet
from opwright.compiler.syntax.totals import is_total, parse_total
from opwright.diagnostics import MistakeError, Span, SpecFile, Text, gathering, suggest

MAX_CHARACTERS = 20_000
MAX_DEPTH = 200

CONSTANTS: dict[str, Number] = {
    "pi": math.pi,
    "e": math.e,
    "inf": math.inf,
    "nan": math.nan,
    "true": True,
    "false": False,
}
_OPERATORS: dict[type[ast.AST], Pointwise] = {
    ast.Add: fn.ADD,
    ast.Sub: fn.SUBTRACT,
    ast.Mult: fn.MULTIPLY,
    ast.Div: fn.DIVIDE,
    ast.FloorDiv: fn.FLOOR_DIVIDE,
    ast.Mod: fn.REMAINDER,
    ast.Pow: fn.POW,
    ast.BitAnd: fn.AND,
    ast.BitOr: fn.OR,
    ast.BitXor: fn.XOR,
    ast.LShift: fn.SHIFT_LEFT,
    ast.RShift: fn.SHIFT_RIGHT,
    ast.USub: fn.NEGATIVE,
    ast.Invert: fn.NOT,
    ast.Not: fn.LOGICAL_NOT,
    ast.And: fn.LOGICAL_AND,
    ast.Or: fn.LOGICAL_OR,
    ast.Eq: fn.EQUAL,
    ast.NotEq: fn.NOT_EQUAL,
    ast.Lt: fn.LESS,
    ast.LtE: fn.LESS_EQUAL,
    ast.Gt: fn.GREATER,
    ast.GtE: fn.GREATER_EQUAL,
}


def _connect(op: ast.boolop, left: Expr, right: Expr) -> Expr:
    """Between numbers, `and` and `or` give one of the two, so that `n or 1` is as in Python."""
    if not (left.uniform and right.uniform):
        return _OPERATORS[type(op)](left, right)
    branches = (left, right) if isinstance(op, ast.Or) else (right, left)
    return fn.WHERE(fn.BOOL(left), *branches)


class _Parser:
    def __init__(self, scope: Scope, mistakes: list[MistakeError]) -> None:
        self._scope = scope
        self._mistakes = mistakes
        self._values: dict[ast.AST, Expr] = {}
        #: For each name, the text that it was last assigned.
        self._sources: dict[str, tuple[Snippet, ast.expr]] = {}
        self.assigned: dict[str, Expr] = {}
        self.spans: dict[Expr, Span] = {}
        self.fixed = FixedSizes(scope.sizes)
        self.requirements: list[Requirement] = []
        self.inlined: list[Inlined] = []
        self.builtin_calls: list[Text] = []
        #: The names whose present values have been read.
        self.reread: set[str] = set()

    def read(self, text: Text, is_last: bool) -> None:
        self._snippet = Snippet(text, self._scope)
        self._mistake = self._snippet.mistake
        statements = self._snippet.statements()
        for statement in statements:
            self._check_write(statement)
            match statement:
                case ast.Assign(targets=[ast.Name() as target], value=value):
                    self._assign([self._snippet.name(target)], value)
                case ast.Assign(targets=[ast.Tuple(elts=targets)], value=value) if targets and all(
                    isinstance(each, ast.Name) for each in targets
                ):
                    names = [self._snippet.name(n) for n in targets if isinstance(n, ast.Name)]
                    self._assign(names, value)
                case ast.AugAssign(target=ast.Name() as target, op=op, value=value):
                    whole = ast.copy_location(ast.BinOp(target, op, value), statement)
                    self._assign([self._snippet.name(target)], whole)
                case ast.Expr(value=ast.Call(func=ast.Name(id="require")) as line) if (
                    "require" not in self._scope.siblings
                ):
                    self._require(line)
                case ast.Expr() if not self._scope.declared:
                    written = self._scope.written
                    hint = f"write `{written[0]} = ...`" if written else "add an `output`"
                    message = "the op has no output for this value"
                    raise self._mistake("formula-output", message, statement, hint)
                case ast.Expr(value=value) if is_last and statement is statements[-1]:
                    self._assign(self._scope.declared, value, is_result=True)
                case _:
                    hint = assignment_hint(self._snippet, statement)
                    raise self._mistake("formula-syntax", "expected an assignment", statement, hint)

    def _check_write(self, statement: ast.stmt) -> None:
        """A tensor that `mutates` does not list keeps its value, whatever the formula assigns."""
        scope = self._scope
        for node in ast.walk(statement):
            if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)):
                continue
            name = self._snippet.name(node)
            given = scope.arguments.get(name)
            if given is None or given.op is not INPUT or name in (*scope.written, *scope.outputs):
                continue
            if scope.written or isinstance(statement, ast.AugAssign):
                message = f"this does not write to the caller's `{name}`"
                hint = (
                    f"list `{name}` under `mutates` to write it; "
                    f"for a temporary, use a new name, as in `new_{name} = ...`"
                )
                raise self._mistake("formula-output", message, node, hint)

    def _require(self, line: ast.Call) -> None:
        hint = 'write `require(step > 0, "step counts from 1")`'
        match line:
            case ast.Call(args=[test], keywords=[]):
                message = f"`{self._snippet.source(test)}` must hold"
            case ast.Call(args=[test, ast.Constant(value=str() as message)], keywords=[]):
                pass
            case _:
                wanted = "`require` takes a condition and a text"
                raise self._mistake("formula-syntax", wanted, line, hint)
        if not (condition := self._expression(test, 0)).uniform:
            hint = "it can test attributes, `size` and `is None`"
            raise self._mistake("formula-type", "`require` cannot read a tensor", test, hint)
        span = self._snippet.span(test)
        self.requirements.append(Requirement(fn.BOOL(condition), message, span))

    def _several(self, node: ast.expr, count: int) -> list[Expr]:
        if isinstance(node, ast.Call) and count > 1:
            if callee := self._calls(1).callee(node):
                results = self._inline(callee, node, 1)
                return results if len(results) == count else [results[i] for i in callee.visible]
            _, name = called_name(self._snippet, node.func) or ("", "")
            if name in (UNSTACK.name, "topk"):
                form = TOP if name == "topk" else UNSTACK
                return form.parse_parts(self._form_call(name, node, 1), count)
            refuse_running_positions(self._snippet, node)
        return [self._expression(node, 0)]

    def _assign(self, names: Sequence[str], node: ast.expr, *, is_result: bool = False) -> None:
        if isinstance(node, ast.Tuple) and (is_result or len(names) > 1):
            parts, values = node.elts, [self._expression(each, 0) for each in node.elts]
        else:
            parts, values = [node] * len(names), self._several(node, len(names))
        if len(values) != len(names):
            owner = f"the op has {len(names)} output(s)" if is_result else f"{len(names)} are named"
            what = "output" if is_result else "name"
            hint = f"write one line for each {what}, as in `{names[0]} = ...`"
            message = f"this gives {len(values)} value(s), but {owner}"
            raise self._mistake("formula-output", message, node, hint)
        self.assigned.update(zip(names, values, strict=True))
        self.reread.difference_update(names)
        self._sources.update((n, (self._snippet, p)) for n, p in zip(names, parts, strict=True))

    def check_axes(self, output: str, wanted: Sequence[str]) -> None:
        """Raise at the first part of an output's formula that has an axis too many to sum."""
        snippet, node = self._sources[output]
        if summed := (self.assigned[output].axes & self._scope.summed).difference(wanted):
            self.assigned[output] = SUM(self.assigned[output], over=summed)
        for axis in self._scope.axes:
            if axis in self.assigned[output].axes and axis not in wanted:
                while inner := [c for c in ast.iter_child_nodes(node) if self._has(c, axis)]:
                    node = inner[0]  # type: ignore[assignment]
                message = f"the axis `{axis}` is left over, since `{output}` does not have it"
                hint = f"reduce it, as in `sum(v, over={axis})`, or give it to `{output}` in `axes`"
                if axis.isdigit():
                    hint = NAME_THE_FACTOR
                raise snippet.mistake("formula-axes", message, node, hint)

    def _has(self, node: ast.AST, axis: str) -> bool:
        return node in self._values and axis in self._values[node].axes

    def _form_call(self, name: str, node: ast.Call, depth: int) -> FormCall:
        value = partial(self._expression, depth=depth)
        snippet, scope = self._snippet, self._scope
        return FormCall(
            name, node, snippet, scope, self.fixed, self.spans, value, self.requirements
        )

    def _expression(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            message = f"this formula nests more than {MAX_DEPTH} deep"
            raise self._mistake("limit", message, node, "split it into `name = formula` lines")
        result = self._values[node] = self._convert(node, depth + 1)
        if result.args and result not in self.spans:
            self.spans[result] = self._snippet.span(node)
        return result

    def _convert(self, node: ast.expr, depth: int) -> Expr:
        def each(*children: ast.expr) -> list[Expr]:
            return [self._expression(child, depth) for child in children]

        match node:
            case ast.Constant(value=int() | float() | complex() as value):
                if isinstance(value, int) and value >= 2**63:
                    message = "this integer does not fit in an int64"
                    raise self._mistake("formula-type", message, node, integer_hint(value))
                return constant(value)
            case ast.Name():
                return self._name(node)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return each(operand)[0]
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](*each(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](*each(left, right))
            case ast.BoolOp(op=op, values=values):
                return reduce(partial(_connect, op), each(*values))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                condition, *branches = each(test, body, orelse)
                return fn.WHERE(fn.BOOL(condition), *branches)
            case ast.Compare(
                left=ast.Name() as name,
                ops=[ast.Is() | ast.IsNot() as test],
                comparators=[ast.Constant(value=None)],
            ):
                given = self._presence(name)
                return fn.LOGICAL_NOT(given) if isinstance(test, ast.Is) else given
            case ast.Compare() if matched := self._string_test(node):
                return matched
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(
                type(op) in _OPERATORS for op in ops
            ):
                pairs = zip(ops, pairwise(each(left, *rest)), strict=True)
                tests = [_OPERATORS[type(op)](*pair) for op, pair in pairs]
                return reduce(fn.AND, tests)
            case ast.Call() if called := called_name(self._snippet, node.func):
                return self._call(*called, node, depth)
        refuse_torch_form(self._snippet, node)
        hint = "use numbers, argument names, operators, and plain calls such as `exp(x)`"
        message = f"this is not {'a tensor' if self._scope.has_axes else 'an elementwise'} formula"
        raise self._mistake("formula-syntax", message, node, hint)

    def _name(self, node: ast.Name) -> Expr:
        name = self._snippet.name(node)
        if name in self.assigned:
            self.reread.add(name)
            return self.assigned[name]
        if name in self._scope.arguments:
            if leaf := self._scope.arguments[name]:
                return leaf
            hint = "formulas read tensors, and attributes that are numbers or bools"
            hint = f'test it, as in `{name} == "text"`' if name in self._scope.strings else hint
            hint = f"write `cast(v, {name})`" if name in self._scope.data_types else hint
            raise self._mistake("formula-type", f"a formula cannot read `{name}`", node, hint)
        if name in CONSTANTS:
            return constant(CONSTANTS[name])
        if name in self._scope.axes:
            hint = f"write `over={name}`, `index({name})` or `size({name})`"
            raise self._mistake("formula-axes", f"`{name}` is an axis, not a value", node, hint)
        nearest = suggest(name, [*self._scope.arguments, *self.assigned])
        unknown = self._mistake("unknown-name", f"`{name}` is not defined", node, nearest)
        self.assigned[name] = self._stand_in(unknown)  # so that it is reported once
        return self.assigned[name]

    def _presence(self, node: ast.Name) -> Expr:
        name = self._snippet.name(node)
        is_rebound = name in self.assigned and name not in self._scope.written
        if name not in self._scope.optional or is_rebound:
            hint = "list it under `optional`"
            raise self._mistake("formula-type", f"`{name}` is never None", node, hint)
        return present(name)

    def _string(self, node: ast.expr) -> str | OwnString | None:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return node.value
        name = self._snippet.name(node) if isinstance(node, ast.Name) else ""
        return OwnString(name) if name in self._scope.strings - self.assigned.keys() else None

    def _string_test(self, node: ast.Compare) -> Expr | None:
        """`mode == "a"`, `mode != "a"` or `mode in ("a", "b")`."""
        left, right = node.left, node.comparators[0]
        op = node.ops[0] if len(node.ops) == 1 else None
        if isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.Tuple | ast.List):
            own, texts = self._string(left), list(map(self._string, right.elts))
        elif isinstance(op, ast.Eq | ast.NotEq):
            sides = sorted(map(self._string, (left, right)), key=lambda each: isinstance(each, str))
            own, texts = sides[0], sides[1:]
        else:
            return None
        if not (isinstance(own, OwnString) and texts and all(isinstance(t, str) for t in texts)):
            return None
        choices = self._scope.choices.get(own.name)
        for text in (str(each) for each in texts if choices and each not in choices):
            message = f"`{own.name}` is never `{text}`"
            hint = suggest(text, choices or (), "or list it under the op's `choices`")
            raise self._mistake("unknown-name", message, node, hint)
        test = reduce(fn.OR, [matches(own.name, str(t)) for t in texts])
        return fn.LOGICAL_NOT(test) if isinstance(op, ast.NotEq | ast.NotIn) else test

    def _passed(self, node: ast.expr, depth: int) -> Passed:
        if isinstance(node, ast.Constant) and node.value is None:
            return None
        return self._expression(node, depth) if (text := self._string(node)) is None else text

    def _calls(self, depth: int) -> Calls:
        return Calls(self._snippet, self.fixed, partial(self._passed, depth=depth))

    def _inline(self, callee: Callee, node: ast.Call, depth: int) -> list[Expr]:
        results, requirements = self._calls(depth).inline(callee, node)
        self.inlined.append((results, requirements))
        inlined, span = postorder(results, self.spans.__contains__), self._snippet.span(node)
        self.spans.update((each, span) for each in inlined if each.args)
        return list(results)

    def _stand_in(self, unknown: MistakeError) -> Expr:
        """Record that a name is unknown, and return a value to go on with."""
        if self._scope.has_axes:  # it would have no axes, so each later line would seem wrong
            raise unknown
        self._mistakes.append(unknown)
        return constant(0)

    def _call(self, prefix: str, written: str, node: ast.Call, depth: int) -> Expr:
        if callee := self._calls(depth).callee(node):
            if len(callee.visible) > 1:
                message = f"`{written}` gives {len(callee.visible)} values"
                raise self._mistake("formula-call", message, node, f"write `a, b = {written}(...)`")
            return self._inline(callee, node, depth)[callee.visible[0]]
        if written in FORMS and is_total(call := self._form_call(written, node, depth)):
            return parse_total(call)
        if written in BY_POSITION and any(each.arg in ("by", "into") for each in node.keywords):
            return BY_POSITION[written].parse(self._form_call(written, node, depth))
        is_function = written in fn.BY_NAME
        if written in FORMS and (not is_function or node.keywords or len(node.args) == 1):
            return FORMS[written].parse(self._form_call(written, node, depth))
        if not is_function:
            message = f"`{written}` is not a function"
            known = [*fn.FUNCTIONS, *FORMS, *self._scope.siblings]
            hint = lacking_hint(self._snippet, written) or suggest(written, known)
            return self._stand_in(self._mistake("unknown-function", message, node.func, hint))
        if not prefix and written in self._scope.siblings:
            self.builtin_calls.append(Text(written, self._snippet.span(node.func)))
        return fn.BY_NAME[written].parse(self._form_call(written, node, depth))


def parse_formula(lines: Sequence[Text], span: Span, scope: Scope) -> Formula:
    text = "\n".join(line.value.strip() for line in lines)
    if len(text) > MAX_CHARACTERS:
        message = f"this formula has more than {MAX_CHARACTERS} characters"
        raise MistakeError("limit", message, span, "split it over several ops")
    with gathering() as mistakes:
        parser = _Parser(scope, mistakes)
        for line in lines:
            parser.read(line, is_last=line is lines[-1])
    assigned = [*scope.declared, *scope.written]
    for name, output in zip(assigned, scope.outputs, strict=True):
        if name not in parser.assigned:
            what = f"the output `{name}`" if name == output else f"`{name}`, which it mutates"
            message = f"the formula gives no value to {what}"
            raise MistakeError("formula-output", message, span, f"add a line `{name} = ...`")
        if scope.has_axes:
            parser.check_axes(name, scope.frame.outputs[output])
    outputs = tuple(parser.assigned[name] for name in assigned)
    names = {value: name for name, value in parser.assigned.items() if value.args}
    reread = (o for name, o in zip(assigned, scope.outputs, strict=True) if name in parser.reread)
    return Formula(
        outputs,
        span,
        text,
        parser.spans,
        names,
        parser.fixed.counts,
        parser.fixed.sizes,
        (*parser.requirements, *requirements_of(parser.inlined, outputs)),
        frozenset(reread),
        parser.builtin_calls,
    )


@cache
def _parse_definition(definition: str) -> Expr:
    span = Span(SpecFile("functions.py", "", definition), 0, len(definition))
    leaves = {name: tensor(name) for name in ("x", "y", "z", "g", "out")}
    scope = Scope(leaves, frozenset(), Frame.elementwise(leaves, ["result"]))
    return parse_formula([Text(definition, span)], span, scope).outputs[0]


def expand(definition: str, args: Sequence[Expr], **others: Expr) -> Expr:
    """A definition or derivative from the function table, applied to `args`."""
    values = {**dict(zip("xyz", args, strict=False)), **others}
    return substitute(_parse_definition(definition), {tensor(n): v for n, v in values.items()})
