"""Every key of every spec file. The checker and the JSON Schemas both take them from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from opwright.compiler.ir.expr import Kind

#: A "name" is an identifier. "texts" is one text or a list of them. So are "names" and "words", in
#: which commas also separate items. "any" is left to its reader.
Scalar = Literal["text", "name", "texts", "names", "words", "bool", "any"]


@dataclass(frozen=True, slots=True)
class Choice:
    options: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Section:
    keys: Mapping[str, "Key"]
    required: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Pairs:
    """A mapping whose keys are the spec's own names."""

    value: "Shape"


@dataclass(frozen=True, slots=True)
class Items:
    item: "Shape"


#: A tuple is any one of its shapes.
Shape = Scalar | Choice | Section | Pairs | Items | tuple["Shape", ...]


@dataclass(frozen=True, slots=True)
class Key:
    shape: Shape
    doc: str


def _alike(names: tuple[str, ...], shape: Shape, doc: str) -> dict[str, Key]:
    return dict.fromkeys(names, Key(shape, doc))


_NO_EFFECT = "For Paddle's own framework. It has no effect here."

AUTOCAST = ("off", "lower", "float32", "widest")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "local")
CHECKS = (
    "shapes",
    "values",
    "inputs",
    "strided",
    "empty",
    "inplace",
    "writes",
    "gradients",
    "edges",
    "opcheck",
    "sharding",
)
PYTHON_DEVICES = ("cpu", "cuda", "xpu", "mps", "privateuse1", "hpu", "ipu", "maia", "mtia", "xla")
ROLES = ("inputs", "outputs", "attrs")
ACTIONS = (
    *("add_attr", "modify_attr", "delete_attr", "add_input", "delete_input", "add_output"),
    *("delete_output", "fix_bug"),
)

EXPR_CASES = _alike(
    (*(kind.label for kind in Kind), "default"), "texts", "The formula for this class of dtypes."
)
DEVICE_DTYPES = _alike(PYTHON_DEVICES, "texts", "The dtypes on this device.")
KERNEL = {
    "expr": Key(
        ("texts", Section(EXPR_CASES)),
        "A formula in Python's syntax. Without `axes`, it is elementwise.",
    ),
    "dtypes": Key(
        ("texts", Section(DEVICE_DTYPES)),
        "The dtypes after promotion: a list, or a list for each device.",
    ),
    "func": Key("texts", "A C++ or CUDA function template under `kernels/`."),
    "launcher": Key("text", "An existing C++ function, such as `team::rms_norm`, as it is."),
    "python": Key(
        ("text", Section(_alike(PYTHON_DEVICES, "text", "The function on this device."))),
        "`module:function`, under `python/` or installed.",
    ),
    "python_in_place": Key("text", "`module:function` that overwrites the targets of `inplace`."),
    "replay": Key("bool", "`true` repeats the torch calls of a Python kernel without Python."),
    "uses": Key("names", "The ops of this library that the Python code calls."),
    "param": Key("any", "What the kernel gets, in place of all arguments."),
    "data_type": Key("texts", "The arguments whose dtype selects the kernel."),
    "strided": Key("names", "Arguments and outputs that the kernel takes with any strides."),
    **_alike(("backend", "layout", "force_backend"), "texts", _NO_EFFECT),
}
INFER_META = {
    "axes": Key("text", "Named axes, such as `... m k, k n -> ... m n`."),
    "sizes": Key(Pairs("text"), "An axis's size: a number, or arithmetic such as `t // stride`."),
    "func": Key("text", "A built-in shape rule, or `module:function`."),
    "param": Key("any", "What `func` gets, in place of all arguments."),
    "dtypes": Key(Pairs("names"), "The dtypes that an input may have, or that an output gets."),
    "dynamic": Key("words", "Axes of the outputs whose sizes depend on values."),
    "spmd_rule": Key("text", "A built-in sharding rule, or `module:function`."),
    "sum_over": Key("words", "Dropped axes along which the op is a sum."),
    "split": Key("words", "Kept axes whose parts the kernel can take one by one."),
    "replicate": Key("words", "Kept axes of which the kernel needs all."),
    "addends": Key("words", "Tensors that are added to the sum, and count on one rank only."),
    "multipliers": Key("words", "Tensors that lack a summed axis, and scale the sum."),
    **_alike(("local_shape", "global_shape"), "texts", _NO_EFFECT),
}
TEST = {
    "domain": Key(Pairs("texts"), "`[low, high]` for a tensor, or the values of an attribute."),
    "samples": Key("text", "`module:function` that yields the arguments of calls to test."),
    "skip": Key("names", "Checks that do not apply. They are listed as not tested."),
    "tolerance": Key("text", "A factor on the tolerances of `opwright test`."),
}
DATA_TRANSFORM = _alike(("skip_transform", "support_trans_dtype"), "texts", _NO_EFFECT)
ENTRY = {
    "args": Key("texts", "The arguments, such as `(Tensor x, float alpha = 1.0)`."),
    "output": Key(
        "texts", "The outputs, such as `Tensor(out)`. With none, the op returns nothing."
    ),
    "choices": Key(Pairs("words"), "The texts that each `str` attribute may take."),
    "kernel": Key(Section(KERNEL), "How the op is computed."),
    "backward": Key("name", "The name of a backward entry, or `auto` for a formula."),
    "doc": Key("text", "The docstring, and the text of the reference page."),
    "inplace": Key("texts", "`(x -> out)` adds a form that overwrites `x`."),
    "mutates": Key("names", "Tensor arguments that the op writes."),
    "state": Key("names", "Written arguments that need no gradient, such as a running mean."),
    "optional": Key("names", "Arguments and outputs that may be None."),
    "no_need_buffer": Key("names", "Tensors of which only the shape and dtype are saved."),
    "infer_meta": Key(Section(INFER_META), "The shapes of the outputs, and the sharding rule."),
    "intermediate": Key("names", "Outputs that the wrapper hides, and the backward may use."),
    "invoke": Key(
        "text", "A call in place of a kernel: of an op, `namespace::op` or `module:function`."
    ),
    "reference": Key("text", "`module:function` in plain torch, for `opwright test` and ONNX."),
    "flops": Key("text", "`module:function` that counts a call's FLOPs, for `FlopCounterMode`."),
    "test": Key(Section(TEST), "The inputs of `opwright test`."),
    "view": Key("texts", "`(x -> out)` says that `out` shares the memory of `x`."),
    "capturable": Key("bool", "`false` keeps the op out of the CUDA graphs of `torch.compile`."),
    "public": Key("bool", "`false` leaves the op without a wrapper."),
    "autocast": Key(Choice(AUTOCAST), "What floats become inside `torch.autocast`."),
    "collective": Key(Choice(COLLECTIVES), "What the op sends over the ring `ring_id`."),
    "traits": Key("words", "`pir::SideEffectTrait` keeps calls from being dropped or merged."),
    "composite": Key("text", _NO_EFFECT),
    "data_transform": Key(Section(DATA_TRANSFORM), _NO_EFFECT),
    "interfaces": Key("words", _NO_EFFECT),
    "support_dygraph_mode": Key("bool", _NO_EFFECT),
}
#: The keys whose value goes, as it is, into the field of `Op` that has the same name.
OPTIONS = ("public", "capturable", "autocast")
OP = {"op": Key("name", "The op's name."), **ENTRY}
BACKWARD_OP = {
    "backward_op": Key("name", "The backward op's name."),
    "forward": Key("text", "The forward's signature, such as `cos (Tensor x) -> Tensor(out)`."),
    **ENTRY,
}

_CARRIER = {
    "tensor_name": Key("text", "The input that can carry this attribute."),
    "data_type": Key("text", _NO_EFFECT),
    "support_tensor": Key("bool", _NO_EFFECT),
}
CARRIERS = {
    "scalar": _CARRIER,
    "int_array": {
        **_CARRIER,
        "tensors_name": Key("text", "The input with a tensor for each item."),
    },
}
COMPAT = {
    "op": Key("text", "`name`, or `name (legacy_type)`."),
    "backward": Key("words", "The same for its backward ops."),
    **_alike(ROLES, Pairs("text"), "Today's names, and the legacy ones."),
    **{
        name: Key(Pairs(Section(keys)), "Attributes that may arrive as tensors.")
        for name, keys in CARRIERS.items()
    },
    "extra": Key(Section(_alike(ROLES, "words", "Those to ignore.")), "What old programs add."),
    "constants": Key(Pairs("any"), "Attributes that are fixed, for a retired op."),
    "signature": Key(("text", Pairs("text")), "`module:function` that gives the signature."),
    "adapt": Key(("text", Pairs("text")), "`module:function` that changes a call first."),
    **_alike(("complex_promote", "drop_empty_grad", "manual_signature"), "names", _NO_EFFECT),
    "get_expected_kernel_type": Key(Pairs("text"), _NO_EFFECT),
}

ACTION = {
    **_alike(ACTIONS, "text", "What changed, by its legacy name."),
    "comment": Key("any", "Why it changed."),
    "default": Key("any", "What a program without this attribute means."),
}
CHECKPOINT = {
    "checkpoint": Key("any", "What changed in this version."),
    "action": Key(Items(Section(ACTION)), "The changes."),
}
VERSION = {
    "op": Key("text", "Today's name, or the legacy type."),
    "version": Key(Items(Section(CHECKPOINT, ("action",))), "The checkpoints, oldest first."),
}

#: What a file holds, by the role at the end of its name.
FILES: dict[str, Shape] = {
    "ops": Items(Section(OP, ("op", "args"))),
    "backward": Items(Section(BACKWARD_OP, ("backward_op", "forward", "args", "output"))),
    "op_compat": Items(Section(COMPAT, ("op",))),
    "op_version": Items(Section(VERSION, ("op", "version"))),
    "ops_exclude": "texts",
    "backward_exclude": "texts",
}
