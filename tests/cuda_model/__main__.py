"""`make bench-cuda-model`: prints the modelled cost of each op of `llm_ops`, beside its budgets."""

import argparse
import re
import sys
from functools import partial

import torch

from cuda_model import budgets
from cuda_model.cases import CASES, Moved, zeros
from cuda_model.launches import Model
from opwright.base.names import reader_name
from opwright.runtime.calling.values import tensors_in
from support.projects import ROOT

# A row of 4,096 has one block, so two blocks for each processor take a little more than 1M.
_SMALL_ELEMENTS = 1_100_000
_COLUMNS = {
    "launches": ("{}", ""),
    "blocks": ("{}", f"{2 * budgets.PROCESSORS}"),
    "bytes": ("{:.2f}x", f"{budgets.MOST_BYTES}x"),
    "wide": ("{:.0%}", f"{budgets.LEAST_WIDE:.0%}"),
    "used": ("{:.0%}", f"{budgets.LEAST_USED:.0%}"),
    "instructions": ("{:.1f}", f"{budgets.MOST_INSTRUCTIONS}"),
    "registers": ("{}", ""),
}


def _plain(value):
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tensor if isinstance(value, Moved) else value


def _bytes(value):
    if isinstance(value, list | tuple):
        return sum(map(_bytes, value))
    return value.bytes if isinstance(value, Moved) else getattr(value, "nbytes", 0)


def _passes(model, case, rows, *, only_shapes=False):
    """Yield the launches of each pass, and the least bytes that it must move."""
    given, results, saved = case.arguments(rows), [], {}
    arguments, launches = _plain(given), partial(model.launches, only_shapes=only_shapes)
    again = [_bytes([given[at] for at in each]) for each in case.rereads]

    def keep(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward = launches(
            lambda: results.extend(tensors_in([getattr(model.ops, case.op)(*arguments)]))
        )
    yield forward, _bytes(given) + _bytes(results) + again[0]
    if leaves := [each for each in tensors_in(arguments) if each.requires_grad]:
        grads, found = [zeros(*each.shape, dtype=each.dtype) for each in results], []
        backward = launches(lambda: found.extend(torch.autograd.grad(results, leaves, grads)))
        written = {each.data_ptr(): each.nbytes for each in found}
        yield backward, sum(saved.values()) + _bytes(grads) + sum(written.values()) + again[1]


def _kernels(model, case):
    yield f"{case.op}_item" if case.op == "adamw" else case.op
    names = reader_name(f"{case.op}_grad"), f"{case.op}_grad"
    yield from [name for name in names if name in model.sources][:1]


def _report(model, case):
    """Print the passes of an op, and return how many budgets they miss for no known reason."""
    few = -(-_SMALL_ELEMENTS // case.width)
    small = list(_passes(model, case, few + -few % 4, only_shapes=True))
    has_weight = any(x.requires_grad and x.dim() < 2 for x in tensors_in(_plain(case.arguments(4))))
    missed = 0
    for number, (launches, least) in enumerate(_passes(model, case, case.rows)):
        cost, name = (
            budgets.Cost.of(launches, least, small[number][0]),
            ("forward", "backward")[number],
        )
        most_launches = 1 + number if case.is_norm else None
        misses = cost.misses(most_launches=most_launches, sums_rows=bool(number) and has_weight)
        cells = (
            f"{form.format(getattr(cost, column)) + '!' * (column in misses):>{len(column) + 2}}"
            for column, (form, _) in _COLUMNS.items()
        )
        print(f"{case.op:<29}{name:<9}{''.join(cells)}", flush=True)
        for column in sorted(misses):
            if reason := budgets.reason(case.op, name, column):
                print(f"    {column}: {reason}")
            missed += not reason
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="?", default="", help="a pattern for the ops to model")
    pattern = parser.parse_args().ops
    cases = [case for case in CASES if re.search(pattern, case.op)]

    def dtypes(kernel):
        return "float" if kernel.startswith(("from_", "adamw")) else "c10::BFloat16"

    model = Model(ROOT / "examples" / "llm_ops", "modelled_llm_ops", dtypes)
    model.build([name for case in cases for name in _kernels(model, case)])
    print("These figures are modelled for an H100, and not measured. A ! marks a missed budget.\n")
    print(f"{'':<38}{''.join(f'  {column}' for column in _COLUMNS)}")
    print(f"{'budget':<38}{''.join(f'{b:>{len(c) + 2}}' for c, (_, b) in _COLUMNS.items())}")
    if missed := sum(_report(model, case) for case in cases):
        sys.exit(f"\n{missed} budget(s) are missed for no stated reason")


if __name__ == "__main__":
    main()
