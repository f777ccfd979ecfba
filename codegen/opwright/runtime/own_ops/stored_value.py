"""The op that has Inductor keep a value in memory, so that all its uses see the same bits."""

import torch
from torch import Tensor

from opwright.runtime.adapters import compiler_internals

_library = torch.library.Library("opwright", "FRAGMENT")
_library.define("stored(Tensor x) -> Tensor")
_library.impl("stored", torch.clone, "CompositeExplicitAutograd")
compiler_internals.lower_as_store(torch.ops.opwright.stored.default)


def stored(x: Tensor) -> Tensor:
    result: Tensor = torch.ops.opwright.stored(x)
    return result
