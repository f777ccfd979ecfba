"""The logits of a model's head, which are computed only if something reads them.

They are a tensor, since libraries such as accelerate and FSDP look at each tensor of an output.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

#: A function of a tensor, and its other arguments.
_Step = tuple[Callable[..., Tensor], tuple[float, ...]]

_FIELDS = "shape dtype device layout ndim requires_grad grad_fn is_leaf is_cpu is_cuda is_meta"
_METHODS = "dim size numel element_size is_floating_point is_complex __len__"
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _FIELDS.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}
# These wait too: the soft cap of Gemma, and accelerate's conversion of each output.
_WAITING = {Tensor.div, torch.tanh, Tensor.mul, Tensor.float}
_TOO_LATE = (
    "the loss of a patched model is fused with its head, so the logits get no gradient from it. "
    "Call `retain_grad` on `output.logits` before you use the loss or the logits."
)


def _is_from_fsdp(hook: Any) -> bool:
    """FSDP hooks each output, but only to learn that the backward pass has begun."""
    module = getattr(getattr(hook, "func", hook), "__module__", None)
    return str(module).startswith("torch.distributed.")


def _refuse_any(grad: Tensor | None) -> None:
    if grad is not None and grad.any():
        raise RuntimeError(_TOO_LATE)


def _first_column(parameter: Tensor) -> Tensor:
    """Shows the step of an optimizer that leaves the version as it is, as the fused ones do."""
    return parameter.detach().reshape(len(parameter), -1)[:, 0]


def _is_same(now: Tensor, before: Tensor) -> bool:
    if (now.shape, now.dtype, now.device) != (before.shape, before.dtype, before.device):
        return False
    return now.is_meta or now.allclose(before, rtol=0, atol=0, equal_nan=True)


class _Product:
    """The operands of one call of a head. The logits must not follow a later change of those."""

    def __init__(self, hidden: Tensor, head: nn.Linear) -> None:
        self.operands = [hidden, head.weight, *([] if head.bias is None else [head.bias])]
        self._versions = [each._version for each in self.operands]
        self._columns = [_first_column(each).clone() for each in self.operands[1:]]
        kind = hidden.device.type
        casts = torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64
        self.dtype = torch.get_autocast_dtype(kind) if casts else hidden.dtype
        self.is_read = self.is_watched = False
        #: The tensors that reads have given.
        self.results: list[Tensor] = []
        self.records = torch.is_grad_enabled()
        for at, each in enumerate(self.operands):
            if at and each.requires_grad:
                hook = each.register_hook(self._keeping(weakref.ref(self), at))
                weakref.finalize(self, hook.remove)

    @staticmethod
    def _keeping(alive: "weakref.ref[_Product]", at: int) -> Callable[[Tensor], None]:
        """Once a parameter has its gradient, an optimizer may change it. So it is copied then."""

        def keep(_: Tensor) -> None:
            if (own := alive()) and isinstance(own.operands[at], nn.Parameter):
                is_current = own.operands[at]._version == own._versions[at]
                with torch.set_grad_enabled(own.records):
                    own.operands[at] = own.operands[at].clone()
                own._versions[at] = own.operands[at]._version if is_current else -1

        return keep

    def _has_changed(self) -> bool:
        for each, version in zip(self.operands, self._versions, strict=True):
            if each._version != version or (each.numel() and not each.untyped_storage().size()):
                return True
        return not all(map(_is_same, map(_first_column, self.operands[1:]), self._columns))

    def check(self) -> None:
        if self._has_changed():
            raise RuntimeError(
                "the logits of a patched model are computed when they are first read, but the "
                "head's weight or its input has changed since the call. Read them earlier."
            )

    def of(self, operands: Sequence[Tensor], steps: Sequence[_Step]) -> Tensor:
        plain = torch.autocast(operands[0].device.type, enabled=False)
        with torch.inference_mode(False), torch.set_grad_enabled(self.records), plain:
            logits = nn.functional.linear(*(each.to(self.dtype) for each in operands))
            for function, numbers in steps:
                logits = function(logits, *numbers)
        return logits


class _Waiting(torch.autograd.Function):
    """Gives the gradient to code that takes the logits past `__torch_function__`."""

    @staticmethod
    def forward(ctx: Any, product: _Product, steps: tuple[_Step, ...], *operands: Tensor) -> Tensor:
        ctx.product, ctx.steps = product, steps
        ctx.set_materialize_grads(False)
        return Logits(product, steps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        ctx.product.check()
        changes = (each._version or not each.requires_grad for each in ctx.product.results)
        if ctx.product.is_watched or any(changes):
            raise RuntimeError(
                "the logits of a patched model were changed in place or given a hook, which the "
                "gradient of an `autograd.Function` would miss. Give it `logits.contiguous()`."
            )
        pairs = zip(ctx.product.operands, wanted, strict=True)
        leaves = [each.detach().requires_grad_(is_wanted) for each, is_wanted in pairs]
        trained = [each for each in leaves if each.requires_grad]
        found = iter(torch.autograd.grad(ctx.product.of(leaves, ctx.steps), trained, grad))
        return None, None, *(next(found) if each else None for each in wanted)


class _Adopted(torch.autograd.Function):
    """Reads logits that another function has returned as its own, as a checkpoint does."""

    @staticmethod
    def forward(ctx: Any, logits: "Logits") -> Tensor:
        return logits._unrecorded()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _node_of(logits: "Logits") -> object:
    with torch._C.DisableTorchFunctionSubclass():
        return logits.grad_fn


def _waiting(product: _Product, steps: tuple[_Step, ...]) -> Any:
    logits = _Waiting.apply(product, steps, *product.operands)  # type: ignore[no-untyped-call]
    logits._node = _node_of(logits)
    return logits


class Logits(Tensor):
    @staticmethod
    def __new__(cls, product: _Product, steps: tuple[_Step, ...]) -> "Logits":
        hidden, weight, *_ = product.operands
        dtype = torch.float32 if (Tensor.float, ()) in steps else product.dtype
        shape = *hidden.shape[:-1], len(weight)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)

    def __init__(self, product: _Product, steps: tuple[_Step, ...]) -> None:
        self._product, self._steps = product, steps
        self._computed: Tensor | None = None
        #: The `grad_fn` that the values follow.
        self._node: object = None
        self._hooks: list[Callable[..., Any]] = []
        #: A loss that has bypassed these logits, its version, and the way to compute it from them.
        self._fused: tuple[Tensor, int, Callable[[Tensor], Tensor]] | None = None
        self._has_later_step = False

    @staticmethod
    def of(head: nn.Linear, hidden: Tensor) -> Any:
        """Stands in for `nn.Linear.forward`."""
        is_plain = type(hidden) is Tensor and type(head.weight) is nn.Parameter
        casts = torch.is_autocast_enabled(hidden.device.type)
        if (
            not is_plain
            or not (casts or hidden.dtype == head.weight.dtype)
            or hidden.is_inference()
        ):
            return nn.Linear.forward(head, hidden)
        return _waiting(_Product(hidden, head), ())

    def for_loss(self) -> tuple[list[Tensor], float | None] | None:
        """Return the operands and the soft cap, unless the loss must read the values."""
        functions, numbers = [each[0] for each in self._steps], [each[1] for each in self._steps]
        is_capped = functions == [Tensor.div, torch.tanh, Tensor.mul] and numbers[0] == numbers[2]
        if self._product.is_read or (functions and not (is_capped and numbers[0][0])):
            return None
        return self._product.operands, numbers[0][0] if is_capped else None

    def note_fused(self, loss: Tensor, plain: Callable[[Tensor], Tensor]) -> None:
        if loss.requires_grad:
            self._fused = loss, loss._version, plain

    def _expose_gradient(self) -> None:
        """Lead the gradient of a fused loss through the logits after all, for code that watches."""
        if self._has_later_step or (self._fused and self._fused[0]._version != self._fused[1]):
            raise RuntimeError(_TOO_LATE)
        self._product.is_watched = True
        if self._fused:
            (loss, _, plain), self._fused = self._fused, None
            # This stays with the fused loss, which only an earlier use of `loss` still reaches.
            loss.register_hook(_refuse_any)
            with torch.enable_grad():
                loss.copy_(plain(self._read()))

    def _is_adopted(self) -> bool:
        return _node_of(self) is not self._node

    def _read(self) -> Tensor:
        if self._is_adopted():
            with torch.inference_mode(False), torch.enable_grad():
                self._computed = _Adopted.apply(self)  # type: ignore[no-untyped-call]
            self._node = _node_of(self)
        if self._computed is None:
            self._product.check()
            self._computed = self._product.of(self._product.operands, self._steps)
            self._product.is_read = True
            self._product.results.append(self._computed)
            for hook in self._hooks:
                self._computed.register_hook(hook)
        return self._computed

    def _unrecorded(self) -> Tensor:
        """Below autograd, values would get no graph, so they are not kept for later reads."""
        if self._computed is not None:
            return self._computed.detach()
        self._product.check()
        self._product.is_read = True
        return self._product.of([each.detach() for each in self._product.operands], self._steps)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, *others = args or [None]
        is_unread = isinstance(own, Logits) and own._computed is None and not kwargs
        is_fsdp = func is Tensor.register_hook and _is_from_fsdp(others[0])
        if is_fsdp and is_unread:
            own._hooks += others
        if (is_fsdp and is_unread) or (func in _METADATA and own._computed is None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        if func is Tensor.float and is_unread and own.dtype == torch.float32:
            return own
        if func in (Tensor.register_hook, Tensor.retain_grad) and not is_fsdp:
            own._expose_gradient()
        if func in (torch.autograd.grad, torch.autograd.backward):
            inputs = others[0] if func is torch.autograd.grad else kwargs["inputs"]
            for each in (each for each in tree_leaves(inputs) if isinstance(each, Logits)):
                # An earlier use of the loss would go unnoticed, as this runs no hook on its way.
                if each._fused and any(result is not each._fused[0] for result in own):
                    raise RuntimeError(_TOO_LATE)
                each._expose_gradient()
        may_wait = (
            is_unread and func in _WAITING and torch.is_grad_enabled() == own._product.records
        )
        if may_wait and not own._is_adopted() and all(type(x) in (int, float) for x in others):
            own._has_later_step = True
            return _waiting(own._product, (*own._steps, (func, (*others,))))
        args, kwargs = tree_map_only(Logits, Logits._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Logits, Logits._unrecorded, (args, kwargs or {}))
        return func(*args, **kwargs)
