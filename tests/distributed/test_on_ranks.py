"""Runs the checks in tests/ranks. One group of four processes serves them all."""

import re

import pytest

from support.llama import save_expected, save_tiny_model
from support.projects import ROOT
from support.rank_group import RankGroup

pytestmark = pytest.mark.xdist_group("ranks")

MODULES = "dtensors sizes_and_views formulas draws collectives layers fusion llama training dying"
CHECKS = [("dtensors", sweep) for sweep in ("formulas", "in-place", "layers", "own-rules")]
for module in MODULES.split():
    text = (ROOT / "tests" / "ranks" / f"{module}.py").read_text()
    CHECKS += [(module, check) for check in re.findall(r"^def check_(\w+)", text, re.MULTILINE)]
SLOW = {
    *("formulas", "layers", "tensor_formulas", "random_formulas", "fusing_in_inductor"),
    *("compile_and_inference_mode", "stages_under_compile_and_checkpointing"),
    "a_compiled_call_follows_the_whole_shape",
    "a_mesh_draws_what_its_first_rank_would",
    "a_view_that_left_compiled_code_notices_writes",
    "compiled_code_that_writes_beside_a_view",
    "compiled_code_only_reads_the_local_tensor_of_a_view",
    "compiled_calls_are_neither_dropped_merged_nor_repeated",
    "inductor_keeps_the_order_of_calls_whatever_the_shards",
    "llama_on_dtensors_trains_as_one_process_does",
}


@pytest.fixture(scope="module")
def group(ops, staged, random_sharded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    save_expected(save_tiny_model(folder / "llama"))
    group = RankGroup(folder)
    yield group
    group.stop()


@pytest.mark.parametrize(
    ("module", "check"),
    [
        pytest.param(module, check, marks=pytest.mark.slow if check in SLOW else ())
        for module, check in CHECKS
    ],
)
def test_on_ranks(group, module, check):
    group.run(module, check)
