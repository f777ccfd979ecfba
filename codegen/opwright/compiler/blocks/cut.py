"""Cuts a formula into parts: matrix products, and what kernels compute between them.

A block is a shard that runs after the others, and not beside them. So the forms' rules for shards
say what one block computes, and how the blocks merge their results.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain

from opwright.axes.shards import Merge
from opwright.base.block_table import Triangle
from opwright.compiler.blocks.axes import block_axes
from opwright.compiler.blocks.early import early_values
from opwright.compiler.blocks.triangles import triangle_of
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.contract import DOT, is_matrix_product
from opwright.compiler.forms.gather import REFUSED, TAKE
from opwright.compiler.forms.leaves import INPUT, SIZE, tensor
from opwright.compiler.forms.reductions import ARGMAX, ARGMIN, SOFTMAX, SUM, Reducer
from opwright.compiler.ir.expr import Expr, Kind, postorder
from opwright.compiler.ir.primitive import Role, axes_with
from opwright.compiler.loops.widths import integer_ranges
from opwright.compiler.passes.indices import UsedIndex
from opwright.compiler.passes.lower import Program
from opwright.compiler.passes.shards import Leaves, Part, Shards
from opwright.compiler.syntax.scope import AttributeKinds

# float64 holds the sum of 2**23 such terms exactly. runtime/planning/blocks.py checks their number.
_LARGEST_INTEGER_TERM = 2**30


@dataclass(frozen=True, slots=True)
class Cut:
    #: The axes along which every step can work in blocks.
    axes: tuple[str, ...]
    leaves: Leaves
    #: The names of the parts that a BLAS computes.
    products: frozenset[str]
    #: The names of those that are stored just before the kernels that read them: see early.py.
    early: frozenset[str]
    outputs: tuple[Expr, ...]
    #: Values whose kernels raise if an index is out of range.
    checks: tuple[Expr, ...]
    triangle: Triangle | None
    names: Mapping[Expr, str]


def blas_products(program: Program, dtypes: Iterable[str]) -> set[Expr]:
    """Return the matrix products of floats, and those of integers that float64 keeps exact."""
    products = set(filter(is_matrix_product, postorder(program.outputs)))
    integers = {each for each in products if program.typer.kind_of(each) == Kind.INTEGER}
    ranges = integer_ranges(integers, program.typer, dtypes)

    def largest_term(node: Expr) -> float:
        left, right = (max(map(abs, ranges[each])) for each in node.args)
        return left * right

    return products - {each for each in integers if largest_term(each) > _LARGEST_INTEGER_TERM}


class _Blocks(Shards):
    """Every sum along the block axes is merged, since no result can stay Partial."""

    def __init__(
        self,
        program: Program,
        roots: Sequence[Expr],
        products: Set[Expr],
        axes: Set[str],
        trimmed: Set[str],
        leaves: Leaves,
    ) -> None:
        self._products, self._trimmed = products, trimmed
        self._early = early_values(roots, products, axes, {*program.typer.frame.counts})
        self.products, self.early = set[str](), set[str]()
        super().__init__(program, dict.fromkeys(roots), axes, leaves)

    def _sums(self, *_: object) -> tuple[dict[Expr, frozenset[str]], set[Expr]]:
        return {}, set()

    def _compared(self, roots: Sequence[Expr]) -> set[Expr]:
        """Return the values that two kernels compare with an extreme, and so must both read."""
        positions = (node for node in postorder(roots) if node.op in (ARGMAX, ARGMIN))
        return self._tied(roots) | {n.args[0] for n in positions if self.sharded & {*n.over}}

    def _part(
        self, local: Expr, kind: Kind, merge: Merge = "sum", over: Set[str] = frozenset()
    ) -> Expr:
        is_named = over or local.op in (DOT, TAKE) or isinstance(local.op, Reducer)
        label = local.op.name if is_named else "block"
        name = self._leaves.name_of(Part(local, kind, merge, frozenset(over)), label)
        return tensor(name, self._layout(local.axes))

    def _layout(self, axes: Set[str]) -> tuple[str, ...]:
        """A part lies as a tensor with its axes does, which makes a copy between them fast.

        Any other starts with a product's batch, and ends with what a kernel's loops walk whole.
        The axes that a product takes for one dim stay together.
        """
        tensors = [*self._frame.outputs.values(), *self._frame.inputs.values()]
        sides = [each.axes for node in self._products for each in node.args]
        batch = {a for n in self._products for a in n.axes & n.args[0].axes & n.args[1].axes}
        groups: dict[tuple[bool, ...], list[str]] = {}
        for axis in self._frame.ordered(axes):
            groups.setdefault(tuple(axis in each for each in sides), []).append(axis)

        def rank(group: list[str]) -> tuple[bool, bool, int]:
            last = self._frame.order.index(group[-1])
            return self.sharded.isdisjoint(group), group[0] not in batch, last

        ranked = sorted(groups.values(), key=rank)
        return next((each for each in tensors if {*each} == axes), tuple(chain(*ranked)))

    _stored = _part

    def merged(self, local: Expr, kind: Kind, merge: Merge, over: Iterable[str]) -> Expr:
        """A value that differs from block to block is not kept, but computed again."""
        along = self.sharded & set(over)
        return self._part(local, kind, merge, along) if along else local

    def _in_memory(self, value: Expr, kind: Kind) -> Expr:
        """A product converts a tensor by itself."""
        source = value
        while source.op in (fn.TO_FLOATING, fn.TO_LONG):
            (source,) = source.args
        return source if source.op is INPUT else self._part(value, kind)

    def _node(self, node: Expr, args: list[Expr]) -> Expr:
        kind, summed = self.kind_of(node), axes_with(Role.REDUCED, node) & self.sharded
        if node in self._products:
            product = node.with_args(self._in_memory(each, kind) for each in args)
            self.products.add((leaf := self._part(product, kind, over=summed)).name)
            return leaf
        if node.op is SIZE and node.name in self._trimmed:
            return self._leaves.fact("size", node.name)
        local = args[0] if node.op is fn.DETACH else super()._node(node, args)
        if summed and node.op.linear_in(node) and kind != Kind.BOOL:
            return self._part(local, kind, over=summed)
        if not (node in self._early and local.args):
            return local
        if node.op is SOFTMAX:
            return SOFTMAX.with_total(local, self._stored_early(SOFTMAX.total(local), kind))
        return self._stored_early(local, kind)

    def _stored_early(self, local: Expr, kind: Kind) -> Expr:
        self.early.add((leaf := self._part(local, kind)).name)
        return leaf


def _check(used: UsedIndex, local: Mapping[Expr, Expr]) -> Expr:
    each = REFUSED(local[used.is_wrong], local[used.position], over=[used.axis])
    return SUM(each, over=each.axes) if each.axes else each  # so that it takes no memory


def cut(
    program: Program, products: Set[Expr], indices: Sequence[UsedIndex], attributes: AttributeKinds
) -> Cut:
    """`attributes` has all of the op's, with None for one that is no plain number."""
    frame, typed = program.typer.frame, program.typer.lower
    checked = [typed(each) for used in indices for each in (used.is_wrong, used.position)]
    roots = [*program.outputs, *checked]
    # A `Scalar` of an axis's name is its size if it is an integer, but is read as a number.
    whole = {*frame.counts, *(name for name, kind in attributes.items() if kind is None)}
    axes = block_axes(roots, frame.order, whole)
    triangle = triangle_of(roots, axes)
    if triangle and (
        triangle.column in {*whole, *attributes}
        or any({triangle.row, triangle.column} <= {*each} for each in frame.outputs.values())
    ):
        triangle = None
    trimmed = {triangle.column} if triangle else set()
    leaves = Leaves({*attributes, *frame.inputs, *frame.outputs})
    blocks = _Blocks(program, roots, products, set(axes) - trimmed, trimmed, leaves)
    local = blocks.local
    return Cut(
        frame.ordered(blocks.sharded),
        leaves,
        frozenset(blocks.products),
        frozenset(blocks.early),
        tuple(local[each] for each in program.outputs),
        tuple(_check(each, local) for each in indices),
        triangle,
        {local[n]: name for n, name in program.names.items() if n in local and local[n].args},
    )
