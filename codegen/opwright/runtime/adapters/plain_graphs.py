"""Records a function as a graph of torch's ops, which then costs what those ops cost by hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

_aten = torch.ops.aten
#: These do nothing if their result is laid out as their operand is.
_MOVES = ("view", "_unsafe_view", "expand", "permute", "slice", "alias", "clone", "_to_copy")


def _layout(node: Node) -> object:
    x = node.meta["val"]
    return (
        x.shape,
        [step for size, step in zip(x.shape, x.stride(), strict=True) if size != 1],
        x.dtype,
    )


def _name(node: Any) -> str:
    return str(getattr(getattr(node, "target", None), "_opname", ""))


def _constant(module: GraphModule, node: Node) -> Node | None:
    """Compute a 0-d tensor that no argument decides once, and not in each call."""
    is_fixed = all(each.op == "get_attr" for each in node.all_input_nodes)
    if not (_name(node) in ("scalar_tensor", "_to_copy") and is_fixed and callable(node.target)):
        return None
    given = torch.fx.map_arg(node.args, lambda each: getattr(module, str(each.target)))
    module.register_buffer(name := f"constant_{node.name}", node.target(*given, **node.kwargs))
    return module.graph.get_attr(name)


def _indexed(graph: Graph, node: Node) -> Node | None:
    """Index a table in place of gathering from its `expand`, whose gradient would be that large."""
    if not (_name(node) == "gather" and _name(node.args[0]) == "expand"):
        return None
    expanded, dim, position = node.args
    table = expanded.args[0]  # type: ignore[union-attr]
    while _name(table) == "expand":
        table = table.args[0]  # type: ignore[union-attr]
    x, indices = table.meta["val"], []  # type: ignore[union-attr]
    for at, size in enumerate(x.shape):
        steps = graph.call_function(_aten.arange.default, (size,), {"device": x.device})
        shape = [size if each == at else 1 for each in range(x.dim())]
        indices.append(
            position if at == dim else graph.call_function(_aten.view.default, (steps, shape))
        )
    return graph.call_function(_aten.index.Tensor, (table, indices))


def _extreme(node: Any) -> Node | None:
    """Drop the two `where`s that keep an infinite tangent out of a `maximum` or a `minimum`."""
    if _name(node) != "where" or _name(inner := node.args[2]) != "where":
        return None
    tied, tests = inner.args[2], (node.args[0], inner.args[0])
    order = {"maximum": ["gt", "lt"], "minimum": ["lt", "gt"]}.get(_name(tied))
    sides = node.args[1], inner.args[1]
    is_same = [*map(_name, tests)] == order and all(x.args == sides for x in (tied, *tests))
    return tied if is_same else None


def plain_graph(function: Callable[..., Any], *tensors: torch.Tensor) -> GraphModule:
    """Return a graph that serves only tensors with these shapes and strides."""
    module: GraphModule = make_fx(function)(*tensors)
    graph = module.graph
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            new = _constant(module, node) or _indexed(graph, node) or _extreme(node)
        if new:
            new.meta = dict(node.meta)
        elif _name(node) in _MOVES and _layout(node) == _layout(node.args[0]):
            new = node.args[0]
        if new:
            node.replace_all_uses_with(new)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def by_inductor(function: Callable[..., Any], *, fullgraph: bool = False) -> Callable[..., Any]:
    """Compile it for the shapes and threads of its first call, and forget all compiled code."""
    from torch._functorch import config

    torch.compiler.reset()
    config.donated_buffer = False  # a backward is run many times on one forward
    return torch.compile(function, dynamic=False, fullgraph=fullgraph)
