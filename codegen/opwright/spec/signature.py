"""The one parser for `args`, `output`, `forward` and `inplace`."""

import re
from collections.abc import Callable
from typing import TypeVar

from opwright.diagnostics import MistakeError, Text, suggest
from opwright.spec.defaults import parse_default
from opwright.spec.model import Argument, Forward, Output, Type

_PLAIN_TYPES = ("bool", "int", "int64_t", "float", "double", "str")
_TYPES = ("Tensor", "Scalar", "IntArray", "DataType", "Place", *_PLAIN_TYPES)
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|\'(?:[^\'\\]|\\.)*\'|\w+|->|\S')
IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_Item = TypeVar("_Item")


class _Tokens:
    def __init__(self, text: Text, example: str) -> None:
        self._text = text
        self._example = example
        self._tokens = list(_TOKEN.finditer(text.value))
        self._next = 0

    def peek(self) -> str:
        return self._tokens[self._next][0] if self._next < len(self._tokens) else ""

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self._next += found
        return found

    def unexpected(self, wanted: str) -> MistakeError:
        found = f"`{self.peek()}`" if self.peek() else "the end"
        nearest = self._tokens[min(self._next, len(self._tokens) - 1)] if self._tokens else None
        span = self._text.locate(*nearest.span()) if nearest else self._text.span
        hint = f"the form is `{self._example}`"
        return MistakeError("signature-syntax", f"expected {wanted}, found {found}", span, hint)

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(f"`{token}`")

    def finish(self, wanted: str = "nothing more") -> None:
        if self.peek():
            raise self.unexpected(wanted)

    def word(self, wanted: str) -> Text:
        if not IDENTIFIER.fullmatch(self.peek()):
            raise self.unexpected(wanted)
        self._next += 1
        return self._text.part(*self._tokens[self._next - 1].span())

    def balanced(self, wanted: str, *stops: str) -> Text:
        """The text up to one of `stops` that is outside all brackets."""
        first, depth = self._next, 0
        while self.peek() and (depth > 0 or self.peek() not in stops):
            depth += (self.peek() in ("(", "{", "[")) - (self.peek() in (")", "}", "]"))
            self._next += 1
        if self._next == first:
            raise self.unexpected(wanted)
        return self._text.part(self._tokens[first].start(), self._tokens[self._next - 1].end())

    def separated(self, parse: Callable[["_Tokens"], _Item], end: str) -> tuple[_Item, ...]:
        items = []
        while self.peek() != end:
            items.append(parse(self))
            if not self.accept(",") and self.peek() != end:
                raise self.unexpected(f"`,` or `{end}`" if end else "`,`")
        return tuple(items)


def _type_name(tokens: _Tokens, known: tuple[str, ...]) -> Text:
    word = tokens.word("a type")
    if word.value not in known:
        message = f"`{word.value}` is not a type that can stand here"
        raise MistakeError("unknown-type", message, word.span, suggest(word.value, known))
    return word


def _list_suffix(tokens: _Tokens) -> bool:
    is_list = tokens.accept("[")
    if is_list:
        tokens.expect("]")
    return is_list


def _argument(tokens: _Tokens) -> Argument:
    base, holds = _type_name(tokens, _TYPES).value, None
    if base == "Scalar" and tokens.accept("("):
        holds = _type_name(tokens, _PLAIN_TYPES).value
        tokens.expect(")")
    type_ = Type(
        base, base not in ("IntArray", "DataType", "Place") and _list_suffix(tokens), holds
    )
    name = tokens.word("an argument name")
    default = None
    if tokens.accept("="):
        default = parse_default(tokens.balanced("a default value", ",", ")"), type_)
    return Argument(name.value, type_, name.span, default)


def _arguments(tokens: _Tokens) -> tuple[Argument, ...]:
    tokens.expect("(")
    arguments = tokens.separated(_argument, ")")
    tokens.expect(")")
    return arguments


def _output(tokens: _Tokens) -> Output:
    name = Text("out", _type_name(tokens, ("Tensor",)).span)
    type_, size = Type("Tensor", _list_suffix(tokens)), None
    if tokens.accept("("):
        name = tokens.word("an output name")
        tokens.expect(")")
    if type_.is_list and tokens.accept("{"):
        size = tokens.balanced("a size", "}").value
        tokens.expect("}")
    return Output(name.value, type_, name.span, size)


def _outputs(tokens: _Tokens) -> tuple[Output, ...]:
    if not tokens.peek():
        raise tokens.unexpected("an output")
    return tokens.separated(_output, "")


def _pair(tokens: _Tokens) -> tuple[Text, Text]:
    tokens.expect("(")
    argument = tokens.word("an argument name")
    tokens.expect("->")
    output = tokens.word("an output name")
    tokens.expect(")")
    return argument, output


def parse_arguments(text: Text) -> tuple[Argument, ...]:
    tokens = _Tokens(text, "(Tensor x, float alpha = 1.0)")
    arguments = _arguments(tokens)
    tokens.finish()
    return arguments


def parse_outputs(text: Text) -> tuple[Output, ...]:
    return _outputs(_Tokens(text, "Tensor(out), Tensor(mask)"))


def parse_forward(text: Text) -> Forward:
    tokens = _Tokens(text, "name (Tensor x, float alpha) -> Tensor(out)")
    name, arguments = tokens.word("the forward op's name"), _arguments(tokens)
    tokens.expect("->")
    return Forward(name, arguments, _outputs(tokens))


def parse_pairs(text: Text) -> tuple[tuple[Text, Text], ...]:
    return _Tokens(text, "(x -> out), (y -> mask)").separated(_pair, "")


def parse_names(text: Text) -> tuple[Text, ...]:
    return _Tokens(text, "x, y").separated(lambda tokens: tokens.word("a name"), "")
