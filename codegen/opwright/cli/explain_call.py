"""The part of `opwright explain` that shows what a call on a mesh would move."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import ceil, prod
from typing import Any

from opwright.cli.explain_schedule import stage_line
from opwright.cost import Cluster, Collective, phases
from opwright.diagnostics import suggest
from opwright.errors import OpwrightError
from opwright.shapes.plan import ShapeError
from opwright.spec.model import Argument, Op, Symbol
from opwright.spmd.call import Call
from opwright.spmd.from_formula import Split
from opwright.spmd.planner import Plans, plan_call
from opwright.spmd.registration import Invoked, LocalOnly, RuleBook
from opwright.spmd.specs import Plan, TensorSpec, specs_in
from opwright.spmd.stages import AllReduce
from opwright.spmd.traffic import Step, placements, steps

#: A tensor's name, and its layout before and after.
_Change = tuple[str, TensorSpec, TensorSpec]

_NUMBER = re.compile(r"-?\d*\.\d*")
_TENSOR = re.compile(r"((?:\d+(?:x\d+)*)?)(?::(.*))?")
_PLACEMENT = re.compile(r"R|S(\d+)|P(sum|avg|max|min|product)?")


def _tensor(name: str, text: str, mesh: Sequence[int]) -> TensorSpec:
    form = "write a shape, and for each mesh dim R, S<dim> or P, as in `8x6:S0,P`"
    match = _TENSOR.fullmatch("" if _NUMBER.fullmatch(text) else text)
    words = match[2].split(",") if match and match[2] else ["R"] * len(mesh)
    found = [each for each in map(_PLACEMENT.fullmatch, words) if each]
    shape = tuple(map(int, filter(None, match[1].split("x")))) if match else ()
    partial = {i: each[2] or "sum" for i, each in enumerate(found) if each[0][0] == "P"}
    kinds = set(partial.values()) or {"sum"}
    has_dims = all(int(each[1] or -1) < len(shape) for each in found)
    if not (match and len(found) == len(words) == len(mesh) and has_dims and len(kinds) == 1):
        raise OpwrightError(f"cannot read `{name}={text}`; {form}")
    mapping = tuple(
        tuple(i for i, each in enumerate(found) if each[1] == str(dim)) for dim in range(len(shape))
    )
    return TensorSpec(shape, mapping, tuple(partial), kinds.pop())


def _value(argument: Argument, texts: list[str], mesh: Sequence[int]) -> Any:
    if not texts:
        if argument.default is None and not argument.optional:
            raise OpwrightError(f"give `{argument.name}`, as in `--arg {argument.name}=...`")
        return argument.default.name if isinstance(argument.default, Symbol) else argument.default
    if argument.is_tensor:
        specs = [_tensor(argument.name, text, mesh) for text in texts]
        return specs if argument.type.is_list else specs[-1]
    if not (argument.type.family.is_number or argument.type.is_list):
        return texts[-1]
    try:
        return ast.literal_eval(texts[-1].replace("true", "True").replace("false", "False"))
    except (ValueError, SyntaxError):
        raise OpwrightError(f"`{texts[-1]}` is not a value for `{argument.name}`") from None


def _arguments(op: Op, given: Sequence[str], mesh: Sequence[int]) -> dict[str, Any]:
    texts: dict[str, list[str]] = {argument.name: [] for argument in op.arguments}
    for name, _, text in (each.partition("=") for each in given):
        if name not in texts:
            raise OpwrightError(f"`{op.name}` has no argument `{name}`; {suggest(name, texts)}")
        texts[name].append(text)
    values = {each.name: _value(each, texts[each.name], mesh) for each in op.arguments}
    return values | ({op.output_mask: -1} if op.output_mask else {})


def _input_changes(op: Op, arguments: dict[str, Any], plan: Plan | None) -> Iterator[_Change]:
    for index, tensor in enumerate(op.tensors):
        given = list(specs_in(arguments[tensor.name]))
        whole = (TensorSpec(each.shape, (-1,) * len(each.shape)) for each in given)
        planned = specs_in(plan.inputs[index]) if plan else whole
        yield from ((tensor.name, *pair) for pair in zip(given, planned, strict=True))


def _output_changes(
    op: Op, arguments: dict[str, Any], plan: Plan, final: Plan, in_place: bool
) -> Iterator[_Change]:
    for output, planned, kept in zip(op.outputs, plan.outputs, final.outputs, strict=False):
        # In place, the result goes back to the layout of what it overwrites.
        is_written = in_place and output.name in op.inplace
        last = arguments[op.inplace[output.name]] if is_written else kept
        pairs = zip(specs_in(planned), specs_in(last), strict=False)
        yield from ((output.name, *pair) for pair in pairs)


@dataclass(frozen=True, slots=True)
class CallOnMesh:
    mesh: Sequence[int]
    #: Each is `name=value`.
    given: Sequence[str]
    itemsize: int
    cluster: Cluster | None

    def _price(self, collectives: Sequence[Collective]) -> str:
        time = f" in {self.cluster.seconds(collectives) * 1e3:.4g} ms" if self.cluster else ""
        sent = sum(ceil(phases(each, max(each.ranks) + 1)[0].sent) for each in collectives)
        return f"{sent} bytes{time}"

    def _plans(self, op: Op, book: RuleBook, arguments: dict[str, Any]) -> Plans:
        call = Call(
            op.forms[0].torch_name,
            arguments,
            [tensor.name for tensor in op.tensors],
            tuple(self.mesh),
            is_view=bool(op.views),
            itemsizes=[self.itemsize] * len(op.tensors),
            kind=max(op.formula.programs).label if op.formula else "",
        )
        try:
            return plan_call(book, call)
        except (ValueError, TypeError, IndexError, ShapeError) as error:
            raise OpwrightError(f"these arguments do not fit `{op.name}`: {error}") from None

    def _on_ring(self, op: Op, arguments: dict[str, Any]) -> str:
        if op.collective is None or op.collective == "local":
            return "It takes each rank's own tensors. `record_collectives` shows any that it calls."
        elements = prod(arguments[op.tensors[0].name].shape)
        step = Step(op.collective, len(self.mesh) - 1, elements)
        price, ranks = self._price([step.collective(self.mesh, self.itemsize)]), self.mesh[-1]
        return f"On a ring along the last mesh dim, each of its {ranks} ranks sends {price}."

    def _step(self, step: Step, itemsize: int, made: list[Collective], what: str = "") -> str:
        line = f"  {step.name}{what} on mesh dim {step.mesh_dim}"
        if step.is_local:
            return line
        made.append(step.collective(self.mesh, itemsize))
        return f"{line}: {self._price(made[-1:])}"

    def _moves(self, changes: Iterable[_Change], made: list[Collective]) -> Iterator[str]:
        for label, current, target in changes:
            before, after = (",".join(placements(each, self.mesh)) for each in (current, target))
            yield f"{label} {list(current.shape)}: {before}" + f" -> {after}" * (after != before)
            for step in steps(current, target, self.mesh):
                yield self._step(step, self.itemsize, made)

    def _stages(self, split: Split, made: list[Collective]) -> Iterator[str]:
        for step in split.steps:
            if isinstance(step, AllReduce):
                names = ", ".join(value.name for value in step.values)
                yield self._step(*split.all_reduce(step), made, f" of {names}")
            else:
                yield stage_line(split.staging, step)

    def lines(self, op: Op, book: RuleBook, in_place: bool) -> Iterator[str]:
        sharding = book.lines[op.forms[0].torch_name]
        if isinstance(sharding, Invoked):
            yield "The layouts are those of what it invokes."
            return
        arguments, made = _arguments(op, self.given, self.mesh), list[Collective]()
        if isinstance(sharding, LocalOnly):
            yield self._on_ring(op, arguments)
            return
        plans = self._plans(op, book, arguments)
        yield from self._moves(_input_changes(op, arguments, plans.running), made)
        yield from self._stages(plans.split, made) if plans.split else ()
        if plan := plans.running:
            changes = _output_changes(op, arguments, plan, plans.final or plan, in_place)
            yield from self._moves(changes, made)
        yield from (f"It {each}" for each in plans.advice)
        total = self._price(made)
        yield f"Each of the {prod(self.mesh)} ranks sends {total}, at {self.itemsize} an element."
