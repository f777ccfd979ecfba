"""The view of a package's `legacy.py`."""

from dataclasses import dataclass

from opwright.emit.records import spell
from opwright.emit.text import origin
from opwright.spec.model import Library


@dataclass(frozen=True, slots=True)
class LegacyView:
    package: str
    #: For each mapping, where it comes from and the Python that builds it.
    mappings: tuple[tuple[str, str], ...]
    unmapped: str


def legacy_view(library: Library, package: str) -> LegacyView:
    mappings = tuple((origin(op), spell(mapping, "    ")) for op, mapping in library.mappings)
    return LegacyView(package, mappings, spell(dict(sorted(library.unmapped.items())), ""))
