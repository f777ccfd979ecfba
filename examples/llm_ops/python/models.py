"""Puts the library's ops into a model of Hugging Face's transformers."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .logits import Logits
from .losses import beside, divided

__all__ = ["patch"]

_Model = TypeVar("_Model", bound=nn.Module)

# The prefix of each family's classes, by its `model_type`.
_FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma": "Gemma",
    "gemma2": "Gemma2",
    "gemma3_text": "Gemma3",
}
_ACTIVATIONS = {"silu": ("SiLU", "SiLUActivation"), "gelu_tanh": ("GELUTanh", "PytorchGELUTanh")}
_HOOKS = "forward", "forward_pre", "backward", "backward_pre"
_ops: Any = sys.modules[__name__.partition(".")[0]]


def _for_kernel(x: Tensor, operand: Tensor) -> Tensor:
    """A weight or a table must have the dtype of `x`, or the one that its kernel computes in."""
    if operand.dtype == x.dtype:
        return operand
    return operand.to(torch.promote_types(x.dtype, torch.float32))


def _llama_norm(self: Any, hidden_states: Tensor) -> Any:
    x, weight = hidden_states, self.weight
    if weight.dtype == x.dtype or torch.promote_types(weight.dtype, x.dtype) == x.dtype:
        return _ops.rms_norm(x, _for_kernel(x, weight), self.variance_epsilon)
    # A wider weight widens the result, and the next layer may take only that dtype.
    return weight * _ops.rms_norm(x, None, self.variance_epsilon)


def _gemma_norm(self: Any, x: Tensor) -> Any:
    return _ops.rms_norm(x, _for_kernel(x, self.weight), self.eps, 1.0, False)


def _is_plain(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and "forward" not in vars(layer)


def _is_hooked(layer: nn.Module) -> bool:
    return any(getattr(layer, f"_{each}_hooks") for each in _HOOKS)


def _is_untouched(activation: nn.Module, kind: str) -> bool:
    """Whether an MLP still has the activation of its config, with nothing that watches it."""
    is_replaced = type(activation).__name__ not in _ACTIVATIONS[kind]
    return not (is_replaced or "forward" in vars(activation) or _is_hooked(activation))


def _may_fuse(layer: Any, x: Tensor) -> bool:
    """Whether a layer would save `x` for its weight's gradient, and nothing else would see `x`.

    Training mode has no say, since a checkpoint must take the same path again after `eval()`.
    """
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(x.device.type):
        return False
    return (
        _is_plain(layer)
        and not (_is_hooked(layer) or nn.modules.module._has_any_global_hook())
        and (type(x), type(layer.weight)) == (Tensor, nn.Parameter)
        and (layer.weight.requires_grad and torch.is_grad_enabled())
        and x.dtype == layer.weight.dtype
        # Some CPUs have instructions for half types, which our products do not use.
        and (x.is_cuda or x.dtype == torch.float32)
    )


def _gated(mlp: Any, x: Tensor, activation: str, gate_op: Callable[..., Any]) -> Any:
    gate, up, down = mlp.gate_proj(x), mlp.up_proj(x), mlp.down_proj
    if not _is_untouched(mlp.act_fn, activation):
        return down(mlp.act_fn(gate) * up)
    if _may_fuse(down, gate):
        return _ops.gated_linear(gate, up, down.weight, down.bias, activation)
    return down(gate_op(gate, up))


def _swiglu(self: Any, x: Tensor) -> Any:
    return _gated(self, x, "silu", _ops.swiglu)


def _geglu(self: Any, x: Tensor) -> Any:
    return _gated(self, x, "gelu_tanh", _ops.geglu)


def _packed_swiglu(self: Any, hidden_states: Tensor) -> Any:
    both = self.gate_up_proj(hidden_states)
    if _is_untouched(self.activation_fn, "silu"):
        return self.down_proj(_ops.packed_swiglu(both))
    gate, up = both.chunk(2, dim=-1)
    return self.down_proj(self.activation_fn(gate) * up)


_GATES = {"silu": _swiglu, "gelu_pytorch_tanh": _geglu}
_PACKED_GATES = {"silu": _packed_swiglu}


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """transformers has the heads before the tokens, and each table twice over."""
    half = cos.shape[-1] // 2
    cos, sin = _for_kernel(q, cos[..., :half]), _for_kernel(q, sin[..., :half])
    q, k = _ops.rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)


def _loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Any:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    label = shift_labels.flatten().to(logits.device)
    count = (label != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch

    def plain(values: Tensor) -> Tensor:
        rows = values.reshape(-1, values.shape[-1])
        each, _z_loss = _ops.cross_entropy(rows, beside(rows, label), None, ignore_index)
        return divided(each.sum(), count)

    if not (isinstance(logits, Logits) and (unread := logits.for_loss())):
        return plain(logits)
    (hidden, weight, *bias), softcap = unread
    total = _ops.linear_cross_entropy(
        hidden.flatten(0, -2), weight, label, *bias, ignore_index=ignore_index, softcap=softcap
    )
    logits.note_fused(loss := divided(total, count), plain)
    return loss


def _with_our_rope(forward: Any) -> Callable[..., Any]:
    """Return a copy of an attention's `forward`, and of its decorators, that calls `_rope`.

    transformers calls a global function for that, which other models must keep.
    """
    names, cells = forward.__globals__, forward.__closure__
    if inner := getattr(forward, "__wrapped__", None):
        patched = CellType(_with_our_rope(inner))
        cells = tuple(patched if each.cell_contents is inner else each for each in cells)
    else:
        names = {**names, "apply_rotary_pos_emb": _rope}
    copy = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def _with_waiting_logits(forward: Any) -> Callable[..., Any]:
    """Return a model's `forward` whose plain head computes no logits that only a loss needs."""
    place = list(inspect.signature(forward).parameters).index("labels") - 1

    @wraps(forward)
    def patched(self: Any, *args: Any, **kwargs: Any) -> Any:
        head, labels = self.lm_head, args[place] if args[place:] else kwargs.get("labels")
        may_wait = self.training and _is_plain(head) and not torch.compiler.is_compiling()
        # A hook of `register_backward_hook` watches the node of the product itself.
        if labels is None or not may_wait or head._get_backward_hooks()[1]:
            return forward(self, *args, **kwargs)
        head.forward = partial(Logits.of, head)  # its hooks still run
        try:
            return forward(self, *args, **kwargs)
        finally:
            del head.forward

    return patched


_Forward = Callable[..., Any]
#: These make a class's new `forward` from its own.
_REWRITES = _with_our_rope, _with_waiting_logits


def _blank(base: type, forward: _Forward | None) -> nn.Module:
    """A model that 0.1.0 has pickled gives no `forward` for its attention."""
    return object.__new__(_subclass(base, forward or _with_our_rope))


@cache
def _subclass(base: type[nn.Module], forward: _Forward) -> type[nn.Module]:
    members = {
        "__module__": base.__module__,  # where transformers looks up what a model supports
        "forward": forward(base.forward) if forward in _REWRITES else forward,
        # pickle cannot find this class by its name.
        "__reduce__": lambda self: (_blank, (base, forward), self.__getstate__()),
    }
    return type(base.__name__, (base,), members)


def patch(model: _Model) -> _Model:
    """Replace the model's norms, gates, rotary embedding and loss, and return the model.

    Its parameters stay as they are. A model that is not known is refused before anything changes.
    """
    inner: Any = getattr(model, "get_base_model", lambda: model)()  # that of a PEFT model
    config: Any = getattr(inner, "config", None)
    family, source = _FAMILIES.get(getattr(config, "model_type", "")), type(inner).__module__
    if not (family and source.startswith("transformers.models.")):
        known = ", ".join(_FAMILIES)
        raise ValueError(f"cannot patch a {type(inner).__name__}: only transformers' own {known}")
    gates = _PACKED_GATES if family == "Phi3" else _GATES
    activation = getattr(config, "hidden_activation", None) if family[-1] in "23" else None
    if (activation := activation or config.hidden_act) not in gates:
        raise ValueError(f"cannot patch a model whose activation is {activation!r}")
    forwards: dict[str, _Forward] = {
        "RMSNorm": _gemma_norm if family.startswith("Gemma") else _llama_norm,
        "MLP": gates[activation],
        "Attention": _with_our_rope,
        "ForCausalLM": _with_waiting_logits,
    }
    by_class = {getattr(sys.modules[source], family + part): f for part, f in forwards.items()}
    modules = [each for each in inner.modules() if type(each) in by_class]
    if any("forward" in vars(each) for each in modules if each is not inner):
        raise ValueError("cannot patch a model whose `forward`s are replaced, as by `device_map`")
    for module in modules:
        base: type = type(module)
        module.__class__ = _subclass(base, by_class[base])
    usual = sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss
    if type(inner).__name__.endswith("ForCausalLM") and inner.loss_function is usual:
        inner.loss_function = _loss
    return model
