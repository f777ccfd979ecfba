"""What `opwright.trace` returns, and how that prints."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opwright.diagnostics import Span
from opwright.diagnostics.render import render_place
from opwright.testing.tensors import widest
from opwright.tools.recording import Test
from opwright.tools.tables import aligned


def _wide(x: Tensor) -> Tensor:
    """torch has few kernels for its rarer dtypes."""
    return x.detach().to(widest(x.dtype))


def has_nonfinite(x: Tensor) -> bool:
    return not _wide(x).isfinite().all()


def has_nan(x: Tensor) -> bool:
    return bool(_wide(x).isnan().any())


@dataclass(frozen=True, slots=True)
class Row:
    name: str
    value: Tensor
    axes: str
    is_argument: bool = False
    #: Finds the part of the spec that made the value meet a test.
    cause: Callable[[Test], Span | None] = lambda _: None


def _range(x: Tensor) -> str:
    x = _wide(x)
    counts = {"NaN": x.isnan(), "inf": x == torch.inf, "-inf": x == -torch.inf}
    if x.is_complex():
        counts, x = {"NaN": x.isnan(), "inf": x.isinf() & ~x.isnan()}, x.abs()
    parts = [f"{int(found.sum())} {word}" for word, found in counts.items() if found.any()]
    if (finite := x[x.isfinite()]).numel():
        bounds = (each.item() for each in finite.aminmax())
        texts = (f"{each:.4g}" if isinstance(each, float) else str(each) for each in bounds)
        parts.insert(0, " to ".join(dict.fromkeys(texts)))
    return ", ".join(parts) or "empty"


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Mapping[str, Tensor]):
    """Maps each name that a formula assigns to its last value. Printed, it shows every step."""

    title: str
    rows: Sequence[Row]
    #: The same for the backward, if an argument requires a gradient.
    gradients: "Trace | None" = None
    #: Traces the backward for other gradients of the results.
    _backward: Callable[[Sequence[Tensor | None]], "Trace"] | None = None
    notes: Sequence[str] = field(default_factory=list)

    def backward(self, *gradients: Tensor | None) -> "Trace":
        """Trace the backward for these gradients of the op's results, in place of ones."""
        if not self._backward:
            raise RuntimeError(f"no argument of {self.title} requires a gradient that it has")
        return self._backward(gradients)

    @property
    def _values(self) -> dict[str, Tensor]:
        return {row.name: row.value for row in self.rows if not row.is_argument}

    def __getitem__(self, name: str) -> Tensor:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def _marks(self) -> dict[int, tuple[str, Test]]:
        """A mask makes infinities on purpose, so a later NaN gets a mark too."""
        marks: dict[int, tuple[str, Test]] = {}
        for label, test in (
            ("first value that is not finite", has_nonfinite),
            ("first NaN", has_nan),
        ):
            found = (at for at, row in enumerate(self.rows) if test(row.value))
            if (at := next(found, None)) is not None:
                marks.setdefault(at, (label, test))
        return marks

    def __repr__(self) -> str:
        marks, table = self._marks(), [("", "axes", "shape", "dtype", "range", "")]
        for at, row in enumerate(self.rows):
            x, mark = row.value, f"<-- {marks[at][0]}" if at in marks else ""
            name = f"({row.name})" if row.is_argument else row.name
            dtype = str(x.dtype).removeprefix("torch.")
            table.append((name, row.axes, str(list(x.shape)), dtype, _range(x), mark))
        parts = ["\n".join([self.title, *aligned(table)])]
        for at, (label, test) in marks.items():
            row = self.rows[at]
            x = _wide(row.value)
            where = (x.isnan() if test is has_nan else ~x.isfinite()).nonzero()[0].tolist()
            said = f"The {label} is in `{row.name}`" + (f", at {where}" if row.value.dim() else "")
            if row.is_argument:
                parts.append(f"{said}. The op was given it.")
            else:
                span = row.cause(test)
                parts.append(f"{said}:\n{render_place(span)}" if span else f"{said}.")
        return "\n\n".join(
            [*parts, *self.notes, *([repr(self.gradients)] if self.gradients else [])]
        )
