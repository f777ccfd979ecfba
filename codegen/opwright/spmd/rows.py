"""Rules for ops that reduce, or that work along rows."""

from collections.abc import Sequence
from dataclasses import replace

from opwright.spmd.products import shared_heads
from opwright.spmd.rule import Dims, Rule, broadcast, first_claims, numbered, replaced, wrapped
from opwright.spmd.specs import TensorSpec, dtype_name

_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def _reduction(x: TensorSpec, axis: Sequence[int] | int, keepdim: bool, kind: str) -> Rule:
    dims, listed = numbered(len(x.shape)), [axis] if isinstance(axis, int) else axis
    gone = {f"d{wrapped(each, x)}" for each in listed} or set(dims)
    out = tuple(None if each in gone else each for each in dims if keepdim or each not in gone)
    return Rule([dims], [out], dict.fromkeys(gone, kind), linear=[] if kind == "max" else [[0]])


def sum_(
    x: TensorSpec, axis: Sequence[int] = (), dtype: object = None, keepdim: bool = False
) -> Rule:
    rule = _reduction(x, axis, keepdim, "sum")
    if (name := dtype_name(dtype)) != "bool" and name not in _INTEGERS:
        return rule
    # Each element is rounded first, and bools do not add up.
    return replace(rule, linear=[], reduced={} if name == "bool" else rule.reduced)


def mean(x: TensorSpec, axis: Sequence[int] = (), keepdim: bool = False) -> Rule:
    return _reduction(x, axis, keepdim, "avg")


def max_(x: TensorSpec, axis: Sequence[int] = (), keepdim: bool = False) -> Rule:
    return _reduction(x, axis, keepdim, "max")


def softmax(x: TensorSpec, axis: int = -1) -> Rule:
    dims = numbered(len(x.shape))
    return Rule([dims], [dims], replicated=[f"d{wrapped(axis, x)}"])


def _whole(tensor: TensorSpec | None) -> Dims | None:
    return (None,) * len(tensor.shape) if tensor else None


def layer_norm(
    x: TensorSpec,
    scale: TensorSpec | None = None,
    bias: TensorSpec | None = None,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Rule:
    dims = numbered(len(x.shape))
    outer = dims[: wrapped(begin_norm_axis, x)]
    return Rule([dims, _whole(scale), _whole(bias)], [dims, outer, outer])


def rms_norm(x: TensorSpec, scale: TensorSpec, epsilon: float = 1e-6) -> Rule:
    dims = numbered(len(x.shape))
    return Rule([dims, _whole(scale)], [dims, dims[:-1]])


def swiglu(x: TensorSpec, y: TensorSpec | None = None) -> Rule:
    if y is not None:
        inputs, axes = broadcast(x.shape, y.shape)
        return Rule(inputs, [axes], linear=[[1]])
    outer = numbered(len(x.shape) - 1)
    return Rule([(*outer, None), None], [(*outer, "half")], sizes={"half": x.shape[-1] // 2})


def cross_entropy(
    input: TensorSpec,
    label: TensorSpec,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> Rule:
    dims, dim = numbered(len(input.shape)), wrapped(axis, input)
    loss = replaced(dims, {dim: None})
    labels = loss if len(label.shape) == len(dims) else dims[:dim] + dims[dim + 1 :]
    return Rule([dims, labels], [dims, loss], offers=first_claims((input, dims), (label, labels)))


def rotary(
    q: TensorSpec,
    k: TensorSpec | None = None,
    v: TensorSpec | None = None,
    sin: TensorSpec | None = None,
    cos: TensorSpec | None = None,
    position_ids: TensorSpec | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> Rule:
    token = ("seq", "batch") if time_major else ("batch", "seq")
    dims = (*numbered(len(q.shape) - 4), *token, "heads", "width")
    # A rank knows the positions of its part of the sequence only from its part of the table.
    follows_table = sin is not None and position_ids is None
    table, ids = _whole(sin), None
    if sin and follows_table:
        table = ("seq", None) if len(sin.shape) == 2 else (None, "seq", None, None)
    if position_ids:
        ids = (None if position_ids.shape[0] == 1 else "batch", None)
    rotated = [dims if each else None for each in (q, k, v)]
    return Rule(
        [*rotated, table, table, ids],
        rotated,
        replicated=["width"] if follows_table else ["width", "seq"],
        linear=[[0, 1, 2]],
        shapes={index: each.shape for index, each in enumerate((q, k, v)) if each},
        divides=shared_heads(q, k, v),
        offers=first_claims((q, dims), (k, dims), (v, dims)),
    )
