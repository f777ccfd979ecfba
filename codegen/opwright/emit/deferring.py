"""Which attributes compiled code can pass as 0-d tensors, so that new values need no compile.

torch makes an input of a float only where it meets plain arithmetic, and compiles any other use
again.
"""

from opwright.axes.model import Conditional
from opwright.base.types import Family
from opwright.emit.requirements import attributes_tested_with_sizes
from opwright.spec.model import Op, Reference


def _shaping(op: Op) -> set[str]:
    """Return the attributes whose values the shapes may depend on."""
    if not (rule := op.infer_meta):
        return set()
    if rule.axes:
        items = (item for pattern in rule.axes.patterns for item in pattern.walk())
        found = {item.test.argument for item in items if isinstance(item, Conditional)}
        found |= attributes_tested_with_sizes(op)
        return found | {each.name for each in rule.counts.values() if isinstance(each, Reference)}
    passed = {each.name for each in rule.param if isinstance(each, Reference)}
    is_built_in = ":" not in (rule.func or "")  # those read no `float`
    return {n for n in passed if not (is_built_in and op.passable[n].type.single is Family.FLOAT)}


def _own(op: Op) -> set[str]:
    is_composite = op.views or op.keyed or (op.invoke and not op.backward)
    has_device = any(each.type.family is Family.DEVICE for each in op.arguments)
    has_tensor = any(not each.type.is_list for each in op.kernel_owner.tensors)
    if is_composite or has_device or op.has_side_effects or not (has_tensor and op.is_runnable):
        return set()
    numbers = (each for each in op.arguments if each.type.single in (Family.FLOAT, Family.NUMBER))
    return {each.name for each in numbers} - _shaping(op.kernel_owner)


def deferrable(op: Op) -> set[str]:
    """A backward is compiled with its forward, so it must take the same ones as tensors."""
    names, owner = _own(op), op.kernel_owner
    if names and (backward := owner.backward) and not op.is_backward:
        taken = _own(backward.op)
        names -= {name for name, own in backward.passed_inputs(owner).items() if own not in taken}
    return names
