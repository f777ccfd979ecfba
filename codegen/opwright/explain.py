"""`opwright explain`: what the specs say about one op, and what a call on a mesh would move."""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from opwright.diagnostics import suggest
from opwright.emit.schemas import schemas
from opwright.emit.spmd import shardings, spell
from opwright.errors import OpwrightError
from opwright.project import Project
from opwright.shapes.plan import ShapeError
from opwright.spec.library import chain
from opwright.spec.model import Argument, Library, Op, Symbol
from opwright.spmd.engine import propagate
from opwright.spmd.registration import Invoked, RuleBook
from opwright.spmd.specs import TensorSpec, specs_in
from opwright.spmd.traffic import placements, steps

_NUMBER = re.compile(r"-?\d*\.\d*")
_TENSOR = re.compile(r"((?:\d+(?:x\d+)*)?)(?::(.*))?")
_PLACEMENT = re.compile(r"R|S(\d+)|P(sum|avg|max|min|product)?")


def _tensor(name: str, text: str, mesh: Sequence[int]) -> TensorSpec:
    form = "write a shape, and for each mesh dim R, S<dim> or P, as in `8x6:S0,P`"
    match = _TENSOR.fullmatch("" if _NUMBER.fullmatch(text) else text)
    words = match[2].split(",") if match and match[2] else ["R"] * len(mesh)
    found = [each for each in map(_PLACEMENT.fullmatch, words) if each]
    shape = tuple(map(int, filter(None, match[1].split("x")))) if match else ()
    kinds = {each[2] or "sum" for each in found if each[0][0] == "P"} or {"sum"}
    fits = len(found) == len(words) == len(mesh) and all(
        int(each[1] or -1) < len(shape) for each in found
    )
    if not (match and fits and len(kinds) == 1):
        raise OpwrightError(f"cannot read `{name}={text}`; {form}")
    mapping = tuple(
        tuple(i for i, each in enumerate(found) if each[1] == str(dim)) for dim in range(len(shape))
    )
    return TensorSpec(
        shape, mapping, tuple(i for i, each in enumerate(found) if each[0][0] == "P"), kinds.pop()
    )


def _value(argument: Argument, texts: list[str], mesh: Sequence[int]) -> Any:
    if not texts:
        if argument.default is None and not argument.optional:
            raise OpwrightError(f"give `{argument.name}`, as in `--arg {argument.name}=...`")
        return argument.default.name if isinstance(argument.default, Symbol) else argument.default
    if argument.is_tensor:
        specs = [_tensor(argument.name, text, mesh) for text in texts]
        return specs if argument.type.is_list else specs[-1]
    if argument.type.base in ("str", "DataType", "Place") and not argument.type.is_list:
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


def _description(op: Op, library: Library) -> Iterator[str]:
    yield from (f"schema    {schema}" for schema in schemas(op))
    kernel = op.hand_written
    if op.formula:
        texts = dict.fromkeys(each.text for each in op.formula.formulas.values())
        yield from (f"formula   {line}" for text in texts for line in text.splitlines())
    if op.invoke:
        yield f"invokes   {op.invoke.target.value}"
    for device, dtypes in op.kernel.dtypes.items():
        source = f"{kernel.python.get(device) or kernel.files[device]}: " if kernel else ""
        listed = (
            f"{each.name} if {each.condition}" if each.condition else each.name for each in dtypes
        )
        yield f"{device:<9} {source}{', '.join(listed)}"
    below = " -> ".join(each.name for each in list(chain(op))[-2::-1])
    yield f"backward  {below or ('follows what it invokes' if op.invoke else 'none')}"
    yield f"sharding  {spell(shardings(library)[op.forms[0].torch_name])}"


def _function_finder(project: Project) -> Callable[[str], Callable[..., Any]]:
    def find(reference: str) -> Callable[..., Any]:
        from opwright.runtime.python_modules import PythonModules  # only such a rule needs torch

        return PythonModules(project.package, project.root / "python").lazy(reference)()

    return find


def _call(
    op: Op, book: RuleBook, mesh: Sequence[int], given: Sequence[str], itemsize: int, in_place: bool
) -> Iterator[str]:
    name, tensors = op.forms[0].torch_name, [tensor.name for tensor in op.tensors]
    if isinstance(book.lines[name], Invoked):
        yield "The layouts are those of what it invokes."
        return
    arguments = _arguments(op, given, mesh)
    inputs = [arguments[each] for each in tensors]
    try:
        rule = book.rule(name, arguments, tensors)
        plan = rule and propagate(rule, tuple(mesh), inputs)
    except (ValueError, TypeError, IndexError, ShapeError) as error:
        raise OpwrightError(f"these arguments do not fit `{op.name}`: {error}") from None
    changes = [
        (label, current, target if plan else TensorSpec(current.shape, (-1,) * len(current.shape)))
        for label, given_specs, planned in zip(
            tensors, inputs, plan.inputs if plan else inputs, strict=True
        )
        for current, target in zip(specs_in(given_specs), specs_in(planned), strict=True)
    ]
    for output, planned in zip(op.outputs, plan.outputs if plan else (), strict=False):
        # In place, the result goes back to the layout of what it overwrites.
        kept = (
            arguments[op.inplace[output.name]]
            if in_place and output.name in op.inplace
            else planned
        )
        changes += (
            (output.name, *pair) for pair in zip(specs_in(planned), specs_in(kept), strict=False)
        )
    total = 0
    for label, current, target in changes:
        before, after = (",".join(placements(each, mesh)) for each in (current, target))
        yield f"{label} {list(current.shape)}: {before}" + f" -> {after}" * (after != before)
        for step in steps(current, target, mesh):
            total += (sent := step.elements * itemsize)
            yield f"  {step.name} on mesh dim {step.mesh_dim}" + f": {sent} bytes" * bool(sent)
    yield f"Each of the {prod(mesh)} ranks sends {total} bytes, at {itemsize} an element."


def explain(
    project: Project, name: str, mesh: Sequence[int] | None, given: Sequence[str], itemsize: int
) -> str:
    library = project.read()[0]
    ops = {
        each: op
        for op in library.ops
        for each in (op.name, *(form.torch_name for form in op.forms))
    }
    if name not in ops:
        raise OpwrightError(f"`{name}` is not an op; {suggest(name, ops)}")
    lines = list(_description(ops[name], library))
    if mesh:
        book = RuleBook(shardings(library), _function_finder(project))
        in_place = any(form.in_place and form.torch_name == name for form in ops[name].forms)
        lines += ["", *_call(ops[name], book, mesh, given, itemsize, in_place)]
    return "\n".join(lines)
