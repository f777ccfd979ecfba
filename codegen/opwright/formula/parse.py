"""Turns the text of a formula into an expression graph. Nothing in it is executed."""

import ast
import keyword
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial, reduce
from itertools import pairwise
from string import ascii_uppercase

from opwright.diagnostics import Hint, MistakeError, Span, SpecFile, Text, gathering, suggest
from opwright.formula.expr import Expr, call, constant, present, substitute, tensor
from opwright.formula.functions import ALIASES, CONSTANTS, FUNCTIONS

MAX_CHARACTERS = 20_000
MAX_DEPTH = 200

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "shift_left",
    ast.RShift: "shift_right",
    ast.USub: "negative",
    ast.Invert: "bitwise_not",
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
_OWN_KEYWORDS = frozenset({"and", "or", "not", "if", "else", "is", "None", "True", "False"})
_WORD = re.compile(r"\b[A-Za-z_]\w*")


@dataclass(frozen=True, slots=True)
class Scope:
    """What a formula can see of its op."""

    #: None for an argument of a type that formulas cannot read.
    arguments: Mapping[str, Expr | None]
    optional: frozenset[str]
    outputs: Sequence[str]


@dataclass(frozen=True, slots=True)
class Formula:
    outputs: tuple[Expr, ...]
    span: Span
    text: str = ""
    spans: Mapping[Expr, Span] = field(default_factory=dict)
    #: The names that the author gave to temporaries.
    names: Mapping[Expr, str] = field(default_factory=dict)


class _Snippet:
    """One YAML string, parsed by Python's own parser."""

    def __init__(self, text: Text, scope: Scope) -> None:
        self.text = text
        self._lines = [0, *(match.end() for match in re.finditer("\n", text.value))]
        self._indent = len(text.value) - len(text.value.lstrip(" "))
        # A name that is a Python keyword hides behind one of equal length, so positions hold.
        words = set(_WORD.findall(text.value))
        names = set(keyword.kwlist) - (_OWN_KEYWORDS - {*scope.arguments, *scope.outputs})
        self._real_names: dict[str, str] = {}
        disguises = {}
        for word in sorted(words & names):
            options = (letter + word[1:] for letter in ascii_uppercase)
            disguises[word] = next((free for free in options if free not in words), word)
            self._real_names[disguises[word]] = word
            words.add(disguises[word])
        self._code = _WORD.sub(lambda match: disguises.get(match[0], match[0]), text.value)

    def name(self, node: ast.Name) -> str:
        return self._real_names.get(node.id, node.id)

    def _offset(self, line: int, column: int) -> int:
        line = min(max(line, 1), len(self._lines))
        return self._lines[line - 1] + column + (self._indent if line == 1 else 0)

    def span(self, node: ast.expr | ast.stmt) -> Span:
        start = self._offset(node.lineno, node.col_offset)
        return self.text.locate(start, self._offset(node.end_lineno or 1, node.end_col_offset or 0))

    def statements(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self._code[self._indent :]).body
        except SyntaxError as error:
            start = self._offset(error.lineno or 1, max((error.offset or 1) - 1, 0))
            start = min(start, len(self.text.value.rstrip()) - 1)
            span, reason = self.text.locate(start, start + 1), error.msg
        except (ValueError, RecursionError, MemoryError):
            span, reason = self.text.span, "it is too deeply nested, or holds a null character"
        hint = "use Python's expression syntax; for several lines, start with `expr : |`"
        raise MistakeError("formula-syntax", f"cannot parse this formula: {reason}", span, hint)


def _connect(op: ast.boolop, left: Expr, right: Expr) -> Expr:
    """Between numbers, `and` and `or` give one of the two, so that `n or 1` is as in Python."""
    if not (left.uniform and right.uniform):
        return call(_OPERATORS[type(op)], left, right)
    branches = (left, right) if isinstance(op, ast.Or) else (right, left)
    return call("where", call("bool", left), *branches)


class _Parser:
    def __init__(self, scope: Scope, mistakes: list[MistakeError]) -> None:
        self._scope = scope
        self._mistakes = mistakes
        self.assigned: dict[str, Expr] = {}
        self.spans: dict[Expr, Span] = {}

    def read(self, text: Text, is_last: bool) -> None:
        self._snippet = _Snippet(text, self._scope)
        statements = self._snippet.statements()
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name() as target], value=value):
                    self.assigned[self._snippet.name(target)] = self._expression(value, 0)
                case ast.Expr(value=value) if is_last and statement is statements[-1]:
                    self._assign_result(value)
                case _:
                    hint = "write `name = formula`; only the last line may be a bare formula"
                    raise self._mistake("formula-syntax", "expected an assignment", statement, hint)

    def _assign_result(self, node: ast.expr) -> None:
        outputs = self._scope.outputs
        values = node.elts if isinstance(node, ast.Tuple) else [node]
        if len(values) != len(outputs):
            message = f"this gives {len(values)} value(s), but the op has {len(outputs)} output(s)"
            hint = f"write one line for each output, as in `{outputs[0]} = ...`"
            raise self._mistake("formula-output", message, node, hint)
        self.assigned.update(zip(outputs, [self._expression(v, 0) for v in values], strict=True))

    def _mistake(
        self, code: str, message: str, node: ast.expr | ast.stmt, hint: Hint
    ) -> MistakeError:
        return MistakeError(code, message, self._snippet.span(node), hint)

    def _expression(self, node: ast.expr, depth: int) -> Expr:
        if depth > MAX_DEPTH:
            message = f"this formula nests more than {MAX_DEPTH} deep"
            raise self._mistake("limit", message, node, "split it into `name = formula` lines")
        result = self._convert(node, depth + 1)
        if result.args and result not in self.spans:
            self.spans[result] = self._snippet.span(node)
        return result

    def _convert(self, node: ast.expr, depth: int) -> Expr:
        def each(*children: ast.expr) -> list[Expr]:
            return [self._expression(child, depth) for child in children]

        match node:
            case ast.Constant(value=int() | float() | complex() as value):
                if isinstance(value, int) and value >= 2**63:
                    message = "this integer does not fit in 64 bits"
                    raise self._mistake("formula-type", message, node, "write it as a float")
                return constant(value)
            case ast.Name():
                return self._name(node)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return each(operand)[0]
            case ast.UnaryOp(op=op, operand=operand):
                return call(_OPERATORS[type(op)], *each(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return call(_OPERATORS[type(op)], *each(left, right))
            case ast.BoolOp(op=op, values=values):
                return reduce(partial(_connect, op), each(*values))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                condition, *branches = each(test, body, orelse)
                return call("where", call("bool", condition), *branches)
            case ast.Compare(
                left=ast.Name() as name,
                ops=[ast.Is() | ast.IsNot() as test],
                comparators=[ast.Constant(value=None)],
            ):
                given = self._presence(name)
                return call("logical_not", given) if isinstance(test, ast.Is) else given
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(
                type(op) in _OPERATORS for op in ops
            ):
                pairs = zip(ops, pairwise(each(left, *rest)), strict=True)
                tests = [call(_OPERATORS[type(op)], *pair) for op, pair in pairs]
                return reduce(lambda a, b: call("bitwise_and", a, b), tests)
            case ast.Call(func=ast.Name() as function, args=args, keywords=[]):
                called = self._function(function, len(args))
                return call(called, *each(*args)) if called in FUNCTIONS else constant(0)
        hint = "use numbers, argument names, operators, and plain calls such as `exp(x)`"
        raise self._mistake("formula-syntax", "this is not an elementwise formula", node, hint)

    def _name(self, node: ast.Name) -> Expr:
        name = self._snippet.name(node)
        if name in self.assigned:
            return self.assigned[name]
        if name in self._scope.arguments:
            if leaf := self._scope.arguments[name]:
                return leaf
            hint = "formulas read tensors, and attributes that are numbers or bools"
            raise self._mistake("formula-type", f"a formula cannot read `{name}`", node, hint)
        if name in CONSTANTS:
            return constant(CONSTANTS[name])
        nearest = suggest(name, [*self._scope.arguments, *self.assigned])
        self._mistakes.append(
            self._mistake("unknown-name", f"`{name}` is not defined", node, nearest)
        )
        self.assigned[name] = constant(0)  # so that it is reported once
        return self.assigned[name]

    def _presence(self, node: ast.Name) -> Expr:
        name = self._snippet.name(node)
        if name not in self._scope.optional or name in self.assigned:
            hint = "list the tensor under `optional`"
            raise self._mistake("formula-type", f"`{name}` is never None", node, hint)
        return present(name)

    def _function(self, node: ast.Name, given: int) -> str:
        written = self._snippet.name(node)
        name = ALIASES.get(written, written)
        if name not in FUNCTIONS:
            message, nearest = f"`{written}` is not a function", suggest(written, FUNCTIONS)
            self._mistakes.append(self._mistake("unknown-function", message, node, nearest))
            return name
        arity = FUNCTIONS[name].arity
        if given != arity:
            message = f"`{written}` takes {arity} argument(s), not {given}"
            hint = f"write `{written}({', '.join('xyz'[:arity])})`"
            raise self._mistake("formula-syntax", message, node, hint)
        return name


def parse_formula(lines: Sequence[Text], span: Span, scope: Scope) -> Formula:
    text = "\n".join(line.value.strip() for line in lines)
    if len(text) > MAX_CHARACTERS:
        message = f"this formula has more than {MAX_CHARACTERS} characters"
        raise MistakeError("limit", message, span, "split it over several ops")
    with gathering() as mistakes:
        parser = _Parser(scope, mistakes)
        for line in lines:
            parser.read(line, is_last=line is lines[-1])
    for output in scope.outputs:
        if output not in parser.assigned:
            message = f"the formula gives no value to the output `{output}`"
            raise MistakeError("formula-output", message, span, f"add a line `{output} = ...`")
    outputs = tuple(parser.assigned[output] for output in scope.outputs)
    names = {value: name for name, value in parser.assigned.items() if value.args}
    return Formula(outputs, span, text, parser.spans, names)


@cache
def _parse_definition(definition: str) -> Expr:
    span = Span(SpecFile("functions.py", "", definition), 0, len(definition))
    leaves = {name: tensor(name) for name in ("x", "y", "z", "g", "out")}
    scope = Scope(leaves, frozenset(), ["result"])
    return parse_formula([Text(definition, span)], span, scope).outputs[0]


def expand(definition: str, args: Sequence[Expr], **others: Expr) -> Expr:
    """A definition or derivative from the function table, applied to `args`."""
    values = {**dict(zip("xyz", args, strict=False)), **others}
    return substitute(_parse_definition(definition), {tensor(n): v for n, v in values.items()})
