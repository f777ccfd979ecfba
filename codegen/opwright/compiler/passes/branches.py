"""Finds what a kernel can skip: branches that a call rules out, and those that no lane takes."""

from collections import defaultdict, deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.cast import CAST
from opwright.compiler.forms.leaves import FALSE, PRESENT, TRUE
from opwright.compiler.forms.pointwise import Pointwise
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder, substitute
from opwright.compiler.passes.types import Typer

# Each flag doubles the code, so only the first few choose a branch. Later ones compute both sides.
_MAX_FLAGS = 2
# Choices that are nested more deeply are tested by their innermost conditions alone.
_MAX_TESTS = 3
# In additions. Less saves too little to make up for the jumps that a processor mispredicts.
_WORTH_A_JUMP = 10

#: Conditions that vary, each with the value that it has in a lane which needs a node.
Tests = tuple[tuple[Expr, bool], ...]


@dataclass(frozen=True, slots=True)
class Branch:
    flag: Expr
    then: "Body"
    otherwise: "Body"


#: A tuple has the outputs, which are computed in a straight line.
Body = Branch | tuple[Expr, ...]


def _flag(outputs: tuple[Expr, ...]) -> Expr | None:
    """Find a condition on attributes that decides whether something expensive is computed."""
    expensive: set[Expr] = set()
    for node in (nodes := postorder(outputs)):
        is_call = node.args and not node.uniform
        if is_call and (node.op.cost > 1 or not expensive.isdisjoint(node.args)):
            expensive.add(node)
    for node in reversed(nodes):
        is_flag = node.op is fn.WHERE and node in expensive and node.args[0].uniform
        if is_flag and not leaf_names(node.args[:1], PRESENT):
            flag = node.args[0]
            return flag.args[0] if flag.op is fn.NOT else flag
    return None


def branched(outputs: tuple[Expr, ...], typer: Typer, flags_left: int = _MAX_FLAGS) -> Body:
    flag = _flag(outputs) if flags_left else None
    if flag is None:
        return outputs
    # Numbers are worked out before the branch, so they must keep their guards.
    kept = {node: node for node in postorder(outputs) if node.uniform}

    def given(value: Expr) -> Body:
        known = {**kept, flag: value, fn.NOT(flag): fn.NOT(value)}
        decided = tuple(typer.lower(substitute(each, known)) for each in outputs)
        return branched(decided, typer, flags_left - 1)

    return Branch(flag, given(TRUE), given(FALSE))


@dataclass(frozen=True, slots=True)
class DearBranch:
    """Nodes that a vector needs only if one of its lanes passes all the `tests`."""

    tests: Tests
    nodes: tuple[Expr, ...]


def _tests_in(
    condition: Expr, holds: bool, computed: Container[Expr]
) -> Iterator[tuple[Expr, bool]]:
    """Yield the parts of a condition that must all have a value for it to have `holds`."""
    waiting, seen = deque([(condition, holds)]), set[tuple[Expr, bool]]()
    while waiting:
        node, value = test = waiting.popleft()
        if node.uniform or test in seen:
            continue
        seen.add(test)
        if node in computed and node.op in (fn.NOT, fn.AND if value else fn.OR):
            waiting += ((arg, value != (node.op is fn.NOT)) for arg in node.args)
        else:
            yield test


def lane_tests(nodes: Sequence[Expr], roots: Sequence[Expr], typer: Typer) -> dict[Expr, Tests]:
    """Map each of `nodes` to the tests that a lane passes if a root needs that node there.

    Integers and loads get no tests, since a value that stands in for a skipped one could make
    them divide by zero or leave a tensor.
    """
    found: dict[Expr, Tests] = dict.fromkeys(roots, ())
    computed = set(nodes)
    for node in reversed(nodes):
        is_pointwise = isinstance(node.op, Pointwise) or node.op is CAST
        if not is_pointwise or typer.kind_of(node) not in (Kind.BOOL, Kind.FLOATING):
            found[node] = ()
        for place, arg in enumerate(node.args):
            tests = found[node]
            if node.op is fn.WHERE and place > 0:
                own = islice(_tests_in(node.args[0], place == 1, computed), _MAX_TESTS)
                tests = tuple(dict.fromkeys([*tests, *own]))[-_MAX_TESTS:]
            found[arg] = tuple(each for each in found.get(arg, tests) if each in tests)
    return {node: found[node] for node in nodes}


def _saving(node: Expr) -> float:
    """What skipping it gains. Much plain arithmetic is hidden by the wait for memory."""
    if node.op in (fn.SQRT, fn.RSQRT):  # one instruction, unlike the other functions
        return fn.DIVIDE.cost
    return node.op.cost if node.op.cost > 2 else 0.25


def dear_branches(tests: dict[Expr, Tests]) -> list[DearBranch]:
    """Group the nodes of `lane_tests`. No group reads a later one, not even through its tests."""
    # A node's depth counts the changes of tests on the longest way from a root.
    depths: dict[Expr, int] = defaultdict(int)
    groups: dict[tuple[int, frozenset[tuple[Expr, bool]]], list[Expr]] = defaultdict(list)
    for node, own in reversed(tests.items()):
        for arg in node.args:
            depths[arg] = max(depths[arg], depths[node] + (set(tests.get(arg, ())) != set(own)))
        for condition, _ in own:
            depths[condition] = max(depths[condition], depths[node] + 1)
        if own:
            groups[depths[node], frozenset(own)].append(node)
    ordered = sorted(groups.items(), key=lambda item: item[0][0])
    return [
        DearBranch(tests[members[0]], tuple(reversed(members)))
        for _, members in reversed(ordered)
        if sum(map(_saving, members)) >= _WORTH_A_JUMP
    ]
