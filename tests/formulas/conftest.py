import re

import pytest

from support.projects import ROOT

MEANINGS = ROOT / "tests" / "fixtures" / "meanings"


@pytest.fixture(scope="session")
def meanings(device):
    """The library in tests/fixtures/meanings. Its rarer kernels compile at their first call."""
    import opwright
    from opwright.runtime.building.ahead import compile_kernels
    from opwright.runtime.library import kernel_sources

    library = opwright.load(MEANINGS, "meanings")
    sources = kernel_sources("meanings", device)
    compile_kernels([each for each in sources if not re.search("_stage|_double_grad", each.op)])
    return library


@pytest.fixture(
    scope="session", params=["native", pytest.param("cuda_on_host", marks=pytest.mark.slow)]
)
def on_each_device(request, meanings):
    """The same library, and then its CUDA kernels on the emulator."""
    from support.on_host import load_emulated

    return meanings if request.param == "native" else load_emulated(MEANINGS, "emulated_meanings")
