"""Calls the parts of a formula with totals over its lists, and merges the positions between them.

spec/link/rewrites/totals.py makes the parts. What runs here is plain torch, so autograd, `vmap` and
the tracers follow it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import inf
from typing import Any

import torch
from torch import Tensor

from opwright.base.names import TOTALS
from opwright.base.op_table import HandWritten, Op
from opwright.runtime.calling.python_modules import Function
from opwright.runtime.calling.values import tensors_in

#: Each reduction, with its result for no terms.
_MERGES: dict[str, tuple[Callable[[Tensor, int], Tensor], float]] = {
    "sum": (torch.sum, 0),
    "prod": (torch.prod, 1),
    "amax": (torch.amax, -inf),
    "amin": (torch.amin, inf),
    "logsumexp": (torch.logsumexp, -inf),
    "any": (torch.any, 0),
    "all": (torch.all, 1),
}


def _of_no_terms(merge: str, kind: str) -> Tensor:
    value = _MERGES[merge][1]
    if kind == "integer":
        return torch.tensor(int(max(-(2**63), min(value, 2**63 - 1))))
    return torch.tensor(value > 0) if kind == "bool" else torch.tensor(value, dtype=torch.float32)


def _merged(merge: str, terms: Sequence[Tensor]) -> Tensor:
    stacked = torch.stack(list(terms))
    wide = stacked.double() if stacked.is_floating_point() else stacked
    return _MERGES[merge][0](wide, 0).to(stacked.dtype)


def _merged_on_ranks(merge: str, terms: Sequence[Any]) -> Tensor:
    """The sums that are partial on the same ranks share one all-reduce."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    groups: dict[Any, list[Tensor]] = {}
    for term in terms:
        layout, local = None, term
        if isinstance(term, DTensor):
            is_kept = (merge == "sum" and each == Partial() for each in term.placements)
            layout = term.device_mesh, tuple(Partial() if x else Replicate() for x in is_kept)
            own = term if term.placements == layout[1] else term.redistribute(*layout)
            local = own.to_local(grad_placements=[Replicate()] * len(layout[1]))
        groups.setdefault(layout, []).append(local)
    found = []
    for layout, group in groups.items():
        local = _merged(merge, group)
        found.append(DTensor.from_local(local, *layout).full_tensor() if layout else local)
    total, (mesh, *others) = _merged(merge, found), {each and each[0] for each in groups}
    return total if others else DTensor.from_local(total, mesh, [Replicate()] * mesh.ndim)


def _total(merge: str, kind: str, terms: Sequence[Tensor]) -> Tensor:
    if any(hasattr(each, "device_mesh") for each in terms):
        return _merged_on_ranks(merge, terms)
    return _merged(merge, terms) if terms else _of_no_terms(merge, kind)


def _stand_in(value: Any, like: Tensor) -> Tensor | None:
    """Return a 0-d tensor with the dtype of a tensor, or of all those in a list."""
    dtypes = dict.fromkeys(each.dtype for each in tensors_in([value]))
    return like.new_zeros((), dtype=reduce(torch.promote_types, dtypes)) if dtypes else None


def _listed(results: Any, count: int) -> Sequence[Any]:
    return [results] if count == 1 else results or ()


def parts_of(op: Op) -> list[str]:
    """Return the private ops into which it is cut, if it has totals."""
    call = op.kernel.invoke if isinstance(op.kernel, HandWritten) else None
    if not (call and call.target == TOTALS):
        return []
    plan: Mapping[str, Any] = call.keywords
    return list(
        filter(None, [*(each[0] for each in plan["terms"]), plan["lists"], plan["singles"]])
    )


def run_with_totals(
    ops: Mapping[str, Function],
    *arguments: Any,
    terms: Sequence[Sequence[Any]],
    lists: str,
    singles: str,
    passed: Sequence[tuple[int, bool]],
    gives_lists: Sequence[bool],
) -> Any:
    """Each of `terms` is an op, and then the reduction and the kind of each of its outputs.

    `passed` has the position of each argument of `singles`, and whether only its dtype counts.
    """
    totals: list[Tensor] = []
    for name, *merges in terms:
        found = _listed(ops[name](*arguments, *totals), len(merges))
        totals += [_total(merge, kind, x) for (merge, kind), x in zip(merges, found, strict=True)]
    given = (
        _stand_in(arguments[at], totals[0]) if is_unread else arguments[at]
        for at, is_unread in passed
    )
    # The lists come last, so that nothing is written if another part raises.
    made = ops[singles](*given, *totals) if singles else None
    tensors = iter(_listed(made, gives_lists.count(False)))
    made = ops[lists](*arguments, *totals) if lists else None
    listed = iter(_listed(made, gives_lists.count(True)))
    results = tuple(next(listed if is_list else tensors) for is_list in gives_lists)
    return results[0] if len(results) == 1 else results or None
