"""`opwright explain`: what the specs say about one op."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from opwright.axes.sizes import equations, size_text
from opwright.cli.explain_call import CallOnMesh
from opwright.cli.explain_schedule import ir_lines, schedule_lines, sharded_lines
from opwright.emit.reference import backward_of, formula_lines
from opwright.emit.schemas import schemas
from opwright.emit.spmd import shardings, summary
from opwright.project import Project
from opwright.spec.link.saved_reductions import with_readers
from opwright.spec.link.selection import require_known
from opwright.spec.model import Op
from opwright.spmd.registration import FromFormula, RuleBook, Sharding


def _description(op: Op, rules: Mapping[str, Sharding]) -> Iterator[str]:
    yield from (f"schema    {schema}" for schema in schemas(op))
    kernel = op.kernel_owner.hand_written
    yield from (f"formula   {line}" for line in formula_lines(op))
    sizes = rule.sizes if (rule := op.kernel_owner.infer_meta) else {}
    yield from (f"size      {axis} = {size_text(term)}" for axis, term in equations(sizes))
    if op.invoke and not op.uncut:
        yield f"invokes   {op.invoke.target.value}"
    for device, dtypes in op.kernel_owner.kernel.dtypes.items():
        source = f"{kernel.python.get(device) or kernel.files[device]}: " if kernel else ""
        listed = "any dtype" if kernel and kernel.takes_any_dtype else ", ".join(map(str, dtypes))
        yield f"{device:<9} {source}{listed}"
    if op.autocast != "off":
        yield f"autocast  {op.autocast}"
    yield f"backward  {backward_of(op)}"
    yield f"sharding  {summary(rules[op.forms[0].torch_name])}"


def _on_shards(op: Op, rules: Mapping[str, Sharding]) -> Iterator[str]:
    known: list[str] = []
    for each in (op, *([op.backward.op] if op.backward else [])):
        if isinstance(line := rules[each.forms[0].torch_name], FromFormula):
            yield from sharded_lines(each.name, line, known if line.inherits else ())
            known = [value.name for value in line.stagings[-1].values]


def _rule_function(project: Project, reference: str) -> Callable[..., Any]:
    # Only a rule that is the project's own needs torch.
    from opwright.runtime.calling.python_modules import PythonModules

    return PythonModules(project.package, project.root / "python").lazy(reference)()


def explain(
    project: Project, name: str, call: CallOnMesh | None, itemsize: int, *, with_ir: bool = False
) -> str:
    library = with_readers(project.read()[0])
    ops = {each: op for op in library.ops for each in op.names}
    require_known([name], ops, "an op")
    rules = shardings(library)
    op = ops[name].kernel_owner
    lines, kernel = list(_description(ops[name], rules)), ops[name].hand_written
    for part in [ops[x].kernel_owner for x in kernel.uses] if kernel and ops[name].uncut else [op]:
        lines += [*schedule_lines(part, itemsize), *_on_shards(part, rules)]
        lines += ir_lines(part) if with_ir else ()
    if call:
        book = RuleBook(rules, partial(_rule_function, project))
        in_place = any(form.in_place and form.torch_name == name for form in ops[name].forms)
        lines += ["", *call.lines(op, book, in_place)]
    return "\n".join(lines)
