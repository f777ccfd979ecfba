import subprocess
import sys
import zipfile

from support.projects import ROOT, TIMEOUT, output_of


def test_a_wheel_holds_two_packages_and_all_that_they_need(ops, tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, timeout=TIMEOUT)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name for path in site.iterdir() if not path.suffix} == {"opwright", "opwright_ops"}
    code = f"""
        import opwright, opwright_ops, torch
        assert all(each.__file__.startswith({str(site)!r}) for each in (opwright, opwright_ops))
        demo = opwright.load({str(ROOT / "examples" / "swish_gate")!r})
        x = opwright_ops.softmax(torch.ones(1))
        assert opwright_ops.matmul(x, x) == 1
        print(opwright_ops.cos(demo.swish_gate(torch.zeros(1), 2)).item())
    """
    assert output_of(code, PYTHONPATH=site) == "1.0"
