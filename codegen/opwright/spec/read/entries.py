"""Reads one entry of `ops.yaml` or `backward.yaml`, and checks all that it says by itself."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from opwright.base.names import RESERVED, python_name
from opwright.diagnostics import MistakeError, Text
from opwright.spec import keys
from opwright.spec.model import Argument, Forward, Op, Output, Part
from opwright.spec.read.choices import read_choices
from opwright.spec.read.definitions import Sources
from opwright.spec.read.implementation import ImplementationReader
from opwright.spec.read.lists import as_item
from opwright.spec.read.paddle_keys import read_paddle_keys
from opwright.spec.read.siblings import Siblings
from opwright.spec.read.testing import read_testing
from opwright.spec.read.writes import read_mutates, with_state
from opwright.spec.syntax import signature
from opwright.spec.syntax.fields import Fields, as_text, check_known, known_names
from opwright.spec.syntax.yaml_tree import List, Map, Node

_REQUIRED = {"args": "(Tensor x)", "forward": "name (Tensor x) -> Tensor(out)"}


def check_distinct(parts: Sequence[Part]) -> None:
    seen: dict[str, Part] = {}
    for part in parts:
        if part.name in RESERVED - {"annotations", "legacy"}:
            raise MistakeError("bad-name", f"`{part.name}` is reserved", part.span, "rename it")
        first = seen.setdefault(python_name(part.name), part)
        if first is not part:
            message = f"`{python_name(part.name)}` names two things in this signature"
            related = (first.span, "first used here")
            raise MistakeError("duplicate-name", message, part.span, "rename one", related)


def _check_default_order(arguments: Sequence[Argument]) -> None:
    defaulted = None
    for argument in arguments:
        if argument.default is not None:
            defaulted = argument
        elif defaulted and not argument.optional:
            message = f"`{argument.name}` has no default, but follows an argument that has one"
            hint = "give it a default, or move it forward"
            related = (defaulted.span, "this one has a default")
            raise MistakeError("bad-default", message, argument.span, hint, related)


def _is_like_matmul(op: Op) -> bool:
    has_half = not {"float16", "bfloat16"}.isdisjoint(each.name for each in op.all_dtypes)
    return bool(op.formula and op.formula.has_products) and has_half and not op.mutates


class EntryReader:
    """Reads the entry whose name is under `name_key`, which is "op" or "backward_op"."""

    def __init__(self, node: Node, name_key: str, sources: Sources, siblings: Siblings) -> None:
        self._sources = sources
        self._siblings = siblings
        self._reporter = reporter = sources.reporter
        self._errors_before = reporter.error_count
        self._is_backward = name_key == "backward_op"
        known = keys.BACKWARD_OP if self._is_backward else keys.OP
        self._entry = Fields(node, f"an entry that starts with `{name_key}`", known, reporter)
        self._name_key = name_key
        self.name: Text | None = None
        self.backward: Text | None = None
        self.signature_failed = False

    def is_flawed(self, op: Op | None) -> bool:
        """Return whether the entry has a mistake, was skipped, or calls a formula that failed."""
        has_errors = self._reporter.error_count > self._errors_before
        return has_errors or op is None or ("expr" in self._kernel_keys() and not op.formula)

    @contextmanager
    def _reading_signature(self) -> Iterator[None]:
        errors_before = self._reporter.error_count
        with self._reporter.attempt():
            yield
        self.signature_failed |= self._reporter.error_count > errors_before

    def read(self) -> Op | None:
        """Return as much as could be read, and report each mistake."""
        arguments = outputs = forward = None
        attempt = self._reporter.attempt
        with attempt():
            if self._has(self._name_key):
                self.name = self._entry.text(self._name_key)
        with self._reading_signature():
            arguments = self._arguments()
        with self._reading_signature():
            outputs = self._outputs()
        with self._reading_signature():
            forward = self._forward()
        with attempt():
            self.backward = self._entry.text("backward")
        how = ImplementationReader(self._entry, self._sources, self._siblings)
        if arguments is None or outputs is None or (self._is_backward and forward is None):
            how.check_without_signature()
            return None
        name = self.name or Text("this op", self._entry.span)
        check_distinct([*arguments, *outputs])
        fits = False
        with attempt(is_missing=True):
            signature.check_size([*arguments, *outputs, *self._entry.texts("mutates")], name.span)
            fits = True
        if not fits:
            return None
        op = Op(
            name.value, name.span, arguments, outputs, forward=forward, backward_name=self.backward
        )
        for step in self._steps():
            with attempt():
                op = step(op)
        if "expr" in self._kernel_keys():
            op = as_item(op)
        for step in (how.kernel, how.infer_meta):
            with attempt():
                op = step(op)
        if "autocast" not in self._entry and _is_like_matmul(op):
            op = replace(op, autocast="lower")
        return replace(with_state(op), traits=read_paddle_keys(self._entry, op))

    def _steps(self) -> Iterator[Callable[[Op], Op]]:
        """Yield the reader of each key that needs only the signature."""
        entry, sources = self._entry, self._sources
        yield self._optional
        yield lambda op: replace(op, doc=entry.value("doc").strip())
        yield from (self._aliases, self._unbuffered, self._intermediates)
        yield lambda op: read_choices(entry, op)
        yield lambda op: read_mutates(entry, op, self._reporter)
        yield from (partial(self._option, key) for key in keys.OPTIONS)
        yield self._collective
        yield lambda op: replace(op, testing=read_testing(entry, op, sources))
        yield self._flops

    def _kernel_keys(self) -> Container[str]:
        return node.keys if isinstance(node := self._entry.nodes.get("kernel"), Map) else ()

    def _has(self, key: str) -> bool:
        """Whether a required key is there. If any key is misspelt, no second error is given."""
        if key not in self._entry and self._entry.is_whole():
            first = self.name or next(iter(self._entry.keys.values()), self._entry)
            hint = f"add a line such as `{key} : {_REQUIRED.get(key, 'my_op')}`"
            raise MistakeError("missing-key", f"this entry has no `{key}`", first.span, hint)
        return key in self._entry

    def _arguments(self) -> tuple[Argument, ...] | None:
        if not self._has("args"):
            return None
        if isinstance(node := self._entry.nodes["args"], List):
            texts = self._entry.texts("args")
            return sum((signature.parse_listed_arguments(t, self._reporter) for t in texts), ())
        return signature.parse_arguments(as_text(node, "args"), self._reporter)

    def _outputs(self) -> tuple[Output, ...] | None:
        texts = [each for each in self._entry.texts("output") if each.value.strip()]
        # A formula that neither gives nor writes anything does nothing.
        is_needed = "expr" in self._kernel_keys() and "mutates" not in self._entry
        if "output" not in self._entry and not self._entry.is_whole():
            return None  # it may be the misspelt key
        if not texts and is_needed:
            place = self._entry.keys.get("output") or self.name or self._entry
            hint = (
                "add a line such as `output : Tensor(out)`, or list what it writes under `mutates`"
            )
            raise MistakeError("missing-key", "this entry has no `output`", place.span, hint)
        return sum((signature.parse_outputs(text, self._reporter) for text in texts), ())

    def _forward(self) -> Forward | None:
        if not (self._is_backward and self._has("forward")):
            return None
        text = as_text(self._entry.nodes["forward"], "forward")
        forward = signature.parse_forward(text, self._reporter)
        check_distinct([*forward.arguments, *forward.outputs])
        return forward

    def _optional(self, op: Op) -> Op:
        parts: dict[str, object] = {**{a.name: a for a in op.arguments}, **op.outputs_by_name}
        names = self._entry.texts("optional")
        optional = known_names(names, parts, "an argument or output of this op", self._reporter)
        arguments = [replace(a, optional=True) if a.name in optional else a for a in op.arguments]
        outputs = [replace(o, optional=True) if o.name in optional else o for o in op.outputs]
        if optional == {name.value for name in names}:
            with self._reading_signature():
                _check_default_order(arguments)
        return replace(op, arguments=tuple(arguments), outputs=tuple(outputs))

    def _pairs(self, key: str, op: Op) -> dict[str, str]:
        """The argument that is paired with each output."""
        tensors, outputs = op.tensors_by_name, op.outputs_by_name
        pairs: dict[str, str] = {}
        for text in self._entry.texts(key):
            for argument, output in signature.parse_pairs(text):
                tensor = tensors[check_known(argument, tensors, "a tensor argument of this op")]
                result = outputs[check_known(output, outputs, "an output of this op")]
                if output.value in pairs or (key == "inplace" and tensor.name in pairs.values()):
                    hint = "pair each argument and each output at most once"
                    raise MistakeError(f"bad-{key}", "this is paired twice", argument.span, hint)
                if tensor.type != result.type and (key == "inplace" or tensor.type.is_list):
                    message = f"a `{tensor.type}` cannot be paired with a `{result.type}`"
                    raise MistakeError(f"bad-{key}", message, argument.span, "pick another")
                pairs[output.value] = argument.value
        return pairs

    def _aliases(self, op: Op) -> Op:
        inplace, views = self._pairs("inplace", op), self._pairs("view", op)
        # On a backward entry `inplace` only allows a buffer to be reused, and makes no new op.
        return replace(op, inplace={} if self._is_backward else inplace, views=views)

    def _intermediates(self, op: Op) -> Op:
        outputs, names = op.outputs_by_name, self._entry.texts("intermediate")
        hidden = known_names(names, outputs, "an output of this op", self._reporter)
        if hidden and len(hidden) == len(outputs):
            message, hint = "the op would return nothing", "leave an output off this list"
            raise MistakeError("conflicting-keys", message, names[-1].span, hint)
        return replace(op, intermediates=hidden)

    def _option(self, key: str, op: Op) -> Op:
        text = self._entry.value(key)
        value: Any = text == "true" if keys.ENTRY[key].shape == "bool" else text
        return replace(op, **{key: value}) if text else op

    def _collective(self, op: Op) -> Op:
        if (node := self._entry.nodes.get("collective")) is None:
            return op
        ring = op.passable.get("ring_id")
        if not (ring and ring.type.is_integer and op.tensors and not op.tensors[0].type.is_list):
            message, hint = "a collective needs a tensor and a ring", "add `int ring_id` to `args`"
            raise MistakeError("conflicting-keys", message, node.span, hint)
        return replace(op, collective=self._entry.value("collective"))

    def _flops(self, op: Op) -> Op:
        name = self._entry.text("flops")
        return replace(op, flops=self._sources.python_function(name, len(op.arguments)))

    def _unbuffered(self, op: Op) -> Op:
        names, what = self._entry.texts("no_need_buffer"), "a tensor argument of this op"
        unbuffered = known_names(names, op.tensors_by_name, what, self._reporter)
        return replace(op, no_need_buffer=unbuffered)
