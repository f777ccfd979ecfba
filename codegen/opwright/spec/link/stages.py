"""Cuts a tensor formula into the stages that run it on shards."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import count

from opwright.axes.model import ELLIPSIS, Size
from opwright.axes.sizes import sized_names
from opwright.base.names import LONGEST_NAME, unused_name
from opwright.compiler.forms.contract import after_products
from opwright.compiler.forms.leaves import ATTRIBUTE, INDEX, INPUT, SIZE
from opwright.compiler.forms.random import draws
from opwright.compiler.ir.expr import Expr, Kind, leaf_names, postorder
from opwright.compiler.ir.primitive import Role, axes_with
from opwright.compiler.passes.indices import used_indices
from opwright.compiler.passes.shards import Leaves, Part, Shards, axes_in_role
from opwright.compiler.passes.ties import EXTREMES, tied_values
from opwright.spec.link.stage_ops import StageMaker, Stored, final_outputs, pattern_of, word_for
from opwright.spec.model import Op
from opwright.spec.syntax.signature import MAX_ARGUMENTS
from opwright.spmd.stages import IndexCheck, Result, RowValue, Stage, Staging


class Stager:
    """Serves one dtype class of an op. The ops that it derives collect in `ops`."""

    def __init__(self, op: Op, kind: Kind, leaves: Leaves, names: set[str]) -> None:
        """`names` has those of the library's ops, and gains the new ones."""
        assert op.formula and op.infer_meta and op.infer_meta.axes
        self._op, self._kernel, self._frame = op, op.formula, op.formula.frame
        self._axes, self._sizes = op.infer_meta.axes, sized_names(op.infer_meta.sizes)
        self._kind, self._program = kind, op.formula.programs[kind]
        self._leaves, self._names = leaves, names
        self._indices = [] if op.derived_from else used_indices(self._program)
        self._roots: dict[Expr, Set[str] | None] = {}
        outputs = zip(self._program.outputs, self._program.stored, self._axes.outputs, strict=True)
        for value, word, pattern in outputs:
            axes = self._roots.get(value, set())
            fits = axes is not None and not pattern.tail and self._can_be_partial(value, word)
            self._roots[value] = {*(axes or ()), *pattern.axes} if fits else None
        self._roots |= {n: None for each in self._indices for n in (each.is_wrong, each.position)}
        # The op's own kernel would test a shard's size in the place of the whole one.
        conditions = tuple(each.condition for each in op.formula.formulas[kind].requirements)
        self._required = leaf_names(conditions, SIZE, ATTRIBUTE)
        users = {n.op for n in postorder(self._roots) if ELLIPSIS in axes_with(Role.INDEXED, n)}
        # A dropout must not cost a sharded sequence a gather.
        self._has_gaps = users == {INDEX} and draws(self._roots)
        #: Whether it reads positions along `...`, and needs those of a rank to be in one run.
        self.counts_rows = bool(users) and not self._has_gaps
        self.ops: list[Op] = []

    def _can_be_partial(self, value: Expr, word: str) -> bool:
        """Narrow types would lose too much in each term, and gloo cannot add all of them."""
        kind, words = self._program.typer.kind_of(value), self._frame.words(word)
        if "" in words and kind == self._kind:
            words |= {dtype.name for dtype in self._op.all_dtypes if dtype.kind == kind}
        if kind == Kind.INTEGER:
            return words <= {"", "int32", "int64"}
        return kind == Kind.FLOATING and not any(each.startswith("float8") for each in words)

    def _shards(self, axes: Set[str], leaves: Leaves) -> Shards:
        return Shards(self._program, self._roots, axes, leaves, has_gaps=self._has_gaps)

    def _is_unchanged(self, axes: Set[str]) -> bool:
        local = self._shards(axes, Leaves(self._frame.inputs)).local
        return self._required.isdisjoint(axes) and all(local[root] is root for root in self._roots)

    def _merged(self, axis: str) -> list[Part]:
        self._shards({axis}, leaves := Leaves(self._frame.inputs))
        return [*leaves.parts.values()]

    def _stores_a_product(self, axis: str) -> bool:
        """Whether a stage would hand on a product that may be larger than all the op's tensors."""
        tensors = [*self._frame.inputs.values(), *self._frame.outputs.values()]
        return any(
            after_products([part.local]) and not any(map(part.local.axes.issubset, tensors))
            for part in self._merged(axis)
        )

    def _tied_to_products(self) -> set[str]:
        """Each stage has its own blocks, and so would not find the same bits for a tie."""
        outputs = self._program.outputs
        extremes = (node for node in after_products(outputs) if node.op in EXTREMES)
        return {axis for node in extremes if tied_values(outputs, [node]) for axis in node.over}

    def _stored(self, name: str) -> Stored:
        part = self._leaves.parts[name]
        pattern = pattern_of(self._frame.ordered((part.partner or part.local).axes))
        return Stored(name, part.local, pattern, word_for(part.kind, self._program))

    def _finals(self, shards: Shards) -> Iterator[Stored]:
        values = map(shards.local.__getitem__, self._program.outputs)
        yield from final_outputs(self._op, self._program, values)
        taken = {*self._op.passable, *self._op.outputs_by_name}
        for used in self._indices:
            pattern = pattern_of(self._frame.ordered(used.is_wrong.axes | used.position.axes))
            for wanted, value, word in (
                ("is_wrong", used.is_wrong, "bool"),
                ("position", used.position, "int64"),
            ):
                taken.add(name := unused_name(wanted, taken))
                yield Stored(name, shards.local[value], pattern, word)

    def _needs(self, *values: Expr) -> tuple[str, ...]:
        read, parts = leaf_names(values, INPUT), self._leaves.parts
        states = {parts[name].local for name in read & parts.keys()}
        return tuple(name for name in parts if name in read or parts[name].partner in states)

    def _needs_of(self, name: str) -> tuple[str, ...]:
        part = self._leaves.parts[name]
        return *self._needs(part.partner or part.local), *part.ranked[:1]

    def _levels(self, finals: Sequence[Stored]) -> list[list[str]]:
        """Return the names of the merged values, by the first stage that can compute them."""
        parts, depths = self._leaves.parts, dict[str, int]()
        used = set(self._needs(*(each.value for each in finals)))
        for name in reversed(parts):
            used.update(self._needs_of(name) if name in used else ())
        for name in filter(used.__contains__, parts):
            depths[name] = max((depths[n] + 1 for n in self._needs_of(name)), default=0)
        return [[n for n in depths if depths[n] == at] for at in sorted(set(depths.values()))]

    def _row_value(self, stored: Stored) -> RowValue:
        part = self._leaves.parts[stored.name]
        over, needs = self._frame.ordered(part.over), self._needs_of(stored.name)
        is_float = part.kind == Kind.FLOATING
        axes = stored.pattern.axes
        return RowValue(
            stored.name, axes, part.merge, over, needs, is_float, part.side, part.ranked
        )

    def _with_stages(self, staging: Staging, shards: Shards) -> Staging | None:
        """None if a stage would pass the limits of an op."""
        finals = list(self._finals(shards))
        levels = [list(map(self._stored, level)) for level in self._levels(finals)]
        stored = [each for level in (*levels, finals) for each in level]
        read = leaf_names(tuple(each.value for each in stored), ATTRIBUTE)
        facts = {name: fact for name, fact in self._leaves.facts.items() if name in read}
        size = len(self._op.arguments) + len(stored) + len(facts)
        if size > MAX_ARGUMENTS or len(f"_stage99_{self._op.name}") > LONGEST_NAME:
            return None
        kinds = {k: Kind.BOOL if v[0] == "is_first" else Kind.INTEGER for k, v in facts.items()}
        named = self._program.names.items()
        names = {shards.local[node]: name for node, name in named if node in shards.local}
        maker, stages, takes = StageMaker(self._op, self._kind, kinds, names), [], list[Stored]()
        for gives in (*levels, finals):
            numbered = (f"_stage{number}_{self._op.name}" for number in count(1))
            self._names.add(name := next(each for each in numbered if each not in self._names))
            self.ops.append(maker.stage(name, takes, gives))
            stages.append(Stage(name, () if gives is finals else (*map(self._row_value, gives),)))
            takes += gives
        return replace(staging, stages=tuple(stages), facts=tuple(facts.values()))

    def staging(self, axes: Set[str]) -> Staging | None:
        shards = self._shards(axes, self._leaves)
        local = shards.local
        results = tuple(
            Result(self._needs(local[each]), self._frame.ordered(shards.partial(each)))
            for each in self._program.outputs
        )
        staging = Staging(self._kind.label, self._frame.ordered(axes), results)
        if self._is_unchanged(axes):
            return staging
        checks = []
        for each in self._indices:
            needs = self._needs(local[each.is_wrong], local[each.position])
            checks.append(IndexCheck(each.axis, each.subject, needs))
        return self._with_stages(replace(staging, checks=tuple(checks)), shards)

    def splittable_axes(self) -> list[str]:
        dims = (item for each in self._axes.patterns for item in each.items)
        fast = {axis for dim in dims if isinstance(dim, Size) for axis in dim.fast_axes}
        whole = fast.union(
            self._sizes, axes_in_role(Role.WHOLE, self._roots), self._tied_to_products()
        )
        # A `Scalar` of an axis's name is its size if it is an integer, but is read as a number.
        whole |= {name for name, kind in self._kernel.attributes.items() if kind is None}
        given = {axis for axes in self._frame.inputs.values() for axis in axes}
        return [axis for axis in self._frame.ordered(given - whole) if not axis.isdigit()]

    def stagings(self, *, with_stages: bool) -> Iterator[Staging]:
        """Yield the op's own kernel, one with no all-reduce, one that hands on no large product,
        and then one for all axes."""
        axes, plain = self.splittable_axes(), set[str]()
        for axis in axes:
            plain |= {axis} if self._is_unchanged(plain | {axis}) else set()
        tiers = [plain]
        # A selection may have left this class no dtype.
        if with_stages and any(dtype.kind == self._kind for dtype in self._op.all_dtypes):
            tiers.append(plain.union(axis for axis in axes if not self._merged(axis)))
            tiers += {axis for axis in axes if not self._stores_a_product(axis)}, set(axes)
        yield from filter(None, map(self.staging, dict.fromkeys(map(frozenset, tiers))))
