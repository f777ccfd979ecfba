import re

import pytest

import opwright
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from support.first_tries import SPEC
from support.projects import write_project


@pytest.fixture(scope="session")
def tries(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("tries"), SPEC)
    library = opwright.load(folder, package="tries")
    sources = kernel_sources("tries", "cpu", is_complete=True)
    compile_kernels([each for each in sources if not re.search("^_|_double_grad$", each.op)])
    return library
