"""The view of a library's reference page."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from opwright.compiler.ir.dtypes import GROUPS
from opwright.emit.markdown import code_block, code_span, inline, paragraphs
from opwright.emit.spmd import shardings, summary
from opwright.emit.wrappers import plain_signature
from opwright.spec.keys import PYTHON_DEVICES
from opwright.spec.link.library import chain
from opwright.spec.model import Library, Op
from opwright.spmd.registration import Sharding


@dataclass(frozen=True, slots=True)
class OpView:
    name: str
    title: str
    #: The dtypes on each device of the page.
    cells: tuple[str, ...]
    #: The signatures, the doc and the formulas, in Markdown.
    blocks: tuple[str, ...]
    facts: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ReferenceView:
    package: str
    devices: tuple[str, ...]
    groups: tuple[str, ...]
    ops: tuple[OpView, ...]


_GROUPS = ("integer", "floating", "complex", "float8")


def _cell(op: Op, device: str) -> str:
    if op.invoke and not op.uncut:
        return "as it invokes"
    if op.hand_written and op.hand_written.takes_any_dtype and device in op.kernel.dtypes:
        return "as its launcher"
    names = list(map(str, op.kernel_owner.kernel.dtypes.get(device, ())))
    for group in _GROUPS:
        if set(members := GROUPS[group]) <= set(names):
            names = list(dict.fromkeys(group if each in members else each for each in names))
    return ", ".join(names) or "none"


def backward_of(op: Op, spelt: Callable[[str], str] = str) -> str:
    if op.uncut:
        return "follows its parts" if op.uncut.backward_name else "none"
    below = " -> ".join(spelt(each.name) for each in list(chain(op.kernel_owner))[-2::-1])
    return below or ("follows what it invokes" if op.invoke else "none")


def formula_lines(op: Op) -> Iterator[str]:
    kernel = op.kernel_owner.formula
    texts = dict.fromkeys(each.text for each in kernel.formulas.values()) if kernel else {}
    return (line for text in texts for line in text.splitlines())


def _blocks(op: Op) -> Iterator[str]:
    signatures = (plain_signature(op, form) for form in op.forms if form.wrapper)
    yield code_block("\n".join(signatures), "python")
    if op.doc:
        yield paragraphs(op.doc)
    if op.kernel_owner.formula:
        yield code_block("\n".join(formula_lines(op)))


def _op_view(op: Op, devices: Sequence[str], sharding: Sharding) -> OpView:
    facts = [f"Invokes: `{op.invoke.target.value}`"] if op.invoke and not op.uncut else []
    facts += f"Backward: {backward_of(op, inline)}", f"Sharding: {code_span(summary(sharding))}"
    if op.autocast != "off":
        facts.append(f"Autocast: {op.autocast}")
    cells = tuple(_cell(op, device) for device in devices)
    return OpView(op.name, inline(op.name), cells, tuple(_blocks(op)), tuple(facts))


def reference_view(library: Library, package: str) -> ReferenceView:
    ops = [op for op in library.ops if op.public and not op.is_backward]
    ops.sort(key=lambda op: op.name)
    served = {device for op in ops for device in op.kernel_owner.kernel.dtypes}
    devices = tuple(each for each in PYTHON_DEVICES if each in served)
    lines = shardings(library)
    views = (_op_view(op, devices, lines[op.forms[0].torch_name]) for op in ops)
    groups = tuple(f"`{name}` is {', '.join(GROUPS[name])}." for name in _GROUPS)
    return ReferenceView(package, devices, groups, tuple(views))
