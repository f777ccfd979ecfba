"""`make bench-cuda-model`: prints the modelled cost of each op of `llm_ops`, beside its budgets."""

import argparse
import re
import sys

import torch

from cuda_model import budgets
from cuda_model.cases import CASES, EXPERTS, Moved, zeros
from cuda_model.launches import Model
from opwright.base.names import reader_name
from opwright.runtime.calling.values import tensors_in
from opwright.runtime.planning import block_sizes
from support.projects import ROOT

# Two runs that are scaled up together must sample alike.
_ALIKE_BLOCKS = 8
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
    """Return the launches of each pass, with the least bytes that it must move."""
    given, results, saved = case.arguments(rows), [], {}
    arguments, op = _plain(given), getattr(model.ops, case.op)
    again = [_bytes([arguments[at] for at in each]) for each in case.rereads]

    def launches(work):
        found = model.launches(
            work,
            only_shapes=only_shapes,
            runs_whole=case.runs_whole,
            sampled_blocks=_ALIKE_BLOCKS if case.scaled_from else None,
            arguments=tensors_in(arguments),
        )
        return list(filter(case.counts, found))

    def keep(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with case.saving(keep):
        passes = [launches(lambda: results.extend(tensors_in([op(*arguments)])))]
    least = [_bytes(given) + _bytes(results) + again[0]]
    if leaves := [each for each in tensors_in(arguments) if each.requires_grad]:
        results = [each for each in results if each.requires_grad]
        grads, found = [zeros(*each.shape, dtype=each.dtype) for each in results], []
        passes.append(launches(lambda: found.extend(torch.autograd.grad(results, leaves, grads))))
        written = {each.data_ptr(): each.nbytes for each in found}
        least.append(sum(saved.values()) + _bytes(grads) + sum(written.values()) + again[1])
    return list(zip(passes, case.least_bytes(rows, least), strict=False))


def _at_real_size(model, case):
    if not (rows := case.scaled_from):
        yield from _passes(model, case, case.rows)
        return
    runs = [_passes(model, case, each) for each in (rows, 2 * rows)]
    real = _passes(model, case, case.rows, only_shapes=True)
    for (few, _), (more, _), (launches, least) in zip(*runs, real, strict=True):
        scaled = [a.extended(b, case.rows / rows - 1) for a, b in zip(few, more, strict=True)]
        main = max(scaled, key=lambda each: each.bytes)
        assert launches[scaled.index(main)].blocks <= main.blocks, "more blocks would cost more"
        yield scaled, least


def _kernels(model, case):
    """Return those that its passes launch. One for the sums of long rows replaces its twin."""
    own = [name for name in model.sources if re.fullmatch(case.kernel_pattern(), name)]
    return [name for name in own if case.width <= EXPERTS or reader_name(name) not in own]


def _report(model, case):
    """Print the passes of an op, and return how many budgets they miss for no known reason."""
    few = case.fewest_rows()
    small = _passes(model, case, few + -few % 4, only_shapes=True)
    has_weight = any(x.requires_grad and x.dim() < 2 for x in tensors_in(_plain(case.arguments(4))))
    missed = 0
    for number, (launches, least) in enumerate(_at_real_size(model, case)):
        cost = budgets.Cost.of(launches, least, small[number][0])
        name = ("forward", "backward")[number]
        most_launches = 1 + number if case.is_norm else None
        misses = cost.misses(most_launches=most_launches, sums_rows=bool(number) and has_weight)
        cells = (
            f"{form.format(getattr(cost, column)) + '!' * (column in misses):>{len(column) + 3}}"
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

    block_sizes.CPU = block_sizes.GPU  # the emulator's tensors are on the CPU
    model = Model(ROOT / "examples" / "llm_ops", "modelled_llm_ops", dtypes)
    model.build([name for case in cases for name in _kernels(model, case)])
    print("These figures are modelled for an H100, and not measured. A ! marks a missed budget.\n")
    print(f"{'':<38}{''.join(f'   {column}' for column in _COLUMNS)}")
    print(f"{'budget':<38}{''.join(f'{b:>{len(c) + 3}}' for c, (_, b) in _COLUMNS.items())}")
    if missed := sum(_report(model, case) for case in cases):
        sys.exit(f"\n{missed} budget(s) are missed for no stated reason")


if __name__ == "__main__":
    main()
