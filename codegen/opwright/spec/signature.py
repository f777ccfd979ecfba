"""The one parser for `args`, `output`, `forward` and `inplace`."""

from collections.abc import Sequence

from opwright.diagnostics import MistakeError, Span, Text, suggest
from opwright.spec.defaults import parse_default
from opwright.spec.model import Argument, Forward, Output, Symbol, Type
from opwright.spec.tokens import Tokens

# The runtime keeps sets of arguments and outputs in 64-bit words.
_MAX_ARGUMENTS = 60
_PLAIN_TYPES = ("bool", "int", "int64_t", "float", "double", "str")
_TYPES = ("Tensor", "Scalar", "IntArray", "DataType", "Place", *_PLAIN_TYPES)


def _type_name(tokens: Tokens, known: tuple[str, ...]) -> Text:
    word = tokens.word("a type")
    if word.value not in known:
        message = f"`{word.value}` is not a type that can stand here"
        raise MistakeError("unknown-type", message, word.span, suggest(word.value, known))
    return word


def _list_suffix(tokens: Tokens) -> bool:
    is_list = tokens.accept("[")
    if is_list:
        tokens.expect("]")
    return is_list


def _argument(tokens: Tokens) -> Argument:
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
    undefined = isinstance(default, Symbol) and default.name is None
    return Argument(name.value, type_, name.span, default, optional=undefined)


def _arguments(tokens: Tokens) -> tuple[Argument, ...]:
    tokens.expect("(")
    arguments = tokens.separated(_argument, ")")
    tokens.expect(")")
    return arguments


def _output(tokens: Tokens) -> Output:
    name = Text("out", _type_name(tokens, ("Tensor",)).span)
    type_, size = Type("Tensor", _list_suffix(tokens)), None
    if tokens.accept("("):
        name = tokens.word("an output name")
        tokens.expect(")")
    if type_.is_list and tokens.accept("{"):
        size = tokens.balanced("a size", "}")
        tokens.expect("}")
    return Output(name.value, type_, name.span, size)


def _outputs(tokens: Tokens) -> tuple[Output, ...]:
    if not tokens.peek():
        raise tokens.unexpected("an output")
    return tokens.separated(_output, "")


def _pair(tokens: Tokens) -> tuple[Text, Text]:
    tokens.expect("(")
    argument = tokens.word("an argument name")
    tokens.expect("->")
    output = tokens.word("an output name")
    tokens.expect(")")
    return argument, output


def check_size(arguments: Sequence[Argument], outputs: Sequence[Output], span: Span) -> None:
    if len(arguments) + len(outputs) > _MAX_ARGUMENTS:
        message = f"this needs an op with more than {_MAX_ARGUMENTS} arguments and outputs"
        raise MistakeError("limit", message, span, "split the op")


def parse_arguments(text: Text) -> tuple[Argument, ...]:
    tokens = Tokens(text, "(Tensor x, float alpha = 1.0)")
    arguments = _arguments(tokens)
    tokens.finish()
    return arguments


def parse_outputs(text: Text) -> tuple[Output, ...]:
    return _outputs(Tokens(text, "Tensor(out), Tensor(mask)"))


def parse_forward(text: Text) -> Forward:
    tokens = Tokens(text, "name (Tensor x, float alpha) -> Tensor(out)")
    name, arguments = tokens.word("the forward op's name"), _arguments(tokens)
    tokens.expect("->")
    return Forward(name, arguments, _outputs(tokens))


def parse_pairs(text: Text) -> tuple[tuple[Text, Text], ...]:
    return Tokens(text, "(x -> out), (y -> mask)").separated(_pair, "")


def parse_names(text: Text) -> tuple[Text, ...]:
    return Tokens(text, "x, y").separated(lambda tokens: tokens.word("a name"), "")
