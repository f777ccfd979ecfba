import pytest

import opwright
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from support.projects import ROOT


@pytest.fixture(scope="session")
def tools():
    """The library in tests/fixtures/tools, which has each family of forms."""
    library = opwright.load(ROOT / "tests" / "fixtures" / "tools", package="tool_ops")
    sources = kernel_sources("tool_ops", "cpu")
    unused = ("_double_grad", "_block", "_reading", "_stage", "_shard")
    compile_kernels([each for each in sources if not any(word in each.op for word in unused)])
    return library
