import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).resolve().parents[1]

# Tests, and the processes that they start, share compiled kernels.
os.environ.setdefault("OPWRIGHT_CACHE_DIR", str(ROOT / "build" / "cache"))
os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(ROOT / "build" / "inductor"))
os.environ["PYTHONPATH"] = os.pathsep.join(str(ROOT / name) for name in ("codegen", "generated"))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that the op tests run on")
    parser.addoption("--llama", help="a model to check the example on, in place of a tiny one")
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/golden")
    parser.addoption("--failures-at-once", action="store_true", help="print each one as it comes")


def pytest_configure(config):
    from support.gpu_runs import FailuresAtOnce, FreshContexts

    if config.getoption("--failures-at-once") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailuresAtOnce(config))
    if config.getoption("--device") == "cuda":
        config.pluginmanager.register(FreshContexts())
    else:  # Triton reads this when it is imported, which any test may have torch do
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def _few_nestings():
    """Each nesting of a tensor formula's loops is one more compilation. So only the libraries that
    test them get more than the usual one, unless `ALL_NESTINGS` is set."""
    from opwright.runtime.planning.tensor_rules import TensorRule

    make = TensorRule.__init__

    def with_few(rule, label, op, *more):
        if not (os.environ.get("ALL_NESTINGS") or label.startswith(("tries::", "random_tensors"))):
            op = replace(op, kernel=replace(op.kernel, nestings=op.kernel.nestings[:1]))
        make(rule, label, op, *more)

    with mock.patch.object(TensorRule, "__init__", with_few):
        yield


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def ops():
    import opwright_ops

    return opwright_ops


@pytest.fixture(scope="session")
def samples():
    """The library in tests/fixtures/samples, which uses what the bundled ops do not."""
    import opwright

    return opwright.load(ROOT / "tests" / "fixtures" / "samples", package="samples")


@pytest.fixture(scope="session")
def tensor_ops(device):
    """The library in tests/fixtures/tensors, whose formulas have axes."""
    import opwright
    from opwright.runtime.library import build_all

    library = opwright.load(ROOT / "tests" / "fixtures" / "tensors", package="tensor_ops")
    build_all("tensor_ops", device)
    return library


@pytest.fixture(scope="session")
def by_hand():
    """The library in tests/fixtures/handwritten."""
    import opwright

    return opwright.load(ROOT / "tests" / "fixtures" / "handwritten")


@pytest.fixture(scope="session")
def serving():
    """The library in tests/fixtures/serving, whose ops write to their arguments."""
    import opwright
    from opwright.runtime.library import build_all

    library = opwright.load(ROOT / "tests" / "fixtures" / "serving")
    build_all("serving", "cpu")
    return library


def _build_first_order(package):
    from opwright.runtime.building.ahead import compile_kernels
    from opwright.runtime.library import kernel_sources

    sources = kernel_sources(package, "cpu")
    compile_kernels([each for each in sources if not each.op.endswith("_double_grad")])


@pytest.fixture(scope="session")
def random_sharded(tmp_path_factory):
    """Random formulas, to run on shards."""
    from support.random_sharding import load_formulas

    library = load_formulas(tmp_path_factory.mktemp("sharded"))
    _build_first_order("random_sharded")
    return library


@pytest.fixture(scope="session")
def staged():
    """The library in tests/fixtures/staged, whose formulas run on shards."""
    import opwright

    library = opwright.load(ROOT / "tests" / "fixtures" / "staged")
    _build_first_order("staged_ops")
    return library


@pytest.fixture
def on_device(device):
    """Seeds torch, and makes new tensors on the device under test."""
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    if device == "cpu":
        yield  # a default device would hide the fast way into the dispatcher
    else:
        with torch.device(device):
            yield


@pytest.fixture
def on_cpu(on_device):
    """For calls that a GPU refuses by an assertion. gpu/assertions_check.py makes those there."""
    import torch

    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield
