"""Cuts a formula with totals, such as `sum(g * g, over=list)`, into private formulas with none.

Each level of nested totals has a formula over lists, which gives the terms of each position. One
more gives the lists that the op returns or writes, and one gives its single tensors. Each takes the
totals before it as 0-d tensors. runtime/calling/totals.py calls them in turn.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from opwright.axes.model import Axes, Pattern
from opwright.base.names import TOTALS, unused_name
from opwright.base.types import TENSOR, Family, Type
from opwright.compiler.checks.emptiness import filled_axes
from opwright.compiler.forms import functions as fn
from opwright.compiler.forms.leaves import constant, size, tensor
from opwright.compiler.forms.reductions import Reducer
from opwright.compiler.ir.expr import Expr, Kind, postorder, substitute
from opwright.compiler.kernel import build_kernel
from opwright.compiler.syntax.scope import Formula
from opwright.compiler.syntax.totals import TOTAL
from opwright.diagnostics import Text
from opwright.spec.model import Argument, HandWritten, InferMeta, Invocation, Op, Operand, Output
from opwright.spec.read.spmd_rules import INVOKED
from opwright.spec.read.writes import with_state
from opwright.spec.syntax.calls import own_arguments

_SCALAR, _LIST = Pattern(()), Type.of(Family.TENSOR, True)
#: Gives the values of a part from the whole formula.
_Pick = Callable[[Formula], Sequence[Expr]]


def _totals_in(roots: Sequence[Expr]) -> dict[object, Expr]:
    return {node.value: node for node in postorder(roots) if node.op is TOTAL}


class _Cutter:
    def __init__(self, whole: Op) -> None:
        assert whole.over_lists and whole.formula and whole.infer_meta and whole.infer_meta.axes
        self._whole, self._entry, self._rule = whole, whole.over_lists, whole.infer_meta
        self._kernel = kernel = whole.formula
        names = [*kernel.frame.inputs, *kernel.frame.outputs]
        self._patterns = dict(zip(names, whole.infer_meta.axes.patterns, strict=True))
        self._program = program = kernel.programs[Kind.FLOATING]
        #: The totals, by their places in the text, in the order in which they are computed.
        self._levels: dict[object, int] = {}
        nodes = _totals_in(kernel.formulas[Kind.FLOATING].outputs)
        for place, node in nodes.items():
            self._levels[place] = (
                max(map(self._levels.__getitem__, _totals_in(node.args)), default=0) + 1
            )
        self._nodes = {place: nodes[place] for place in sorted(nodes, key=self._levels.__getitem__)}
        self._kinds = {p: program.typer.kind_of(program.typer.lower(n)) for p, n in nodes.items()}
        taken = {*whole.passable, *whole.outputs_by_name}
        self._names = {p: unused_name(f"total_{at}", taken) for at, p in enumerate(self._nodes)}

    def _words(self, place: object, *, is_output: bool) -> tuple[str, ...]:
        if self._kinds[place] < Kind.FLOATING:
            return ("bool" if self._kinds[place] == Kind.BOOL else "int64",)
        if self._program.needs_double:
            return ("float64",)
        return ("accumulate",) if is_output else ("float32", "float64")

    def _term(self, total: Expr) -> Expr:
        """An empty tensor has no extreme, but may stand in a list."""
        (term,), kind = total.args, self._kinds[total.value]
        if isinstance(reducer := term.op, Reducer) and reducer.needs_a_term and kind > Kind.BOOL:
            for axis in total.args[0].over:
                term = fn.WHERE(fn.EQUAL(size(axis), constant(0)), reducer.nothing(kind), term)
        return term

    def _cut(self, formulas: Mapping[Kind, Formula], pick: _Pick) -> dict[Kind, Formula]:
        old = formulas[Kind.FLOATING]
        leaves = {n: tensor(self._names[p], ()) for p, n in _totals_in(old.outputs).items()}
        outputs = tuple(substitute(each, leaves) for each in pick(old))
        names = {substitute(node, leaves): name for node, name in old.names.items()}
        names = {node: name for node, name in names.items() if node.args}
        return {Kind.FLOATING: replace(old, outputs=outputs, names=names, reread=frozenset())}

    def _part(
        self, word: str, outputs: Sequence[Output], pick: _Pick, level: int, *, is_single: bool
    ) -> Op:
        """It takes the totals below `level`. If it `is_single`, all its tensors are 0-d."""
        whole, old, span = self._whole, self._kernel, self._whole.span
        known = [place for place in self._nodes if self._levels[place] < level]
        totals = tuple(Argument(self._names[place], TENSOR, span) for place in known)
        own = self._single_arguments() if is_single else whole.arguments
        arguments = (*(replace(each, default=None) for each in own), *totals)
        inputs = {
            each.name: _SCALAR if is_single else self._patterns.get(each.name, _SCALAR)
            for each in arguments
            if each.is_tensor
        }
        results = {each.name: self._patterns.get(each.name, _SCALAR) for each in outputs}
        patterns = inputs | results
        listed = {n: self._words(p, is_output=p not in known) for p, n in self._names.items()}

        def kept(given: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
            return {name: words for name, words in {**given, **listed}.items() if name in patterns}

        frame = replace(
            old.frame,
            inputs={name: each.axes for name, each in inputs.items()},
            outputs={name: each.axes for name, each in results.items()},
            dtypes=kept(old.frame.dtypes),
            dims={name: each.dims for name, each in patterns.items()},
        )
        rule = replace(
            self._rule, tails={o: t for o, t in self._rule.tails.items() if o in results}
        )
        formulas = self._cut(old.formulas, pick)
        if is_single:  # the other parts have checked the call
            frame, rule = replace(frame, counts={}, unplaced=()), InferMeta()
            formulas = {k: replace(each, requirements=()) for k, each in formulas.items()}
        attributes = {a.name: old.attributes[a.name] for a in own if a.name in old.attributes}
        kernel = replace(
            build_kernel(formulas, attributes, old.dtypes, frame),
            coverings=() if is_single else old.coverings,
            with_rules=(rules := old.with_rules) and (lambda seen: self._cut(rules(seen), pick)),
        )
        axes = Axes(tuple(inputs.values()), tuple(results.values()))
        inplace = {o: name for o, name in whole.inplace.items() if o in results and whole.mutates}
        declared = kernel.programs[Kind.FLOATING].output_kinds[: len(outputs) - len(inplace)]
        part = Op(
            f"_{word}_of_{whole.name.rstrip('_')}",
            span,
            arguments,
            tuple(outputs),
            kernel,
            replace(rule, axes=axes, dtypes=kept(self._rule.dtypes), filled=filled_axes(kernel)),
            public=False,
            inplace=inplace,
            mutates=tuple(inplace.values()),
            backward_name=whole.backward_name if Kind.FLOATING in declared else None,
        )
        if is_single:
            return part
        arguments = (*(replace(each, default=None) for each in self._entry.arguments), *totals)
        lists = tuple(replace(each, type=_LIST) for each in outputs)
        entry = replace(
            part, arguments=arguments, outputs=lists, kernel=HandWritten(), infer_meta=None
        )
        return replace(with_state(part), over_lists=entry)

    def _single_arguments(self) -> list[Argument]:
        """Return all but the lists of numbers. A list of tensors that is empty becomes None."""
        return [
            replace(own, optional=own.optional or given.type.is_list)
            for own, given in zip(self._whole.arguments, self._entry.arguments, strict=True)
            if own.is_tensor or not given.type.is_sequence
        ]

    def _terms(self, level: int) -> Op:
        places = [place for place in self._nodes if self._levels[place] == level]

        def pick(formula: Formula) -> list[Expr]:
            return [self._term(_totals_in(formula.outputs)[place]) for place in places]

        outputs = [Output(self._names[place], TENSOR, self._whole.span) for place in places]
        word = "terms" if level == 1 else f"terms{level}"
        return self._part(word, outputs, pick, level, is_single=False)

    def _outputs(self, *, is_single: bool) -> Op | None:
        given = self._entry.outputs
        indices = [at for at, each in enumerate(given) if each.type.is_list != is_single]
        if not indices:
            return None
        return self._part(
            "singles" if is_single else "lists",
            [self._whole.outputs[at] for at in indices],
            lambda formula: [formula.outputs[at] for at in indices],
            max(self._levels.values()) + 1,
            is_single=is_single,
        )

    def ops(self) -> list[Op]:
        entry, span = self._entry, self._whole.span
        terms = list(map(self._terms, sorted(set(self._levels.values()))))
        lists, singles = self._outputs(is_single=False), self._outputs(is_single=True)
        merges = {self._names[p]: (n.text, self._kinds[p].label) for p, n in self._nodes.items()}
        taken = {each.name for each in self._single_arguments()}
        unread = {a.name for a in entry.tensors if a.type.is_list or self._patterns[a.name].axes}
        plan: dict[str, Operand] = {
            "terms": tuple((op.name, *map(merges.__getitem__, op.outputs_by_name)) for op in terms),
            "lists": lists.name if lists else "",
            "singles": singles.name if singles else "",
            "passed": tuple(
                (at, a.name in unread) for at, a in enumerate(entry.arguments) if a.name in taken
            ),
            "gives_lists": tuple(each.type.is_list for each in entry.declared_outputs),
        }
        keywords = tuple((Text(key, span), value) for key, value in plan.items())
        parts = [*terms, *filter(None, [lists, singles])]
        kernel = HandWritten(
            invoke=Invocation(Text(TOTALS, span), own_arguments(entry), keywords),
            uses=tuple(each.name for each in parts),
        )
        declared = replace(
            entry,
            outputs=tuple(replace(each, optional=False) for each in entry.outputs),
            kernel=kernel,
            spmd_rule=INVOKED,
            traits=self._whole.traits,
            backward_name=None,
            uncut=self._whole,
        )
        return [declared, *parts]


def cut_at_totals(op: Op) -> list[Op]:
    """Return the op that the entry declares, and then its parts. Most ops stay as they are."""
    return _Cutter(op).ops() if op.formula and op.formula.nodes(TOTAL) else [op]
