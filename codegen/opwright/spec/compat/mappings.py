"""Makes the argument mappings of a library, from its compat, version and exclude lists."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from opwright.base import legacy_table as table
from opwright.diagnostics import Diagnostic, MistakeError, Reporter, Text, suggest
from opwright.spec.compat.entries import CompatEntry
from opwright.spec.compat.legacy_names import LegacyNames
from opwright.spec.compat.versions import VersionEntry
from opwright.spec.link.library import Flaws, chain
from opwright.spec.model import Argument, Library, Op, Reference, Value
from opwright.spec.read.definitions import Sources
from opwright.spec.syntax.defaults import read_value
from opwright.spec.syntax.fields import check_known
from opwright.spec.syntax.yaml_tree import Node


@dataclass(slots=True)
class LegacyLists:
    compat: list[CompatEntry] = field(default_factory=list)
    versions: list[VersionEntry] = field(default_factory=list)
    #: False if a compat entry was lost to a mistake, and its legacy names with it.
    is_whole: bool = True
    #: Each excluded name, and whether its list is for backward ops.
    excluded: list[tuple[Text, bool]] = field(default_factory=list)


def _families(ops: Sequence[Op]) -> dict[str, list[Op]]:
    """Each forward op with its backward ops. A backward entry with no op is a family by itself."""
    below = {op.backward.op.name for op in ops if op.backward}
    families = {op.name: list(chain(op))[::-1] for op in ops if op.name not in below}
    owners = {op.name: family for family in families.values() for op in family}
    for name, (first, *rest) in list(families.items()):
        owner = owners.get(first.forward.op.value) if first.forward else None
        if owner and not owner[0].is_backward:
            owner += [first, *rest]
            owners[name] = owner
            del families[name]
    return families


def _own_type(op: Op) -> str:
    """Old programs do not mark an op as in-place."""
    return op.name.removesuffix("_")


def _forward_type(names: LegacyNames) -> str:
    forward = names.family[0]
    return names.types[forward.name].value if names.types else _own_type(forward)


def _carriers(argument: Argument, names: LegacyNames) -> tuple[str | None, str | None]:
    """A Scalar or an IntArray can arrive in a tensor even if no entry says so."""
    declared = names.carriers.get(argument.name)
    if declared and (declared.tensor or declared.tensors):
        return declared.tensor, declared.tensors
    if not (declared or argument.type.may_arrive_in_tensor):
        return None, None
    words = "".join(map(str.capitalize, names.legacy(argument.name).split("_")))
    return f"{words}Tensor", f"{words}TensorList" if argument.type.is_sequence else None


class _Mapper:
    def __init__(self, names: LegacyNames, older: Mapping[str, Node]) -> None:
        self._names = names
        self._older = older

    def _value_if_absent(self, argument: Argument, legacy: str) -> Value | None:
        if legacy in self._older:
            with self._names.reporter.attempt(is_missing=True):
                return read_value(self._older[legacy], argument.type)
        forward = self._names.family[0].passable.get(argument.name, argument)
        for default in (argument.default, forward.default):
            if default is not None:
                return default
        if written := self._names.extra.get("attrs", {}).get(legacy):
            with suppress(MistakeError):  # it may be a call in C++
                return read_value(written, argument.type)
        return None

    def _argument(self, argument: Argument, op: Op) -> table.Argument:
        names = self._names
        legacy = names.legacy(argument.name, may_be_gradient=op.is_backward and argument.is_tensor)
        if argument.is_tensor:
            param = op.hand_written.param if op.hand_written else ()
            passed = {each.name for each in param if isinstance(each, Reference)}
            is_unlisted = bool(param) and argument.name not in passed
            return table.Input(legacy, argument.type.is_list, argument.optional, is_unlisted)
        if argument.name in names.constants:
            return table.Constant(names.constants[argument.name])
        value = self._value_if_absent(argument, legacy)
        default = table.REQUIRED if value is None and not argument.optional else value
        return table.Attribute(legacy, str(argument.type), default, *_carriers(argument, names))

    def _from_forward(self, op: Op) -> tuple[list[str], list[str]]:
        """A program gives a backward op more of the forward call than ours may need."""
        names, forward = self._names, self._names.family[0]
        if op is forward:
            return [], []
        arguments = [self._argument(argument, forward) for argument in forward.arguments]
        outputs = [names.legacy(each.name) for each in forward.declared_outputs]
        inputs = [*table.input_names(arguments), *outputs, *names.extra.get("outputs", {})]
        return inputs, table.attribute_names(arguments)

    def _check_distinct(self, op: Op, arguments: Sequence[table.Argument]) -> None:
        """One legacy name for two arguments would silently feed both."""
        names = self._names
        for names_in in (table.attribute_names, table.input_names):
            owners: dict[str, str] = {}
            for own, each in zip(op.arguments, arguments, strict=True):
                for name in names_in([each]):
                    if (first := owners.setdefault(name, own.name)) != own.name:
                        place = names.written(own.name) or names.written(first) or own
                        message = f"`{first}` and `{own.name}` both have the legacy name `{name}`"
                        names.report_ambiguous(message, place.span, "rename one", None)

    def mapping(self, legacy_type: str, op: Op) -> table.Mapping:
        names = self._names
        arguments = [self._argument(argument, op) for argument in op.arguments]
        taken = {*table.input_names(arguments), *table.attribute_names(arguments)}
        inputs, attrs = self._from_forward(op)
        self._check_distinct(op, arguments)
        if op.output_mask:
            arguments.append(table.Constant(-1))
        # An op that has only an in-place wrapper updates its state, as an optimiser does.
        form = op.forms[1] if op.inplace and op.name.endswith("_") else op.invoked_form
        outputs = (each.name for each in op.declared_outputs)
        return table.Mapping(
            legacy_type,
            tuple(arguments),
            form.torch_name,
            (op.hand_written and op.hand_written.function) or op.name,
            tuple(names.legacy(name, may_be_gradient=op.is_backward) for name in outputs),
            tuple(sorted({*inputs, *names.extra.get("inputs", {})} - taken)),
            tuple(sorted({*attrs, *names.extra.get("attrs", {})} - taken)),
            names.hooks.get(("signature", op.name)),
            names.hooks.get(("adapt", op.name)),
        )


class _Builder:
    def __init__(self, ops: Sequence[Op], flaws: Flaws, reporter: Reporter) -> None:
        self._ops = ops
        self._families = _families(ops)
        self._flaws = flaws
        self._reporter = reporter

    def _report_unknown(self, name: Text, known: Collection[str], what: str) -> None:
        if name.value not in self._flaws:
            hint = suggest(name.value, known)
            self._reporter.missing("unknown-op", f"`{name.value}` is not {what}", name.span, hint)

    def excluded(self, listed: Sequence[tuple[Text, bool]]) -> set[str]:
        by_kind = [[op.name for op in self._ops if op.is_backward == b] for b in (False, True)]
        for name, is_backward in listed:
            if name.value not in by_kind[is_backward] and not (is_backward and self._flaws.names):
                what = "a backward op" if is_backward else "an op"
                self._report_unknown(name, by_kind[is_backward], what)
        return {name.value for name, is_backward in listed if name.value in by_kind[is_backward]}

    def named(self, entries: Sequence[CompatEntry], sources: Sources) -> list[LegacyNames]:
        """Those that the entries give, and then each op that none has renamed under its own."""
        found: dict[tuple[str, str], LegacyNames] = {}
        for entry in entries:
            name = entry.op.name
            if name.value not in self._families:
                self._report_unknown(name, self._families, "an op")
                continue
            family = self._families[name.value]
            key = (name.value, entry.op.legacy.value)
            if _is_doubtful(family[-1], self._flaws):
                known = {op.name for op in family}
                entry.backward = [each for each in entry.backward if each.name.value in known]
                entry.hooks = [h for h in entry.hooks if h.op is None or h.op.value in known]
            found.setdefault(key, LegacyNames(family, self._reporter)).add(entry, sources)
        renamed = {name for (name, _), names in found.items() if not names.constants}
        others = (family for name, family in self._families.items() if name not in renamed)
        return [*found.values(), *(LegacyNames(family, self._reporter) for family in others)]

    def _check_attributes(self, entry: VersionEntry, names: LegacyNames) -> None:
        attributes = {
            names.legacy(each.name): each
            for op in names.family
            for each in op.arguments
            if not each.is_tensor
        }
        for name in entry.names:
            if name.value in entry.defaults and name.value not in names.extra.get("attrs", {}):
                with self._reporter.attempt(is_missing=True):
                    check_known(name, attributes, f"a legacy attribute of `{entry.op.value}`")

    def older_defaults(
        self, versions: Sequence[VersionEntry], named: Sequence[LegacyNames]
    ) -> dict[str, dict[str, Node]]:
        """By legacy type."""
        types: dict[str, str] = {}
        for names in named:
            for name in (names.family[0].name, _own_type(names.family[0])):
                types.setdefault(name, _forward_type(names))
        types.update({text.value: text.value for names in named for text in names.types.values()})
        by_type = {text.value: names for names in named for text in names.types.values()}
        by_type = {_forward_type(names): names for names in named} | by_type
        defaults: dict[str, dict[str, Node]] = {}
        for entry in versions:
            if entry.op.value in types:
                defaults.setdefault(types[entry.op.value], {}).update(entry.defaults)
                self._check_attributes(entry, by_type[types[entry.op.value]])
            else:
                self._report_unknown(entry.op, types, "an op or a legacy type")
        return defaults


def _is_doubtful(last: Op, flaws: Flaws) -> bool:
    """Whether a mistake that has been reported may have cut a chain of backward ops short."""
    return last.name in flaws or bool(last.backward_name and last.backward_name.value != "auto")


def _claims(named: Sequence[LegacyNames]) -> Iterator[tuple[Text, Op, LegacyNames]]:
    """The types that entries spell out come first, and so win over an op's own name."""
    for names in named:
        for op in names.family:
            if op.name in names.types:
                yield names.types[op.name], op, names
    for names in named:
        for op in names.family:
            is_named = op.public or op.derived_from
            if is_named and op.name not in names.types and not names.constants:
                yield Text(_own_type(op), op.span), op, names


def with_mappings(ops: Sequence[Op], lists: LegacyLists, flaws: Flaws, sources: Sources) -> Library:
    reporter = sources.reporter
    builder = _Builder(ops, flaws, reporter)
    excluded, errors_before = builder.excluded(lists.excluded), reporter.error_count
    named = builder.named(lists.compat, sources)
    # `op_version.yaml` goes by legacy names, which a mistake above may have lost.
    is_whole = lists.is_whole and reporter.error_count == errors_before
    older = builder.older_defaults(lists.versions if is_whole else [], named)
    mappings, unmapped = {}, {}
    claimed: dict[str, Text] = {}
    for text, op, names in _claims(named):
        first = claimed.setdefault(text.value, text)
        if first is not text:
            if op.name in names.types:
                message = f"two ops have the legacy type `{text.value}`"
                related = (first.span, "the other")
                reporter.skipping(
                    Diagnostic("duplicate-name", message, text.span, "rename one", related)
                )
        elif op.name in excluded and ("signature", op.name) not in names.hooks:
            unmapped[text.value] = op.name
        else:
            defaults = older.get(_forward_type(names), {})
            # As in Paddle, a higher order gets the legacy names only if the entry lists it.
            is_listed = op.name in (*names.types, *(each.name for each in names.family[:2]))
            renames = names if is_listed else replace(names, names={})
            mapping = _Mapper(renames, defaults).mapping(text.value, op)
            if not renames.is_ambiguous:
                mappings[text.value] = op, mapping
    return Library(tuple(ops), tuple(mappings[name] for name in sorted(mappings)), unmapped)
