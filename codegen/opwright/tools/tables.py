"""Lines up the columns of a table."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], numbers: Sequence[int] = ()) -> list[str]:
    """Return a line for each row. The columns in `numbers` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'>' if at in numbers else '<'}{width}" for at, width in enumerate(widths)]
    return ["  ".join(["", *map(format, row, formats)]).rstrip() for row in rows]
