"""The parser for `invoke` and `param`, which pass on an op's arguments beside literals."""

import re
from collections.abc import Iterable

from opwright.base.types import TENSOR, Family, Type
from opwright.diagnostics import MistakeError, Text
from opwright.spec.model import Invocation, Op, Operand, Reference, Symbol
from opwright.spec.syntax.defaults import is_literal_word, parse_literal
from opwright.spec.syntax.fields import as_texts, check_known
from opwright.spec.syntax.tokens import IDENTIFIER, Tokens
from opwright.spec.syntax.yaml_tree import List, Node

_NAME = IDENTIFIER.pattern
_TARGET = re.compile(rf"{_NAME}|{_NAME}::{_NAME}(\.{_NAME})?|{_NAME}(\.{_NAME})*:{_NAME}")
_PART = re.compile(rf"({_NAME})\s*\.\s*({_NAME})(?:\s*\(\s*\))?")
_KEYWORD = re.compile(rf"({_NAME})\s*=(?!=)\s*")
_PARTS = {"dtype": "dtype", "place": "device", "shape": "shape", "size": "length"}
_PART_TYPES = {"dtype": "DataType", "device": "Place", "shape": "IntArray", "length": "int"}
_EXAMPLE = "scale(out_grad, 2.0, bias = 0.0)"


def parse_operand(text: Text) -> Operand:
    if text.value == "None":
        return None
    if IDENTIFIER.fullmatch(text.value) and not is_literal_word(text.value):
        return Reference(text.value, text.span)
    if match := _PART.fullmatch(text.value):
        part = check_known(text.part(*match.span(2)), _PARTS, "something that can be passed on")
        return Reference(match[1], text.locate(*match.span(1)), _PARTS[part])
    return parse_literal(text)


def own_arguments(op: Op) -> tuple[Operand, ...]:
    return tuple(Reference(argument.name, argument.span) for argument in op.arguments)


def parse_call(text: Text, op: Op) -> Invocation:
    """A target with no parentheses gets the op's own arguments."""
    tokens = Tokens(text, _EXAMPLE)
    target = tokens.balanced("an op", "(")
    if not _TARGET.fullmatch(target.value):
        hint = "name an op of this library, `namespace::name`, or `module:function`"
        raise MistakeError("bad-invoke", f"cannot invoke `{target.value}`", target.span, hint)
    if re.fullmatch(r"\w+::\w*[^\W_]_(\.\w+)?", target.value) and not op.mutates:
        hint = "list that input under `mutates`, or drop the underscore and use `inplace`"
        raise MistakeError("bad-invoke", "this would overwrite an input", target.span, hint)
    if not tokens.accept("("):
        return Invocation(target, own_arguments(op))
    written = tokens.separated(lambda each: each.balanced("an argument", ",", ")"), ")")
    tokens.expect(")")
    tokens.finish()
    arguments: list[Operand] = []
    keywords: dict[str, tuple[Text, Operand]] = {}
    for item in written:
        match = _KEYWORD.match(item.value)
        if match and match[1] not in keywords:
            value = parse_operand(item.part(match.end(), len(item.value)))
            keywords[match[1]] = (item.part(*match.span(1)), value)
        elif keywords:
            hint = "give each keyword once, after the positional arguments"
            raise MistakeError("bad-invoke", "this argument is out of place", item.span, hint)
        else:
            arguments.append(parse_operand(item))
    return Invocation(target, tuple(arguments), tuple(keywords.values()))


def _listed(text: Text) -> tuple[Operand, ...]:
    # YAML has taken the quotes off a string in a list.
    if text.span.source.text[text.span.start : text.span.start + 1] in ("'", '"'):
        if not IDENTIFIER.fullmatch(text.value) and text.value[:1] in ("'", '"', "{", "["):
            return (parse_literal(text),)
        return (text.value,)
    items = Tokens(text, "[x, axis, 1.0]").separated(lambda t: t.balanced("an argument", ","), "")
    return tuple(map(parse_operand, items))


def read_param(node: Node | None, op: Op) -> tuple[Operand, ...]:
    if node is None:
        return own_arguments(op)
    operands: list[Operand] = []
    for item in node.items if isinstance(node, List) else [node]:
        values = [each for text in as_texts(item, "param") for each in _listed(text)]
        if not isinstance(item, List):
            operands += values
            continue
        literals = [each for each in values if isinstance(each, int | float | str)]
        if len(literals) != len(values):
            message = "a list inside `param` holds only literals"
            raise MistakeError("bad-literal", message, item.span, "pass the arguments one by one")
        operands.append(tuple(literals))
    check_operands(operands, op)
    return tuple(operands)


def check_operands(operands: Iterable[Operand], op: Op) -> None:
    for operand in operands:
        if not isinstance(operand, Reference):
            continue
        name = check_known(Text(operand.name, operand.span), op.passable, "an argument of this op")
        argument = op.passable[name]
        if operand.part == "length":
            fits, wanted = argument.type.is_sequence, "a list"
        else:
            fits, wanted = argument.type == TENSOR, "a tensor"
        if operand.part and (argument.optional or not fits):
            message = f"`{name}` has no {operand.part} to pass on"
            hint = f"name {wanted} that is required"
            raise MistakeError("bad-literal", message, operand.span, hint)


def type_of(operand: Operand, op: Op) -> tuple[Type, bool]:
    """Its type, and whether it may be None."""
    if isinstance(operand, Reference):
        if operand.part:
            return Type(_PART_TYPES[operand.part]), False
        return op.passable[operand.name].type, op.passable[operand.name].optional
    if operand is None:
        return TENSOR, True
    if isinstance(operand, Symbol):
        return Type(operand.type), operand.name is None
    if isinstance(operand, tuple):
        found = {type_of(item, op)[0].family for item in operand} or {Family.INTEGER}
        return Type.of(found.pop() if len(found) == 1 else Family.FLOAT, is_list=True), False
    return Type(type(operand).__name__), False
