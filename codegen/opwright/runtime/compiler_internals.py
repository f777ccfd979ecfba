"""Every private API of torch.compile that Opwright uses. None is imported before it is needed."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from opwright.runtime.import_hook import when_imported

# torch keeps the context of fake kernels in one global, which two threads would restore wrongly.
_context_lock = threading.RLock()
_replacements: dict[Any, Callable[..., Any] | None] = {}
_unreplaced: ContextVar[Any] = ContextVar("unreplaced")
_writers: set[Any] = set()


def tag_compile_caches(name: str, value: str) -> None:
    """Add to the key of the disk caches. This replaces an earlier value of `name`."""
    prefix = f"opwright:{name}="
    tag = torch.compiler.config.cache_key_tag
    words = tag.split(" ") if tag else []
    others = [word for word in words if not word.startswith("opwright:")]
    ours = [word for word in words if word not in others and not word.startswith(prefix)]
    torch.compiler.config.cache_key_tag = " ".join([*others, *sorted([*ours, prefix + value])])


def forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def is_certain(condition: bool) -> bool:
    """Under Dynamo it adds no guard, and is False where the answer depends on a symbol."""
    if torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition


def when_inductor_loads(callback: Callable[[], None]) -> None:
    when_imported("torch._inductor.lowering", callback)


def unrecorded() -> AbstractContextManager[object]:
    """Calls on fake tensors work here, but leave nothing in the trace."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def is_changing(value: object) -> bool:
    """Whether it is a symbolic float: one that a trace must serve for several values."""
    if torch.compiler.is_dynamo_compiling() and isinstance(value, float):
        return not torch.fx.experimental.symbolic_shapes.has_static_value(value)
    return isinstance(value, torch.SymFloat)


def is_transformed() -> bool:
    """Whether this code runs under `vmap`, `grad` or another transform of `torch.func`."""
    return torch._C._are_functorch_transforms_active()


def is_packaging() -> bool:
    """Whether AOTInductor is at work on this thread."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True


def when_exporter_loads(callback: Callable[[], None]) -> None:
    """It is called for ONNX, and for Inductor, which AOTInductor is a part of."""
    when_imported("torch.onnx._internal.exporter._core", callback)
    when_inductor_loads(callback)


@contextmanager
def as_it_is(overload: Any) -> Iterator[None]:
    """Inside, the function that `trace_as` has for this overload is not used."""
    token = _unreplaced.set(overload)
    try:
        yield
    finally:
        _unreplaced.reset(token)


def trace_as(overload: Any, function: Callable[..., Any] | None, library: Any) -> None:
    """A compiler then traces `function` in its place, unless that returns NotImplemented."""

    def rule(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if (current := _replacements[overload]) and _unreplaced.get(None) is not overload:
            with mode:
                if (results := current(*arguments)) is not NotImplemented:
                    return results
        return mode.__torch_dispatch__(op, types, arguments, keywords)

    if function and overload not in _replacements:
        mode = torch._subclasses.functional_tensor.FunctionalTensorMode
        torch.library.register_torch_dispatch(overload, mode, rule, lib=library)
    if function or overload in _replacements:
        _replacements[overload] = function


def update_views(tensors: Iterable[torch.Tensor]) -> None:
    """A traced view is made again at its first use after a write, and that must be recorded."""
    for tensor in tensors:
        if isinstance(tensor, torch._subclasses.functional_tensor.FunctionalTensor):
            torch._utils._functionalize_sync(tensor)


def context_getter() -> Callable[[], Any]:
    """What `torch.library.get_ctx` would call now. Outside a fake kernel, that may raise."""
    return torch._library.fake_impl.global_ctx_getter


def fake_context(overload: Any, values: Iterable[Any]) -> Any:
    """What `torch.library.get_ctx` gives in a fake kernel. None if no value is a fake tensor."""
    fakes = (each for each in values if isinstance(each, torch._subclasses.FakeTensor))
    mode = next((each.fake_mode for each in fakes), None)
    return mode and torch._library.fake_impl.FakeImplCtx(mode, overload)


@contextmanager
def giving_context(context: object) -> Iterator[None]:
    """Inside, `torch.library.get_ctx` gives this one, to this thread alone."""
    with _context_lock:
        thread, outer = threading.get_ident(), context_getter()
        with torch._library.fake_impl.set_ctx_getter(
            lambda: context if threading.get_ident() == thread else outer()
        ):
            yield


def unknown_sizes() -> Callable[..., Any]:
    """Return a `new_dynamic_size` whose symbols belong to no trace."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return partial(torch._library.fake_impl.allocate_size, ShapeEnv())


def _call_as_it_is(overload: Any) -> None:
    """Has Inductor call the op's kernel, with the strides that it has in eager code."""
    from torch._inductor import lowering

    lowering.make_fallback(
        overload, lowering.constrain_to_fake_tensors, False, override_decomp=True
    )


def set_decompositions(table: Mapping[Any, Callable[..., Any] | None]) -> None:
    """For Inductor. None removes one, and one that returns NotImplemented leaves that call."""
    from torch._inductor import decomposition

    for overload, function in table.items():
        decomposition.decompositions.pop(overload, None)
        if function:
            decomposition.decompositions[overload] = function
            _call_as_it_is(overload)
    decomposition.fast_random_decomps.cache_clear()  # it holds a copy


def _never_merge(overload: Any) -> None:
    from torch._functorch.compile_utils import rand_ops

    if overload.overloadpacket not in rand_ops:
        rand_ops.append(overload.overloadpacket)


def _keep_in_order(overload: Any) -> None:
    """Inductor orders its work by the sizes of buffers, and those may differ between ranks."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    _call_as_it_is(overload)
    fallback = lowering.lowerings[overload]

    def after_the_last_one(*arguments: Any, **keywords: Any) -> Any:
        graph: Any = V.graph
        count = len(graph.operations)
        results = fallback(*arguments, **keywords)
        (call,) = (each for each in graph.operations[count:] if isinstance(each, ir.FallbackKernel))
        if last := vars(graph).get("opwright_last_effect"):
            graph.additional_buffer_deps[call.get_operation_name()].add(last)
        graph.opwright_last_effect = call.get_name()
        return results

    lowering.lowerings[overload] = after_the_last_one


def keep_every_call(overload: Any, *, is_compiled: bool) -> None:
    """For an op with side effects. torch's own ordered effects fail under checkpointing.

    A compiler never sees an in-place form or a composite op, but only what they call.
    """
    torch.fx.node.has_side_effect(overload)
    if is_compiled:
        when_imported("torch._functorch.compile_utils", partial(_never_merge, overload))
        when_inductor_loads(partial(_keep_in_order, overload))


def _is_needed_by_a_write(copy: Any, source: Any) -> bool:
    """Whether one of our writing ops would read other elements if it got `source` for `copy`."""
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
            elif _is_our_write(user) and (
                is_moved or original in map(get_node_storage, user.all_input_nodes)
            ):
                return True
    return False


def _is_our_write(node: Any) -> bool:
    """A functional graph has it as the first argument of `auto_functionalized`."""
    first = next(iter(node.args), None)
    return isinstance(first, torch._ops.OpOverload) and first in _writers


def _guard_removal_of_copies() -> None:
    post_grad: Any = sys.modules["torch._inductor.fx_passes.post_grad"]
    are_alike = post_grad.same_meta
    post_grad.same_meta = lambda a, b: are_alike(a, b) and not _is_needed_by_a_write(a, b)


def keep_copies_for(overload: Any) -> None:
    """For an op that writes. Inductor drops a `clone` in front of one, with two wrong results.

    If the cloned tensor lay further in its storage, the op reads from the start. If the clone was
    all that kept two arguments apart, the op reads what it has just written.
    """
    if not _writers:
        when_imported("torch._inductor.fx_passes.post_grad", _guard_removal_of_copies)
    _writers.add(overload)
