"""What a generated package's `legacy` module does."""

from collections import abc
from typing import Any

import torch

from opwright.base.legacy_table import Attribute, Constant, Input, Mapping
from opwright.diagnostics import suggest
from opwright.errors import LegacyError
from opwright.legacy import Call, Signature
from opwright.runtime.adapters import torch_internals
from opwright.runtime.legacy.arguments import bind_arguments
from opwright.runtime.registry.loaded import loaded_ops

__all__ = ["Attribute", "Constant", "Input", "Legacy", "Mapping"]

Slots = abc.Mapping[str, abc.Sequence[torch.Tensor] | torch.Tensor | None]


def _filled(inputs: abc.Mapping[str, Any]) -> dict[str, list[Any]]:
    """The slots that are not empty. One tensor may stand for a list of one."""
    filled = {}
    for name, value in inputs.items():
        tensors = list(value) if isinstance(value, list | tuple) else [value]
        if any(each is not None for each in tensors):
            filled[name] = tensors
    return filled


def _attribute_name(attribute: Attribute, present: abc.Set[str]) -> str:
    # As in Paddle, a type such as `Scalar(float)` has one signature, though `run` reads its tensor.
    is_open = attribute.parsed.may_arrive_in_tensor and not attribute.parsed.holds
    carriers = (attribute.tensor, attribute.tensors) if is_open else ()
    return next((name for name in carriers if name and name in present), attribute.name)


def _fitted(gradient: torch.Tensor, used: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    """A backward op may leave it to autograd to undo broadcasting and promotion."""
    real = gradient.real if gradient.is_complex() and not given.is_complex() else gradient
    summed = real.sum_to_size(used.shape).reshape(given.shape)
    return summed.to(given.dtype) if given.is_floating_point() or given.is_complex() else summed


@torch_internals.constant_for_dynamo
def _import_hooks(package: str, references: str) -> bool:
    """All at once, since Dynamo reads the table of them only once, and cannot trace an import."""
    loaded = loaded_ops[package]
    if not loaded.hooks:
        loaded.hooks = {each: loaded.modules.lazy(each)() for each in references.split()}
    return True


class Legacy:
    def __init__(
        self, package: str, mappings: abc.Sequence[Mapping], unmapped: abc.Mapping[str, str]
    ) -> None:
        self._package = package
        self._mappings = {mapping.type: mapping for mapping in mappings}
        self._unmapped = unmapped
        self._hooks = " ".join({hook or "" for m in mappings for hook in (m.signature, m.adapt)})

    def _find(self, op_type: str) -> Mapping:
        if op_type in self._mappings:
            return self._mappings[op_type]
        if op_type in self._unmapped:
            raise LegacyError(
                f"`{op_type}` has no mapping, since `{self._unmapped[op_type]}` is on an exclude "
                "list. Give its entry in op_compat.yaml a hand-written `signature`."
            )
        types = [f"`{each.type}`" for each in self._mappings.values() if each.op == op_type]
        renamed = f"the op of that name has the type {' or '.join(types)}"
        hint = renamed if types else suggest(str(op_type), self._mappings)
        raise LegacyError(f"{self._package} has no legacy op type `{op_type}`; {hint}")

    def _hook(self, reference: str) -> abc.Callable[..., Any]:
        _import_hooks(self._package, self._hooks)
        return loaded_ops[self._package].hooks[reference]

    def op_types(self) -> list[str]:
        """Each legacy type that has a mapping."""
        return list(self._mappings)

    def signature(
        self, op_type: str, inputs: abc.Iterable[str] | abc.Mapping[str, Any] = ()
    ) -> Signature:
        """The kernel signature: the plain one, or the one for a call that has these `inputs`.

        They are names, or what `run` takes. An attribute then goes by the input that carries it.
        """
        mapping = self._find(op_type)
        names = [inputs] if isinstance(inputs, str) else inputs
        present = frozenset(_filled(names) if isinstance(names, abc.Mapping) else names)
        if mapping.signature:
            written: Signature = self._hook(mapping.signature)(present)
            return written
        listed = mapping.arguments
        return Signature(
            mapping.kernel,
            tuple(each.name for each in listed if isinstance(each, Input) and not each.unlisted),
            tuple(_attribute_name(each, present) for each in listed if isinstance(each, Attribute)),
            mapping.outputs,
        )

    def run(
        self, op_type: str, inputs: Slots, attrs: abc.Mapping[str, Any] | None = None
    ) -> dict[str, list[torch.Tensor]]:
        """Runs an op of an old program, with autograd, and returns the tensors of each output.

        Raises `opwright.LegacyError` for a name that it can neither honour nor safely ignore.
        """
        mapping, given = self._find(op_type), _filled(inputs)
        call = Call(op_type, _filled(given), dict(attrs or {}))
        if mapping.adapt:
            self._hook(mapping.adapt)(call)
        loaded = loaded_ops[self._package]
        ops = loaded.traced if torch.compiler.is_dynamo_compiling() else loaded.eager
        results = ops[mapping.op](*bind_arguments(mapping, call))
        values = results if len(mapping.outputs) > 1 else [results] * len(mapping.outputs)
        filled = _filled(dict(zip(mapping.outputs, values, strict=True)))
        outputs = {name: filled.get(name, []) for name in mapping.outputs}
        for name, gradients in outputs.items():
            source = name.removesuffix("@GRAD")
            if gradients and source != name and source in given and source in call.inputs:
                outputs[name] = list(map(_fitted, gradients, call.inputs[source], given[source]))
        return outputs | call.outputs
