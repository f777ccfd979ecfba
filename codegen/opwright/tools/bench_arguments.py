"""Reads the `--arg`s of `opwright bench`, and makes the arguments of each call."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch

from opwright.axes.binding import BoundAxes
from opwright.axes.model import ELLIPSIS
from opwright.base.types import Family
from opwright.diagnostics import suggest
from opwright.errors import OpwrightError
from opwright.shapes.plan import Input, ShapeError
from opwright.spec.model import Argument, Op
from opwright.testing.samples import DOMAINS, Domain, Sample, Sampler, plain_value

_TENSOR = re.compile(r"(\d+(?:x\d+)*|\(\))(?::(\w+))?")
_WORDS = {"true": True, "false": False, "inf": torch.inf, "-inf": -torch.inf}


@dataclass(frozen=True, slots=True)
class Shaped:
    shape: tuple[int, ...]
    #: None for the usual one.
    dtype: torch.dtype | None = None


def _dtype(word: str) -> torch.dtype:
    known = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
    if word not in known:
        raise OpwrightError(f"`{word}` is not a dtype; {suggest(word, known)}")
    return known[word]


def _tensors(name: str, text: str) -> list[Shaped]:
    """In `8x64,8x128:bfloat16`, the dtype is also that of the earlier shapes."""
    found, dtype = list[Shaped](), None
    for part in reversed(text.split(",")):
        if not (match := _TENSOR.fullmatch(part.strip())):
            raise OpwrightError(
                f"cannot read `{name}={text}`; write a shape and a dtype, as in "
                "`512x4096:bfloat16`, or several shapes, as in `64x4096,512x4096`"
            )
        dtype = _dtype(match[2]) if match[2] else dtype
        found.insert(0, Shaped(tuple(map(int, re.findall(r"\d+", match[1]))), dtype))
    return found


def _attribute(argument: Argument, text: str) -> Any:
    family = argument.type.family
    if family is Family.DTYPE:
        return _dtype(text)
    if family in (Family.STRING, Family.DEVICE) and not argument.type.is_list:
        return text
    try:
        return _WORDS[text] if text in _WORDS else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise OpwrightError(f"`{text}` is not a value for `{argument.name}`") from None


def _values(argument: Argument, texts: Sequence[str]) -> list[Any]:
    """Return the value of an argument in each call. A repeated list of tensors gives its items."""
    if argument.is_tensor:
        found = [[None] if text == "None" else _tensors(argument.name, text) for text in texts]
        if argument.type.is_sequence:
            return [list(items.values()) for items in _zipped(dict(enumerate(found)))]
        return [each for listed in found for each in listed]
    parts = (
        part for text in texts for part in ([text] if argument.type.is_list else text.split(","))
    )
    return [_attribute(argument, part) for part in parts]


def _zipped(values: Mapping[Any, Sequence[Any]]) -> Iterator[dict[Any, Any]]:
    if len(counts := {len(each) for each in values.values()} - {1}) > 1:
        raise OpwrightError(
            f"the arguments have {' and '.join(map(str, sorted(counts)))} values; give each "
            "one value, or one for each call"
        )
    for at in range(max(counts, default=1)):
        yield {name: each[at % len(each)] for name, each in values.items()}


def read_calls(op: Op, given: Sequence[str]) -> list[dict[str, Any]]:
    """Return what was given for each call. Each of `given` is `name=value`."""
    texts: dict[str, list[str]] = {}
    arguments = {each.name: each for each in op.arguments}
    for name, _, text in (each.partition("=") for each in given):
        if name not in arguments:
            raise OpwrightError(f"`{op.name}` has no argument `{name}`; {suggest(name, arguments)}")
        texts.setdefault(name, []).append(text)
    for name, each in arguments.items():
        is_needed = not each.is_tensor or not any(arguments[other].is_tensor for other in texts)
        if is_needed and name not in texts and each.default is None and not each.optional:
            example = "512x4096:float32" if each.is_tensor else "..."
            raise OpwrightError(f"give `{name}`, as in `--arg {name}={example}`")
    return list(_zipped({name: _values(arguments[name], each) for name, each in texts.items()}))


def _completed(op: Op, call: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
    """Give each tensor that a call needs the shape that the others imply. Also return the axes."""
    call = {each.name: plain_value(each.default) for each in op.arguments} | dict(call)
    missing = [each.name for each in op.tensors if not (each.optional or call[each.name])]
    if not (op.infer_meta and op.infer_meta.axes):
        if missing and not op.is_elementwise:
            raise OpwrightError(
                f"give the shape of `{missing[0]}`, as in `--arg {missing[0]}=64x64`"
            )
        first = next((each for each in call.values() if isinstance(each, Shaped)), Shaped(()))
        return call | dict.fromkeys(missing, Shaped(first.shape)), {}
    inputs = {n: Input(n, x.shape, "") if isinstance(x, Shaped) else x for n, x in call.items()}
    inputs |= {each.name: None for each in op.tensors if each.type.is_sequence}
    try:
        bound = BoundAxes(op.infer_meta.axes, [*op.tensors_by_name], inputs, op.infer_meta.sizes)
    except ShapeError as error:
        raise OpwrightError(f"these arguments do not fit `{op.name}`: {error}") from None
    for name in missing:
        if (shape := bound.shape(bound.inputs[name])) is None:
            axes = " ".join(map(str, bound.inputs[name]))
            raise OpwrightError(
                f"give the shape of `{name}`, which has the axes `{axes}`, with `--arg`"
            )
        call[name] = Shaped(shape)
    return call, {**bound.sizes, ELLIPSIS: prod(bound.leading)}


def kernel_dtype(op: Op, call: Mapping[str, Any], device: str) -> torch.dtype:
    """Return the dtype of the tensors for which none was given."""
    op = op.kernel_owner
    own = [getattr(torch, each.name, None) for each in op.kernel.dtypes.get(device, ())]
    listed = op.infer_meta.dtypes if op.infer_meta else {}
    values = (x for n, each in call.items() if n not in listed for x in _items(each))
    given = [x.dtype for x in values if isinstance(x, Shaped) and x.dtype not in (None, torch.bool)]
    usual = torch.float32 if torch.float32 in own or not own else own[-1]
    return (given[0] if given else usual) or torch.float32


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def samples_for(
    op: Op, library: Mapping[str, Op], given: Mapping[str, Any], device: str
) -> Iterator[Sample]:
    """Yield the arguments of one call, with random values from each usual range in turn."""
    item, dtype = op.kernel_owner, kernel_dtype(op, given, device)
    lists = {name: x for name, x in given.items() if op.item and isinstance(x, list)}
    positions = [_completed(item, {**given, **each}) for each in _zipped(lists)]
    for bounds in DOMAINS:
        torch.manual_seed(0)
        sampler, made = Sampler(item, library, device, dtype, Domain(bounds, 1)), []
        for call, sizes in positions:
            shapes = [
                x.shape for each in call.values() for x in _items(each) if isinstance(x, Shaped)
            ]
            sample = dict(call)
            for name in filter(call.get, item.tensors_by_name):
                xs = [
                    sampler.tensor(name, x.shape, (shapes, sizes), x.dtype)
                    for x in _items(call[name])
                ]
                sample[name] = xs if isinstance(call[name], list) else xs[0]
            made.append(sample)
        listed = (n for n, x in op.passable.items() if op.item and x.type.is_sequence)
        yield made[0] | {n: [each[n] for each in made] for n in listed if made[0][n] is not None}
