"""The sizes of one call that depend on values."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.runtime.adapters import compiler_internals
from opwright.runtime.calling.values import tensors_in
from opwright.shapes.plan import Shape

# No real dim has this size, nor one of the next few.
_PLACEHOLDER = 2**62


class DynamicSizeError(RuntimeError):
    """Meta tensors have no values to decide a size."""


class DynamicSizes:
    """A fake call gets a symbol of its trace for each. In a real one, each is a negative number.

    A shape function finds this object under `torch.library.get_ctx`.
    """

    def __init__(self, label: str, overload: Any, arguments: Sequence[Any], is_fake: bool) -> None:
        self._label, self._overload, self._arguments = label, overload, arguments
        self._is_fake = is_fake
        # An op with no tensor is called from a registered fake kernel, which has a context.
        self._outer = compiler_internals.context_getter()
        self._new_symbol: Callable[..., Any] | None = None
        self._marks: dict[str, int] = {}
        self.count = 0

    def _traced_size(self, **bounds: Any) -> Any:
        tensors = tensors_in(self._arguments)
        # torch's global context is a last resort: its threads can leave a stale one behind.
        context = (
            compiler_internals.fake_context(self._overload, tensors) if tensors else self._outer()
        )
        if context is None:
            message = "a size of its result depends on values, and meta tensors have none"
            raise DynamicSizeError(f"{self._label}: {message}")
        return context.new_dynamic_size(**bounds)

    def for_axis(self) -> Any:
        self.count += 1
        return self._traced_size() if self._is_fake else _PLACEHOLDER + self.count

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> Any:
        self.count += 1
        if self._is_fake:
            return self._traced_size(min=min, max=max)
        # The function may compute with it, so here it is a symbol too.
        self._new_symbol = self._new_symbol or compiler_internals.unknown_sizes()
        return self._new_symbol(min, max)

    def _mark(self, size: Any) -> int:
        if isinstance(size, int) and size < _PLACEHOLDER:
            return size
        return self._marks.setdefault(str(size), -1 - len(self._marks))

    def marked(self, shape: Shape) -> Shape:
        """Return the shape with a negative number for each unknown size, as csrc/plan.h wants."""
        return tuple(map(self._mark, shape)) if self.count and not self._is_fake else shape
