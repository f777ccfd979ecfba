"""Keeps compiled code right where a tensor that it writes shares memory with another one.

torch's own ops have the same faults. This file adapts the private APIs of Dynamo and Inductor.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from opwright.runtime.adapters.compiler_internals import tag_compile_caches
from opwright.runtime.adapters.patches import COPIES, OVERLAPS, SCATTERS, VIEWS
from opwright.runtime.adapters.torch_internals import is_plain

#: For each storage with inputs that may overlap, the position and the offset of each of them.
Overlaps = list[list[tuple[int, int]]]


@dataclass(frozen=True, slots=True)
class TracedGraph:
    """The real `arguments` of a graph, and the fake values of its inputs, outputs and all nodes."""

    arguments: Sequence[Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    values: Sequence[Any]
    #: The first arguments of its in-place calls, some of which count no version.
    written: Sequence[Any]


#: Each sees a graph before it is compiled. It may return a function to call in place of the
#: compiled graph, which gets that graph and then the arguments.
graph_checks: set[Callable[[TracedGraph], Callable[..., Any] | None]] = set()

_namespaces: set[str] = set()
_being_compiled: ContextVar[Overlaps | None] = ContextVar("being_compiled", default=None)
_storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]

# Inputs that overlap only at a later call


@lru_cache(256)
def _may_overlap(layouts: Sequence[tuple[Any, Any, int]]) -> bool:
    """By the test with which torch decides whether to trace these views through their base."""
    base = torch.empty(2**56, device="meta")
    guards: Any = torch._C._dynamo.guards
    return bool(guards.compute_overlapping_tensors([base.as_strided(*each) for each in layouts]))


def _may_meet(a: Tensor, b: Tensor) -> bool:
    """For two tensors whose storages overlap. `a` may start behind `b`."""
    gap, rest = divmod(b.data_ptr() - a.data_ptr(), a.element_size())
    layouts = (a.shape, a.stride(), max(-gap, 0)), (b.shape, b.stride(), max(gap, 0))
    return bool(rest) or a.element_size() != b.element_size() or _may_overlap(layouts)


def _overlap_across_storages(written: Collection[int], inputs: Sequence[Tensor]) -> bool:
    """As two results of `from_numpy` or `from_dlpack` may. Such a storage cannot be resized."""
    storages = list(map(Tensor.untyped_storage, inputs))
    if all(map(torch.UntypedStorage.resizable, storages)):
        return False
    unfinished: list[tuple[int, int]] = []
    for start, at in sorted((each.data_ptr(), at) for at, each in enumerate(storages)):
        unfinished = [(end, other) for end, other in unfinished if end > start]
        for _, other in unfinished:
            is_suspect = storages[at] is not storages[other] and (at in written or other in written)
            if is_suspect and _may_meet(inputs[at], inputs[other]):
                return True
        unfinished.append((start + storages[at].nbytes(), at))
    return False


def _overlaps(written: Collection[int], *inputs: Tensor) -> Overlaps | None:
    """Compiled code runs this at each call. None is for overlaps that no graph can express."""
    if _overlap_across_storages(written, inputs):
        return None
    if len(set(map(_storage_id, inputs))) == len(inputs):
        return []
    by_storage: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for at, x in enumerate(inputs):
        by_storage[_storage_id(x)][at] = x
    return [
        [(at, int(x.storage_offset())) for at, x in views.items()]
        for views in by_storage.values()
        if len(views) > 1
        and any(at in written for at in views)
        and _may_overlap(tuple((x.shape, x.stride(), x.storage_offset()) for x in views.values()))
    ]


def _add_guard(code: str, written: Collection[int], builder: Any, _: Any) -> None:
    from torch._dynamo.guards import _get_closure_vars

    closure = {**_get_closure_vars(), "overlaps": partial(_overlaps, written)}
    builder.add_python_lambda_leaf_guard_to_root([code], [code], closure_vars=closure)


def _is_sharded(argument: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and type(argument.example) is module.DTensor


def _is_callers_tensor(argument: Any) -> bool:
    """Whether a graph's input has memory, and a guard finds it in the locals or the globals."""
    is_known = type(argument.example) in (Tensor, torch.nn.Parameter) or _is_sharded(argument)
    if not is_known or argument.pass_arg_as_tensor:
        return False
    return is_plain(argument.example) and bool(re.search(r"\b[LG]\[", argument.source.name))


def _guard_overlaps(output: Any, module: Any) -> Overlaps:
    """Have Dynamo compile again when the written inputs overlap others in another way."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import ShapeEnvSource

    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    called = (node.target for graph in graphs for node in graph.nodes if callable(node.target))
    if _namespaces.isdisjoint(str(each).partition(".")[0] for each in called):
        return []
    inputs = list(filter(_is_callers_tensor, output.graphargs))
    fakes = (each.fake_tensor for each in inputs)
    written = frozenset(at for at, x in enumerate(fakes) if x.is_inference() or x._version)
    if not written or len(inputs) == 1:
        return []
    examples = (x.example._local_tensor if _is_sharded(x) else x.example for x in inputs)
    names = (f"{x.source.name}._local_tensor" if _is_sharded(x) else x.source.name for x in inputs)
    if (found := _overlaps(written, *examples)) is None:
        raise RuntimeError(
            "a compiled function cannot write to a tensor that overlaps another input in memory "
            "but has its own storage, as after `from_numpy` or `from_dlpack`. Clone one of the "
            "two, or take both as views of one tensor."
        )
    code = f"overlaps({', '.join(names)}) == {found}"
    install_guard(ShapeEnvSource().make_guard(partial(_add_guard, code, written)))
    return found


def _is_in_place(node: Any) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    if getattr(node.target, "__module__", None) == "_operator":
        return name == "setitem" or (name[0] == "i" and hasattr(Tensor, f"__{name[1:]}__"))
    return name.endswith("_") and not name.endswith(("__", "requires_grad_"))


def _traced(output: Any, module: Any) -> TracedGraph:
    def fakes(nodes: Any) -> list[Any]:
        return [getattr(node, "meta", {}).get("example_value") for node in nodes]

    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    nodes = [node for graph in graphs for node in graph.nodes]
    written: list[Any] = []
    torch.fx.map_arg([node.args[:1] for node in nodes if _is_in_place(node)], written.append)
    return TracedGraph(
        output.example_inputs(),
        fakes(module.graph.find_nodes(op="placeholder")),
        fakes(module.graph.find_nodes(op="output")[0].args[0]),
        fakes(nodes),
        fakes(written),
    )


def _run_through(runner: Callable[..., Any], compiled: Any) -> Callable[..., Any]:
    """Dynamo wants a function with a name, which a `partial` lacks."""
    return lambda *arguments: runner(compiled, *arguments)


def _guard_each_graph() -> None:
    graph: Any = sys.modules["torch._dynamo.output_graph"].OutputGraph
    compile_graph = graph.call_user_compiler

    def examine(output: Any, module: Any, *_: Any, **__: Any) -> tuple[list[Any], Overlaps]:
        runners = [check(_traced(output, module)) for check in graph_checks]
        return runners, _guard_overlaps(output, module)

    def compile_guarded(*arguments: Any, **keywords: Any) -> Any:
        runners, found = OVERLAPS.guarded(examine, lambda *_, **__: ([], []))(
            *arguments, **keywords
        )
        token = _being_compiled.set(found)
        try:
            compiled = compile_graph(*arguments, **keywords)
        finally:
            _being_compiled.reset(token)
        for runner in filter(None, runners):
            compiled = _run_through(runner, compiled)
        return compiled

    graph.call_user_compiler = compile_guarded
    # The disk cache knows the layout of each input, but not which of them share a storage.
    tag_compile_caches("<overlaps>", _being_compiled.get)


# A copy that keeps a write apart from a read


def _is_needed_by_a_write(copy: Any, source: Any) -> bool:
    """Whether a custom op that writes would read other elements if it got `source` for `copy`."""
    from torch._inductor.fx_utils import get_node_storage
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    own, original = get_node_storage(copy), get_node_storage(source)
    if own == original:
        return False
    offsets = [each.meta["val"].storage_offset() for each in (copy, source)]
    is_moved, views = not statically_known_true(offsets[0] == offsets[1]), [copy]
    while views:
        for user in views.pop().users:
            if get_node_storage(user) == own:
                views.append(user)
            elif _is_custom_write(user) and (
                is_moved or original in map(get_node_storage, user.all_input_nodes)
            ):
                return True
    return False


def _is_custom_write(node: Any) -> bool:
    """It need not be an op of ours, since an `invoke` leaves only what it calls in the graph."""
    name = getattr(node.target, "__name__", "")
    return name.startswith("auto_functionalized") or name == "triton_kernel_wrapper_functional"


def _keep_for_backward(copy: Any, source: Any) -> bool:
    """In a graph of both passes, forbid the backward to copy an input that has been overwritten."""
    from torch._inductor.fx_utils import get_node_storage
    from torch.utils.checkpoint import CheckpointPolicy

    aten, find = torch.ops.aten, copy.graph.find_nodes
    if copy.target is not aten.clone.default or get_node_storage(source) not in (
        get_node_storage(each.args[0])
        for each in find(op="call_function", target=aten.copy_.default)
    ):
        return False
    if has_backward := any(each.name.startswith("tangents") for each in find(op="placeholder")):
        copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return has_backward


def _keep_needed_copies() -> None:
    """Inductor drops a `clone` in front of a write, with three wrong results.

    If the cloned tensor lay further in its storage, a custom op reads from the start. If the clone
    was all that kept two arguments apart, the op reads what it has just written. If the clone was
    saved, the backward reads the values from after the write.

    torch 2.16 keeps such a clone without asking `same_meta`, but then repeats it in the backward.
    """
    post_grad: Any = sys.modules["torch._inductor.fx_passes.post_grad"]
    are_alike = post_grad.same_meta

    def may_drop(a: Any, b: Any) -> bool:
        return are_alike(a, b) and not _keep_for_backward(a, b) and not _is_needed_by_a_write(a, b)

    def save_copies(graph: Any, *_: Any, **__: Any) -> None:
        for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
            _keep_for_backward(copy, copy.args[0])

    post_grad.same_meta = COPIES.guarded(may_drop, are_alike)
    post_grad.remove_noop_ops = COPIES.before(save_copies, post_grad.remove_noop_ops)


def _may_scatter_in_place(own_check: Callable[[Any], bool], node: Any) -> bool:
    from torch._inductor.fx_utils import get_node_storage

    target, *others = node.args
    read: list[Any] = []
    torch.fx.map_arg(others, read.append)
    storages = map(get_node_storage, read)
    is_read = isinstance(target, torch.fx.Node) and get_node_storage(target) in storages
    return not is_read and own_check(node)


def _keep_scatters_off_their_sources() -> None:
    """Inductor would scatter in place even if the values or the indices lie in the target."""
    table = sys.modules["torch._inductor.fx_passes.reinplace"].inplaceable_ops

    def checked(row: Any) -> Any:
        check = partial(_may_scatter_in_place, row.extra_check)
        return replace(row, extra_check=SCATTERS.guarded(check, row.extra_check))

    table.update({op: checked(row) for op, row in table.items() if row.mutated_arg == 0})


def _read_views_before_writes() -> None:
    """Inductor would compute a view of a result, as in `x.flip(0)[1:]`, while it writes `x`."""
    from torch._inductor.ir import BaseView

    lowering: Any = sys.modules["torch._inductor.lowering"]

    def store(target: Any, value: Any, *_: Any, **__: Any) -> None:
        is_view = isinstance(getattr(value, "data", None), BaseView)
        if is_view and value.get_read_names() & target.get_read_names():
            value.realize()

    lowering.mutate_to = VIEWS.before(store, lowering.mutate_to)


@cache
def _patch_compilers() -> None:
    OVERLAPS.apply_to("torch._dynamo.output_graph", _guard_each_graph)
    VIEWS.apply_to("torch._inductor.lowering", _read_views_before_writes)
    COPIES.apply_to("torch._inductor.fx_passes.post_grad", _keep_needed_copies)
    SCATTERS.apply_to("torch._inductor.fx_passes.reinplace", _keep_scatters_off_their_sources)


def protect_writes(namespace: str) -> None:
    """For the ops under `torch.ops.<namespace>`. Any of them may write, if only to `out=`."""
    _namespaces.add(namespace)
    _patch_compilers()
