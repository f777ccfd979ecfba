"""Picks the overload for a call's mix of tensors and numbers.

Numbers have `Scalar` overloads, because a number that is wrapped in a tensor promotes wrongly.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opwright.base.types import Family, Type
from opwright.runtime.adapters import compiler_internals, torch_internals
from opwright.runtime.calling.attributes import (
    NUMBERS,
    as_deferred,
    as_dtype,
    as_number,
    check_attribute,
    is_huge,
    is_unknown,
    with_huge_numbers,
    without_numpy,
)
from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import tensors_in

_REALS = (int, float, torch.SymInt, torch.SymFloat)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """A sharding rule may depend on a number, and so may what `vmap` does."""
    are_plain = all(not hasattr(each, "device_mesh") for each in tensors)
    return are_plain and not compiler_internals.is_transformed()


def general_calls(
    label: str, overloads: Mapping[str, Any], deferred: Any, *, takes_nested: bool
) -> tuple[Function, Function]:
    """Return two functions that take any arguments of the op: for eager code, and for Dynamo.

    `overloads` has each overload by its name in the table. The first takes only tensors.
    `deferred` is the overload that takes some attributes as tensors, if there is one.
    """
    plain = next(iter(overloads.values()))
    types = torch_internals.argument_types(plain)
    names = tuple(types)
    families = tuple(each.family for each in types.values())

    def find(family: Family, is_list: bool = False) -> tuple[int, ...]:
        wanted = Type.of(family, is_list)
        return tuple(i for i, name in enumerate(names) if types[name] == wanted)

    positions, lists = find(Family.TENSOR), find(Family.INTEGER, is_list=True)
    integers, dtypes = find(Family.INTEGER), find(Family.DTYPE)
    scalars = (*positions, *find(Family.NUMBER))
    operands = (*positions, *find(Family.TENSOR, is_list=True))
    attributes = tuple(index for index in range(len(names)) if index not in operands)
    singles = tuple(i for i in attributes if not types[names[i]].is_sequence)
    taken = tuple(torch_internals.argument_types(deferred).values()) if deferred else ()
    deferrable = tuple(i for i in attributes if taken and taken[i].family is Family.TENSOR)
    by_name = dict([*overloads.items()][1:])

    def check(arguments: Sequence[Any]) -> None:
        for i in attributes:
            check_attribute(f"{label}: `{names[i]}`", families[i], value := arguments[i])
            if isinstance(value, Tensor) and i in singles and value.numel() != 1:
                raise TypeError(f"{label}: `{names[i]}` takes one number, not a tensor of several")
        # Under inference mode, no kernel of the runtime would see a nested tensor.
        for i in () if takes_nested or torch.compiler.is_dynamo_compiling() else operands:
            if any(map(torch_internals.is_nested, tensors_in(arguments[i]))):
                raise NotImplementedError(
                    f"{label} takes only dense tensors, so `{names[i]}` is not supported: "
                    "it is a jagged or nested tensor"
                )

    def defer(arguments: list[Any]) -> bool:
        """Make tensors of the numbers that may change. Return whether to call `deferred`."""
        tensors = [each for i in operands for each in tensors_in(arguments[i])]
        changing = [i for i in positions if compiler_internals.is_changing(arguments[i])]
        has_unknown = any(is_unknown(arguments[i]) for i in deferrable)
        if not ((changing or has_unknown) and _are_plain(tensors)):
            return False
        # Beside floats that have dims, a 0-d tensor promotes as a number does.
        if by_name and any(each.dim() > 0 and each.is_floating_point() for each in tensors):
            for i in positions if has_unknown else changing:
                if isinstance(arguments[i], _REALS) and not is_huge(arguments[i]):
                    arguments[i] = as_deferred(arguments[i])
        if not has_unknown or any(isinstance(arguments[i], NUMBERS) for i in positions):
            return False
        given = [arguments[i] for i in deferrable if not is_unknown(arguments[i])]
        if any(isinstance(each, (complex, Tensor)) or is_huge(each) for each in given):
            return False
        for i in deferrable:
            arguments[i] = as_deferred(arguments[i])
        return True

    def call(*given: Any) -> Any:
        arguments = [without_numpy(each) for each in given]
        check(arguments)
        is_deferred = torch.compiler.is_compiling() and defer(arguments)
        for i in attributes:
            if not (is_deferred and i in deferrable):
                arguments[i] = as_number(families[i], arguments[i])
                if families[i] is Family.FLOAT and torch.compiler.is_exporting():
                    compiler_internals.refuse_frozen_float(f"{label}: `{names[i]}`", arguments[i])
        if any(is_huge(arguments[i]) for i in scalars):
            arguments = list(with_huge_numbers(label, names, scalars, arguments))
        for i in lists:
            if isinstance(arguments[i], (int, torch.SymInt)):
                arguments[i] = [arguments[i]]
        for i in dtypes:
            arguments[i] = as_dtype(label, arguments[i])
        numbers = [i for i in positions if isinstance(arguments[i], NUMBERS)]
        if not numbers:
            return (deferred if is_deferred else plain)(*arguments)
        name = "_".join(["Scalar" if i in numbers else "Tensor" for i in positions])
        if name not in by_name:
            listed = ", ".join([f"`{names[i]}`" for i in numbers])
            raise TypeError(f"{label} cannot take Python numbers for {listed}; pass a tensor")
        return by_name[name](*arguments)

    count, is_changing = len(positions), compiler_internals.is_changing

    def usual_call(*arguments: Any) -> Any:
        """Compiled code checks at each call all that Dynamo has read, so this reads little."""
        for each in arguments[:count]:
            if not isinstance(each, Tensor):
                return call(*arguments)
        for each in arguments[count:]:
            if not isinstance(each, (float, bool, str)) or is_changing(each):
                return call(*arguments)
        return plain(*arguments)

    is_simple = positions == tuple(range(count)) and not (integers or lists or dtypes)
    return call, usual_call if is_simple else call
