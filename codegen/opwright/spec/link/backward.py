"""Matches a backward entry with its forward op."""

from collections.abc import Sequence
from dataclasses import replace

from opwright.compiler.forms.leaves import ATTRIBUTE, MATCHES
from opwright.compiler.passes.derive import differentiable_inputs
from opwright.diagnostics import MistakeError, Reporter, Text, suggest
from opwright.spec.model import Argument, Backward, Forward, Gradient, Op, Origin, Output, Part
from opwright.spec.syntax.fields import unknown_name


def _check_types(written: Part, actual: Part) -> None:
    ours, theirs = written.type, actual.type
    if (ours.single, ours.family, ours.is_list) != (theirs.single, theirs.family, theirs.is_list):
        message = f"`{written.name}` has type `{ours}` here, but `{theirs}` in the forward"
        hint, related = f"write `{theirs}`", (actual.span, "declared here")
        raise MistakeError("forward-mismatch", message, written.span, hint, related)


def _check_positions(name: Text, written: Sequence[Part], actual: Sequence[Part]) -> None:
    if len(written) != len(actual):
        message = f"`forward` lists {len(written)} where `{name.value}` has {len(actual)}"
        hint = f"it matches by position: ({', '.join(f'{p.type} {p.name}' for p in actual)})"
        last = written[-1] if written else name
        raise MistakeError("forward-mismatch", message, last.span, hint)
    actual_names = [part.name for part in actual]
    reordered = sorted(part.name for part in written) == sorted(actual_names)
    for ours, theirs in zip(written, actual, strict=True):
        _check_types(ours, theirs)
        if reordered and ours.name != theirs.name:
            message = f"`{ours.name}` stands where `{name.value}` has `{theirs.name}`"
            hint = f"`forward` matches by position, so keep the order {', '.join(actual_names)}"
            related = (theirs.span, "declared here")
            raise MistakeError("forward-mismatch", message, ours.span, hint, related)


def _origin(argument: Argument, forward: Forward, entry: Op) -> Origin:
    choices: dict[str, tuple[Origin, Part]] = {}
    for index, output in enumerate(forward.outputs):
        choices[f"{output.name}_grad"] = (Origin("output_grad", index), output)
    for index, output in enumerate(forward.outputs):
        choices[output.name] = (Origin("output", index), output)
    for index, given in enumerate(forward.arguments):
        choices[given.name] = (Origin("input", index), given)
    if argument.name in choices:
        origin, part = choices[argument.name]
        _check_types(argument, part)
        return origin
    if argument.default is not None:
        return Origin("default")
    message = f"`{entry.name}` needs `{argument.name}`, which `{forward.op.value}` lacks"
    parts = {name: part for name, (_, part) in choices.items()}
    raise unknown_name("unknown-argument", message, Text(argument.name, argument.span), parts)


def _differentiated(output: Output, forward: Forward) -> int:
    inputs = {f"{each.name}_grad": each for each in forward.arguments if each.is_tensor}
    if output.name not in inputs:
        message = f"`{output.name}` is not the gradient of an input of `{forward.op.value}`"
        raise unknown_name("unknown-gradient", message, Text(output.name, output.span), inputs)
    _check_types(output, inputs[output.name])
    return forward.arguments.index(inputs[output.name])


def _constant_inputs(op: Op, with_gradient: Sequence[int]) -> frozenset[int]:
    others = {i for i, each in enumerate(op.arguments) if each.is_tensor} - set(with_gradient)
    if not (others and op.formula and op.is_elementwise):
        return frozenset()
    programs = op.formula.differentiable_programs.values()
    varying = {name for program in programs for name in differentiable_inputs(program)}
    return frozenset(index for index in others if op.arguments[index].name not in varying)


def _check_defaults_hide_nothing(entry: Op, origins: Sequence[Origin], reporter: Reporter) -> None:
    """A misspelt attribute with a default would silently stop following the forward's value."""
    assert entry.forward
    passed = {origin.index for origin in origins if origin.of == "input"}
    dropped = [
        argument.name
        for index, argument in enumerate(entry.forward.arguments)
        if not argument.is_tensor and index not in passed
    ]
    read = entry.formula.names(ATTRIBUTE, MATCHES) if entry.formula else set()
    for argument, origin in zip(entry.arguments, origins, strict=True):
        if origin.of == "default" and dropped and argument.name in read:
            message = f"`{argument.name}` is not in the forward, so it always has its default"
            hint = suggest(argument.name, dropped)
            reporter.warning("unknown-argument", message, argument.span, hint)


def _may_be_absent(op: Op, origin: Origin) -> bool:
    if origin.of == "input":
        return op.arguments[origin.index].optional
    return origin.of != "default" and not op.formula and op.outputs[origin.index].optional


def link(op: Op | None, entry: Op, reporter: Reporter) -> Backward | None:
    """None if there is a mistake, which has been reported. With no `op`, it only checks."""
    forward, errors_before = entry.forward, reporter.error_count
    assert forward
    if op:
        with reporter.attempt():
            _check_positions(forward.op, forward.arguments, op.declared_arguments)
        with reporter.attempt():
            _check_positions(forward.op, forward.outputs, op.declared_outputs)
    # After a mistake in `forward`, a name that it lacks or a type that it has may be that one.
    if reporter.error_count > errors_before:
        return None
    origins, inputs = [], []
    for argument in entry.arguments:
        with reporter.attempt():
            origins.append(_origin(argument, forward, entry))
    for output in entry.outputs:
        with reporter.attempt():
            inputs.append(_differentiated(output, forward))
    if op is None or reporter.error_count > errors_before:
        return None
    if not any(origin.of == "output_grad" for origin in origins):
        first = next((each.name for each in forward.outputs), "out")
        hint = f"add `Tensor {first}_grad` to its `args`"
        reporter.error("unknown-argument", f"`{entry.name}` takes no gradient", entry.span, hint)
        return None
    _check_defaults_hide_nothing(entry, origins, reporter)

    arguments = tuple(
        replace(argument, optional=argument.optional or _may_be_absent(op, origin))
        for argument, origin in zip(entry.arguments, origins, strict=True)
    )
    outputs = tuple(
        replace(output, optional=output.optional or op.arguments[index].optional)
        for output, index in zip(entry.outputs, inputs, strict=True)
    )
    # Its own backward entry may read any of these, so they are kept whichever gradient is wanted.
    needs = frozenset(tensor.name for tensor in entry.tensors) - entry.no_need_buffer
    return Backward(
        replace(entry, arguments=arguments, outputs=outputs),
        tuple(origins),
        tuple(Gradient(index, needs) for index in inputs),
        _constant_inputs(op, inputs),
    )
