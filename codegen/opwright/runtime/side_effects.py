"""Has torch.compile run each call of an op with side effects, once. It uses private APIs."""

from typing import Any

import torch

from opwright.runtime.import_hook import when_imported


def keep_every_call(overload: Any) -> None:
    """torch's ordered effects would do all this, but fail under activation checkpointing."""
    torch.fx.node.has_side_effect(overload)

    def never_merge() -> None:
        from torch._functorch.compile_utils import rand_ops

        if overload.overloadpacket not in rand_ops:
            rand_ops.append(overload.overloadpacket)

    when_imported("torch._functorch.compile_utils", never_merge)
