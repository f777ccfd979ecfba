"""Reads the calls of an fx graph alike, whether Dynamo or `torch.export` made it."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .library import ops

_ATEN = torch.ops.aten
_PYTHON_NAMES: dict[object, str] = {
    **dict.fromkeys((torch.matmul, torch.mm, operator.matmul), "matmul"),
    **dict.fromkeys((torch.add, operator.add, operator.iadd), "add"),
    torch.nn.functional.linear: "linear",
}
_ALIASES = {
    "mm": "matmul",
    **dict.fromkeys(("to", "_to_copy", "float", "double", "half", "bfloat16"), "cast"),
    **dict.fromkeys(("size", "sym_size", "sym_numel", "_assert_tensor_metadata"), "metadata"),
}


def _callee(node: Node) -> tuple[Any, str]:
    called = getattr(node.target, "overloadpacket", node.target)
    return called, str(called) if node.op == "call_method" else getattr(called, "__name__", "")


def name_of(node: object) -> str:
    """What a node calls, out of place, if that is an op of this library or of torch."""
    if not isinstance(node, Node):
        return ""
    called, name = _callee(node)
    is_op = name and any(getattr(space, name, None) is called for space in (ops, _ATEN))
    if not (is_op or node.op == "call_method"):
        name = _PYTHON_NAMES.get(called, "")
    name = name.removesuffix("_")
    return _ALIASES.get(name, name)


def written_by(node: Node) -> Any:
    """The argument that it may overwrite, or None."""
    called, name = _callee(node)
    is_operator = called is getattr(operator, name, None) and name.startswith(("i", "set"))
    writes = is_operator or name.endswith("_") or node.kwargs.get("inplace")
    return node.kwargs.get("out") or (node.args[0] if writes and node.args else None)


def follow_write(node: Node) -> None:
    """Has what comes after an in-place call use its result, as `torch.export` does."""
    if isinstance(target := written_by(node), Node):
        for user in [each for each in target.users if each > node]:
            user.replace_input_with(target, node)


def argument(node: Node, position: int, *names: str, default: Any = None) -> Any:
    if position < len(node.args):
        return node.args[position]
    return next((node.kwargs[name] for name in names if name in node.kwargs), default)


def readers(node: Node) -> list[Node]:
    """The users that need its values."""
    return [user for user in node.users if name_of(user) != "metadata"]


def _value_key(node: Node) -> str:
    return "example_value" if "example_value" in node.meta else "val"


def value_of(node: object) -> Tensor | None:
    """The fake tensor that tracing left on a node."""
    value = node.meta.get(_value_key(node)) if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def shares_memory(first: object, second: object) -> bool:
    one, other = value_of(first), value_of(second)
    return (
        one is not None and other is not None and one.untyped_storage() is other.untyped_storage()
    )


def insert_before(
    place: Node, target: Callable[..., Any], arguments: tuple[Any, ...], value: object
) -> Node:
    with place.graph.inserting_before(place):
        node = place.graph.call_function(target, arguments)
    node.meta = {key: each for key, each in place.meta.items() if key != "tensor_meta"}
    node.meta[_value_key(place)] = value
    return node


def replace(old: Node, new: Node) -> None:
    """`new` takes over the name too, by which an exported program knows its outputs."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    new.name = old.name
