"""Registers a generated package with PyTorch."""

import gc
import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from opwright.base.names import batched_name, deferred_name, exact_name, reader_name
from opwright.base.op_table import Formula, HandWritten, Op, ProjectLayout
from opwright.jit import prebuilt
from opwright.runtime.adapters import patches
from opwright.runtime.adapters.compiler_internals import (
    forget_compiled_code,
    tag_compile_caches,
    when_exporter_loads,
    when_inductor_loads,
)
from opwright.runtime.adapters.import_hook import when_imported
from opwright.runtime.building import native
from opwright.runtime.building.sources import KernelSource, SourceReader
from opwright.runtime.calling.python_modules import PythonModules
from opwright.runtime.calling.totals import parts_of
from opwright.runtime.distributed import rings  # noqa: F401 (`rings` defines an op)
from opwright.runtime.own_ops import gradient_check, index_check  # noqa: F401 (they define ops)
from opwright.runtime.registry import compiling
from opwright.runtime.registry.loaded import LoadedOps, loaded_ops
from opwright.runtime.registry.namespace import Namespace, Overload, schema_name

Sources = Mapping[str, KernelSource]

#: For each package, the kernels of each op, and a digest of all that a compiled graph depends on.
_kernels: dict[str, list[Sources]] = {}
_digests: dict[str, str] = {}
#: By a package, and the name under `torch.ops` of which it holds some or all ops.
_namespaces: dict[tuple[str, str], Namespace] = {}
_lock = threading.RLock()


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()


def _own_digest(op: Op, sources: Sources) -> str:
    texts = (text for each in sources.values() for text in (*each.flags, *each.files.values()))
    return _digest(repr(op), *texts)


def _runs_python(op: Op) -> bool:
    has_kernel = any(device.python for device in op.kernel.devices.values())
    return has_kernel or bool(isinstance(op.kernel, HandWritten) and op.kernel.invoke)


def _read_later(package: str, name: str, text: str) -> dict[str, Any]:
    """Run a generated module that few programs need, from the text that it had at import."""
    module: dict[str, Any] = {}
    exec(compile(text, f"{package}/{name}", "exec"), module)
    return module


# The next functions import at their first call, which keeps the import of a package short.
def _derivatives(loaded: LoadedOps, name: str) -> Any:
    from opwright.runtime.forward_mode import Derivatives

    return Derivatives(loaded, loaded.entries[name])


def _share_keys(key: Any, meshes: Sequence[Any]) -> Any:
    from opwright.runtime.distributed.moving import shared_keys

    return shared_keys(key, meshes)


def _distribute(package: str, text: str, loaded: LoadedOps) -> None:
    from opwright.runtime.distributed.rules import refuse_dtensors

    try:
        from opwright.runtime.distributed.handlers import register_rules

        register_rules(loaded, _read_later(package, "_spmd.py", text)["RULES"])
    except Exception as error:
        refuse_dtensors(loaded, error)


def _decompose(loaded: LoadedOps) -> None:
    from opwright.runtime.inductor.decompositions import register_decompositions

    register_decompositions(loaded)


def _prepare_exports(loaded: LoadedOps) -> None:
    from opwright.runtime.tracers.exporting import register_replacements

    register_replacements(loaded)


def _count_flops(loaded: LoadedOps) -> None:
    from opwright.runtime.tracers.flops import register_counts

    register_counts(loaded)


def _serve_later(package: str, loaded: LoadedOps, rules: str) -> None:
    """Tell each of torch's subsystems about the ops, once a program imports it."""

    def step(action: Callable[[LoadedOps], None], loss: str = "") -> Callable[[], None]:
        def run() -> None:
            if loaded is loaded_ops[package]:  # or a reload has replaced it
                action(loaded)

        return partial(patches.optionally, f"the ops of `{package}` {loss}", run) if loss else run

    patches.when_doubted(step(compiling.require_patches))
    distribute = partial(_distribute, package, rules)
    when_imported("torch.distributed.tensor", step(distribute, "have no sharding rules"))
    when_imported("torch.utils.flop_counter", step(_count_flops, "count no FLOPs"))
    when_inductor_loads(step(_decompose, "are not fused"))
    when_exporter_loads(step(_prepare_exports, "cannot be exported as torch's own ops"))
    if torch.version.cuda:
        loss = "may freeze a CPU operand in a CUDA graph"
        when_inductor_loads(step(compiling.keep_cpu_operands_out_of_graphs, loss))


def _twin(op: Op, kernel: Formula) -> Op:
    """Return the op that runs a tensor formula on a batch, for vmap."""
    name = batched_name(op.name)
    return replace(
        op,
        name=name,
        schemas=(f"{name}({op.schemas[0].partition('(')[2]}",),
        kernel=replace(kernel, batched=True, exact=kernel.exact and batched_name(kernel.exact)),
        mutates=(),
        deferrable=(),
        deferred_schemas=(),
        flops="",
        backward=op.backward
        and replace(op.backward, op=batched_name(op.backward.op), reader="", saver=""),
    )


def _with_twins(ops: Sequence[Op], kernels: Sequence[Sources]) -> Iterator[tuple[Op, Sources]]:
    """Yield each op after its twin. With no twin, vmap treats it as it does a hand-written op."""
    twins: set[str] = set()
    exact = {op.kernel.exact for op in ops if isinstance(op.kernel, Formula) and not op.is_stage}
    for op, sources in zip(ops, kernels, strict=True):
        is_called = not op.is_stage or op.name in exact
        may_batch = is_called and (not op.backward or op.backward.op in twins)
        if isinstance(op.kernel, Formula) and op.kernel.axes is not None and may_batch:
            twins.add(op.name)
            yield _twin(op, op.kernel), sources
        yield op, sources


def _labels(namespace: str, ops: Sequence[Op]) -> dict[str, str]:
    """Return each op's name in messages. One that only serves another has that other's name."""
    called = {op.name: schema_name(op.schemas[-1 if op.mutates else 0]) for op in ops}
    called |= {op.keyed: called[op.name] for op in ops if op.keyed}
    called |= {part: called[op.name] for op in ops for part in parts_of(op)}
    called |= {op.item: called[op.name] for op in ops if op.item}
    called |= {exact_name(name): own for name, own in called.items()}
    called |= {reader_name(name): own for name, own in called.items()}
    called |= {op.backward.saver: called[op.name] for op in ops if op.backward}
    called |= {step: called[op.name] for op in ops for step in op.steps}
    called |= {batched_name(name): own for name, own in called.items()}
    return {name: f"{namespace}::{own}" for name, own in called.items()}


def _define(
    namespace: Namespace, loaded: LoadedOps, ops: Sequence[Op], kernels: Sequence[Sources]
) -> str:
    """Add the ops to `loaded`, and return a digest of everything that they may call."""
    labels = _labels(namespace.name, ops)
    ops, kernels = zip(*_with_twins(ops, kernels), strict=True) if ops else ((), ())
    backward_ops = {op.backward.op for op in ops if op.backward}
    backward_ops |= {op.name for op in ops if op.is_stage}  # a backward may run those
    own = list(map(_own_digest, ops, kernels))
    whole = _digest(*own, loaded.modules.digest())
    digests: dict[str, str] = {}
    current: list[Overload] = []
    for op, sources, digest in zip(ops, kernels, own, strict=True):
        called = [op.backward.op if op.backward else op.item or op.keyed, *op.steps]
        below = (digests.get(name, "") for name in called)
        digests[op.name] = _digest(digest, whole if _runs_python(op) else "", *below)
        # A live graph must keep its old backward, so a changed one is a new overload.
        identity = digests[op.name] if op.name in backward_ops else op.schemas[0]
        overloads = [
            namespace.define(each, op, identity) for each in (*op.schemas, *op.deferred_schemas)
        ]
        loaded.add(op, labels[op.name], overloads, sources)
        current += overloads
    names = [loaded.entries[name].name for name in backward_ops]
    namespace.publish(current, {*names, *map(deferred_name, names)})
    return whole


@contextmanager
def _without_collections() -> Iterator[None]:
    """What registering makes is all kept, and a pass over torch's objects would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def register(
    package: str,
    file: str,
    ops: Sequence[Op],
    project: ProjectLayout | None = None,
    namespace: str = "",
) -> tuple[Any, Any]:
    """Registers `ops`, or replaces earlier ones of the same names. Compiles no kernel.

    Returns two objects with a function for each op: one for eager calls, and one for Dynamo.
    """
    prebuilt.offer(Path(file).parent)
    runtime = Path(native.runtime().__file__ or "").parts[-2:]
    # Kernels compile later, from the sources as they are now.
    reader = SourceReader(package, Path(file).parent, project)
    kernels = reader.read_all(ops)
    rules = reader.generated_text("_spmd.py")
    formulas = reader.generated_text("_inductor.py")
    with _lock:
        if (key := (package, namespace or package)) not in _namespaces:
            _namespaces[key] = Namespace(namespace or package)
        if namespace:
            _namespaces[key].check_free(schema for op in ops for schema in op.schemas)
        _kernels[package] = list(kernels)
        modules = PythonModules(package, reader.root / "python")
        torch_forms = partial(_read_later, package, "_inductor.py", formulas)
        loaded = LoadedOps(_namespaces[key], modules, torch_forms, _derivatives, _share_keys)
        whole = _define(_namespaces[key], loaded, ops, kernels)
        loaded_ops[package] = loaded
        digest = _digest(whole, *runtime, rules, formulas)
        # Those caches know ops by name, so they would keep an outdated backward or rule.
        tag_compile_caches(package, lambda: digest[:16])
        if _digests.get(package, digest) != digest:
            forget_compiled_code()  # and so would the code that is compiled already
        _digests[package] = digest
    _serve_later(package, loaded, rules)
    eager = ModuleType(f"{package}._eager")  # Python finds a module's attributes fastest
    vars(eager).update(loaded.eager)
    return eager, SimpleNamespace(**loaded.traced)


def kernel_sources(package: str, device: str, *, is_complete: bool = False) -> list[KernelSource]:
    """Unless it `is_complete`, a tensor formula has only the usual nesting of its loops."""
    usual = [sources[device] for sources in _kernels[package] if device in sources]
    return usual + [other for each in usual for other in each.others if is_complete]


def build_all(package: str, device: str, *, is_complete: bool = False) -> int:
    """Compile and load the kernels of a registered package, and return how many there are.

    Unless it `is_complete`, those that only DTensors or unusual layouts need are left out.
    """
    from opwright.runtime.building.ahead import build_kernels

    entries = loaded_ops[package].entries
    sources = kernel_sources(package, device, is_complete=is_complete)
    sources = [each for each in sources if is_complete or not entries[each.op].op.is_stage]
    native.load_second_part()
    build_kernels(sources)
    return len(sources)
