"""Runs checks on a library, in this process."""

import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from opwright.emit.spmd import shardings
from opwright.errors import BuildError, OpwrightError
from opwright.project import Project
from opwright.project.imported import remember
from opwright.project.loading import import_files
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from opwright.runtime.registry.binding import registered_dtypes
from opwright.runtime.registry.loaded import loaded_ops
from opwright.spec.link.library import chain
from opwright.spmd.registration import RuleBook
from opwright.testing import checks, gradients, sharding
from opwright.testing.cases import spelt
from opwright.testing.plan import Check, MismatchError, Result, UntestedError
from opwright.testing.subject import Subject

#: Each raises if it fails. One that passes may return advice.
_CHECKS: dict[str, Callable[[Subject], str | None]] = {
    "shapes": checks.shapes,
    "values": checks.values,
    "inputs": checks.inputs,
    "strided": checks.strided,
    "empty": checks.empty,
    "inplace": checks.in_place,
    "writes": checks.in_place,
    "gradients": gradients.check,
    "edges": checks.edges,
    "opcheck": checks.opcheck,
    "ranks": checks.ranks,
    "sharding": sharding.check,
}


def _has_device(name: str) -> bool:
    return bool(getattr(getattr(torch, name, None), "is_available", bool)())


@contextmanager
def _ring_of_one(is_needed: bool) -> Iterator[None]:
    if is_ours := is_needed and not dist.is_initialized():
        dist.init_process_group(
            store=dist.HashStore(),  # type: ignore[attr-defined]
            rank=0,
            world_size=1,
        )
    try:
        yield
    finally:
        if is_ours:
            dist.destroy_process_group()


class Session:
    def __init__(self, project: Project) -> None:
        generated = project.generate(project.root.resolve())
        remember(import_files(project.package, generated.files), generated.library)
        self._project = project
        self._package, self._ops = project.package, {op.name: op for op in generated.library.ops}
        self._loaded = loaded = loaded_ops[project.package]
        self._book = RuleBook(
            shardings(generated.library), lambda name: loaded.modules.lazy(name)()
        )
        self._subjects: dict[tuple[str, str, str], Subject] = {}
        self._broken: dict[tuple[str, str], str] = {}
        self._failed: set[Check] = set()

    def compile_for(self, planned: Iterable[Check]) -> None:
        """All at once, which is faster than one at each first call."""
        pairs = {(each.device, each.op) for each in planned}
        for device in filter(_has_device, {device for device, _ in pairs}):
            names = {op.name for at, name in pairs if at == device for op in chain(self._ops[name])}
            with suppress(BuildError):  # the op's own check reports it
                compile_kernels([s for s in kernel_sources(self._package, device) if s.op in names])

    def subject(self, check: Check) -> Subject:
        op, key = self._ops[check.op], (check.op, check.device, check.dtype)
        if not _has_device(check.device):
            raise UntestedError(f"this machine has no {check.device} device")
        if not op.is_runnable:
            raise UntestedError("it has no kernel")
        dtype = getattr(torch, check.dtype, None)
        devices = self._loaded.entries[op.kernel_owner.name].op.kernel.devices
        if dtype is None or (devices and dtype not in registered_dtypes(devices[check.device])):
            raise UntestedError("the condition on this dtype does not hold for this build of torch")
        if check.name in op.testing.skipped:
            raise UntestedError("its spec skips this check")
        if reason := self._broken.get((check.op, check.device)):
            raise UntestedError(reason)
        ordinary = (replace(check, name=name) for name in ("values", "gradients"))
        if check.name == "edges" and not self._failed.isdisjoint(ordinary):
            raise UntestedError("it is wrong on ordinary arguments already")
        if key not in self._subjects:
            self._subjects = {
                key: Subject(op, check.device, dtype, self._ops, self._loaded, self._book)
            }
        self._subjects[key].case = None
        return self._subjects[key]

    def _failure(self, check: Check, subject: Subject, error: Exception) -> Result:
        self._failed.add(check)
        is_worded = isinstance(error, MismatchError | OpwrightError)
        message = str(error) if is_worded else "".join(traceback.format_exception(error, limit=-1))
        if not is_worded and subject.case and (backward := subject.case.backward):
            inputs = ", ".join(f"`{name}`" for name in backward.inputs)
            message = f"in a call for the gradient of {inputs}:\n{message}" if inputs else message
        if isinstance(error, BuildError):
            self._broken[check.op, check.device] = "its kernel does not compile"
            return Result("failed", message)
        if check.name == "shapes":
            self._broken[check.op, check.device] = "its shapes are wrong, so its kernel is not safe"
        code = spelt(subject.case, subject.op, self._project) if subject.case else ""
        return Result("failed", f"{message.strip()}\n\n{textwrap.indent(code, '    ')}".strip())

    def run(self, check: Check) -> Result:
        subject = None
        try:
            subject = self.subject(check)
            with warnings.catch_warnings(), _ring_of_one(bool(subject.op.collective)):
                warnings.simplefilter("ignore")
                is_second_call = check.name in ("strided", "inplace", "writes", "sharding")
                with checks.unless_random(subject) if is_second_call else nullcontext():
                    advice = _CHECKS[check.name](subject)
        except UntestedError as reason:
            return Result("untested", str(reason))
        except Exception as error:
            if subject is None:
                raise
            # Ours would say which dtypes it has. This is one of torch's, which a check has called.
            lacks = isinstance(error, NotImplementedError) and "implemented for '" in str(error)
            if lacks and (kernel := subject.op.hand_written) and kernel.takes_any_dtype:
                return Result("untested", "its launcher does not take this dtype")
            if lacks and (subject.op.kernel_owner.formula or subject.op.invoke):
                why = "torch lacks a kernel that the check needs for this dtype"
                return Result("untested", why)
            return self._failure(check, subject, error)
        return Result("passed", advice or "")
