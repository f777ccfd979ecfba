"""Fused-linear promotion: a row-parallel layer's bias moves into its matrix product.

    matmul, sum over a ring, bias add  ->  fused_gemm_epilogue, sum over the ring

The bias must be the same on every rank of that ring.
"""

import hashlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .collectives import SUM
from .graphs import (
    argument,
    follow_write,
    insert_before,
    name_of,
    readers,
    replace,
    shares_memory,
    value_of,
    written_by,
)
from .library import ops

__all__ = ["Decision", "FusedLinearPromotion", "promote_fused_linear"]

_REDUCTIONS = ("all_reduce", "mp_allreduce_sum", "reduce_scatter")
_COMPUTED = "the bias is computed, and may differ between the ranks"
_FUSED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class Decision:
    """What became of one reduction. `reason` says why it was not fused."""

    node: str
    reason: str | None = None

    @property
    def fused(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return f"{self.node}: " + ("fused" if self.fused else f"not fused, since {self.reason}")


class _UnfitError(Exception):
    pass


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise _UnfitError(otherwise)


def _value(node: object) -> Tensor:
    value = value_of(node)
    _expect(value is not None, "an operand is a number, or the graph does not record its shape")
    assert value is not None
    return value


def _only_reader(node: Node, what: str) -> Node:
    found = readers(node)
    _expect(len(found) == 1, f"{what} has {'other users' if found else 'no user'}")
    return found[0]


def _operands(product: Node) -> tuple[Node, Node, bool, bool]:
    """x, y, and whether each is transposed."""
    x, y = argument(product, 0, "x", "input"), argument(product, 1, "y", "other", "mat2", "weight")
    _expect("out" not in product.kwargs, "the product is written into another tensor")
    if name_of(product) == "linear":
        _expect(argument(product, 2, "bias") is None, "the product has a bias of its own")
        return x, y, False, True
    flags = (argument(product, at, f"transpose_{name}") for at, name in ((2, "x"), (3, "y")))
    return x, y, bool(next(flags)), bool(next(flags))


def _bias_chain(bias: Node) -> list[Node]:
    """The nodes from the bias back to the parameter or the input that it is made of."""
    if bias.op in ("placeholder", "get_attr"):
        return [bias]
    is_plain = name_of(bias) in ("cast", "c_identity") and len(bias.all_input_nodes) == 1
    _expect(is_plain, _COMPUTED)
    return [bias, *_bias_chain(bias.all_input_nodes[0])]


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


@dataclass(frozen=True)
class _Layer:
    product: Node
    reduction: Node
    cast: Node | None
    add: Node
    bias: Node

    @classmethod
    def around(cls, reduction: Node) -> "_Layer":
        follow_write(reduction)
        for reader in readers(reduction)[:1]:
            follow_write(reader)
        if name_of(reduction) == "all_reduce":
            kind = argument(reduction, 2, "reduce_type", default=SUM)
            _expect(isinstance(kind, int) and kind == SUM, "the reduction is no sum")
        product = argument(reduction, 0, "x")
        _expect(name_of(product) in ("matmul", "linear"), "it does not reduce a matrix product")
        _only_reader(product, "the product")
        add, cast = _only_reader(reduction, "the sum"), None
        if name_of(add) == "cast":
            cast, add = add, _only_reader(add, "the cast of the sum")
        _expect(name_of(add) == "add", "no bias is added to the sum")
        terms = [argument(add, 0, "x", "input"), argument(add, 1, "y", "other")]
        is_plain = add.kwargs.keys() <= {"x", "y", "input", "other"} and len(add.args) <= 2
        _expect(is_plain and (cast or reduction) in terms, "the addition is not a plain one")
        terms.remove(cast or reduction)
        return cls(product, reduction, cast, add, terms[0])

    @property
    def changes_rounding(self) -> bool:
        nodes = (self.product, self.cast or self.reduction, self.bias, self.add)
        return len({_value(node).dtype for node in nodes}) > 1

    def check(self, allow_cast: bool, is_nested: bool) -> None:
        x, y, _, _ = _operands(self.product)
        product, bias = _value(self.product), _value(self.bias)
        _expect(_value(x).dim() >= 2 == _value(y).dim(), "the weight or the input is no matrix")
        _expect(
            bias.dim() == 1 and statically_known_true(bias.shape[0] == product.shape[-1]),
            "what is added is not one value for each column",
        )
        values = (product, bias, _value(self.add))
        _expect(all(each.dtype in _FUSED_DTYPES for each in values), "it is not floating-point")
        _expect(len({each.device for each in values}) == 1, "it changes the device")
        _expect(allow_cast or not self.changes_rounding, "the dtype changes; see `allow_cast`")
        chain = _bias_chain(self.bias)
        # What an outer graph, or one before a break, has computed arrives here as an input.
        source = _value(chain[-1])
        _expect(source.is_leaf and (source.requires_grad or not is_nested), _COMPUTED)
        for node in takewhile(lambda each: each is not self.add, self.add.graph.nodes):
            is_written = any(shares_memory(written_by(node), each) for each in chain)
            _expect(not is_written, f"`{node.name}` changes the bias in place")
        for node in _between(self.product, self.add):
            # The bias is to be read earlier, so nothing there may change the grad mode, say.
            is_ours = node is self.reduction or node in chain or name_of(node) == "metadata"
            _expect(is_ours or not node.is_impure(), f"`{node.name}` stands before the add")

    def _lowered_bias(self) -> Node:
        for node in reversed(_bias_chain(self.bias)):
            if node > self.product:
                self.product.prepend(node)
        bias, dtype = _value(self.bias), _value(self.product).dtype
        if bias.dtype == dtype:
            return self.bias
        return insert_before(self.product, ops.cast.default, (self.bias, dtype), bias.to(dtype))

    def fuse(self) -> None:
        product, reduction, kind = self.product, self.reduction, name_of(self.reduction)
        x, y, trans_x, trans_y = _operands(product)
        ring_id, bias = argument(reduction, 1, "ring_id", default=0), self._lowered_bias()

        def before_product(target: object, *arguments: object, value: object = None) -> Node:
            assert callable(target)
            like_bias = torch.empty_like(_value(bias))
            return insert_before(product, target, arguments, like_bias if value is None else value)

        # The gradient that reaches the product is the bias's only if the sum passes it on as it is.
        # The other collectives mix the ranks' gradients, so the bias takes its own from after them.
        passes_on = kind == "mp_allreduce_sum"
        source = bias if passes_on else before_product(torch.ops.aten.detach.default, bias)
        once = before_product(ops.bias_once.default, source, ring_id)
        gemm = before_product(
            ops.fused_gemm_epilogue.default,
            *(x, y, once, trans_x, trans_y, "none"),
            value=(_value(product), None),
        )
        replace(product, biased := before_product(operator.getitem, gemm, 0, value=_value(product)))
        last = reduction
        if not passes_on:
            sizes = [argument(reduction, 2, "nranks", default=0)] * (kind == "reduce_scatter")
            target, arguments = getattr(ops, f"{kind}_biased"), (biased, bias, ring_id, *sizes)
            last = insert_before(reduction, target.default, arguments, _value(reduction))
            replace(reduction, last)
        if (result := _value(self.add)).dtype != _value(last).dtype:
            last = insert_before(self.add, ops.cast.default, (last, result.dtype), result)
        replace(self.add, last)
        if self.cast and not self.cast.users:
            self.cast.graph.erase_node(self.cast)


class FusedLinearPromotion(CustomGraphPass):
    """The pass, for Inductor's `pre_grad_custom_pass`. `decisions` has all that it has made.

    With `allow_cast` it also fuses a bias that is added in a wider dtype, which rounds differently.
    """

    def __init__(self, *, allow_cast: bool = False) -> None:
        self.allow_cast = allow_cast
        self.decisions: list[Decision] = []

    def _decide(self, reduction: Node, is_nested: bool) -> Decision:
        name = f"{name_of(reduction)} `{reduction.name}`"
        try:
            layer = _Layer.around(reduction)
            layer.check(self.allow_cast, is_nested)
        except _UnfitError as reason:
            return Decision(name, str(reason))
        layer.fuse()
        return Decision(name)

    def __call__(self, graph: Graph, is_nested: bool = False) -> None:
        reductions = [node for node in graph.nodes if name_of(node) in _REDUCTIONS]
        self.decisions += [self._decide(reduction, is_nested) for reduction in reductions]

    def uuid(self) -> str:
        """For torch.compile's caches."""
        texts = [Path(__file__).with_name(name).read_bytes() for name in ("passes.py", "graphs.py")]
        return hashlib.sha256(repr((texts, self.allow_cast)).encode()).hexdigest()


def promote_fused_linear(
    program: ExportedProgram | GraphModule, *, allow_cast: bool = False
) -> list[Decision]:
    """Changes `program` in place, and says what became of each reduction in it."""
    promotion = FusedLinearPromotion(allow_cast=allow_cast)
    root = program.graph_module if isinstance(program, ExportedProgram) else program
    for module in root.modules():
        if isinstance(module, GraphModule):
            promotion(module.graph, is_nested=module is not root)
            module.recompile()
    return promotion.decisions
