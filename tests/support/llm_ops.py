"""Loads a part of examples/llm_ops, since all of it takes minutes to compile."""

from functools import cache
from unittest import mock

from opwright.project import Project, open_project
from opwright.project.loading import import_files
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from opwright.spec.link.selection import Selection
from support.projects import ROOT

FOLDER = ROOT / "examples" / "llm_ops"


@cache
def _read_once():
    """Reading derives the backward of every op, which takes seconds."""
    return open_project(FOLDER).read()


def load_part(*names, dtypes=("float32",)):
    project = open_project(FOLDER)
    with mock.patch.object(Project, "read", return_value=_read_once()):
        generated = project.generate(FOLDER, Selection(names, ("cpu",), dtypes))
    library = import_files(project.package, generated.files)
    first_order = (*names, *(f"{name}_grad" for name in names))
    compile_kernels([s for s in kernel_sources(project.package, "cpu") if s.op in first_order])
    return library
