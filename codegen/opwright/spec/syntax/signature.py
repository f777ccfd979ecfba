"""The one parser for `args`, `output`, `forward` and `inplace`."""

from collections.abc import Collection, Sequence

from opwright.base.types import ARRAYS, FAMILIES, SINGLES, TENSOR, Family, Type
from opwright.diagnostics import MistakeError, Reporter, Span, Text, suggest
from opwright.spec.model import Argument, Forward, Output, Symbol, Value
from opwright.spec.syntax.defaults import format_value, parse_default
from opwright.spec.syntax.tokens import Tokens

# The runtime keeps sets of arguments and outputs in 64-bit words.
MAX_ARGUMENTS = 60
# What a Scalar can hold. Paddle gives those names in lower case, and its classes in upper.
_PLAIN_TYPES = tuple(filter(str.islower, SINGLES))


def _type_name(tokens: Tokens, known: Collection[str], reporter: Reporter) -> Text:
    """After a misspelt type, it goes on with the one that was meant."""
    word = tokens.word("a type")
    if word.value in known:
        return word
    message, hint = f"`{word.value}` is not a type that can stand here", suggest(word.value, known)
    if (meant := hint.nearest()) is None or tokens.peek() in (",", "=", ":"):
        raise MistakeError("unknown-type", message, word.span, hint)
    reporter.error("unknown-type", message, word.span, hint)
    return Text(meant, word.span)


def _list_suffix(tokens: Tokens) -> bool:
    is_list = tokens.accept("[")
    if is_list:
        tokens.expect("]")
    return is_list


def _argument(tokens: Tokens, reporter: Reporter) -> Argument:
    base, holds = _type_name(tokens, FAMILIES, reporter).value, None
    if FAMILIES[base] is Family.NUMBER and tokens.accept("("):
        holds = _type_name(tokens, _PLAIN_TYPES, reporter).value
        tokens.expect(")")
    may_be_list = base not in ARRAYS and not FAMILIES[base].is_symbol
    type_ = Type(base, may_be_list and _list_suffix(tokens), holds)
    name = tokens.word("an argument name")
    default: Value | None = None
    if tokens.accept("="):
        written = tokens.balanced("a default value", ",", ")")
        default = 0  # stands in for one that cannot be read
        with reporter.attempt():
            default = parse_default(written, type_)
    undefined = isinstance(default, Symbol) and default.name is None
    return Argument(name.value, type_, name.span, default, optional=undefined)


def _arguments(tokens: Tokens, reporter: Reporter) -> tuple[Argument, ...]:
    tokens.expect("(")
    arguments = tokens.separated(lambda _: _argument(tokens, reporter), ")")
    tokens.expect(")")
    return arguments


def _output(tokens: Tokens, reporter: Reporter) -> Output:
    name = Text("out", _type_name(tokens, (TENSOR.base,), reporter).span)
    type_, size = Type.of(Family.TENSOR, _list_suffix(tokens)), None
    if tokens.accept("("):
        name = tokens.word("an output name")
        if tokens.accept("@"):
            tokens.word("the class that Paddle gives the tensor")
        tokens.expect(")")
    if type_.is_list and tokens.accept("{"):
        size = tokens.balanced("a size", "}")
        tokens.expect("}")
    return Output(name.value, type_, name.span, size)


def _outputs(tokens: Tokens, reporter: Reporter) -> tuple[Output, ...]:
    return tokens.separated(lambda _: _output(tokens, reporter), "")


def _pairs_in_brackets(tokens: Tokens) -> list[tuple[Text, Text]]:
    tokens.expect("(")
    pairs: list[tuple[Text, Text]] = []
    while not pairs or tokens.accept(","):
        argument = tokens.word("an argument name")
        tokens.expect("->")
        pairs.append((argument, tokens.word("an output name")))
    tokens.expect(")")
    return pairs


def check_size(parts: Sequence[object], span: Span) -> None:
    if len(parts) > MAX_ARGUMENTS:
        message = f"this needs an op with more than {MAX_ARGUMENTS} arguments and outputs"
        raise MistakeError("limit", message, span, "split the op; --allow-missing skips it")


def parse_arguments(text: Text, reporter: Reporter) -> tuple[Argument, ...]:
    tokens = Tokens(text, "(Tensor x, float alpha = 1.0)")
    arguments = _arguments(tokens, reporter)
    tokens.finish()
    return arguments


def parse_listed_arguments(text: Text, reporter: Reporter) -> tuple[Argument, ...]:
    """An item of a YAML list, which has no parentheses."""
    tokens = Tokens(text, "Tensor x")
    return tokens.separated(lambda _: _argument(tokens, reporter), "")


def parse_outputs(text: Text, reporter: Reporter) -> tuple[Output, ...]:
    return _outputs(Tokens(text, "Tensor(out), Tensor(mask)"), reporter)


def parse_forward(text: Text, reporter: Reporter) -> Forward:
    tokens = Tokens(text, "name (Tensor x, float alpha) -> Tensor(out)")
    name, arguments = tokens.word("the forward op's name"), _arguments(tokens, reporter)
    tokens.expect("->")
    return Forward(name, arguments, _outputs(tokens, reporter))


def parse_pairs(text: Text) -> tuple[tuple[Text, Text], ...]:
    groups = Tokens(text, "(x -> out), (y -> mask)").separated(_pairs_in_brackets, "")
    return tuple(pair for group in groups for pair in group)


def parse_names(text: Text) -> tuple[Text, ...]:
    return Tokens(text, "x, y").separated(lambda tokens: tokens.word("a name"), "")


def format_arguments(arguments: Sequence[Argument]) -> str:
    defaults = ("" if a.default is None else f" = {format_value(a.default)}" for a in arguments)
    listed = (f"{a.type} {a.name}{default}" for a, default in zip(arguments, defaults, strict=True))
    return f"({', '.join(listed)})"


def format_outputs(outputs: Sequence[Output]) -> str:
    return ", ".join(
        f"{o.type}({o.name})" + (f"{{{o.size.value}}}" if o.size else "") for o in outputs
    )
