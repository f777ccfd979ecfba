"""Reads the `infer_meta` section of an entry."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from opwright.axes.model import ABSENT, ELLIPSIS, Axes, Conditional, Pattern, Size, Test, axis_names
from opwright.axes.sizes import Sizes
from opwright.axes.syntax import AxesError, parse_axes
from opwright.base.types import TENSOR, Family, Type
from opwright.compiler.ir.dtypes import PACKED_FLOAT4
from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.shapes.builtins import BUILTINS
from opwright.spec.model import InferMeta, Op, Operand, Output
from opwright.spec.read.definitions import Sources
from opwright.spec.read.dtype_lists import expand_dtype
from opwright.spec.syntax.calls import check_operands, parse_operand, read_param, type_of
from opwright.spec.syntax.fields import Fields, as_text
from opwright.spec.syntax.sizes import read_sizes

ACCUMULATE = "accumulate"

_TESTED = {bool: (Family.BOOL,), int: (Family.INTEGER, Family.NUMBER), str: (Family.STRING,)}


def _check_count(patterns: Sequence[Pattern], names: Sequence[str], what: str) -> None:
    if len(patterns) != len(names) and (names or len(patterns) > 1 or patterns[0].items):
        message = f"this has dims for {len(patterns)} {what}(s), but the op has {len(names)}"
        where = (patterns[0].where[0], patterns[-1].where[1])
        raise AxesError(message, f"give the dims of: {', '.join(names) or 'nothing'}", where)


def _check_test(test: Test, op: Op) -> None:
    arguments = {argument.name: argument for argument in op.arguments}
    if (argument := arguments.get(test.argument)) is None:
        hint = str(suggest(test.argument, arguments))
        raise AxesError(f"`{test.argument}` is not an argument of this op", hint, test.where)
    if test.value is None:
        fits = argument.optional
    else:
        fits = argument.type.single in _TESTED[type(test.value)]
    if not fits:
        hint = 'test a bool as `flag`, an optional as `y is None`, and others as `mode == "a"`'
        raise AxesError(f"`{test.argument}` cannot be tested in this way", hint, test.where)


def _check_pattern(pattern: Pattern, op: Op, bound: set[str], optional: bool) -> None:
    for item in pattern.walk():
        if isinstance(item, Conditional):
            _check_test(item.test, op)
        elif item == ABSENT and not optional:
            raise AxesError("this tensor cannot be None", "list it under `optional`", pattern.where)
        elif item == ELLIPSIS and ELLIPSIS not in bound:
            raise AxesError("no input has `...`", "give one to an input", pattern.where)
        elif isinstance(item, Size) and (unknown := [n for n in item.names if n not in bound]):
            hint = suggest(unknown[0], bound - {ELLIPSIS})
            raise AxesError(f"no input gives the size of `{unknown[0]}`", str(hint), item.where)


def axes_of(text: Text, op: Op) -> Axes:
    """Parse them. The new value of a written argument has the dims of that argument."""
    axes = parse_axes(text.value)
    tensors, outputs = list(op.tensors_by_name), [output.name for output in op.declared_outputs]
    _check_count(axes.inputs, tensors, "tensor argument")
    _check_count(axes.outputs, outputs, "output")
    written = (axes.inputs[tensors.index(name)] for name in op.mutates)
    return Axes(axes.inputs, (*axes.outputs[: len(outputs)], *written))


@contextmanager
def located_in(text: Text) -> Iterator[None]:
    """Report an AxesError at its place in the `axes` that were written."""
    try:
        yield
    except AxesError as error:
        raise MistakeError("bad-axes", str(error), text.locate(*error.where), error.hint) from None


def _sized_axes(axes: Axes, op: Op) -> set[str]:
    return {*axis_names(axes.inputs), *(a.name for a in op.arguments if a.type.is_integer)}


def check_axes(axes: Axes, op: Op, fixed: Iterable[str] = ()) -> None:
    """Raise AxesError unless they fit the op's signature. The axes in `fixed` have sizes."""
    bound = _sized_axes(axes, op).union(fixed)
    for pattern, part in zip(axes.inputs, op.tensors, strict=False):
        _check_pattern(pattern, op, bound, part.optional)
    for pattern, output in zip(axes.outputs, op.outputs, strict=True):
        _check_pattern(pattern, op, bound, output.optional)


def _count(output: Output, op: Op) -> Operand:
    hint = f"write `Tensor[]({output.name}){{n}}`, with an integer, an attribute or `x.size()`"
    if output.size is None:
        raise MistakeError("bad-axes", "`axes` needs the length of this list", output.span, hint)
    count = parse_operand(output.size)
    check_operands([count], op)
    if not type_of(count, op)[0].is_integer or (isinstance(count, int) and count < 0):
        raise MistakeError("bad-axes", "this is not a length", output.size.span, hint)
    return count


def list_counts(op: Op) -> dict[str, Operand]:
    return {
        output.name: _count(output, op) for output in op.declared_outputs if output.type.is_list
    }


def _dynamic_axes(section: Fields, axes: Axes, op: Op, sizes: Sizes) -> tuple[str, ...]:
    unsized = set(axis_names(axes.outputs)) - _sized_axes(axes, op) - {ELLIPSIS, *sizes}
    dynamic = section.among("dynamic", unsized, "an axis that only outputs have")
    for item in (item for pattern in axes.outputs for item in pattern.walk()):
        if isinstance(item, Size) and len(item.factors) > 1 and set(item.names) & set(dynamic):
            hint = "give the whole dim a name of its own"
            raise AxesError("a `dynamic` axis cannot be a factor", hint, item.where)
    return dynamic


def _read_axes(section: Fields, op: Op) -> InferMeta:
    text = as_text(section.nodes["axes"], "axes")
    with located_in(text):
        axes = axes_of(text, op)
        sizes = read_sizes(section, op, axis_names(axes.inputs))
        dynamic = _dynamic_axes(section, axes, op, sizes)
        for pattern in axes.patterns:
            if any(isinstance(item, Size) and item.tail for item in pattern.walk()):
                hint = "give the dim one name, or use `infer_meta.func`"
                raise AxesError("only the dim of a formula may have a tail", hint, pattern.where)
        check_axes(axes, op, (*dynamic, *sizes))
    every = set(axis_names(axes.inputs))
    kept = every.intersection(*(axis_names([each]) for each in axes.outputs))
    for key, opposite in (("split", "replicate"), ("multipliers", "addends")):
        for word in section.texts(key):
            if word.value in (each.value for each in section.texts(opposite)):
                message = f"`{word.value}` is under both `{key}` and `{opposite}`"
                raise MistakeError("conflicting-keys", message, word.span, "remove one")
    outputs, tensors = set(axis_names(axes.outputs)), set(op.tensors_by_name)
    return InferMeta(
        axes=axes,
        sum_over=section.among("sum_over", every - kept, "an axis that an output drops"),
        replicate=section.among("replicate", every, "an axis of an input"),
        split=section.among("split", every & outputs, "an axis of an input that an output keeps"),
        addends=section.among("addends", tensors, "a tensor argument of this op"),
        multipliers=section.among("multipliers", tensors, "a tensor argument of this op"),
        counts=list_counts(op),
        sizes=sizes,
        dynamic=dynamic,
    )


def _fits(operand: Operand, taken: tuple[Type, bool], op: Op) -> bool:
    (given, optional), (wanted, may_be_none) = type_of(operand, op), taken
    if optional and not may_be_none:
        return False
    widens = {Family.INTEGER: [Family.NUMBER], Family.FLOAT: [Family.NUMBER, Family.INTEGER]}
    is_same = given.family is wanted.family and given.is_sequence == wanted.is_sequence
    return is_same or (not wanted.is_sequence and given.single in widens.get(wanted.family, []))


def check_func_exists(name: Text, sources: Sources, count: int | None = None) -> bool:
    if ":" in name.value and "::" not in name.value:
        return bool(sources.python_function(name, count))
    if name.value not in BUILTINS:
        hint = suggest(name.value, BUILTINS, "or use `axes`, or `module:function`")
        message = f"`{name.value}` is not built in"
        sources.reporter.missing("missing-infer-meta", message, name.span, hint)
    return name.value in BUILTINS


def _fits_builtin(name: Text, param: Sequence[Operand], op: Op, reporter: Reporter) -> bool:
    builtin = BUILTINS[name.value]
    takes = builtin.takes
    gives_list = takes[0][0] == Type.of(Family.TENSOR, is_list=True)
    if len(param) < len(takes) or not all(map(_fits, param, takes, [op] * len(takes))):
        listed = ", ".join(f"{type_}{'?' * optional}" for type_, optional in takes)
        message, hint = f"`{name.value}` takes ({listed})", "list those under `param`"
    elif [each.type.is_list for each in op.declared_outputs] != [gives_list] * builtin.outputs:
        message = f"`{name.value}` gives {builtin.outputs} `Tensor{'[]' * gives_list}`"
        hint = "pick a rule that fits this op's outputs"
    else:
        return True
    reporter.missing("missing-infer-meta", message, name.span, hint)
    return False


def _check_in_formula(word: Text, name: str, op: Op, count: int) -> None:
    """`word` is one of `count` that are listed for the tensor `name`."""
    if word.value == PACKED_FLOAT4 and count > 1:
        message = f"a tensor of {PACKED_FLOAT4} has another shape, so it can have no other dtype"
        raise MistakeError("unknown-dtype", message, word.span, "write an op for each")
    if name in op.passable and word.value in op.data_types:
        message = "in a formula, a `DataType` can give the dtype only of an output"
        raise MistakeError("unknown-dtype", message, word.span, f"list the dtypes of `{name}`")


def read_tensor_dtypes(
    section: Fields, op: Op, *, of_formula: bool = False
) -> dict[str, tuple[str, ...]]:
    outputs = [output.name for output in op.declared_outputs]
    names = [*(tensor.name for tensor in op.tensors), *outputs]
    models = [a.name for a in op.arguments if a.type == TENSOR or a.type.family is Family.DTYPE]
    models += [ACCUMULATE, PACKED_FLOAT4] if of_formula else [ACCUMULATE]
    dtypes, given = {}, section.pairs("dtypes", names, "`infer_meta.dtypes`")
    for name in filter(names.__contains__, given.keys):
        found: list[str] = []
        for word in (words := given.texts(name)):
            if of_formula:
                _check_in_formula(word, name, op, len(words))
            found += [word.value] if word.value in models else expand_dtype(word, models)
        if not found or (name in outputs and len(found) > 1):
            message, span = "this is not one dtype", given.nodes[name].span
            hint = "an output has one dtype, and an input one or more"
            raise MistakeError("unknown-dtype", message, span, hint)
        dtypes[name] = tuple(found)
    return dtypes


def read_infer_meta(section: Fields, op: Op, sources: Sources) -> InferMeta | None:
    """None if it has no rule that can be used."""
    values = section.nodes
    if "axes" in values and "func" in values:
        message = "`func` cannot be combined with `axes`"
        raise MistakeError("conflicting-keys", message, section.keys["func"].span, "remove one")
    for key, needed in (
        ("sum_over", "axes"),
        ("replicate", "axes"),
        ("split", "axes"),
        ("dynamic", "axes"),
        ("sizes", "axes"),
        ("addends", "sum_over"),
        ("multipliers", "sum_over"),
        ("dtypes", "func" if "func" in values else "axes"),
    ):
        if key in values and needed not in values:
            message = f"`{key}` needs `{needed}`"
            raise MistakeError("missing-key", message, section.keys[key].span, "add that key")
    dtypes = read_tensor_dtypes(section, op)
    if "axes" in values:
        return replace(_read_axes(section, op), dtypes=dtypes)
    param = read_param(values.get("param"), op)
    name = section.text("func")
    if not (name and check_func_exists(name, sources, len(param))):
        return None
    if name.value in BUILTINS:
        if not _fits_builtin(name, param, op, section.reporter):
            return None
        param = param[: len(BUILTINS[name.value].takes)]
    return InferMeta(func=name.value, param=param, dtypes=dtypes)
