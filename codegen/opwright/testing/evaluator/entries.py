"""Gives a called formula the gradients of its backward entry, as a call from Python would."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opwright.spec.model import Backward, Op, Reference
from opwright.testing.evaluator.named_axes import Value

#: From the gradients of the outputs, the outputs and the inputs, the gradient of each input.
_Pullback = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], list[Tensor | None]]


class _Declared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pullback: _Pullback, results: Sequence[Tensor], *inputs: Tensor) -> Any:
        outputs = tuple(each.detach().clone() for each in results)
        ctx.pullback, ctx.count = pullback, len(outputs)
        ctx.save_for_backward(*outputs, *inputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors
        return None, None, *ctx.pullback(grads, saved[: ctx.count], saved[ctx.count :])


@dataclass(frozen=True, slots=True)
class Entry:
    forward: Op
    backward: Backward
    #: The formula that it is, or that it invokes.
    op: Op

    def _passed(self, values: Mapping[str, Sequence[Value]], absent: Value) -> dict[str, Value]:
        own = {
            each.name: Value(each.default)
            if origin.of == "default"
            else values[origin.of][origin.index]
            for each, origin in self.backward.sources
        }
        if not (call := self.backward.op.invoke):
            return own
        return {
            to.name: own[x.name] if isinstance(x, Reference) else absent if x is None else Value(x)
            for to, x in zip(self.op.arguments, call.arguments, strict=False)
        }

    def applied(
        self,
        given: Mapping[str, Value],
        results: Sequence[Value],
        absent: Value,
        evaluate: Callable[[Mapping[str, Value]], list[Value]],
    ) -> list[Value]:
        """`evaluate` gives the outputs of `op` for its arguments."""
        arguments = [given[each.name] for each in self.forward.arguments]
        tensors = [at for at, each in enumerate(arguments) if isinstance(each.data, Tensor)]
        if not all(isinstance(each.data, Tensor) for each in results):
            return list(results)

        def pullback(
            grads: Sequence[Tensor], outputs: Sequence[Tensor], inputs: Sequence[Tensor]
        ) -> list[Tensor | None]:
            saved = dict(zip(tensors, inputs, strict=True))
            values = {
                "input": [replace(x, data=saved.get(at, x.data)) for at, x in enumerate(arguments)],
                "output": list(map(Value, outputs)),
                "output_grad": list(map(Value, grads)),
            }
            found = zip(
                self.backward.gradients, evaluate(self._passed(values, absent)), strict=True
            )
            gradients = {each.input: torch.as_tensor(value.data) for each, value in found}
            return [
                torch.broadcast_tensors(gradients[at], x)[0].to(x.dtype)
                if at in gradients and x.requires_grad
                else None
                for at, x in saved.items()
            ]

        inputs = (arguments[at].data for at in tensors)
        apply: Callable[..., tuple[Tensor, ...]] = _Declared.apply
        outputs = apply(pullback, [each.data for each in results], *inputs)
        return [replace(each, data=x) for each, x in zip(results, outputs, strict=True)]


def declared_entry(op: Op, library: Mapping[str, Op]) -> Entry | None:
    """Return None unless `op` has a backward entry that is a formula, or that invokes one."""
    if not op.backward or op.backward.op.derived_from:
        return None
    call = op.backward.op.invoke
    formula = library.get(call.target.value) if call else op.backward.op
    return Entry(op, op.backward, formula) if formula and formula.formula else None
