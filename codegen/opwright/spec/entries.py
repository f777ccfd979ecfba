"""Reads one entry of `ops.yaml` or `backward.yaml`, and checks all that it says by itself."""

import re
from collections.abc import Sequence
from dataclasses import replace

from opwright.diagnostics import MistakeError, Reporter, Text
from opwright.formula.kernel import FormulaKernel
from opwright.names import RESERVED, python_name
from opwright.spec import signature
from opwright.spec.fields import as_identifier, as_map, as_names, as_text, as_texts, check_known
from opwright.spec.kernels import read_formula_kernel
from opwright.spec.model import Argument, Forward, Op, Output
from opwright.spec.yaml_tree import Map, Node

# These say how Paddle's own framework treats an op, and mean nothing to PyTorch.
_PADDLE_ONLY = ("composite", "data_transform", "interfaces", "support_dygraph_mode", "traits")
_SHARED_KEYS = (
    *("args", "output", "kernel", "backward", "doc", "inplace", "optional", "no_need_buffer"),
    *("infer_meta", "intermediate", "invoke", "reference", "view"),
    *_PADDLE_ONLY,
)
_KERNEL_KEYS = ("expr", "dtypes", "func", "python", "param", "data_type", "backend", "layout")
_INFER_META_KEYS = ("func", "param", "spmd_rule", "axes", "sum_over", "local_shape", "global_shape")
_REQUIRED = {
    "args": "(Tensor x)",
    "output": "Tensor(out)",
    "forward": "name (Tensor x) -> Tensor(out)",
}


def check_distinct(parts: Sequence[Argument | Output]) -> None:
    seen: dict[str, Argument | Output] = {}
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
            raise MistakeError(
                "bad-default",
                f"`{argument.name}` has no default, but follows an argument that has one",
                argument.span,
                "give it a default, or move it forward",
                (defaulted.span, "this one has a default"),
            )


class EntryReader:
    """Reads the entry whose name is under `name_key`, which is "op" or "backward_op"."""

    def __init__(self, node: Node, name_key: str, reporter: Reporter) -> None:
        self._reporter = reporter
        self._errors_before = reporter.error_count
        self._is_backward = name_key == "backward_op"
        keys = (name_key, *["forward"] * self._is_backward, *_SHARED_KEYS)
        self._entry = as_map(node, f"an entry that starts with `{name_key}`", keys, reporter)
        # A misspelt key has been reported, and is probably the one that seems to be missing.
        self._has_unknown_keys = self._failed
        self._values = self._entry.values
        self._name_key = name_key
        self.name: Text | None = None

    @property
    def _failed(self) -> bool:
        return self._reporter.error_count > self._errors_before

    def read(self) -> Op | None:
        """None if the entry has a mistake, which has been reported."""
        arguments = outputs = forward = backward = None
        attempt = self._reporter.attempt
        with attempt():
            if node := self._required(self._name_key, "my_op"):
                self.name = as_identifier(node, self._name_key)
        with attempt():
            arguments = self._arguments()
        with attempt():
            outputs = self._outputs()
        with attempt():
            forward = self._forward()
        with attempt():
            if "backward" in self._values:
                backward = as_identifier(self._values["backward"], "backward")
        if not self.name or arguments is None or outputs is None:
            return None
        check_distinct([*arguments, *outputs])
        op = Op(self.name.value, self.name.span, arguments, outputs, None, forward=forward)
        for step in (self._optional, self._doc, self._inplace, self._unbuffered, self._kernel):
            with attempt():
                op = step(op)
        with attempt():
            self._check_infer_meta(op)
        return None if self._failed else replace(op, backward_name=backward)

    def _required(self, key: str, example: str = "") -> Node | None:
        if key not in self._values and not self._has_unknown_keys:
            first = self.name or next(iter(self._entry.keys.values()), self._entry)
            hint = f"add a line such as `{key} : {example or _REQUIRED[key]}`"
            raise MistakeError("missing-key", f"this entry has no `{key}`", first.span, hint)
        return self._values.get(key)

    def _names(self, key: str) -> list[Text]:
        return as_names(self._values[key], key) if key in self._values else []

    def _arguments(self) -> tuple[Argument, ...] | None:
        node = self._required("args")
        return signature.parse_arguments(as_text(node, "args")) if node else None

    def _outputs(self) -> tuple[Output, ...] | None:
        node = self._required("output")
        if node is None:
            return None
        texts = as_texts(node, "output") or [Text("", node.span)]
        return tuple(output for text in texts for output in signature.parse_outputs(text))

    def _forward(self) -> Forward | None:
        node = self._required("forward") if self._is_backward else None
        if node is None:
            return None
        forward = signature.parse_forward(as_text(node, "forward"))
        check_distinct([*forward.arguments, *forward.outputs])
        return forward

    def _optional(self, op: Op) -> Op:
        known = [*(tensor.name for tensor in op.tensors), *(output.name for output in op.outputs)]
        optional = {
            check_known(name, known, "a tensor of this op") for name in self._names("optional")
        }
        arguments = [replace(each, optional=each.name in optional) for each in op.arguments]
        _check_default_order(arguments)
        return replace(op, arguments=tuple(arguments))

    def _doc(self, op: Op) -> Op:
        node = self._values.get("doc")
        return replace(op, doc=as_text(node, "doc").value.strip()) if node else op

    def _inplace(self, op: Op) -> Op:
        if "inplace" not in self._values:
            return op
        tensors = [tensor.name for tensor in op.tensors]
        outputs = [output.name for output in op.outputs]
        targets: dict[str, str] = {}
        for text in as_texts(self._values["inplace"], "inplace"):
            for argument, output in signature.parse_pairs(text):
                check_known(argument, tensors, "a tensor argument of this op")
                check_known(output, outputs, "an output of this op")
                if output.value in targets or argument.value in targets.values():
                    hint = "pair each argument and each output at most once"
                    raise MistakeError("bad-inplace", "this is paired twice", argument.span, hint)
                if not self._is_backward and op.tensors[tensors.index(argument.value)].optional:
                    message = f"`{argument.value}` is optional, so it cannot be overwritten"
                    raise MistakeError("bad-inplace", message, argument.span, "pick another")
                targets[output.value] = argument.value
        # On a backward entry it only allows a buffer to be reused, and makes no new op.
        return op if self._is_backward else replace(op, inplace=targets)

    def _unbuffered(self, op: Op) -> Op:
        tensors = [tensor.name for tensor in op.tensors]
        names = self._names("no_need_buffer")
        checked = (check_known(name, tensors, "a tensor argument of this op") for name in names)
        return replace(op, no_need_buffer=frozenset(checked))

    def _kernel(self, op: Op) -> Op:
        errors_before, section = self._reporter.error_count, None
        if "kernel" in self._values:
            section = as_map(self._values["kernel"], "`kernel`", _KERNEL_KEYS, self._reporter)
            with self._reporter.attempt():
                self._check_references(section, op)
        if section and "expr" in section.values:
            self._check_formula_stands_alone(section)
            kernel = read_formula_kernel(section, op.arguments, op.outputs, self._reporter)
            if kernel:
                self._check_unbuffered_are_unread(kernel)
            return replace(op, kernel=kernel)
        if not self._has_unknown_keys and self._reporter.error_count == errors_before:
            self._report_missing_kernel(op, section)
        return op

    def _report_missing_kernel(self, op: Op, section: Map | None) -> None:
        keys = {**self._entry.keys, **(section.keys if section else {})}
        hint = "add `kernel :` with a formula, as in `expr : x * y`"
        if other := next((keys[key] for key in ("func", "python", "invoke") if key in keys), None):
            message = f"`{other.value}` kernels are not supported; only formulas are"
            self._reporter.missing("missing-kernel", message, other.span, hint)
        else:
            self._reporter.missing("missing-kernel", f"`{op.name}` has no kernel", op.span, hint)

    def _check_formula_stands_alone(self, section: Map) -> None:
        keys = {**self._entry.keys, **section.keys}
        for key in ("func", "python", "invoke", "view", "intermediate"):
            if key in keys:
                message = f"`{key}` cannot be combined with `expr`"
                self._reporter.error("conflicting-keys", message, keys[key].span, "remove one")

    def _check_unbuffered_are_unread(self, kernel: FormulaKernel) -> None:
        for name in self._names("no_need_buffer"):
            if name.value in kernel.names("tensor"):
                message = f"the formula reads `{name.value}`, whose values would not be kept"
                hint = "remove it from `no_need_buffer`"
                self._reporter.error("conflicting-keys", message, name.span, hint)

    def _check_references(self, section: Map, op: Op) -> None:
        """Checks the argument names in keys that a formula has no use for."""
        known = [argument.name for argument in op.arguments]
        for key in ("param", "data_type", "backend", "layout"):
            for text in as_texts(section.values[key], key) if key in section.values else []:
                for word in re.finditer(r"\b(?!complex\(|true\b|false\b)[A-Za-z_]\w*", text.value):
                    check_known(text.part(*word.span()), known, "an argument of this op")

    def _check_infer_meta(self, op: Op) -> None:
        if node := self._values.get("infer_meta"):
            section = as_map(node, "`infer_meta`", _INFER_META_KEYS, self._reporter)
            if op.kernel:
                self._check_references(section, op)
