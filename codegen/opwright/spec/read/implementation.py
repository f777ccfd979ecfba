"""Reads how an entry is computed: its `kernel` or `invoke`, and its `infer_meta`."""

from dataclasses import replace

from opwright.axes.model import axis_names
from opwright.base.names import KEY
from opwright.compiler.forms.leaves import INPUT
from opwright.compiler.kernel import FormulaKernel
from opwright.compiler.syntax.form_calls import NeedsAxesError
from opwright.compiler.syntax.totals import NeedsListAxesError
from opwright.diagnostics import MistakeError, Reporter, Text
from opwright.spec import keys
from opwright.spec.link.backward_shapes import axes_for_formula, broadcasts_by_position
from opwright.spec.link.keyed import taking_key
from opwright.spec.model import Backward, HandWritten, InferMeta, Op, elementwise_frame
from opwright.spec.read.callees import scope_of
from opwright.spec.read.choices import with_forward_choices, with_implied_choices
from opwright.spec.read.definitions import Sources
from opwright.spec.read.dtype_lists import read_dtypes
from opwright.spec.read.formula_axes import frame_of, read_formula_axes, with_needs_of
from opwright.spec.read.formula_checks import check_optionals
from opwright.spec.read.formulas import read_formula_kernel
from opwright.spec.read.hand_written import KernelReader, select_by_data_type
from opwright.spec.read.infer_meta import check_func_exists, read_infer_meta
from opwright.spec.read.lists import check_totals, implied_axes
from opwright.spec.read.siblings import Siblings, linked
from opwright.spec.read.spmd_rules import read_spmd_rule
from opwright.spec.syntax.calls import check_operands, own_arguments, parse_call, read_param
from opwright.spec.syntax.fields import Fields
from opwright.spec.syntax.sizes import check_sizes_are_used

_HAND_WRITTEN = ("func", "launcher", "python", "python_in_place", "replay", "strided")
_WHAT_A_KERNEL_TAKES = ("sum_over", "replicate", "split", "multipliers", "dynamic")


def _required_axes(forward: Op, backward: Backward | None, entry: Op) -> InferMeta:
    if backward and (rule := axes_for_formula(forward, backward)):
        return rule
    message = f"the axes of `{entry.name}` do not follow from those of its forward"
    hint = "check its `forward` and its arguments, or give it `infer_meta.axes` of its own"
    raise MistakeError("bad-axes", message, entry.span, hint)


class ImplementationReader:
    def __init__(self, entry: Fields, sources: Sources, siblings: Siblings) -> None:
        self._entry = entry
        self._siblings = siblings
        self._sources = sources
        self._reporter = entry.reporter
        # A misspelt key has been reported, and is probably the one that seems to be missing.
        self._is_doubtful = not entry.is_whole()
        self._has_formula = False

    def _section(self, key: str) -> Fields:
        self._is_doubtful |= not self._entry.section(key).is_whole()
        return self._entry.section(key)

    def _refuse_beside(self, chosen: str, given: dict[str, Text], *others: str) -> None:
        for key in others:
            if key in given:
                message = f"`{key}` cannot be combined with `{chosen}`"
                is_needless = chosen == "expr" and key in _WHAT_A_KERNEL_TAKES
                hint = f"remove `{key}`: a formula needs none" if is_needless else "remove one"
                self._reporter.error("conflicting-keys", message, given[key].span, hint)

    def _formula(self, section: Fields, op: Op) -> Op:
        given = {**self._entry.keys, **section.keys}
        self._refuse_beside("expr", given, "invoke", "view", "uses", *_HAND_WRITTEN)
        with self._reporter.attempt():
            read_param(section.nodes.get("param"), op)
            select_by_data_type(HandWritten(), section, op)
        meta, forward = self._section("infer_meta"), self._siblings.forward_of(op)
        backward = linked(forward, op) if forward else None
        # An argument that is optional in the forward may be None here too.
        op = with_forward_choices(backward.op if backward else op, forward)
        if text := meta.text("axes"):
            self._refuse_beside("axes", meta.keys, "func")
            return self._with_formula(section, op, read_formula_axes(text, meta, op), text)
        if forward and forward.formula and forward.infer_meta:
            return self._with_formula(section, op, _required_axes(forward, backward, op))
        if forward and backward and forward.infer_meta and forward.infer_meta.axes:
            return self._beside_hand_written(section, op, forward, backward)
        try:
            return self._with_formula(section, op, None)
        except NeedsListAxesError:
            return self._with_formula(section, op, implied_axes(op.over_lists or op))
        except NeedsAxesError:
            if forward and not forward.is_runnable and self._reporter.error_count:
                return op  # the axes were lost with the forward's mistake
            raise

    def _beside_hand_written(self, section: Fields, op: Op, forward: Op, backward: Backward) -> Op:
        """The formula has the forward's axes. It stays elementwise where that means the same."""
        assert forward.infer_meta and forward.infer_meta.axes
        try:
            elementwise = self._with_formula(section, op, None)
        except NeedsAxesError:
            return self._with_formula(section, op, _required_axes(forward, backward, op))
        if not elementwise.formula or broadcasts_by_position(forward, backward):
            return elementwise
        summed = frozenset(axis_names(forward.infer_meta.axes.outputs))
        return self._with_formula(section, op, _required_axes(forward, backward, op), None, summed)

    def _with_formula(
        self,
        section: Fields,
        op: Op,
        rule: InferMeta | None,
        text: Text | None = None,
        summed: frozenset[str] = frozenset(),
    ) -> Op:
        frame = frame_of(op, rule) if rule else elementwise_frame(op)
        scope = replace(scope_of(op, frame), summed=summed, sizes=rule.sizes if rule else {})
        kernel = read_formula_kernel(section, op, scope, self._siblings)
        if kernel is None:
            return op
        self._check_unbuffered_are_unread(kernel)
        if op.over_lists:
            check_totals(op.over_lists, kernel)
        optional = {each.name for each in op.arguments if each.optional}
        check_optionals(op, kernel, optional - self._siblings.gradient_arguments(op))
        op = with_implied_choices(op, kernel, self._siblings.forward_of(op))
        op = replace(op, kernel=kernel, infer_meta=rule and with_needs_of(kernel, rule, op, text))
        return taking_key(op, section.nodes["expr"].span) if KEY in kernel.frame.inputs else op

    def _check_unbuffered_are_unread(self, kernel: FormulaKernel) -> None:
        for name in self._entry.texts("no_need_buffer"):
            if name.value in kernel.names(INPUT):
                message = f"the formula reads `{name.value}`, whose values would not be kept"
                hint = "remove it from `no_need_buffer`"
                self._reporter.error("conflicting-keys", message, name.span, hint)

    def _invoke(self, text: Text, section: Fields, op: Op) -> HandWritten:
        self._refuse_beside("invoke", section.keys, "dtypes", "param", *_HAND_WRITTEN)
        call = parse_call(text, op)
        if not call.is_library_op:  # those are checked once all entries are known
            check_operands([*call.arguments, *(value for _, value in call.keywords)], op)
        if not (call.is_library_op or "::" in call.target.value):
            keywords = [name.value for name, _ in call.keywords]
            if not self._sources.python_function(call.target, len(call.arguments), keywords):
                return HandWritten()
        kernel = HandWritten(param=own_arguments(op), invoke=call)
        return select_by_data_type(kernel, section, op)

    def check_without_signature(self) -> None:
        """What can still be checked of an entry whose signature could not be read."""
        with self._reporter.attempt():
            read_dtypes(self._section("kernel"), keys.PYTHON_DEVICES)
        with self._reporter.attempt():
            read_spmd_rule(self._section("infer_meta"), None, self._sources)

    def kernel(self, op: Op) -> Op:
        section = self._section("kernel")
        self._has_formula = "expr" in section
        if self._has_formula:
            return self._formula(section, op)
        if call := self._entry.text("invoke"):
            kernel = self._invoke(call, section, op)
        elif any(key in section for key in ("func", "launcher", "python")):
            if "launcher" in section:
                self._refuse_beside("launcher", section.keys, "func", "param")
                self._refuse_beside("launcher", self._entry.keys, "view")
            kernel = KernelReader(section, op, self._sources).read()
        else:
            if not self._is_doubtful:
                message = f"`{op.name}` has no kernel"
                hint = "add `invoke`, or `kernel :` with an `expr`, a `func` or a `python`"
                self._reporter.missing("missing-kernel", message, op.span, hint)
            return op
        # The name of a derived op is not known yet. Its forward brings it along.
        uses = section.among("uses", self._siblings.names, "an entry of this library")
        return replace(op, kernel=replace(kernel, uses=uses))

    def infer_meta(self, op: Op) -> Op:
        section = self._section("infer_meta")
        with self._reporter.attempt():
            rule = read_spmd_rule(section, op if op.is_runnable else None, self._sources)
            op = replace(op, spmd_rule=rule)
        if self._has_formula:
            # A formula implies its shapes, so a `func` beside it is only a remark.
            self._refuse_beside("expr", section.keys, *_WHAT_A_KERNEL_TAKES)
            for key in ("dtypes", "sizes"):
                if key in section and "axes" not in section:
                    message, hint = f"`{key}` needs `axes`", 'add them, as in `axes : "... -> ..."`'
                    self._reporter.error("conflicting-keys", message, section.keys[key].span, hint)
            read_param(section.nodes.get("param"), op)
            if func := section.text("func"):
                check_func_exists(func, self._sources)
            if "axes" in section:
                check_sizes_are_used(section, op)
            return op
        found = read_infer_meta(section, op, self._sources)
        has_rule = self._is_doubtful or not section.keys.keys().isdisjoint({"axes", "func"})
        if op.needs_infer_meta and not (has_rule or op.declared_outputs):
            found = InferMeta()
        elif op.needs_infer_meta and not (has_rule or op.is_backward):
            report_missing_infer_meta(op, self._reporter)
        # A CUDA graph would keep the sizes of the call that it recorded.
        capturable = op.capturable and not (found and found.dynamic)
        op = replace(op, infer_meta=found, capturable=capturable)
        with self._reporter.attempt():
            check_sizes_are_used(section, op)
        return op


def report_missing_infer_meta(op: Op, reporter: Reporter) -> None:
    message = f"nothing gives the shapes of the outputs of `{op.name}`"
    hint = 'add `infer_meta :` with a `func`, or with axes, as in `axes : "... n -> ... n"`'
    reporter.missing("missing-infer-meta", message, op.span, hint)
