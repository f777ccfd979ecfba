"""Joins the compat entries for one legacy type, and checks them against the ops that they name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opwright.diagnostics import Diagnostic, Reporter, Span, Text
from opwright.spec.compat.entries import Carrier, CompatEntry, Renamed
from opwright.spec.model import Op, Part, Value
from opwright.spec.read.definitions import Sources
from opwright.spec.syntax.defaults import read_value
from opwright.spec.syntax.fields import check_known

_WHAT = {"inputs": "a tensor argument", "outputs": "an output", "attrs": "an attribute"}


def _parts(role: str, op: Op) -> Sequence[Part]:
    if role == "outputs":
        return op.declared_outputs
    return [each for each in op.arguments if each.is_tensor == (role == "inputs")]


@dataclass(slots=True)
class LegacyNames:
    """For an op and the backward ops that it leads to, which are `family`, the forward first."""

    family: Sequence[Op]
    reporter: Reporter
    #: The legacy type of each op that an entry names.
    types: dict[str, Text] = field(default_factory=dict)
    names: dict[str, Renamed] = field(default_factory=dict)
    carriers: dict[str, Carrier] = field(default_factory=dict)
    extra: dict[str, dict[str, Text | None]] = field(default_factory=dict)
    constants: dict[str, Value] = field(default_factory=dict)
    #: `module:function`, by key and op.
    hooks: dict[tuple[str, str], str] = field(default_factory=dict)
    #: Whether the entries contradict each other, so that the ops get no mapping.
    is_ambiguous: bool = False

    def report_ambiguous(self, message: str, span: Span, hint: str, other: Text | None) -> None:
        related = (other.span, "the other") if other else None
        self.reporter.skipping(Diagnostic("duplicate-name", message, span, hint, related))
        self.is_ambiguous = True

    def legacy(self, name: str, *, may_be_gradient: bool = False) -> str:
        if name in self.names:
            return self.names[name].legacy.value
        if may_be_gradient and name.endswith("_grad"):
            return self.legacy(name.removesuffix("_grad")) + "@GRAD"
        return name

    def written(self, name: str) -> Text | None:
        """Where an entry gives a legacy name to this argument, or to its tensor."""
        if name in self.names:
            return self.names[name].legacy
        return self.carriers[name].attribute if name in self.carriers else None

    def _declared(self, role: str) -> dict[str, Part]:
        return {part.name: part for op in reversed(self.family) for part in _parts(role, op)}

    def _check(self, name: Text, known: Mapping[str, object], what: str) -> bool:
        with self.reporter.attempt(is_missing=True):
            check_known(name, known, f"{what} of `{self.family[0].name}`")
        return name.value in known

    def _rename(self, role: str, pairs: Sequence[Renamed]) -> None:
        declared, extra = self._declared(role), self.extra.get(role, {})
        taken: dict[str, Renamed] = {}
        for pair in pairs:
            name, legacy = pair.name.value, pair.legacy.value
            is_known = legacy in extra or self._check(pair.name, declared, _WHAT[role])
            earlier = self.names.setdefault(name, pair)
            if earlier.legacy.value != legacy:
                message = f"`{name}` has two legacy names"
                self.report_ambiguous(message, pair.legacy.span, "keep one", earlier.legacy)
            elif is_known and role == "outputs" and taken.setdefault(legacy, pair) is not pair:
                message = f"`{legacy}` names two things"
                self.report_ambiguous(message, pair.legacy.span, "rename one", taken[legacy].legacy)

    def _add_carrier(self, carrier: Carrier) -> None:
        attrs = self._declared("attrs")
        if self._check(carrier.attribute, attrs, "an attribute"):
            name, attribute = carrier.attribute, attrs[carrier.attribute.value]
            key = "int_array" if attribute.type.is_sequence else "scalar"
            if key != carrier.key:
                message = f"a `{attribute.type}` cannot be listed under `{carrier.key}`"
                hint, related = f"move it to `{key}`", (attribute.span, "declared here")
                self.reporter.missing("wrong-shape", message, name.span, hint, related)
        self.carriers[carrier.attribute.value] = carrier

    def add(self, entry: CompatEntry, sources: Sources) -> None:
        forward, *backward = self.family
        self.types[forward.name] = entry.op.legacy
        for each in entry.backward:
            if self._check(each.name, {op.name: op for op in backward}, "a backward op"):
                self.types[each.name.value] = each.legacy
        for role, names in entry.extra.items():
            self.extra.setdefault(role, {}).update(names)
        for role, pairs in entry.renamed.items():
            self._rename(role, pairs)
        for carrier in entry.carriers:
            self._add_carrier(carrier)
        attrs = self._declared("attrs")
        for name, node in entry.constants:
            with self.reporter.attempt():
                if self._check(name, attrs, "an attribute"):
                    self.constants[name.value] = read_value(node, attrs[name.value].type)
        family = {op.name: op for op in self.family}
        for hook in entry.hooks:
            with self.reporter.attempt():
                owner = hook.op.value if hook.op else forward.name
                is_known = not hook.op or self._check(hook.op, family, "a backward op")
                if is_known and sources.python_function(hook.function, count=1):
                    self.hooks[hook.key, owner] = hook.function.value
