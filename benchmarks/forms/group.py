"""Ops that teams write by hand, beside the best plain torch."""

from collections.abc import Callable, Iterator

from cliffs.cases import with_mean
from forms.bits import bits
from forms.positions import positions
from forms.random_numbers import random_numbers
from forms.scans import scans
from measure import Row

#: Each gives the rows of one family of forms. Only those with the title "forms" count in the mean.
_FAMILIES: list[Callable[[str], Iterator[Row]]] = [
    positions,
    random_numbers,
    scans,
    bits,
]


def forms(device: str) -> Iterator[Row]:
    rows = [row for family in _FAMILIES for row in family(device)]
    yield from with_mean("forms", (row for row in rows if row.title == "forms"), 2)
    yield from (row for row in rows if row.title != "forms")
