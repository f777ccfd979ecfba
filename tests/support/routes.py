"""The ways in which a function of ops can run, other than by calling their kernels.

Each takes the function and example inputs, and returns a function from inputs to a list of results.
"""

import tempfile
from pathlib import Path

import torch

from support.deployment import Calling
from support.nested import always_fusing


def _shapes(inputs, dynamic):
    """`dynamic` has, for each input, the dims whose sizes may change."""
    return dynamic and (tuple(dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in dynamic),)


def by_inductor(function, inputs, dynamic=None):
    compiled = torch.compile(function, fullgraph=True, dynamic=bool(dynamic))

    @always_fusing
    def run(*given):
        return list(compiled(*given))

    return run


def on_onnxruntime(exported, *inputs, **options):
    import onnxruntime

    program = torch.onnx.export(exported, inputs, verbose=False, **options)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())

    def run(*given):
        pairs = zip(session.get_inputs(), given, strict=True)
        results = session.run(None, {each.name: x.detach().numpy() for each, x in pairs})
        return list(map(torch.from_numpy, results))

    return run


def by_onnx(function, inputs, dynamic=None):
    return on_onnxruntime(Calling(function), *inputs, dynamic_shapes=_shapes(inputs, dynamic))


def by_package(function, inputs, dynamic=None):
    program = torch.export.export(
        Calling(function), tuple(inputs), dynamic_shapes=_shapes(inputs, dynamic)
    )
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "model.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        loaded = torch._inductor.aoti_load_package(path)
    return lambda *given: list(loaded(*given))
