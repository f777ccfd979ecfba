"""Reads the `infer_meta` section of an entry."""

from collections.abc import Sequence
from dataclasses import replace

from opwright.axes.syntax import (
    ABSENT,
    ELLIPSIS,
    Axes,
    AxesError,
    Choice,
    Pattern,
    Size,
    Test,
    parse_axes,
    walk,
)
from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.shapes.builtins import BUILTINS
from opwright.spec.model import InferMeta, Op, Operand, Output
from opwright.spec.read.definitions import Sources
from opwright.spec.read.dtype_lists import expand_dtype
from opwright.spec.syntax.calls import check_operands, parse_operand, read_param, type_of
from opwright.spec.syntax.fields import as_map, as_names, as_text, as_words, check_known
from opwright.spec.syntax.yaml_tree import Map, Node

ACCUMULATE = "accumulate"

_PLAIN_TYPES = {"int64_t": "int", "double": "float", "IntArray": "int[]", "int64_t[]": "int[]"}
_TESTED_TYPES = {bool: ("bool",), int: ("int", "int64_t", "Scalar"), str: ("str",)}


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
        fits = argument.type.base in _TESTED_TYPES[type(test.value)] and not argument.type.is_list
    if not fits:
        hint = 'test a bool as `flag`, an optional as `y is None`, and others as `mode == "a"`'
        raise AxesError(f"`{test.argument}` cannot be tested in this way", hint, test.where)


def _axis_names(patterns: Sequence[Pattern], *, with_ellipsis: bool = False) -> set[str]:
    items = [item for pattern in patterns for item in walk(pattern.items)]
    names = {name for item in items if isinstance(item, Size) for name in item.names}
    return names | {ELLIPSIS} if with_ellipsis and ELLIPSIS in items else names


def _check_pattern(pattern: Pattern, op: Op, bound: set[str], optional: bool) -> None:
    for item in walk(pattern.items):
        if isinstance(item, Choice):
            _check_test(item.test, op)
        elif item == ABSENT and not optional:
            raise AxesError("this tensor cannot be None", "list it under `optional`", pattern.where)
        elif item == ELLIPSIS and ELLIPSIS not in bound:
            raise AxesError("no input has `...`", "give one to an input", pattern.where)
        elif isinstance(item, Size) and (unknown := [n for n in item.names if n not in bound]):
            hint = suggest(unknown[0], bound - {ELLIPSIS})
            raise AxesError(f"no input gives the size of `{unknown[0]}`", str(hint), item.where)


def check_axes(text: str, op: Op) -> Axes:
    """Raises AxesError unless they fit the op's signature."""
    axes = parse_axes(text)
    _check_count(axes.inputs, [tensor.name for tensor in op.tensors], "tensor argument")
    _check_count(axes.outputs, [output.name for output in op.outputs], "output")
    bound = _axis_names(axes.inputs, with_ellipsis=True)
    bound |= {each.name for each in op.arguments if each.is_integer}
    for pattern, part in zip(axes.inputs, op.tensors, strict=False):
        _check_pattern(pattern, op, bound, part.optional)
    for pattern, output in zip(axes.outputs, op.outputs, strict=True):
        _check_pattern(pattern, op, bound, output.optional)
    return axes


def _count(output: Output, op: Op) -> Operand:
    hint = f"write `Tensor[]({output.name}){{n}}`, with an integer, an attribute or `x.size()`"
    if output.size is None:
        raise MistakeError("bad-axes", "`axes` needs the length of this list", output.span, hint)
    count = parse_operand(output.size)
    check_operands([count], op)
    type_, _ = type_of(count, op)
    if (
        (type_.holds or type_.base) not in ("int", "int64_t")
        or type_.is_list
        or (isinstance(count, int) and count < 0)
    ):
        raise MistakeError("bad-axes", "this is not a length", output.size.span, hint)
    return count


def list_counts(op: Op) -> dict[str, Operand]:
    return {output.name: _count(output, op) for output in op.outputs if output.type.is_list}


def _read_axes(section: Map, op: Op) -> InferMeta:
    text = as_text(section.values["axes"], "axes")
    try:
        axes = check_axes(text.value, op)
    except AxesError as error:
        raise MistakeError("bad-axes", str(error), text.locate(*error.where), error.hint) from None
    every = _axis_names(axes.inputs, with_ellipsis=True)
    kept = set.intersection(*(_axis_names([each], with_ellipsis=True) for each in axes.outputs))

    def listed(key: str, known: set[str], what: str) -> tuple[str, ...]:
        words = as_words(section.values[key], key) if key in section.values else []
        return tuple(check_known(word, known, what) for word in words)

    return InferMeta(
        axes=" ".join(text.value.splitlines()).strip(),
        sum_over=listed("sum_over", every - kept, "an axis that an output drops"),
        replicate=listed("replicate", every, "an axis of an input"),
        addends=listed("addends", set(op.tensors_by_name), "a tensor argument of this op"),
        counts=list_counts(op),
    )


def _fits(operand: Operand, wanted: str, op: Op) -> bool:
    type_, optional = type_of(operand, op)
    given = _PLAIN_TYPES.get(str(type_), str(type_))
    if optional and not wanted.endswith("?"):
        return False
    is_number = type_.base == "Scalar" or (given, wanted) == ("int", "float")
    return given == wanted.rstrip("?") or (is_number and wanted in ("int", "float"))


def check_func_exists(
    name: Text, sources: Sources, reporter: Reporter, count: int | None = None
) -> bool:
    if ":" in name.value:
        return sources.has_python(name, reporter, count)
    if name.value not in BUILTINS:
        hint = suggest(name.value, BUILTINS, "or use `axes`, or `module:function`")
        reporter.missing("missing-infer-meta", f"`{name.value}` is not built in", name.span, hint)
    return name.value in BUILTINS


def _fits_builtin(name: Text, param: Sequence[Operand], op: Op, reporter: Reporter) -> bool:
    builtin = BUILTINS[name.value]
    takes = builtin.takes
    gives_list = takes[0].startswith("Tensor[]")
    if len(param) < len(takes) or not all(map(_fits, param, takes, [op] * len(takes))):
        message, hint = f"`{name.value}` takes ({', '.join(takes)})", "list those under `param`"
    elif [output.type.is_list for output in op.outputs] != [gives_list] * builtin.outputs:
        message = f"`{name.value}` gives {builtin.outputs} `Tensor{'[]' * gives_list}`"
        hint = "pick a rule that fits this op's outputs"
    else:
        return True
    reporter.missing("missing-infer-meta", message, name.span, hint)
    return False


def _read_dtypes(node: Node, op: Op, reporter: Reporter) -> dict[str, tuple[str, ...]]:
    outputs = [output.name for output in op.outputs]
    names = [*(tensor.name for tensor in op.tensors), *outputs]
    models = [a.name for a in op.arguments if str(a.type) in ("Tensor", "DataType")]
    dtypes = {}
    for name, value in as_map(node, "`infer_meta.dtypes`", names, reporter).values.items():
        dtypes[name] = tuple(
            each
            for word in as_names(value, "dtypes")
            for each in (
                (word.value,)
                if word.value in (*models, ACCUMULATE)
                else expand_dtype(word, [*models, ACCUMULATE])
            )
        )
        if not dtypes[name] or (name in outputs and len(dtypes[name]) > 1):
            hint = "an output has one dtype, and an input one or more"
            raise MistakeError("unknown-dtype", "this is not one dtype", value.span, hint)
    return dtypes


def read_infer_meta(section: Map, op: Op, sources: Sources, reporter: Reporter) -> InferMeta | None:
    """None if it has no rule that can be used."""
    values = section.values
    if "axes" in values and "func" in values:
        message = "`func` cannot be combined with `axes`"
        raise MistakeError("conflicting-keys", message, section.keys["func"].span, "remove one")
    for key, needed in (
        ("sum_over", "axes"),
        ("replicate", "axes"),
        ("addends", "sum_over"),
        ("dtypes", "func" if "func" in values else "axes"),
    ):
        if key in values and needed not in values:
            message = f"`{key}` needs `{needed}`"
            raise MistakeError("missing-key", message, section.keys[key].span, "add that key")
    dtypes = _read_dtypes(values["dtypes"], op, reporter) if "dtypes" in values else {}
    if "axes" in values:
        return replace(_read_axes(section, op), dtypes=dtypes)
    param = read_param(values.get("param"), op)
    if "func" not in values:
        return None
    name = as_text(values["func"], "func")
    if not check_func_exists(name, sources, reporter, len(param)):
        return None
    if name.value in BUILTINS:
        if not _fits_builtin(name, param, op, reporter):
            return None
        param = param[: len(BUILTINS[name.value].takes)]
    return InferMeta(func=name.value, param=param, dtypes=dtypes)
