"""Checks the keys that say how Paddle's own framework treats an op. Only `traits` is kept."""

import re
from collections.abc import Collection

from opwright.diagnostics import MistakeError, Text
from opwright.spec.keys import DATA_TRANSFORM
from opwright.spec.model import Op, Reference
from opwright.spec.read.hand_written import named_arguments
from opwright.spec.syntax.calls import parse_call
from opwright.spec.syntax.fields import Fields, check_known

_CLASSES = {
    "traits": (
        *("pir::SideEffectTrait", "pir::UnaryElementWiseTrait", "pir::BinaryElementWiseTrait"),
        *("paddle::dialect::ForwardOnlyTrait", "paddle::dialect::InplaceTrait"),
    ),
    "interfaces": (
        "paddle::dialect::InferSymbolicShapeInterface",
        "paddle::dialect::LayoutTransformationInterface",
        "paddle::dialect::InplaceTrait",
    ),
}
_CPP_NAME = re.compile(r"\w+(::\w+)*")


def _classes(entry: Fields, key: str) -> list[Text]:
    for name in (names := entry.texts(key)):
        if not _CPP_NAME.fullmatch(name.value):
            hint = f"write names such as `{_CLASSES[key][0]}`, with commas between them"
            raise MistakeError("bad-name", "this is not a C++ name", name.span, hint)
    return names


def read_paddle_keys(entry: Fields, op: Op) -> frozenset[str]:
    """Return the traits."""
    reporter = entry.reporter

    def check_all(names: list[Text], known: Collection[str], what: str) -> None:
        for name in names:
            # These keys have no effect, so a name that leads nowhere may be allowed.
            with reporter.attempt(is_missing=True):
                check_known(name, known, what)

    traits: list[Text] = []
    with reporter.attempt():
        check_all(traits := _classes(entry, "traits"), _CLASSES["traits"], "among the known traits")
        interfaces = _classes(entry, "interfaces")
        check_all(interfaces, _CLASSES["interfaces"], "among the known interfaces")
    with reporter.attempt():
        passed = parse_call(text, op).arguments if (text := entry.text("composite")) else ()
        names = [Text(each.name, each.span) for each in passed if isinstance(each, Reference)]
        check_all(names, {**op.passable, **op.outputs_by_name}, "a part of this op")
    with reporter.attempt():
        entry.text("support_dygraph_mode")
    for section, keys, known, what in (
        ("data_transform", DATA_TRANSFORM, op.passable, "an argument"),
        ("kernel", ("backend", "layout", "force_backend"), op.passable, "an argument"),
        ("infer_meta", ("local_shape", "global_shape"), op.outputs_by_name, "an output"),
    ):
        with reporter.attempt():
            for key in keys:
                check_all(named_arguments(entry.section(section), key), known, f"{what} of this op")
    return frozenset(name.value for name in traits)
