"""Finds the specs that an imported package was generated from."""

import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from opwright.errors import OpwrightError
from opwright.project import open_project
from opwright.spec.model import Library

#: Where a wheel has its specs, inside the package.
SPECS_IN_WHEEL = "_specs"

_known: dict[str, tuple[ModuleType, Library]] = {}


def remember(module: ModuleType, library: Library) -> None:
    _known[module.__name__] = module, library


def _stripped(text: str) -> str:
    return "\n".join(line.strip() for line in text.split("\n"))


def _is_source_of(library: Library, module: ModuleType) -> bool:
    """Whether each wrapper's docstring has the formula that `library` has for that op."""
    kernels = {form.wrapper: op.kernel_owner.formula for op in library.ops for form in op.forms}

    def agrees(wrapper: str) -> bool:
        kernel, doc = kernels[wrapper], _stripped(getattr(module, wrapper).__doc__ or "")
        texts = [each.text for each in kernel.formulas.values()] if kernel else []
        return (
            "::" not in doc or not texts or any(f"::\n\n{_stripped(t)}\n\n" in doc for t in texts)
        )

    return all(wrapper in kernels and agrees(wrapper) for wrapper in module.__all__)


def _search(module: ModuleType) -> Library:
    folder = Path(module.__file__ or "").resolve().parent
    places = [(folder, folder / SPECS_IN_WHEEL), *((root, None) for root in folder.parents[:3])]
    for root, specs in [*places, (Path.cwd(), None)]:
        with suppress(OpwrightError):
            project = open_project(root, package=module.__name__, specs=specs, allow_missing=True)
            if _is_source_of(library := project.read()[0], module):
                return library
    raise OpwrightError(
        f"cannot find the specs that `{module.__name__}` was generated from. If they have changed, "
        "run `opwright generate`. If they lie elsewhere, take the op from `opwright.load`."
    )


def library_of(package: str) -> Library:
    module = sys.modules[package]
    if package not in _known or _known[package][0] is not module:
        remember(module, _search(module))
    return _known[package][1]
