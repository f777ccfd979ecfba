"""Every private API of torch.compile that Opwright uses. None is imported before it is needed."""

import hashlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from opwright.runtime.adapters import patches
from opwright.runtime.adapters.import_hook import when_imported

# torch keeps the context of fake kernels in one global, which two threads would restore wrongly.
_context_lock = threading.RLock()
_replacements: dict[Any, Callable[..., Any] | None] = {}
_checks: dict[Any, dict[str, Callable[..., None]]] = {}
_unreplaced: ContextVar[Any] = ContextVar("unreplaced")
_unmerged: set[Any] = set()
_tags: dict[str, Callable[[], object]] = {}


def _add_tags_to_keys() -> None:
    """torch's `cache_key_tag` would not do: each thread has its own, and a user may replace it."""
    details: Any = sys.modules["torch._inductor.codecache"].FxGraphHashDetails
    describe = details.__init__
    # The runtime decides how a formula is traced, so an upgrade must not find the old graphs.
    texts = (each.read_bytes() for each in sorted(Path(__file__).parents[1].rglob("*.py")))
    tag_compile_caches("<runtime>", hashlib.sha256(b"".join(texts)).hexdigest)

    def describe_with_tags(self: Any, *arguments: Any, **keywords: Any) -> None:
        describe(self, *arguments, **keywords)
        self.opwright_tags = " ".join(f"{name}={value()}" for name, value in sorted(_tags.items()))

    details.__init__ = describe_with_tags


def tag_compile_caches(name: str, value: Callable[[], object]) -> None:
    """Add `value()` to the key of the disk caches, in place of an earlier tag of this name."""
    _tags[name] = value


def tag_compile_caches_by_rank() -> None:
    """From now on, the key has the rank of whoever compiles."""
    _tags["<rank>"] = lambda: torch.distributed.is_initialized() and torch.distributed.get_rank()


patches.CACHE_KEYS.apply_to("torch._inductor.codecache", _add_tags_to_keys)


def forget_compiled_code() -> None:
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def is_certain(condition: bool) -> bool:
    """Under Dynamo it adds no guard, and is False where the answer depends on a symbol."""
    if torch.compiler.is_dynamo_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition


def always_holds(condition: Any) -> bool:
    """Whether it holds for every value of the symbolic sizes. This adds no guard."""
    if isinstance(condition, bool):
        return condition
    return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)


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


def refuse_frozen_float(subject: str, value: Any) -> None:
    """torch asserts that a `float` argument keeps its example's value, but ONNX drops that.

    Any exported program may be converted to ONNX later, so every export is refused.
    """
    values = value if isinstance(value, (list, tuple)) else [value]
    if any(is_changing(each) for each in values):
        raise RuntimeError(
            f"{subject} depends on a dynamic size, but the export would hold the value that it "
            "has in the example. An op cannot take a changing `float` if it is an `invoke` with no "
            "backward, has side effects, or needs the value for its shapes, or if the call is on "
            "DTensors or under `torch.func`. Make that size static, or pass the number in a "
            "`Tensor` argument."
        )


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


def _add_rule(overload: Any) -> None:
    def rule(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        for check in _checks.get(overload, {}).values():
            check(arguments, is_recorded=False)
        if (current := _replacements[overload]) and _unreplaced.get(None) is not overload:
            with mode:
                if (results := current(*arguments)) is not NotImplemented:
                    return results
        return mode.__torch_dispatch__(op, types, arguments, keywords)

    if overload not in _replacements:
        mode = torch._subclasses.functional_tensor.FunctionalTensorMode
        torch.library.register_torch_dispatch(overload, mode, rule)
        _replacements[overload] = None


def trace_as(overload: Any, function: Callable[..., Any] | None) -> None:
    """A compiler then traces `function` in its place, unless that returns NotImplemented."""
    if function or overload in _replacements:
        _add_rule(overload)
        _replacements[overload] = function


def check_when_traced(
    overload: Any, check: Callable[..., None], *, name: str, writes: bool = True
) -> None:
    """A compiler then shows `check` the arguments of each call, before it removes the writes.

    A write that autograd records may get no further than that, so `check` also sees it there.
    It replaces an earlier check of this name.
    """
    key = torch._C.DispatchKey.Autograd

    def above_autograd(*arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            for each in _checks[overload].values():
                each(arguments, is_recorded=True)
        return overload._op_dk(key, *arguments, **keywords)

    _add_rule(overload)
    _checks.setdefault(overload, {})[name] = check
    if writes:
        has_autograd = torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)
        _set_tracing_kernel(overload, key, above_autograd if has_autograd else None)


def _set_tracing_kernel(overload: Any, key: Any, kernel: Callable[..., Any] | None) -> None:
    """Only tracers turn on the Python dispatcher, so this costs an eager call nothing."""
    if overload.py_kernels.pop(key, None):
        overload._dispatch_cache.clear()
    if kernel:
        overload.py_impl(key)(kernel)


def traced_storage(value: object) -> int | None:
    """Return a number that the views of one traced tensor share, or None for any other value."""
    if not isinstance(value, torch._subclasses.functional_tensor.FunctionalTensor):
        return None
    return int(torch._C._storage_id(value.elem))  # type: ignore[attr-defined]


def around_composite(
    overload: Any, context: Callable[[], AbstractContextManager[object]] | None
) -> None:
    """A tracer then runs a composite op inside `context()`."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd

    def run(*arguments: Any, **keywords: Any) -> Any:
        assert context
        with context():
            return overload._op_dk(key, *arguments, **keywords)

    _set_tracing_kernel(overload, key, run if context else None)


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


class NewSymbols:
    """Symbolic numbers of no trace. Each comes with a function that gives its real value."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._env = ShapeEnv()
        self.values: dict[Any, Callable[[], Any]] = {}

    def _added(self, number: Any, value: Callable[[], Any]) -> Any:
        self.values[number.node.expr] = cache(value)
        return number

    def size(self, value: Callable[[], Any]) -> Any:
        return self._added(torch._library.fake_impl.allocate_size(self._env), value)

    def integer(self, value: Callable[[], Any]) -> Any:
        return self._added(self._env.create_unbacked_symint(), value)

    def real(self, value: Callable[[], Any]) -> Any:
        return self._added(self._env.create_unbacked_symfloat(), value)

    def assumptions(self, functions: Mapping[str, Callable[..., Any]]) -> list[Any]:
        """Compute what has been assumed of them. `functions` goes by sympy's class names."""

        def value(term: Any) -> Any:
            if term.is_Symbol:
                return self.values[term]()
            if not term.args:
                return (int if term.is_Integer else float if term.is_number else bool)(term)
            if type(term).__name__ not in functions:
                raise NotImplementedError(f"no graph can compute {term}")
            return functions[type(term).__name__](*map(value, term.args))

        assumed = self._env.deferred_runtime_asserts.values()
        return [value(each.expr) for group in assumed for each in group]


def is_undecided(error: Exception) -> bool:
    """Whether it says that code needed the value of one of the `NewSymbols`."""
    undecided = torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode
    return isinstance(error, undecided | NotImplementedError)


def _call_as_it_is(overload: Any) -> None:
    """Has Inductor call the op's kernel, with the strides that it has in eager code."""
    from torch._inductor import lowering

    lowering.make_fallback(
        overload, lowering.constrain_to_fake_tensors, False, override_decomp=True
    )


def set_decompositions(table: Mapping[Any, Callable[..., Any] | None]) -> None:
    """For Inductor. None removes one, and one that returns NotImplemented leaves that call."""
    from torch._inductor import decomposition

    known, forget_copy = decomposition.decompositions, decomposition.fast_random_decomps.cache_clear
    try:
        for overload in table:
            known.pop(overload, None)
        for overload, function in table.items():
            if function:
                _call_as_it_is(overload)
                known[overload] = function
    finally:
        forget_copy()


def lower_as_store(overload: Any) -> None:
    """For an op that copies a tensor. Inductor then only keeps that tensor in memory."""

    def register() -> None:
        lowering: Any = sys.modules["torch._inductor.lowering"]

        def store(x: Any) -> Any:
            x.realize()
            return lowering.clone(x)

        lowering.register_lowering(overload, type_promotion_kind=None)(store)

    when_inductor_loads(partial(patches.optionally, f"Inductor cannot fuse {overload}", register))


def _called_by(node: Any) -> Any:
    """A functional graph has an op that writes as the first argument of `auto_functionalized`."""
    first = next(iter(node.args), None)
    return first if isinstance(first, torch._ops.OpOverload) else node.target


def _guard_merging_of_calls() -> None:
    """torch merges equal calls, unless it finds their op in its list of random ones."""
    utilities: Any = sys.modules["torch._functorch.compile_utils"]
    target_of = utilities.get_aten_target
    utilities.get_aten_target = patches.EQUAL_CALLS.guarded(
        lambda node: torch.ops.aten.rand if _called_by(node) in _unmerged else target_of(node),
        target_of,
    )


def never_merge(overload: Any) -> None:
    """Two calls with the same arguments then both run."""
    if not _unmerged:
        patches.EQUAL_CALLS.apply_to("torch._functorch.compile_utils", _guard_merging_of_calls)
    _unmerged.add(overload)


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

    Inductor gets ordering edges too. Without them, ranks with uneven shards would order independent
    collectives differently, and pair them up wrongly.

    A compiler never sees an in-place form or a composite op, but only what they call.
    """
    torch.fx.node.has_side_effect(overload)
    if is_compiled:
        never_merge(overload)
        patches.CALL_ORDER.apply_to("torch._inductor.lowering", partial(_keep_in_order, overload))
