"""Rewrites a formula with tensors of float4_e2m1fn_x2 as one that packs and unpacks their bytes.

The last axis `n` of such a tensor counts values, so its last dim has a new axis that counts bytes.
Usually `n` is then split in every tensor, into that axis and a stacked one of size 2. If a form
needs the positions along `n`, as `take` and `argmax` do, `n` stays, and the bytes are gathered.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from opwright.axes.model import ELLIPSIS, Axes, Pattern, Size
from opwright.axes.sizes import Term, equations, names_in
from opwright.base.names import unused_name
from opwright.compiler.checks.emptiness import filled_axes
from opwright.compiler.checks.requirements import Requirement
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.bits import BITS_OF, FROM_BITS
from opwright.compiler.forms.cast import CAST, cast
from opwright.compiler.forms.contract import DOT
from opwright.compiler.forms.gather import TAKE
from opwright.compiler.forms.leaves import (
    INDEX,
    INPUT,
    SIZE,
    attribute,
    constant,
    index,
    size,
    tensor,
)
from opwright.compiler.forms.reductions import REDUCTIONS
from opwright.compiler.forms.stack import STACK, unstacked
from opwright.compiler.ir.dtypes import FLOAT4, PACKED_FLOAT4
from opwright.compiler.ir.expr import Expr, Kind, interned, postorder
from opwright.compiler.ir.primitive import Role, axes_with
from opwright.compiler.kernel import build_kernel
from opwright.compiler.syntax.scope import Formula
from opwright.diagnostics import MistakeError, Reporter
from opwright.spec.model import Op

_CODE, _TWO = (FLOAT4, ""), constant(2)
_SPLITTABLE = {INPUT, INDEX, DOT, *(each for each in REDUCTIONS if each.takes_several)}


@dataclass(frozen=True, slots=True)
class _Halved:
    """What becomes of an axis that lies last in a packed tensor."""

    #: Counts its bytes. An axis that is stacked, with size 2, needs none.
    bytes: str
    #: Picks one of the two values in a byte. Empty if the bytes are gathered.
    nibble: str

    @property
    def is_split(self) -> bool:
        return bool(self.bytes and self.nibble)


class _Packer:
    def __init__(self, op: Op, patterns: Mapping[str, Pattern], packed: Mapping[str, str]) -> None:
        """`packed` has the last axis of each packed tensor."""
        assert op.formula and op.infer_meta
        self._op, self._kernel, self._frame = op, op.formula, op.formula.frame
        self._patterns, self._packed = patterns, packed
        self.sizes: dict[str, Term] = dict(op.infer_meta.sizes)
        self._requirements: list[Requirement] = []
        self._halved = {axis: self._halve(axis) for axis in dict.fromkeys(packed.values())}

    def _can_split(self, axis: str) -> bool:
        roots = (root for each in self._kernel.formulas.values() for root in each.outputs)
        users = (node for node in postorder(roots) if axis in node.over and node.op is not INDEX)
        if any(n.op not in _SPLITTABLE or axes_with(Role.INDEXED, n) for n in users):
            return False
        is_derived = any(own == axis and names_in(term) for own, term in equations(self.sizes))
        is_read = axis in names_in(*self.sizes.values()) and axis not in self._kernel.attributes
        return not (is_derived or is_read or self._kernel.with_rules)

    def _halve(self, axis: str) -> _Halved:
        if self._frame.counts.get(axis) == 2:
            return _Halved("", axis)
        taken = {*self._frame.order, *self.sizes, *self._op.passable}
        pairs, nibble = (unused_name(f"{word}_of_{axis}", taken) for word in ("bytes", "nibble"))
        numbers = [term for own, term in equations(self.sizes) if own == axis]
        fixed = int(axis) if axis.isdigit() else next((n for n in numbers if type(n) is int), None)
        is_attribute, can_split = self._kernel.attributes.get(axis), self._can_split(axis)
        others = (axes for name, axes in self._frame.inputs.items() if name not in self._packed)
        message = f"the size of `{axis}` must be even, since a byte holds two 4-bit floats"
        if isinstance(fixed, int) and fixed % 2:
            raise MistakeError("bad-axes", message, self._op.span, "pack along another axis")
        if isinstance(fixed, int):
            self.sizes[pairs] = fixed // 2
        elif is_attribute or numbers or (not can_split and any(axis in each for each in others)):
            self.sizes[pairs] = "//", axis, 2
            whole = attribute(axis) if is_attribute else size(axis)
            is_even = fn.EQUAL(fn.REMAINDER(whole, _TWO), constant(0))
            self._requirements.append(Requirement(is_even, message, self._op.span))
        elif not can_split:
            self.sizes[axis] = "*", pairs, 2
        self.sizes.update({nibble: 2} if can_split else {})
        return _Halved(pairs, nibble * can_split)

    def _split(self, *axes: str) -> Iterator[str]:
        for axis in axes:
            halved = self._halved.get(axis)
            yield from (halved.bytes, halved.nibble) if halved and halved.is_split else (axis,)

    def pattern(self, name: str) -> Pattern:
        def dim(item: Size, is_packed: bool) -> Size:
            *front, last = item.axes or ["1"]
            end = filter(None, [self._halved[last].bytes]) if is_packed else self._split(last)
            axes = [*self._split(*front), *end] or ["1"]
            return replace(item, factors=tuple(int(a) if a.isdigit() else a for a in axes))

        old = self._patterns[name]
        last = len(old.items) - 1 if name in self._packed else None
        items = (dim(i, at == last) if isinstance(i, Size) else i for at, i in enumerate(old.items))
        return replace(old, items=tuple(items))

    def _unpacked(self, name: str) -> Expr:
        axis, whole = self._packed[name], tensor(name, self.pattern(name).axes)
        if nibble := self._halved[axis].nibble:
            halves = whole, fn.SHIFT_RIGHT(whole, constant(4))
            return STACK(*(FROM_BITS(each, _CODE, 4) for each in halves), over=[nibble])
        own = TAKE(whole, fn.FLOOR_DIVIDE(index(axis), _TWO), over=[self._halved[axis].bytes])
        shift = fn.MULTIPLY(fn.AND(index(axis), constant(1)), constant(4))
        return FROM_BITS(fn.SHIFT_RIGHT(own, shift), _CODE, 4)

    def _bytes(self, value: Expr, axis: str) -> Expr:
        if value.op is CAST and value.text == FLOAT4:
            value = value.args[0]  # finding the code rounds it
        code, halved = BITS_OF(fn.FLOAT(value), _CODE, 4), self._halved[axis]
        if halved.nibble:
            low, high = (unstacked(code, halved.nibble, at) for at in (0, 1))
        elif axis in code.axes:
            first = fn.MULTIPLY(index(halved.bytes), _TWO)
            low, high = (TAKE(code, fn.ADD(first, constant(at)), over=[axis]) for at in (0, 1))
        else:
            low = high = code
        return fn.OR(low, fn.SHIFT_LEFT(high, constant(4)))

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        if node.op is INPUT and node.name in self._packed:
            return self._unpacked(node.name)
        if node.op is CAST and node.name in self._packed:
            return cast(args[0], dtype=FLOAT4)
        named = (node.name,) if node.op is SIZE else node.over
        if (axes := tuple(self._split(*named))) == named:
            return node.with_args(args)
        if node.op is SIZE:
            return fn.MULTIPLY(size(axes[0]), _TWO)
        if node.op is INDEX:
            return fn.ADD(fn.MULTIPLY(index(axes[0]), _TWO), index(axes[1]))
        over = axes if node.op is INPUT else tuple(sorted(axes))
        return interned(node.op, tuple(args), node.name, node.value, node.text, over)

    def formulas(self, given: Mapping[Kind, Formula]) -> dict[Kind, Formula]:
        return {kind: self._formula(each) for kind, each in given.items()}

    def _formula(self, old: Formula) -> Formula:
        new: dict[Expr, Expr] = {}
        for node in postorder([*old.outputs, *(each.condition for each in old.requirements)]):
            new[node] = self._node(node, [new[arg] for arg in node.args])
        outputs = (
            self._bytes(new[value], self._packed[name]) if name in self._packed else new[value]
            for name, value in zip(self._frame.outputs, old.outputs, strict=True)
        )
        own = (replace(each, condition=new[each.condition]) for each in old.requirements)
        return replace(
            old,
            outputs=tuple(outputs),
            spans={new[node]: span for node, span in old.spans.items() if node in new},
            names={new[node]: name for node, name in old.names.items() if node in new},
            requirements=(*self._requirements, *own),
        )

    def op(self) -> Op:
        old, rule = self._kernel, self._op.infer_meta
        assert rule
        inputs, outputs = (
            {name: self.pattern(name) for name in names}
            for names in (self._frame.inputs, self._frame.outputs)
        )
        placed = {axis for each in (*inputs.values(), *outputs.values()) for axis in each.axes}
        axes = self._split(*self._frame.order)
        frame = replace(
            self._frame,
            inputs={name: each.axes for name, each in inputs.items()},
            outputs={name: each.axes for name, each in outputs.items()},
            dtypes={**self._frame.dtypes, **dict.fromkeys(self._packed, (PACKED_FLOAT4,))},
            counts={
                **self._frame.counts,
                **{h.nibble: 2 for h in self._halved.values() if h.nibble},
            },
            dims={name: each.dims for name, each in (inputs | outputs).items()},
            unplaced=tuple(axis for axis in axes if axis not in placed),
        )
        kernel = replace(
            build_kernel(self.formulas(old.formulas), old.attributes, old.dtypes, frame),
            coverings=old.coverings,
            tuning=old.tuning,
            with_rules=(rules := old.with_rules) and (lambda seen: self.formulas(rules(seen))),
        )
        own = Axes(tuple(inputs.values()), tuple(outputs.values()))
        rule = replace(rule, axes=own, sizes=self.sizes, filled=filled_axes(kernel))
        return replace(self._op, kernel=kernel, infer_meta=rule, unpacked=self._op)


def _last_axis(op: Op, name: str, pattern: Pattern) -> str:
    if pattern.dims and pattern.dims[-1] not in ((), (ELLIPSIS,)) and not pattern.tail:
        return pattern.dims[-1][-1]
    name = op.inplace.get(name, name) if op.mutates else name
    message = f"`{name}` packs two values in each item of its last dim, which needs a named axis"
    hint = "end its dims in an axis with no tail, as in `... n`"
    raise MistakeError("bad-axes", message, op.span, hint)


def with_packed_tensors(op: Op, reporter: Reporter) -> Op:
    if not (op.formula and op.infer_meta and op.infer_meta.axes):
        return op
    frame = op.formula.frame
    patterns = dict(zip([*frame.inputs, *frame.outputs], op.infer_meta.axes.patterns, strict=True))
    with reporter.attempt():
        names = (name for name in patterns if FLOAT4 in frame.words(name))
        if packed := {name: _last_axis(op, name, patterns[name]) for name in names}:
            return _Packer(op, patterns, packed).op()
    return op
