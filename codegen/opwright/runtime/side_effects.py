"""Has torch.compile run every call of an op with side effects, in order. It uses private APIs.

torch's own ordered effects would do all this, but fail under activation checkpointing.
"""

from functools import partial
from typing import Any

import torch

from opwright.runtime.import_hook import when_imported


def _never_merge(overload: Any) -> None:
    from torch._functorch.compile_utils import rand_ops

    if overload.overloadpacket not in rand_ops:
        rand_ops.append(overload.overloadpacket)


def _keep_in_order(overload: Any) -> None:
    """Inductor orders its work by the sizes of buffers, and those may differ between ranks."""
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    lowering.make_fallback(overload, lowering.constrain_to_fake_tensors, warn=False)
    fallback = lowering.lowerings[overload]

    def after_the_last_one(*arguments: Any, **keywords: Any) -> Any:
        graph: Any = V.graph
        count = len(graph.operations)
        results = fallback(*arguments, **keywords)
        (call,) = (each for each in graph.operations[count:] if isinstance(each, ir.FallbackKernel))
        if last := vars(graph).get("opwright_last_effect"):
            graph.additional_buffer_deps[call.get_operation_name()].add(last)
        graph.opwright_last_effect = call.get_name()
        return results

    lowering.lowerings[overload] = after_the_last_one


def keep_every_call(overload: Any, *, is_compiled: bool) -> None:
    """A compiler never sees an in-place form or a composite op, but only what they call."""
    torch.fx.node.has_side_effect(overload)
    if is_compiled:
        when_imported("torch._functorch.compile_utils", partial(_never_merge, overload))
        when_imported("torch._inductor.lowering", partial(_keep_in_order, overload))
