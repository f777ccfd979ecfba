"""Derives the rule of a backward op from its forward's, and has those that Paddle names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opwright.spmd import elementwise, products, rows, views
from opwright.spmd.rule import Dims, Layout, Rule, dims_in, numbered
from opwright.spmd.specs import Specs, TensorSpec, specs_in

#: For each tensor of a backward op: "input", "output" or "output_grad", and a position among those.
Takes = tuple[tuple[str, int], ...]


def _takes(of: str, *positions: int) -> Takes:
    return tuple((of, position) for position in positions)


_inputs, _outputs, _grads = (partial(_takes, of) for of in ("input", "output", "output_grad"))


def gradient_rule(
    forward: Rule, inputs: Sequence[Specs], takes: Takes, gives: Sequence[int]
) -> Rule:
    """`inputs` are the forward's, and `gives` lists those whose gradients are the outputs."""
    outputs = forward.varying
    sizes: dict[str, int] = {}

    def named(position: int) -> Layout:
        """A gradient needs the size of each dim, and so a name for it."""
        found: list[Dims] = []
        for spec, dims in zip(
            specs_in(inputs[position]), dims_in(forward.inputs[position]), strict=False
        ):
            own = numbered(len(dims), f"own{len(sizes)}_")
            axes = tuple(axis or name for axis, name in zip(dims, own, strict=True))
            found.append(axes)
            sizes.update(zip(axes, spec.shape, strict=True))
        return found if isinstance(forward.inputs[position], list) else next(iter(found), None)

    axes = {
        axis
        for layout in (*forward.inputs, *outputs)
        for dims in dims_in(layout)
        for axis in dims
        if axis
    }
    # What the forward could shard. A gradient that lacks such an axis is a sum over it.
    shared = {
        axis for layout in forward.inputs for dims in dims_in(layout) for axis in dims if axis
    }
    free = {
        axis
        for axis in shared - set(forward.replicated)
        if forward.reduced.get(axis) == "sum" or all(axis in dims for dims in outputs)
    }
    if forward.addends or forward.local_attrs:  # these would count on every rank, or need its place
        free = {axis for axis in free if axis not in forward.reduced}
    return Rule(
        [(forward.inputs if of == "input" else forward.outputs)[index] for of, index in takes],
        list(map(named, gives)),
        dict.fromkeys(free, "sum"),
        replicated=axes - free,
        linear=[[position for position, (of, _) in enumerate(takes) if of == "output_grad"]],
        sizes=sizes,
        shapes={
            index: spec.shape for index, at in enumerate(gives) for spec in specs_in(inputs[at])
        },
        divides={**dict.fromkeys(forward.sizes, 0), **forward.divides},
        filled=forward.filled,
    )


def unary(x: TensorSpec, *others: TensorSpec, **_: Any) -> Rule:
    """The last tensor is the gradient."""
    return elementwise.pointwise([x, *others], linear=[[len(others)]])


def binary(x: TensorSpec, y: TensorSpec, *outputs: TensorSpec, **_: Any) -> Rule:
    """The result may stand before its gradient."""
    takes = _inputs(0, 1) + _outputs(0) * (len(outputs) - 1) + _grads(0)
    return gradient_rule(elementwise.binary(x, y), [x, y], takes, [0, 1])


def linear(out_grad: TensorSpec, **_: Any) -> Rule:
    return elementwise.pointwise([out_grad], linear=[[0]])


def cast(x: TensorSpec, out_grad: TensorSpec) -> Rule:
    return elementwise.pointwise([x, out_grad], linear=[[1]], unread=[0])


def where(condition: TensorSpec, x: TensorSpec, y: TensorSpec, out_grad: TensorSpec) -> Rule:
    forward = elementwise.where(condition, x, y)
    return gradient_rule(forward, [condition, x, y], _inputs(0, 1, 2) + _grads(0), [1, 2])


def matmul(
    x: TensorSpec,
    y: TensorSpec,
    out_grad: TensorSpec,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> Rule:
    forward = products.matmul(x, y, transpose_x, transpose_y)
    return gradient_rule(forward, [x, y], _inputs(0, 1) + _grads(0), [0, 1])


def gemm_epilogue(
    x: TensorSpec,
    y: TensorSpec,
    reserve_space: TensorSpec | None,
    out_grad: TensorSpec,
    trans_x: bool = False,
    trans_y: bool = False,
    activation: str = "none",
) -> Rule:
    bias = TensorSpec(out_grad.shape[-1:] if len(y.shape) > 1 else (1,), (-1,))
    forward = products.gemm_epilogue(x, y, bias, trans_x, trans_y, activation)
    return gradient_rule(forward, [x, y, bias], _inputs(0, 1) + _outputs(0) + _grads(0), [0, 1, 2])


def embedding(x: TensorSpec, weight: TensorSpec, out_grad: TensorSpec, **_: Any) -> Rule:
    return gradient_rule(products.embedding(x, weight), [x, weight], _inputs(0, 1) + _grads(0), [1])


def c_embedding(weight: TensorSpec, x: TensorSpec, out_grad: TensorSpec, **_: Any) -> Rule:
    forward = products.c_embedding(weight, x)
    return gradient_rule(forward, [weight, x], _inputs(0, 1) + _grads(0), [0])


def attention(
    q: TensorSpec,
    k: TensorSpec,
    v: TensorSpec,
    out: TensorSpec,
    softmax_lse: TensorSpec,
    seed_offset: TensorSpec,
    attn_mask: TensorSpec | None,
    out_grad: TensorSpec,
    **_: Any,
) -> Rule:
    forward = products.attention(q, k, v, None, attn_mask)
    takes = _inputs(0, 1, 2) + _outputs(0, 2, 3) + _inputs(4) + _grads(0)
    return gradient_rule(forward, [q, k, v], takes, [0, 1, 2])


def reduction(
    x: TensorSpec,
    *outputs: TensorSpec,
    axis: Sequence[int] = (),
    keepdim: bool = False,
    reduce_all: bool = False,
) -> Rule:
    """It serves sums, means and maxima, so the reduced dims stay whole."""
    forward = rows.max_(x, () if reduce_all else axis, keepdim)
    takes = _inputs(0) + _outputs(0) * (len(outputs) - 1) + _grads(0)
    return gradient_rule(forward, [x], takes, [0])


def softmax(out: TensorSpec, out_grad: TensorSpec, axis: int = -1) -> Rule:
    return gradient_rule(rows.softmax(out, axis), [out], _outputs(0) + _grads(0), [0])


def layer_norm(
    x: TensorSpec,
    scale: TensorSpec | None,
    bias: TensorSpec | None,
    mean: TensorSpec,
    variance: TensorSpec,
    out_grad: TensorSpec,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Rule:
    forward = rows.layer_norm(x, scale, bias, epsilon, begin_norm_axis)
    takes = _inputs(0, 1, 2) + _outputs(1, 2) + _grads(0)
    return gradient_rule(forward, [x, scale, bias], takes, [0, 1, 2])


def rms_norm(
    x: TensorSpec, scale: TensorSpec, inv_var: TensorSpec, out_grad: TensorSpec, **_: Any
) -> Rule:
    forward = rows.rms_norm(x, scale)
    return gradient_rule(forward, [x, scale], _inputs(0, 1) + _outputs(1) + _grads(0), [0, 1])


def swiglu(x: TensorSpec, y: TensorSpec | None, out_grad: TensorSpec) -> Rule:
    return gradient_rule(rows.swiglu(x, y), [x, y], _inputs(0, 1) + _grads(0), [0, 1])


def cross_entropy(
    label: TensorSpec,
    softmax: TensorSpec,
    loss_grad: TensorSpec,
    soft_label: bool = False,
    use_softmax: bool = True,
    numeric_stable_mode: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> Rule:
    forward = rows.cross_entropy(softmax, label, axis=axis)
    return gradient_rule(forward, [softmax, label], _inputs(1) + _outputs(0) + _grads(1), [0])


def rotary(
    sin: TensorSpec | None,
    cos: TensorSpec | None,
    position_ids: TensorSpec | None,
    out_q_grad: TensorSpec,
    out_k_grad: TensorSpec | None = None,
    out_v_grad: TensorSpec | None = None,
    use_neox_rotary_style: bool = True,
    time_major: bool = False,
    rotary_emb_base: float = 10000.0,
) -> Rule:
    grads = [out_q_grad, out_k_grad, out_v_grad]
    forward = rows.rotary(
        out_q_grad, out_k_grad, out_v_grad, sin, cos, position_ids, time_major=time_major
    )
    return gradient_rule(forward, grads, _inputs(3, 4, 5) + _grads(0, 1, 2), [0, 1, 2])


def transpose(out_grad: TensorSpec, perm: Sequence[int]) -> Rule:
    return views.transpose(
        out_grad, sorted(range(len(perm)), key=lambda dim: perm[dim] % len(perm))
    )


def reshape(x: TensorSpec, out_grad: TensorSpec) -> Rule:
    return gradient_rule(views.reshape(x, out_grad.shape), [x], _inputs(0) + _grads(0), [0])


def concat(x: Sequence[TensorSpec], out_grad: TensorSpec, axis: int = 0) -> Rule:
    return gradient_rule(views.concat(x, axis), [x], _inputs(0) + _grads(0), [0])


def slice_(
    input: TensorSpec,
    out_grad: TensorSpec,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    infer_flags: Sequence[int] = (),
    decrease_axis: Sequence[int] = (),
) -> Rule:
    forward = views.slice_(input, axes, starts, ends, (), decrease_axis)
    return gradient_rule(forward, [input], _inputs(0) + _grads(0), [0])
