"""Joins entries into a library, and checks what they say about each other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from opwright.base.names import (
    LONGEST_NAME,
    RESERVED,
    batched_name,
    buffered_name,
    deferred_name,
    keyed_name,
    unused_name,
)
from opwright.diagnostics import Hint, MistakeError, Reporter, Text, suggest
from opwright.spec.link.auto import derive_backward
from opwright.spec.link.backward import link
from opwright.spec.link.backward_shapes import with_implied_shapes
from opwright.spec.link.invokes import resolve_invoke
from opwright.spec.link.keyed import declared, renamed
from opwright.spec.link.rewrites.packing import with_packed_tensors
from opwright.spec.link.rewrites.totals import cut_at_totals
from opwright.spec.link.unsaved import with_needs_of_next_order, with_unsaved
from opwright.spec.model import Backward, Op
from opwright.spec.read.implementation import report_missing_infer_meta
from opwright.spec.read.lists import with_item

_AUTO_ORDER = 2
# Each set of Python numbers is an overload, so ops with many operands allow only a few at once.
_MAX_OPERANDS_ALL_NUMBERS = 5
_MAX_NUMBERS_OTHERWISE = 2


@dataclass(slots=True)
class Flaws:
    """The entries whose mistakes have been reported, so that references to them add no more."""

    names: set[str] = field(default_factory=set)
    #: Those of them whose signature may not be what was meant.
    signatures: set[str] = field(default_factory=set)
    #: Whether some entry's name is not known. Then any name may be that one.
    has_unnamed: bool = False
    #: What the entries that could not be read at all name under `backward`.
    backward_names: list[Text] = field(default_factory=list)

    def __contains__(self, name: object) -> bool:
        return self.has_unnamed or name in self.names


def _number_sets(op: Op) -> tuple[frozenset[str], ...]:
    assert op.formula
    programs = op.formula.programs.values()
    names = [
        tensor.name
        for tensor in op.tensors
        if not all(tensor.name in program.typer.masks for program in programs)
    ]
    required = {tensor.name for tensor in op.tensors if not tensor.optional}
    most = len(names) if len(names) <= _MAX_OPERANDS_ALL_NUMBERS else _MAX_NUMBERS_OTHERWISE
    sets = (frozenset(chosen) for size in range(most + 1) for chosen in combinations(names, size))
    return tuple(chosen for chosen in sets if not required <= chosen)


def _passed_number_sets(op: Op, backward: Backward) -> tuple[frozenset[str], ...]:
    """A number that the forward took reaches the backward op as a number."""
    if not backward.op.is_elementwise:
        return backward.op.number_sets
    passed = backward.passed_inputs(op)
    sets = (frozenset(passed[name] for name in each if name in passed) for each in op.number_sets)
    return tuple(sorted(dict.fromkeys(sets), key=len))


class _Linker:
    def __init__(self, entries: Mapping[str, Op], flaws: Flaws, reporter: Reporter) -> None:
        self._entries = entries
        self._flaws = flaws
        self._backward_names = ["auto", *(each.name for each in entries.values() if each.forward)]
        self._reporter = reporter
        self.named: set[str] = set()

    def with_backward(self, op: Op, order: int = 0) -> Op:
        backward = None
        with self._reporter.attempt():
            backward = self._find_backward(op, order)
        if backward is None:
            return op
        below = replace(backward.op, number_sets=_passed_number_sets(op, backward))
        backward = replace(backward, op=self.with_backward(below, order + 1))
        return replace(op, backward=with_needs_of_next_order(backward))

    def linked(self, op: Op) -> list[Op]:
        """Return a forward op, after all the ops that it leads to."""
        if op.keyed:
            below = self.linked(op.keyed)
            return [*below, replace(op, keyed=below[-1])]
        if op.item:
            item = self.with_backward(op.item)
            return [*chain(item), replace(op, item=item)]
        op = replace(op, number_sets=_number_sets(op)) if op.is_elementwise else op
        return list(chain(self.with_backward(op)))

    def named_entry(self, name: Text) -> Op | None:
        entry = self._entries.get(name.value)
        if entry and entry.forward:
            self.named.add(entry.name)
            return entry
        if name.value != "auto" and (entry or name.value not in self._flaws):
            message = f"`{name.value}` is not a `backward_op`"
            hint = suggest(name.value, self._backward_names)
            self._reporter.missing("unknown-backward", message, name.span, hint)
        return None

    def _find_backward(self, op: Op, order: int) -> Backward | None:
        name = op.backward_name
        if op.derived_from and order < _AUTO_ORDER:
            return derive_backward(op, op.span)
        if name is None or (name.value == "auto" and op.name in self._flaws.names):
            return None
        if name.value == "auto":
            if op.kernel.dtypes and not op.formula:
                hint = "write an entry in `backward.yaml`, and name it here"
                raise MistakeError("bad-backward", "`auto` needs a formula", name.span, hint)
            # With no backward entry, autograd follows what an op invokes.
            return derive_backward(op, name.span) if op.formula else None
        if (entry := self.named_entry(name)) is None:
            return None
        assert entry.forward
        written = entry.forward.op
        if op.name != (keyed_name(written.value) if op.takes_key else written.value):
            message = f"this is the backward of `{op.name}`, but its `forward` is `{written.value}`"
            hint = f"write `{op.name}`, or give that op a backward entry of its own"
            self._reporter.missing("forward-mismatch", message, written.span, hint)
            return None
        if (backward := self._link(op, entry)) is None:
            return None
        backward = with_implied_shapes(op, backward)
        is_whole = self._flaws.names.isdisjoint({op.name, entry.name})
        if is_whole and backward.op.needs_infer_meta and not backward.op.infer_meta:
            report_missing_infer_meta(entry, self._reporter)
        return backward

    def _link(self, op: Op, entry: Op) -> Backward | None:
        assert entry.forward
        is_sure = self._flaws.signatures.isdisjoint({op.name, entry.name})
        is_comparable = is_sure or len(op.declared_arguments) == len(entry.forward.arguments)
        return link(op if is_comparable else None, entry, self._reporter)

    def check_unused(self, entry: Op) -> None:
        assert entry.forward
        name = entry.forward.op
        forward = self._entries.get(name.value)
        if entry.name in self.named or (forward is None and name.value in self._flaws):
            return
        if forward is None:
            hint: Hint = suggest(name.value, self._entries)
            self._reporter.missing("unknown-op", f"`{name.value}` is not an op", name.span, hint)
            return
        self._link(forward, entry)
        is_named = forward.backward_name and forward.backward_name.value == entry.name
        if not (is_named or self._reporter.error_count):
            hint = f"add `backward : {entry.name}` to `{forward.name}`, or remove this entry"
            self._reporter.warning("unused-backward", "no op uses this entry", entry.span, hint)


def chain(op: Op) -> Iterator[Op]:
    """`op`, after its backward ops."""
    if op.backward:
        yield from chain(op.backward.op)
    yield op


def _check_generated_names(ops: list[Op], reporter: Reporter) -> None:
    owners: dict[str, Op] = {}
    for op in sorted(ops, key=lambda op: (op.derived_from is not None, op.name.endswith("_"))):
        names = {*op.names, *(form.wrapper for form in op.forms if form.wrapper)}
        names |= {batched_name(op.name)} if op.formula and op.formula.has_axes else set()
        names |= {buffered_name(op.forms[0].torch_name), deferred_name(op.forms[0].torch_name)}
        for name in sorted(names):
            owner = owners.setdefault(name, op)
            if name in RESERVED or name.startswith("__"):
                reporter.error("bad-name", f"`{name}` is reserved", op.span, "rename the op")
            elif len(name) > LONGEST_NAME and name == op.name and op.kernel.dtypes:
                message = f"this needs a file whose name has over {LONGEST_NAME} characters"
                reporter.error("limit", message, op.span, "shorten the op's name")
                return  # its backward ops have longer names still
            elif owner is not op:
                message = f"this needs the name `{name}`, which `{owner.name}` has taken"
                related = (owner.span, "taken here")
                reporter.error("duplicate-name", message, op.span, "rename one", related)


def _skip_mismatched(entries: dict[str, Op], flaws: Flaws, reporter: Reporter) -> None:
    """For `--allow-missing`, remove each backward entry that does not fit its forward op."""
    for entry in list(entries.values()):
        forward = entries.get(entry.forward.op.value) if entry.forward else None
        if forward and flaws.signatures.isdisjoint({forward.name, entry.name}):
            link(forward, entry, found := Reporter())
            if found.error_count:
                for each in found.diagnostics:
                    reporter.skipping(each)
                flaws.names.add(entry.name)
                del entries[entry.name]


def _with_free_private_names(entries: Mapping[str, Op]) -> dict[str, Op]:
    """The private form `<op>_functional` gives way to an op that has that name."""
    taken = {form.torch_name for op in entries.values() for form in op.forms if form.wrapper}
    taken |= entries.keys()
    renamed = dict(entries)
    for name, op in sorted(entries.items()):
        if op.mutates or (op.inplace and name.endswith("_")):
            usual = op.forms[0].torch_name
            taken.add(free := unused_name(usual, taken))
            renamed[name] = replace(op, functional_suffix=free.removeprefix(usual))
    return renamed


def _as_declared(op: Op, flaws: Flaws, reporter: Reporter) -> list[Op]:
    """Return the op that an entry declares, with the private ops that it needs inside or behind."""
    inner, *parts = map(with_item, cut_at_totals(with_packed_tensors(renamed(op), reporter)))
    for names in (flaws.names, flaws.signatures):
        names.update([inner.name] if op.name in names else [])
    return [declared(op, inner) if op.takes_key else inner, *parts]


def link_ops(entries: Mapping[str, Op], flaws: Flaws, reporter: Reporter) -> list[Op]:
    """Forward ops by name, each after the backward ops that it leads to."""
    entries = {x.name: x for op in entries.values() for x in _as_declared(op, flaws, reporter)}
    entries = _with_free_private_names(entries)
    if reporter.allow_missing:
        _skip_mismatched(entries, flaws, reporter)
    entries = {name: resolve_invoke(op, entries, flaws, reporter) for name, op in entries.items()}
    entries = {name: with_unsaved(op, entries, reporter) for name, op in entries.items()}
    linker = _Linker(entries, flaws, reporter)
    for backward_name in flaws.backward_names:
        linker.named_entry(backward_name)
    forwards = (entries[name] for name in sorted(entries) if not entries[name].is_backward)
    ops = [op for each in forwards for op in linker.linked(each)]
    # A backward entry that no op leads to can still be called, and invoked.
    linked = {op.name for op in ops if not op.derived_from}
    for entry in entries.values():
        if entry.is_backward:
            linker.check_unused(entry)
    unlinked = [entries[name] for name in sorted(entries.keys() - linked)]
    _check_generated_names(ops if reporter.error_count else ops + unlinked, reporter)
    return ops + unlinked
