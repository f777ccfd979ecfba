"""Evaluates default values, which are written in C++."""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

from opwright.diagnostics import MistakeError, Text
from opwright.spec.model import Symbol, Type, Value

_MAX_CHARACTERS = 1000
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
_SYMBOLS = {"DataType": re.compile(r"DataType::\w+"), "Place": re.compile(r"\w+\(\)|\{\}")}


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
    base = type_.base
    if type_.is_list or base == "IntArray":
        items = value if isinstance(value, tuple) or type_.is_list else (value,)
        item_type = Type("int64_t" if base == "IntArray" else base)
        if isinstance(items, tuple):
            return tuple(_fit(item, item_type) for item in items)
    elif isinstance(value, str) and base == "str":
        return value.encode().decode()  # refuses lone surrogates
    elif isinstance(value, float) and base in ("float", "double", "Scalar"):
        if not math.isnan(value):
            return value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        if base in ("int", "int64_t"):
            return int(value)
        if base in ("float", "double") and not isinstance(value, bool):
            return float(value)
        if base == "Scalar" or (base == "bool" and value in (0, 1)):
            return bool(value) if base == "bool" else value
    raise ValueError


def _example(type_: Type) -> str:
    if type_.is_list or type_.base == "IntArray":
        return "{}"
    examples = {"str": '"text"', "bool": "false", "DataType": "DataType::FLOAT32"}
    return {**examples, "Place": "CPUPlace()", "int": "1", "int64_t": "1"}.get(type_.base, "1.0")


def parse_default(text: Text, type_: Type) -> Value:
    if type_.base == "Tensor":
        hint = "remove it, and list the tensor under `optional`"
        raise MistakeError("bad-default", "a tensor cannot have a default", text.span, hint)
    if type_.base in _SYMBOLS and _SYMBOLS[type_.base].fullmatch(text.value):
        return Symbol(text.value)
    try:
        if len(text.value) > _MAX_CHARACTERS:
            raise ValueError
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(_CPP_ONLY.sub(_as_python, text.value).replace("\n", " "), mode="eval")
        return _fit(_evaluate(tree.body), type_)
    except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        message = f"`{text.value}` is not a value of type `{type_}`"
        hint = f"write a literal, such as `{_example(type_)}`"
        raise MistakeError("bad-default", message, text.span, hint) from None
