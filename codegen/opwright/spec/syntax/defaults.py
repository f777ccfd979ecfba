"""Evaluates default values, which are written in C++."""

import ast
import json
import math
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

from opwright.base.types import Family, Type
from opwright.compiler.ir.dtypes import PLAIN_DTYPES
from opwright.diagnostics import MistakeError, Text
from opwright.spec.model import Symbol, Value
from opwright.spec.syntax.yaml_tree import List, Node

_MAX_CHARACTERS = 1000
_UNREADABLE = (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError)
_WORDS: dict[str, Value] = {
    "true": True,
    "false": False,
    "INT64_MAX": 2**63 - 1,
    "INT_MAX": 2**31 - 1,
    "INFINITY": math.inf,
    "inf": math.inf,
}
_STRING = r'"(?:[^"\\]|\\.)*"|\'(?:[^\'\\]|\\.)*\''
_CPP_ONLY = re.compile(rf"{_STRING}|(?P<suffix>(?<=[\d.])(?:[fF]|[uU]?[lL]{{1,2}})\b)|[{{}}]")
# C++ spellings of a string, and of a list.
_STD_STRING = re.compile(r"std::string\((.*)\)", re.DOTALL)
_STD_VECTOR = re.compile(r"std::vector<[\w:]+>(?:\(\)|(\{.*\}))", re.DOTALL)
_SYMBOLS = {
    **{f"DataType::{name.upper()}": Symbol("DataType", name) for name in PLAIN_DTYPES},
    "DataType::UNDEFINED": Symbol("DataType", None),
    "CPUPlace()": Symbol("Place", "cpu"),
    "GPUPlace()": Symbol("Place", "cuda"),
    "XPUPlace()": Symbol("Place", "xpu"),
    "Place()": Symbol("Place", None),
}


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int) and a % b:
        raise ValueError  # C++ and Python disagree
    return a // b if isinstance(a, int) and isinstance(b, int) else a / b


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def _as_python(match: re.Match[str]) -> str:
    return "" if match["suffix"] else {"{": "[", "}": "]"}.get(match[0], match[0])


def _number(node: ast.expr) -> int | float:
    value = _evaluate(node)
    if not isinstance(value, int | float):
        raise ValueError
    return value


def _evaluate(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() as value):
            return value
        case ast.Name(id=word):
            return _WORDS[word]
        case ast.List(elts=items):
            return tuple(map(_evaluate, items))
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](_number(operand))
        case ast.BinOp(left=left, op=op, right=right):
            return _OPERATORS[type(op)](_number(left), _number(right))
    raise ValueError


def _fit(value: Any, type_: Type) -> Value:
    family = type_.family
    if type_.is_sequence:
        items = value if isinstance(value, tuple) or type_.is_list else (value,)
        if isinstance(items, tuple):
            return tuple(_fit(item, Type.of(family)) for item in items)
    elif isinstance(value, str) and family is Family.STRING:
        return value.encode().decode()  # refuses lone surrogates
    elif isinstance(value, float) and family in (Family.FLOAT, Family.NUMBER):
        if not math.isnan(value):
            return value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        if family is Family.INTEGER:
            return int(value)
        if family is Family.FLOAT and not isinstance(value, bool):
            return float(value)
        if family is Family.NUMBER or (family is Family.BOOL and value in (0, 1)):
            return bool(value) if family is Family.BOOL else value
    raise ValueError


def _read(text: Text) -> Any:
    if len(text.value) > _MAX_CHARACTERS:
        raise ValueError
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(_CPP_ONLY.sub(_as_python, text.value).replace("\n", " "), mode="eval")
    return _evaluate(tree.body)


def parse_default(text: Text, type_: Type) -> Value:
    if type_.family is Family.TENSOR:
        hint = "remove it, and list the tensor under `optional`"
        raise MistakeError("bad-default", "a tensor cannot have a default", text.span, hint)
    symbol = _SYMBOLS.get("Place()" if text.value == "{}" else text.value)
    if symbol and Type(symbol.type).family is type_.family:
        return symbol
    try:
        return _fit(_read(text), type_)
    except _UNREADABLE:
        message = f"`{text.value}` is not a value of type `{type_}`"
        hint = f"write a literal, such as `{'{}' if type_.is_sequence else type_.family.example}`"
        raise MistakeError("bad-default", message, text.span, hint) from None


def read_value(node: Node, type_: Type) -> Value:
    """A value for an attribute: in C++, or as YAML would write it."""
    if isinstance(node, List) and type_.is_sequence:
        return tuple(read_value(each, Type.of(type_.family)) for each in node.items)
    if not isinstance(node, Text):
        raise MistakeError("bad-default", f"this is not a `{type_}`", node.span, "write a literal")
    text = node
    if match := _STD_STRING.fullmatch(text.value) or _STD_VECTOR.fullmatch(text.value):
        text = Text(match[1] or "{}", text.span)
    if type_.single is Family.STRING and not text.value.startswith('"'):
        return text.value
    return parse_default(text, type_)


def _checked(value: Any) -> Value:
    if isinstance(value, tuple):
        return tuple(map(_checked, value))
    return _fit(value, Type.of(Family.STRING if isinstance(value, str) else Family.NUMBER))


def parse_literal(text: Text) -> Value:
    """A value whose type is not declared."""
    try:
        return _SYMBOLS.get(text.value) or _checked(_read(text))
    except _UNREADABLE:
        message = f"`{text.value}` is neither an argument nor a literal"
        hint = 'write a name, `x.dtype()`, or a value such as `1.0`, `true`, `"text"` or `{0, 1}`'
        raise MistakeError("bad-literal", message, text.span, hint) from None


def is_literal_word(word: str) -> bool:
    return word in _WORDS or word in ("True", "False")


def format_value(value: Value) -> str:
    """As a spec would write it."""
    if isinstance(value, Symbol):
        return next(text for text, symbol in _SYMBOLS.items() if symbol == value)
    if isinstance(value, tuple):
        return f"{{{', '.join(map(format_value, value))}}}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return str(value).lower().replace("inf", "INFINITY")
