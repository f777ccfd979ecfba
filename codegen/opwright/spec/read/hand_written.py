"""Reads a `kernel` section that names C++ or Python functions."""

import re
from dataclasses import replace

from opwright.base.types import Family, Type
from opwright.compiler.ir.dtypes import DEVICES
from opwright.diagnostics import MistakeError, Text
from opwright.spec.keys import PYTHON_DEVICES
from opwright.spec.model import HandWritten, Op, Reference
from opwright.spec.read.definitions import SUFFIXES, Sources
from opwright.spec.read.dtype_lists import read_dtypes
from opwright.spec.syntax.calls import read_param
from opwright.spec.syntax.defaults import parse_default
from opwright.spec.syntax.fields import Fields, check_known
from opwright.spec.syntax.tokens import IDENTIFIER
from opwright.spec.syntax.yaml_tree import Map

_KERNEL_LIST = re.compile(rf"(?:{IDENTIFIER.pattern}\b\s*(?:\{{[\w\s,]*->[\w\s,]*\}})?[\s,]*)+")
_LAUNCHER = re.compile(rf"(?:::)?{IDENTIFIER.pattern}(?:::{IDENTIFIER.pattern})*")
# A C++ function, as Paddle names them.
_FUNCTION = re.compile(r"[\w:]*[A-Z][a-z0-9]+[A-Z]\w*|(?!complex\b)[\w:]+\s*\(.*\)")
_ARGUMENT = re.compile(r"\b(?!complex\()[A-Za-z_]\w*")


def named_arguments(section: Fields, key: str) -> list[Text]:
    """The names in `x`, `x, y`, `dtype > x` or `complex(x)`."""
    return [
        text.part(*word.span())
        for text in section.texts(key)
        for word in _ARGUMENT.finditer(text.value)
    ]


def select_by_data_type(kernel: HandWritten, section: Fields, op: Op) -> HandWritten:
    """Fill in which arguments choose the kernel's dtype."""
    dtypes = [each.name for each in op.arguments if each.type.family is Family.DTYPE]
    tensors, texts = list(op.tensors_by_name), section.texts("data_type")
    functions = [t for t in texts if _FUNCTION.fullmatch(t.value) and t.value not in op.passable]
    for each in functions:
        message = f"`{each.value}` is no argument, and a function cannot select the dtype"
        hint = "name a tensor, or a `DataType`"
        section.reporter.missing("unknown-name", message, each.span, hint)
    if "data_type" not in section or functions:
        passed = {each.name for each in kernel.param if isinstance(each, Reference)}
        promoted = tuple(name for name in tensors if name in passed)
        return replace(kernel, promoted=promoted, data_type=() if promoted else tuple(dtypes[:1]))
    if len(texts) == 1 and texts[0].value.startswith("DataType::"):
        return replace(kernel, fixed_dtype=parse_default(texts[0], Type.of(Family.DTYPE)))
    known = {each: op.passable[each] for each in (*tensors, *dtypes)}
    what = "a tensor or a `DataType` of this op"
    names = tuple(check_known(name, known, what) for name in named_arguments(section, "data_type"))
    in_order = any(">" in text.value for text in texts)
    if in_order or len(names) == 1 or not set(names) <= set(tensors):
        return replace(kernel, data_type=names)
    return replace(kernel, promoted=names)


class KernelReader:
    def __init__(self, section: Fields, op: Op, sources: Sources) -> None:
        self._section = section
        self._values = section.nodes
        self._op = op
        self._sources = sources
        self._is_launcher = "launcher" in section

    def _function(self) -> Text | None:
        """Paddle goes on to list kernels for sparse tensors. The first is the dense one."""
        if launcher := self._section.text("launcher"):
            if not _LAUNCHER.fullmatch(launcher.value):
                hint = "write a C++ name, such as `team::rms_norm`"
                raise MistakeError("bad-name", "this does not name a function", launcher.span, hint)
            return launcher
        if "func" not in self._values:
            return None
        texts = self._section.texts("func") or [Text("", self._values["func"].span)]
        for text in texts:
            listed = _KERNEL_LIST.match(text.value)
            if not listed or listed.end() < len(text.value):
                span = text.locate(listed.end() if listed else 0, len(text.value))
                hint = "write a C++ name, which `{dense -> dense}` may follow"
                raise MistakeError("bad-name", "this does not name a kernel", span, hint)
        first = IDENTIFIER.match(texts[0].value)
        assert first
        return texts[0].part(*first.span())

    def _python_names(self) -> tuple[dict[str, Text], Text | None]:
        """Those for one device, and the one for all others."""
        if not isinstance(self._values.get("python"), Map):
            return {}, self._section.text("python")
        named = self._section.section("python")
        return {device: text for device in PYTHON_DEVICES if (text := named.text(device))}, None

    def _report_missing(self, function: Text | None, device: str | None) -> None:
        dtypes = self._values.get("dtypes")
        where = dtypes.keys[device] if device and isinstance(dtypes, Map) else function
        span = where.span if where else self._section.span
        hint = f"name a function under `python : {device or 'cpu'} :`"
        if function and self._is_launcher:
            hint = f"put its file in kernels/{device or 'cpu'}/, or list that under `sources`"
        elif function and (device or "cpu") in SUFFIXES:
            path = f"kernels/{device or 'cpu'}/{function.value}{SUFFIXES[device or 'cpu'][0]}"
            hint = f"define `kernels::{function.value}` in {path}"
        message = f"`{self._op.name}` has no kernel{f' for {device}' if device else ''}"
        self._section.reporter.missing("missing-kernel", message, span, hint)

    def read(self) -> HandWritten:
        op, sources = self._op, self._sources
        param = read_param(self._values.get("param"), op)
        kernel = select_by_data_type(HandWritten(param=param), self._section, op)
        function, (named, general) = self._function(), self._python_names()
        wanted = read_dtypes(self._section, PYTHON_DEVICES)
        find = sources.launcher_file if self._is_launcher else sources.kernel_file
        found = {each: path for each in DEVICES if function and (path := find(function, each))}
        if not isinstance(wanted, dict):
            served = {*found, *named, *(DEVICES if general else ())}
            wanted = {device: wanted for device in PYTHON_DEVICES if device in served}
        if not wanted:
            self._report_missing(function, None)
        for device in named.keys() - wanted.keys():
            message, hint = f"`dtypes` has no list for {device}", "add one"
            raise MistakeError("unknown-dtype", message, named[device].span, hint)

        files, python, installed = {}, {}, set()
        for device in wanted:
            if name := named.get(device, None if device in found else general):
                # A view's kernel is traced, and no cache would notice an upgrade of its module.
                if not op.views and sources.is_installed(name):
                    installed.add(name.value)
                if name.value in installed or sources.python_function(name, len(param)):
                    python[device] = name.value
            elif device in found:
                files[device] = found[device]
            else:
                self._report_missing(function, device)
        read = {each.name for each in param if isinstance(each, Reference) and not each.part}
        unread = (op.no_need_buffer | (op.tensors_by_name.keys() - read)) - set(op.mutates)
        if lacking := [name for name in op.mutates if name not in read]:
            message = f"the kernel does not get `{lacking[0]}`, which is under `mutates`"
            raise MistakeError("conflicting-keys", message, self._values["param"].span, "add it")
        return replace(
            kernel,
            dtypes={d: each for d, each in wanted.items() if d in files or d in python},
            function=function.value if function else "",
            files=files,
            is_launcher=self._is_launcher,
            takes_any_dtype=self._is_launcher and "dtypes" not in self._values,
            python=python,
            strided=self._strided() | unread,  # what is not read is never worth a copy
            unread=unread,
            python_in_place=self._python_in_place(len(param)),
            replay=self._replay(),
            installed=tuple(sorted(installed)),
        )

    def _require(self, key: str, holds: object, needed: str) -> None:
        if not holds:
            span = self._section.keys[key].span
            raise MistakeError("conflicting-keys", f"`{key}` needs {needed}", span, "remove it")

    def _python_in_place(self, count: int) -> str:
        if not (name := self._section.text("python_in_place")):
            return ""
        op = self._op
        holds = "python" in self._values and op.inplace and not (op.views or op.mutates)
        self._require("python_in_place", holds, "`python` and `inplace`, and no `view`")
        return self._sources.python_function(name, count) or ""

    def _replay(self) -> bool:
        if self._section.value("replay") != "true":
            return False
        self._require("replay", "python" in self._values, "`python`")
        self._require("replay", not self._op.collective, "an op that is no collective")
        return True

    def _strided(self) -> frozenset[str]:
        op = self._op
        # Its callers chose their strides for it, but autograd did not.
        if self._is_launcher and "strided" not in self._values and not op.is_backward:
            return frozenset(op.tensors_by_name)
        known: dict[str, object] = {**op.tensors_by_name, **op.outputs_by_name}
        return frozenset(self._section.among("strided", known, "a tensor of this op"))
