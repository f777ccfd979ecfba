"""What an op needs beside its formula, to be checked and timed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[..., Tensor]
Shape = Sequence[int]


@dataclass(frozen=True)
class Problem:
    #: The same maths in plain torch.
    twin: Function
    #: The shapes of the inputs for timing, and for a quick check.
    shapes: Sequence[Shape]
    small_shapes: Sequence[Shape]
    #: Turns tensors of normal random numbers into the inputs.
    prepare: Callable[..., Sequence[Tensor]] = lambda *noise: noise
    #: If the op draws random numbers: from the seeded op, makes a twin that draws the same.
    replay: Callable[[Function], Function] | None = None

    def inputs(self, device: str, *, is_small: bool = False) -> Sequence[Tensor]:
        torch.manual_seed(0)
        shapes = self.small_shapes if is_small else self.shapes
        return self.prepare(*(torch.randn(shape, device=device) for shape in shapes))

    def comparable(self, op: Function) -> tuple[Function, Function]:
        """Return the op and the twin, in forms that must give the same values."""
        if self.replay is None:
            return op, self.twin

        def seeded(*inputs: Tensor) -> Tensor:
            torch.manual_seed(0)
            return op(*inputs)

        return seeded, self.replay(seeded)
