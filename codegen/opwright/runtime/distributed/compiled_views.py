"""Checks the gathered views that enter or leave a compiled graph, where they lose their links."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor

from opwright.runtime.adapters.shared_memory import TracedGraph
from opwright.runtime.distributed import gathered, read_only
from opwright.runtime.distributed.adapter import count_writes, local_memory
from opwright.runtime.distributed.baselines import Baseline, Copied, any_outdated
from opwright.runtime.distributed.gathered import GatheredView
from opwright.runtime.distributed.read_only import ReadOnlyLocal

#: For each output that holds a copy, where its originals are among the inputs and then the outputs.
Originals = dict[int, list[int]]


def _read_only_inputs(graph: TracedGraph) -> list[Any]:
    """Return the copies whose fakes are plain. On torch 2.11, those include the views."""
    pairs = zip(graph.arguments, graph.inputs, strict=True)
    return [
        x for given, x in pairs if isinstance(given, Copied) and not isinstance(x, GatheredView)
    ]


def _check_writes(graph: TracedGraph, views: Sequence[GatheredView]) -> None:
    given = set(map(local_memory, _read_only_inputs(graph)))
    taken = (each for each in graph.values if local_memory(each) in given)
    copies = given.union(map(local_memory, views))
    unlinked = (each for each in graph.written if not isinstance(each, GatheredView))
    if copies & set(map(local_memory, unlinked)) or any(any(count_writes(x)) for x in taken):
        raise RuntimeError(read_only.REFUSAL)
    if any(baseline.has_counted_write() for view in views for baseline in view.traced_locals):
        raise RuntimeError(
            "a compiled function cannot take `to_local()` of a view of a resharded DTensor, and "
            "then write to that tensor, the view or its input. Clone the view first."
        )


def _find_originals(graph: TracedGraph, views: Sequence[GatheredView]) -> Originals:
    copies = [*views, *_read_only_inputs(graph)]
    behind = {local_memory(each): gathered.memory_behind(each) for each in copies}
    outputs = list(map(local_memory, graph.outputs))
    memories = [*map(local_memory, graph.inputs), *(None if x in behind else x for x in outputs)]
    return {
        output: [at for at, memory in enumerate(memories) if memory == behind[own]]
        for output, own in enumerate(outputs)
        if own in behind
    }


def _run(originals: Originals, compiled: Callable[..., Any], *arguments: Any) -> Any:
    copies = [each for each in arguments if isinstance(each, Copied)]
    gathered.refresh(copies)
    plain = (each.as_plain() if isinstance(each, ReadOnlyLocal) else each for each in arguments)
    results = list(compiled(*plain))
    if any_outdated(copies):
        raise RuntimeError(
            "a compiled function was given a view of a resharded DTensor, and wrote to the view's "
            "input. Take the view inside the function, or pass a clone of it."
        )
    values = [*arguments, *results]
    baselines = {at: Baseline(values[at]) for at in set().union(*originals.values())}
    for output, positions in originals.items():
        result, own = results[output], [baselines[at] for at in positions]
        if not isinstance(result, DTensor):
            results[output] = ReadOnlyLocal.of(result, own)
        elif not (isinstance(result, GatheredView) and result.baselines):
            GatheredView.of(result, None, own)
    return tuple(results)


def checked_runner(graph: TracedGraph) -> Callable[..., Any] | None:
    """Return a function of the compiled graph and its arguments, or None if it needs no check."""
    views = [each for each in graph.values if isinstance(each, GatheredView)]
    if not views and not _read_only_inputs(graph):
        return None
    _check_writes(graph, views)
    return partial(_run, _find_originals(graph, views))
