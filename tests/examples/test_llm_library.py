"""The checks that cover every op of examples/llm_ops."""

import pytest

from cuda_model.cases import CASES as MODELLED
from opwright.project import open_project
from opwright.spec.link.selection import Selection
from opwright.testing.plan import checks_of
from opwright.testing.session import Session
from support.llm_ops import FOLDER
from support.on_host import emulating

pytestmark = pytest.mark.xdist_group("llm_ops")


def failures(package, dtypes, *names):
    project = open_project(FOLDER, package=package)
    planned = checks_of(project.read()[0], Selection((), ("cpu",), dtypes))
    session = Session(project)
    session.compile_for(planned := [each for each in planned if each.name in names or not names])
    results = {each: session.run(each) for each in planned}
    assert sum(each.status == "passed" for each in results.values()) > 0.9 * len(results)
    return [
        f"{check}: {each.message}" for check, each in results.items() if each.status == "failed"
    ]


def test_the_model_of_cuda_kernels_has_a_case_for_each_op():
    ops = open_project(FOLDER).read()[0].ops
    written = {op.name for op in ops if op.public and not op.derived_from}
    assert {case.op for case in MODELLED} == written


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_it_passes_opwright_test():
    assert not failures("whole_llm_ops", ())


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_its_cuda_kernels_pass_on_the_emulator():
    with emulating():
        assert not failures(
            "emulated_llm_ops", ("float32", "bfloat16"), "values", "gradients", "writes"
        )
