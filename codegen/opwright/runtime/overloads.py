"""Defines schemas, and picks the overload for a call that mixes tensors and Python numbers."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opwright.runtime import torch_internals

Function = Callable[..., Any]

_SCHEMA = re.compile(r"(\w+)(?:\.(\w+))?(\(.*)", re.DOTALL)
_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True, slots=True)
class Overload:
    name: str
    #: Its overload name in the table, and the one that it has in this process.
    written: str
    defined: str


class Namespace:
    """The schemas of one package. None is ever removed: a retained handle would call another op."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._library = torch.library.Library(name, "FRAGMENT")
        self._defined: dict[tuple[str, str], Overload] = {}
        self._versions: Counter[tuple[str, str]] = Counter()

    def define(self, schema: str, identity: str) -> Overload:
        """Reuses an earlier definition only if its schema and its `identity` were the same."""
        if (schema, identity) not in self._defined:
            match = _SCHEMA.fullmatch(schema)
            assert match
            name, written, signature = match[1], match[2] or "", match[3]
            self._versions[name, written] += 1
            version = self._versions[name, written]
            defined = written if version == 1 else f"{written}_v{version}".lstrip("_")
            self._library.define(
                name + f".{defined}" * bool(defined) + signature,
                tags=(torch.Tag.pt2_compliant_tag,),
            )
            self._defined[schema, identity] = Overload(name, written, defined)
        return self._defined[schema, identity]

    def register_fake(self, overload: Overload, kernel: Function) -> None:
        torch.library.register_fake(
            self.resolve(overload), kernel, lib=self._library, allow_override=True
        )

    def resolve(self, overload: Overload) -> Any:
        packet = getattr(getattr(torch.ops, self.name), overload.name)
        return getattr(packet, overload.defined or "default")


def general_calls(namespace: Namespace, overloads: Sequence[Overload]) -> tuple[Function, Function]:
    """Functions that take any arguments that the op does: for eager code, and for Dynamo."""
    plain = namespace.resolve(overloads[0])
    types = torch_internals.argument_types(plain)
    names = tuple(types)

    def find(*wanted: str) -> tuple[int, ...]:
        spellings = {*wanted, *(f"Optional[{each}]" for each in wanted)}
        return tuple(index for index, name in enumerate(names) if types[name] in spellings)

    positions, lists, dtypes = find("Tensor"), find("List[int]"), find("ScalarType")
    integers = find("int")
    by_name = {overload.written: namespace.resolve(overload) for overload in overloads[1:]}
    label = f"{namespace.name}::{overloads[0].name}"

    def call(*arguments: Any) -> Any:
        # Dynamo shows numpy's scalars as arrays, and converts them by itself.
        if not torch.compiler.is_dynamo_compiling():
            arguments = tuple(map(_plain_number, arguments))
        for i in integers:
            # One such as `dist.ReduceOp.MAX` would pass for a number that means something else.
            if not isinstance(arguments[i], _NUMBERS) and hasattr(arguments[i], "__members__"):
                raise TypeError(f"{label}: `{names[i]}` takes a plain int, not {arguments[i]}")
        if lists or dtypes:
            arguments = tuple(
                [value]
                if i in lists and isinstance(value, (int, torch.SymInt))
                else _dtype(label, value)
                if i in dtypes
                else value
                for i, value in enumerate(arguments)
            )
        numbers = [i for i in positions if isinstance(arguments[i], _NUMBERS)]
        if not numbers:
            return plain(*arguments)
        name = "_".join(["Scalar" if i in numbers else "Tensor" for i in positions])
        if name not in by_name:
            listed = ", ".join([f"`{names[i]}`" for i in numbers])
            raise TypeError(f"{label} cannot take Python numbers for {listed}; pass a tensor")
        return by_name[name](*arguments)

    count = len(positions)

    def usual_call(*arguments: Any) -> Any:
        """Compiled code checks at each call all that Dynamo has read, so this reads little."""
        for each in arguments[:count]:
            if not isinstance(each, Tensor):
                return call(*arguments)
        return plain(*arguments)

    is_simple = positions == tuple(range(count)) and not (integers or lists or dtypes)
    return call, usual_call if is_simple else call


def _dtype(label: str, value: Any) -> Any:
    """Takes a name too. It takes no number, which torch would read as a dtype's."""
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if value is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"{label}: {value!r} is not a dtype")
    return dtype


def _plain_number(value: Any) -> Any:
    """torch's own ops take numpy's scalars, but its schemas do not."""
    is_numpy = type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0
    return value.item() if is_numpy else value
