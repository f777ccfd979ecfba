import pytest

import opwright
from opwright.runtime.building.ahead import compile_kernels
from opwright.runtime.library import kernel_sources
from support.products import FOLDER, tiny_blocks


@pytest.fixture(scope="session")
def products(device):
    """A call's plan is remembered, so a test of the usual blocks needs sizes of its own."""
    library = opwright.load(FOLDER, package="products")
    steps = (each for each in kernel_sources("products", device) if each.op.startswith("_block"))
    compile_kernels([s for s in steps if "_stage" not in s.op and "_double_grad" not in s.op])
    return library


@pytest.fixture
def in_tiny_blocks(on_device):
    with tiny_blocks():
        yield
