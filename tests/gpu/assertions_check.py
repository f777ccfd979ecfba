"""Calls that a kernel refuses by a device-side assertion, each in a process of its own.

An assertion ends the process's CUDA context. With `--device cpu`, the emulator stands in for a GPU.
"""

import pytest

from support.projects import ROOT, entry, run_python, write_project

SPECS = entry("(x > 1) * 200 + x", name="narrow", dtypes="uint8") + entry(
    "take(table, ids, over=v)",
    "Tensor table, Tensor ids",
    name="pick",
    dtypes="float32",
    more='infer_meta : {axes : "v, t -> t", dtypes : {ids : int64}}',
)
PROGRAM = """
    import sys, torch, opwright
    sys.path.append({tests!r})
    from support.on_host import load_emulated

    ops = (opwright.load if {device!r} == "cuda" else load_emulated)({folder!r}, "asserting")
    torch.set_default_device({device!r})
    call = lambda number: ({call}).tolist()
    print("before", call(1))
    for name, number in (("refused", 100), ("after", 1)):
        try:
            print(name, call(number))
        except RuntimeError as error:
            print(error)
"""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ops.narrow(torch.tensor([number], dtype=torch.uint8))", "device-side assert"),
        ("ops.pick(torch.arange(3.0), torch.tensor([number]))", "`ids` is 100"),
    ],
    ids=["an integer that does not fit", "an index that is out of range"],
)
def test_an_assertion_ends_the_context(device, tmp_path, call, message):
    folder, tests = str(write_project(tmp_path, SPECS)), str(ROOT / "tests")
    code = PROGRAM.format(tests=tests, device=device, folder=folder, call=call)
    process = run_python(code, PYTHONUNBUFFERED=1)
    assert process.stdout.startswith("before [1"), process.stderr
    assert message in process.stdout
    assert "refused [" not in process.stdout
    assert "after [" not in process.stdout
