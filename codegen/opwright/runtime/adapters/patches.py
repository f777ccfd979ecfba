"""Our changes to torch's internals. One that does not work refuses the ops that need it.

Most are made inside one of torch's own imports, which an exception would break for the process.
"""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opwright.compatibility import TESTED_TORCH
from opwright.errors import OpwrightError
from opwright.runtime.adapters.import_hook import when_imported

#: What code raises when a name or a signature that it relies on has changed.
_CHANGES = (AttributeError, ImportError, LookupError, TypeError)

_listeners: list[Callable[[], None]] = []


def described(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@dataclass(eq=False)
class Patch:
    #: `runtime/probes.py` has a function of this name, which tests that the patch works.
    name: str
    #: Completes "Opwright cannot ...".
    purpose: str
    #: What a user can do without it.
    remedy: str = "Call the op outside `torch.compile`"
    failure: str = ""

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or described(error)
        while _listeners:
            _listeners.pop()()

    def attempt(self, change: Callable[[], None]) -> None:
        """`change` must look up all that it needs before it changes anything."""
        try:
            change()
        except Exception as error:
            self.fail(error)

    def apply_to(self, module: str, change: Callable[[], None]) -> None:
        when_imported(module, partial(self.attempt, change))

    def guarded(self, ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        """Return `ours`, for torch to call on any graph. If torch has changed, `theirs` answers."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return ours(*arguments, **keywords)
            except _CHANGES as error:
                self.fail(error)
            return theirs(*arguments, **keywords)

        return call

    def before(self, step: Callable[..., None], theirs: Callable[..., Any]) -> Callable[..., Any]:
        """Return `theirs` with a `step` of ours in front, which gets the same arguments."""

        def call(*arguments: Any, **keywords: Any) -> Any:
            self.guarded(step, lambda *_, **__: None)(*arguments, **keywords)
            return theirs(*arguments, **keywords)

        return call


CACHE_KEYS = Patch(
    "cache_keys",
    "keep `torch.compile` from reusing the graph of an op that was edited",
    "Set TORCH_COMPILE_FORCE_DISABLE_CACHES=1",
)
EQUAL_CALLS = Patch("equal_calls", "keep `torch.compile` from merging equal calls")
CALL_ORDER = Patch("call_order", "keep Inductor from reordering collectives")
OVERLAPS = Patch("overlaps", "have Dynamo notice that a written input overlaps another")
COPIES = Patch("copies", "keep Inductor from dropping a copy in front of a write")
SCATTERS = Patch("scatters", "keep a compiled scatter from reading what it has written")
VIEWS = Patch("views", "keep a compiled write from reading what it has written")
LOCAL_VIEWS = Patch(
    "local_views",
    "keep the local tensor of a resharded view read-only",
    "Redistribute the DTensor before you take the view",
)
WRITES = (OVERLAPS, COPIES, SCATTERS, VIEWS)
PATCHES = (CACHE_KEYS, EQUAL_CALLS, CALL_ORDER, *WRITES, LOCAL_VIEWS)


def optionally(loss: str, change: Callable[[], None]) -> None:
    """For a change without which no result is wrong. `loss` says what is missing then."""
    try:
        change()
    except Exception as error:
        message = "opwright: with torch %s, %s (%s)"
        logging.getLogger("opwright").warning(message, torch.__version__, loss, described(error))


def is_tested_torch() -> bool:
    """A nightly build or a release candidate is not."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", torch.__version__)
    return bool(release and release[1] in TESTED_TORCH)


def _needs_probes() -> bool:
    return not is_tested_torch() and os.environ.get("OPWRIGHT_TRUST_TORCH", "0") in ("", "0")


def when_doubted(listener: Callable[[], None]) -> None:
    """Call `listener` once a patch may not work. On a tested torch, that is never."""
    if _needs_probes() or any(each.failure for each in PATCHES):
        when_imported("torch._dynamo", listener)
    else:
        _listeners.append(listener)


def require(label: str, patches: Sequence[Patch]) -> None:
    """Raise unless these patches work. `label` names the op that needs them."""
    faults = {each.name: each.failure for each in patches}
    if not any(faults.values()) and _needs_probes():
        from opwright.runtime.adapters.probing import remembered_faults

        faults = remembered_faults(list(faults))
    for patch in patches:
        if fault := faults[patch.name]:
            raise OpwrightError(
                f"{label} could give wrong results: with torch {torch.__version__}, Opwright "
                f"cannot {patch.purpose} ({fault}). {patch.remedy}, or use a newer Opwright or one "
                f"of torch {', '.join(TESTED_TORCH)}. `opwright doctor` says more."
            )
