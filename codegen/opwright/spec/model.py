"""The model of an op library. It is checked before anything is generated from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from opwright.axes.model import Axes
from opwright.axes.sizes import Sizes
from opwright.base import legacy_table
from opwright.base.names import KEY, python_name, torch_name, unused_name, writing_name
from opwright.base.types import Family, Type
from opwright.compiler.forms.put import PUT
from opwright.compiler.ir.dtypes import DType
from opwright.compiler.ir.expr import Expr
from opwright.compiler.ir.frame import Frame
from opwright.compiler.kernel import FormulaKernel
from opwright.diagnostics import Span, Text


@dataclass(frozen=True, slots=True)
class Symbol:
    """A dtype or a device, by torch's name. It has none if the spec leaves it undefined."""

    type: Literal["DataType", "Place"]
    name: str | None

    @property
    def is_dtype(self) -> bool:
        return Type(self.type).family is Family.DTYPE


Value = bool | int | float | str | Symbol | tuple["Value", ...]


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    type: Type
    span: Span = field(compare=False)
    default: Value | None = None
    optional: bool = False
    #: The texts that a `str` attribute may take. If it is empty, any text will do.
    choices: tuple[str, ...] = ()

    @property
    def is_tensor(self) -> bool:
        return self.type.family is Family.TENSOR


@dataclass(frozen=True, slots=True)
class Output:
    name: str
    type: Type
    span: Span = field(compare=False)
    #: The length of a `Tensor[]`, as written.
    size: Text | None = field(default=None, compare=False)
    optional: bool = False


Part = Argument | Output


@dataclass(frozen=True, slots=True)
class Reference:
    """An argument of the op, or its "dtype", "device", "shape" or "length"."""

    name: str
    span: Span = field(compare=False)
    part: str = ""


#: What an entry passes to a kernel, to a shape rule or to the op that it invokes.
Operand = Reference | Value | None


@dataclass(frozen=True, slots=True)
class Invocation:
    """What `invoke` says: an op of the library, `namespace::name`, or `module:function`."""

    target: Text
    arguments: tuple[Operand, ...]
    keywords: tuple[tuple[Text, Operand], ...] = ()
    #: Which results of the target are this op's. None for all.
    results: tuple[int, ...] | None = None

    @property
    def is_library_op(self) -> bool:
        return ":" not in self.target.value


@dataclass(frozen=True, slots=True)
class HandWritten:
    """Kernels that are not formulas. With no device and no `invoke`, they are missing."""

    dtypes: Mapping[str, tuple[DType, ...]] = field(default_factory=dict)
    #: The C++ function, and on each device the file that has it, relative to the project.
    function: str = ""
    files: Mapping[str, str] = field(default_factory=dict)
    #: Whether that function is a `launcher`, and whether it is then called for any dtype.
    is_launcher: bool = False
    takes_any_dtype: bool = False
    python: Mapping[str, str] = field(default_factory=dict)
    param: tuple[Operand, ...] = ()
    invoke: Invocation | None = None
    #: The first of these that is given selects the kernel. Failing that, `promoted` do together.
    data_type: tuple[str, ...] = ()
    promoted: tuple[str, ...] = ()
    #: A dtype that selects the kernel whatever the arguments are.
    fixed_dtype: Value | None = None
    strided: frozenset[str] = frozenset()
    unread: frozenset[str] = frozenset()
    python_in_place: str = ""
    replay: bool = False
    #: Those of `python` whose module is an installed one.
    installed: tuple[str, ...] = ()
    #: The ops of the library that its Python code calls.
    uses: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class InferMeta:
    """Has `axes`, `func`, or neither: then each output is like one of `param`."""

    axes: Axes | None = None
    func: str | None = None
    param: tuple[Operand, ...] = ()
    #: For an input, the dtypes that it may have. For an output, the one that it gets.
    dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The axes that sharding leaves a sum over, may split, and must leave whole.
    sum_over: tuple[str, ...] = ()
    split: tuple[str, ...] = ()
    replicate: tuple[str, ...] = ()
    #: The tensors that are added to that sum, and those that scale it.
    addends: tuple[str, ...] = ()
    multipliers: tuple[str, ...] = ()
    #: For `axes`, the length of each output that is a list.
    counts: Mapping[str, Operand] = field(default_factory=dict)
    #: The sizes that the spec or a formula gives to axes, and the axes that must not be empty.
    sizes: Sizes = field(default_factory=dict)
    filled: tuple[str, ...] = ()
    #: The axes whose sizes depend on values.
    dynamic: tuple[str, ...] = ()
    #: For an output of a formula, the argument whose tail it gets. Any other tail is zeros.
    tails: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Testing:
    """What `opwright test` is told. The first two are `module:function`."""

    reference: str | None = None
    samples: str | None = None
    #: For a tensor its two bounds, and for an attribute its values.
    domains: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    tolerance: float = 1.0
    skipped: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Forward:
    """A backward entry's `forward :`, which names the forward op's arguments by position."""

    op: Text
    arguments: tuple[Argument, ...]
    outputs: tuple[Output, ...]


@dataclass(frozen=True, slots=True)
class Origin:
    """Where an argument of a backward op comes from. `index` counts arguments or outputs."""

    of: Literal["input", "output", "output_grad", "default"]
    index: int = 0


@dataclass(frozen=True, slots=True)
class Gradient:
    """An output of a backward op."""

    input: int
    #: The arguments of the backward op whose values are kept for it.
    needs: frozenset[str]


@dataclass(frozen=True, slots=True)
class Reader:
    """The twin of a backward op that takes reductions of the forward, after the same arguments."""

    op: "Op"
    reductions: Mapping[str, Expr]
    #: The inputs whose gradients read them.
    serves: frozenset[int]


@dataclass(frozen=True, slots=True)
class Backward:
    """Ties an op to the op that computes its gradients."""

    op: "Op"
    origins: tuple[Origin, ...]
    gradients: tuple[Gradient, ...]
    #: Inputs that have no gradient above because theirs is zero.
    constant_in: frozenset[int]
    #: Whether it was derived, but in part from the backward entries of the ops that are called.
    follows_entries: bool = False
    reader: Reader | None = None
    #: See link/saved_products.py.
    saver: "Op | None" = None

    @property
    def sources(self) -> list[tuple[Argument, Origin]]:
        return list(zip(self.op.arguments, self.origins, strict=True))

    def taken(self, of: str) -> dict[str, int]:
        """Map each argument that has this kind of origin to its position in the forward."""
        return {each.name: origin.index for each, origin in self.sources if origin.of == of}

    def passed_inputs(self, forward: "Op") -> dict[str, str]:
        """Map each argument of `forward` that the backward op gets to its name there."""
        return {forward.arguments[at].name: name for name, at in self.taken("input").items()}


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    span: Span = field(compare=False)
    arguments: tuple[Argument, ...]
    outputs: tuple[Output, ...]
    kernel: FormulaKernel | HandWritten = field(default_factory=HandWritten)
    infer_meta: InferMeta | None = None
    spmd_rule: str | None = None
    #: The `module:function` that counts its floating-point operations.
    flops: str | None = None
    traits: frozenset[str] = frozenset()
    testing: Testing = field(default_factory=Testing)
    doc: str = ""
    public: bool = True
    #: Whether a CUDA graph may record it.
    capturable: bool = True
    autocast: str = "off"
    #: What it does over the ring that its `ring_id` names.
    collective: str | None = None
    intermediates: frozenset[str] = frozenset()
    #: The argument that each output is a view of.
    views: Mapping[str, str] = field(default_factory=dict)
    #: The argument that each output overwrites in the in-place form.
    inplace: Mapping[str, str] = field(default_factory=dict)
    #: The arguments that it writes. The model gives each one's new value an output of its own after
    #: the declared ones, and pairs the two in `inplace`. Such an output is among the intermediates
    #: if no gradient is meant to flow through it.
    mutates: tuple[str, ...] = ()
    #: For a formula over lists, the private op that it applies to each position.
    item: "Op | None" = None
    #: For that op, its entry as written.
    over_lists: "Op | None" = None
    #: For a formula that draws random numbers, the private op that takes their key too.
    keyed: "Op | None" = None
    #: For a formula with totals over its lists, that of one position. Only its parts are compiled.
    uncut: "Op | None" = None
    #: For a formula with packed tensors, its entry as written, whose axes count values.
    unpacked: "Op | None" = None
    no_need_buffer: frozenset[str] = frozenset()
    forward: Forward | None = None
    #: The `backward :` key as written, and what it resolves to.
    backward_name: Text | None = None
    backward: Backward | None = None
    #: For an op that `backward : auto` made, the entry that asked for it.
    derived_from: str | None = None
    #: Ends the name of its private functional form, if another op has taken the plain name.
    functional_suffix: str = ""
    #: Each set of tensor arguments that may be Python numbers together.
    number_sets: tuple[frozenset[str], ...] = (frozenset(),)

    @property
    def formula(self) -> FormulaKernel | None:
        return self.kernel if isinstance(self.kernel, FormulaKernel) else None

    @property
    def is_elementwise(self) -> bool:
        """Whether its tensors all broadcast together, so that a number can stand for one."""
        return self.formula is not None and not self.formula.has_axes

    @property
    def is_tensor_formula(self) -> bool:
        return self.formula is not None and not self.is_elementwise

    @property
    def all_dtypes(self) -> set[DType]:
        """The dtypes that it has a kernel for, on any device."""
        return {dtype for listed in self.kernel.dtypes.values() for dtype in listed}

    @property
    def tail_sources(self) -> set[str]:
        """The arguments that are read for their tails, even if the formula does not name them."""
        return set(self.infer_meta.tails.values()) if self.infer_meta else set()

    @property
    def hand_written(self) -> HandWritten | None:
        return self.kernel if isinstance(self.kernel, HandWritten) else None

    @property
    def invoke(self) -> Invocation | None:
        return self.hand_written.invoke if self.hand_written else None

    @property
    def has_side_effects(self) -> bool:
        is_declared = "pir::SideEffectTrait" in self.traits or not self.outputs
        return is_declared or self.collective not in (None, "local")

    @property
    def kernel_owner(self) -> "Op":
        """The op whose kernel runs: this one, its keyed op, or the item op of either."""
        return self.keyed.kernel_owner if self.keyed else self.item or self.uncut or self

    @property
    def takes_key(self) -> bool:
        return bool(self.arguments) and self.arguments[-1].name == KEY

    @property
    def declared_arguments(self) -> tuple[Argument, ...]:
        return self.arguments[:-1] if self.takes_key else self.arguments

    @property
    def is_runnable(self) -> bool:
        return bool(self.kernel.dtypes or self.invoke or self.item or self.keyed)

    @property
    def needs_infer_meta(self) -> bool:
        """A formula implies its shapes, and torch traces through an `invoke` or a view."""
        return bool(self.hand_written and self.kernel.dtypes and not self.views)

    @property
    def output_mask(self) -> str | None:
        """The extra argument by which autograd asks a backward op for some outputs only."""
        if not self.is_backward or len(self.outputs) <= 1:
            return None
        return unused_name("output_mask", {python_name(each.name) for each in self.arguments})

    @property
    def passable(self) -> dict[str, Argument]:
        """What a `param` or an `invoke` can name."""
        mask = [Argument(self.output_mask, Type("int"), self.span)] if self.output_mask else []
        return {argument.name: argument for argument in (*self.arguments, *mask)}

    @property
    def declared_outputs(self) -> tuple[Output, ...]:
        return self.outputs[: len(self.outputs) - len(self.mutates)]

    @property
    def visible_outputs(self) -> tuple[int, ...]:
        outputs = enumerate(self.declared_outputs)
        return tuple(i for i, each in outputs if each.name not in self.intermediates)

    @property
    def takes_out(self) -> bool:
        """Whether the wrapper of its functional form has `out=`."""
        has_results = bool(self.outputs) and not (self.mutates or self.views)
        return has_results and "out" not in self.passable

    @property
    def is_backward(self) -> bool:
        return self.forward is not None or self.derived_from is not None

    @property
    def tensors(self) -> tuple[Argument, ...]:
        return tuple(argument for argument in self.arguments if argument.is_tensor)

    @property
    def data_types(self) -> frozenset[str]:
        return frozenset(each.name for each in self.arguments if each.type.single is Family.DTYPE)

    @property
    def tensors_by_name(self) -> dict[str, Argument]:
        return {tensor.name: tensor for tensor in self.tensors}

    @property
    def outputs_by_name(self) -> dict[str, Output]:
        return {output.name: output for output in self.outputs}

    @property
    def writes_positions(self) -> bool:
        """Whether a `put` writes in place. A copy of its result would cost far more."""
        programs = self.formula.programs.values() if self.formula else ()
        values = (pair for p in programs for pair in zip(self.outputs, p.outputs, strict=False))
        return any(value.op is PUT and output.name in self.inplace for output, value in values)

    @property
    def _gains_by_writing_form(self) -> bool:
        """Whether `torch.compile` can spare a copy by a form that returns no alias."""
        # Inductor's CPU backend fails on a fused reduction that overwrites two of its inputs.
        is_unfused = self.is_tensor_formula and (len(self.inplace) > 1 or self.writes_positions)
        has_kernel = self.item or is_unfused or (self.hand_written and self.kernel.dtypes)
        others = [each for each in self.outputs if each.name not in self.inplace]
        is_traceable = not any(each.optional or each.type.is_list for each in others)
        return bool(has_kernel) and is_traceable and not (self.views or self.has_side_effects)

    @property
    def forms(self) -> tuple["Form", ...]:
        """The op out of place, and then the forms that overwrite its arguments."""
        name = torch_name(self.name)
        wrapper = python_name(self.name) if self.public else None
        if self.mutates:
            functional = Form(f"{name}_functional{self.functional_suffix}", None)
            return functional, Form(name, wrapper, True, is_writing=True)
        if not self.inplace:
            return (Form(name, wrapper),)
        writing = [Form(writing_name(name), None, True, True)] * self._gains_by_writing_form
        if self.name.endswith("_"):  # Paddle's way to say "only in place"
            functional = Form(f"{name}functional{self.functional_suffix}", None)
            return functional, Form(name, wrapper, True), *writing
        return Form(name, wrapper), Form(f"{name}_", wrapper and f"{wrapper}_", True), *writing

    @property
    def names(self) -> tuple[str, ...]:
        """Its name in the specs, and those of its forms under `torch.ops`."""
        return (self.name, *(form.torch_name for form in self.forms))

    @property
    def invoked_form(self) -> "Form":
        return self.forms[bool(self.mutates)]


@dataclass(frozen=True, slots=True)
class Form:
    torch_name: str
    wrapper: str | None
    in_place: bool = False
    #: Whether it overwrites its targets without returning them.
    is_writing: bool = False


@dataclass(frozen=True, slots=True)
class Library:
    #: Forward ops by name, each after the backward ops that it leads to.
    ops: tuple[Op, ...]
    #: Each legacy mapping, after the op that it runs.
    mappings: tuple[tuple[Op, legacy_table.Mapping], ...] = ()
    #: The op of each legacy type that an exclude list leaves with no mapping.
    unmapped: Mapping[str, str] = field(default_factory=dict)

    @property
    def twins(self) -> list[Op]:
        """The readers and the savers."""
        backwards = [op.backward for op in self.ops if op.backward]
        readers = [each.reader.op for each in backwards if each.reader]
        return readers + [each.saver for each in backwards if each.saver]


def elementwise_frame(op: Op) -> Frame:
    frame = Frame.elementwise(op.tensors_by_name, op.outputs_by_name)
    return replace(frame, data_types=op.data_types)
