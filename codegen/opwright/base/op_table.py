"""A generated package's op table. emit/table.py writes it, and csrc/table.cpp reads it.

Arguments go by their names in the schema. A kind is "bool", "integer", "floating" or "complex".
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from opwright.base.block_table import Blocks, Product
from opwright.base.build_options import BuildOptions


@dataclass(frozen=True, slots=True)
class Variant:
    """How a formula behaves for operands of one kind."""

    #: The kind of each output.
    outputs: tuple[str, ...]
    #: Other operands only give their shape and dtype.
    reads: tuple[str, ...] = ()
    #: Operands that must be bools.
    masks: tuple[str, ...] = ()
    #: A number given for one of these is rounded to the operands' dtype, not kept in float32.
    compared: tuple[str, ...] = ()
    #: An integer given for one of these must fit the operands' dtype. Others may wrap around.
    exact: tuple[str, ...] = ()
    #: For each output a dtype, an argument whose dtype it has, "accumulate", or "" for the usual.
    dtypes: tuple[str, ...] = ()
    #: Whether it computes in float64 whatever the operands are.
    in_double: bool = False
    #: The steps between its matrix products, if it has any.
    blocks: Blocks | None = None
    products: tuple[Product, ...] = ()


@dataclass(frozen=True, slots=True)
class Device:
    """An op's kernels on one type of device."""

    #: By torch's names.
    dtypes: tuple[str, ...]
    #: The toolchain that a dtype needs, as in `{"bcomplex32": "torch >= 2.14"}`.
    conditions: Mapping[str, str] = field(default_factory=dict)
    #: For compiled kernels, the generated file, as a path inside the package.
    source: str = ""
    #: For a hand-written kernel, its C++ file relative to the project, or its `module:function`.
    file: str = ""
    python: str = ""


@dataclass(frozen=True, slots=True)
class Attribute:
    """One of the numbers that a formula's kernel gets, and the argument that it comes from."""

    name: str
    #: Its value, whether it was given, whether it equals `text`, its dtype, or the dtype it names.
    reads: Literal["value", "given", "matches", "dtype", "choice"] = "value"
    text: str = ""


@dataclass(frozen=True, slots=True)
class Nesting:
    """One way in which a tensor formula's loops are compiled for the CPU."""

    source: str
    #: The axis that vectors run along, after those that may share its loop.
    lanes: tuple[str, ...]
    #: For each tensor that vectors run along, the axis along which it should be dense.
    lines: Mapping[str, str]
    #: For those of them of which an index takes only a part, the axes of that part.
    parts: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: An axis that has no loop, and the least and the largest size that it may then have.
    short: str = ""
    sizes: tuple[int, int] = (0, 0)
    #: Whether `lanes` are the factors of one dim. The kernel then gets them as one axis, whose size
    #: comes after the others.
    is_merged: bool = False
    #: Whether the formula's `overwrites` hold for it too.
    may_overwrite: bool = True
    #: Whether the kernel takes the outputs of `Formula.saved`, after its other operands.
    saves: bool = False
    #: The tensors of `lines` whose elements it can take from a few bytes apart, with no copy.
    spaced: tuple[str, ...] = ()
    #: How many positions of these axes a turn takes. Nestings that differ only here agree in bits.
    bundles: Mapping[str, int] = field(default_factory=dict)
    #: It replaces the first nesting if a row along these axes outgrows the cache.
    long: tuple[str, ...] = ()
    #: The axes of the other loops, the outermost first, if there are several.
    around: tuple[str, ...] = ()
    #: How often it moves each element by itself, to or from a position that the data decides.
    single_moves: int = 0
    #: Whether nothing tells its `lanes` apart, so that the kernel can get them in any order.
    is_symmetric: bool = False


@dataclass(frozen=True, slots=True)
class Saved:
    """A reduction that a tensor formula's CPU kernel can store for its backward."""

    axes: tuple[str, ...]
    over: tuple[str, ...]
    #: A dtype, or "accumulate".
    dtype: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Formula:
    devices: Mapping[str, Device]
    variants: Mapping[str, Variant]
    #: The kind that operands move up to when their dtype has no kernel.
    promotes_to: Mapping[str, str] = field(default_factory=dict)
    #: Tensors that take no part in promotion.
    unpromoted: tuple[str, ...] = ()
    #: The time for an element, in additions. Dearer formulas use threads sooner.
    cost: int = 1
    attributes: tuple[Attribute, ...] = ()

    #: For a tensor formula, its axes in the order in which the kernel gets their sizes.
    axes: tuple[str, ...] | None = None
    #: The outputs of a tensor formula that its kernel can write in place.
    overwrites: tuple[int, ...] = ()
    #: Whether it writes only some positions of a target.
    writes_positions: bool = False
    #: For each output, the argument whose layout it may follow, or "".
    layouts: tuple[str, ...] = ()
    #: The usual one is first. The sizes of `rows` take no part in the choice.
    nestings: tuple[Nesting, ...] = ()
    rows: tuple[str, ...] = ()
    saved: tuple[Saved, ...] = ()
    #: Whether every tensor has one more dim in front. The runtime makes such ops for vmap.
    batched: bool = False

    #: The operands and `Scalar`s whose digits may matter if they are integers beside floats.
    integers: tuple[str, ...] = ()
    #: If all of one of these sets are integers, the op `exact` runs. It gets `integers` again.
    exact_sets: tuple[tuple[str, ...], ...] = ()
    exact: str = ""
    #: Whether a wider kernel replaces a half-precision kernel if any of `integers` is wide.
    widens: bool = False


@dataclass(frozen=True, slots=True)
class Ref:
    """An argument of the op, or its "dtype", "device", "shape" or "length"."""

    name: str
    part: str = ""


@dataclass(frozen=True, slots=True)
class Invoke:
    #: An op of this package by its name in torch, `namespace::name`, or `module:function`.
    target: str
    #: Each is a Ref or a constant.
    arguments: tuple[object, ...]
    keywords: Mapping[str, object] = field(default_factory=dict)
    #: The results to keep, if not all.
    results: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class HandWritten:
    devices: Mapping[str, Device] = field(default_factory=dict)
    invoke: Invoke | None = None

    #: The first of these that is given selects the kernel. Failing that, `promoted` do together.
    data_type: tuple[str, ...] = ()
    promoted: tuple[str, ...] = ()
    #: A torch.dtype that selects the kernel whatever the arguments are.
    fixed_dtype: object = None

    #: The C++ function, whether it is a launcher, and whether it is then called for any dtype.
    function: str = ""
    is_launcher: bool = False
    takes_any_dtype: bool = False
    #: Tensors that a C++ kernel takes as they are. It gets contiguous copies of the others.
    strided: tuple[str, ...] = ()

    #: What the Python kernels take.
    param: tuple[object, ...] = ()
    #: The `module:function` that overwrites the targets of the in-place form.
    python_in_place: str = ""
    #: The Python kernels whose module is installed, and not under `python/`.
    installed: tuple[str, ...] = ()
    #: Whether the calls that a Python kernel makes are recorded once for each plan.
    replay: bool = False

    #: Outputs for which the kernel takes the caller's memory whatever its strides are.
    strided_outputs: tuple[int, ...] = ()
    #: Tensors whose values the kernel does not read.
    unread: tuple[str, ...] = ()
    #: Whether vmap may put a batch in front of the leading dims, where the shape rule has room.
    takes_batch: bool = False
    #: The `module:function` that does the same in plain torch.
    reference: str = ""


@dataclass(frozen=True, slots=True)
class Requirement:
    """What a call must satisfy. runtime/planning/requirements.py evaluates it."""

    #: A number, or a tuple of a function and its arguments, as in `("less", ("size", "n"), 8)`.
    condition: object
    message: str

    def _names(self, *leaves: str) -> list[str]:
        found, waiting = list[str](), [self.condition]
        for term in waiting:
            match term:
                case "covers", tuple(tensors), tuple(others):
                    found += [*tensors, *others] if "covers" in leaves else []
                case str(leaf), str(name), *_:
                    found += [name] if leaf in leaves else []
                case str(), *args:
                    waiting += args
        return list(dict.fromkeys(found))

    @property
    def arguments(self) -> list[str]:
        return self._names("attribute", "present", "matches", "among", "covers")

    @property
    def axes(self) -> list[str]:
        return self._names("size")


@dataclass(frozen=True, slots=True, kw_only=True)
class Shapes:
    """Has `axes`, `func`, or neither: then each output is like one of `param`."""

    #: The spec's own names, which `axes`, `dtypes` and `counts` use.
    arguments: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    axes: str | None = None
    func: str | None = None
    param: tuple[object, ...] = ()
    #: What an input may have, or an output gets: dtypes, arguments, or "accumulate".
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The length of each output that is a list.
    counts: Mapping[str, object] = field(default_factory=dict)
    #: The stated sizes of axes, as axes/sizes.py has them, and the axes that must not be empty.
    sizes: Mapping[str, Any] = field(default_factory=dict)
    filled: tuple[str, ...] = ()
    #: The axes whose sizes depend on values.
    dynamic: tuple[str, ...] = ()
    #: For an output of a formula, the argument whose tail it gets. Any other tail is zeros.
    tails: Mapping[str, str] = field(default_factory=dict)
    #: The requirements that read the sizes of axes.
    requirements: tuple[Requirement, ...] = ()


@dataclass(frozen=True, slots=True)
class Source:
    """Where an argument of a backward op comes from."""

    of: Literal["input", "output", "output_grad", "constant"]
    #: The input's name, the output's index, or the constant.
    which: object


@dataclass(frozen=True, slots=True)
class Gradient:
    """An output of a backward op."""

    input: str
    #: The arguments of the backward op that are saved if this input requires a gradient.
    needs: tuple[str, ...] = ()
    #: If set, it equals the gradient of this output, and no kernel runs for it.
    same_as: int | None = None


@dataclass(frozen=True, slots=True)
class Backward:
    op: str
    #: The name of the `grad_fn`.
    node: str
    sources: tuple[Source, ...]
    gradients: tuple[Gradient, ...]
    #: Inputs whose gradient is zero. Asking for any other that is not listed is an error.
    constant_in: tuple[str, ...] = ()
    #: Whether outputs of `op` may be skipped even when it is differentiated in turn.
    separable: bool = False
    #: Whether it was derived in part from backward entries, and so may not be the formula's slope.
    follows_entries: bool = False
    #: The twin of `op` that also takes `Formula.saved`, and the inputs whose gradients read those.
    reader: str = ""
    reader_serves: tuple[str, ...] = ()
    #: The twin of the forward that also gives the products for the reader, or else the gradients.
    saver: str = ""


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    _: KW_ONLY
    #: The first takes only tensors, and is not in place.
    schemas: tuple[str, ...]
    #: Defaults to add to the schemas, whose text cannot spell an infinity or a list of strings.
    defaults: Mapping[str, object] = field(default_factory=dict)
    #: Attributes that compiled code may pass as 0-d tensors, and for each form the schema for that.
    deferrable: tuple[str, ...] = ()
    deferred_schemas: tuple[str, ...] = ()

    is_backward: bool = False
    #: Whether only the runtime calls it: a stage on DTensors, a step of a block, or a twin.
    is_stage: bool = False
    #: The last argument, if it is an int whose bit `i` says that output `i` is wanted.
    output_mask: str | None = None
    intermediates: tuple[int, ...] = ()
    views: tuple[int, ...] = ()
    #: The arguments that it writes. The first schema returns their new values, after its outputs.
    mutates: tuple[str, ...] = ()
    #: For a formula over lists, the op that it applies to each position.
    item: str = ""
    #: For a formula that draws random numbers, the op that also takes their key.
    keyed: str = ""

    autocast: Literal["off", "lower", "float32", "widest"] = "off"
    #: The tensors that keep their dtypes under "lower", since they may have no 16-bit one.
    uncast: tuple[str, ...] = ()
    side_effects: bool = False
    uncapturable: bool = False
    #: What it does over the ring that its `ring_id` names.
    collective: Literal["all_reduce", "all_gather", "reduce_scatter", "local"] | None = None
    #: The `module:function` that counts a call's floating-point operations.
    flops: str = ""

    requirements: tuple[Requirement, ...] = ()
    kernel: Formula | HandWritten
    shapes: Shapes | None = None
    backward: Backward | None = None

    @property
    def steps(self) -> list[str]:
        """The private ops that its blocks run."""
        variants = self.kernel.variants.values() if isinstance(self.kernel, Formula) else ()
        blocks = [each.blocks for each in variants if each.blocks]
        steps = (s for each in blocks for s in (*each.steps, *(x.step for x in each.in_loops)))
        return [step.op for step in steps if step.op]


@dataclass(frozen=True, slots=True)
class ProjectLayout:
    """Where the hand-written parts are, if the package does not hold them itself."""

    #: Relative to the package's folder.
    root: str
    build: Mapping[str, BuildOptions] = field(default_factory=dict)
