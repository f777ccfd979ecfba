"""Derives the rule of a backward op from its forward's, and has those that Paddle names."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter, Signature, signature
from typing import Any

from opwright.spmd import elementwise, products, rows, views
from opwright.spmd.rule import Dims, Layout, Rule, dims_in, numbered
from opwright.spmd.specs import Specs, TensorSpec, is_tensor, specs_in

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
        layout = forward.inputs[position]
        for spec, dims in zip(specs_in(inputs[position]), dims_in(layout), strict=False):
            own = numbered(len(dims), f"own{len(sizes)}_")
            axes = tuple(axis or name for axis, name in zip(dims, own, strict=True))
            found.append(axes)
            sizes.update(zip(axes, spec.shape, strict=True))
        return found if isinstance(layout, list) else next(iter(found), None)

    shared = {axis for each in forward.inputs for dims in dims_in(each) for axis in dims if axis}
    axes = shared | {axis for dims in outputs for axis in dims if axis}
    # What the forward could shard. A gradient that lacks such an axis is a sum over it.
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


def rms_norm(
    x: TensorSpec, scale: TensorSpec, inv_var: TensorSpec, out_grad: TensorSpec, **_: Any
) -> Rule:
    forward = rows.rms_norm(x, scale)
    return gradient_rule(forward, [x, scale], _inputs(0, 1) + _outputs(1) + _grads(0), [0, 1])


def transpose(out_grad: TensorSpec, perm: Sequence[int]) -> Rule:
    inverse = sorted(range(len(perm)), key=lambda dim: perm[dim] % len(perm))
    return views.transpose(out_grad, inverse)


def reshape(x: TensorSpec, out_grad: TensorSpec) -> Rule:
    return gradient_rule(views.reshape(x, out_grad.shape), [x], _inputs(0) + _grads(0), [0])


def _derived(forward: Callable[..., Rule], outputs: str, line: str) -> Callable[..., Rule]:
    """Return the rule of a backward op that takes the attributes of its forward.

    `line` names its tensors, and then the inputs whose gradients it gives. A tensor is an input of
    `forward`, one of its `outputs`, or the gradient of one. With a `?`, it may be left out.
    """
    declared = signature(forward).parameters
    inputs = {name: each for name, each in declared.items() if is_tensor(each)}
    origins = {name: ("input", at) for at, name in enumerate(inputs)}
    for at, name in enumerate(outputs.split()):
        origins |= {name: ("output", at), f"{name}_grad": ("output_grad", at)}
    words, given = map(str.split, line.split("->"))
    takes = tuple(origins[word.rstrip("?")] for word in words)
    gives = [origins[name][1] for name in given]

    def rule(*tensors: Specs, **attributes: Any) -> Rule:
        found = dict(zip(takes, own.bind(*tensors).args, strict=False))
        # An input that the backward lacks is laid out like the output in the same place.
        alike = {at: found.get(("output", at), found.get(("output_grad", at))) for at in gives}
        specs = [found.get(("input", at), alike.get(at)) for at in range(len(inputs))]
        return gradient_rule(forward(*specs, **attributes), specs, takes, gives)

    def parameter(word: str) -> Parameter:
        annotation = inputs[word].annotation if word in inputs else TensorSpec
        default = None if word.endswith("?") else Parameter.empty
        kind = Parameter.POSITIONAL_ONLY
        return Parameter(word.rstrip("?"), kind, default=default, annotation=annotation)

    own = Signature(list(map(parameter, words)))
    others = (each for name, each in declared.items() if name not in inputs)
    vars(rule)["__signature__"] = Signature([*own.parameters.values(), *others])
    return rule


where = _derived(elementwise.where, "out", "condition x y out_grad -> x y")
matmul = _derived(products.matmul, "out", "x y out_grad -> x y")
attention = _derived(
    products.attention,
    "out softmax softmax_lse seed_offset",
    "q k v out softmax_lse seed_offset attn_mask out_grad -> q k v",
)
softmax = _derived(rows.softmax, "out", "out out_grad -> x")
layer_norm = _derived(
    rows.layer_norm, "out mean variance", "x scale bias mean variance out_grad -> x scale bias"
)
swiglu = _derived(rows.swiglu, "out", "x y out_grad -> x y")
cross_entropy = _derived(rows.cross_entropy, "softmax loss", "label softmax loss_grad -> input")
rotary = _derived(
    rows.rotary,
    "out_q out_k out_v",
    "sin cos position_ids out_q_grad out_k_grad? out_v_grad? -> q k v",
)
concat = _derived(views.concat, "out", "x out_grad -> x")
slice_ = _derived(views.slice_, "out", "input out_grad -> input")
